"""Inverses, distances and products that exporters write for want of a standard operator."""

import numpy as np

from refrt import limits
from refrt.errors import InvalidInputError
from refrt.ops.checks import require
from refrt.ops.contrib.common import contrib_op, like_first_input, require_floats, supported
from refrt.ops.linalg import gemm, matmul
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


@contrib_op("MatMulInteger16", types=[np.int32], device=False)
def matmul_integer16(a: Array, b: Array) -> Array:
    require(a.dtype == b.dtype == np.int16, "A and B must be int16.")
    return matmul(a.astype(np.int32), b.astype(np.int32))


@contrib_op("SparseToDenseMatMul", types=["b"], device=False)
def sparse_matmul(a: Array, b: Array, *, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Array:
    """A sparse tensor is dense once it is loaded."""
    require(a.dtype == b.dtype, "A and B must have one type.")
    return gemm(a, b, alpha=alpha, beta=0.0, transA=transA, transB=transB, version=13)
