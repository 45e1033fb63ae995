"""Casts, rounded here in exact fractions. refrt and onnx.reference both leave that to ml_dtypes."""

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper

from tests.conformance.witnesses.derivations.arithmetic import matmul_integer
from tests.conformance.witnesses.derivations.evaluator import LeftOpen, derives, each, is_integer, typed


class Format(NamedTuple):
    mantissa_bits: int
    least_exponent: int
    """Of a normal number."""
    largest: float
    has_infinity: bool = False


_FORMATS = {
    "float64": Format(52, -1022, (2 - 2**-52) * 2.0**1023, has_infinity=True),
    "float32": Format(23, -126, (2 - 2**-23) * 2.0**127, has_infinity=True),
    "bfloat16": Format(7, -126, (2 - 2**-7) * 2.0**127, has_infinity=True),
    "float16": Format(10, -14, 65504, has_infinity=True),
    "float8_e5m2": Format(2, -14, 57344, has_infinity=True),
    "float8_e5m2fnuz": Format(2, -15, 57344),
    "float8_e4m3fn": Format(3, -6, 448),
    "float8_e4m3fnuz": Format(3, -7, 240),
    "float6_e3m2fn": Format(2, -2, 28),
    "float6_e2m3fn": Format(3, 0, 7.5),
    "float4_e2m1fn": Format(1, 0, 6),
}


def _exponent(number):
    """The greatest e with 2**e <= number."""
    guess = number.numerator.bit_length() - number.denominator.bit_length()
    return guess if Fraction(2) ** guess <= number else guess - 1


def _to_float(value, name, saturate):
    form = _FORMATS[name]
    if value != value or value == 0:
        return float(value)
    if math.isfinite(value):
        step = Fraction(2) ** (max(_exponent(abs(Fraction(value))), form.least_exponent) - form.mantissa_bits)
        value = round(Fraction(value) / step) * step  # Python rounds ties to even.
    if abs(value) <= form.largest:
        return float(value)
    if name.startswith(("float6_", "float4_")):
        raise LeftOpen(f"what overflow gives in {name}")
    if name.startswith("float8") and saturate:
        return math.copysign(form.largest, value)
    return math.copysign(math.inf, value) if form.has_infinity else math.nan


def _to_power_of_two(value, round_mode):
    if not 2.0**-127 <= value <= 2.0**127:
        raise LeftOpen("most values outside the range of float8e8m0")
    below = Fraction(2) ** _exponent(Fraction(value))
    goes_up = {"up": value > below, "down": False, "nearest": value >= below * Fraction(3, 2)}[round_mode]
    return float(below * 2 if goes_up else below)


def _to_integer(value, name):
    if value != int(value):
        raise LeftOpen("how a fraction becomes an integer")
    bits = int(name.rpartition("int")[2])
    least = 0 if name.startswith("u") else -(2 ** (bits - 1))
    return (int(value) - least) % 2**bits + least


def _to_text(value):
    if isinstance(value, bool | float):
        raise LeftOpen("the text of a bool or a float")
    return str(value)


def _number(text):
    return float(text) if text.lower().lstrip("+-") in ("inf", "nan") else Fraction(text)


def _converted(x, dtype, saturate=1, round_mode="up"):
    def element(value):
        value = _number(value) if isinstance(value, str) else value
        if dtype.name == "bool":
            return value != 0
        if is_integer(dtype):
            return _to_integer(value, dtype.name)
        if dtype.name == "float8_e8m0fnu":
            return _to_power_of_two(value, round_mode)
        return _to_float(value, dtype.name, saturate)

    return each(_to_text, x) if dtype.name == "object" else typed(each(element, x), dtype)


@derives("Cast")
def cast(x, *, to, **rounding):
    code = TensorProto.DataType.Value(to) if isinstance(to, str) else to
    return _converted(x, np.dtype(helper.tensor_dtype_to_np_dtype(code)), **rounding)


@derives("CastLike")
def cast_like(x, _, *, context, **rounding):
    return _converted(x, context.dtype(1), **rounding)


@derives("QLinearMatMul")
def qlinear_matmul(a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero, *, context):
    dtype, zero = context.dtype(7), y_zero.item()
    quotients = matmul_integer(a, b, a_zero, b_zero) * a_scale * b_scale / y_scale
    if not is_integer(dtype):
        return _converted(quotients + zero, dtype)
    limits = np.iinfo(dtype)
    return each(lambda quotient: min(max(round(quotient) + zero, limits.min), limits.max), quotients)
