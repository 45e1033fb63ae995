"""The runner cache, against a model of it and under racing threads."""

import asyncio
import random
import sys
import threading
from collections import Counter, OrderedDict
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import refrt
from refrt.serving import CacheMetrics, ModelState, RunnerCache, RunnerKey
from tests.serving.gates import PATIENCE, Gate, accumulator, artifact, feeds, in_thread, is_closed, until

MAX_ENTRIES, MAX_BYTES = 2, 2000
MODELS = [artifact(1000 * index, size) for index, size in enumerate((400, 500, 1100, 2000, 2001))]


@dataclass(eq=False)
class Compile:
    """What the model expects of one compile, and the handle that holds the real one back."""

    key: RunnerKey
    size: int
    calls: list = field(default_factory=list)
    go: threading.Event = field(default_factory=threading.Event)
    succeeds: bool = True
    session: object = None


class CacheMachine(RuleBasedStateMachine):
    """Every call is a thread of its own, held inside its compile or its run while other things happen to the cache."""

    def __init__(self):
        super().__init__()
        self.gate, self.cache = Gate(), RunnerCache(MAX_ENTRIES, MAX_BYTES)
        self.stored, self.joinable, self.counts = OrderedDict(), {}, Counter()
        self.compiling, self.compiled, self.compiler_calls = [], [], []

    def compiler(self, expected):
        def compile(model, key):
            self.compiler_calls.append(key)
            assert expected.go.wait(PATIENCE)
            if not expected.succeeds:
                raise refrt.ProviderError("no compile today")
            expected.session = self.gate.compile(model)
            return expected.session

        return compile

    @rule(
        index=st.integers(0, len(MODELS) - 1),
        variant=st.sampled_from([("auto", 1), ("auto", 1), ("auto", 2), ("cpu", 1)]),
        use_async=st.booleans(),
        at_once=st.booleans(),
    )
    def call(self, index, variant, use_async, at_once):
        model = MODELS[index]
        key = RunnerKey(model.digest, *variant)
        self.counts["hits" if key in self.stored else "misses"] += 1
        if key in self.stored:
            self.stored.move_to_end(key)
        elif key not in self.joinable:
            self.counts["compilations"] += 1
            self.joinable[key] = Compile(key, model.size)
            self.compiling.append(self.joinable[key])
        target = self.stored.get(key) or self.joinable[key]
        ticket = self.counts["hits"] + self.counts["misses"]
        options = {"device": key.device, "pool_size": key.pool_size, "compiler": self.compiler(target)}
        if use_async:
            future = in_thread(asyncio.run, self.cache.run_async(model, feeds(ticket), **options))
        else:
            future = in_thread(self.cache.run, model, feeds(ticket), **options)
        target.calls.append((ticket, ticket + 1000 * index, future))
        until(lambda: self.cache.metrics().hits + self.cache.metrics().misses == ticket)
        until(lambda: len(self.compiler_calls) >= self.counts["compilations"])
        if at_once and target in self.compiling:
            self.end_compile(self.compiling.index(target), succeeds=True)

    @precondition(lambda self: self.compiling)
    @rule(which=st.integers(0, 9), succeeds=st.booleans())
    def end_compile(self, which, succeeds):
        ended = self.compiling.pop(which % len(self.compiling))
        wanted = self.joinable.get(ended.key) is ended and self.joinable.pop(ended.key)
        ended.succeeds = succeeds
        ended.go.set()
        if not succeeds:
            for _, _, future in ended.calls:
                assert "no compile today" in str(future.exception(PATIENCE))
            return
        until(lambda: any(ticket in self.gate.entered for ticket, _, _ in ended.calls))
        self.compiled.append(ended)
        if wanted and ended.size <= MAX_BYTES:
            self.stored[ended.key] = ended
        while len(self.stored) > MAX_ENTRIES or self.resident() > MAX_BYTES:
            self.stored.popitem(last=False)
            self.counts["evictions"] += 1

    @precondition(lambda self: self.compiled)
    @rule(which=st.integers(0, 9))
    def end_runs(self, which):
        calls = self.compiled[which % len(self.compiled)].calls
        self.gate.let_through(*(ticket for ticket, _, _ in calls))
        while calls:
            _, expected, future = calls.pop()
            assert future.result(PATIENCE)["y"] == expected

    @rule()
    def clear(self):
        assert self.cache.clear() == len(self.stored)
        self.stored.clear()
        self.joinable.clear()

    def resident(self):
        return sum(entry.size for entry in self.stored.values())

    @invariant()
    def metrics_are_exact(self):
        counters = (self.counts[name] for name in ("hits", "misses", "compilations", "evictions"))
        assert self.cache.metrics() == CacheMetrics(
            *counters, len(self.stored), self.resident(), MAX_ENTRIES, MAX_BYTES
        )
        assert self.cache.keys() == tuple(self.stored)
        assert len(self.compiler_calls) == self.counts["compilations"]

    @invariant()
    def a_session_is_open_exactly_while_it_is_stored_or_in_use(self):
        for entry in self.compiled:
            if entry.calls or self.stored.get(entry.key) is entry:
                assert not is_closed(entry.session)
            else:
                until(lambda entry=entry: is_closed(entry.session))

    def teardown(self):
        while self.compiling:
            self.end_compile(0, succeeds=True)
        for which in range(len(self.compiled)):
            self.end_runs(which)
        self.cache.close()
        until(lambda: all(map(is_closed, self.gate.sessions)))


