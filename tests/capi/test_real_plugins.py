"""Plugins by other makers, each in a process without onnxruntime. CI has nxrt's and Qualcomm's."""

import os

import numpy as np
import onnx
import pytest

import refrt
from tests.capi.plugins import installed_library, model_of, run_hosted
from tests.support import relative_error

OPENVINO = {"refrt.hardware": "cpu:0x8086", "load_config": '{"CPU": {"INFERENCE_PRECISION_HINT": "f32"}}'}
QNN = {"backend_path": "libQnnHtp.so"}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def nxrt():
    return installed_library("nxrt_ep_cpu", "*plugin.so")


def openvino():
    return installed_library("onnxruntime_ep_openvino", "*openvino_plugin.so")


def qnn():
    return installed_library("onnxruntime_qnn", "*providers_qnn.so")


def webgpu():
    if "VK_ICD_FILENAMES" not in os.environ:
        pytest.skip("VK_ICD_FILENAMES does not name a Vulkan driver")
    return installed_library("onnxruntime_ep_webgpu", "*webgpu.so")


def minilm():
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:
        pytest.skip(f"MiniLM cannot be downloaded: {type(error).__name__}")
    ids = np.random.default_rng(0).integers(1000, 20_000, (2, 12))
    mask = (np.arange(12) < [[12], [7]]).astype(np.int64)
    return path, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def resnet():
    path = os.environ.get("REFRT_RESNET50")
    if not path:
        pytest.skip("REFRT_RESNET50 does not name a ResNet-50 model")
    return path, {onnx.load(path).graph.input[0].name: normal(1, 3, 224, 224)}


def determinants(folder):
    onnx.save(
        model_of("a = Add(x, v) d = Det(a) y = Relu(d)", "float[8, 3, 3] x", "y", v=normal(3, 3)), folder / "m.onnx"
    )
    return folder / "m.onnx", {"x": normal(8, 3, 3)}


def agree(folder, model, library, options, feeds, original=None, bound=1e-5):
    outputs, report = run_hosted(folder, model, library, options, feeds)
    for name, expected in refrt.load(original or model, providers=["reference"]).run(feeds).items():
        assert expected.any()
        assert relative_error(outputs[name], expected) < bound
    return report


def assert_whole(report, provider):
    assert {(name, partition) for _, name, partition in report["placements"]} == {(provider, 0)}
    assert report["calls"]["OrtNodeComputeInfo.Compute"] == 1


def test_nxrt_runs_all_of_minilm(tmp_path):
    library, (model, feeds) = nxrt(), minilm()
    assert_whole(agree(tmp_path, model, library, {}, feeds), "plugin:cpu_ep")


def test_nxrt_runs_both_ends_of_a_graph(tmp_path):
    model, feeds = determinants(tmp_path)
    report = agree(tmp_path, model, nxrt(), {}, feeds)
    assert report["placements"] == [["Add", "plugin:cpu_ep", 0], ["Det", "reference", 1], ["Relu", "plugin:cpu_ep", 2]]
    assert report["calls"]["OrtNodeComputeInfo.Compute"] == 2


@pytest.mark.parametrize("source", [minilm, resnet])
def test_openvino_runs_and_saves_whole_models(tmp_path, source):
    library, (model, feeds) = openvino(), source()
    assert_whole(agree(tmp_path, model, library, OPENVINO, feeds), "plugin:OpenVINOExecutionProvider")
    for embed_mode in (0, 1):
        config = refrt.EpContextDumpConfig(True, tmp_path / f"mode{embed_mode}" / "ctx.onnx", embed_mode)
        refrt.load(model, providers=[(f"plugin:{library}", OPENVINO)], ep_context=config).close()
        assert len(list(config.file_path.parent.iterdir())) == 2 - embed_mode
        report = agree(tmp_path, config.file_path, library, OPENVINO, feeds, model)
        assert report["placements"] == [["com.microsoft::EPContext", "plugin:OpenVINOExecutionProvider", 0]]


@pytest.mark.parametrize("embed_mode", [0, 1])
def test_openvino_restores_several_partitions(tmp_path, embed_mode):
    library, (model, feeds) = openvino(), determinants(tmp_path)
    config = refrt.EpContextDumpConfig(embed_mode=embed_mode)
    refrt.load(model, providers=[(f"plugin:{library}", OPENVINO)], ep_context=config).close()
    report = agree(tmp_path, tmp_path / "m_ctx.onnx", library, OPENVINO, feeds, model)
    assert report["calls"]["OrtNodeComputeInfo.Compute"] == 2


