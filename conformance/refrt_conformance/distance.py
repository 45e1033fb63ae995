"""How far a result lies from another: element by element, and as one number, the relative L2 error."""

import math

import numpy as np

from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt.values.sequence import TensorSequence
from refrt_conformance.comparison import identical, integer_distance, widened

_SAMPLE = 1 << 14


def l2_norm(x: Array) -> float:
    """It does not overflow before its result does."""
    largest = float(np.max(np.abs(x), initial=0))
    return largest * float(np.linalg.norm(x.reshape(-1) / largest)) if 0 < largest < math.inf else largest


def distances(a: Array, b: Array) -> Array:
    """|a - b| in float64, and for text 1 where it differs.

    It is infinite where one of the two is not finite and the other is anything else.
    """
    if dtypes.STRING in (a.dtype, b.dtype):
        return np.asarray(a != b, np.float64)
    if a.dtype == b.dtype and a.dtype in dtypes.INTEGERS:
        return integer_distance(a, b).astype(np.float64)
    a, b = widened(a), widened(b)
    with np.errstate(all="ignore"):
        apart = np.asarray(np.abs(a - b))
    unordered = np.isnan(apart)
    return np.where(unordered, np.where(identical(a, b), 0.0, np.inf), apart) if unordered.any() else apart


def usual(x: Array) -> float:
    """The median of the finite elements, or of an even sample of many."""
    sample = x.reshape(-1)[:: (x.size // _SAMPLE) | 1]
    sample = sample[np.isfinite(sample)]
    return float(np.median(sample)) if sample.size else 0.0


def relative_error(actual: Array, exact: Array) -> float:
    """The error is absolute if `exact` is all zeros. For strings, it is the share that differ."""
    if actual.dtype == dtypes.STRING:
        return float((actual != exact).mean()) if actual.size else 0.0
    exact = widened(exact)
    return l2_norm(distances(actual, exact)) / (l2_norm(exact[np.isfinite(exact)]) or 1.0)


def value_error(actual: Value, exact: Value) -> float:
    """`relative_error` for any kind of value: the largest in a sequence, and infinite where the forms differ."""
    if isinstance(exact, dict) and isinstance(actual, dict) and actual.keys() == exact.keys():
        return relative_error(np.array([actual[key] for key in exact]), np.array(list(exact.values())))
    if isinstance(exact, list | TensorSequence) and isinstance(actual, list | TensorSequence):
        return max(map(value_error, actual, exact), default=0.0) if len(actual) == len(exact) else math.inf
    if isinstance(exact, np.ndarray) and isinstance(actual, np.ndarray) and actual.shape == exact.shape:
        is_alike = (actual.dtype == dtypes.STRING) == (exact.dtype == dtypes.STRING)
        return relative_error(actual, exact) if is_alike else math.inf
    return 0.0 if actual is None and exact is None else math.inf