TestCacheAgainstItsModel = CacheMachine.TestCase
TestCacheAgainstItsModel.settings = settings(max_examples=50, stateful_step_count=40)


def test_counters_and_limits_hold_while_threads_race():
    gate = Gate()
    cache = RunnerCache(MAX_ENTRIES, MAX_BYTES, compiler=gate.compile)

    def caller(seed):
        rng = random.Random(seed)
        for index in rng.choices(range(4), k=60):
            assert cache.run(MODELS[index], feeds(0))["y"] == 1000 * index
            metrics = cache.metrics()
            assert metrics.entries <= MAX_ENTRIES
            assert metrics.resident_bytes <= MAX_BYTES

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for run in [in_thread(caller, seed) for seed in range(6)]:
            run.result(PATIENCE)
    finally:
        sys.setswitchinterval(interval)
    metrics = cache.metrics()
    assert metrics.hits + metrics.misses == 360
    assert metrics.compilations == len(gate.sessions) == metrics.evictions + metrics.entries > MAX_ENTRIES
    assert sum(not is_closed(session) for session in gate.sessions) == metrics.entries == cache.clear()


def test_the_default_limits():
    assert RunnerCache().metrics() == CacheMetrics(0, 0, 0, 0, 0, 0, 32, 64 * 2**20)


def test_a_compile_outlives_the_task_that_began_it():
    gate, go = Gate(), threading.Event()
    cache = RunnerCache(compiler=lambda model, key: go.wait(PATIENCE) and gate.compile(model))

    async def scenario():
        first, second = (asyncio.create_task(cache.run_async(MODELS[1], feeds(0))) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first])
        go.set()
        assert (await second)["y"] == 1000
        assert await cache.clear_async() == 1

    asyncio.run(scenario())
    until(lambda: is_closed(*gate.sessions))


def test_an_interrupted_compile_is_forgotten():
    gate, cache = Gate(), RunnerCache()

    def interrupted(model, key):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.run(MODELS[0], feeds(0), compiler=interrupted)
    assert cache.run(MODELS[0], feeds(0), compiler=gate.compile)["y"] == 0


def test_a_state_outlives_the_eviction_of_its_model():
    state, one = ModelState(), {"x": np.float32([[1]])}
    with RunnerCache(max_entries=1) as cache:
        for total in (1, 2, 3):
            assert cache.run(accumulator(), one, state=state)["y"] == total
            cache.run(accumulator(gain=2), one)
        assert cache.metrics().evictions == 5
    with pytest.raises(refrt.InvalidInputError, match="closed"):
        cache.run(accumulator(), one)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_entries": 0}, "max_entries"),
        ({"max_bytes": -1}, "max_bytes"),
        ({"device": "cpu"}, "part of each key"),
        ({"thread": 1}, "threads"),
        ({"threads": 1, "compiler": print}, "either"),
        ({"compiler": lambda model, key: None}, "gave NoneType"),
        ({"compiler": "jit"}, "a function"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(refrt.InvalidInputError, match=message):
        RunnerCache(**options).run(MODELS[0], feeds(0))
