"""Products and convolutions of 8-bit integers, whose sums are exact."""

import numpy as np
import onnx_ir as ir

from refrt.model import graphs
from refrt.ops.windows import Ints
from refrt.providers.jit.kernels.micro import Arithmetic
from refrt.providers.jit.lowering.convolution import PerChannel, convolve, filter_windows, is_depthwise
from refrt.providers.jit.lowering.normalization import per_channel
from refrt.providers.jit.lowering.products import multiply
from refrt.providers.jit.lowering.quantization import as_scalar, to_levels
from refrt.providers.jit.lowering.table import EIGHT_BITS, Attributes, Declines, Site, lowers
from refrt.providers.jit.tracing.sizes import product
from refrt.providers.jit.tracing.tensors import Constant, Number, Tensor, need
from refrt.values.arrays import Array
from refrt.values.dtypes import FLOAT64, INT8, INT16, INT32, UINT8


class _Operands:
    """The two sides of an integer product in the form that the kernels take, and how to correct their sums.

    Weights are centred on their zero point. If they then still fit a byte and the CPU has a byte dot product, the left
    side stays in bytes and its zero point is taken off the sums. Otherwise both sides are centred 16-bit integers.
    """

    def __init__(self, x: Tensor, x_zero: Tensor | None, w: Constant, w_zero: Array, site: Site) -> None:
        self._site, key = site, (w_zero.shape, w_zero.tobytes())
        self.weights = w.derived(w.sizes, INT16, lambda array: array.astype(np.int16) - w_zero, key)
        zero = x_zero or Number(0, x.dtype)
        fits = site.weights.fact(self.weights, "fits", lambda array: (array.min() >= -128) & (array.max() < 128))
        if site.target.byte_dot and fits:
            self.arithmetic = Arithmetic.BYTES
            self.left, self.fill = (t.cast(UINT8).apply("xor", 128) if x.dtype == INT8 else t for t in (x, zero))
        else:
            self.arithmetic = Arithmetic.WORDS
            self.left, self.fill = x.cast(INT16) - zero.cast(INT16), Number(0, INT16)

    def corrected(self, sums: Tensor, inner_axes: tuple[int, ...], shape: list[int]) -> Tensor:
        """`shape` is that in which the totals of the weights over `inner_axes` broadcast to the sums."""
        if self.arithmetic is Arithmetic.WORDS:
            return sums
        totals = self._site.weights.fact(self.weights, inner_axes, lambda array: array.sum(inner_axes, np.int32))
        return sums - self.fill.cast(INT32) * Constant.of(totals.reshape(shape))


def _per_column(values: Tensor | None, count: int) -> Tensor | None:
    need(values is None or product(values.shape) == 1 or values.shape == (count,), "a parameter does not fit")
    return values and (values.reshape(()) if product(values.shape) == 1 else values)


def _zero_points(values: Constant | None, count: int) -> Array:
    checked = _per_column(values, count)
    return checked.load().astype(np.int16) if isinstance(checked, Constant) else np.zeros((), np.int16)


def unless_byte_matrix(position: int) -> Declines:
    def declines(node: ir.Node, attributes: Attributes) -> str | None:
        weights = node.inputs[position]
        tensor = None if weights is None else weights.const_value
        fine = tensor is not None and tensor.shape.rank() == 2 and graphs.dtype_of(weights) in EIGHT_BITS
        return None if fine else "its right operand is no constant matrix of bytes"

    return declines


@lowers("MatMulInteger", types=EIGHT_BITS, constants=["b", "b_zero"], declines=unless_byte_matrix(1))
def matmul_integer(
    a: Tensor, b: Constant, a_zero: Tensor | None = None, b_zero: Constant | None = None, *, site: Site
) -> Tensor:
    need(not b.is_empty, "the weights are empty")
    operands = _Operands(a, a_zero and _per_row(a_zero, a), b, _zero_points(b_zero, b.sizes[1]), site)
    return operands.corrected(multiply(operands.left, operands.weights, site, operands.arithmetic), (0,), [-1])


def _per_row(values: Tensor, a: Tensor) -> Tensor:
    if product(values.shape) == 1:
        return values.reshape(())
    need(a.rank >= 2, "a parameter does not fit")
    return (values.reshape([*values.shape, 1]) if values.rank == 1 else values).broadcast_to((*a.shape[:-1], 1))


def _requantize(sums: Tensor, x_scale: Tensor, w_scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    factor = x_scale.cast(FLOAT64) * w_scale.cast(FLOAT64) / as_scalar(y_scale).cast(FLOAT64)
    need(y_zero.dtype in EIGHT_BITS, "the output is no byte")
    return to_levels(sums.cast(FLOAT64) * factor, as_scalar(y_zero), y_zero.dtype)


@lowers("QLinearMatMul", types=EIGHT_BITS, constants=["b", "b_zero"], declines=unless_byte_matrix(3))
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Constant,
    b_scale: Tensor,
    b_zero: Constant,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    site: Site,
) -> Tensor:
    sums = matmul_integer(a, b, a_zero, b_zero, site=site)
    return _requantize(sums, _per_row(a_scale, a), _per_column(b_scale, b.sizes[1]) or b_scale, y_scale, y_zero)


@lowers("ConvInteger", types=EIGHT_BITS, constants=["w", "w_zero"])
def conv_integer(
    x: Tensor,
    w: Constant,
    x_zero: Tensor | None = None,
    w_zero: Constant | None = None,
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
    zero = as_scalar(x_zero) if x_zero else Number(0, x.dtype)
    offsets = _zero_points(w_zero, w.sizes[0]).reshape(-1, *[1] * (w.rank - 1))
    inner, by_filter = tuple(range(1, w.rank)), [-1, *[1] * (w.rank - 2)]
    if is_depthwise(w, group) and isinstance(zero, Constant):
        centred = w.load().astype(np.int32) - offsets
        totals = centred.sum(inner, np.int32) * np.int32(zero.load())
        return PerChannel(x, windows, zero, "sum", Constant.of(centred)) - Constant.of(totals.reshape(by_filter))
    operands = _Operands(x, zero, w, offsets, site)
    sums = convolve(operands.left, operands.weights, group, windows, operands.fill, operands.arithmetic)
    return operands.corrected(sums, inner, by_filter)


@lowers("QLinearConv", types=EIGHT_BITS, constants=["w", "w_zero"])
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Constant,
    w_scale: Tensor,
    w_zero: Constant,
    y_scale: Tensor,
    y_zero: Tensor,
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
    geometry = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    sums = conv_integer(x, w, x_zero, w_zero, auto_pad=auto_pad, group=group, site=site, **geometry)
    sums = sums if bias is None else sums + per_channel(bias, sums)
    w_scale = as_scalar(w_scale) if product(w_scale.shape) == 1 else per_channel(w_scale, sums)
    return _requantize(sums, as_scalar(x_scale), w_scale, y_scale, y_zero)
