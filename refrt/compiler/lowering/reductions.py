"""The Reduce operators, ArgMax and ArgMin."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from refrt.compiler.ir.anchors import Running
from refrt.compiler.ir.sizes import Dim, product
from refrt.compiler.ir.tensors import Apply, Constant, Tensor, need, scalar_of, where
from refrt.compiler.lowering.indexing import positions
from refrt.compiler.lowering.table import FLOATS, NUMBERS, axis_of, lowers
from refrt.compiler.shape_arithmetic import reduced_axes
from refrt.values import dtypes
from refrt.values.dtypes import BOOL, FLOAT64, DType

_SUMMABLE = FLOATS | {dtypes.INT32, dtypes.INT64}


def total(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Floats are summed in float64, so terms may cancel or exceed float32's range. Integers keep their type."""
    return (x.cast(FLOAT64) if x.is_float else x).reduce("sum", axes)


def mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    """In float64, where the mean of equal float32 values is that value exactly."""
    count = product([x.shape[axis] for axis in axes])
    return total(x, axes) / (Constant.of(np.float64(count)) if isinstance(count, int) else scalar_of(count, FLOAT64))


class RoundedMean(Apply):
    """A mean in its model's type that remembers the one in float64."""

    def __init__(self, unrounded: Tensor, dtype: DType) -> None:
        super().__init__("cast", [unrounded], dtype)
        self.unrounded = unrounded


def squares(x: Tensor) -> Tensor:
    """In float64, where the square of no float32 overflows or vanishes."""
    wide = x.cast(FLOAT64)
    return wide * wide


def _kept(y: Tensor, axes: Sequence[int], keepdims: int) -> Tensor:
    return y if keepdims else y.reshape([size for axis, size in enumerate(y.shape) if axis not in axes])


def _reduction(function: Callable[[Tensor, Sequence[int]], Tensor]) -> Callable[..., Tensor]:
    def lower(x: Tensor, axes: Sequence[Dim] | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = reduced_axes(axes, x.rank, noop_with_empty_axes)
        return _kept(function(x, chosen), chosen, keepdims)

    return lower


_reduces = functools.partial(lowers, sizes=["axes"])
_reduces("ReduceSum", types=_SUMMABLE)(_reduction(total))
_reduces("ReduceMax", types=_SUMMABLE)(_reduction(lambda x, axes: x.reduce("largest", axes)))
_reduces("ReduceMin", types=_SUMMABLE)(_reduction(lambda x, axes: x.reduce("smallest", axes)))
_reduces("ReduceL1")(_reduction(lambda x, axes: total(abs(x), axes)))
_reduces("ReduceSumSquare")(_reduction(lambda x, axes: total(squares(x), axes)))
_reduces("ReduceL2")(_reduction(lambda x, axes: total(squares(x), axes).apply("sqrt")))


@_reduces("ReduceMean", widen=False)
@_reduction
def reduce_mean(x: Tensor, axes: Sequence[int]) -> Tensor:
    return RoundedMean(mean(x, axes), x.dtype)


@_reduces("ReduceProd", types=NUMBERS, widen=False)
@_reduction
def reduce_prod(x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        need(x.shape[axis] > 0, "an axis is empty")
        x = Running("mul", x, axis).slice(axis, x.shape[axis] - 1, 1)
    return x


@_reduces("ReduceLogSumExp")
@_reduction
def log_sum_exp(x: Tensor, axes: Sequence[int]) -> Tensor:
    peak = x.reduce("largest", axes)
    return where(abs(peak) < math.inf, peak + log_sum_exp_of_gaps(x - peak, axes), peak)


def log_sum_exp_of_gaps(gaps: Tensor, axes: Sequence[int]) -> Tensor:
    """For values whose largest is 0. Its own term goes to log1p, so that terms too small to change 1 still count."""
    is_peak = gaps.equals(0)
    others = where(is_peak, 0, gaps.apply("exp")).reduce("sum", axes)
    return (others + (is_peak.cast(gaps.dtype).reduce("sum", axes) - 1)).apply("log1p")


def over_merged_axes(x: Tensor, axis: int, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function` of `x`, with all axes from `axis` on as one."""
    return function(x.reshape([*x.shape[:axis], product(x.shape[axis:])]))


def position_of(extreme: str, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """Of the "largest" or the "smallest" element. A NaN counts as the extreme."""
    need(x.shape[axis] > 0, "the axis is empty")
    hits = x.equals(x.reduce(extreme, [axis]))
    hits = hits.apply("or", x.apply("is_nan", dtype=BOOL)) if x.dtype.kind == "f" else hits
    found = where(hits, positions(x.shape[axis], axis, x.rank), -1 if last else scalar_of(x.shape[axis]))
    return found.reduce("largest" if last else "smallest", [axis])


def _position_of(extreme: str) -> Callable[..., Tensor]:
    def lower(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        axis = axis_of(axis, x.rank)
        return _kept(position_of(extreme, x, axis, bool(select_last_index)), [axis], keepdims)

    return lower


lowers("ArgMax", types=NUMBERS)(_position_of("largest"))
lowers("ArgMin", types=NUMBERS)(_position_of("smallest"))
