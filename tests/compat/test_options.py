import gc
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import refrt
import refrt.compat as ort
from refrt.compat.capi.onnxruntime_pybind11_state import InvalidArgument, NotImplemented
from refrt.compat.transformers.io_binding_helper import TypeHelper
from tests.cli.calling import contents
from tests.support import parse_model

MODEL = parse_model(
    "g (float x) => (float y) { a = Neg(w) b = Identity(x) y = Add(a, b) }", w=np.float32(1)
).SerializeToString()
FEEDS = {"x": np.array(3, np.float32)}
Level = ort.GraphOptimizationLevel


def options_with(entries=(), **settings):
    options = ort.SessionOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    for key, value in dict(entries).items():
        options.add_session_config_entry(key, value)
    return options


@pytest.mark.parametrize(
    ("level", "entries", "disabled", "left"),
    [
        (Level.ORT_DISABLE_ALL, {}, [], ["Add", "Identity", "Neg"]),
        (Level.ORT_ENABLE_BASIC, {}, [], ["Add"]),
        (Level.ORT_ENABLE_ALL, {}, ["ConstantFolding", "DivMulFusion"], ["Add", "Neg"]),
        (
            Level.ORT_ENABLE_ALL,
            {"optimization.disable_specified_optimizers": "remove_identities"},
            [],
            ["Add", "Identity"],
        ),
    ],
)
def test_optimization_settings_show_in_the_saved_model(tmp_path, level, entries, disabled, left):
    options = options_with(entries, graph_optimization_level=level, optimized_model_filepath=str(tmp_path / "m.onnx"))
    assert ort.InferenceSession(MODEL, options, disabled_optimizers=disabled).run(None, FEEDS) == [2]
    assert sorted(node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node) == left


@pytest.mark.parametrize(
    ("options", "keyword", "value"),
    [
        (options_with(intra_op_num_threads=0), "threads", None),
        (options_with(intra_op_num_threads=3), "threads", 3),
        (options_with({"session.disable_quant_qdq": "0"}), "disabled_passes", []),
        (options_with({"session.disable_quant_qdq": "1"}), "disabled_passes", ["fuse_quantized"]),
    ],
)
def test_options_reach_the_session(monkeypatch, options, keyword, value):
    seen, load = [], refrt.load
    monkeypatch.setattr(refrt, "load", lambda model, **keywords: seen.append(keywords) or load(model, **keywords))
    ort.InferenceSession(MODEL, options)
    assert [keywords[keyword] for keywords in seen] == [value]


def test_settings_without_a_counterpart_change_no_result():
    options = options_with(
        {"session.intra_op.allow_spinning": "0", "session.use_env_allocators": "1"},
        inter_op_num_threads=4,
        execution_mode=ort.ExecutionMode.ORT_PARALLEL,
        enable_cpu_mem_arena=False,
    )
    session = ort.InferenceSession(MODEL, options)
    assert session.run(None, FEEDS) == [2]
    assert session.get_session_options().inter_op_num_threads == 4


@pytest.mark.parametrize(
    ("entries", "kind"),
    [
        ({"session.load_model_format": "ORT"}, NotImplemented),
        ({"session.strict_shape_type_inference": "1"}, NotImplemented),
        ({"session.disable_cpu_ep_falback": "1"}, NotImplemented),
        ({"ep.context_enabled": "1"}, NotImplemented),
        ({"ep.context_enable": "yes"}, InvalidArgument),
        ({"session.disable_cpu_ep_fallback": "1"}, refrt.RefrtError),
    ],
)
def test_entries_that_cannot_be_honoured_are_refused(entries, kind):
    with pytest.raises(kind, match=next(iter(entries))):
        ort.InferenceSession(MODEL, options_with(entries))


def test_profiling_writes_a_trace_once(tmp_path):
    session = ort.InferenceSession(MODEL, options_with(enable_profiling=True, profile_file_prefix=str(tmp_path / "p")))
    session.run(None, FEEDS)
    events = json.loads(Path(session.end_profiling()).read_text())
    assert any("dur" in event for event in events)
    assert session.end_profiling() == ""


def test_the_trace_is_also_written_when_the_session_ends(tmp_path):
    options = options_with(enable_profiling=True, profile_file_prefix=str(tmp_path / "p"))
    ort.InferenceSession(MODEL, options).run(None, FEEDS)
    gc.collect()
    (trace,) = tmp_path.iterdir()
    assert any("dur" in event for event in json.loads(trace.read_text()))


def test_no_context_is_written_without_a_plugin(tmp_path):
    options = options_with({"ep.context_enable": "1", "ep.context_file_path": str(tmp_path / "m_ctx.onnx")})
    with pytest.warns(UserWarning, match="no model is written"):
        assert ort.InferenceSession(MODEL, options).run(None, FEEDS) == [2]
    assert not list(tmp_path.iterdir())


