"""Sessions on the sample plugin."""

import contextlib
import ctypes
import gc
import logging
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import refrt
import refrt.compat as ort
import refrt_capi
from refrt.errors import InvalidInputError, ProviderError
from refrt.providers.registry import register_provider
from refrt_capi.abi import handles, trace
from refrt_capi.host import hardware
from tests.capi.plugins import W, X, model_of, runners

MIXED = "a = Add(x, w) n = Neg(a) s = Sin(n) m = Mul(s, a) y = Relu(m)"
MIXED_RESULT = np.maximum(np.sin(-(X + W)) * (X + W), 0)


@contextlib.contextmanager
def plugin_calls():
    calls = []
    trace.listeners.append(calls.append)
    try:
        yield calls
    finally:
        trace.listeners.remove(calls.append)


@pytest.mark.parametrize("streams", [0, 1, 3])
def test_partitions_kernels_and_the_host_work_together(sample, events, streams):
    with refrt.load(model_of(MIXED), providers=sample(streams, delay_us=1000)) as session:
        assert runners(session) == [("Add", True), ("Neg", True), ("Sin", False), ("Mul", True), ("Relu", True)]
        assert session.placements[2].declines[0].reason == "the plugin does not claim it"
        events()
        assert_allclose(session.run({"x": X})["y"], MIXED_RESULT, rtol=1e-6)
        work = [line.split()[0] for line in events() if line.startswith(("Compute", "Upload", "Download"))]
    # "a" stays on the device across the host's step.
    assert work == ["Upload", "Compute", "Compute", "Download", "Upload", "Compute", "Download"]


def test_inputs_of_any_layout_and_size(sample):
    with refrt.load(
        model_of("y = Mul(x, w)", "float[N, 3] x", "float[N, 3] y"), providers=sample(delay_us=500)
    ) as session:
        for x in (np.asfortranarray(X), X[::-1], X[:0], np.broadcast_to(W, (4, 3))):
            assert_array_equal(session.run({"x": x})["y"], x * W)


def test_bodies_of_control_flow_run_on_the_plugin(sample):
    body = (
        "b (int64 i, bool c, float[2, 3] v) => (bool d, float[2, 3] u) { d = Identity(c) t = Mul(v, w) u = Add(t, a) }"
    )
    model = model_of(f"a = Relu(x) y = Loop<body = {body}>(n, , x)", n=np.int64(3))
    with refrt.load(model, providers=sample(delay_us=500)) as session:
        assert sorted(name for name, on_plugin in runners(session) if on_plugin) == ["Add", "Mul", "Relu"]
        expected = refrt.load(model, providers=["reference"]).run({"x": X})["y"]
        assert_array_equal(session.run({"x": X})["y"], expected)


def test_a_group_with_an_earlier_providers_node_loses_only_that_node(builder, sample):
    without_mul = builder.build("without_mul", "program.c", '"Mul"', '"Other"')
    providers = [f"plugin:{without_mul}", *sample()]
    with refrt.load(model_of("a = Add(x, w) m = Mul(a, a) y = Sub(m, a)"), providers=providers) as session:
        assert [len(placement.declines) for placement in session.placements] == [0, 1, 0]
        assert_array_equal(session.run({"x": X})["y"], (X + W) ** 2 - (X + W))


def test_plans_that_the_session_drops_are_released(sample, events):
    chain = " ".join(f"v{i + 1} = Add(v{i}, w)" for i in range(30))
    with refrt.load(model_of(f"v0 = Relu(x) {chain} y = Relu(v30)"), providers=sample()) as session:
        for i in range(30):
            assert_allclose(session.run({"x": X}, [f"v{i}"])[f"v{i}"], np.maximum(X, 0) + i * W)
        gc.collect()
        session.run({"x": X}, ["v30"])
        assert events().count("ReleaseState") >= 10


def test_one_session_serves_many_threads(sample):
    with refrt.load(model_of(MIXED), providers=sample(2, delay_us=100)) as session, ThreadPoolExecutor(4) as pool:
        for i, outputs in enumerate(pool.map(lambda i: session.run({"x": X + i}), range(24))):
            assert_allclose(outputs["y"], np.maximum(np.sin(-(X + i + W)) * (X + i + W), 0), rtol=1e-5)


def test_a_plugin_without_concurrent_runs_gets_one_at_a_time(builder, events):
    anchor = "OrtStatus* new_ep("
    answer = "static OrtStatus* alone(OrtEp* ep, bool* supported) { *supported = false; return NULL; }\n"
    macro = "#define OnRunEnd IsConcurrentRunSupported = alone, .OnRunEnd\n"
    library = builder.build("alone", "ep.c", anchor, answer + macro + anchor)
    with refrt.load(model_of(MIXED), providers=[(f"plugin:{library}", {"delay_us": "500"})]) as session:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: session.run({"x": X}), range(8)))
        assert [line for line in events() if line.startswith("OnRun")] == ["OnRunStart", "OnRunEnd 1"] * 8


