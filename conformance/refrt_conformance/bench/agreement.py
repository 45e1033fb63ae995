"""How far two engines' answers lie apart."""

import math
from typing import Any

import numpy as np

from refrt.values import dtypes
from refrt_conformance import distance
from refrt_conformance.bench.timing import Outputs, Timing
from refrt_conformance.comparison import StructureError, paired_tensors, widened


def distances(ours: Timing, theirs: Timing) -> dict[str, float]:
    """For each of our outputs, the largest relative L2 error over the workload.

    It is infinite where they differ in structure, type, shape or text, or in where they are not finite.
    """
    return worst_distances(ours.outputs, theirs.outputs)


def worst_distances(ours: Outputs, theirs: Outputs) -> dict[str, float]:
    worst: dict[str, float] = {}
    for got, wanted in zip(ours, theirs, strict=True):
        wanted = renamed(wanted, got)
        for name in got | wanted:
            error = _distance(got[name], wanted[name]) if name in got and name in wanted else math.inf
            worst[name] = max(worst.get(name, 0.0), error)
    return worst


def renamed(theirs: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    """Some engines rename outputs."""
    is_renamed = theirs.keys() != ours.keys() and len(theirs) == len(ours)
    return dict(zip(ours, theirs.values(), strict=True)) if is_renamed else theirs


def _distance(got: Any, wanted: Any) -> float:
    try:
        pairs = list(paired_tensors([got], [wanted]))
    except StructureError:
        return math.inf
    error = norm = 0.0
    for _, a, b in pairs:
        if b.dtype == dtypes.STRING:
            error += 0.0 if (a == b).all() else math.inf
            continue
        b = widened(b)
        error = math.hypot(error, distance.l2_norm(distance.distances(a, b)))
        norm = math.hypot(norm, distance.l2_norm(b[np.isfinite(b)]))
    return error / norm if norm else math.inf if error else 0.0
