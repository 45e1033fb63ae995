"""Convolutions and pooling. Their results stay channels first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from refrt.errors import UnsupportedError
from refrt.tflite import quantized
from refrt.tflite.call import TfliteCall
from refrt.tflite.graph import END, Term
from refrt.tflite.inference import Shape
from refrt.tflite.operand import Operand, channels_first, expect, laid_out
from refrt.tflite.operators.products import finish_sums, hybrid_weights, sum_scale, weight_parameters
from refrt.tflite.operators.registry import lowers
from refrt.tflite.quantized import real_weights
from refrt.values.arrays import Array

_Attributes = dict[str, Any]


def _steps(call: TfliteCall, kind: str, rank: int) -> list[int]:
    """Strides or dilations, outermost first."""
    steps = [getattr(call.options, f"{kind}_{axis}", 1) for axis in "dhw"[5 - rank :]]
    expect(min(steps) >= 1, f"its {kind}s are {steps}, but must be positive.")
    return steps


def _kernel(sizes: Shape) -> list[int]:
    expect(all(size is not None and size >= 1 for size in sizes), f"its window has the sizes {list(sizes)}.")
    return [size or 0 for size in sizes]


def _window(call: TfliteCall, x: Term, sizes: Shape) -> _Attributes:
    kernel, strides, dilations = _kernel(sizes), _steps(call, "stride", x.rank), _steps(call, "dilation", x.rank)
    attributes: _Attributes = {"kernel_shape": kernel, "strides": strides}
    if max(dilations) > 1:
        attributes["dilations"] = dilations
    if call.options.padding == "VALID":
        return attributes
    totals = []
    for size, width, stride, dilation in zip(x.shape[2:], kernel, strides, dilations, strict=True):
        if size is None and stride > 1 and width > 1:
            return attributes | {"auto_pad": "SAME_UPPER"}
        totals.append(max((width - 1) * dilation - ((size or 1) - 1) % stride, 0))
    return attributes | {"pads": [total // 2 for total in totals] + [total - total // 2 for total in totals]}


def _per_channel(values: Term, rank: int) -> Term:
    return values.reshape(-1, *[1] * (rank - 2))


def _check_filters(w: Operand, bias: Operand | None, rank: int, channel_axis: int = 0) -> None:
    expect(w.rank == rank, f"its filter has rank {w.rank}, not {rank}.")
    if bias is not None and None not in (*bias.shape, filters := w.shape[channel_axis]):
        expect(bias.shape == (filters,), f"its bias has shape {list(bias.shape)}, but there are {filters} filters.")


def _convolve(call: TfliteCall, x: Operand, w: Operand, bias: Operand | None, group: int) -> Operand:
    """`w` is in ONNX's order: filters, channels, and then the window."""
    layout = channels_first(w.rank)
    image = x.arranged(layout)
    attributes = _window(call, image, w.shape[2:]) | {"group": group}
    if not x.is_quantized:
        if w.is_quantized:
            w = hybrid_weights(w)
            # Only the oldest hybrid kernel, for one scale, quantizes its input symmetrically.
            per_tensor = w.quantization is not None and w.quantization.axis is None
            image = quantized.coarsened(image, [1, 2, 3], asymmetric=not per_tensor or call.name != "CONV_2D")
        filters, offsets = real_weights(w).cast(image.dtype), None if bias is None else bias.term.cast(image.dtype)
        return call.finish(laid_out(image.op("Conv", filters, offsets, **attributes), layout))
    w_scale, w_zero_point = weight_parameters(w, 0)
    if x.dtype == np.int16:
        sums = _int16_sums(image, w.term, w_zero_point, attributes)
        expect(x.zero_point == 0, "its int16 input must have the zero point 0.")
        return _biased_output(call, sums, x, w, bias)
    x_parameters = np.array(x.scale, np.float32), np.array(x.zero_point, x.dtype)
    if call.program.reference_rounding:
        sums = image.op("ConvInteger", w.term, x_parameters[1], w_zero_point, **attributes)
        return _biased_output(call, sums, x, w, bias)
    y_parameters = call.quantization.scale, quantized.zero_points(call.quantization, call.dtype)
    offsets = None if bias is None else bias.term
    y = image.op("QLinearConv", *x_parameters, w.term, w_scale, w_zero_point, *y_parameters, offsets, **attributes)
    return call.finish_levels(laid_out(y, layout))


