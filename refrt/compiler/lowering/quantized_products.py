"""Products and convolutions of 8-bit integers, whose sums are exact."""

import math

import numpy as np

from refrt.compiler.ir.assembly import pad_axis
from refrt.compiler.ir.sizes import ceil_div, product
from refrt.compiler.ir.tensors import Constant, Tensor, need
from refrt.compiler.lowering.convolution import convolve_levels, filter_windows
from refrt.compiler.lowering.integers import EXACT_TERMS, centred
from refrt.compiler.lowering.levels import as_stored, shifted, to_levels
from refrt.compiler.lowering.normalization import per_channel
from refrt.compiler.lowering.products import multiply
from refrt.compiler.lowering.quantization import as_scalar
from refrt.compiler.lowering.table import EIGHT_BITS, Site, lowers
from refrt.ops.windows import Ints
from refrt.values.arrays import Array
from refrt.values.dtypes import FLOAT32, FLOAT64, INT32


def _zero_points(values: Constant | None, *shapes: Ints) -> Array:
    """One for all output channels, or one for each in one of these shapes."""
    need(values is None or math.prod(values.sizes) == 1 or values.sizes in shapes, "a parameter does not fit")
    return np.zeros(1) if values is None else values.load().reshape(-1)


@lowers("MatMulInteger", types=EIGHT_BITS)
def matmul_integer(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None, *, site: Site
) -> Tensor:
    need(a.rank and b.rank and not b.is_empty, "an operand is a scalar or empty")
    a, a_zero = as_stored(a, a_zero and _per_row(a_zero, a))
    if isinstance(b, Constant) and b.rank == 2 and isinstance(b_zero, Constant | None):
        return multiply(a, centred(b, _zero_points(b_zero, b.sizes[1:], (1, b.sizes[1]))), site, a_zero)
    return _multiply_as_floats(shifted(a, a_zero), shifted(b, b_zero and _per_column(b_zero, b)), site)


def _multiply_as_floats(a: Tensor, b: Tensor, site: Site) -> Tensor:
    """The exact product of two computed tensors of whole numbers up to 255, as attention's are."""
    inner = a.shape[-1]
    if inner <= EXACT_TERMS:
        return multiply(a, b, site).apply("fit", dtype=INT32)
    need(a.rank > 1 and b.rank > 1 and b.shape[-2] == inner, "the operands are no matrices that fit")
    count = ceil_div(inner, EXACT_TERMS)
    length = ceil_div(inner, count)
    a, b = (pad_axis(x, axis, 0, count * length - inner, 0) for x, axis in ((a, -1), (b, -2)))
    left = a.reshape([*a.shape[:-1], count, length]).transpose([*range(a.rank - 2), a.rank - 1, a.rank - 2, a.rank])
    parts = multiply(left, b.reshape([*b.shape[:-2], count, length, b.shape[-1]]), site).apply("fit", dtype=INT32)
    return parts.reduce("sum", [parts.rank - 3]).reshape([*parts.shape[:-3], *parts.shape[-2:]])


def _per_row(values: Tensor, a: Tensor) -> Tensor:
    if product(values.shape) == 1:
        return values.reshape(())
    need(a.rank >= 2, "a parameter does not fit")
    return (values.reshape([*values.shape, 1]) if values.rank == 1 else values).broadcast_to((*a.shape[:-1], 1))


def _per_column(values: Tensor, b: Tensor) -> Tensor:
    if product(values.shape) == 1:
        return values.reshape(())
    need(b.rank >= 2 and values.shape in (b.shape[-1:], (*b.shape[:-2], 1, b.shape[-1])), "a parameter does not fit")
    return values


def _requantize(sums: Tensor, x_scale: Tensor, w_scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    factor = x_scale.cast(FLOAT64) * w_scale.cast(FLOAT64) / as_scalar(y_scale).cast(FLOAT64)
    need(y_zero.dtype in EIGHT_BITS, "the output is no byte")
    if isinstance(factor, Constant) and (abs(factor.load()) <= 1).all():  # Then float32 is right to 1e-4 of a step.
        steps = sums.cast(FLOAT32) * factor.cast(FLOAT32)
    else:
        steps = sums.cast(FLOAT64) * factor
    return to_levels(steps, as_scalar(y_zero), y_zero.dtype)


@lowers("QLinearMatMul", types=EIGHT_BITS)
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    site: Site,
) -> Tensor:
    sums = matmul_integer(a, b, a_zero, b_zero, site=site)
    a_scale, b_scale = _per_row(a_scale, a), _per_column(b_scale, b)
    if b.rank == 1 and a_scale.rank:  # A vector leaves the sums without columns, or without rows.
        a_scale = a_scale.reshape(a_scale.shape[:-1])
    if a.rank == 1 and b_scale.rank > 1:
        b_scale = b_scale.reshape([*b_scale.shape[:-2], b_scale.shape[-1]])
    return _requantize(sums, a_scale, b_scale, y_scale, y_zero)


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
    filters = centred(w, _zero_points(w_zero, w.sizes[:1]).reshape(-1, *[1] * (w.rank - 1)))
    return convolve_levels(*as_stored(x, x_zero and as_scalar(x_zero)), filters, group, windows, site)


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