def test_a_failure_in_a_run_leaves_the_session_usable(sample, events):
    model = model_of("a = Neg(x) y = Add(a, z)", "float[N, M] x, float[K] z", "y")
    with refrt.load(model, providers=sample(delay_us=1000)) as session:
        with pytest.raises(ProviderError, match=r'(?s)SampleEp" on node "y".*do not broadcast.*float32\[2\]'):
            session.run({"x": X, "z": W[:2]})
        assert events()[-2:] == ["Flush 0", "OnRunEnd 1"]
        assert_array_equal(session.run({"x": X, "z": W})["y"], W - X)


def test_success_without_an_output_is_an_error(builder):
    library = builder.build("idle", "program.c", "queue_program(state, context, scratch)", "NULL")
    with pytest.raises(ProviderError, match='did not produce "y"'):
        refrt.load(model_of("y = Relu(x)"), providers=[f"plugin:{library}"]).run({"x": X})


def test_a_failed_compile_leaves_nothing_behind(builder):
    failing = 'free(programs);\n  return fail("it gives up");'
    library = builder.build("giving_up", "ep.c", "free(programs);\n  return status;", failing)
    held, config = set(handles.owned), refrt.EpContextDumpConfig(file_path=library.with_suffix(".onnx"))
    with plugin_calls() as calls, pytest.raises(ProviderError, match="it gives up"):
        refrt.load(model_of(MIXED), providers=[f"plugin:{library}"], ep_context=config)
    assert calls.count("> OrtEp.ReleaseNodeComputeInfos") == 1
    assert {type(handles.owned[number]).__name__ for number in set(handles.owned) - held} == {"MemoryInfo"}


def test_a_scratch_buffer_that_the_plugin_frees_itself_is_not_freed_again(builder):
    scratch = """const OrtValue* x; const OrtMemoryInfo* info; void* block;
        api->KernelContext_GetInput(context, 0, &x); api->GetTensorMemoryInfo(x, &info);
        TRY(api->KernelContext_GetScratchBuffer(context, info, 4096, &block)); device_free(block);"""
    library = builder.build("scratching", "program.c", 'trace("Compute");', scratch)
    with refrt.load(model_of("y = Relu(x)"), providers=[f"plugin:{library}"]) as session:
        session.run({"x": X})
        gc.collect()
        with plugin_calls() as calls:
            session.close()
    assert "> OrtEpFactory.ReleaseEp" in calls and "> OrtAllocator.Free" not in calls


def test_libraries_that_cannot_be_used(builder, tmp_path, sample):
    (tmp_path / "text.so").write_text("not a library, though long enough to have a header" * 9)
    asking = "api = base->GetApi(ORT_API_VERSION);"
    cases = {
        tmp_path / "absent.so": "there is no plugin library",
        tmp_path: "there is no plugin library",
        tmp_path / "text.so": "cannot load",
        builder.build("plain", "factory.c", "CreateEpFactories", "Other"): "does not export CreateEpFactories",
        builder.build("newer", "factory.c", asking, "if (!base->GetApi(99)) return NULL;"): "wants version 99",
        builder.build("newer_loud", "factory.c", asking, "api = base->GetApi(99);"): "wants version 99",
        builder.build("null", "ep.c", ".GetCapability = get_capability,", ""): r"OrtEp\.GetCapability is NULL",
        builder.build("keeping", "ep.c", ".ReleaseNodeComputeInfos = release_infos,", ""): "ComputeInfos is NULL",
    }
    for path, message in cases.items():
        with pytest.raises(ProviderError, match=message):
            refrt.load(model_of(MIXED), providers=[f"plugin:{path}"])
    assert_allclose(refrt.load(model_of(MIXED), providers=sample()).run({"x": X})["y"], MIXED_RESULT, rtol=1e-6)


@pytest.mark.parametrize(
    ("suffix", "options", "kind", "message"),
    [
        ("", {"delay_us": "soon"}, ProviderError, "not a whole number"),
        ("", {"refrt.stream": "2"}, InvalidInputError, "no option"),
        ("", {"refrt.streams": "-1"}, InvalidInputError, "from 0 to"),
        ("", {"ep.context_enable": "1"}, InvalidInputError, "EpContextDumpConfig"),
        ("", {"refrt.hardware": "tpu"}, InvalidInputError, "describes no device"),
        ("", {"refrt.hardware": "gpu:0x10de"}, ProviderError, r"no device on this hardware \(gpu:0x10de"),
        ("#1", {}, InvalidInputError, "has no device 1"),
    ],
)
def test_options_that_do_not_fit(library, suffix, options, kind, message):
    with pytest.raises(kind, match=message):
        refrt.load(model_of(MIXED), providers=[(f"plugin:{library}{suffix}", options)])


def test_the_true_hardware_is_read_from_the_bus(tmp_path):
    for name, kind, vendor in (("a", "0x030200", "0x10de"), ("b", "0x020000", "0x8086"), ("c", "0x120000", "0x8086")):
        (tmp_path / name).mkdir()
        for file, text in (("class", kind), ("vendor", vendor), ("device", "0x2330")):
            (tmp_path / name / file).write_text(text + "\n")
    cpu, gpu, npu = hardware.hardware("", tmp_path)
    assert (cpu.type, str(gpu), str(npu)) == (refrt_capi.HardwareType.CPU, "gpu:0x10de:0x2330", "npu:0x8086:0x2330")
    assert gpu.metadata == {"pci_bus_id": "a", "card_idx": "0", "Discrete": "1"}
    described = hardware.hardware("gpu:0x10de,gpu:0x10de,gpu:0x1002@0000:65:00.0", tmp_path)
    assert [device.metadata.get("pci_bus_id") for device in described] == ["a", None, "0000:65:00.0"]


