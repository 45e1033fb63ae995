"""Runs a model on the JIT, for each target of this machine, and holds it to the judge and the reference kernels."""

import numpy as np

import refrt
from refrt.providers.context import RunContext
from refrt.providers.jit.codegen.target import host_targets
from refrt.values.dtypes import BFLOAT16, FLOAT16, FLOATS
from refrt_conformance.arbiter.trial import Arbiter, Trial
from tests.support import node_model

TARGETS = [name for name in host_targets() if name != "avx2-vnni"]


def random(*shape, dtype=np.float32, seed=0):
    rng = np.random.default_rng([seed, *shape])
    if np.dtype(dtype) in FLOATS:
        return rng.standard_normal(shape).astype(dtype)
    if dtype is bool:
        return rng.random(shape) < 0.5
    limits = np.iinfo(dtype)
    return rng.integers(max(limits.min, -1000), min(limits.max, 1000), shape, dtype, endpoint=True)


def load(model, target=None, **options):
    return refrt.load(model, providers=[("jit", {"target": target or TARGETS[0]})], threads=2, **options)


def machine_of(session):
    return session._runner.plans.resources.providers[0].machine


def traces_of(session):
    return sum(len(step.program._traces) for step in session._runner.plans.main.executor.plan.steps)


def assert_same(actual, expected, tolerance):
    """Exact for integers; for floats, NaN and infinity in the same places and the rest close to the largest value."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype not in FLOATS:
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = {FLOAT16: 2e-3, BFLOAT16: 1.6e-2}.get(expected.dtype, tolerance)
    if expected.dtype == BFLOAT16:
        actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)


def check(model, *feeds, tolerance=2e-6, targets=TARGETS, **options):
    """Every node must run as native code, for each set of feeds. Gives the last target's session.

    The judge bounds each element by its own magnitude, which a tolerance relative to the largest one does not.
    """
    arbiter = Arbiter(Trial(model, feeds))
    twin = refrt.load(model, providers=["reference"], optimization="none")
    expected = [twin.run(feed) for feed in feeds]
    for target in targets:
        session = load(model, target, **options)
        assert [(p.operator, p.declines[0].reason) for p in session.placements if p.provider != "jit"] == []
        for number, (feed, wanted) in enumerate(zip(feeds, expected, strict=True)):
            outputs = session.run(feed)
            assert arbiter.rule(number, [outputs[name] for name in arbiter.program.output_names]).deviations == []
            for name, value in outputs.items():
                assert_same(value, wanted[name], tolerance)
        assert list(machine_of(session).fallback_reasons) == []
    return session


def check_node(name, *inputs, tolerance=2e-6, targets=TARGETS, **options):
    return check(*node_model(name, inputs, **options), tolerance=tolerance, targets=targets)


def kernels_run(session, feeds):
    """The operator that each kernel of a run is counted for."""
    context, seen = RunContext(), []
    context.on_kernel = lambda node, operator, start, end: seen.append(operator)
    planned = session._runner.plans.main
    planned.executor.run([feeds[name] for name in planned.input_names], context)
    return seen