def test_terminate_can_be_taken_back():
    session, options = ort.InferenceSession(MODEL), ort.RunOptions()
    options.terminate = True
    options.terminate = False
    assert session.run(None, FEEDS, options) == [2]


def test_a_scalar_input_takes_one_element_of_any_rank():
    assert ort.InferenceSession(MODEL).run(None, {"x": np.float32([3])}) == [2]


def test_the_cpu_can_be_chosen_as_a_device():
    options = ort.SessionOptions()
    options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == "CPUExecutionProvider"], {})
    assert ort.InferenceSession(MODEL, options).get_providers() == ["CPUExecutionProvider"]


@pytest.mark.parametrize(("shape", "address", "message"), [([1], 0, "null"), ([-1], 8, "shape"), (["N"], 8, "shape")])
def test_impossible_buffers_are_refused(shape, address, message):
    with pytest.raises(RuntimeError, match=message):
        ort.InferenceSession(MODEL).io_binding().bind_input("x", "cpu", 0, np.float32, shape, address)


def test_the_optimized_model_gets_its_file_of_weights_and_its_fixed_sizes(tmp_path):
    weight = np.arange(300, dtype=np.float32)
    model = parse_model("g (float[N, 300] x) => (float[N, 300] y) { y = Mul(x, w) }", w=weight).SerializeToString()
    entries = {"session.optimized_model_external_initializers_file_name": "data/w.bin"}
    options = options_with(entries, optimized_model_filepath=str(tmp_path / "m.onnx"))
    options.add_free_dimension_override_by_name("N", 2)
    ort.InferenceSession(model, options)
    assert (tmp_path / "data/w.bin").read_bytes() == weight.tobytes()
    saved = ort.InferenceSession(tmp_path / "m.onnx")
    assert saved.get_inputs()[0].shape == [2, 300]
    np.testing.assert_array_equal(saved.run(None, {"x": np.ones((2, 300), np.float32)})[0], [weight, weight])


@pytest.mark.parametrize(
    ("target", "weights", "kind"),
    [("w.bin", "", InvalidArgument), ("new.onnx", "w.bin", InvalidArgument), ("new.ORT", "", NotImplemented)],
)
def test_the_optimized_model_spares_the_original_and_keeps_to_its_format(tmp_path, target, weights, kind):
    model = onnx.load_from_string(MODEL)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    before = contents(tmp_path)
    entries = {"session.optimized_model_external_initializers_file_name": weights}
    with pytest.raises(kind):
        ort.InferenceSession(
            tmp_path / "m.onnx", options_with(entries, optimized_model_filepath=str(tmp_path / target))
        )
    assert contents(tmp_path) == before


@pytest.fixture
def failing_gpu(monkeypatch):
    """CUDA is listed, and its runs fail. Gives the keywords of each load."""
    seen, load = [], refrt.load

    def fail(*arguments, **keywords):
        raise refrt.ProviderError("the GPU is gone.")

    def load_on_the_cpu(model, **keywords):
        seen.append(keywords)
        session = load(model)
        if "providers" in keywords:
            monkeypatch.setattr(session, "run", fail)
        return session

    monkeypatch.setattr("refrt.compat._providers._gpu_count", lambda: 1)
    monkeypatch.setattr(refrt, "load", load_on_the_cpu)
    return seen


def test_options_of_cuda_reach_the_session(failing_gpu):
    ort.InferenceSession(MODEL, providers=[("CUDAExecutionProvider", {"use_tf32": 1, "gpu_mem_limit": 2 << 30})])
    (keywords,) = failing_gpu
    assert (keywords["providers"][0], keywords["memory_limit"]) == (("cuda:0", {"use_tf32": "1"}), 2 << 30)


def test_a_failed_run_is_repeated_on_the_cpu_only_on_request(failing_gpu):
    session = ort.InferenceSession(MODEL, providers=["CUDAExecutionProvider"])
    with pytest.raises(refrt.ProviderError):
        session.run(None, FEEDS)
    session.enable_fallback()
    with pytest.warns(UserWarning, match="the GPU is gone"):
        assert session.run(None, FEEDS) == [2]
    assert session.get_providers() == ["CPUExecutionProvider"]


def test_type_helper():
    session = ort.InferenceSession(MODEL)
    assert TypeHelper.get_io_numpy_type_map(session) == {"x": np.float32, "y": np.float32}
    assert TypeHelper.ort_type_to_onnx_type(TypeHelper.get_output_type(session, "y")) == onnx.TensorProto.FLOAT
    with pytest.raises(ValueError, match="no input"):
        TypeHelper.get_input_type(session, "y")


def test_clients_may_restore_the_default_of_falling_back_on_the_cpu():
    session = ort.capi.onnxruntime_inference_collection.InferenceSession(MODEL, providers=["CPUExecutionProvider"])
    session.disable_fallback()
    session.enable_fallback()
    assert session.run(None, FEEDS) == [2]
