"""Pooling over sliding windows and over whole images."""

import math
from typing import Any

import numpy as np

from refrt import limits
from refrt.errors import InvalidModelError
from refrt.ops import patches
from refrt.ops.cast import extremes
from refrt.ops.checks import one_of, per_axis, require, require_positive
from refrt.ops.data_checks import require_below
from refrt.ops.operands import require_rank, require_shape
from refrt.ops.registry import op
from refrt.ops.sums import mean_over, norm_over, without_overflow
from refrt.ops.windows import Ints, Window, Windows, counts_of, sizes_of, sliding_windows, transposed_windows
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace

_MAX_TAPS = 32
"""A longer kernel is reduced by one call, not tap by tap."""
_MAX_EXPONENT = 960


@op("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
    output_count: int = 1,
) -> Any:
    """Y alone, or Y and Indices."""
    one_of("storage_order", storage_order, (0, 1))
    windows = _windows(x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    y = _pool(x, windows, namespace(x).maximum, "max", extremes(x.dtype)[0])
    return y if output_count == 1 else (y, _indices(x, y, windows, column_major=bool(storage_order)))


def _indices(x: Array, y: Array, windows: Windows, *, column_major: bool) -> Array:
    """Where each maximum first occurs in its window, or -1 for a window that holds nothing but padding."""
    xp = namespace(x)
    if not y.size:
        return y.astype(np.int64)
    sizes, plane = x.shape[2:], math.prod(x.shape[2:])
    places = xp.arange(plane, dtype=np.int64)
    places = patches.padded(places.reshape(sizes[::-1]).T if column_major else places.reshape(sizes), windows, -1)
    values = patches.padded(x, windows)
    found = xp.full(y.shape, -1, np.int64)
    for _, where in patches.taps(windows):
        value = values[where]
        found = xp.where((found < 0) & ((value == y) | (value != value)), places[where], found)
    starts = plane * xp.arange(math.prod(x.shape[:2]), dtype=np.int64).reshape(x.shape[:2] + (1,) * len(sizes))
    return xp.where(found < 0, -1, found + starts)


@op("AveragePool")
def average_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    xp = namespace(x)
    windows = _windows(x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    divisors = math.prod(np.ix_(*(window_divisors(window, count_include_pad) for window in windows)))

    def averages(x: Array) -> Array:
        return _pool(x.astype(np.float64, copy=False), windows, xp.add, "sum", 0) / xp.asarray(divisors, np.float64)

    return without_overflow(averages, x, math.prod(kernel_shape)).astype(x.dtype, copy=False)


def window_divisors(window: Window, count_include_pad: int) -> Array:
    """At each position along one axis, how many taps an average counts.

    What `ceil_mode` lets hang over the pads is neither an element nor padding, so it never counts.
    """
    low, high = (-window.begin, window.size + window.end) if count_include_pad else (0, window.size)
    starts = np.arange(window.count) * window.stride - window.begin
    first, last = (np.clip(-((starts - edge) // window.dilation), 0, window.kernel) for edge in (low, high))
    return np.maximum(last - first, 1)


@op("LpPool")
def lp_pool(
    x: Array,
    *,
    kernel_shape: Ints | None,
    p: float = 2,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    if kernel_shape is None:  # Opset 1 forgets to require it.
        raise InvalidModelError('its required attribute "kernel_shape" is missing.')
    windows = _windows(x, kernel_shape, auto_pad, ceil_mode, dilations, pads, strides)
    require_positive("p", p)
    xp, magnitudes = namespace(x), abs(x).astype(np.float64, copy=False)
    if not x.size or _powers_fit(x, p):
        return _pool(magnitudes**p, windows, xp.add, "sum", 0) ** (1 / p)
    # Each window is scaled, exactly, by a power of two of its own.
    _, exponent = xp.frexp(_pool(magnitudes, windows, xp.maximum, "max", 0))
    padded = patches.padded(magnitudes, windows)
    powers = (xp.ldexp(padded[where], -exponent) ** p for _, where in patches.taps(windows))
    return xp.ldexp(sum(powers) ** (1 / p), exponent) if exponent.size else exponent.astype(x.dtype)


def _powers_fit(x: Array, p: float) -> bool:
    """Whether float64 is sure to hold every |x| ** p, and their sums. A device is not waited for to tell."""
    if x.dtype == dtypes.FLOAT32 and p <= 2:
        return True
    return namespace(x) is np and abs(np.frexp(x)[1]).max() * p + p < _MAX_EXPONENT


def _windows(
    x: Array,
    kernel: Ints,
    auto_pad: str,
    ceil_mode: int,
    dilations: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
) -> Windows:
    require_rank("X", x, 3)
    windows = sliding_windows(
        x.shape[2:], kernel, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations, ceil_mode=ceil_mode
    )
    limits.check_tensor_size(x.shape[:2] + counts_of(windows), x.itemsize)
    return windows


def _pool(x: Array, windows: Windows, combine: Any, reduction: str, fill: float) -> Array:
    """Pool one axis after another, which takes the sum of the kernel's sizes in steps, not their product."""
    for axis, window in enumerate(windows):
        later = tuple(Window(other.size, 1, 1, 1, 0, 0, other.size) for other in windows[axis + 1 :])
        view = patches.unfold(x, (window, *later), fill).squeeze(tuple(range(axis + 3, x.ndim)))
        taps = namespace(x).moveaxis(view, axis + 2, 0)
        if not 1 < window.kernel <= _MAX_TAPS:
            x = getattr(taps, reduction)(axis=0)
            continue
        x = combine(taps[0], taps[1])
        for tap in taps[2:]:
            combine(x, tap, out=x)
    return x


@op("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return mean_over(x, _spatial_axes(x))


@op("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    axes = _spatial_axes(x)
    require(all(x.shape[2:]), "an empty image has no maximum.")
    return x.max(axes, keepdims=True)


@op("GlobalLpPool")
def global_lp_pool(x: Array, *, p: float) -> Array:
    require_positive("p", p)
    return norm_over(x, _spatial_axes(x), p)


def _spatial_axes(x: Array) -> Ints:
    require_rank("X", x, 2)
    return tuple(range(2, x.ndim))


@op("MaxUnpool", host=("output_shape",))
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None,
    strides: Ints | None,
) -> Array:
    require_rank("X", x, 3)
    require_shape("I", indices, *x.shape)
    if output_shape is None:
        shape = x.shape[:2] + sizes_of(transposed_windows(x.shape[2:], kernel_shape, pads=pads, strides=strides))
    else:
        shape = per_axis(output_shape, "output_shape")
        fits = len(shape) == x.ndim and shape[:2] == x.shape[:2] and min(shape) >= 0
        require(fits, f"output_shape {list(shape)} must have the rank, the batch size and the channels of X.")
    limits.check_tensor_size(shape, x.itemsize)
    y: Array = namespace(x).zeros(math.prod(shape), x.dtype)
    require_below("the index", indices, y.size)
    y[indices.ravel()] = x.ravel()
    return y.reshape(shape)
