"""refrt's plugin on the CPU, inside the real onnxruntime."""

import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper

import refrt
from refrt.providers.jit.runner import LoopRunner
from refrt_capi.abi import handles
from refrt_capi.check.holdings import leaks
from refrt_capi.plugin import tensors
from tests.capi.plugin.inside import (
    CPU,
    GPU,
    assert_like_onnxruntime,
    devices,
    partitions,
    random,
    registered,
    session_of,
)
from tests.support import node_model, parse_model

W = random(256, 256, seed=1) / 16
LAYER = parse_model("g (float[n, 256] x) => (float[n, 256] y) { h = MatMul(x, w)  y = Tanh(h) }", w=W)


@pytest.fixture(scope="module", autouse=True)
def plugin(own_library):
    held = set(handles.owned)
    with registered(own_library):
        yield
    assert set(handles.owned) == held


@pytest.fixture
def runs(monkeypatch):
    """The arrays of each run of generated code."""
    seen, run = [], LoopRunner.run

    def noted(self, commands, count, arrays, lent=None):
        seen.append([array.ctypes.data for array in arrays])
        return run(self, commands, count, arrays, lent)

    monkeypatch.setattr(LoopRunner, "run", noted)
    return seen


def test_it_offers_the_cpu_and_no_gpu():
    (device,) = devices(CPU)
    assert (device.ep_vendor, device.ep_metadata["version"]) == ("refrt", refrt.__version__)
    assert not devices(GPU) or shutil.which("nvidia-smi")


def test_one_session_takes_any_size():
    session = session_of(LAYER)
    assert partitions(session) == [["MatMul", "Tanh"]]
    for rows in (3, 1, 0, 70):
        assert_like_onnxruntime(session, LAYER, {"x": random(rows, 256)})


def test_filled_in_defaults_decline_nothing():
    model = parse_model(
        """g (float[1, 2, 6, 6] x) => (float16[1, 2, 3, 3] y) {
            p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
            b = BatchNormalization(p, s, s, s, s)
            y = Cast<to = 10>(b)
        }""",
        s=np.float32([1, 2]),
    )
    session = session_of(model)
    assert partitions(session) == [["BatchNormalization", "Cast", "MaxPool"]]
    assert_like_onnxruntime(session, model, {"x": random(1, 2, 6, 6)}, 1e-3)


SEVEN = numpy_helper.from_array(np.int32([7]))
NODES = {
    "float": ("LeakyRelu", [random(5)], {"alpha": 0.25}),
    "ints": ("Transpose", [random(2, 3, 4)], {"perm": [1, 2, 0]}),
    "string, and an omitted input": (
        "Resize",
        [random(1, 1, 2, 2), None, np.float32([1, 1, 2, 2])],
        {"mode": "linear"},
    ),
    "strings": (
        "GRU",
        [random(3, 1, 2), random(1, 12, 2), random(1, 12, 4)],
        {"activations": ["Sigmoid", "Tanh"], "hidden_size": 4},
    ),
    "tensor": ("ConstantOfShape", [np.int64([2, 3])], {"value": SEVEN}),
    "floats": (
        "Scaler",
        [random(4, 2)],
        {"scale": [2.0, 3.0], "offset": [0.5, -1.0], "domain": "ai.onnx.ml", "opset": 1},
    ),
}


@pytest.mark.parametrize("kind", NODES)
def test_attributes(kind):
    name, inputs, attributes = NODES[kind]
    model, feeds = node_model(name, inputs, constant=range(1, len(inputs)), **attributes)
    session = session_of(model)
    assert partitions(session) == [[name]]
    assert_like_onnxruntime(session, model, feeds)


def test_a_tensor_of_strings_is_read_and_its_node_is_left():
    keys, values = (
        numpy_helper.from_array(np.array(["a", "", "ü"], object)),
        numpy_helper.from_array(np.int64([4, 5, 6])),
    )
    attributes = {
        "keys_tensor": keys,
        "values_tensor": values,
        "default_tensor": numpy_helper.from_array(np.int64([0])),
    }
    model, feeds = node_model(
        "LabelEncoder", [np.array(["ü", "b"], object)], domain="ai.onnx.ml", opset=4, **attributes
    )
    session = session_of(model)
    assert not partitions(session)
    assert session.run(None, feeds)[0].tolist() == [6, 0]


