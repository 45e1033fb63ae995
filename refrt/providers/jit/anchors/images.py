"""Convolutions and pooling."""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from refrt.compiler.ir.anchors import Convolution, OverImage, PerChannel, channels_last, single_taps
from refrt.compiler.ir.assembly import pad, pad_axis
from refrt.compiler.ir.formula import Sink
from refrt.compiler.ir.sizes import pinned, same, typical
from refrt.compiler.ir.tensors import Number, Tensor
from refrt.compiler.ir.views import View, constant_view
from refrt.compiler.weights import Weights
from refrt.ops.windows import Window
from refrt.providers.jit.anchors.integers import IntegerOperands
from refrt.providers.jit.anchors.launcher import Launcher
from refrt.providers.jit.codegen.target import Target
from refrt.providers.jit.kernels import winograd
from refrt.providers.jit.kernels.dots import DotMicro
from refrt.providers.jit.kernels.micro import Arithmetic, Micro
from refrt.providers.jit.kernels.product import launch_product
from refrt.providers.jit.kernels.window import launch_sliding
from refrt.values.arrays import Array

_WINOGRAD_TILES = ((256 * 256, 4), (512 * 512, 2))
"""The tile for up to so many channels times filters. Larger weights cost more to fetch than the tile saves."""
_FEWEST_WINOGRAD_CHANNELS = 32
_MARGIN = 8


class WinogradConvolution(OverImage):
    def __init__(self, plain: Convolution, tile: int, gains: Array) -> None:
        super().__init__([plain.image], plain.weights.sizes[0], plain.windows, plain.dtype)
        self.weights, self.tile, self.gains = plain.weights, tile, gains


def expand(
    conv: Convolution, target: Target, weights: Weights, fusions: Collection[str], margins: dict[Tensor, Tensor]
) -> Tensor:
    """Winograd's method where it pays, and otherwise a convolution of an image that is already padded.

    `margins` keeps the signals that have been padded for several convolutions.
    """
    if conv.dtype.kind == "f":
        fast = _by_winograd(conv, target, weights) if "winograd" in fusions else None
        return fast or _within_margins(conv, margins) or _after_padding(conv, conv.image, Number(0, conv.dtype))
    operands, spatial = IntegerOperands(conv.image, conv.zero_point, conv.weights, target, weights), len(conv.windows)
    sums = _after_padding(conv, operands.left, operands.fill)
    return operands.corrected(sums, tuple(range(1, conv.rank)), [-1, *[1] * spatial])


def _by_winograd(conv: Convolution, target: Target, weights: Weights) -> Tensor | None:
    filters, channels, *kernel = conv.weights.sizes
    plain = kernel == [3, 3] and conv.groups == 1 and all(w.stride == w.dilation == 1 for w in conv.windows)
    wide = all(n >= _FEWEST_WINOGRAD_CHANNELS and n % target.lanes == 0 for n in (filters, channels))
    tile = next((tile for most, tile in _WINOGRAD_TILES if filters * channels <= most), None)
    if not (tile and plain and wide):
        return None
    gains = weights.fact(conv.weights, "gains", winograd.channel_gains)
    return WinogradConvolution(conv, tile, gains) if gains.size else None


def _within_margins(conv: Convolution, margins: dict[Tensor, Tensor]) -> Convolution | None:
    """A vocoder convolves one signal with filters of several lengths. It is padded once, amply, for all."""
    x, (window, *others) = conv.image, conv.windows
    pads = window.begin, window.end
    if others or not x.is_shared or not all(isinstance(width, int) and 0 < width <= _MARGIN for width in pads):
        return None
    if x not in margins:
        margins[x] = pad_axis(x, 2, _MARGIN, _MARGIN, 0, conv.order)
    size = window.begin + window.size + window.end
    signal = margins[x].slice(2, _MARGIN - window.begin, size)
    return Convolution(signal, conv.weights, conv.groups, [replace(window, size=size, begin=0, end=0)])


def _after_padding(conv: Convolution, x: Tensor, fill: Tensor) -> Convolution:
    pads = [(window.begin, window.end) for window in conv.windows]
    if not all(same(width, 0) for pair in pads for width in pair):
        order = range(x.rank) if _is_planar(x, conv.groups, conv.windows) else channels_last(x.rank)
        x = pad(x, [(0, 0), (0, 0), *pads], fill, order)
    windows = [replace(w, size=w.begin + w.size + w.end, begin=0, end=0) for w in conv.windows]
    return Convolution(x, conv.weights, conv.groups, windows)


