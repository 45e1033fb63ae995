"""onnxruntime's operators on 8-bit tensors. Each QLinear one is dequantize, the float operator, quantize."""

import functools
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from refrt.compiler.ir.assembly import concatenate
from refrt.compiler.ir.sizes import product
from refrt.compiler.ir.tensors import Constant, Tensor, need, required
from refrt.compiler.lowering.activations import leaky_relu
from refrt.compiler.lowering.contrib.common import lowers_contrib
from refrt.compiler.lowering.levels import dequantize
from refrt.compiler.lowering.normalization import softmax
from refrt.compiler.lowering.pooling import average_pool
from refrt.compiler.lowering.products import swap_last_axes
from refrt.compiler.lowering.quantization import as_scalar, dynamic_quantize_linear
from refrt.compiler.lowering.quantized_products import matmul_integer, qlinear_conv
from refrt.compiler.lowering.reductions import mean
from refrt.compiler.lowering.requantization import quantize
from refrt.compiler.lowering.table import EIGHT_BITS, Attributes, Declines, Site, axis_of
from refrt.model import graphs
from refrt.ops.windows import Ints
from refrt.values.dtypes import FLOAT32, FLOAT64, INT32, DType

_on_bytes = functools.partial(lowers_contrib, types=EIGHT_BITS)


def _one(x: Tensor | None, dtype: DType) -> Tensor:
    x = required(x, "a parameter")
    need(x.dtype == dtype, "a parameter has the wrong type")
    return as_scalar(x)


def _real(x: Tensor | None, scale: Tensor | None, zero_point: Tensor | None) -> Tensor:
    x = required(x, "an operand")
    need(x.dtype in EIGHT_BITS, "an operand holds no bytes")
    return dequantize(x, _one(scale, FLOAT32), zero_point and _one(zero_point, x.dtype))


def _levels(y: Tensor, scale: Tensor | None, zero_point: Tensor | None, dtype: DType) -> Tensor:
    need(dtype in EIGHT_BITS, "the output holds no bytes")
    return quantize(y, _one(scale, FLOAT32).cast(y.dtype), zero_point and _one(zero_point, dtype), dtype)


def _through(function: Callable[[Tensor], Tensor], x: Tensor, *parameters: Tensor | None) -> Tensor:
    x_scale, x_zero, y_scale, y_zero = (*parameters, None, None, None)[:4]
    return _levels(function(_real(x, x_scale, x_zero)), y_scale, y_zero, x.dtype)


def _binary(op: str) -> Callable[..., Tensor]:
    def lower(a: Tensor, *others: Tensor | None) -> Tensor:
        a_scale, a_zero, b, b_scale, b_zero, c_scale, c_zero = (*others, None)[:7]
        return _levels(_real(a, a_scale, a_zero).apply(op, _real(b, b_scale, b_zero)), c_scale, c_zero, a.dtype)

    return lower


_on_bytes("QLinearAdd")(_binary("add"))
_on_bytes("QLinearMul")(_binary("mul"))


@_on_bytes("QLinearSigmoid")
def qlinear_sigmoid(x: Tensor, *parameters: Tensor | None) -> Tensor:
    return _through(lambda real: real.apply("sigmoid"), x, *parameters)


@_on_bytes("QLinearLeakyRelu")
def qlinear_leaky_relu(x: Tensor, *parameters: Tensor | None, alpha: float) -> Tensor:
    return _through(lambda real: leaky_relu(real, alpha=alpha), x, *parameters)


@_on_bytes("QLinearSoftmax")
def qlinear_softmax(x: Tensor, *parameters: Tensor | None, opset: int, axis: int) -> Tensor:
    first = axis_of(axis, x.rank)
    rows = x if opset >= 13 else x.reshape([*x.shape[:first], product(x.shape[first:])])
    return _through(lambda real: softmax(real, first), rows, *parameters).reshape(x.shape)


@_on_bytes("QLinearGlobalAveragePool")
def qlinear_global_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, y_scale: Tensor, y_zero: Tensor, *, channels_last: int
) -> Tensor:
    need(x.rank >= 3, "it needs a spatial axis")
    first, end = (1, x.rank - 1) if channels_last else (2, x.rank)
    count = product(x.shape[first:end])
    rows = _real(x.reshape([*x.shape[:first], count, *x.shape[end:]]), x_scale, x_zero)
    means = mean(rows, [first]).cast(FLOAT32)
    return _levels(means, y_scale, y_zero, x.dtype).reshape([*x.shape[:first], *[1] * (end - first), *x.shape[end:]])


@_on_bytes("QLinearAveragePool")
def qlinear_average_pool(
    x: Tensor,
    *parameters: Tensor | None,
    kernel_shape: Ints,
    auto_pad: str,
    ceil_mode: int,
    channels_last: int,
    count_include_pad: int,
    pads: Ints | None,
    strides: Ints | None,
    site: Site,
) -> Tensor:
    windows: dict[str, Any] = {"kernel_shape": kernel_shape, "auto_pad": auto_pad, "pads": pads, "strides": strides}
    pool = functools.partial(
        average_pool, ceil_mode=ceil_mode, count_include_pad=count_include_pad, site=site, **windows
    )
    return _in_layout(lambda images: _through(pool, images, *parameters), x, channels_last)


