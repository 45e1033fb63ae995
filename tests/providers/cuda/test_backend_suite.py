"""onnx's backend suite on the provider: each case that it takes is run, and recorded and replayed where it can be."""

import functools
import os
from collections import Counter

import numpy as np
import pytest

import refrt
from refrt.compiler.lowering.table import lowering_of
from refrt_conformance import backend_suite, comparison, randomness

PARTS = 8
"""tools/gpu_check.py runs them side by side."""


@functools.cache
def cases(whole):
    """Whole networks are left to `refrt conformance`. The twins that spell a function out take most of the time."""
    found = [case for case in backend_suite.load().cases if case.load.func is not backend_suite._real_content]
    twins = [case for case in found if "_expanded" in case.name]
    return [case for case in found if "_expanded" not in case.name] + twins[:: 1 if whole else 10]


def is_lowered(content):
    """The stand-in spends a tenth of a second on each kernel that is compiled, so it takes a sample of these."""
    return any(map(lowering_of, content.model.graph.node))


def problem_with(content, counts):
    feeds, expected = content.data_sets[0].feeds, content.data_sets[0].expected
    session = refrt.load(content.model, providers=["cuda"])
    if all(placement.provider != "cuda" for placement in session.placements):
        return None
    counts["run"] += 1
    results = [session.run(feeds)]
    if all(isinstance(x, np.ndarray) for x in feeds.values()):
        run = session.capture(feeds)
        for decline in run.report.declines:
            if decline.provider == "cuda" and decline.reason == refrt.SeamReason.RECORDING_FAILED:
                return decline.detail
        counts["recorded"] += run.captured
        results.append(run.outputs)

    def mismatch(wanted):
        found = (comparison.mismatch(list(result.values()), wanted, content.tolerance) for result in results)
        return next(filter(None, found), None)

    problem = mismatch(expected)
    if problem is None:
        return None
    if randomness.is_random(content.model, feeds):  # Of another draw, only types and shapes can agree.
        return comparison.mismatch([y * 0 for y in results[0].values()], [y * 0 for y in expected], content.tolerance)
    # A few twins expect more than their own graph can give. There the reference decides.
    reference = list(refrt.load(content.model, providers=["reference"]).run(feeds).values())
    if comparison.mismatch(reference, expected, content.tolerance):
        return mismatch(reference)
    return problem


@pytest.mark.parametrize("part", range(1, PARTS + 1), ids="part{}".format)
def test_the_backend_suite(cupy, part, request):
    failures, counts, whole = {}, Counter(), "on_gpu" in request.node.name or "REFRT_WHOLE_SUITE" in os.environ
    for number, case in enumerate(cases(whole)[part - 1 :: PARTS]):
        content = case.load()
        try:
            problem = problem_with(content, counts) if whole or number % 6 == 0 or not is_lowered(content) else None
        except refrt.RefrtError as error:
            problem = str(error)
        if problem:
            failures[case.name] = problem
    assert not failures
    run, recorded = (1300, 1000) if whole else (350, 230)
    assert counts["run"] > run / PARTS and counts["recorded"] > recorded / PARTS
