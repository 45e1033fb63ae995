"""Operators on 8-bit tensors. Each QLinear one is dequantize, the float operator, quantize."""

import math
from collections.abc import Callable

import numpy as np

from refrt import limits
from refrt.errors import InvalidModelError
from refrt.ops import activations
from refrt.ops.checks import normalize_axis, require
from refrt.ops.contrib.common import contrib_op, given, like_first_input, require_bytes, require_floats
from refrt.ops.operands import require_broadcast, require_rank, require_shape
from refrt.ops.pooling import average_pool, global_average_pool
from refrt.ops.quantization import dequantize, dynamic_quantize_linear, quantize
from refrt.ops.quantized_products import matmul_integer, requantize
from refrt.ops.shape import concat
from refrt.ops.windows import Ints
from refrt.values.arrays import Array, namespace
from refrt.values.dtypes import DType


def _one(name: str, x: Array | None) -> Array:
    x = given(name, x)
    require(x.size == 1, f"{name} must hold one element, but has shape {list(x.shape)}.")
    return x.reshape(())


def _real(name: str, x: Array, scale: Array | None, zero_point: Array | None) -> Array:
    require_bytes(name, x, zero_point)
    zero_point = None if zero_point is None else _one(f"{name}_zero_point", zero_point)
    return namespace(x).asarray(dequantize(x, _one(f"{name}_scale", scale), zero_point))


def _levels(y: Array, scale: Array | None, zero_point: Array | None, dtype: DType) -> Array:
    zero_point = None if zero_point is None else _one("the output's zero point", zero_point)
    levels = quantize(y / _one("the output's scale", scale), zero_point, dtype)
    require_bytes("the output", levels, zero_point)
    return levels


def _through(function: Callable[[Array], Array], x: Array, *parameters: Array | None) -> Array:
    x_scale, x_zero_point, y_scale, y_zero_point = parameters
    return _levels(function(_real("X", x, x_scale, x_zero_point)), y_scale, y_zero_point, x.dtype)


def _binary(name: str, combine: Callable[[Array, Array], Array]) -> None:
    @contrib_op(name, types=["a"])
    def operator(
        a: Array,
        a_scale: Array,
        a_zero_point: Array | None = None,
        b: Array | None = None,
        b_scale: Array | None = None,
        b_zero_point: Array | None = None,
        c_scale: Array | None = None,
        c_zero_point: Array | None = None,
    ) -> Array:
        b = given("B", b)
        limits.check_tensor_size(np.broadcast_shapes(a.shape, b.shape), 4)
        c = combine(_real("A", a, a_scale, a_zero_point), _real("B", b, b_scale, b_zero_point))
        return _levels(c, c_scale, c_zero_point, a.dtype)


_binary("QLinearAdd", lambda a, b: a + b)
_binary("QLinearMul", lambda a, b: a * b)


@contrib_op("QLinearSigmoid", types=["x"], shapes=like_first_input)
def qlinear_sigmoid(
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None = None,
    y_scale: Array | None = None,
    y_zero_point: Array | None = None,
) -> Array:
    return _through(activations.sigmoid, x, x_scale, x_zero_point, y_scale, y_zero_point)


@contrib_op("QLinearLeakyRelu", types=["x"], shapes=like_first_input)
def qlinear_leaky_relu(
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None = None,
    y_scale: Array | None = None,
    y_zero_point: Array | None = None,
    *,
    alpha: float = 0.01,
) -> Array:
    return _through(lambda v: activations.leaky_relu(v, alpha=alpha), x, x_scale, x_zero_point, y_scale, y_zero_point)


@contrib_op("QLinearSoftmax", types=["x"], shapes=like_first_input)
def qlinear_softmax(
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None = None,
    y_scale: Array | None = None,
    y_zero_point: Array | None = None,
    *,
    opset: int,
    axis: int = -1,
) -> Array:
    """`opset` is that of the Softmax that it replaced: before 13, all axes from `axis` on count as one."""
    axis = normalize_axis(axis, x.ndim)
    rows = x if opset >= 13 else x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))
    y = _through(lambda v: activations.softmax(v, axis=axis), rows, x_scale, x_zero_point, y_scale, y_zero_point)
    return y.reshape(x.shape)


