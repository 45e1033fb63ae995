"""Moves between real numbers and quantized integers, and rescales integers in fixed point as TFLite's kernels do."""

import math

import numpy as np
import numpy.typing as npt

from refrt.tflite.graph import Term
from refrt.tflite.operand import Operand, expect
from refrt.tflite.reader import Quantization
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType


def real(x: Operand) -> Operand:
    """The numbers that a tensor stands for. A constant's are computed now."""
    if x.quantization is None or not x.is_quantized:
        return x
    if x.stored.constant is not None:
        return Operand(x.stored.graph.constant(dequantize_array(x.content("data"), x.quantization)))
    return _dequantized(x, x.quantization)


def real_weights(w: Operand) -> Term:
    """As `real`, but a constant keeps its integers. DequantizeLinear comes last, where providers look for it."""
    w = w.source or w
    if w.quantization is None or not w.is_quantized:
        return w.term
    stored = w.term
    if w.packed_bits and stored.constant is not None:
        narrow = dtypes.from_schema_name("int4" if w.dtype.kind == "i" else "uint4")
        stored = stored.graph.constant(stored.constant.astype(narrow))
    return _dequantized(Operand(stored), w.quantization).stored


def _dequantized(x: Operand, quantization: Quantization) -> Operand:
    scale, zero_point = quantization.scale, zero_points(quantization, x.dtype)
    attributes = {} if quantization.axis is None else {"axis": x.axis(quantization.axis)}
    if quantization.block:
        scale, zero_point = scale.transpose(x.layout), zero_point.transpose(x.layout)
        attributes["block_size"] = quantization.block
    return Operand(x.stored.op("DequantizeLinear", scale, zero_point, **attributes), x.order)


def real_rows(table: Operand, quantization: Quantization, indices: Term) -> Term:
    """Some rows of a quantized table. Only those become floats."""
    if quantization.block and quantization.axis == 0:  # Its rows have no scales of their own.
        return real_weights(table).op("Gather", indices)
    flat = indices.reshape(-1)
    parameters = [flat.graph.constant(p) for p in (quantization.scale, zero_points(quantization, table.dtype))]
    if quantization.block or quantization.axis == 0:
        parameters = [p.op("Gather", flat) for p in parameters]
    rows = table.term.op("Gather", flat)
    rows = rows.op("DequantizeLinear", *parameters, axis=quantization.axis or 0, block_size=quantization.block)
    return rows if indices.rank == 1 else rows.reshape(*indices.sizes(), *table.sizes()[1:])


def dequantize_array(values: Array, quantization: Quantization) -> Array:
    scale, zero_point = (_spread(p, quantization, values.shape) for p in (quantization.scale, quantization.zero_point))
    return np.asarray((values.astype(np.float32) - zero_point.astype(np.float32)) * scale)


