"""How far a result lies from another, as one number: the relative L2 error."""

import math

import numpy as np

from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt_conformance.comparison import identical, widened


def l2_norm(x: Array) -> float:
    """It does not overflow before its result does."""
    largest = float(np.max(np.abs(x), initial=0))
    return largest * float(np.linalg.norm(x.reshape(-1) / largest)) if 0 < largest < math.inf else largest


def gaps(a: Array, b: Array) -> Array:
    """|a - b|. It is infinite where one of the two is not finite and the other is anything else."""
    a, b = widened(a), widened(b)
    with np.errstate(all="ignore"):
        apart = np.abs(a - b)
    return np.where(identical(a, b), 0.0, np.where(np.isnan(apart), np.inf, apart))


def relative_error(actual: Array, exact: Array) -> float:
    """The error is absolute if `exact` is all zeros. For strings, it is the share that differ."""
    if actual.dtype == dtypes.STRING:
        return float((actual != exact).mean()) if actual.size else 0.0
    exact = widened(exact)
    return l2_norm(gaps(actual, exact)) / (l2_norm(exact[np.isfinite(exact)]) or 1.0)
