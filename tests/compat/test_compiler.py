from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import refrt.compat as ort
from refrt.compat.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, NoSuchFile, NotImplemented
from tests.capi.plugins import Builder
from tests.support import parse_model, run_onnxruntime

W = np.arange(300, dtype=np.float32)
GRAPH = "g (float[N, 300] x) => (float[N, 300] y) { same = Identity(x) sine = Sin(same) a = Mul(sine, w) y = Relu(a) }"
FEEDS = {"x": np.ones((2, 300), np.float32)}
EXPECTED = [np.sin(FEEDS["x"]) * W]


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse_model(GRAPH, w=W), "m.onnx")


@pytest.fixture(scope="module")
def plugin_devices(tmp_path_factory):
    ort.register_execution_provider_library("compiler", Builder(tmp_path_factory.mktemp("plugins")).build("sample"))
    yield [device for device in ort.get_ep_devices() if device.ep_name == "SampleEp"]
    ort.unregister_execution_provider_library("compiler")


@pytest.fixture
def with_plugin(plugin_devices):
    options = ort.SessionOptions()
    options.add_provider_for_devices(plugin_devices, {})
    return options


def operators(proto):
    return [node.op_type for node in proto.graph.node]


@pytest.mark.parametrize("api", [onnxruntime, ort], ids=["onnxruntime", "refrt"])
class TestOnTheCpu:
    def test_the_result_is_plain_onnx_at_the_level_and_sizes_asked_for(self, api):
        options, level = api.SessionOptions(), api.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_free_dimension_override_by_name("N", 2)
        content = api.ModelCompiler(options, "m.onnx", graph_optimization_level=level).compile_to_bytes()
        proto = onnx.load_from_string(content)
        assert operators(proto) == ["Sin", "Mul", "Relu"]
        assert proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2
        np.testing.assert_allclose(run_onnxruntime(proto, FEEDS), EXPECTED, rtol=1e-6)

    def test_by_default_nothing_is_optimized(self, api):
        parts = []
        api.ModelCompiler(api.SessionOptions(), Path("m.onnx").read_bytes()).compile_to_stream(parts.append)
        assert "Identity" in operators(onnx.load_from_string(b"".join(parts)))

    @pytest.mark.parametrize(("threshold", "stored"), [(1024, W.nbytes), (2000, 0)])
    def test_large_initializers_go_to_a_file_of_their_own(self, api, threshold, stored):
        api.ModelCompiler(api.SessionOptions(), "m.onnx", False, "w.bin", threshold).compile_to_file("out.onnx")
        assert sum(path.stat().st_size for path in Path().glob("w.bin")) == stored
        np.testing.assert_allclose(run_onnxruntime("out.onnx", FEEDS), EXPECTED, rtol=1e-6)

    @pytest.mark.parametrize("flag", ["ERROR_IF_NO_NODES_COMPILED", "ERROR_IF_OUTPUT_FILE_EXISTS"])
    def test_flags_make_errors(self, api, flag):
        Path("out.onnx").write_text("kept")
        compiler = api.ModelCompiler(api.SessionOptions(), "m.onnx", flags=getattr(api.OrtCompileApiFlags, flag))
        with pytest.raises(api.capi.onnxruntime_pybind11_state.Fail):
            compiler.compile_to_file("out.onnx")
        assert Path("out.onnx").read_text() == "kept"


@pytest.mark.parametrize("embed", [False, True])
def test_a_plugins_nodes_become_contexts_and_the_others_stay(with_plugin, embed):
    ort.ModelCompiler(with_plugin, "m.onnx", embed).compile_to_file()
    assert operators(onnx.load("m_ctx.onnx"))[-2:] == ["Sin", "EPContext"]
    assert len(list(Path().iterdir())) == (2 if embed else 3)
    np.testing.assert_allclose(ort.InferenceSession("m_ctx.onnx", with_plugin).run(None, FEEDS), EXPECTED, rtol=1e-6)


def test_bytes_need_embedded_contexts(with_plugin):
    content = ort.ModelCompiler(with_plugin, "m.onnx", True).compile_to_bytes()
    np.testing.assert_allclose(ort.InferenceSession(content, with_plugin).run(None, FEEDS), EXPECTED, rtol=1e-6)
    with pytest.raises(NotImplemented, match="embed_compiled_data_into_model"):
        ort.ModelCompiler(with_plugin, "m.onnx").compile_to_bytes()


def test_a_plugin_may_compile_nothing_but_every_node_must_run_somewhere(with_plugin):
    sine = parse_model("g (float[2] x) => (float[2] y) { y = Sin(x) }").SerializeToString()
    assert operators(onnx.load_from_string(ort.ModelCompiler(with_plugin, sine).compile_to_bytes())) == ["Sin"]
    unknown = parse_model("g (float[2] x) => (float[2] y) { y = acme.F(x) }", imports='"acme": 1').SerializeToString()
    with pytest.raises(Fail, match="acme"):
        ort.ModelCompiler(with_plugin, unknown).compile_to_bytes()


@pytest.mark.parametrize(
    ("model", "weights", "target", "kind"),
    [
        ("absent.onnx", None, "out.onnx", NoSuchFile),
        ("m.onnx", None, "./m.onnx", InvalidArgument),
        ("m.onnx", "m.onnx", "out.onnx", InvalidArgument),
        ("m.onnx", "out.onnx", "out.onnx", InvalidArgument),
        ("m.onnx", "../w.bin", "inner/out.onnx", InvalidArgument),
        (b"no name", None, None, InvalidArgument),
    ],
)
def test_nothing_is_written_for_a_request_that_cannot_work(model, weights, target, kind):
    before = Path("m.onnx").read_bytes()
    with pytest.raises(kind):
        ort.ModelCompiler(ort.SessionOptions(), model, False, weights).compile_to_file(target)
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"m.onnx": before}
