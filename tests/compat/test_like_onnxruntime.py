"""Each use of the API is made on both onnxruntime and refrt.compat, and must give the same result or error."""

import queue

import numpy as np
import onnx
import onnxruntime
import pytest

import refrt
import refrt.compat
from tests.support import parse_model

X = np.float32([[1, 2], [3, 4]])
FEEDS = {"x": X, "y": X}


def model(graph, **initializers):
    return parse_model(graph, imports='"ai.onnx.ml": 3, "acme": 1', **initializers).SerializeToString()


PAIR = model(
    "g (float[N, 2] x, float[N, ?] y, float[1] w) => (float[N, 2] sum, float[N, 2] scaled)"
    "{ sum = Add(x, y) scaled = Mul(sum, w) }",
    w=np.float32([2]),
)
ZIP = model(
    'g (float[N, 2] x) => (seq(map(string, float)) z) { z = ai.onnx.ml.ZipMap<classlabels_strings=["a", "b"]>(x) }'
)
PICK = model("g (string[2] s, int64 i) => (string t) { t = Gather(s, i) }")


def described(session):
    groups = (session.get_inputs(), session.get_outputs(), session.get_overridable_initializers())
    return [[(item.name, item.type, item.shape) for item in group] for group in groups]


def with_options(ort, change, source=PAIR):
    options = ort.SessionOptions()
    change(options)
    return ort.InferenceSession(source, options)


def fixed_to_one_row(ort):
    return with_options(ort, lambda options: options.add_free_dimension_override_by_name("N", 1))


def defaults(options):
    values = {name: getattr(options, name) for name in dir(type(options)) if not name.startswith("_")}
    return {name: v if isinstance(v, str) else int(v) for name, v in values.items() if not callable(v)}


def device(made):
    return made.device_type(), made.device_id(), made.device_vendor_id(), made.device_mem_type()


def memory(ort, name):
    info = ort.OrtMemoryInfo(name, ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 1, ort.OrtMemType.DEFAULT)
    kinds = info.allocator_type, info.mem_type, info.device_mem_type
    return info.name, info.device_id, info.device_vendor_id, *map(int, kinds)


def exceptions(module):
    return sorted(name for name, kind in vars(module).items() if isinstance(kind, type) and issubclass(kind, Exception))


def metadata(ort, session):
    proto = onnx.load_from_string(PAIR)
    proto.producer_name, proto.domain, proto.doc_string, proto.model_version = "maker", "org", "about", 3
    onnx.helper.set_model_props(proto, {"key": "välue"})
    meta = ort.InferenceSession(proto.SerializeToString()).get_modelmeta()
    return meta.producer_name, meta.domain, meta.description, meta.version, meta.graph_name, meta.custom_metadata_map


def terminated(ort, session):
    options = ort.RunOptions()
    options.terminate = True
    session.run(None, FEEDS, options)


def bound_by_address(ort, session):
    binding, x, result = session.io_binding(), X.copy(), np.zeros_like(X)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_cpu_input("y", X)
    binding.bind_output("scaled", "cpu", 0, onnx.TensorProto.FLOAT, result.shape, result.ctypes.data)
    binding.bind_output("sum")
    x += 10
    session.run_with_iobinding(binding)
    return result, binding.copy_outputs_to_cpu(), binding.get_outputs()[0].data_ptr() == result.ctypes.data


def bound_in_a_loop(ort, session, shape=(2, 2)):
    binding, state = session.io_binding(), ort.OrtValue.ortvalue_from_shape_and_type(shape, np.float32)
    binding.bind_ortvalue_input("x", ort.OrtValue.ortvalue_from_numpy(X))
    binding.bind_cpu_input("y", X)
    binding.bind_ortvalue_output("sum", state)
    for _ in range(3):
        session.run_with_iobinding(binding)
        binding.bind_ortvalue_input("x", state)
    return state.numpy()


def ort_value(ort, session):
    array = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(array)
    value.update_inplace(X * 2)
    questions = "shape data_type element_type device_name tensor_size_in_bytes is_tensor is_tensor_sequence has_value"
    result = session.run_with_ort_values(["sum"], {"x": value, "y": value})[0].numpy()
    return [getattr(value, name)() for name in questions.split()], array, np.from_dlpack(value).copy(), result


def asynchronously(ort, session):
    answers = queue.Queue()
    session = with_options(ort, lambda options: setattr(options, "intra_op_num_threads", 2))
    session.run_async(["sum"], FEEDS, lambda *answer: answers.put(answer), "token")
    return answers.get(timeout=30)


