"""A runner's slots, its queue, and its callers' states."""

import asyncio

import numpy as np
import pytest

import refrt
from refrt.serving import ModelState, Runner
from tests.serving.gates import PATIENCE, Gate, accumulator, artifact, feeds, in_thread, is_closed, until


@pytest.fixture
def gate():
    return Gate()


def start(runner, ticket, use_async=False):
    """Begin a run on another thread, and wait until the runner has accepted it."""
    before = runner.active + runner.queued
    if use_async:
        future = in_thread(asyncio.run, runner.run_async(feeds(ticket)))
    else:
        future = in_thread(runner.run, feeds(ticket))
    until(lambda: runner.active + runner.queued > before)
    return future


async def eventually(condition):
    await asyncio.to_thread(until, condition)


def test_blocking_and_async_calls_share_one_queue_in_order(gate):
    with Runner(artifact(100), **gate.options) as runner:
        runs = [start(runner, ticket, use_async=ticket % 2) for ticket in range(1, 7)]
        assert (runner.active, runner.queued) == (1, 5)
        gate.let_through(6, 5, 4, 3, 2, 1)
        assert [run.result(PATIENCE)["y"] for run in runs] == list(range(101, 107))
        assert gate.entered == list(range(1, 7))
        assert (runner.peak_concurrency, runner.active, runner.queued) == (1, 0, 0)


def test_a_pool_runs_as_many_as_it_has_slots_on_one_session(gate):
    with Runner(gate.compile(artifact()), pool_size=3) as runner:
        runs = [start(runner, ticket, use_async=ticket % 2) for ticket in range(1, 6)]
        until(lambda: len(gate.entered) == 3)
        assert (sorted(gate.entered), runner.queued) == ([1, 2, 3], 2)
        gate.let_through(2)
        until(lambda: len(gate.entered) == 4)
        assert (gate.entered[-1], runner.queued) == (4, 1)
        gate.let_through(1, 3, 4, 5)
        assert [run.result(PATIENCE)["y"] for run in runs] == [1, 2, 3, 4, 5]
        assert (runner.pool_size, runner.peak_concurrency) == (3, 3)


def test_a_failed_or_cancelled_run_frees_its_slot(gate):
    token = refrt.CancellationToken()
    token.cancel()
    with Runner(artifact(), **gate.options) as runner:
        with pytest.raises(refrt.ProviderError, match="fell over"):
            runner.run(feeds(-1))
        with pytest.raises(refrt.InvalidInputError, match="missing"):
            asyncio.run(runner.run_async({}))
        with pytest.raises(refrt.RunCancelledError):
            runner.run(feeds(0), cancel=token)
        assert runner.active == 0
        assert runner.run(feeds(0), ["held"]) == {"held": 0}


def test_cancelling_a_task_skips_a_waiting_run_and_lets_a_running_one_keep_its_slot(gate):
    async def scenario():
        async with await Runner.create_async(artifact(), **gate.options) as runner:
            first, second, third = (asyncio.create_task(runner.run_async(feeds(ticket))) for ticket in (1, 2, 3))
            await eventually(lambda: gate.entered == [1])
            first.cancel()
            second.cancel()
            await asyncio.wait([first, second])
            assert first.cancelled()
            assert (runner.active, runner.queued) == (1, 1)
            gate.let_through(1, 3)
            assert (await third)["y"] == 3
            assert (gate.entered, runner.peak_concurrency) == ([1, 3], 1)
        assert runner.closed

    asyncio.run(scenario())


def test_close_refuses_new_runs_and_waits_for_accepted_ones(gate):
    session = gate.compile(artifact())
    runner = Runner(session)
    runs = [start(runner, 1), start(runner, 2, use_async=True)]
    closing = in_thread(runner.close)
    until(lambda: runner.closed)
    for refused in (lambda: runner.run(feeds(0)), lambda: asyncio.run(runner.run_async(feeds(0)))):
        with pytest.raises(refrt.InvalidInputError, match="closed"):
            refused()
    assert not closing.done()
    assert not is_closed(session)
    gate.let_through(1, 2)
    closing.result(PATIENCE)
    assert [run.result(PATIENCE)["y"] for run in runs] == [1, 2]
    assert is_closed(session)
    runner.close()
    asyncio.run(runner.close_async())


def test_a_blocking_close_on_the_event_loop_does_not_starve_its_tasks(gate):
    async def scenario():
        runner = Runner(artifact(7), **gate.options)
        tasks = [asyncio.create_task(runner.run_async(feeds(0))) for _ in range(20)]
        await asyncio.sleep(0)
        runner.close()
        return [result["y"] for result in await asyncio.gather(*tasks)]

    assert in_thread(asyncio.run, scenario()).result(PATIENCE) == [7] * 20


def step(runner, x, state):
    return runner.run({"x": np.float32([[x]])}, state=state)["y"].item()


def test_each_caller_has_a_state_of_its_own():
    with Runner(accumulator(), pool_size=2) as runner:
        assert runner.stateful
        assert [meta.name for meta in (*runner.inputs, *runner.outputs)] == ["x", "y"]

        def caller(x):
            state = ModelState()
            return [step(runner, x, state) for _ in range(30)]

        runs = {x: in_thread(caller, x) for x in (1, 100, 10000)}
        for x, run in runs.items():
            assert run.result(PATIENCE) == [x * count for count in range(1, 31)]
        assert [step(runner, 5, None) for _ in range(2)] == [5, 5]


def test_runs_on_one_state_happen_in_order_even_in_a_pool():
    async def scenario(runner, state):
        calls = [runner.run_async({"x": np.float32([[x]])}, state=state) for x in range(40)]
        return [result["y"].item() for result in await asyncio.gather(*calls)]

    with Runner(accumulator(), pool_size=4) as runner:
        assert asyncio.run(scenario(runner, ModelState())) == np.cumsum(range(40)).tolist()
        assert runner.peak_concurrency == 1


def test_a_state_survives_a_failure_can_be_reset_and_stays_with_its_model():
    state = ModelState()
    with Runner(accumulator()) as runner, Runner(accumulator(gain=2)) as other:
        step(runner, 3, state)
        with pytest.raises(refrt.InvalidInputError, match="shape"):
            runner.run({"x": np.float32([1])}, state=state)
        with pytest.raises(refrt.InvalidInputError, match="another model"):
            step(other, 1, state)
        assert step(runner, 4, state) == 7
        state.reset()
        assert step(other, 4, state) == 8


def test_bad_arguments(gate):
    for pool_size in (0, -1, 1.5, "2"):
        with pytest.raises(refrt.InvalidInputError, match="pool_size"):
            Runner(artifact(), pool_size, **gate.options)
    with pytest.raises(refrt.InvalidInputError, match="already compiled"):
        Runner(gate.compile(artifact()), threads=1)
    with pytest.raises(refrt.InvalidInputError, match="ModelState"):
        Runner(gate.compile(artifact())).run(feeds(0), state={})
