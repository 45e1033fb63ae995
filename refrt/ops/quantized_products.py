"""Matrix products and convolutions of quantized operands. Their sums are exact."""

import math

import numpy as np

from refrt.ops.checks import require, single
from refrt.ops.convolution import check_filters, conv
from refrt.ops.linalg import exact_float, matmul
from refrt.ops.operands import per_channel, require_broadcast, require_shape
from refrt.ops.quantization import quantize
from refrt.ops.registry import op
from refrt.ops.windows import Ints
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

_LARGEST_TERM = 255 * 255
"""An 8-bit integer lies within 255 of its zero point."""


def _carrier(depth: int) -> DType:
    """A type in which a sum of `depth` products of 8-bit integers is exact."""
    return exact_float(depth * _LARGEST_TERM) or dtypes.INT64


def _centered(x: Array, zero_point: Array | None, carrier: DType) -> Array:
    centered = x.astype(carrier)
    if zero_point is not None:
        centered -= zero_point.astype(carrier)
    return centered


def _as_int32(sums: Array) -> Array:
    """Exact sums as int32, which wraps around."""
    return sums.astype(np.int32) if sums.dtype == dtypes.FLOAT32 else sums.astype(np.int64).astype(np.int32)


def _per_row(name: str, values: Array, a: Array) -> Array:
    """A scale or zero point of the left operand, shaped to broadcast against it and against the product."""
    if values.size == 1:
        return values.reshape(())
    values = values[:, None] if values.ndim == 1 else values
    require_broadcast(name, values, (*a.shape[:-1], 1))
    return values


def _per_column(name: str, values: Array, b: Array) -> Array:
    if values.size == 1:
        return values.reshape(())
    require_broadcast(name, values, (*b.shape[:-2], 1, b.shape[-1]) if b.ndim > 1 else ())
    return values


def _per_filter(name: str, values: Array, w: Array) -> Array:
    if values.size != 1:
        require_shape(name, values, len(w))
    return values


@op("MatMulInteger")
def matmul_integer(a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None) -> Array:
    return _as_int32(_centered_product(a, b, a_zero_point, b_zero_point, _carrier(math.prod(a.shape[-1:]))))


def _centered_product(a: Array, b: Array, a_zero: Array | None, b_zero: Array | None, carrier: DType) -> Array:
    a_zero = None if a_zero is None else _per_row("a_zero_point", a_zero, a)
    b_zero = None if b_zero is None else _per_column("b_zero_point", b_zero, b)
    return matmul(_centered(a, a_zero, carrier), _centered(b, b_zero, carrier))


@op("QLinearMatMul", widen=False)
def qlinear_matmul(
    a: Array,
    a_scale: Array,
    a_zero_point: Array,
    b: Array,
    b_scale: Array,
    b_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
) -> Array:
    a, b, added_axes = as_matrices(a, b)
    if a.dtype.kind in "iu" and b.dtype.kind in "iu":
        sums = matmul_integer(a, b, a_zero_point, b_zero_point)
    else:
        sums = _centered_product(a, b, a_zero_point, b_zero_point, dtypes.FLOAT64)
    scale = _per_row("a_scale", a_scale, a).astype(np.float64) * _per_column("b_scale", b_scale, b).astype(np.float64)
    return requantize(sums, scale, y_scale, y_zero_point).squeeze(added_axes)


def as_matrices(a: Array, b: Array) -> tuple[Array, Array, Ints]:
    """The operands of a product with vectors made matrices, and the axes that this adds to the result."""
    require(a.ndim and b.ndim, "a matrix product takes no scalars.")
    added_axes = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    return (a[None] if a.ndim == 1 else a), (b[:, None] if b.ndim == 1 else b), added_axes


def requantize(sums: Array, scale: Array, y_scale: Array, y_zero_point: Array) -> Array:
    """Quantize `sums * scale` to the type of `y_zero_point`, in float64, with ties to even and with saturation."""
    steps = sums * scale.astype(np.float64) / single("y_scale", y_scale).astype(np.float64)
    return quantize(steps, single("y_zero_point", y_zero_point), y_zero_point.dtype)


@op("ConvInteger")
def conv_integer(
    x: Array,
    w: Array,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    """The pads stand for a real zero, so they are added after the zero point is taken away."""
    check_filters(x, w, None, group, kernel_shape)
    carrier = _carrier(math.prod(w.shape[1:]))
    if x_zero_point is not None:
        x_zero_point = single("x_zero_point", x_zero_point)
    if w_zero_point is not None:
        w_zero_point = per_channel(_per_filter("w_zero_point", w_zero_point, w), w.ndim + 1)
    x, w = _centered(x, x_zero_point, carrier), _centered(w, w_zero_point, carrier)
    return _as_int32(conv(x, w, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides))


@op("QLinearConv")
def qlinear_conv(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    w: Array,
    w_scale: Array,
    w_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    sums = conv_integer(
        x,
        w,
        x_zero_point,
        w_zero_point,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    require_shape("B", bias, len(w))
    if bias is not None:
        sums += per_channel(bias, sums.ndim)
    filter_scales = per_channel(_per_filter("w_scale", w_scale, w), sums.ndim).astype(np.float64)
    return requantize(sums, filter_scales * single("x_scale", x_scale), y_scale, y_zero_point)
