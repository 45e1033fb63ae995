"""Convolutions. Their results are laid out channels-last, and stay so through what follows."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refrt.ops import windows as geometry
from refrt.ops.sums import accumulator
from refrt.ops.windows import Ints, Window, counts_of
from refrt.providers.jit.kernels import winograd
from refrt.providers.jit.kernels.formula import Sink
from refrt.providers.jit.kernels.micro import Arithmetic, Micro
from refrt.providers.jit.kernels.product import launch_product
from refrt.providers.jit.kernels.window import launch_sliding
from refrt.providers.jit.lowering.integers import InIntegers, IntegerOperands
from refrt.providers.jit.lowering.normalization import per_channel
from refrt.providers.jit.lowering.products import arithmetic_for, left_operand, packed_panels
from refrt.providers.jit.lowering.table import Site, lowers
from refrt.providers.jit.tracing.assembly import pad
from refrt.providers.jit.tracing.commands import constant_view
from refrt.providers.jit.tracing.scheduler import Scheduler
from refrt.providers.jit.tracing.sizes import Dim, pinned, same, typical
from refrt.providers.jit.tracing.tensors import Anchor, Constant, Number, Tensor, extent, need
from refrt.providers.jit.tracing.views import View
from refrt.values.arrays import Array
from refrt.values.dtypes import FLOAT32, FLOAT64, INT32, DType

sliding_windows: Any = geometry.sliding_windows.__wrapped__  # Symbolic sizes cannot be keys of its cache.

_WINOGRAD_TILES = ((256 * 256, 4), (512 * 512, 2))
"""The tile for up to so many channels times filters. Larger weights cost more to fetch than the tile saves."""
_FEWEST_WINOGRAD_CHANNELS = 32
_LARGEST_UNROLLED_STEP = 1 << 20


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def single_taps(size: Dim) -> Window:
    """The window that leaves an axis as it is."""
    return Window(size, 1, 1, 1, 0, 0, size)  # type: ignore[arg-type]


class _OverImage(Anchor):
    def __init__(self, inputs: Sequence[Tensor], channels: int, windows: Sequence[Window], dtype: DType) -> None:
        shape = (inputs[0].shape[0], channels, *map(extent, counts_of(windows)))
        super().__init__(shape, dtype, inputs, channels_last(len(shape)))
        self._windows = windows

    def _image(self, scheduler: Scheduler, channels: int) -> View:
        """The input, channels-last. Its own number of channels may be a symbol that only a guard ties to this one."""
        image = scheduler.dense(self.inputs[0], self.order).permuted(self.order)
        return image.with_axes(self.rank - 1, (channels,), (1,))

    def _channels_last(self, sink: Sink) -> Sink:
        return sink.mapped(lambda view: view.permuted(self.order))


def _is_planar(x: Tensor, groups: int, windows: Sequence[Window], arithmetic: Arithmetic) -> bool:
    """Whether to read an image of a few colours plane by plane, which costs less than interleaving them first."""
    few = typical(x.shape[1]) <= 4 and groups == 1 and arithmetic.step == 1
    return few and x.order[-1] == x.rank - 1 and windows[-1].dilation == 1 and windows[-1].kernel >= 3


class Convolution(_OverImage):
    """A matrix product whose rows are the windows of an image that is already padded."""

    def __init__(self, x: Tensor, w: Constant, groups: int, windows: Sequence[Window], arithmetic: Arithmetic) -> None:
        super().__init__([x], w.sizes[0], windows, arithmetic.sums)
        self._weights, self._groups, self._arithmetic = w, groups, arithmetic

    def emit(self, scheduler: Scheduler, sink: Sink) -> None:
        (x,), windows, groups = self.inputs, self._windows, self._groups
        filters, channels, *kernel = self._weights.sizes
        planar = _is_planar(x, groups, windows, self._arithmetic)
        # The taps of one line of the window lie side by side in memory, so they count as one longer tap.
        joined = kernel[-1] if groups == 1 and windows[-1].dilation == 1 else 1
        pixel = 1 if planar else channels
        order = range(x.rank) if planar else self.order
        image = left_operand(scheduler, x, order, pixel * joined, self._arithmetic)
        if joined > 1 and image.strides[-1] != pixel:
            image = scheduler.copy(x, order)
        steps = list(zip(windows, image.strides[2:], strict=True))
        offsets = [[tap * window.dilation * stride for tap in range(window.kernel)] for window, stride in steps]
        planes = [channel * image.strides[1] for channel in range(channels // pixel)]
        taps = [sum(parts) for parts in itertools.product(planes, *offsets[:-1], offsets[-1][::joined])]
        left = replace(
            image,
            shape=(groups, self.shape[0], *self.shape[2:], pixel * joined),
            strides=(channels, image.strides[0], *(window.stride * stride for window, stride in steps), 1),
        )
        by_group = self._weights.with_sizes([groups, filters // groups, channels, math.prod(kernel)])
        by_tap = by_group.transpose([0, 2, 3, 1] if planar else [0, 3, 2, 1])
        weights = by_tap.with_sizes([groups, len(taps), pixel * joined, filters // groups])
        micro = Micro.choose(scheduler.commands.target, self._arithmetic, filters // groups)
        axes = [1, 0, *range(3, self.rank + 1), 2]
        sink = sink.mapped(lambda view: view.split(1, groups, filters // groups).permuted(axes))
        launch_product(
            scheduler.commands, micro, left, packed_panels(scheduler, micro, weights, (groups,)), sink, 1, taps
        )


class WinogradConvolution(_OverImage):
    def __init__(self, x: Tensor, w: Constant, windows: Sequence[Window], tile: int, gains: Array) -> None:
        super().__init__([x], w.sizes[0], windows, x.dtype)
        self._weights, self._tile, self._gains = w, tile, gains

    def emit(self, scheduler: Scheduler, sink: Sink) -> None:
        filters, channels = self._weights.sizes[:2]
        micro = Micro.choose(scheduler.commands.target, Arithmetic.FLOAT, filters)
        image = self._image(scheduler, channels)
        pack = functools.partial(winograd.pack_filters, tile=self._tile, micro=micro)
        panels = constant_view(scheduler.weights.prepared(self._weights, (micro, self._tile), pack)).permuted([0])
        winograd.launch_winograd(
            scheduler.commands, micro, self._tile, image, self._windows, panels, self._gains, self._channels_last(sink)
        )


class PerChannel(_OverImage):
    """Each channel on its own, over one or two spatial axes. `weights` is [channels, 1, kernel...].

    It computes in the type of the weights. Without any, it sums in float64, where no sum of a mean overflows.
    """

    def __init__(
        self, x: Tensor, windows: Sequence[Window], fill: Tensor, reduction: str, weights: Constant | None = None
    ) -> None:
        need(all(window.stride * window.dilation < _LARGEST_UNROLLED_STEP for window in windows), "a step is huge")
        channels = pinned(x.shape[1])
        pixel = (
            Constant.of(np.full(channels, fill.load()))
            if isinstance(fill, Constant)
            else fill.broadcast_to((channels,))
        )
        dtype = weights.dtype if weights else FLOAT64 if reduction == "sum" else x.dtype
        super().__init__([x, pixel], channels, windows, dtype)
        self._reduction, self._weights = reduction, weights

    def emit(self, scheduler: Scheduler, sink: Sink) -> None:
        image = self._image(scheduler, pinned(self.shape[1]))
        sink, windows = self._channels_last(sink), self._windows
        if len(windows) == 1:
            image, sink = image.with_unit_axis(1), sink.mapped(lambda view: view.with_unit_axis(1))
            windows = [single_taps(1), *windows]
        padding = scheduler.dense(self.inputs[1], [0])
        weights = scheduler.view(self._weights.transpose([*range(1, self.rank), 0])) if self._weights else None
        launch_sliding(
            scheduler.commands,
            image,
            windows,
            padding,
            sink,
            reduction=self._reduction,
            sums=self.dtype.name,
            weights=weights,
        )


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


def _convolve(
    x: Tensor, w: Constant, group: int, windows: Sequence[Window], fill: Tensor, arithmetic: Arithmetic
) -> Tensor:
    pads = [(window.begin, window.end) for window in windows]
    if not all(same(width, 0) for pair in pads for width in pair):
        order = range(x.rank) if _is_planar(x, group, windows, arithmetic) else channels_last(x.rank)
        x = pad(x, [(0, 0), (0, 0), *pads], fill, order)
    return Convolution(x, w, group, windows, arithmetic)


def convolve_levels(
    x: Tensor, x_zero: Tensor | None, w: Constant, group: int, windows: Sequence[Window], site: Site
) -> Tensor:
    """Bytes less their zero point, convolved with `centred` filters, as int32."""
    inner, by_filter = tuple(range(1, w.rank)), [-1, *[1] * (w.rank - 2)]
    if not _is_depthwise(w, group):
        operands = IntegerOperands(x, x_zero, w, site)
        return operands.corrected(
            _convolve(operands.left, w, group, windows, operands.fill, operands.arithmetic), inner, by_filter
        )
    zero, filters = x_zero or Number(0, x.dtype), w.load().astype(np.int32)
    totals = Constant.of(filters.sum(inner, np.int32).reshape(by_filter))
    return PerChannel(x, windows, zero, "sum", Constant.of(filters)) - zero.cast(INT32) * totals


def _by_winograd(x: Tensor, w: Constant, group: int, windows: Sequence[Window], site: Site) -> Tensor | None:
    filters, channels, *kernel = w.sizes
    plain = kernel == [3, 3] and group == 1 and all(window.stride == window.dilation == 1 for window in windows)
    wide = all(n >= _FEWEST_WINOGRAD_CHANNELS and n % site.target.lanes == 0 for n in (filters, channels))
    tile = next((tile for most, tile in _WINOGRAD_TILES if filters * channels <= most), None)
    if not (tile and plain and wide and "winograd" in site.fusions):
        return None
    gains = site.weights.fact(w, "gains", winograd.channel_gains)
    return WinogradConvolution(x, w, windows, tile, gains) if gains.size else None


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
    zero = Number(0, x.dtype)
    y: Tensor
    if exact := InIntegers.find(x, w, 0, site):
        sums = convolve_levels(exact.levels, exact.zero_point, exact.weights, group, windows, site)
        y = sums.cast(FLOAT32) * Constant.of(exact.scales.reshape(-1, *[1] * len(windows)))
    elif _is_depthwise(w, group):
        y = PerChannel(x, windows, zero, "sum", _depthwise_filters(w)).cast(FLOAT32)
    else:
        y = _by_winograd(x, w, group, windows, site) or _convolve(x, w, group, windows, zero, arithmetic_for(w))
    return y if bias is None else y + per_channel(bias, y)
