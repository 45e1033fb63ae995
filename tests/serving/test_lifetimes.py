"""What caches and runtimes promise alike: closing, cancelling, and the order of runs on one state."""

import asyncio
import functools
import threading

import numpy as np
import pytest

import refrt
from refrt.serving import ModelArtifact, ModelState, Runner, RunnerCache, Runtime
from tests.serving.gates import PATIENCE, Gate, accumulator, artifact, feeds, in_thread, is_closed, until

servers = pytest.mark.parametrize("make", [RunnerCache, functools.partial(Runtime, fallback="cpu")])


def refuses(server):
    return "closed" in str(in_thread(server.run, b"no model").exception(PATIENCE))


@servers
@pytest.mark.parametrize("max_bytes", [0, 1000])
@pytest.mark.parametrize("close", [lambda server: server.close(), lambda server: asyncio.run(server.close_async())])
def test_close_waits_for_an_accepted_run_from_its_compile_on(make, max_bytes, close):
    gate, compiling, go = Gate(), threading.Event(), threading.Event()

    def compiler(model, key):
        if model != artifact():
            raise refrt.InvalidModelError("no model")
        compiling.set()
        assert go.wait(PATIENCE)
        return gate.compile(model)

    server = make(compiler=compiler, max_bytes=max_bytes)
    held = in_thread(server.run, artifact(), feeds(1))
    assert compiling.wait(PATIENCE)
    closing = in_thread(close, server)
    until(lambda: refuses(server))
    go.set()
    until(lambda: gate.entered)
    assert not closing.done()
    gate.let_through(1)
    closing.result(PATIENCE)
    assert is_closed(*gate.sessions)
    assert held.result(PATIENCE)["y"] == 1
    close(server)


@servers
def test_a_blocking_close_does_not_stall_the_loop_that_its_runs_need(make):
    gate = Gate()

    async def scenario():
        with make(compiler=gate.compile) as server:
            task = asyncio.create_task(server.run_async(artifact(), feeds(0)))
            await asyncio.sleep(0)
        await server.close_async()
        assert is_closed(*gate.sessions)
        return await task

    assert in_thread(asyncio.run, scenario()).result(PATIENCE)["y"] == 0


@servers
def test_a_token_takes_a_run_out_of_the_queue_and_is_not_retried(make):
    gate, token = Gate(), refrt.CancellationToken()
    with make(compiler=gate.compile) as server:
        held = in_thread(server.run, artifact(), feeds(1))
        until(lambda: gate.entered)
        waiting = in_thread(server.run, artifact(), feeds(2), cancel=token)
        token.cancel()
        error = waiting.exception(PATIENCE)
        gate.let_through(1)
    assert isinstance(error, refrt.RunCancelledError)
    assert (held.result(PATIENCE)["y"], gate.entered, len(gate.sessions)) == (1, [1], 1)


@servers
def test_tasks_on_one_state_keep_their_order(make):
    data, state = accumulator(), ModelState()

    async def scenario():
        async with make(providers=["reference"]) as server:
            models = [data, data, ModelArtifact(data), data]  # An artifact is not hashed, so it could overtake.
            calls = (server.run_async(m, {"x": np.float32([[10**i]])}, state=state) for i, m in enumerate(models))
            tasks = list(map(asyncio.create_task, calls))
            await asyncio.sleep(0)
            tasks.pop(1).cancel()
            return [result["y"].item() for result in await asyncio.gather(*tasks)]

    assert asyncio.run(scenario()) == [1, 101, 1101]


def test_a_state_goes_on_after_a_long_line_of_its_tasks_is_cancelled():
    model, state, go = ModelArtifact(accumulator()), ModelState(), threading.Event()

    async def scenario():
        async with RunnerCache(compiler=lambda model, key: go.wait(PATIENCE) and refrt.load(model.data)) as cache:
            calls = (cache.run_async(model, {"x": np.float32([[1]])}, state=state) for _ in range(1500))
            first, *abandoned, last = map(asyncio.create_task, calls)
            await asyncio.sleep(0)
            for task in abandoned:
                task.cancel()
            await asyncio.wait(abandoned)
            go.set()
            return (await first)["y"], (await asyncio.wait_for(last, PATIENCE))["y"]

    assert asyncio.run(scenario()) == (1, 2)


def test_a_run_that_is_cancelled_in_its_last_kernel_leaves_the_state(monkeypatch):
    session, token, state = refrt.load(accumulator(), providers=["reference"]), refrt.CancellationToken(), ModelState()
    run, one = session._runner.advance, {"x": np.float32([[1]])}
    monkeypatch.setattr(session._runner, "advance", lambda *arguments: (run(*arguments), token.cancel())[0])
    with Runner(session, np.int64(2)) as runner:
        with pytest.raises(refrt.RunCancelledError):
            runner.run(one, state=state, cancel=token)
        assert runner.run(one, state=state)["y"] == 1
