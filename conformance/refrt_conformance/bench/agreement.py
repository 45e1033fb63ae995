"""How far two engines' answers lie apart. A time means nothing if the answer is wrong."""

import math
from typing import Any

import numpy as np

from refrt.values import dtypes
from refrt_conformance.bench.timing import Timing


def distances(ours: Timing, theirs: Timing) -> dict[str, float]:
    """For each of our outputs, the largest relative L2 error over the workload.

    It is infinite where they differ in structure, type, shape or text, or in where they are not finite.
    """
    worst: dict[str, float] = {}
    for got, wanted in zip(ours.outputs, theirs.outputs, strict=True):
        wanted = renamed(wanted, got)
        for name in got | wanted:
            distance = _distance(got[name], wanted[name]) if name in got and name in wanted else math.inf
            worst[name] = max(worst.get(name, 0.0), distance)
    return worst


def renamed(theirs: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    """Some engines rename outputs."""
    is_renamed = theirs.keys() != ours.keys() and len(theirs) == len(ours)
    return dict(zip(ours, theirs.values(), strict=True)) if is_renamed else theirs


def _distance(got: Any, wanted: Any) -> float:
    # The workers import this package too, and a peer's memory should not count onnx's.
    from refrt_conformance.comparison import StructureError, paired_tensors, widened
    from refrt_conformance.distance import distances, l2_norm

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
        error = math.hypot(error, l2_norm(distances(a, b)))
        norm = math.hypot(norm, l2_norm(b[np.isfinite(b)]))
    return error / norm if norm else math.inf if error else 0.0
