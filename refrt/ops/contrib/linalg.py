"""Inverses and distances, which PyTorch's and scikit-learn's exporters write for want of a standard operator."""

import numpy as np

from refrt import limits
from refrt.errors import InvalidInputError
from refrt.ops.checks import require
from refrt.ops.contrib.common import contrib_op, like_first_input, require_floats, supported
from refrt.ops.operands import require_shape
from refrt.values.arrays import Array


@contrib_op("Inverse", types=["x"], shapes=like_first_input, device=False)
def inverse(x: Array) -> Array:
    require_floats(X=x)
    require(x.ndim >= 2 and x.shape[-1] == x.shape[-2], f"X must hold square matrices, but has shape {list(x.shape)}.")
    try:
        return np.linalg.inv(x.astype(np.float64))
    except np.linalg.LinAlgError:
        raise InvalidInputError("a matrix is singular, so it has no inverse.") from None


@contrib_op("CDist", types=["a"], device=False)
def pairwise_distances(a: Array, b: Array, *, metric: str = "sqeuclidean") -> Array:
    from scipy.spatial.distance import cdist

    require_floats(A=a, B=b)
    require_shape("A", a, "M", "N")
    require_shape("B", b, "K", a.shape[1])
    limits.check_tensor_size((len(a), len(b)), 8)
    return cdist(a, b, supported("metric", metric, ("euclidean", "sqeuclidean")))
