"""What a plugin may ask of its host beyond running nodes."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import refrt
import refrt.compat as ort
from refrt.compat.capi.onnxruntime_pybind11_state import NotFound, NotImplemented
from refrt.errors import InvalidInputError, ProviderError, UnsupportedError
from refrt_capi.abi import trace
from tests.capi.plugins import W, X, model_of, runners

IMAGE = np.random.default_rng(0).standard_normal((2, 3, 4, 5)).astype(np.float32)
POOLING = model_of("p = GlobalMaxPool(x) y = Mul(p, p)", "float[N, 3, 4, 5] x", "y")
POOLED = IMAGE.max((2, 3), keepdims=True) ** 2
CUBE = model_of("a = Mul(x, x) y = Mul(a, x)", "float[N, 3] x", "float[N, 3] y")
NHWC_POOL = "com.ms.internal.nhwc::GlobalMaxPool"


@pytest.fixture
def load(features):
    def loaded(model, device=0, **options):
        return refrt.load(model, providers=[(f"plugin:{features}#{device}", options)])

    return loaded


@pytest.fixture
def calls():
    lines = []
    trace.listeners.append(lines.append)
    yield lines
    trace.listeners.remove(lines.append)


def test_channels_go_last_but_not_into_the_optimized_model(load, tmp_path):
    with load(POOLING) as session:
        assert runners(session) == [("Transpose", False), (NHWC_POOL, True), ("Mul", True), ("Transpose", False)]
        assert_array_equal(session.run({"x": IMAGE})["y"], POOLED)
        assert_array_equal(session.run({"x": IMAGE}, ["p"])["p"], IMAGE.max((2, 3), keepdims=True))
        session.save_optimized_model(tmp_path / "m.onnx")
    assert [node.op_type for node in onnx.load(tmp_path / "m.onnx").graph.node] == ["GlobalMaxPool", "Mul"]


def test_a_plugin_may_keep_the_layout_of_an_operator(load, monkeypatch):
    monkeypatch.setenv("FEATURE_EP_KEEPS_LAYOUT", "1")
    with load(POOLING) as session:
        assert runners(session) == [("GlobalMaxPool", True), ("Mul", True)]
        assert_array_equal(session.run({"x": IMAGE})["y"], POOLED)


def test_a_converted_node_that_the_plugin_leaves_runs_elsewhere(load, violations):
    with load(POOLING, fickle=1) as session:
        assert [name for name, on_plugin in runners(session) if on_plugin] == ["Mul"]
        assert_array_equal(session.run({"x": IMAGE})["y"], POOLED)
    assert "onnxruntime fails" in violations.popitem()[0]


def test_a_declined_cast_like_is_offered_as_a_cast(sample):
    with refrt.load(model_of("y = CastLike(x, i)", outputs="y", i=np.int8(0)), providers=sample()) as session:
        assert runners(session) == [("Cast", False)]
        assert_array_equal(session.run({"x": X})["y"], X.astype(np.int8), strict=True)


@pytest.mark.parametrize(("device", "packing"), [(0, True), (1, True), (0, False)])
def test_weights_are_packed(load, calls, device, packing):
    with load(
        model_of("a = Mul(x, k) y = Mul(k, a)", k=X + 1), device, **{"session.disable_prepacking": not packing}
    ) as session:
        assert_array_equal(session.run({"x": X})["y"], X * (X + 1) ** 2)
    assert calls.count("> OrtKernelImpl.PrePackWeight") == 2 * packing
    assert calls.count("> OrtKernelImpl.SetSharedPrePackedWeight") == (packing and device == 0)


def test_a_plugins_events_join_the_trace(load):
    profile = refrt.Profile()
    with load(CUBE) as session:
        session.run({"x": X}, profile=profile)
    events = profile.chrome_trace()["traceEvents"]
    own, nodes = ([event for event in events if event["cat"] == kind] for kind in ("plugin kernel", "node"))
    assert [(e["name"], e["tid"], e["args"]) for e in own] == [("Mul", 7, {"parent": f"{n}_kernel_time"}) for n in "ay"]
    assert all(
        node["ts"] - 1 <= event["ts"] <= node["ts"] + node["dur"] for event, node in zip(own, nodes, strict=True)
    )


@pytest.mark.parametrize("device", [0, 1])
def test_a_captured_graph_is_replayed_on_new_feeds_and_shapes(load, calls, device):
    feeds = [X, X + 1, X[:1], X + 2, X[:1] - 1]
    with load(CUBE, device, capture=1) as session:
        results = [session.run({"x": x})["y"] for x in feeds]
        assert (calls.count("> OrtKernelImpl.Compute"), calls.count("> OrtEp.ReplayGraph")) == (8, 3)
        assert_array_equal(session.run({"x": -X}, options={"gpu_graph_id": -1})["y"], -(X**3))
        assert calls.count("> OrtEp.ReplayGraph") == 3
        state = session.bind("x", "y", shape=X.shape)
        state.write(X)
        for _ in range(2):
            session.run(bindings=[state])
        assert_array_equal(state.read(), X**9)
    for x, y in zip(feeds, results, strict=True):
        assert_array_equal(y, x**3)


@pytest.mark.parametrize("device", [0, 1])
def test_a_graph_that_needs_the_host_is_not_captured(load, device):
    with pytest.raises(UnsupportedError, match=r"captures graphs, but node \"s\""):
        load(model_of("a = Mul(x, x) s = Sin(a) y = Mul(s, s)"), device, capture=1)


def test_options_change_between_runs(load):
    with load(CUBE) as session:
        session.set_dynamic_options({"gain": 2})
        assert_array_equal(session.run({"x": X})["y"], 4 * X**3)
        with pytest.raises(ProviderError, match="only the gain"):
            session.set_dynamic_options({"other": 1})
        with pytest.raises(InvalidInputError, match="no run option"):
            session.run({"x": X}, options={"refrt.other": 1})
    with pytest.raises(UnsupportedError, match="change after loading"):
        refrt.load(CUBE).set_dynamic_options({"gain": 2})
    with pytest.raises(InvalidInputError, match="are for plugins"):
        refrt.load(CUBE).run({"x": X}, options={"key": "value"})


def test_a_plugin_says_why_it_offers_no_device(load):
    with pytest.raises(ProviderError, match="gpu:0x0000:0x0000: it needs a CPU"):
        load(CUBE, **{"refrt.hardware": "gpu"})


@pytest.fixture
def registered():
    def register(library, name):
        ort.register_execution_provider_library("mine", library)
        device = next(device for device in ort.get_ep_devices() if device.ep_name == name)
        options = ort.SessionOptions()
        options.add_provider_for_devices([device], {"delay_us": "2000"})
        return device, options

    yield register
    ort.unregister_execution_provider_library("mine")


def test_compat_copies_and_binds_values_on_a_plugins_device(registered, library, events):
    device, options = registered(library, "SampleEp")
    info, stream = device.memory_info(ort.OrtDeviceMemoryType.DEFAULT), device.create_sync_stream()
    assert (info.name, info.device_vendor_id) == ("SampleMemory", 0xF00D) and stream.get_handle()
    assert device.memory_info(ort.OrtDeviceMemoryType.HOST_ACCESSIBLE) is None
    x = ort.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32, memory_info=info)
    y = ort.OrtValue.ortvalue_from_numpy(X, "gpu", 0, 0xF00D)
    back = ort.OrtValue.ortvalue_from_shape_and_type(X.shape, np.float32)
    events()
    ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(X + 1)], [x], stream)
    assert events() == ["Upload", "Flush 0"]
    session = ort.InferenceSession(model_of("y = Add(x, w)").SerializeToString(), options)
    binding, address = session.io_binding(), y.data_ptr()
    binding.bind_ortvalue_input("x", x)
    binding.bind_ortvalue_output("y", y)
    session.run_with_iobinding(binding)
    ort.copy_tensors([y], [back], stream)
    assert_array_equal(back.numpy(), X + 1 + W)
    assert y.data_ptr() == address
    for sources, targets in (([], []), ([x], [ort.OrtValue.ortvalue_from_numpy(W)])):
        with pytest.raises(RuntimeError):
            ort.copy_tensors(sources, targets)
    with pytest.raises(RuntimeError, match="no memory"):
        ort.OrtValue.ortvalue_from_numpy(X, "npu", 0, 0xF00D)


def test_compat_raises_the_class_of_a_plugins_status(registered, features):
    device, options = registered(features, "FeatureEp")
    with pytest.raises(NotFound, match="14 : NOT_FOUND"):
        ort.InferenceSession(CUBE.SerializeToString(), options).set_ep_dynamic_options({"other": "1"})
    with pytest.raises(RuntimeError, match="no streams"):
        device.create_sync_stream()
    run = ort.RunOptions()
    run.add_run_config_entry("key", "value")
    with pytest.raises(NotImplemented, match="without a plugin"):
        ort.InferenceSession(CUBE.SerializeToString()).run(None, {"x": X}, run)