def _is_planar(x: Tensor, groups: int, windows: Sequence[Window]) -> bool:
    """Whether to read an image of a few colours plane by plane, which costs less than interleaving them first."""
    few = typical(x.shape[1]) <= 4 and groups == 1 and x.dtype.kind == "f"
    return few and x.order[-1] == x.rank - 1 and windows[-1].dilation == 1 and windows[-1].kernel >= 3


def launch_convolution(conv: Convolution, launcher: Launcher, sink: Sink) -> None:
    """A matrix product whose rows are the windows."""
    x, windows, groups = conv.image, conv.windows, conv.groups
    filters, channels, *kernel = conv.weights.sizes
    planar = _is_planar(x, groups, windows)
    # The taps of one line of the window lie side by side in memory, so they count as one longer tap.
    joined = kernel[-1] if groups == 1 and windows[-1].dilation == 1 else 1
    pixel = 1 if planar else channels
    order = range(x.rank) if planar else conv.order
    target, inner, columns = launcher.commands.target, pixel * joined, filters // groups
    if x.is_float:  # Each weight serves many pixels, so those of 16 bits are widened once, when they are packed.
        micro = DotMicro.find(target, inner, columns) or Micro.choose(target, Arithmetic.FLOAT, columns)
    else:
        micro = launcher.micro_for(x, conv.weights, inner, columns)
    image = launcher.left_operand(x, order, inner, micro.arithmetic)
    if joined > 1 and image.strides[-1] != pixel:
        image = launcher.operands.copy(x, order)
    steps = list(zip(windows, image.strides[2:], strict=True))
    offsets = [[tap * window.dilation * stride for tap in range(window.kernel)] for window, stride in steps]
    planes = [channel * image.strides[1] for channel in range(channels // pixel)]
    taps = [sum(parts) for parts in itertools.product(planes, *offsets[:-1], offsets[-1][::joined])]
    left = replace(
        image,
        shape=(groups, conv.shape[0], *conv.shape[2:], pixel * joined),
        strides=(channels, image.strides[0], *(window.stride * stride for window, stride in steps), 1),
    )
    by_group = conv.weights.with_sizes([groups, filters // groups, channels, math.prod(kernel)])
    by_tap = by_group.transpose([0, 2, 3, 1] if planar else [0, 3, 2, 1])
    weights = by_tap.with_sizes([groups, len(taps), pixel * joined, filters // groups])
    axes = [1, 0, *range(3, conv.rank + 1), 2]
    sink = sink.mapped(lambda view: view.split(1, groups, filters // groups).permuted(axes))
    launch_product(launcher.commands, micro, left, launcher.packed_panels(micro, weights, (groups,)), sink, 1, taps)


def launch_winograd(conv: WinogradConvolution, launcher: Launcher, sink: Sink) -> None:
    filters, channels = conv.weights.sizes[:2]
    micro = Micro.choose(launcher.commands.target, Arithmetic.FLOAT, filters)
    image, sink = _channels_last(conv, channels, launcher, sink)
    pack = functools.partial(winograd.pack_filters, tile=conv.tile, micro=micro)
    panels = constant_view(launcher.weights.prepared(conv.weights, (micro, conv.tile), pack)).permuted([0])
    winograd.launch_winograd(launcher.commands, micro, conv.tile, image, conv.windows, panels, conv.gains, sink)


def launch_per_channel(anchor: PerChannel, launcher: Launcher, sink: Sink) -> None:
    (image, sink), windows = _channels_last(anchor, pinned(anchor.shape[1]), launcher, sink), anchor.windows
    if len(windows) == 1:
        image, sink = image.with_unit_axis(1), sink.mapped(lambda view: view.with_unit_axis(1))
        windows = [single_taps(1), *windows]
    padding = launcher.operands.dense(anchor.padding, [0])
    weights = launcher.operands.view(anchor.weights.transpose([*range(1, anchor.rank), 0])) if anchor.weights else None
    reduction, sums = anchor.reduction, anchor.dtype.name
    launch_sliding(launcher.commands, image, windows, padding, sink, reduction=reduction, sums=sums, weights=weights)


def _channels_last(anchor: OverImage, channels: int, launcher: Launcher, sink: Sink) -> tuple[View, Sink]:
    """The image and the sink. The image's own number of channels may be a symbol that only a guard ties to this one."""
    image = launcher.operands.dense(anchor.image, anchor.order).permuted(anchor.order)
    return image.with_axes(anchor.rank - 1, (channels,), (1,)), sink.mapped(lambda view: view.permuted(anchor.order))