def test_the_plugins_log_goes_to_logging(sample, caplog):
    with caplog.at_level(logging.INFO, "refrt.plugins"):
        refrt.load(model_of(MIXED), providers=sample()).close()
    assert [(record.name, record.message) for record in caplog.records] == [("refrt.plugins.libsample", "compiling")]


def test_a_library_outlives_its_registration_while_a_session_needs_it(library, events):
    first, second = refrt_capi.register_library("mine", library, hardware="cpu:0x8086,npu,cpu")
    assert refrt_capi.ep_devices() == (first, second)
    assert (first.ep_name, first.device.vendor) == ("SampleEp", "Intel")
    assert first.ep_metadata == {"version": "1.0.0", "library_path": str(library)}
    with pytest.raises(InvalidInputError, match="already"):
        refrt_capi.register_library("mine", library)
    session = refrt.load(model_of(MIXED), providers=[refrt_capi.provider_name(second)])
    refrt_capi.unregister_library("mine")
    assert refrt_capi.ep_devices() == ()
    assert_allclose(session.run({"x": X})["y"], MIXED_RESULT, rtol=1e-6)
    assert "ReleaseEpFactory" not in events()
    session.close()
    assert events() == ["ReleaseStream 0", "ReleaseState", "ReleaseState", "ReleaseEp", "ReleaseEpFactory"]


def test_the_onnxruntime_interface(library, tmp_path, events):
    ort.register_execution_provider_library("sample", str(library))
    try:
        options = ort.SessionOptions()
        options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == "SampleEp"], {"fuse": "0"})
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = ort.InferenceSession(model_of("a = Add(x, w) y = Relu(a)").SerializeToString(), options)
        assert session.get_providers()[0] == "SampleEp"
        assert_array_equal(session.run(None, {"x": X})[0], np.maximum(X + W, 0))
        assert events().count("Compute") == 2
        with pytest.raises(refrt.RefrtError, match="Sin"):
            ort.InferenceSession(model_of(MIXED).SerializeToString(), options)
    finally:
        ort.unregister_execution_provider_library("sample")


def test_a_binding_keeps_a_value_on_the_device(sample, events):
    with refrt.load(model_of("y = Add(x, w)"), providers=sample(delay_us=500)) as session:
        state = session.bind("x", "y", shape=X.shape)
        state.write(X)
        events()
        for _ in range(3):
            session.run(bindings=[state])
        assert not {"Upload", "Download"} & {line.split()[0] for line in events()}
        assert_array_equal(state.read(), X + 3 * W)
    with pytest.raises(refrt.RefrtError, match="closed"):
        state.read()


def test_a_capture_says_that_a_plugin_is_not_recorded(sample):
    with refrt.load(model_of(MIXED), providers=sample(2, delay_us=500)) as session:
        captured = session.capture({"x": X + 1})
        assert "does not record" in str(captured.report)
        assert_allclose(session.run({"x": X})["y"], MIXED_RESULT, rtol=1e-6)


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "arena a b c mapped d e in_use f g".split()]  # noqa: SIM905


def test_a_thousand_sessions_leak_nothing(library, tmp_path, request):
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None)
    if mallinfo is None:
        pytest.skip("native memory is counted with glibc's mallinfo2")
    mallinfo.restype = _MallocInfo
    model, own = model_of("a = Add(x, w) y = Neg(a)").SerializeToString(), shutil.copy(library, tmp_path)

    register_provider("plugin", refrt_capi.create_provider)  # Finding the entry point would take half of the time.
    request.addfinalizer(lambda: register_provider("plugin", None))

    def holdings(cycles):
        for _ in range(cycles):
            refrt_capi.register_library("cycle", own)
            with refrt.load(model, providers=["plugin:cycle"]) as session:
                assert_array_equal(session.run({"x": X})["y"], -(X + W))
            refrt_capi.unregister_library("cycle")
        gc.collect()
        exact = len(handles.owned), len(handles._live), len(os.listdir("/proc/self/fd"))
        return exact, len(os.listdir("/proc/self/task")), sys.getallocatedblocks(), mallinfo().in_use

    # One table always grows once within the first 300 cycles.
    before, *_, after = counts = [holdings(300), *(holdings(250) for _ in range(4))]
    assert after[0] == before[0]
    assert after[1] <= before[1]
    assert after[2] - before[2] < 1000
    # Python's own tables may grow in any one round, and one of 9 KB is rebuilt in two sizes by turns. The smallest
    # block, once a cycle, would add 24 KB in the other three rounds.
    growth = sorted(np.diff([count[3] for count in counts]))
    assert sum(growth[:-1]) < 14_000, growth
