"""The executor drives a plugin's streams as onnxruntime does, and refrt's streams can be driven from C."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import refrt
import refrt_capi
from refrt.errors import ProviderError
from refrt.providers.streams import Notification, Stream
from refrt_capi.abi import handles, table
from refrt_capi.abi.native import Native
from tests.capi.plugins import W, X, model_of

DIAMOND = "[na] a = Neg(x) [nb] b = Neg(a) [nc] c = Neg(a) y = Add(b, c)"


@pytest.fixture(scope="module")
def real_host(library, tmp_path_factory):
    """onnxruntime, with a copy of the sample: the library keeps its host's tables in globals."""
    onnxruntime = pytest.importorskip("onnxruntime")
    onnxruntime.register_execution_provider_library("sample", shutil.copy(library, tmp_path_factory.mktemp("copy")))
    yield onnxruntime
    onnxruntime.unregister_execution_provider_library("sample")


def real_session(onnxruntime, model, folder, streams):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 3
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == "SampleEp"]
    options.add_provider_for_devices(devices, {"delay_us": "1000"})
    if streams == 2:  # It writes its assignment of nodes to streams where there is none, and else reads it.
        path = folder / "streams.json"
        options.add_session_config_entry("session.node_partition_config_file", str(path))
        onnxruntime.InferenceSession(model.SerializeToString(), options)
        config = json.loads(path.read_text())
        config["streams"] = [[name for name in config["streams"][0] if name != "nc"], ["nc"]]
        path.write_text(json.dumps(config | {"devices": config["devices"] * 2}))
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@pytest.mark.parametrize(
    ("body", "streams", "wait"),
    [
        ("a = Add(x, w) b = Neg(a) y = Relu(b)", 1, "Flush 0"),
        ("a = Add(x, w) b = Sin(a) y = Mul(b, w)", 1, "WaitOnHost 0"),
        (DIAMOND, 2, "WaitOnDevice 1 by 0"),
    ],
)
def test_the_calls_are_those_that_onnxruntime_makes(real_host, sample, events, tmp_path, body, streams, wait):
    real = real_session(real_host, model_of(body), tmp_path, streams)
    events()
    expected = [real.run(None, {"x": X + run})[0] for run in range(2)]
    del real
    theirs = [line for line in events() if line != "Overlap"]
    with refrt.load(model_of(body), providers=sample(streams, delay_us=1000), optimization="none") as session:
        events()
        actual = [session.run({"x": X + run})["y"] for run in range(2)]
    assert [line for line in events() if line != "Overlap"] == theirs
    assert wait in theirs
    assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("streams", [1, 2])
def test_branches_of_one_fused_group_overlap(sample, events, streams):
    body = "a = Add(x, w) b = Relu(a) c = Mul(z, w) d = Relu(c) y = Sub(b, d)"
    with refrt.load(
        model_of(body, "float[2, 3] x, float[2, 3] z"), providers=sample(streams, delay_us=100_000)
    ) as session:
        assert len({placement.partition for placement in session.placements}) == {1: 1, 2: 3}[streams]
        assert_array_equal(session.run({"x": X, "z": -X})["y"], np.maximum(X + W, 0) - np.maximum(-X * W, 0))
    assert ("Overlap" in events()) == (streams == 2)


def test_a_missing_wait_gives_wrong_numbers(builder):
    library = builder.build(
        "hasty", "streams.c", "enqueue(waiting, await_notification,", "leave(notification); (void)("
    )
    providers = [(f"plugin:{library}", {"refrt.streams": "2", "delay_us": "100000"})]
    body = "a = Neg(x) p = Neg(a) b = Neg(p) c = Neg(p) y = Add(b, c)"
    with refrt.load(model_of(body), providers=providers, optimization="none") as session:
        assert not np.array_equal(session.run({"x": X})["y"], -2 * X)


@st.composite
def graphs(draw):
    names, lines = ["x", "z"], []
    for number in range(draw(st.integers(2, 10))):
        operator = draw(st.sampled_from(["Add", "Sub", "Mul", "Relu", "Neg", "Abs"]))
        operands = [draw(st.sampled_from(names)) for _ in range(2 if operator in ("Add", "Sub", "Mul") else 1)]
        names.append(f"v{number}")
        lines.append(f"{names[-1]} = {operator}({', '.join(operands)})")
    outputs = draw(st.lists(st.sampled_from(names[2:]), min_size=1, max_size=3, unique=True))
    return model_of(" ".join(lines), "float[2, 3] x, float[2, 3] z", ", ".join(outputs))


@given(graphs(), st.integers(1, 3))
def test_any_graph_waits_where_it_must(library, model, streams):
    feeds, options = {"x": X / 2, "z": X[::-1] / 4}, {"refrt.streams": str(streams), "delay_us": "1000"}
    expected = refrt.load(model, providers=["reference"]).run(feeds)
    with refrt.load(model, providers=[(f"plugin:{library}", options)], optimization="none") as session:
        for name, value in session.run(feeds).items():
            assert_array_equal(value, expected[name])


def test_a_chain_frees_its_tensors_as_it_goes(sample):
    chain = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(40))
    model = model_of(f"v0 = Neg(x) {chain} y = Neg(v40)", "float[N] x", "float[N] y")
    with refrt.load(model, providers=sample(), memory_limit=6 * 4000) as session:
        assert_array_equal(session.run({"x": np.ones(1000, np.float32)})["y"], np.ones(1000))


class Recorded(Stream, Notification):
    """It stands for both a stream and its notifications."""

    handle = 0xABC

    def __init__(self, log, name):
        self.log, self.name = log, name

    def create_notification(self):
        return Recorded(self.log, "notification")

    def flush(self):
        raise RuntimeError("the device is gone")

    def on_run_end(self):
        self.log.append("on_run_end")

    def activate(self):
        self.log.append("activate")

    def wait_on_device(self, stream):
        self.log.append(f"{stream.name} waits")

    def wait_on_host(self):
        self.log.append("the host waits")

    def release(self):
        self.log.append(f"release {self.name}")


def test_a_stream_goes_through_c_and_back():
    log, held = [], len(handles.owned)
    first, second = (refrt_capi.import_stream(refrt_capi.export_stream(Recorded(log, n)).address) for n in "ab")
    assert first.handle == 0xABC
    notification = first.create_notification()
    notification.activate()
    notification.wait_on_device(second)
    assert second.record.waited == {first.record.handle: 1}
    notification.native.call("WaitOnDevice", None)
    notification.release()
    first.on_run_end()
    with pytest.raises(ProviderError, match="the device is gone"):
        first.flush()
    first.release()
    second.release()
    assert log == [
        "activate",
        "b waits",
        "the host waits",
        "release notification",
        "on_run_end",
        "release a",
        "release b",
    ]
    assert len(handles.owned) == held
    with pytest.raises(ProviderError, match="released"):
        first.flush()


def test_a_lent_stream_stays_and_a_second_release_is_caught(violations):
    log = []
    with refrt_capi.export_stream(Recorded(log, "a"), owned=False) as exported:
        native = Native("OrtSyncStreamImpl", exported.address)
        assert native.version == table.API_VERSION
    native.call("Release")
    assert log == []
    assert "released before" in violations.popitem()[0]
