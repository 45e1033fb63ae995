"""Conversions between element types. Every one of them rounds once."""

import decimal
import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto

from refrt.errors import InvalidInputError, InvalidModelError, quoted
from refrt.ops.checks import one_of, require
from refrt.ops.registry import op
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace
from refrt.values.dtypes import DType

FLOAT8E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
_FNUZ = (np.dtype(ml_dtypes.float8_e4m3fnuz), np.dtype(ml_dtypes.float8_e5m2fnuz))
_SUB_BYTE_INTEGERS = frozenset(dtype for dtype in dtypes.INTEGERS if dtypes.bit_width(dtype) < 8)


@op("Cast", widen=False)
def cast(x: Array, *, to: int | str, saturate: int = 1, round_mode: str = "up", version: int) -> Array:
    if isinstance(to, str):  # Opset 1 names the type.
        to = TensorProto.DataType.Value(one_of("to", to.upper(), TensorProto.DataType.keys()))
    dtype = dtypes.from_code(to)
    if dtype.kind == "c":
        raise InvalidModelError(f"it cannot cast to {dtype}.")
    y = convert(
        x, dtype, saturate=bool(saturate), round_mode=one_of("round_mode", round_mode, ("up", "down", "nearest"))
    )
    if version < 24 and dtype in _FNUZ:  # Until then, infinity did not saturate in these two types.
        return np.where(np.isinf(convert(x, dtypes.FLOAT64)), dtype.type(np.nan), y)
    return y


@op("CastLike", widen=False)
def cast_like(x: Array, target: Array, *, saturate: int = 1, round_mode: str = "up", version: int) -> Array:
    return cast(x, to=dtypes.to_code(target.dtype), saturate=saturate, round_mode=round_mode, version=version)


@op("BitCast", widen=False)
def bit_cast(x: Array, *, to: int) -> Array:
    dtype = dtypes.from_code(to)
    if dtype == dtypes.STRING:
        raise InvalidModelError("it cannot read bits as strings.")
    have, want = dtypes.bit_width(x.dtype), dtypes.bit_width(dtype)
    require(have == want, f"{x.dtype} has {have} bits, but {dtype} has {want}.")
    if have < 8:  # The rest of the byte is no part of the value.
        return np.asarray(x.view(np.uint8) & (2**have - 1)).view(dtype)
    return x.view(np.uint8) != 0 if dtype == dtypes.BOOL else x.view(dtype)


def convert(x: Array, dtype: DType, *, saturate: bool = True, round_mode: str = "up") -> Array:
    """`x` as `dtype`, by the rules of the newest Cast."""
    if x.dtype == dtype and (x.itemsize > 1 or dtype not in dtypes.FLOATS):
        return x
    if x.dtype == dtypes.STRING:
        x = _parsed(x, dtype)
    elif x.dtype in dtypes.NARROW_FLOATS:
        x = x.astype(dtypes.FLOAT32)
    elif x.dtype in _SUB_BYTE_INTEGERS:
        x = x.astype(np.int8)
    if dtype == dtypes.STRING:
        return np.array([_formatted(value) for value in x.flat], object).reshape(x.shape)
    if dtype == FLOAT8E8M0:
        return _to_power_of_two(x, saturate, round_mode)
    if dtype in dtypes.NARROW_FLOATS:
        return _to_narrow_float(x, dtype, saturate)
    if dtype in _SUB_BYTE_INTEGERS and x.dtype.kind != "f":
        low_bits = x.astype(dtypes.INT64) & (2 ** dtypes.bit_width(dtype) - 1)
        return np.asarray(low_bits, np.uint8).view(dtype)
    if x.dtype.kind == "f" and dtype.kind == "u" and dtype.itemsize < 8:
        x = x.astype(dtypes.INT64)  # Negative values then wrap alike on every processor.
    return x.astype(dtype, copy=False)


def at_precision(x: Array, precision: DType) -> Array:
    """`x` rounded to `precision`, in a type of at least 32 bits to compute in. float64 data is never narrowed."""
    if x.dtype == precision or x.dtype == dtypes.FLOAT64:
        return x
    rounded = x.astype(precision)
    return rounded.astype(x.dtype) if precision in dtypes.NARROW_FLOATS else rounded


def rounded_into(y: Array, dtype: DType) -> Array:
    """A float result in the type of the data it came from. For integers, ties go to even and overflow saturates."""
    if dtype.kind not in "iub":
        return y.astype(dtype, copy=False)
    xp = namespace(y)
    least, most = extremes(dtype)
    # The largest 64-bit integers round up, out of their type, as floats.
    ceiling = float(most) if int(float(most)) == most else np.nextafter(float(most), 0)
    return xp.clip(xp.rint(y), float(least), ceiling).astype(dtype)


