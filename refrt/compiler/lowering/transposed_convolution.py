"""ConvTranspose, as one plain convolution for each phase of its stride."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from refrt.compiler.ir.anchors import Convolution, channels_last
from refrt.compiler.ir.assembly import Assembled, Place, pad
from refrt.compiler.ir.sizes import ceil_div, pinned, same
from refrt.compiler.ir.tensors import Constant, Number, Tensor, extent, need
from refrt.compiler.ir.views import View
from refrt.compiler.lowering.normalization import per_channel
from refrt.compiler.lowering.table import Attributes, Site, lowers
from refrt.ops import windows as geometry
from refrt.ops.windows import Ints, Window

_transposed_windows: Any = geometry.transposed_windows.__wrapped__  # Symbolic sizes cannot be keys of its cache.
_MAX_PHASES = 256


def _dilates(node: ir.Node, attributes: Attributes) -> str | None:
    return "it is dilated" if any(dilation != 1 for dilation in attributes["dilations"] or ()) else None


@lowers("ConvTranspose", constants=["w"], declines=_dilates)
def conv_transpose(
    x: Tensor,
    w: Constant,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    dilations: Ints | None,
    group: int,
    kernel_shape: Ints | None,
    output_padding: Ints | None,
    output_shape: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
    site: Site,
) -> Tensor:
    """The outputs at each phase of the stride are a plain convolution with some of the taps, in reverse."""
    channels, filters, *kernel = w.sizes
    need(x.rank == w.rank >= 3 and not w.is_empty and kernel_shape in (None, tuple(kernel)), "the filters do not fit")
    need(group > 0 and channels % group == 0 and x.shape[1] == channels, "the channels do not fit")
    options = {
        "dilations": dilations,
        "output_padding": output_padding,
        "output_shape": output_shape,
        "version": site.version,
    }
    axes = _transposed_windows(x.shape[2:], tuple(kernel), auto_pad=auto_pad, pads=pads, strides=strides, **options)
    need(math.prod(axis.stride for axis in axes) <= _MAX_PHASES, "it has too many phases")
    shape = (x.shape[0], filters * group, *(extent(axis.size) for axis in axes))
    # Output i * stride + phase reads the inputs from i + (phase + begin) // stride downwards.
    before = [max(ceil_div(axis.kernel, axis.stride) - 1 - axis.begin // axis.stride, 0) for axis in axes]
    after = [max((axis.size - 1 + axis.begin) // axis.stride + 1 - axis.count, 0) for axis in axes]
    padded = pad(x, [(0, 0), (0, 0), *zip(before, after, strict=True)], Number(0, x.dtype), channels_last(x.rank))
    grouped = w.with_sizes([group, channels // group, filters, *kernel]).transpose([0, 2, 1, *range(3, w.rank + 1)])
    forward = grouped.with_sizes([group * filters, channels // group, *kernel])
    parts = []
    for phases in itertools.product(*(range(axis.stride) for axis in axes)):
        part, place = _phase(padded, forward, group, axes, before, phases, site)
        parts.append((part if bias is None else part + per_channel(bias, part), place))
    return Assembled(shape, x.dtype, parts, channels_last(x.rank))


def _phase(
    x: Tensor, w: Constant, group: int, axes: Sequence[Window], before: Sequence[int], phases: Ints, site: Site
) -> tuple[Tensor, Place]:
    counts = [extent(ceil_div(axis.size - phase, axis.stride)) for axis, phase in zip(axes, phases, strict=True)]
    picks, windows = [], []
    for index, (axis, phase, count) in enumerate(zip(axes, phases, counts, strict=True)):
        shift, first_tap = divmod(phase + pinned(axis.begin), axis.stride)
        picks.append(range(first_tap, axis.kernel, axis.stride)[::-1])
        start = before[index] + shift - len(picks[-1]) + 1
        x = x.slice(2 + index, start, 0 if same(count, 0) else count + len(picks[-1]) - 1)
        windows.append(Window(x.shape[2 + index], len(picks[-1]), 1, 1, 0, 0, count))  # type: ignore[arg-type]

    def place(view: View) -> View:
        for index, (axis, phase, count) in enumerate(zip(axes, phases, counts, strict=True)):
            view = view.sliced(2 + index, phase, count, axis.stride)
        return view

    if not all(picks):
        return Number(0, x.dtype).broadcast_to((x.shape[0], w.sizes[0], *counts)), place
    chosen = (slice(None), slice(None), *(slice(pick.start, None, pick.step) for pick in picks))
    taps = w.derived((*w.sizes[:2], *map(len, picks)), w.dtype, lambda array: array[chosen], tuple(picks))
    return site.backend.expand(Convolution(x, taps, group, windows)), place