@pytest.mark.parametrize("size", [7, 40_001])
def test_packed_weights(size):
    levels = np.random.default_rng(0).integers(-8, 8, size).astype(ml_dtypes.int4)
    body = "g (float[n] x) => (float[n] y) { d = DequantizeLinear(q, s)  y = Add(x, d) }"
    model, x = parse_model(body, q=levels, s=np.float32(0.5)), random(size)
    session = session_of(model)
    assert partitions(session) == [["Add", "DequantizeLinear"]]
    np.testing.assert_array_equal(session.run(None, {"x": x})[0], x + levels.astype(np.float32) / 2)


@pytest.mark.parametrize("has_room", [True, False])
def test_weights_outlast_their_file(tmp_path, monkeypatch, has_room):
    if not has_room:
        monkeypatch.setattr(tensors, "private_file", lambda size, fill: None)
    model = onnx.ModelProto.FromString(LAYER.SerializeToString())
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    session = session_of(tmp_path / "model.onnx")
    with open(tmp_path / "weights", "r+b") as file:
        file.write(bytes(W.nbytes))
    assert_like_onnxruntime(session, LAYER, {"x": random(2, 256)})


def test_an_initializer_can_still_be_overridden():
    model = parse_model("g (float[3] x, float[3] b) => (float[3] y) { y = Add(x, b) }", b=np.float32([1, 2, 3]))
    session, x = session_of(model), np.zeros(3, np.float32)
    assert partitions(session) == [["Add"]]
    assert session.run(None, {"x": x})[0].tolist() == [1, 2, 3]
    assert session.run(None, {"x": x, "b": x + 5})[0].tolist() == [5, 5, 5]


AROUND_DET = parse_model(
    """g (float[256, 256] x) => (float[256, 256] y, float z) {
        h = MatMul(x, w)
        corner = Slice(h, starts, ends)
        d = Det(corner)
        e = Mul(h, d)
        t = Tanh(e)
        y = MatMul(t, w)
        end = Slice(y, starts, ends)
        f = Det(end)
        z = Neg(f)
    }""",
    w=W,
    starts=np.int64([0, 0]),
    ends=np.int64([2, 2]),
)
LARGE_PARTS = [["MatMul", "Mul", "Slice", "Tanh"], ["MatMul", "Slice"]]


@pytest.mark.parametrize(("options", "small"), [({}, []), ({"take_all": "1"}, [["Neg"]])])
def test_the_host_keeps_what_refrt_lacks_and_small_partitions(options, small):
    session = session_of(AROUND_DET, **options)
    assert partitions(session) == LARGE_PARTS + small
    assert_like_onnxruntime(session, AROUND_DET, {"x": random(256, 256)})


def test_the_log_says_what_is_left_and_why(capfd):
    ort.set_default_logger_severity(1)
    try:
        session_of(AROUND_DET, log=1)
    finally:
        ort.set_default_logger_severity(2)
    log = capfd.readouterr().err
    assert "takes 6 of 9 nodes. Partitions: 2." in log
    assert "leaves 2 Det: it has no kernel for this operator" in log
    assert "leaves 1 Neg: it would be in a partition that is too small" in log


def test_a_quantized_node_of_the_hosts_keeps_its_conversions():
    model = parse_model(
        """g (float[256, 256] x) => (float[256, 256] y) {
            h = MatMul(x, w)
            q = QuantizeLinear(h, s, z)
            d = DequantizeLinear(q, s, z)
            m = Hardmax(d)
            r = QuantizeLinear(m, s, z)
            e = DequantizeLinear(r, s, z)
            y = MatMul(e, w)
        }""",
        w=W,
        s=np.float32(0.05),
        z=np.uint8(128),
    )
    assert partitions(session_of(model)) == [["DequantizeLinear", "MatMul"], ["MatMul", "QuantizeLinear"]]


def test_nodes_of_an_earlier_provider_are_left(builder):
    model = parse_model("g (float[256, 256] x) => (float[256, 256] y) { h = MatMul(x, w)  y = Relu(h) }", w=W)
    ort.register_execution_provider_library("sample", str(builder.build("earlier")))
    options = ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for name in ("SampleEp", CPU):
        options.add_provider_for_devices(devices(name), {})
    session = ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
    assert partitions(session) == [["MatMul"]]
    assert_like_onnxruntime(session, model, {"x": random(256, 256)})
    del session, options
    ort.unregister_execution_provider_library("sample")


