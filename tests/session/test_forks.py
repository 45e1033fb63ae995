"""A forked child can use what it inherits, wherever another thread was at the fork."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl

import refrt
from refrt import _forks, eager
from refrt.model import native
from refrt.providers.jit.kernels.micro import Micro
from refrt.serving import ModelArtifact, ModelState, Runner, RunnerCache, Runtime
from tests.serving.gates import PATIENCE, Gate, accumulator, artifact, feeds, in_thread, is_closed, until
from tests.session.models import chain, floats, perceptron
from tests.support import parse_model

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]
X = {"x": floats(-1, 2)}
PACKAGE = Path(refrt.__file__).parent


def in_child(work):
    """The status of a child that does `work`: 0 if that gives something true, and -SIGALRM if it hangs."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(PATIENCE)
        os._exit(0 if work() else 1)
    finally:
        os._exit(2)


def forks_at_each_lock(work, childs_work=None):
    """Does `work`, while another thread forks a child at each line that is reached with a lock of refrt's held."""
    children = {}

    def at_line(frame, event, _):
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        is_new = event == "line" and place.startswith(str(PACKAGE)) and place not in children
        if is_new and not _forks._busy and any(lock._is_owned() for lock in list(_forks._locks)):
            children[place] = in_thread(in_child, childs_work or work).result()
        return at_line if frame.f_code.co_filename.startswith(str(PACKAGE)) else None

    assert work()
    sys.settrace(at_line)
    try:
        assert work()
    finally:
        sys.settrace(None)
    assert children
    assert {place: status for place, status in children.items() if status} == {}


def is_right(results):
    return results["y"].tolist() == [-1, 0]


@pytest.mark.parametrize("options", [{}, {"providers": ["reference"], "memory_limit": 1000, "profiling": True}])
def test_a_session(options):
    session = refrt.load(chain(), **options)
    forks_at_each_lock(lambda: is_right(session.run(X)) and session.run(X, ["b"])["b"].tolist() == [0, -2])


def test_a_captured_run():
    captured = refrt.load(chain()).capture(X)
    forks_at_each_lock(lambda: is_right(captured.replay(X)))


def test_eager_calls():
    forks_at_each_lock(lambda: eager.ops.neg(eager.tensor(X["x"])).tolist() == [1, -2])


def test_a_runner_of_one_slot():
    with Runner(chain()) as runner:

        def use_and_close():
            with runner:
                return is_right(runner.run(X)) and is_right(asyncio.run(runner.run_async(X)))

        assert is_right(asyncio.run(runner.run_async(X)))
        forks_at_each_lock(lambda: is_right(runner.run(X)), use_and_close)


@pytest.mark.parametrize("make", [RunnerCache, Runtime])
@pytest.mark.parametrize("held_in", ["compile", "run"])
def test_a_server_does_not_wait_for_the_parents_callers(make, held_in):
    gate, compiling, go, parent = Gate(), threading.Event(), threading.Event(), os.getpid()

    def compiler(model, key):
        compiling.set()
        assert held_in == "run" or os.getpid() != parent or go.wait(PATIENCE)
        return gate.compile(model)

    def use_and_close():
        with server:
            answers = server.run(artifact(), feeds(0)), asyncio.run(server.run_async(artifact(), feeds(0)))
        return answers == ({"y": 0}, {"y": 0}) and is_closed(*gate.sessions)

    with make(compiler=compiler) as server:
        held = in_thread(server.run, artifact(), feeds(1))
        until(lambda: gate.entered if held_in == "run" else compiling.is_set())
        status = in_child(use_and_close)
        go.set()
        gate.let_through(1)
    assert (status, held.result(PATIENCE)["y"]) == (0, 1)


def test_a_state_goes_on_without_the_parents_tasks():
    model, state, one = ModelArtifact(accumulator()), ModelState(), {"x": np.float32([[1]])}
    go, parent = threading.Event(), os.getpid()

    def compiler(model, key):
        assert os.getpid() != parent or go.wait(PATIENCE)
        return refrt.load(model.data, providers=["reference"])

    with RunnerCache(compiler=compiler) as cache:
        held = in_thread(asyncio.run, cache.run_async(model, one, state=state))
        until(lambda: cache.metrics().misses)
        status = in_child(lambda: asyncio.run(cache.run_async(model, one, state=state))["y"] == 1)
        go.set()
        assert (status, held.result(PATIENCE)["y"]) == (0, 1)


