"""Convolutions. Their results are laid out channels-last, and stay so through what follows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refrt.compiler.ir.anchors import Convolution, PerChannel
from refrt.compiler.ir.tensors import Constant, Number, Tensor, need
from refrt.compiler.lowering.integers import EXACT_TERMS, InIntegers
from refrt.compiler.lowering.levels import Scaled
from refrt.compiler.lowering.normalization import per_channel
from refrt.compiler.lowering.table import Site, lowers
from refrt.ops import windows as geometry
from refrt.ops.sums import accumulator
from refrt.ops.windows import Ints, Window
from refrt.values.dtypes import FLOAT32, INT32

sliding_windows: Any = geometry.sliding_windows.__wrapped__  # Symbolic sizes cannot be keys of its cache.


def filter_windows(
    x: Tensor, w: Constant, group: int, kernel_shape: Ints | None, **attributes: Any
) -> Sequence[Window]:
    need(x.rank == w.rank >= 3 and not w.is_empty and kernel_shape in (None, w.sizes[2:]), "the filters do not fit")
    need(group > 0 and w.sizes[0] % group == 0 and x.shape[1] == w.sizes[1] * group, "the channels do not fit")
    windows: Sequence[Window] = sliding_windows(x.shape[2:], w.sizes[2:], **attributes)
    need(all(window.count > 0 for window in windows), "the kernel is larger than the input")
    return windows


def _is_depthwise(w: Constant, group: int) -> bool:
    return w.sizes[:2] == (group, 1) and w.rank <= 4 and group > 1


def _depthwise_filters(w: Constant) -> Constant:
    """In the type in which their products are summed."""
    dtype = accumulator(w.dtype, math.prod(w.sizes[2:]))
    return w if dtype == w.dtype else w.derived(w.sizes, dtype, lambda array: array.astype(dtype), dtype)


def convolve_levels(
    x: Tensor, x_zero: Tensor | None, w: Constant, group: int, windows: Sequence[Window], site: Site
) -> Tensor:
    """Bytes less their zero point, convolved with `centred` filters, as int32."""
    if not _is_depthwise(w, group):
        return site.backend.expand(Convolution(x, w, group, windows, x_zero))
    filters = w.load().astype(np.int32)
    # Floats are multiplied and added in one instruction, and hold a short sum exactly.
    factors = filters.astype(np.float32) if math.prod(w.sizes[2:]) <= EXACT_TERMS else filters
    sums: Tensor = PerChannel(x, windows, x_zero or Number(0, x.dtype), "sum", Constant.of(factors))
    sums = sums.apply("fit", dtype=INT32) if sums.is_float else sums
    totals = Constant.of(filters.sum(tuple(range(1, w.rank)), np.int32).reshape(-1, *[1] * len(windows)))
    return sums if x_zero is None else sums - x_zero.cast(INT32) * totals


@lowers("Conv", constants=["w"])
def conv(
    x: Tensor,
    w: Constant,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    dilations: Ints | None,
    group: int,
    kernel_shape: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
    site: Site,
) -> Tensor:
    windows = filter_windows(
        x, w, group, kernel_shape, auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations
    )
    y: Tensor
    if exact := InIntegers.find(x, w, 0, site):
        sums = convolve_levels(exact.levels, exact.zero_point, exact.weights, group, windows, site)
        y = Scaled(sums.cast(FLOAT32), Constant.of(exact.scales.reshape(-1, *[1] * len(windows))))
    elif _is_depthwise(w, group):
        y = site.backend.expand(PerChannel(x, windows, Number(0, x.dtype), "sum", _depthwise_filters(w))).cast(FLOAT32)
    else:
        y = site.backend.expand(Convolution(x, w, group, windows))
    return y if bias is None else y + per_channel(bias, y)