def _int16_sums(image: Term, filters: Term, zero_point: Array, attributes: _Attributes) -> Term:
    """ConvInteger takes 8 bits, so the input's two bytes are convolved apart."""
    wide = image.cast(np.int32)
    low = wide % 256
    high_sums, low_sums = (
        part.op("ConvInteger", filters, None, zero_point, **attributes).cast(np.int64)
        for part in (((wide - low) / 256).cast(np.int8), low.cast(np.uint8))
    )
    return high_sums * 256 + low_sums


def _biased_output(call: TfliteCall, sums: Term, x: Operand, w: Operand, bias: Operand | None) -> Operand:
    if bias is not None:
        sums += _per_channel(bias.term, sums.rank).cast(sums.dtype)
    scale = sum_scale(x, w, 0).reshape(-1, *[1] * (sums.rank - 2))
    return finish_sums(call, laid_out(sums, channels_first(sums.rank)), scale, bias)


@lowers("CONV_2D")
def conv_2d(call: TfliteCall, x: Operand, w: Operand, bias: Operand | None = None) -> Operand:
    _check_filters(w, bias, 4)
    channels, per_group = x.shape[-1], w.shape[-1]
    if channels is None or per_group is None:
        return _convolve(call, x, w.permuted((0, 3, 1, 2)), bias, 1)
    divides = 0 < per_group <= channels and channels % per_group == 0
    expect(divides, f"{channels} channels meet filters for {per_group}.")
    return _convolve(call, x, w.permuted((0, 3, 1, 2)), bias, channels // per_group)


@lowers("DEPTHWISE_CONV_2D")
def depthwise_conv_2d(call: TfliteCall, x: Operand, w: Operand, bias: Operand | None = None) -> Operand:
    _check_filters(w, bias, 4, -1)
    filters = w.shape[-1] or 0
    channels = x.shape[-1] or filters // max(call.options.depth_multiplier, 1)
    expect(w.shape[0] == 1 and channels and filters % channels == 0, f"{channels} channels meet {filters} filters.")
    return _convolve(call, x, w.permuted((3, 0, 1, 2)), bias, channels)


@lowers("CONV_3D")
def conv_3d(call: TfliteCall, x: Operand, w: Operand, bias: Operand | None = None) -> Operand:
    _check_filters(w, bias, 5, -1)
    return _convolve(call, x, w.permuted((4, 3, 0, 1, 2)), bias, 1)


@lowers("TRANSPOSE_CONV")
def transpose_conv(call: TfliteCall, shape: Operand, w: Operand, x: Operand, bias: Operand | None = None) -> Operand:
    _check_filters(w, bias, 4)
    return _convolve_transposed(call, shape, w.permuted((0, 3, 1, 2)), x, bias)


@lowers("CONV_3D_TRANSPOSE")
def conv_3d_transpose(call: TfliteCall, shape: Operand, w: Operand, x: Operand, bias: Operand | None = None) -> Operand:
    _check_filters(w, bias, 5, -2)
    return _convolve_transposed(call, shape, w.permuted((3, 4, 0, 1, 2)), x, bias)


def _convolve_transposed(call: TfliteCall, shape: Operand, w: Operand, x: Operand, bias: Operand | None) -> Operand:
    """`w` has filters first and channels second."""
    layout, swapped = channels_first(w.rank), (1, 0, *range(2, w.rank))
    sizes = shape.term.entries()[1:-1]
    if not x.is_quantized:
        image = x.arranged(layout)
        if w.is_quantized:
            image = quantized.coarsened(image, [1, 2, 3], asymmetric=True)
        filters, offsets = real_weights(w.permuted(swapped)), None if bias is None else bias.term
        return call.finish(laid_out(_cropped_conv_transpose(call, image, filters, offsets, sizes), layout))
    return _biased_output(call, _transposed_integer_sums(call, x, w, sizes), x, w, bias)


def _transposed_integer_sums(call: TfliteCall, x: Operand, w: Operand, sizes: Sequence[Term]) -> Term:
    """ONNX has no integer ConvTranspose, so mirrored filters slide over an image whose pixels are a stride apart."""
    image, zero_point = x.arranged(channels_first(w.rank)), np.array(x.zero_point, x.dtype)
    strides, dilations = _steps(call, "stride", w.rank), _steps(call, "dilation", w.rank)
    kernel, axes = _kernel(w.shape[2:]), range(2, w.rank)
    margins = [(width - 1) * dilation for width, dilation in zip(kernel, dilations, strict=True)]
    gaps, gap_axes = [stride - 1 for stride in strides], range(3, 2 * w.rank - 2, 2)
    spread = image.unsqueeze(*gap_axes).op("Pad", np.array([0] * len(gaps) + gaps), zero_point, gap_axes)
    spread = spread.reshape(*image.sizes()[:2], *(image.size(a) * s for a, s in zip(axes, strides, strict=True)))
    mirrored = w.term.op("Slice", [-1] * len(axes), [-END] * len(axes), axes, [-1] * len(axes))
    attributes = {"kernel_shape": kernel, "dilations": dilations, "pads": margins * 2}
    w_zero_point = weight_parameters(w, 0)[1]
    if x.dtype == np.int16:
        expect(x.zero_point == 0, "its int16 input must have the zero point 0.")
        sums = _int16_sums(spread, mirrored, w_zero_point, attributes)
    else:
        sums = spread.op("ConvInteger", mirrored, zero_point, w_zero_point, **attributes)
    # The gap after the last pixel has lengthened the result.
    return _cropped(sums, _cuts(call, image, kernel, sizes) + np.array([0] * len(gaps) + gaps), sizes)


def _cropped_conv_transpose(
    call: TfliteCall, image: Term, filters: Term, bias: Term | None, sizes: Sequence[Term]
) -> Term:
    strides, dilations = _steps(call, "stride", image.rank), _steps(call, "dilation", image.rank)
    kernel = _kernel(filters.shape[2:])
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
    cuts = _cuts(call, image, kernel, sizes)
    if cuts.constant is not None and (cuts.constant >= 0).all():
        return image.op("ConvTranspose", filters, bias, pads=cuts.constant.tolist(), **attributes)
    y = _cropped(image.op("ConvTranspose", filters, **attributes), cuts, sizes)
    return y if bias is None else y + _per_channel(bias, y.rank)


def _cuts(call: TfliteCall, image: Term, kernel: Sequence[int], sizes: Sequence[Term]) -> Term:
    """What a full transposed convolution loses at each end, as the padding of the forward convolution dictates."""
    strides, dilations = _steps(call, "stride", image.rank), _steps(call, "dilation", image.rank)
    expect(len(sizes) == len(strides), f"its output shape must have {image.rank} entries.")
    heads, tails = [], []
    for axis, (size, width, stride, dilation) in enumerate(zip(sizes, kernel, strides, dilations, strict=True), 2):
        reach = (width - 1) * dilation + 1
        head = (reach - 1 - (size - 1) % stride).op("Max", 0) / 2 if call.options.padding == "SAME" else size * 0
        heads.append(head)
        tails.append((image.size(axis) - 1) * stride + reach - head - size)
    return call.graph.vector(*heads, *tails)


def _cropped(y: Term, cuts: Term, sizes: Sequence[Term]) -> Term:
    """A negative cut extends `y` with zeros."""
    return y.op("Pad", -cuts, None, range(2, y.rank)).refined((*y.shape[:2], *(size.integer() for size in sizes)))


@lowers("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D")
def pool_2d(call: TfliteCall, x: Operand) -> Operand:
    layout = channels_first(4)
    image = x.arranged(layout)
    attributes = _window(call, image, (call.options.filter_h, call.options.filter_w))

    def average(values: Term) -> Term:
        if call.options.padding == "VALID" and list(values.shape[2:]) == attributes["kernel_shape"]:
            return values.op("GlobalAveragePool")
        return values.op("AveragePool", **attributes)

    if call.name == "L2_POOL_2D":
        if x.is_quantized:
            raise UnsupportedError("it is not defined for quantized tensors.")
        return call.finish(laid_out(average(image * image).op("Sqrt"), layout))
    if call.name == "MAX_POOL_2D":
        y = image.op("MaxPool", **attributes)
    elif x.is_quantized:
        # The stored integers are averaged. A scale just below 1 takes their many ties away from zero.
        y = average(image.cast(np.float32)).op("QuantizeLinear", 1 - 2**-21, np.zeros((), x.dtype))
    else:
        y = average(image)
    return (call.finish_levels if x.is_quantized else call.finish)(laid_out(y, layout))