def _spread(parameter: Array, quantization: Quantization, shape: tuple[int, ...]) -> Array:
    """Scales or zero points, shaped to broadcast over their tensor."""
    if (axis := quantization.axis) is None:
        return parameter
    if quantization.block:
        return parameter.take(np.arange(shape[axis]) // quantization.block, axis)
    return parameter.reshape(-1, *[1] * (len(shape) - axis - 1))


def zero_points(quantization: Quantization, dtype: DType) -> Array:
    narrow = quantization.zero_point.astype(dtype)
    expect((narrow == quantization.zero_point).all(), f"a zero point lies outside the range of {dtype}.")
    return narrow


def quantize(x: Operand, quantization: Quantization, dtype: DType) -> Operand:
    attributes = {} if quantization.axis is None else {"axis": x.axis(quantization.axis)}
    expect(not quantization.block, "only constants can be quantized in blocks.")
    stored = x.stored.op("QuantizeLinear", quantization.scale, zero_points(quantization, dtype), **attributes)
    return Operand(stored, x.order, quantization)


def centered(x: Operand, dtype: npt.DTypeLike) -> Term:
    """The stored integers less their zero point, in a wider type."""
    wide = x.stored.cast(dtype)
    return wide - x.zero_point if x.zero_point else wide


def round_away(x: Term) -> Term:
    """To the nearest integer, with ties away from zero as in C, where ONNX's operators take them to even."""
    below_half = float(np.nextafter(x.dtype.type(0.5), x.dtype.type(0)))  # Adding 0.5 would round this number up.
    return (x.op("Abs") + below_half).op("Floor") * x.op("Sign")


def saturate(x: Term, dtype: npt.DTypeLike) -> Term:
    """Whole numbers as a narrower type."""
    extent = np.iinfo(np.dtype(dtype).name)
    return x.clip(extent.min, extent.max).cast(dtype)


def split_multiplier(factor: npt.ArrayLike) -> tuple[Array, Array]:
    """A factor as multiplier * 2**(exponent - 31), with a multiplier of 31 bits."""
    fraction, exponent = np.frexp(np.asarray(factor, np.float64))
    expect(np.isfinite(fraction).all() and (exponent < 31).all(), "its scales are too far apart.")
    multiplier = np.floor(fraction * 2.0**31 + 0.5).astype(np.int64)
    carry = multiplier == 1 << 31
    multiplier, exponent = np.where(carry, multiplier // 2, multiplier), exponent.astype(np.int64) + carry
    return np.where(exponent < -31, 0, multiplier), np.where(exponent < -31, 0, exponent)


def shift_down(x: Term, bits: npt.ArrayLike) -> Term:
    """x / 2**bits, with ties away from zero."""
    divisor = np.asarray(1 << np.asarray(bits, np.int64), x.dtype)
    return x if (divisor == 1).all() else (x + x.op("Sign") * np.asarray(divisor // 2)) / divisor


def _shift_half_up(x: Term, bits: npt.ArrayLike) -> Term:
    divisor = np.asarray(1 << np.asarray(bits, np.int64))
    raised = x + np.asarray(divisor // 2)
    return (raised - raised % divisor) / divisor


def rescale(sums: Term, factor: npt.ArrayLike) -> Term:
    """32-bit sums times a factor, as int64. It rounds twice: after the multiplier, and after the exponent."""
    return multiply(sums, *split_multiplier(factor))


def multiply(sums: Term, multiplier: Array, exponent: Array) -> Term:
    product = sums.cast(np.int64) * np.asarray(multiplier << np.maximum(exponent, 0))
    return shift_down(_shift_half_up(product, 31), np.maximum(-exponent, 0))


def rescale_wide(sums: Term, factor: npt.ArrayLike) -> Term:
    """48-bit sums times a factor, of which 15 bits are kept so that the product fits."""
    multiplier, exponent = split_multiplier(factor)
    expect((exponent < 15).all(), "its scales are too far apart.")
    short = np.minimum((multiplier + (1 << 15)) >> 16, (1 << 15) - 1)
    return _shift_half_up(sums.cast(np.int64) * np.asarray(short), 15 - exponent)


def level(value: float, quantization: Quantization, dtype: DType) -> int:
    """The integer that stands for a number, which may be infinite."""
    extent = np.iinfo(dtype)
    steps = min(max(float(np.float32(value) / quantization.scale), -(2.0**40)), 2.0**40)
    rounded = int(math.copysign(math.floor(abs(steps) + 0.5), steps)) + int(quantization.zero_point)
    return min(max(rounded, int(extent.min)), int(extent.max))


def quantize_rows(x: Term, axes: list[int], *, asymmetric: bool) -> tuple[Term, Term, Term | None]:
    """What hybrid operators do to float inputs: int8 levels, still as floats, with a scale and zero point a row."""
    if not asymmetric:
        reach = x.op("Abs").op("ReduceMax", axes)
        reach = (reach > 0).where(reach, 127)
        return round_away(x * (127 / reach)).clip(-127, 127), reach / 127, None
    low, high = x.op("ReduceMin", axes).op("Min", 0), x.op("ReduceMax", axes).op("Max", 0)
    low, high = low.cast(np.float64), high.cast(np.float64)
    scale = (high > low).where((high - low) / 255, 1)
    zero_point = round_away(-128 - low / scale).clip(-128, 127).cast(np.float32)
    scale = scale.cast(np.float32)
    return round_away(zero_point + x * (1 / scale)).clip(-128, 127), scale, zero_point


def coarsened(x: Term, axes: list[int], *, asymmetric: bool) -> Term:
    """Floats, rounded to the levels that a hybrid operator gives them."""
    levels, scale, zero_point = quantize_rows(x, axes, asymmetric=asymmetric)
    return (levels if zero_point is None else levels - zero_point) * scale
