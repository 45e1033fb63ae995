"""Linear quantization: for a whole tensor, along an axis, or in blocks."""

import numpy as np

from refrt.errors import InvalidModelError
from refrt.ops.cast import FLOAT8E8M0, convert, finite_range
from refrt.ops.checks import STORAGE_FLOATS, float_type, normalize_axis, require
from refrt.ops.registry import op
from refrt.ops.shape import along, ceil_div, without
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace
from refrt.values.dtypes import DType

_UINT8 = np.dtype(np.uint8)
_QUANTIZED_TYPES = frozenset(
    dtype
    for dtype in dtypes.INTEGERS | dtypes.FLOATS
    if dtype.itemsize <= 2 and dtype not in (*STORAGE_FLOATS, FLOAT8E8M0)
)


def quantize(steps: Array, zero_point: Array | None, dtype: DType, *, saturate: bool = True) -> Array:
    """Round values that are already divided by their scale, add a zero point that broadcasts, and saturate."""
    xp = namespace(steps)
    if dtype in dtypes.FLOATS:
        shifted = steps if zero_point is None else steps.astype(dtypes.FLOAT64) + zero_point.astype(dtypes.FLOAT64)
        return convert(xp.asarray(shifted), dtype, saturate=saturate)
    levels = xp.rint(steps)
    if zero_point is not None:
        levels = levels + zero_point.astype(levels.dtype)
    least, greatest = finite_range(dtype)
    bounded = xp.minimum(xp.fmax(levels, least), greatest)  # fmax takes NaN to the lowest level.
    return xp.asarray(bounded).astype(dtype)


def dequantize(x: Array, scale: Array, zero_point: Array | None = None) -> Array:
    """(x - zero_point) * scale, for operands that broadcast, in float32 or, if the scale has that type, float64."""
    working = dtypes.FLOAT64 if scale.dtype == dtypes.FLOAT64 else dtypes.FLOAT32
    if zero_point is None:
        centered = x.astype(working)
    elif x.dtype == dtypes.INT32:
        centered = (x.astype(dtypes.INT64) - zero_point).astype(working)
    else:
        centered = x.astype(working) - zero_point.astype(working)
    return centered * scale.astype(working, copy=False)


def _spread(parameter: Array, name: str, x: Array, axis: int, block_size: int) -> Array:
    """A scale or a zero point, shaped so that it broadcasts over `x`."""
    if parameter.size == 1 and parameter.ndim <= 1:
        return parameter.reshape(())
    misfit = f"{name} has shape {list(parameter.shape)}"
    axis = normalize_axis(axis, x.ndim)
    length = x.shape[axis]
    if block_size == 0:
        require(parameter.shape == (length,), f"{misfit}, but must be a scalar, or [{length}] for axis {axis}.")
        return along(parameter, axis, x.ndim)
    blocks = list(without(x.shape, axis))
    blocks.insert(axis, ceil_div(length, block_size))
    require(list(parameter.shape) == blocks, f"{misfit}, but blocks of {block_size} on axis {axis} need {blocks}.")
    return parameter.take(namespace(parameter).arange(length) // block_size, axis)


def _parameters(
    x: Array, scale: Array, zero_point: Array | None, axis: int, block_size: int
) -> tuple[Array, Array | None]:
    if block_size < 0:
        raise InvalidModelError(f'its attribute "block_size" is {block_size}, but cannot be negative.')
    spread_scale = _spread(scale, "the scale", x, axis, block_size)
    if zero_point is None:
        return spread_scale, None
    require(
        zero_point.size == scale.size,
        f"the zero point has shape {list(zero_point.shape)}, but the scale has {list(scale.shape)}.",
    )
    return spread_scale, _spread(zero_point, "the zero point", x, axis, block_size)


def _arithmetic_type(name: str, element_type: int, scale: Array) -> DType:
    """The float type that an attribute names, or else the one that the scale implies."""
    if element_type:
        return float_type(name, element_type)
    if scale.dtype in STORAGE_FLOATS:
        return scale.dtype
    return dtypes.FLOAT64 if scale.dtype == dtypes.INT32 else dtypes.FLOAT32


def _quantized_type(element_type: int, zero_point: Array | None) -> DType:
    if not element_type:
        return _UINT8 if zero_point is None else zero_point.dtype
    dtype = dtypes.from_code(element_type)
    if dtype not in _QUANTIZED_TYPES:
        raise InvalidModelError(f"it cannot quantize to {dtypes.display_name(dtype)}.")
    if zero_point is not None and zero_point.dtype != dtype:
        raise InvalidModelError(f'its attribute "output_dtype" is {dtype}, but its zero point is {zero_point.dtype}.')
    return dtype


@op("QuantizeLinear", widen=False)
def quantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype, division = _quantized_type(output_dtype, zero_point), _arithmetic_type("precision", precision, scale)
    scale, zero_point = _parameters(x, convert(scale, division), zero_point, axis, block_size)
    steps = convert(x, division) / scale
    if division in dtypes.NARROW_FLOATS:  # The zero point and the limits need more bits than the division has.
        steps = steps.astype(dtypes.FLOAT32)
    return quantize(steps, zero_point, dtype, saturate=bool(saturate))


@op("DequantizeLinear", widen=False)
def dequantize_linear(
    x: Array,
    scale: Array,
    zero_point: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Array:
    dtype = _arithmetic_type("output_dtype", output_dtype, scale)
    y = dequantize(x, *_parameters(x, scale, zero_point, axis, block_size))
    return convert(namespace(x).asarray(y), dtype)


@op("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Array) -> tuple[Array, Array, Array]:
    xp = namespace(x)
    sample = x if x.size else xp.zeros(1, x.dtype)
    low, high = xp.minimum(sample.min(), 0), xp.maximum(sample.max(), 0)
    scale = xp.where(high == low, 1, (high - low) / 255)
    zero_point = quantize(-low / scale, None, _UINT8)
    return quantize(x / scale, zero_point, _UINT8), scale, zero_point