RESULTS = {
    "descriptions": lambda ort, s: [described(s), described(ort.InferenceSession(PICK))],
    "private descriptions": lambda ort, s: [item.name for item in (*s._inputs_meta, *s._outputs_meta)],
    "all outputs": lambda ort, s: [s.run(None, FEEDS), s.run([], FEEDS)],
    "chosen outputs": lambda ort, s: s.run(["scaled", "sum", "scaled"], FEEDS),
    "keywords": lambda ort, s: s.run(output_names=["sum"], input_feed=FEEDS, run_options=ort.RunOptions()),
    "lists": lambda ort, s: s.run(None, {"x": [[1, 2]], "y": [X[0]]}),
    "one symbol, two sizes": lambda ort, s: s.run(None, {"x": X, "y": X[:1]}),
    "overridden initializer": lambda ort, s: s.run(None, {**FEEDS, "w": np.float32([5])}),
    "scalars and strings": lambda ort, s: ort.InferenceSession(PICK).run(None, {"s": ["a", "é"], "i": np.array(1)}),
    "maps": lambda ort, s: [described(z := ort.InferenceSession(ZIP)), z.run(None, {"x": X})],
    "providers": lambda ort, s: [s.set_providers([("CPUExecutionProvider", {})]), s.get_provider_options()],
    "fixed dimension": lambda ort, s: described(fixed_to_one_row(ort))[0],
    "session options": lambda ort, s: defaults(ort.SessionOptions()),
    "devices": lambda ort, s: [
        device(ort.OrtDevice.make(*given)) for given in (("cpu", 0), ("cuda", 1), ("npu", 2, 7))
    ],
    "memory": lambda ort, s: [memory(ort, name) for name in ("Cpu", "Cuda", "CudaPinned")],
    "dynamic options": lambda ort, s: s.set_ep_dynamic_options({"ep.dynamic.workload_type": "Efficient"}),
    "exception classes": lambda ort, s: exceptions(ort.capi.onnxruntime_pybind11_state),
    "run options": lambda ort, s: defaults(ort.RunOptions()),
    "no profile": lambda ort, s: s.end_profiling(),
    **{use.__name__: use for use in (metadata, bound_by_address, bound_in_a_loop, ort_value, asynchronously)},
}
ERRORS = {
    "missing feed": ("ValueError", lambda ort, s: s.run(None, {"x": X, "why": X})),
    "unknown feed": ("InvalidArgument", lambda ort, s: s.run(None, {**FEEDS, "q": X})),
    "wrong type": ("InvalidArgument", lambda ort, s: s.run(None, {"x": X.astype(float), "y": X})),
    "wrong size": ("InvalidArgument", lambda ort, s: s.run(None, {"x": X[:, :1], "y": X})),
    "wrong rank": ("InvalidArgument", lambda ort, s: s.run(None, {"x": X[0], "y": X})),
    "fixed dimension": ("InvalidArgument", lambda ort, s: fixed_to_one_row(ort).run(None, FEEDS)),
    "input as output": ("InvalidArgument", lambda ort, s: s.run(["x"], FEEDS)),
    "no broadcast": ("Fail", lambda ort, s: s.run(None, {"x": X, "y": np.ones((3, 3), np.float32)})),
    "index": (
        "InvalidArgument",
        lambda ort, s: ort.InferenceSession(PICK).run(None, {"s": ["", ""], "i": np.array(5)}),
    ),
    "terminated": ("Fail", terminated),
    "no file": ("NoSuchFile", lambda ort, s: ort.InferenceSession("absent.onnx")),
    "junk": ("InvalidProtobuf", lambda ort, s: ort.InferenceSession(b"junk")),
    "attribute": (
        "InvalidGraph",
        lambda ort, s: ort.InferenceSession(model("g (float x) => (float y) { y = Relu<a=1>(x) }")),
    ),
    "operator": ("Fail", lambda ort, s: ort.InferenceSession(model("g (bool x) => (bool y) { y = acme.F(x) }"))),
    "nothing bound": ("RuntimeError", lambda ort, s: s.run_with_iobinding(s.io_binding())),
    "unknown binding": ("RuntimeError", lambda ort, s: s.io_binding().bind_cpu_input("q", X)),
    "buffer too small": ("RuntimeError", lambda ort, s: bound_in_a_loop(ort, s, (1, 2))),
    "unknown memory": ("RuntimeError", lambda ort, s: memory(ort, "Other")),
    "no stream on the CPU": ("RuntimeError", lambda ort, s: ort.get_ep_devices()[0].create_sync_stream()),
    "nothing to copy": ("RuntimeError", lambda ort, s: ort.copy_tensors([], [])),
    "no such entry": ("RuntimeError", lambda ort, s: ort.SessionOptions().get_session_config_entry("a")),
    "no such library": ("Fail", lambda ort, s: ort.register_execution_provider_library("a", "./absent.so")),
    "not registered": ("Fail", lambda ort, s: ort.unregister_execution_provider_library("a")),
}
MISUSES = {
    "model": (TypeError, lambda ort: ort.InferenceSession(3)),
    "one name": (TypeError, lambda ort: ort.InferenceSession(PAIR).run("sum", FEEDS)),
    "option's type": (TypeError, lambda ort: setattr(ort.SessionOptions(), "intra_op_num_threads", "1")),
    "option's name": (AttributeError, lambda ort: setattr(ort.SessionOptions(), "intra_op_threads", 1)),
}


def outcome(use, ort):
    return use(ort, ort.InferenceSession(PAIR, providers=["CPUExecutionProvider"]))


@pytest.mark.parametrize("use", RESULTS.values(), ids=RESULTS)
def test_same_result(use):
    assert repr(outcome(use, refrt.compat)) == repr(outcome(use, onnxruntime))


@pytest.mark.parametrize(("kind", "use"), ERRORS.values(), ids=ERRORS)
def test_same_error(kind, use):
    for ort in (onnxruntime, refrt.compat):
        builtin = {"ValueError": ValueError, "RuntimeError": RuntimeError}
        with pytest.raises(builtin.get(kind) or getattr(ort.capi.onnxruntime_pybind11_state, kind)) as caught:
            outcome(use, ort)
    assert isinstance(caught.value, refrt.RefrtError)


@pytest.mark.parametrize("ort", [onnxruntime, refrt.compat], ids=["onnxruntime", "refrt"])
@pytest.mark.parametrize(("kind", "use"), MISUSES.values(), ids=MISUSES)
def test_same_complaint_about_misuse(ort, kind, use):
    with pytest.raises(kind):
        use(ort)


@pytest.mark.parametrize("ort", [onnxruntime, refrt.compat], ids=["onnxruntime", "refrt"])
def test_an_unavailable_provider_warns_and_falls_back(ort):
    with pytest.warns(UserWarning, match="'CoreMLExecutionProvider' is not in available provider names"):
        session = ort.InferenceSession(PAIR, providers=["CoreMLExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
