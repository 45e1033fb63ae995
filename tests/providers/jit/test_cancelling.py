"""A token is watched by the native loop, so a run that can be cancelled costs no more than any other."""

import ctypes

import numpy as np
import pytest

import refrt
from refrt.providers.jit.runner import LoopRunner
from tests.support import parse_model

X = np.eye(4, dtype=np.float32)
CHAIN = "g (float[4, 4] x) => (float[4, 4] y) { a = MatMul(x, x) b = MatMul(a, x) y = MatMul(b, x) }"


def test_a_cancelled_run_stops_before_its_next_kernel(monkeypatch):
    session, token, calls, run = refrt.load(parse_model(CHAIN)), refrt.CancellationToken(), [], LoopRunner.run
    session.run({"x": X})
    y = np.full_like(X, 7)

    def watched(runner, commands, count, arrays, lent, stop):
        calls.append(count)
        token.cancelled = len(calls) == 1  # As another thread would, once the run is under way.
        assert ctypes.c_int64.from_address(stop).value == token.cancelled
        return run(runner, commands, count, arrays, lent, stop)

    monkeypatch.setattr(LoopRunner, "run", watched)
    bindings = [session.bind(output="y", buffer=y)]
    with pytest.raises(refrt.RunCancelledError):
        session.run({"x": X}, bindings=bindings, cancel=token)
    assert (y == 7).all()
    token.reset()
    session.run({"x": X}, bindings=bindings, cancel=token)
    assert (y == X).all() and len(calls) == 2 and calls[1] >= 3
