"""Sums, matrix products, means and norms whose accuracy depends neither on their length nor on the data's range."""

import math
from collections.abc import Callable

import numpy as np

from refrt.values import dtypes
from refrt.values.arrays import Array, namespace
from refrt.values.dtypes import DType

FLOAT32_TERMS = 1024
"""How many terms may be added up in float32. In any order, that many of one sign are right to about 4e-5."""

_PARTIAL_ELEMENTS = 1 << 20
"""How many elements of partial products are held at a time, unless a single one has more."""

_LEAST_POWER_SUM = 1e-280
"""Beside a larger sum, the terms that underflow in float64 do not count."""

_WIDER = {dtypes.FLOAT32: dtypes.FLOAT64, np.dtype(np.complex64): np.dtype(np.complex128)}


def accumulator(dtype: DType, terms: int) -> DType:
    """The type in which to add up that many values of `dtype`."""
    return _WIDER.get(dtype, dtype) if terms > FLOAT32_TERMS else dtype


def product(a: Array, b: Array, out: Array | None = None) -> Array:
    """`a @ b`."""
    xp = namespace(a, b)
    if a.shape[-1] <= FLOAT32_TERMS or not a.dtype == b.dtype == dtypes.FLOAT32:
        return a @ b if out is None else xp.matmul(a, b, out=out)
    y = product_in_runs(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b, FLOAT32_TERMS, xp.matmul)
    y = y.squeeze((-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1))
    if out is None:
        return y.astype(a.dtype)
    out[...] = y
    return out


def product_in_runs(a: Array, b: Array, run: int, multiply: Callable[[Array, Array], Array]) -> Array:
    """`a @ b` in float64, for ranks of 2 and more. `multiply` is never given more than `run` terms to add up.

    BLAS adds in the operands' type and in an order of its own, and a float32 sum of ones stops growing at 2**24.
    """
    depth = a.shape[-1]
    first = depth % run or run
    total: Array = multiply(a[..., :first], b[..., :first, :]).astype(np.float64, copy=False)
    step = run * max(_PARTIAL_ELEMENTS // max(total.size, 1), 1)
    for start in range(first, depth, step):
        left, right = a[..., start : start + step], b[..., start : start + step, :]
        runs = left.shape[-1] // run
        if runs == 1:
            total += multiply(left, right)
        else:  # The runs become one more batch axis.
            left = left.reshape(*a.shape[:-1], runs, run).swapaxes(-2, -3)
            total += multiply(left, right.reshape(*b.shape[:-2], runs, run, b.shape[-1])).sum(-3, np.float64)
    return total


def without_overflow(linear: Callable[[Array], Array], x: Array, terms: int) -> Array:
    """`linear(x)`, for a function that adds up as many as `terms` values in float64 and then divides by their number.

    Only float64 data can overflow on the way. Where it does, it is scaled down first, exactly, by a power of two.
    """
    xp, y = namespace(x), linear(x)
    if x.dtype != dtypes.FLOAT64 or (xp is np and np.isfinite(y).all()):
        return y
    scale = 2.0 ** terms.bit_length()
    return xp.where(xp.isfinite(y), y, linear(x / scale) * scale)


def mean_over(x: Array, axes: tuple[int, ...]) -> Array:
    """In float64, with the axes kept."""
    count = math.prod(x.shape[axis] for axis in axes)
    return without_overflow(lambda x: x.sum(axes, np.float64, keepdims=True) / count, x, count)


def norm_over(x: Array, axes: tuple[int, ...], p: float = 2, divisor: int = 1) -> Array:
    """`(sum(|x| ** p) / divisor) ** (1 / p)` in float64, with the axes kept."""
    xp = namespace(x)

    def power_sum(x: Array) -> Array:
        powers = xp.square(x, dtype=np.float64) if p == 2 else abs(x).astype(np.float64, copy=False) ** p
        return powers.sum(axes, keepdims=True) / divisor

    def root(total: Array) -> Array:
        return xp.sqrt(total) if p == 2 else total ** (1 / p)

    if not x.size or (x.dtype == dtypes.FLOAT32 and p <= 2):
        return root(power_sum(x))
    if xp is np and (total := power_sum(x)).min() > _LEAST_POWER_SUM and total.max() < math.inf:
        return root(total)
    # float64 may not hold these powers, so the values are scaled, exactly, by a power of two.
    x = x.astype(np.float64, copy=False)
    _, exponent = xp.frexp(abs(x).max(axes, keepdims=True))
    return xp.ldexp(root(power_sum(xp.ldexp(x, -exponent))), exponent)
