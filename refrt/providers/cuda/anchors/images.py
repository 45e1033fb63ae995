"""Convolutions and pooling, channels-last."""

import copy
import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from refrt.compiler.ir.anchors import Convolution, PerChannel
from refrt.compiler.ir.formula import FormulaTerm, Sink
from refrt.compiler.ir.sizes import pinned, product, round_up, same
from refrt.compiler.ir.tensors import Constant, Tensor
from refrt.compiler.ir.views import View
from refrt.providers.cuda.anchors.launcher import Launcher, unwidened
from refrt.providers.cuda.anchors.linear import Caller, Linear, is_heavy, launch_linear
from refrt.providers.cuda.anchors.products import as_operand, call_product
from refrt.providers.cuda.commands import CUBLAS, CUDNN
from refrt.providers.cuda.kernels.elementwise import launch_elementwise
from refrt.providers.cuda.kernels.product import Matrices, windowed
from refrt.providers.cuda.kernels.window import launch_sliding
from refrt.providers.cuda.kernels.writer import PACK_BYTES
from refrt.values.dtypes import INT64


def expand_convolution(conv: Convolution) -> Tensor:
    return Convolution(as_operand(conv.image, conv.weights, conv.zero_point), conv.weights, conv.groups, conv.windows)


def expand_per_channel(anchor: PerChannel) -> Tensor:
    narrow = copy.copy(anchor)
    narrow.image = unwidened(anchor.image)
    narrow.inputs = narrow.image, anchor.padding
    return narrow


def launch_convolution(conv: Convolution, launcher: Launcher, sink: Sink) -> None:
    (image, filters), windows, groups = _operands(conv, launcher), conv.windows, conv.groups
    weights, (count, *_, channels) = launcher.weights.view(filters, image.dtype), filters.sizes
    rows = windowed(image, windows)
    rows = rows.split(rows.rank - 1, groups, channels).permuted([rows.rank - 1, *range(rows.rank - 1), rows.rank])
    columns = weights.reshaped((groups, count // groups, math.prod(filters.sizes[1:])))
    assert columns is not None

    def by_cudnn(added: Mapping[str, View | None], out: View, relu: str | None) -> None:
        geometry = tuple((pinned(w.begin), pinned(w.end), w.stride, w.dilation) for w in windows)
        inputs = {"left": launcher.for_library(image), "right": weights, **added}
        launcher.commands.call(CUDNN, "convolution", inputs, out, geometry=geometry, relu=relu, tf32=launcher.tf32)

    def by_cublas(added: Mapping[str, View | None], out: View, relu: str | None) -> None:
        call_product(launcher, image, weights.permuted([0, -1]), added, out, relu)

    def by_group(view: View) -> View:
        return view.split(view.rank - 1, groups, count // groups).permuted(
            [view.rank - 1, *range(view.rank - 1), view.rank]
        )

    callers: dict[str, Caller] = {CUDNN: by_cudnn} if len(windows) <= 3 else {}
    if groups == 1 and all(w.kernel == w.stride == 1 and same(w.begin, 0) and same(w.end, 0) for w in windows):
        callers[CUBLAS] = by_cublas
    linear = Linear("convolution", image, weights, Matrices(rows, columns, windows), callers, by_group)
    launch_linear(launcher, linear, sink.mapped(lambda view: view.permuted(conv.order)))


def _operands(conv: Convolution, launcher: Launcher) -> tuple[View, Constant]:
    """The image and the filters, with their channels last. Tensor cores need whole packs of those."""
    filters, unit = conv.weights.transpose(conv.order), PACK_BYTES // conv.image.dtype.itemsize
    (count, *taps, channels), pixels = filters.sizes, product([conv.shape[0], *conv.shape[2:]])
    if conv.is_float and conv.groups == 1 and channels % unit and is_heavy(pixels, count, math.prod(taps) * channels):
        widths = [(0, 0)] * (conv.rank - 1) + [(0, -channels % unit)]
        sizes = (count, *taps, pinned(round_up(channels, unit)))
        image = _with_zero_channels(launcher, launcher.operands.view(conv.image).permuted(conv.order), sizes[-1])
        return image, filters.derived(sizes, filters.dtype, lambda array: np.pad(array, widths), sizes)
    image = launcher.operands.dense(conv.image, conv.order).permuted(conv.order)
    return image.with_axes(conv.rank - 1, (channels * conv.groups,), (1,)), filters


def _with_zero_channels(launcher: Launcher, image: View, channels: int) -> View:
    out, name = launcher.commands.allocate(image.dtype, (*image.shape[:-1], channels)), image.dtype.name
    formula = (
        *(FormulaTerm("load", "int64", detail=position) for position in range(3)),
        FormulaTerm("less", "bool", (0, 1)),
        FormulaTerm("number", "int64", detail="0"),
        FormulaTerm("where", "int64", (3, 2, 4)),
        FormulaTerm("take", name, (5,), 3),
        FormulaTerm("number", name, detail="0"),
        FormulaTerm("where", name, (3, 6, 7)),
    )
    channel, count = View(None, INT64, (channels,), (1,)), View(None, INT64, (), (), pinned(image.shape[-1]))
    distance, pixels = replace(channel, strides=image.strides[-1:]), image.with_axes(image.rank - 1, (channels,), (0,))
    operands = tuple(view.broadcast(out.shape) for view in (channel, count, distance, pixels))
    launch_elementwise(launcher.commands, Sink(formula, operands, out), "copy")
    return out


def launch_per_channel(anchor: PerChannel, launcher: Launcher, sink: Sink) -> None:
    operands, order = launcher.operands, anchor.order
    image = operands.view(anchor.image).permuted(order)
    weights = launcher.weights.view(anchor.weights.transpose([1, *order[1:-1], 0])) if anchor.weights else None
    launch_sliding(
        launcher.commands,
        image.with_axes(anchor.rank - 1, (anchor.shape[1],), image.strides[-1:]),
        anchor.windows,
        operands.view(anchor.padding),
        sink.mapped(lambda view: view.permuted(order)),
        reduction=anchor.reduction,
        dtype=anchor.dtype.name,
        weights=weights and weights.permuted(range(1, anchor.rank)),
    )
