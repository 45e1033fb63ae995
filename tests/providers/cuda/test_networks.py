"""Small versions of the timed networks: what they launch, that they are right, and that they replay."""

import runpy
import threading

import numpy as np
import pytest

import refrt
from refrt.providers.cuda.anchors import launcher
from tests.providers.cuda.networks import gpu_launches, gpu_models, normal, small_networks
from tests.providers.cuda.standin.runtime import Counters
from tests.providers.cuda.twins import check, load, machine_of
from tests.support import ROOT, parse_model, relative_error

TOOLS = ROOT / "tools"


@pytest.fixture(autouse=True)
def small_work_counts(monkeypatch):
    monkeypatch.setattr(launcher, "LEAST_WORK", 1)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_no_network_has_a_host_step_or_a_needless_copy(dtype):
    lines = {name: gpu_launches.listing_of(network).lines for name, network in small_networks(dtype).items()}
    assert [line for listed in lines.values() for line in listed if line.is_flaw or "CuPy" in line.what] == []
    resnet, bert, llama = ([line.what for line in listed] for listed in lines.values())
    assert resnet.count("cuDNN convolution + bias + residual + ReLU") == 3 and len(resnet) == 16
    assert bert.count("cuBLASLt product + bias + residual") == 4 and len(bert) == 1 + 2 * 10
    assert sum(what.count("product of few rows") == 3 for what in llama) == 2 and len(llama) <= 4 + 2 * 11


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ("a = Softmax(x) t = Transpose(a) r = Reshape(t, flat) y = Softmax(r)", "copy"),
        ("y = Unique(x)", "host: it has no kernel for a GPU"),
    ],
)
def test_the_listing_finds_planted_flaws(body, told):
    model = parse_model(f"g (float[3, 4] x) => (float[] y) <int64[1] flat = {{-1}}> {{ {body} }}")
    lines = gpu_launches.listing_of(gpu_models.Network(model, {"x": normal(3, 4)})).lines
    assert [line.what for line in lines if line.is_flaw] == [told]


@pytest.mark.parametrize(("name", "dtype"), [("resnet", "float16"), ("bert", "float32")])
def test_a_plain_run_replays_a_graph_once_its_shapes_repeat(cupy, name, dtype):
    model, feeds, _ = small_networks(dtype)[name]
    others = [{key: np.roll(x, shift) for key, x in feeds.items()} for shift in range(3)]
    assert machine_of(check(model, *others, tolerance=1e-5)).recordings == 1


def test_a_growing_cache_is_recorded_once(cupy):
    network = small_networks("float16")["llama"]
    sessions = load(network.model, strict=True), refrt.load(network.model, providers=["reference"])
    bound = [gpu_models.bound(session, network) for session in sessions]
    for past in range(9, 15):
        step = {"ids": np.array([[past]]), "last": np.int32([past]), "total": np.array(past + 1, np.int32)}
        y, expected = (next(iter(s.run(step, bindings=b).values())) for s, (b, _) in zip(sessions, bound, strict=True))
        assert relative_error(y, expected) < 5e-3
    machine = machine_of(sessions[0])
    assert (machine.recordings, machine.growths, machine.fallbacks) == (1, 1, 0)
    assert {binding.transfers.in_place_writes for binding in bound[0][0]} == {6}


def test_a_growing_cache_is_no_seam_in_a_capture(cupy):
    graph = """g (float[1, 8] x, float[n, 8] past) => (float[m, 8] present) {
        k = Neg(x) present = Concat<axis = 0>(past, k) }"""
    session, rows = load(parse_model(graph)), normal(5, 1, 8)
    cache = session.bind("past", "present", capacity=(8, 8), shape=(0, 8))
    run = session.capture({"x": rows[0]}, bindings=[cache])
    for row in rows[1:]:
        run.replay({"x": row})
    assert not run.report.declines
    np.testing.assert_array_equal(cache.read()[-4:], -rows[1:, 0])


def test_a_replay_is_one_launch_beside_the_table(stand_in):
    model, feeds, _ = small_networks("float32")["bert"]
    session = load(model)
    for _ in range(2):
        session.run(feeds)
    launches, replays = Counters.launches, Counters.replays
    session.run(feeds)
    assert (Counters.launches - launches, Counters.replays - replays) == (1, 1)  # The one is the feed's upload.


def test_gpu_check_times_a_network_and_fails_a_wrong_one(stand_in, monkeypatch):
    monkeypatch.syspath_prepend(TOOLS)
    measure, network = runpy.run_path(str(TOOLS / "gpu_check.py"))["measure"], small_networks("float16")["llama"]
    assert list(next(measure(network, 0, threading.Lock()))) == ["refrt"]
    measure.__globals__["TOLERANCES"]["float16"] = 0
    with pytest.raises(SystemExit, match="wrong"):
        next(measure(network, 0, threading.Lock()))


@pytest.mark.parametrize(("ours", "met"), [((1.2, 0.7), True), ((1.4, 0.5), False), ((1.1, 1.0), False)])
def test_gpu_check_holds_the_ratios_to_both_targets(ours, met):
    table = runpy.run_path(str(TOOLS / "gpu_check.py"))["table"]
    times = {str(ms): {"refrt": ms, "eager": 3.0, "CUDA graph": 1.0, "torch.compile": 2.0} for ms in ours}
    assert table(times) == met and not table(times | {"late": {"refrt": 0.1, "eager": 1.0}})


def test_gpu_check_reports_nothing_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr("refrt.providers.cuda.probe", lambda index: "no NVIDIA driver is installed")
    monkeypatch.setattr("sys.argv", ["gpu_check.py"])
    monkeypatch.syspath_prepend(TOOLS)
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(TOOLS / "gpu_check.py"), run_name="__main__")
    assert "Nothing was checked" in capsys.readouterr().err
