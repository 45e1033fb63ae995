import _thread
import gc
import pickle
import signal
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refrt
from refrt import InvalidInputError, LimitError, RunCancelledError, WarmupShape
from tests.session.fakes import fake_provider
from tests.session.models import branching, chain, counting_loop, floats, perceptron
from tests.support import parse_model

ENDLESS = {"x": floats(1), "count": np.array(-1)}


def test_any_value_can_be_fetched():
    session = refrt.load(chain())
    for _ in range(2):
        results = session.run({"x": floats(-1, 2)}, ["b", "x", "y"])
        assert {name: y.tolist() for name, y in results.items()} == {"b": [0, -2], "x": [-1, 2], "y": [-1, 0]}
        assert list(session.run({"x": floats(-1, 2)}, ["y", "x", "b"])) == ["y", "x", "b"]
    assert session.counters.plans_built == 2


@pytest.mark.parametrize("optimization", ["none", "all"])
def test_values_within_bodies_can_be_fetched(optimization):
    loop = refrt.load(counting_loop(), optimization=optimization)
    for names in (["new", "i", "y"], ["new"], ["new"]):
        results = loop.run({"x": floats(1), "count": np.array(3)}, names)
        assert [y.tolist() for y in results["new"]] == [[2], [4], [8]] and list(results) == names
    branches = refrt.load(branching(), optimization=optimization)
    results = branches.run({"x": floats(2), "flag": np.array(True)}, ["negated", "twice"])
    assert results["negated"] == -2 and results["twice"] is None
    with pytest.raises(InvalidInputError, match='Did you mean "negated"'):
        branches.run({"x": floats(2), "flag": np.array(True)}, ["negate"])


def test_a_value_in_a_branch_that_nothing_reads_within_a_loop():
    model = parse_model(
        """g (int64 n) => (int64[k] all) {
            all = Loop(n, "") <body = body (int64 i, bool go) => (bool go, int64 same) {
                same = Identity(i)
                odd = Mod(i, two)
                flag = Cast<to = 9>(odd)
                unused = If(flag) <then_branch = a () => (int64 square) { square = Mul(i, i) },
                                   else_branch = b () => (int64 other) { other = Neg(i) }>
            }>
        }""",
        two=np.int64(2),
    )
    results = refrt.load(model).run({"n": 6}, ["square", "all"])
    assert results["square"] == [1, 9, 25] and results["all"].tolist() == list(range(6))


def test_a_body_is_planned_once():
    session = refrt.load(counting_loop())
    for count in (3, 4):
        session.run({"x": floats(1), "count": np.array(count)})
    assert session.control_flow_stats == refrt.ControlFlowStats(builds=1, runs=7)


def test_evicted_plans_are_released():
    nodes = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(20))
    session = refrt.load(parse_model(f"g (float[1] v0) => (float[1] v20) {{ {nodes} }}"), providers=["reference"])
    first = weakref.ref(session._plans.get(("v1",), frozenset()).executor)
    for i in range(1, 20):
        assert session.run({"v0": floats(1)}, [f"v{i}"])[f"v{i}"] == (-1) ** i
    gc.collect()
    assert first() is None


@pytest.mark.parametrize("providers", [None, ["reference"]])
def test_eight_threads_get_the_answers_of_one(providers):
    rng = np.random.default_rng(0)
    jobs = [
        ({"x": rng.standard_normal((1 + i % 23, 16), np.float32)}, ["r"] if i % 5 == 0 else None) for i in range(400)
    ]
    alone, shared = (refrt.load(perceptron(), providers=providers, kernel_cache_size=8) for _ in range(2))
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda job: shared.run(*job), jobs))
    for job, answer in zip(jobs, answers, strict=True):
        np.testing.assert_equal(answer, alone.run(*job))


def test_a_timeout_ends_an_endless_loop_and_the_session_lives_on():
    session = refrt.load(counting_loop())
    with pytest.raises(RunCancelledError, match=r"timeout of 0\.02 s"):
        session.run(ENDLESS, timeout=0.02)
    assert session.run({"x": floats(1), "count": np.array(2)}, timeout=600)["y"] == 4