def extremes(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value of a type that NumPy computes in, infinities included."""
    if dtype.kind == "f":
        return -math.inf, math.inf
    return (False, True) if dtype == dtypes.BOOL else finite_range(dtype)


@functools.cache
def finite_range(dtype: DType) -> tuple[float, float]:
    """The least and the greatest finite value of a numeric type, exactly."""
    describe: Callable[[DType], Any] = ml_dtypes.finfo if dtype in dtypes.FLOATS else ml_dtypes.iinfo
    number = float if dtype in dtypes.FLOATS else int
    return number(describe(dtype).min), number(describe(dtype).max)


def _to_narrow_float(x: Array, dtype: DType, saturate: bool) -> Array:
    xp, x = namespace(x), _odd_float32(x)
    if dtype.itemsize == 1 and (saturate or dtypes.bit_width(dtype) < 8):
        x = xp.clip(x, *finite_range(dtype))
    return xp.asarray(x).astype(dtype)


def _odd_float32(x: Array) -> Array:
    """`x` as float32, rounded to odd: an inexact result has its last bit set.

    That bit remembers that the value was no tie, so rounding on to a narrower type gives what rounding once would.
    """
    if x.dtype == dtypes.FLOAT32 or x.itemsize <= 2:
        return x.astype(dtypes.FLOAT32, copy=False)
    xp, x = namespace(x), _odd_float64(x)
    nearest = x.astype(dtypes.FLOAT32)
    toward_zero = nearest.view(np.uint32) - (abs(nearest) > abs(x))
    return xp.asarray(toward_zero | (nearest != x)).view(dtypes.FLOAT32)


def _odd_float64(x: Array) -> Array:
    """Integers beyond 53 bits fold their lowest 11 into the next, and then convert exactly."""
    if x.dtype.kind in "iu" and x.itemsize == 8:
        low = x & 0x7FF
        folded = (x - low) | ((low != 0).astype(x.dtype) << 11)
        x = namespace(x).where((x > 2**53) | (x < -(2**53)), folded, x)
    return x.astype(dtypes.FLOAT64, copy=False)


def _to_power_of_two(x: Array, saturate: bool, round_mode: str) -> Array:
    """float8e8m0 is a biased exponent alone: 2**-127 to 2**127, and 255 for NaN."""
    magnitude = np.abs(_odd_float64(x))
    bounded = np.clip(magnitude, 2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(bounded)
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    invalid = np.isnan(magnitude) if saturate else bounded != magnitude
    return np.where(invalid, 255, exponent + 126 + rounds_up).astype(np.uint8).view(FLOAT8E8M0)


def _formatted(value: np.generic) -> str:
    """The shortest plain decimal that reads back as the same value."""
    if not isinstance(value, np.floating):
        return str(int(value.item()))
    if np.isfinite(value):
        return np.format_float_positional(value, trim="-")
    return "NaN" if np.isnan(value) else "INF" if value > 0 else "-INF"


def _parsed(texts: Array, dtype: DType) -> Array:
    """Numbers in a type from which the conversion to `dtype` loses nothing more."""
    numbers = [_number(text) for text in texts.flat]
    if dtype == dtypes.BOOL:
        parsed = np.array([not number.is_zero() for number in numbers], bool)
    elif dtype in dtypes.INTEGERS:
        parsed = np.array([_low_bits(number) for number in numbers], np.uint64)
    else:
        parsed = np.array(list(map(float if dtype == dtypes.FLOAT64 else _odd_float, numbers)), np.float64)
    return parsed.reshape(texts.shape)


def _number(text: str) -> decimal.Decimal:
    try:
        if "_" not in text and text.isascii():
            float(text)  # Decimal alone would also take "sNaN" and "NaN123".
            return decimal.Decimal(text)
    except (ValueError, decimal.InvalidOperation):
        pass
    raise InvalidInputError(f"the string {quoted(text)} is not a number.")


def _low_bits(number: decimal.Decimal) -> int:
    require(math.isfinite(number), f"the string {quoted(number)} fits no integer.")
    return int(number) % 2**64


def _odd_float(number: decimal.Decimal) -> float:
    nearest = float(number)
    if not math.isfinite(nearest) or np.float64(nearest).view(np.uint64) & 1:
        return nearest
    exact = decimal.Decimal.from_float(nearest)
    return nearest if number == exact else math.nextafter(nearest, math.inf if number > exact else -math.inf)