def test_the_parents_runs_leave_neither_memory_in_use_nor_a_bound_on_blas():
    gate = Gate()
    graph = "g (int64 x, int64[600] z) => (y) { a = Neg(z) b = Add(a, x) c = Hold(b) y = Add(b, c) }"
    gate.options["operators"].op("Hold", domain="test", types=["b"])(lambda b: b + gate._hold(b[0]))
    model = parse_model(graph.replace("Hold", "test.Hold"), imports='"test": 1')
    session = refrt.load(model, memory_limit=1 << 20, threads=1, **gate.options)

    def blas_threads():
        return [library["num_threads"] for library in threadpoolctl.threadpool_info()]

    with threadpoolctl.threadpool_limits(2):
        before = blas_threads()
        held = in_thread(session.run, feeds(1) | {"z": np.zeros(600, np.int64)})
        until(lambda: gate.entered)
        in_use, status = (
            session.counters.memory_in_use,
            in_child(lambda: session.counters.memory_in_use == 0 and blas_threads() == before),
        )
        gate.let_through(1)
        held.result(PATIENCE)
    assert in_use > 0 and status == 0


def test_the_arena_of_a_run_in_flight_is_not_counted_in_the_child():
    session, x = refrt.load(perceptron()), {"x": np.ones((50, 16), np.float32)}
    captured = session.capture(x)
    session.run(x)
    arenas = session._resources.providers[0].machine.arenas
    before, in_flight = session.counters.memory_in_use, arenas.take(0)
    assert in_child(lambda: session.counters.memory_in_use == before - in_flight.size > 0 and captured.replay()) == 0


def test_a_fork_waits_for_products_on_the_threads_of_blas():
    """Otherwise OpenBLAS hangs, in the parent too, so a process of its own takes the risk."""
    script = """if True:
        import os, threading, numpy as np, threadpoolctl
        from refrt import eager
        threadpoolctl.threadpool_limits(2)
        x, done = np.ones((200, 200), np.float32), threading.Event()
        right = lambda: (eager.ops.matmul(x, x).numpy() == 200).all()
        def work():
            while not done.is_set():
                assert right()
        assert right()
        threading.Thread(target=work).start()
        statuses = [os.waitpid(os.fork() or os._exit(not right()), 0)[1] for _ in range(5)]
        done.set()
        print(statuses)"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=PATIENCE, check=True)
    assert done.stdout.strip() == "[0, 0, 0, 0, 0]"


def test_a_fork_waits_for_a_block_and_goes_before_the_next():
    order, leave = [], threading.Event()

    def block(name):
        with _forks.without_forks:
            order.append(name)
            assert leave.wait(PATIENCE)
            with _forks.without_forks:
                order.append(f"within {name}")

    first = in_thread(block, "first")
    until(lambda: order)
    forked = in_thread(in_child, lambda: order == ["first", "within first"])
    until(lambda: _forks._forking)
    second = in_thread(block, "second")
    leave.set()
    assert [job.result(PATIENCE) for job in (first, forked, second)] == [None, 0, None]


def test_a_child_has_a_helper_process_of_its_own():
    model = parse_model("g (float[3] x) => (y) { y = Neg(x) }")

    def helper_after_use():
        assert native.infer_shapes(model).graph.output[0].type.tensor_type.shape.dim[0].dim_value == 3
        return native._helper._process.pid

    parents = helper_after_use()
    assert in_child(lambda: helper_after_use() != parents) == 0
    assert helper_after_use() == parents


def test_no_module_makes_a_lock_that_a_child_could_inherit_held():
    plain = re.compile(r"(?<!turn = )threading\.(R?Lock|Condition|Semaphore)\(|functools\.cached_property")
    found = {path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py") if plain.search(path.read_text())}
    assert found == {"_forks.py"}


@pytest.mark.parametrize(
    ("graph", "weights", "shape"),
    [
        ("(float[n, 520] x) => (y) { y = MatMul(x, w) }", (520, 520), (3, 520)),
        ("(float[n, c, h, v] x) => (y) { y = Conv(x, w) }", (2048, 3, 7, 7), (2, 3, 9, 8)),
    ],
)
def test_children_share_weights_that_were_packed_before_any_run(graph, weights, shape, monkeypatch):
    session = refrt.load(parse_model(f"g {graph}", w=np.ones(weights, np.float32)), providers=["jit"])

    def runs_without_packing():
        monkeypatch.setattr(Micro, "pack", None)
        y = session.run({"x": np.ones(shape, np.float32)})["y"]
        return (y == np.prod(weights[1:])).all() and session.counters.reference_fallbacks == 0

    assert in_child(runs_without_packing) == 0
