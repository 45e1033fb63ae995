"""Functions of one tensor, and normalizations along its last axis."""

import math
from collections.abc import Callable

import numpy as np

from refrt.tflite import lookup_tables, quantized
from refrt.tflite.call import RANGES, TfliteCall, activate
from refrt.tflite.graph import Term
from refrt.tflite.lookup_tables import look_up
from refrt.tflite.operand import Operand, aligned, channels_first, expect, laid_out
from refrt.tflite.operators.registry import lowers
from refrt.tflite.quantized import real
from refrt.values.arrays import Array

_DIRECT = {
    "ABS": "Abs",
    "CEIL": "Ceil",
    "COS": "Cos",
    "ELU": "Elu",
    "EXP": "Exp",
    "FLOOR": "Floor",
    "HARD_SWISH": "HardSwish",
    "LOG": "Log",
    "LOGICAL_NOT": "Not",
    "LOGISTIC": "Sigmoid",
    "NEG": "Neg",
    "ROUND": "Round",
    "SIGN": "Sign",
    "SIN": "Sin",
    "SQRT": "Sqrt",
    "TANH": "Tanh",
}


def _apply(call: TfliteCall, x: Operand, function: Callable[[Term], Term]) -> Operand:
    x = real(x)
    return call.finish(x.holding(function(x.stored)))


def _is_int16(call: TfliteCall, x: Operand) -> bool:
    return x.is_quantized and x.dtype == call.dtype == np.int16


def _tabulated(call: TfliteCall, x: Operand, function: Callable[[Array], Array]) -> Operand:
    low, high = (x.scale * (level - x.zero_point) for level in (-32768, 32767))
    table = lookup_tables.interpolated(function, low, high, float(call.quantization.scale) * 65535)
    return x.holding(look_up(table, x.stored))


@lowers(*_DIRECT)
def direct(call: TfliteCall, x: Operand) -> Operand:
    if _is_int16(call, x) and call.name in ("LOGISTIC", "TANH"):
        return x.holding(look_up(lookup_tables.sigmoid_or_tanh(x.scale, tanh=call.name == "TANH"), x.stored))
    if _is_int16(call, x) and call.name in ("EXP", "LOG"):
        return _tabulated(call, x, np.exp if call.name == "EXP" else np.log)
    return _apply(call, x, lambda t: t.op(_DIRECT[call.name]))


@lowers(*RANGES)
def clamp(call: TfliteCall, x: Operand) -> Operand:
    return _apply(call, x, lambda t: activate(t, call.name))


@lowers("RSQRT")
def rsqrt(call: TfliteCall, x: Operand) -> Operand:
    if _is_int16(call, x):
        return _tabulated(call, x, lambda t: 1 / np.sqrt(np.maximum(t, 0)))
    return _apply(call, x, lambda t: t.op("Sqrt").op("Reciprocal"))


@lowers("SQUARE")
def square(call: TfliteCall, x: Operand) -> Operand:
    return _apply(call, x, lambda t: t * t)


@lowers("GELU")
def gelu(call: TfliteCall, x: Operand) -> Operand:
    def gate(t: Array) -> Array:
        if call.options.approximate:
            return np.asarray(np.tanh(math.sqrt(2 / math.pi) * (t + 0.044715 * t**3)))
        return np.array([math.erf(value / math.sqrt(2)) for value in t])

    if _is_int16(call, x):
        return _tabulated(call, x, lambda t: t * (1 + gate(t)) / 2)
    return _apply(call, x, lambda t: t.op("Gelu", approximate="tanh" if call.options.approximate else "none"))


@lowers("LEAKY_RELU")
def leaky_relu(call: TfliteCall, x: Operand) -> Operand:
    return _apply(call, x, lambda t: t.op("LeakyRelu", alpha=float(call.options.alpha)))


@lowers("PRELU")
def prelu(call: TfliteCall, x: Operand, alpha: Operand) -> Operand:
    layout, (values, slope) = aligned(real(x), real(alpha))
    return call.finish(Operand(values.op("PRelu", slope), layout))


@lowers("SOFTMAX")
def softmax(call: TfliteCall, x: Operand) -> Operand:
    beta, axis = float(call.options.beta), x.axis(-1)
    if _is_int16(call, x):
        return x.holding(_softmax_int16(x.stored.cast(np.int64), x.scale * beta, axis))
    return _apply(call, x, lambda t: (t if beta == 1 else t * beta).op("Softmax", axis=axis))


def _softmax_int16(x: Term, scale: float, axis: int) -> Term:
    """Through a table of exp from -10 to 0, and one of 1 / (1 + x) for the sum's leading 16 bits."""
    exp = lookup_tables.interpolated(np.exp, -10, 0, 2)
    reciprocal = lookup_tables.interpolated(lambda t: 1 / (1 + t), 0, 1, 2)
    distance = quantized.rescale(x - x.op("ReduceMax", [axis]), scale * 65535 / 10)
    weights = look_up(exp, (distance + 32767).clip(-32768, 32767)).cast(np.int64)
    total = weights.op("ReduceSum", [axis])
    powers = 1 << np.arange(31)
    leading = (total.unsqueeze(-1) < powers).where(0, powers).op("ReduceMax", [-1], keepdims=0)
    fraction = (total * ((1 << 30) / leading) + (1 << 13)) / (1 << 14) - 3 * (1 << 15)
    inverse = look_up(reciprocal, fraction.clip(-32768, 32767)).cast(np.int64)
    return quantized.saturate((weights * inverse + leading / 2) / leading, np.int16)


@lowers("LOG_SOFTMAX")
def log_softmax(call: TfliteCall, x: Operand) -> Operand:
    return _apply(call, x, lambda t: t.op("LogSoftmax", axis=x.axis(-1)))


@lowers("L2_NORMALIZATION")
def l2_normalization(call: TfliteCall, x: Operand) -> Operand:
    return _apply(call, x, lambda t: t / t.op("ReduceL2", [x.axis(-1)]).op("Max", 1e-6))


@lowers("LOCAL_RESPONSE_NORMALIZATION")
def local_response_normalization(call: TfliteCall, x: Operand) -> Operand:
    options, layout = call.options, channels_first(4)
    expect(options.radius >= 0, f"its radius is {options.radius}.")
    size = 2 * options.radius + 1
    factors = {"alpha": float(options.alpha * size), "beta": float(options.beta), "bias": float(options.bias)}
    return laid_out(x.arranged(layout).op("LRN", size=size, **factors), layout)
