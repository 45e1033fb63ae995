"""Operators on several tensors that broadcast: arithmetic, comparisons, logic and selection."""

import functools
import math
from collections.abc import Callable

import numpy as np

from refrt.tflite.call import TfliteCall
from refrt.tflite.graph import Term
from refrt.tflite.operand import Operand, aligned
from refrt.tflite.operators.registry import lowers, present
from refrt.tflite.quantized import centered, real, rescale

_DIRECT = {
    "DIV": "Div",
    "EQUAL": "Equal",
    "GREATER": "Greater",
    "GREATER_EQUAL": "GreaterOrEqual",
    "LESS": "Less",
    "LESS_EQUAL": "LessOrEqual",
    "LOGICAL_AND": "And",
    "LOGICAL_OR": "Or",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "POW": "Pow",
}


def _combine(call: TfliteCall, a: Operand, b: Operand, function: Callable[[Term, Term], Term]) -> Operand:
    layout, terms = aligned(real(a), real(b))
    return call.finish(Operand(function(*terms), layout))


@lowers(*_DIRECT)
def direct(call: TfliteCall, a: Operand, b: Operand) -> Operand:
    return _combine(call, a, b, lambda x, y: x.op(_DIRECT[call.name], y))


def _in_fixed_point(call: TfliteCall, a: Operand, b: Operand) -> bool:
    return call.program.reference_rounding and a.is_quantized and b.is_quantized


def _steps(x: Operand) -> Operand:
    return Operand(centered(x, np.int64), x.order)


@lowers("ADD", "SUB")
def add_or_sub(call: TfliteCall, a: Operand, b: Operand) -> Operand:
    function = Term.__add__ if call.name == "ADD" else Term.__sub__
    if not _in_fixed_point(call, a, b):
        return _combine(call, a, b, function)
    # Both are brought to one scale that is finer than either.
    common, headroom = 2 * max(a.scale, b.scale), 1 << (15 if a.dtype == np.int16 else 20)
    layout, (x, y) = aligned(_steps(a), _steps(b))
    total = function(rescale(x * headroom, a.scale / common), rescale(y * headroom, b.scale / common))
    return call.finish_steps(Operand(rescale(total, common / headroom / float(call.quantization.scale)), layout))


@lowers("MUL", takes_complex=True)
def mul(call: TfliteCall, a: Operand, b: Operand) -> Operand:
    if _in_fixed_point(call, a, b):
        layout, (x, y) = aligned(_steps(a), _steps(b))
        factor = np.float32(a.scale) * np.float32(b.scale) / call.quantization.scale
        return call.finish_steps(Operand(rescale(x * y, factor), layout))
    if a.imaginary is None or b.imaginary is None:
        return _combine(call, a, b, Term.__mul__)
    return Operand(a.term * b.term - a.imaginary * b.imaginary, imaginary=a.term * b.imaginary + a.imaginary * b.term)


@lowers("NOT_EQUAL")
def not_equal(call: TfliteCall, a: Operand, b: Operand) -> Operand:
    return _combine(call, a, b, lambda x, y: x.op("Equal", y).op("Not"))


@lowers("SQUARED_DIFFERENCE")
def squared_difference(call: TfliteCall, a: Operand, b: Operand) -> Operand:
    return _combine(call, a, b, lambda x, y: (x - y) * (x - y))


def _floor_div(x: Term, y: Term) -> Term:
    if x.dtype.kind == "f":
        return (x.cast(np.float64) / y.cast(np.float64)).op("Floor").cast(x.dtype)
    return (x - x % y) / y


def _floor_mod(x: Term, y: Term) -> Term:
    if x.dtype.kind != "f":
        return x % y
    remainder = x.op("Mod", y, fmod=1)
    return (remainder.op("Sign") * y < 0).where(remainder + y, remainder)


def _right_shift(x: Term, y: Term) -> Term:
    """ONNX shifts only unsigned integers, so this divides by a power of two."""
    power = x.graph.op("Gather", 1 << np.arange(33), y.cast(np.int64).clip(0, 8 * x.dtype.itemsize - 1))
    return _floor_div(x.cast(np.int64), power).cast(x.dtype)


def _atan2(y: Term, x: Term) -> Term:
    def is_negative(value: Term) -> Term:
        return (value < 0).op("Or", 1 / value < 0)  # Also for -0.

    angle = y.op("Equal", 0).where(y, (y / x).op("Atan"))
    return is_negative(x).where(is_negative(y).where(angle - math.pi, angle + math.pi), angle)


_COMPOSED = {"FLOOR_DIV": _floor_div, "FLOOR_MOD": _floor_mod, "ATAN2": _atan2}


@lowers(*_COMPOSED)
def composed(call: TfliteCall, a: Operand, b: Operand) -> Operand:
    return _combine(call, a, b, _COMPOSED[call.name])


@lowers("BITWISE_XOR", "RIGHT_SHIFT")
def on_bits(call: TfliteCall, a: Operand, b: Operand) -> Operand:
    """These act on the stored integers, whatever scale they have."""
    layout, (x, y) = aligned(a, b)
    return Operand(x.op("BitwiseXor", y) if call.name == "BITWISE_XOR" else _right_shift(x, y), layout)


@lowers("ADD_N")
def add_n(call: TfliteCall, first: Operand, *others: Operand | None) -> Operand:
    layout, terms = aligned(*map(real, present([first, *others])))
    return call.finish(Operand(functools.reduce(Term.__add__, terms), layout))


@lowers("SELECT", "SELECT_V2")
def select(call: TfliteCall, condition: Operand, a: Operand, b: Operand) -> Operand:
    if call.name == "SELECT" and condition.rank == 1:  # It chooses whole rows.
        condition = Operand(condition.term.unsqueeze(*range(1, a.rank)))
    layout, (chosen, x, y) = aligned(condition, a, b)
    return Operand(chosen.where(x, y), layout)
