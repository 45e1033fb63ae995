"""Reductions and running totals. Floats accumulate in float64, and integers stay exact."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from refrt.ops.activations import log_sum_exp_of_shifted
from refrt.ops.cast import extremes
from refrt.ops.checks import ints, normalize_axis, scalar
from refrt.ops.registry import op
from refrt.ops.sums import mean_over, norm_over
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace
from refrt.values.dtypes import DType

_Axes = tuple[int, ...]
_Reduction = Callable[[Array, _Axes], Array]


def _reduction(name: str) -> Callable[[_Reduction], _Reduction]:
    """Register a function that reduces over some axes, which may be none, and keeps them with size 1."""

    def register(function: _Reduction) -> _Reduction:
        @op(name, host=["axes"])
        def reduce(
            x: Array, axes: Array | Sequence[int] | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
        ) -> Array:
            # PyTorch lets a scalar be reduced along axis 0 or -1.
            named = {normalize_axis(axis, x.ndim or 1) for axis in (() if axes is None else ints(axes))}
            chosen = tuple(named) if x.ndim else ()
            if not chosen and not noop_with_empty_axes:
                chosen = tuple(range(x.ndim))
            y = function(x, chosen)
            return y if keepdims else y.squeeze(chosen)

        return function

    return register


def _accumulator(x: Array) -> DType:
    return dtypes.FLOAT64 if x.dtype.kind == "f" else np.dtype(f"{x.dtype.kind}8")


@_reduction("ReduceSum")
def reduce_sum(x: Array, axes: _Axes) -> Array:
    return x.sum(axes, dtype=_accumulator(x), keepdims=True) if axes else x


@_reduction("ReduceProd")
def reduce_prod(x: Array, axes: _Axes) -> Array:
    return x.prod(axes, dtype=_accumulator(x), keepdims=True)


@_reduction("ReduceMean")
def reduce_mean(x: Array, axes: _Axes) -> Array:
    if x.dtype.kind == "f":
        return mean_over(x, axes) if axes else x
    # Quotients and remainders are added apart, because the plain sum may overflow where the mean does not.
    x, count = x.astype(_accumulator(x)), max(math.prod(x.shape[axis] for axis in axes), 1)
    remainders = reduce_sum(x % count, axes)
    floored = reduce_sum(x // count, axes) + remainders // count
    return floored + ((floored < 0) & (remainders % count != 0))


@_reduction("ReduceL1")
def reduce_l1(x: Array, axes: _Axes) -> Array:
    return reduce_sum(abs(x), axes)


@_reduction("ReduceSumSquare")
def reduce_sum_square(x: Array, axes: _Axes) -> Array:
    return reduce_sum(namespace(x).square(x, dtype=_accumulator(x)), axes)


@_reduction("ReduceL2")
def reduce_l2(x: Array, axes: _Axes) -> Array:
    xp = namespace(x)
    if x.dtype.kind == "f":
        return norm_over(x, axes)
    return xp.asarray(_integer_norm(x if xp is np else xp.asnumpy(x), axes))


def _integer_norm(x: Array, axes: _Axes) -> Array:
    """The squares need up to 128 bits, which only Python's integers have."""
    squares = np.asarray(x.astype(object) ** 2, object).sum(axes, keepdims=True)
    roots = [math.isqrt(total) % 2**64 for total in np.asarray(squares, object).flat]
    return np.array(roots, np.uint64).reshape(np.shape(squares))


@_reduction("ReduceLogSum")
def reduce_log_sum(x: Array, axes: _Axes) -> Array:
    return namespace(x).log(x.sum(axes, dtype=dtypes.FLOAT64, keepdims=True))


@_reduction("ReduceLogSumExp")
def reduce_log_sum_exp(x: Array, axes: _Axes) -> Array:
    xp, peak = namespace(x), reduce_max(x, axes)
    if x.size == 0:
        return peak
    if x.dtype.kind == "f":
        return xp.where(xp.isfinite(peak), peak + log_sum_exp_of_shifted(x - peak, axes), peak)
    distance = peak.astype(np.uint64) - x.astype(np.uint64)
    excess = log_sum_exp_of_shifted(-distance.astype(dtypes.FLOAT64), axes)
    floored = peak + xp.floor(excess).astype(x.dtype)
    return floored + ((floored < 0) & (excess != xp.floor(excess)))


def _of_nothing(x: Array, axes: _Axes, value: float) -> Array:
    return namespace(x).full([1 if axis in axes else size for axis, size in enumerate(x.shape)], value, x.dtype)


@_reduction("ReduceMax")
def reduce_max(x: Array, axes: _Axes) -> Array:
    return x.max(axes, keepdims=True) if x.size else _of_nothing(x, axes, extremes(x.dtype)[0])


@_reduction("ReduceMin")
def reduce_min(x: Array, axes: _Axes) -> Array:
    return x.min(axes, keepdims=True) if x.size else _of_nothing(x, axes, extremes(x.dtype)[1])


def _running(name: str, neutral: int, x: Array, axis: Array, exclusive: int, reverse: int) -> Array:
    xp, position = namespace(x), normalize_axis(scalar(axis, "axis"), x.ndim)
    x = x.swapaxes(position, -1)
    if reverse:
        x = x[..., ::-1]
    if exclusive:
        x = xp.concatenate([xp.full_like(x[..., :1], neutral), x[..., :-1]], -1)
    y = getattr(xp, name)(x, -1, dtype=_accumulator(x))
    return (y[..., ::-1] if reverse else y).swapaxes(position, -1)


@op("CumSum", host=["axis"])
def cumulative_sum(x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
    return _running("cumsum", 0, x, axis, exclusive, reverse)


@op("CumProd", host=["axis"])
def cumulative_product(x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
    return _running("cumprod", 1, x, axis, exclusive, reverse)


@op("LogCumSumExp", device=False)
def log_cumulative_sum_exp(x: Array, *, axis: int) -> Array:
    return np.logaddexp.accumulate(x, normalize_axis(axis, x.ndim), dtype=dtypes.FLOAT64)