def _pooled(pool: Callable[[Array], Array], channels_last: int, x: Array, *parameters: Array | None) -> Array:
    require_rank("X", x, 3)
    xp, channels = namespace(x), -1 if channels_last else 1
    return xp.moveaxis(_through(pool, xp.moveaxis(x, channels, 1), *parameters), 1, channels)


@contrib_op("QLinearGlobalAveragePool", types=["x"])
def qlinear_global_average_pool(
    x: Array, x_scale: Array, x_zero_point: Array, y_scale: Array, y_zero_point: Array, *, channels_last: int = 0
) -> Array:
    return _pooled(global_average_pool, channels_last, x, x_scale, x_zero_point, y_scale, y_zero_point)


@contrib_op("QLinearAveragePool", types=["x"])
def qlinear_average_pool(
    x: Array,
    x_scale: Array,
    x_zero_point: Array | None = None,
    y_scale: Array | None = None,
    y_zero_point: Array | None = None,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    def pool(real: Array) -> Array:
        return average_pool(
            real,
            kernel_shape=kernel_shape,
            auto_pad=auto_pad,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            pads=pads,
            strides=strides,
        )

    return _pooled(pool, channels_last, x, x_scale, x_zero_point, y_scale, y_zero_point)


@contrib_op("QLinearConcat", types=["y_zero_point"])
def qlinear_concat(y_scale: Array, y_zero_point: Array, *inputs: Array, axis: int) -> Array:
    if not inputs or len(inputs) % 3:
        raise InvalidModelError(
            "after the output's scale and zero point, it takes a tensor, a scale and a zero point each time."
        )
    parts = [_real(f"input_{i // 3}", *inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    return _levels(concat(*parts, axis=axis), y_scale, y_zero_point, y_zero_point.dtype)


def _sums(a: Array, b: Array, a_zero_point: Array | None, b_zero_point: Array | None) -> Array:
    require_bytes("A", a, a_zero_point)
    require_bytes("B", b, b_zero_point)
    return matmul_integer(a, b, a_zero_point, b_zero_point)


@contrib_op("MatMulIntegerToFloat", types=["a_scale"])
def matmul_integer_to_float(
    a: Array,
    b: Array,
    a_scale: Array,
    b_scale: Array,
    a_zero_point: Array | None = None,
    b_zero_point: Array | None = None,
    bias: Array | None = None,
) -> Array:
    require_floats(a_scale=a_scale, b_scale=b_scale, bias=bias)
    y = _sums(a, b, a_zero_point, b_zero_point).astype(a_scale.dtype)
    scale = a_scale * b_scale
    scale = scale.reshape(()) if scale.size == 1 else scale
    require_broadcast("the product of the scales", scale, y.shape)
    require_broadcast("bias", bias, y.shape)
    y *= scale
    if bias is not None:
        y += bias
    return y


@contrib_op("DynamicQuantizeMatMul", types=["a"])
def dynamic_quantize_matmul(
    a: Array, b: Array, b_scale: Array, b_zero_point: Array | None = None, bias: Array | None = None
) -> Array:
    require_floats(A=a)
    levels, a_scale, a_zero_point = dynamic_quantize_linear(a)
    return matmul_integer_to_float(levels, b, a_scale.astype(a.dtype), b_scale, a_zero_point, b_zero_point, bias)


@contrib_op("QGemm", types=[("y_zero_point", np.float32)])
def qgemm(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    c: Array | None = None,
    y_scale: Array | None = None,
    y_zero_point: Array | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    """C is int32, at the scale of the product. Without `y_scale` the result stays a float."""
    require_shape("A", a, "M", "K")
    require_shape("B", b, "K", "N")
    sums = _sums(a.T if transA else a, b.T if transB else b, _one("a_zero_point", a_zero_point), b_zero_point)
    require_broadcast("b_scale", b_scale, sums.shape[1:])
    require_broadcast("C", c, sums.shape)
    sums = sums if c is None else sums + c
    scale = alpha * _one("a_scale", a_scale).astype(np.float64) * b_scale
    if y_scale is None:
        return (sums * scale).astype(a_scale.dtype)
    return requantize(sums, scale, y_scale, given("y_zero_point", y_zero_point))
