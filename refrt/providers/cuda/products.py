"""Matrix products of floats on cuBLAS. Each function gives None where `refrt.ops` should compute or complain."""

import math
from typing import Any

import cupy
import numpy as np

from refrt import limits
from refrt.ops.kernel import Kernel
from refrt.ops.sums import FLOAT32_TERMS, product_in_runs
from refrt.providers.cuda.cublas import DATA_TYPES, Matrices
from refrt.providers.cuda.fused import compute, converted
from refrt.providers.cuda.scope import Scope
from refrt.providers.cuda.source import MAX_ELEMENTS, common_shape, working_dtype
from refrt.providers.cuda.terms import literal
from refrt.values import dtypes
from refrt.values.dtypes import DType

_COARSE_TERMS = 16 * FLOAT32_TERMS
"""How many products of 16-bit or TF32 operands are added up in float32: their own rounding is as large as the sum's."""


def are_floats(*arrays: Any) -> bool:
    """Whether all that are given hold floats of one type, and neither none nor too many for 32-bit indices."""
    dtype = arrays[0].dtype
    return dtype in DATA_TYPES and all(x is None or (x.dtype == dtype and 0 < x.size <= MAX_ELEMENTS) for x in arrays)


def matmul(kernel: Kernel, scope: Scope, a: Any, b: Any) -> Any:
    if not (are_floats(a, b) and a.ndim and b.ndim):
        return None
    y = product(scope, a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b, a.dtype)
    if y is None:
        return None
    added_axes = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    return y.squeeze(added_axes) if added_axes else y


def gemm(kernel: Kernel, scope: Scope, a: Any, b: Any, c: Any = None, *, keep_wide: bool = False) -> Any:
    """With `keep_wide` the result is not yet rounded, so that a fused kernel can add C and round once."""
    attributes = kernel.attributes
    batched = kernel.signature.version >= 29 and a.ndim > 2
    if not (are_floats(a, b, c) and b.ndim == 2 and (a.ndim == 2 or batched)):
        return None
    a = a.swapaxes(-1, -2) if attributes["transA"] else a
    y = product(scope, a, b.T if attributes["transB"] else b, working_dtype(a.dtype))
    if y is None:
        return None
    if c is not None and (common_shape(y.shape, c.shape) if attributes.get("broadcast", 1) else c.shape) != y.shape:
        return None
    dtype, scaled = y.dtype if keep_wide else a.dtype, "{0} * " + literal(attributes["alpha"])
    if c is not None and attributes["beta"] != 0:
        return compute(scaled + " + {1} * " + literal(attributes["beta"]), dtype, y, c)
    return converted(y, dtype) if attributes["alpha"] == 1 else compute(scaled, dtype, y)


def product(scope: Scope, a: Any, b: Any, dtype: DType) -> Any:
    """`a @ b` for ranks of 2 and more, accumulated in 32 bits or more and stored as `dtype`."""
    batch = common_shape(a.shape[:-2], b.shape[:-2])
    if batch is None or a.shape[-1] != b.shape[-2] or math.prod(batch) > MAX_ELEMENTS:
        return None
    limits.check_tensor_size((*batch, a.shape[-2], b.shape[-1]), dtype.itemsize)
    run = FLOAT32_TERMS if a.dtype == dtypes.FLOAT32 and not scope.tf32 else _COARSE_TERMS
    if a.shape[-1] <= run or a.dtype == dtypes.FLOAT64:
        return _multiply(scope, a, b, dtype)
    y = product_in_runs(a, b, run, lambda a, b: converted(_multiply(scope, a, b, dtypes.FLOAT32), dtypes.FLOAT64))
    return converted(y, dtype)


def _multiply(scope: Scope, a: Any, b: Any, dtype: DType) -> Any:
    """One call of cuBLAS."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    y = cupy.empty((*batch, a.shape[-2], b.shape[-1]), dtype)
    if math.prod(b.shape[:-2]) == 1 and math.prod(batch) > 1:  # One tall product is quicker than many.
        a, b, batch = a.reshape(-1, a.shape[-1]), b.reshape(b.shape[-2:]), ()
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    target = Matrices(y, False, columns, rows * columns)
    sizes = math.prod(batch), rows, depth, columns
    scope.blas(y.device.id).multiply(_matrices(a, batch), _matrices(b, batch), target, sizes, scope.tf32)
    return y


def _matrices(x: Any, batch: tuple[int, ...]) -> Matrices:
    """`x` where it lies if cuBLAS can address that, as it can most transposes, and else a copy."""
    if x.shape[:-2] != batch:
        x = cupy.broadcast_to(x, batch + x.shape[-2:])
    rows, columns = x.shape[-2:]
    *outer, down, across = (stride // x.itemsize for stride in x.strides)
    step = _single_stride(batch, outer)
    if step is not None:
        if (across == 1 or columns == 1) and (columns <= down <= MAX_ELEMENTS or rows == 1):
            return Matrices(x, False, down if rows > 1 else columns, step)
        if (down == 1 or rows == 1) and (rows <= across <= MAX_ELEMENTS or columns == 1):
            return Matrices(x, True, across if columns > 1 else rows, step)
    return Matrices(x.copy(), False, columns, rows * columns)


def _single_stride(sizes: tuple[int, ...], strides: list[int]) -> int | None:
    """The one stride that walks through all of these axes, if there is one."""
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    step = expected = axes[-1][1] if axes else 0
    for size, stride in reversed(axes):
        if stride != expected or stride < 0:
            return None
        expected *= size
    return step
