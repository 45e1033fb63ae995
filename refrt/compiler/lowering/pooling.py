"""Pooling, over windows or over whole images."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.compiler.ir.anchors import PerChannel, single_taps
from refrt.compiler.ir.formula import identity_of
from refrt.compiler.ir.sizes import pinned, product
from refrt.compiler.ir.tensors import Constant, Number, Source, Tensor, extent, need, scalar_of
from refrt.compiler.ir.views import View
from refrt.compiler.lowering.convolution import sliding_windows
from refrt.compiler.lowering.levels import Dequantized, Signed
from refrt.compiler.lowering.reductions import mean, over_merged_axes
from refrt.compiler.lowering.table import (
    EIGHT_BITS,
    FLOATS,
    Attributes,
    Site,
    lowers,
    only_first_output,
)
from refrt.ops.pooling import window_divisors
from refrt.ops.windows import Ints, Window
from refrt.values.dtypes import FLOAT64, INT64


def _pools_oddly(node: ir.Node, attributes: Attributes) -> str | None:
    if max(attributes["pads"] or (), default=0) >= max(attributes["kernel_shape"], default=0):
        return "a window may lie wholly in the padding"
    return only_first_output(node, attributes)


def _pool_windows(x: Tensor, kernel_shape: Ints, **attributes: Any) -> Sequence[Window]:
    windows: Sequence[Window] = sliding_windows(x.shape[2:], kernel_shape, **attributes)
    for window in windows:
        span = (window.kernel - 1) * window.dilation
        reads = window.begin <= span and window.end <= span and (window.dilation == 1 or window.dilation <= window.size)
        need(reads and (window.kernel <= 64 or window.kernel <= 2 * window.size), "a window is mostly padding")
    return windows


def _pooled(x: Tensor, windows: Sequence[Window], reduction: str, site: Site) -> Tensor:
    """A volume is pooled slice by slice, and then across the slices."""
    if len(windows) <= 2:
        fill = Number(identity_of(reduction, x.dtype.name), x.dtype)
        return site.backend.expand(PerChannel(x, windows, fill, reduction))
    batch, channels, depth, *rest = x.shape
    slices = x.transpose([0, 2, 1, *range(3, x.rank)]).reshape([batch * depth, channels, *rest])
    pooled = _pooled(slices, windows[1:], reduction, site)
    area = product(pooled.shape[2:])
    stacked = pooled.reshape([batch, depth, channels, area]).transpose([0, 2, 1, 3])
    y = _pooled(stacked, [windows[0], single_taps(area)], reduction, site)
    return y.reshape([*y.shape[:3], *pooled.shape[2:]])


@lowers("MaxPool", types=FLOATS | EIGHT_BITS, declines=_pools_oddly)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str,
    pads: Ints | None,
    strides: Ints | None,
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    storage_order: int = 0,
    site: Site,
) -> Tensor:
    """`storage_order` concerns only the second output."""
    need(storage_order in (0, 1), "the storage order is unknown")
    options = {"pads": pads, "strides": strides, "dilations": dilations, "ceil_mode": ceil_mode}
    windows = _pool_windows(x, kernel_shape, auto_pad=auto_pad, **options)
    if isinstance(x, Dequantized) and 0 < x.scale.load() < np.inf:
        return Dequantized(_pooled(x.levels, windows, "largest", site), x.zero_point, x.scale)
    if isinstance(x, Signed):
        return Signed(_pooled(x.unsigned, windows, "largest", site))
    return _pooled(x, windows, "largest", site)


@lowers("AveragePool", declines=_pools_oddly)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str,
    pads: Ints | None,
    strides: Ints | None,
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    count_include_pad: int = 0,
    site: Site,
) -> Tensor:
    options = {"pads": pads, "strides": strides, "dilations": dilations, "ceil_mode": ceil_mode}
    windows = _pool_windows(x, kernel_shape, auto_pad=auto_pad, **options)
    counts = [_taps_counted(window, count_include_pad) for window in windows]
    divisor = functools.reduce(lambda rows, columns: rows.reshape([*rows.shape, 1]) * columns, counts)
    return (_pooled(x, windows, "sum", site) * (1 / divisor)).cast(x.dtype)


def _taps_counted(window: Window, count_include_pad: int) -> Tensor:
    """At each position along one axis, how many taps an average counts."""
    if window.dilation > 1:
        fixed = Window(*map(pinned, vars(window).values()))
        return Constant.of(window_divisors(fixed, count_include_pad).astype(np.float64))
    low, high = (-window.begin, window.size + window.end) if count_include_pad else (0, window.size)
    starts = Source(View(None, INT64, (extent(window.count),), (window.stride,), -window.begin))
    ends = (starts + window.kernel).apply("at_most", scalar_of(high))
    return (ends - starts.apply("at_least", scalar_of(low))).cast(FLOAT64)


@lowers("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    need(x.rank >= 3, "it needs a spatial axis")
    means = over_merged_axes(x, 2, lambda rows: mean(rows, [2]).cast(x.dtype))
    return means.reshape([*x.shape[:2], *[1] * (x.rank - 2)])


@lowers("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    need(x.rank >= 3, "it needs a spatial axis")
    need(product(x.shape[2:]) > 0, "the image is empty")
    return x.reduce("largest", range(2, x.rank))