@pytest.mark.parametrize("arguments", [{"timeout": 0}, {"timeout": "1"}, {"timeout": np.nan}, {"cancel": True}])
def test_bad_timeouts_and_tokens_are_refused(arguments):
    with pytest.raises(InvalidInputError):
        refrt.load(chain()).run({"x": floats(1)}, **arguments)


def once_looping(session, action):
    """Call `action` on another thread as soon as the loop has begun."""

    def watch():
        while not session.control_flow_stats.runs:
            threading.Event().wait(0.001)
        action()

    threading.Thread(target=watch, daemon=True).start()


def test_another_thread_can_cancel():
    session, token = refrt.load(counting_loop()), refrt.CancellationToken()
    once_looping(session, token.cancel)
    with pytest.raises(RunCancelledError, match="was cancelled"):
        session.run(ENDLESS, cancel=token)
    token.reset()
    assert session.run({"x": floats(1), "count": np.array(1)}, cancel=token)["y"] == 2


def test_ctrl_c_ends_an_endless_loop():
    session = refrt.load(counting_loop())
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    try:
        once_looping(session, _thread.interrupt_main)
        with pytest.raises(KeyboardInterrupt):
            session.run(ENDLESS)
    finally:
        signal.signal(signal.SIGINT, before)
    assert session.run({"x": floats(1), "count": np.array(1)})["y"] == 2


def test_closing_waits_for_the_run_in_progress():
    registry, closes_seen = refrt.OperatorRegistry(), []

    @registry.op("Neg")
    def closing(x):
        session.close()
        closes_seen.append(counts["closes"])
        return -x

    with fake_provider("Add") as counts:
        session = refrt.load(chain(), providers=["fake"], operators=registry)
    assert session.run({"x": floats(1)})["y"] == 0
    assert (closes_seen, counts["closes"]) == ([0], 1)
    with pytest.raises(InvalidInputError, match="closed"):
        session.run({"x": floats(1)})
    assert counts["closes"] == 1


def test_a_dropped_session_releases_its_providers():
    with fake_provider("Add") as counts:
        refrt.load(chain(), providers=["fake"]).run({"x": floats(1)})
    assert counts["closes"] == 1


@pytest.mark.parametrize("shape", [WarmupShape(n=300), WarmupShape({"x": (300, 16)}), {"x": np.ones((300, 16), "f")}])
def test_after_warm_up_a_run_prepares_nothing(shape):
    session = refrt.load(perceptron(), device="cpu", warmup=[shape])
    counters, cache = session.counters, session.cache_stats
    assert cache.misses > 0
    session.run({"x": np.zeros((300, 16), np.float32)})
    assert session.counters == counters
    assert session.cache_stats.misses == cache.misses and session.cache_stats.hits > cache.hits


def test_warm_up_finds_valid_indices():
    model = parse_model("g (int64[n] i) => (float[n] y) { y = Gather(table, i) }", table=floats(7))
    session = refrt.load(model, warmup=[{"n": 2}], profiling=True)
    assert {phase.name: phase.calls for phase in session.profile.phases}["warm up"] == 2


@pytest.mark.parametrize(
    ("shape", "message"),
    [({}, "leaves the shape"), ({"m": 1}, "no symbolic dimension"), ({"z": (1,)}, "no input"), ({"x": (1, 3)}, "16")],
)
def test_bad_warm_up_shapes_are_refused(shape, message):
    with pytest.raises(InvalidInputError, match=message):
        refrt.load(perceptron(), warmup=[shape])


def test_the_kernel_cache_is_bounded():
    session = refrt.load(perceptron(), device="cpu", kernel_cache_size=2)
    for rows in (1, 2, 2, 3, 1):
        session.run({"x": np.ones((rows, 16), np.float32)})
    assert session.cache_stats == refrt.CacheStats(entries=2, hits=1, misses=4, evictions=2)