def _in_layout(function: Callable[[Tensor], Tensor], x: Tensor, channels_last: int) -> Tensor:
    """`function` takes and gives images whose channels come first."""
    if not channels_last:
        return function(x)
    need(x.rank >= 3, "it needs a spatial axis")
    return function(x.transpose([0, x.rank - 1, *range(1, x.rank - 1)])).transpose([0, *range(2, x.rank), 1])


@_on_bytes("QLinearConv", constants=["w", "w_zero"])
def qlinear_conv_in_any_layout(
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
    channels_last: int,
    dilations: Ints | None,
    group: int,
    kernel_shape: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
    site: Site,
) -> Tensor:
    need(x_zero.dtype == x.dtype and w_zero.dtype == w.dtype in EIGHT_BITS, "the types differ")
    need(x_scale.dtype == w_scale.dtype == y_scale.dtype == FLOAT32, "the scales are no float32")
    need(bias is None or bias.dtype == INT32, "the bias is no int32")
    operands = x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias
    geometry: dict[str, Any] = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}

    def convolve(images: Tensor) -> Tensor:
        return qlinear_conv(images, *operands, auto_pad=auto_pad, group=group, site=site, **geometry)

    return _in_layout(convolve, x, channels_last)


@lowers_contrib("QLinearConcat", types={FLOAT32})
def qlinear_concat(y_scale: Tensor, y_zero: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    need(inputs and len(inputs) % 3 == 0, "each part needs a scale and a zero point")
    parts = [_levels(_real(*inputs[i : i + 3]), y_scale, y_zero, y_zero.dtype) for i in range(0, len(inputs), 3)]
    return concatenate(parts, axis_of(axis, parts[0].rank))


def _unless_byte_matrix(position: int) -> Declines:
    def declines(node: ir.Node, attributes: Attributes) -> str | None:
        weights = node.inputs[position]
        tensor = None if weights is None else weights.const_value
        fine = tensor is not None and tensor.shape.rank() == 2 and graphs.dtype_of(weights) in EIGHT_BITS
        return None if fine else "its right operand is no constant matrix of bytes"

    return declines


def _sums(a: Tensor, b: Constant, a_zero: Tensor | None, b_zero: Constant | None, site: Site) -> Tensor:
    need(all(zero is None or zero.dtype == x.dtype for x, zero in ((a, a_zero), (b, b_zero))), "the types differ")
    return matmul_integer(a, b, a_zero, b_zero, site=site)


def _within(operand: Tensor, y: Tensor) -> Tensor:
    """An operand that does not enlarge `y`. It keeps its own shape, in which it can join a product's epilogue."""
    operand.broadcast_to(y.shape)
    return operand


@_on_bytes("MatMulIntegerToFloat", constants=["b", "b_zero"], declines=_unless_byte_matrix(1))
def matmul_integer_to_float(
    a: Tensor,
    b: Constant,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Constant | None = None,
    bias: Tensor | None = None,
    *,
    site: Site,
) -> Tensor:
    need(all(x is None or x.dtype == FLOAT32 for x in (a_scale, b_scale, bias)), "the scales are no float32")
    y, scale = _sums(a, b, a_zero, b_zero, site).cast(FLOAT32), a_scale * b_scale
    y = y * (scale.reshape(()) if product(scale.shape) == 1 else _within(scale, y))
    return y if bias is None else y + _within(bias, y)


@lowers_contrib("DynamicQuantizeMatMul", types={FLOAT32}, constants=["b", "b_zero"], declines=_unless_byte_matrix(1))
def dynamic_quantize_matmul(
    a: Tensor, b: Constant, b_scale: Tensor, b_zero: Constant | None = None, bias: Tensor | None = None, *, site: Site
) -> Tensor:
    levels, scale, zero_point = dynamic_quantize_linear(a)
    return matmul_integer_to_float(levels, b, scale, b_scale, zero_point, b_zero, bias, site=site)


@_on_bytes("QGemm", constants=["b", "b_zero"], declines=_unless_byte_matrix(3))
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Constant,
    b_scale: Tensor,
    b_zero: Constant,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float,
    transA: int,
    transB: int,
    site: Site,
) -> Tensor:
    need(a.rank == 2 and b_scale.rank <= 1 and (c is None or c.dtype == INT32), "the operands do not fit")
    left, right = swap_last_axes(a) if transA else a, b.transpose([1, 0]) if transB else b
    sums = _sums(left, right, _one(a_zero, a.dtype), b_zero, site)
    sums = sums if c is None else sums + _within(c, sums)
    y = sums.cast(FLOAT64) * _within(_one(a_scale, FLOAT32).cast(FLOAT64) * alpha * b_scale.cast(FLOAT64), sums)
    if y_scale is None:
        return y.cast(FLOAT32)
    return _levels(y, y_scale, y_zero, required(y_zero, "y_zero_point").dtype)