def test_bodies_read_values_and_weights_from_around_them(runs):
    model = parse_model(
        """g (float[256, 256] x, int64 n, bool c) => (float[256, 256] y) {
            b = Sigmoid(x)
            y = Loop(n, , x) <body = turn (int64 i, bool go, float[256, 256] v) => (bool on, float[256, 256] next) {
                on = Identity(go)
                next = If(c) <
                    then_branch = t () => (float[256, 256] u) { h = MatMul(v, w)  u = Add(h, b) },
                    else_branch = e () => (float[256, 256] k) { k = Sub(v, w) }
                >
            }>
        }""",
        w=W,
    )
    session = session_of(model)
    for branch in (True, False):
        runs.clear()
        assert_like_onnxruntime(session, model, {"x": random(256, 256), "n": np.array(3), "c": np.array(branch)})
        assert len(runs) == 1 + 3


def bound_run(session, x, y):
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    session.run_with_iobinding(binding)


def test_kernels_use_the_hosts_buffers(runs):
    x, y = random(4, 256), np.zeros((4, 256), np.float32)
    bound_run(session_of(LAYER), x, y)
    assert runs[0][1:] == [x.ctypes.data, y.ctypes.data]
    np.testing.assert_allclose(y, np.tanh(x @ W), atol=1e-5)


@pytest.mark.parametrize("shift", [0, 5, -5])
def test_an_output_may_be_bound_over_an_input(shift):
    memory = random(80, 256)
    x, y = memory[8:72], memory[8 + shift : 72 + shift]
    expected = np.tanh(x @ W)
    bound_run(session_of(LAYER), x, y)
    np.testing.assert_allclose(y, expected, atol=1e-5)


def test_it_runs_on_the_sessions_threads_and_gives_the_same_bits():
    feeds = {"x": random(300, 256)}
    sessions = [session_of(LAYER, intra_op=count, threads="5") for count in (1, 3, 8)]
    before = set(os.listdir("/proc/self/task"))
    alone, *shared = [session.run(None, feeds)[0] for session in sessions for _ in range(5)]
    assert set(os.listdir("/proc/self/task")) <= before
    np.testing.assert_allclose(alone, np.tanh(feeds["x"] @ W), atol=1e-5)
    assert all(np.array_equal(alone, y) for y in shared)


def test_concurrent_runs():
    session, xs = session_of(LAYER, intra_op=2, threads="2"), [random(20 + n, 256, seed=n) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, (y,) in zip(xs, pool.map(lambda x: session.run(None, {"x": x}), xs), strict=True):
            np.testing.assert_allclose(y, np.tanh(x @ W), atol=1e-5)


def test_a_failure_has_refrts_message_and_the_session_goes_on():
    model = parse_model('g (int64[n] i) => (float[n] y) { ["pick"] y = Gather(t, i) }', t=np.float32([1, 2, 3]))
    session = session_of(model)
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidArgument, match=r'refrt: node "pick".*\b7\b'):
        session.run(None, {"i": np.int64([0, 7])})
    assert session.run(None, {"i": np.int64([2, -3])})[0].tolist() == [3, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": "2"}, 'no option "thread". Did you mean "threads"'),
        ({"use_tf32": "1"}, 'no option "use_tf32"'),
        ({"threads": "0"}, "the option threads cannot be 0"),
        ({"take_all": "yes"}, 'take_all is "0" or "1"'),
        ({"target": "z80"}, "z80"),
        ({"disabled_passes": "winograd,nothing"}, 'no pass "nothing"'),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(Exception, match=message):
        session_of(LAYER, **options)


def test_the_memory_limit_holds():
    body = "g (float[n, 256] x) => (float[n, 256] y) { h = MatMul(x, w)  y = MatMul(h, w) }"
    with pytest.raises(Exception, match="memory limit of 1,000"):
        session_of(parse_model(body, w=W), memory_limit="1000").run(None, {"x": random(64, 256)})


def test_nothing_leaks():
    def failed():
        with pytest.raises(Exception, match="refrt: "):
            picker.run(None, {"i": np.int64([9])})

    picker = session_of(parse_model("g (int64[n] i) => (float[n] y) { y = Gather(t, i) }", t=np.float32([1, 2])))
    session, feeds = session_of(LAYER), {"x": random(2, 256)}
    gc.freeze()
    try:
        assert not leaks("run", lambda: session.run(None, feeds), None, 100)
        assert not leaks("failed run", failed, None, 30)
        assert not leaks("session", lambda: session_of(LAYER).run(None, feeds), None, 60)
    finally:
        gc.unfreeze()