@pytest.mark.parametrize("providers", [None, ["reference"]])
def test_the_memory_limit_is_enforced(providers):
    session = refrt.load(perceptron(), providers=providers, memory_limit=1 << 20)
    for _ in range(3):
        session.run({"x": np.ones((2000, 16), np.float32)})
    assert 2000 * 64 <= session.counters.peak_memory <= 1 << 20
    with pytest.raises(LimitError, match="memory_limit"):
        session.run({"x": np.ones((12_000, 16), np.float32)})
    assert session.run({"x": np.ones((1, 16), np.float32)})["y"].shape == (1, 16)


def test_the_memory_limit_counts_live_values_only():
    nodes = " ".join(f"v{i + 1} = Neg(v{i})" for i in range(10))
    model = parse_model(f"g (float[n] v0) => (float[1, n] y) {{ {nodes} y = Unsqueeze(v10, zero) }}", zero=[0])
    session = refrt.load(model, providers=["reference"], memory_limit=8000)
    session.run({"v0": np.ones(1000, np.float32)})
    assert (session.counters.peak_memory, session.counters.memory_in_use) == (8000, 0)
    with pytest.raises(LimitError):
        session.run({"v0": np.ones(1000, np.float32)}, ["v1", "y"])
    assert session.counters.memory_in_use == 0


def test_the_memory_limit_stops_a_growing_loop_and_a_huge_tensor():
    growing = parse_model(
        """g (float[n] x) => (float[k, n] all) {
            all = Loop("", "") <body = b (int64 i, bool go) => (bool go, float[n] step) { step = Neg(x) }>
        }"""
    )
    with pytest.raises(LimitError, match="memory_limit"):
        refrt.load(growing, memory_limit=1 << 20).run({"x": np.ones(10_000, np.float32)})
    huge = parse_model("g (int64[1] n) => (float[k] y) { y = ConstantOfShape(n) }")
    with pytest.raises(LimitError, match="memory_limit"):
        refrt.load(huge, memory_limit=1 << 20).run({"n": [1 << 28]})


@pytest.mark.parametrize("providers", [None, ["reference"]])
@pytest.mark.parametrize("operator", ["Add", "MatMul"])
def test_the_memory_limit_refuses_before_it_allocates(providers, operator):
    model = parse_model(f"g (float[n, 1] a, float[1, n] b) => (float[n, n] y) {{ y = {operator}(a, b) }}")
    session = refrt.load(model, providers=providers, memory_limit=1 << 20, warmup=[{"n": 100}])
    column = np.ones((4000, 1), np.float32)
    tracemalloc.start()
    with pytest.raises(LimitError, match="memory_limit"):
        session.run({"a": column, "b": column.reshape(1, -1)})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4000 * 4000


@pytest.mark.parametrize("names", [None, ["y"]])
def test_onnxruntimes_order_of_arguments_is_answered_with_ours(names):
    with pytest.raises(refrt.InvalidInputError, match=r"feeds first.*\n.*session\.run\(feeds\).*refrt\.compat"):
        refrt.load(chain(), providers=["reference"]).run(names, {"x": np.float32([1])})


def test_pickling_a_session_says_what_to_do_instead():
    with pytest.raises(TypeError, match=r"cannot be pickled.*\n.*call refrt\.load there"):
        pickle.dumps(refrt.load(chain(), providers=["reference"]))


@pytest.mark.parametrize("provider", ["jit", "reference"])
@pytest.mark.parametrize("outputs", [None, ["maps"], ["p", "maps"], ["maps", "x"], ["label"]])
def test_repeated_runs_of_a_classifier_give_new_maps_like_the_first(provider, outputs):
    graph = """g (float[n, 2] x) => (label, maps) {
        p = Softmax(x)  label = ArgMax<axis=1>(p)  maps = ai.onnx.ml.ZipMap<classlabels_int64s=[7, 3]>(p) }"""
    model = parse_model(graph, imports='"ai.onnx.ml": 3')
    session = refrt.load(model, providers=[provider])
    for rows in (1, 1, 3, 3, 1, 0, 0):
        feeds = {"x": np.arange(2 * rows, dtype=np.float32).reshape(rows, 2) ** 2}
        first, repeated = refrt.load(model, providers=[provider]).run(feeds, outputs), session.run(feeds, outputs)
        assert repr(repeated) == repr(first)
        for row in repeated.get("maps", ()):
            row.clear()
