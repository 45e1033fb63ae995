"""Operators on 8-bit tensors. Each QLinear one is dequantize, the float operator, quantize."""

import math
from collections.abc import Callable

from refrt.errors import InvalidModelError
from refrt.ops import activations
from refrt.ops.broadcasting import check_broadcast
from refrt.ops.checks import normalize_axis, single
from refrt.ops.contrib.common import channels_first, contrib_op, given, like_first_input, require_bytes
from refrt.ops.logic import where
from refrt.ops.pooling import average_pool, global_average_pool
from refrt.ops.quantization import dequantize, quantize
from refrt.ops.shape import concat
from refrt.ops.windows import Ints
from refrt.values.arrays import Array, namespace
from refrt.values.dtypes import DType


def dequantized(name: str, x: Array, scale: Array | None, zero_point: Array | None) -> Array:
    """An 8-bit input with one scale, as floats."""
    require_bytes(name, x, zero_point)
    zero_point = None if zero_point is None else single(f"{name}_zero_point", zero_point)
    scale = single(f"{name}_scale", given(f"{name}_scale", scale))
    return namespace(x).asarray(dequantize(x, scale, zero_point))


def _levels(y: Array, scale: Array | None, zero_point: Array | None, dtype: DType) -> Array:
    zero_point = None if zero_point is None else single("y_zero_point", zero_point)
    levels = quantize(y / single("y_scale", given("y_scale", scale)), zero_point, dtype)
    require_bytes("the output", levels, zero_point)
    return levels


def _through(function: Callable[[Array], Array], x: Array, *parameters: Array | None) -> Array:
    x_scale, x_zero_point, y_scale, y_zero_point = parameters
    return _levels(function(dequantized("X", x, x_scale, x_zero_point)), y_scale, y_zero_point, x.dtype)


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
        check_broadcast(a, b)
        c = combine(dequantized("A", a, a_scale, a_zero_point), dequantized("B", b, b_scale, b_zero_point))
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


@contrib_op("QLinearGlobalAveragePool", types=["x"])
def qlinear_global_average_pool(
    x: Array, x_scale: Array, x_zero_point: Array, y_scale: Array, y_zero_point: Array, *, channels_last: int = 0
) -> Array:
    pool = channels_first(global_average_pool, channels_last)
    return _through(pool, x, x_scale, x_zero_point, y_scale, y_zero_point)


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

    return _through(channels_first(pool, channels_last), x, x_scale, x_zero_point, y_scale, y_zero_point)


@contrib_op("QLinearConcat", types=["y_zero_point"])
def qlinear_concat(y_scale: Array, y_zero_point: Array, *inputs: Array, axis: int) -> Array:
    if not inputs or len(inputs) % 3:
        raise InvalidModelError(
            "after the output's scale and zero point, it takes a tensor, a scale and a zero point each time."
        )
    parts = [dequantized(f"input_{i // 3}", *inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    return _levels(concat(*parts, axis=axis), y_scale, y_zero_point, y_zero_point.dtype)


@contrib_op("QLinearWhere", types=["x"])
def qlinear_where(
    condition: Array,
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    y: Array,
    y_scale: Array,
    y_zero_point: Array,
    z_scale: Array,
    z_zero_point: Array,
) -> Array:
    z = where(condition, dequantized("X", x, x_scale, x_zero_point), dequantized("Y", y, y_scale, y_zero_point))
    return _levels(z, z_scale, z_zero_point, x.dtype)