def convolutional(folder, middle="Relu"):
    """No two axes have one size, so that a mix-up of layouts shows."""
    body = f"""a = Conv<pads = [1, 1, 1, 1]>(x, k, b) r = {middle}(a) c = Conv(r, j) s = Add(c, r) e = Mul(s, gains)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(e) u = Resize(p, , twice)
        q = AveragePool<kernel_shape = [3, 2]>(u) g = GlobalAveragePool(q) f = Reshape(g, shape) y = MatMul(f, v)"""
    constants = {"k": normal(8, 3, 3, 3), "j": normal(8, 8, 1, 1), "b": normal(8), "gains": normal(8, 1, 1)}
    constants |= {"twice": np.float32([1, 1, 2, 2]), "shape": np.int64([-1, 8]), "v": normal(8, 5)}
    model = model_of(body, "float[2, 3, 16, 12] x", "y, q", **constants)
    model.opset_import[0].version = 19
    onnx.save(model, folder / "m.onnx")
    return folder / "m.onnx", {"x": normal(2, 3, 16, 12)}


def test_qnn_runs_a_convolutional_model_with_channels_last(tmp_path):
    model, feeds = convolutional(tmp_path)
    report = agree(tmp_path, model, qnn(), QNN, feeds)
    assert_whole(report, "plugin:QNNExecutionProvider")
    assert [operator for operator, *_ in report["placements"]].count("Transpose") == 3
    assert report["calls"]["OrtEp.GetCapability"] == 2


@pytest.mark.parametrize("embed_mode", [0, 1])
def test_qnn_restores_partitions_around_a_node_that_it_leaves(tmp_path, embed_mode):
    model, feeds = convolutional(tmp_path, "Softsign")
    config = refrt.EpContextDumpConfig(embed_mode=embed_mode)
    refrt.load(model, providers=[(f"plugin:{qnn()}", QNN)], ep_context=config).close()
    report = agree(tmp_path, tmp_path / "m_ctx.onnx", qnn(), QNN, feeds, model)
    assert report["calls"]["OrtNodeComputeInfo.Compute"] == 2


def test_qnn_takes_a_quantized_model_whole(tmp_path):
    def rounded(source, target):
        return f"{target}_q = QuantizeLinear({source}, step, zero) {target} = DequantizeLinear({target}_q, step, zero)"

    body = f"""{rounded("x", "d")} f = DequantizeLinear(k, fine, zero) c = Conv(d, f) {rounded("c", "e")}
        s = Add(e, d) {rounded("s", "t")} p = MaxPool<kernel_shape = [2, 2]>(t) {rounded("p", "y")}"""
    weights = (128 + 30 * normal(3, 3, 1, 1)).astype(np.uint8)
    constants = {"k": weights, "step": np.float32(0.05), "fine": np.float32(0.01), "zero": np.uint8(128)}
    onnx.save(model_of(body, "float[1, 3, 6, 4] x", "y", **constants), tmp_path / "m.onnx")
    options = QNN | {"offload_graph_io_quantization": "0"}
    report = agree(tmp_path, tmp_path / "m.onnx", qnn(), options, {"x": normal(1, 3, 6, 4)}, bound=0.02)  # One step.
    assert_whole(report, "plugin:QNNExecutionProvider")


def test_qnn_takes_an_operator_that_only_onnxruntime_has_a_schema_for(tmp_path):
    body = "n = SimplifiedLayerNormalization(x, v) y = Neg(n)"
    onnx.save(model_of(body, "float[1, 3, 16] x", "y", v=normal(16)), tmp_path / "m.onnx")
    options, feeds = QNN | {"soc_model": "57"}, {"x": normal(1, 3, 16)}
    report = agree(tmp_path, tmp_path / "m.onnx", qnn(), options, feeds, bound=2e-3)  # That chip computes in float16.
    assert_whole(report, "plugin:QNNExecutionProvider")


@pytest.mark.parametrize("capture", ["0", "1"])
def test_webgpu_runs_a_convolutional_model_on_its_kernels(tmp_path, capture):
    model, feeds = convolutional(tmp_path)
    report = agree(tmp_path, model, webgpu(), {"refrt.hardware": "gpu", "enableGraphCapture": capture}, feeds)
    assert {name for _, name, _ in report["placements"]} == {"plugin:WebGpuExecutionProvider"}
    assert "com.ms.internal.nhwc::Conv" in {operator for operator, *_ in report["placements"]}
    assert ("OrtEp.IsGraphCaptured" in report["calls"]) == (capture == "1")
