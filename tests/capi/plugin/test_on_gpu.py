"""The real onnxruntime drives the memory and streams of the stand-in GPU, which works only when it is waited for."""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

import refrt
from refrt_capi.abi import handles, trace
from refrt_capi.check import streams
from refrt_capi.check.contract import CHECKS
from refrt_capi.check.subject import Subject
from refrt_capi.host import registry
from refrt_capi.plugin import gpus
from refrt_capi.plugin.factory import GpuFactory
from tests.capi.plugin.inside import GPU, assert_like_onnxruntime, devices, partitions, random, registered, session_of
from tests.providers.cuda.standin import package
from tests.providers.cuda.standin.runtime import Counters
from tests.support import parse_model

W = random(4, 4, seed=1)
LAYER = parse_model("g (float[n, 4] x) => (float[n, 4] y) { h = MatMul(x, w)  y = Relu(h) }", w=W)
THROUGH_THE_HOST = parse_model(
    """g (float[n, 4] x) => (float[n, 4] y) {
        h = MatMul(x, w)
        list = SequenceConstruct(h, x)
        first = SequenceAt(list, zero)
        y = Add(first, h)
    }""",
    w=W,
    zero=np.int64(0),
)


def offered_gpus():
    return [gpu for item in handles.owned.values() if isinstance(item, GpuFactory) for gpu in item.gpus]


@pytest.fixture(scope="module")
def cupy():
    if shutil.which("g++") is None:
        pytest.skip("the stand-in compiles device kernels with g++, which is not installed")
    with package.installed() as module:
        yield module


@pytest.fixture(autouse=True)
def plugin(own_library, cupy):
    held = set(handles.owned)
    with registered(own_library):
        yield
        gc.collect()
        assert not any(gpu.blocks or gpu.streams for gpu in offered_gpus())
    assert set(handles.owned) == held


@pytest.fixture
def calls():
    """The slots of streams, notifications, copies and kernels that onnxruntime has called."""
    seen = []

    def note(line):
        if line.startswith(
            ("< OrtSync", "< OrtDataTransferImpl.Copy", "< OrtKernelImpl", "< OrtNodeComputeInfo.Compute")
        ):
            seen.append(line.partition(".")[2].partition("(")[0])

    trace.listeners.append(note)
    yield seen
    trace.listeners.remove(note)


def test_each_gpu_is_a_device():
    assert [device.ep_metadata["cuda_device_id"] for device in devices(GPU)] == ["0", "1"]
    assert {device.device.type for device in devices(GPU)} == {ort.OrtHardwareDeviceType.GPU}


@pytest.mark.parametrize("index", [0, 1])
def test_a_run_is_queued_on_one_stream_and_flushed(calls, index):
    session = session_of(LAYER, GPU, index=index)
    assert partitions(session) == [["MatMul", "Relu"]]
    for rows in (3, 0, 5):
        calls.clear()
        assert_like_onnxruntime(session, LAYER, {"x": random(rows, 4)})
    assert calls == ["CopyTensors", "Compute", "CopyTensors", "OnSessionRunEnd", "Flush"]


def test_values_pass_through_the_hosts_nodes(calls):
    session = session_of(THROUGH_THE_HOST, GPU, take_all="1")
    assert partitions(session) == [["Add"], ["MatMul"]]
    for rows in (2, 2, 6):
        assert_like_onnxruntime(session, THROUGH_THE_HOST, {"x": random(rows, 4, seed=len(calls))})
    assert {"CreateNotification", "Activate", "WaitOnHost", "Release"} <= set(calls)


def test_a_size_comes_to_the_host_and_a_shape_goes_to_the_gpu():
    model = parse_model("g (float[6] x, int64[2] s) => (float[a, b] y, int64[2] t) { y = Reshape(x, s)  t = Shape(y) }")
    assert_like_onnxruntime(session_of(model, GPU), model, {"x": random(6), "s": np.int64([-1, 2])})


def test_a_callers_own_gpu_memory_is_used_in_place(cupy, monkeypatch):
    monkeypatch.delattr(cupy, "copyto")
    x, y = cupy.asarray(random(3, 4)), cupy.zeros((3, 4), np.float32)
    cupy.cuda.get_current_stream().synchronize()
    session = session_of(LAYER, GPU)
    binding = session.io_binding()
    place = ort.OrtDevice.make("gpu", 0, 0x10DE)._get_c_device()
    binding._iobinding.bind_input("x", place, np.float32, x.shape, x.__cuda_array_interface__["data"][0])
    binding._iobinding.bind_output("y", place, np.float32, y.shape, y.__cuda_array_interface__["data"][0])
    session.run_with_iobinding(binding)
    np.testing.assert_allclose(y.get(), np.maximum(random(3, 4) @ W, 0), atol=1e-5)


def test_a_freed_block_stays_until_its_readers_are_done(cupy, monkeypatch):
    gpu, content = offered_gpus()[0], np.arange(8, dtype=np.uint8)
    with gpu.new_stream() as exported:
        address = gpu.allocate(8)
        with gpu.queueing(exported.native_handle) as stream, stream.native:
            block = gpu.tensor_at(address, (8,), content.dtype)
            block[...] = cupy.asarray(content)
            later = block.copy()
        used = Counters.used
        gpu.free(address)
        assert Counters.used == used
        monkeypatch.setattr(gpus, "_MAX_HELD_BYTES", 10)
        gpu.free(gpu.allocate(8))
        assert Counters.used < used
        assert later.get().tolist() == content.tolist()


def test_concurrent_runs_have_a_stream_each():
    session, xs = session_of(THROUGH_THE_HOST, GPU, take_all="1"), [random(3, 4, seed=n) for n in range(24)]
    with ThreadPoolExecutor(3) as pool:
        for x, (y,) in zip(xs, pool.map(lambda x: session.run(None, {"x": x}), xs), strict=True):
            np.testing.assert_allclose(y, 2 * x @ W, atol=1e-5)


def test_a_failure_on_the_gpu_is_a_status():
    model = parse_model("g (int64[n] i) => (float[n] y) { y = Gather(t, i) }", t=np.float32([1, 2, 3]))
    session = session_of(model, GPU)
    with pytest.raises(Exception, match=r"refrt: node .*\b7\b"):
        session.run(None, {"i": np.int64([0, 7])})
    assert session.run(None, {"i": np.int64([2, 0])})[0].tolist() == [3, 1]


def test_a_session_takes_one_gpu():
    options = ort.SessionOptions()
    options.add_provider_for_devices(devices(GPU), {})
    with pytest.raises(Exception, match="takes one of RefrtCudaExecutionProvider's devices, not 2"):
        ort.InferenceSession(LAYER.SerializeToString(), options, enable_fallback=False)


def test_refrts_own_host_finds_the_contract_kept(own_library, monkeypatch):
    monkeypatch.setattr(streams, "_BALLAST_BYTES", 64)  # The stand-in is late without any.
    subject, x = Subject(f"{own_library}#1", ()), random(3, 4)
    try:
        provider = subject.create()
        assert {name: list(check(subject, provider)) for name, check in CHECKS.items()} == {name: [] for name in CHECKS}
        provider.close()
        with refrt.load(
            THROUGH_THE_HOST, providers=[(subject.provider, {"take_all": 1, "refrt.streams": 2})]
        ) as session:
            np.testing.assert_allclose(session.run({"x": x})["y"], 2 * x @ W, atol=1e-5)
            assert session.placements[0].provider == f"plugin:{GPU}"
    finally:
        registry.close_all()
