"""A session's work is linear in the number of nodes, inputs, outputs and bindings. It is counted in calls."""

import cProfile
import pstats

import numpy as np
import pytest

import refrt
from tests.support import parse_model

X = np.ones(2, np.float32)


def each(pattern, count, separator=", "):
    return separator.join(pattern.replace("#", str(number)) for number in range(count))


def load(graph):
    return refrt.load(parse_model(graph), providers=["reference"])


def wide(count):
    nodes = each("y# = Neg(x#)", count, " ")
    return load(f"g ({each('float[2] x#', count)}) => ({each('float[2] y#', count)}) {{ {nodes} }}")


def constant_outputs(count):
    nodes = each("y# = Constant<value_floats = [#.0]>()", count, " ")
    session = load(f"g () => ({each('y#', count)}) {{ {nodes} }}")
    assert [meta.shape for meta in session.outputs] == [(1,)] * count
    assert [y.item() for y in session.run().values()] == list(range(count))


def bound_state(count):
    session = wide(count)
    state = [session.bind(f"x{number}", f"y{number}", buffer=X.copy()) for number in range(count)]
    session.run(bindings=state)
    assert state[-1].read().tolist() == [-1, -1]


def bound_outputs(count):
    session = wide(count)
    outputs = [session.bind(output=f"y{number}") for number in range(count)]
    session.run({f"x{number}": X for number in range(count)}, bindings=outputs)
    assert outputs[-1].read().tolist() == [-1, -1]


def values_within_a_body(count):
    branch = f"a () => (float[2] v0) {{ {each('v# = Neg(x)', count, ' ')} }}"
    choice = f"y = If(flag) <then_branch = {branch}, else_branch = b () => (float[2] w) {{ w = Abs(x) }}>"
    session = load(f"g (float[2] x, bool flag) => (float[2] y) {{ {choice} }}")
    results = session.run({"x": X, "flag": True}, [f"v{number}" for number in range(count)])
    assert [y.tolist() for y in results.values()] == [[-1, -1]] * count


def calls(job, count):
    profile = cProfile.Profile()
    profile.runcall(job, count)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize("job", [constant_outputs, bound_state, bound_outputs, values_within_a_body])
def test_four_times_the_size_takes_four_times_the_calls(job):
    job(2)  # Imports and caches.
    assert calls(job, 200) < 4.2 * calls(job, 50)
