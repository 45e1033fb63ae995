"""Arithmetic, logic and casts."""

import functools
import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from refrt.compiler.ir.sizes import product
from refrt.compiler.ir.tensors import HALVES, Constant, Number, Tensor, need, where
from refrt.compiler.lowering.reductions import RoundedMean
from refrt.compiler.lowering.table import ANY, FLOATS, INTEGERS, NUMBERS, Attributes, Site, lowers
from refrt.model import graphs
from refrt.ops.sums import accumulator
from refrt.values import dtypes

_EXACT = FLOATS | {dtypes.FLOAT64}
_BOOL = {dtypes.BOOL}


def _operation(op: str, dtype: dtypes.DType | None = None) -> Callable[..., Tensor]:
    return lambda x, *others: x.apply(op, *others, dtype=dtype)


for _name in ("Exp", "Expm1", "Log", "Log1p", "Sigmoid", "Tanh", "Erf", "Sin", "Cos", "Atan"):
    lowers(_name, since=6)(_operation(_name.lower()))
for _name, _op in {"Sqrt": "sqrt", "Floor": "floor", "Ceil": "ceil", "Round": "roundeven"}.items():
    lowers(_name, since=6, types=_EXACT)(_operation(_op))
for _name in ("Add", "Mul", "Div"):
    lowers(_name, since=7, types=NUMBERS)(_operation(_name.lower()))
for _name in ("And", "Or", "Xor", "Not"):
    lowers(_name, since=1 if _name == "Not" else 7, types=_BOOL)(_operation(_name.lower()))
    lowers(f"Bitwise{_name}", types=INTEGERS)(_operation(_name.lower()))
lowers("Neg", since=6, types=NUMBERS)(_operation("neg"))
lowers("IsNaN", types=_EXACT)(_operation("is_nan", dtypes.BOOL))
lowers("Equal", since=7, types=ANY)(_operation("equal", dtypes.BOOL))
lowers("Less", since=7, types=NUMBERS)(_operation("less", dtypes.BOOL))
lowers("LessOrEqual", types=NUMBERS)(_operation("less_equal", dtypes.BOOL))
lowers("Greater", since=7, types=NUMBERS)(lambda a, b: b < a)
lowers("GreaterOrEqual", types=NUMBERS)(lambda a, b: b.apply("less_equal", a, dtype=dtypes.BOOL))
lowers("Abs", since=6, types=NUMBERS)(lambda x: abs(x))
lowers("Reciprocal", since=6, types=_EXACT)(lambda x: 1 / x)
lowers("Where", types=_BOOL, widen=False)(where)


def _folding(op: str) -> Callable[..., Tensor]:
    return lambda *inputs: functools.reduce(lambda a, b: a.apply(op, b), inputs)


for _name, _op in {"Max": "max", "Min": "min"}.items():
    lowers(_name, since=8, types=NUMBERS)(_folding(_op))


@lowers("Sub", since=7, types=NUMBERS)
def subtract(a: Tensor, b: Tensor, *, site: Site) -> Tensor:
    """A mean is taken off before it is rounded, since the rounding of a large one may exceed the spread around it."""
    if isinstance(b, RoundedMean) and "fuse_rows" in site.backend.fusions:
        return a.cast(dtypes.FLOAT64) - b.unrounded
    return a - b


@lowers("Sum", since=8, types=NUMBERS)
def sum_of_all(*inputs: Tensor) -> Tensor:
    return functools.reduce(Tensor.__add__, (x.cast(accumulator(x.dtype, len(inputs))) for x in inputs))


@lowers("Mod", types=INTEGERS)
def modulo(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    need(fmod in (0, 1), "fmod is neither 0 nor 1")
    rest = a - a / b * b
    if fmod or a.dtype.kind == "u":
        return rest
    return where(rest.equals(0).apply("not").apply("and", rest.apply("xor", b) < 0), rest + b, rest)


@lowers("Cast", since=6, types=ANY, widen=False)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The other attributes concern only 8-bit floats, which are declined."""
    need(round_mode in ("up", "down", "nearest"), "the rounding is unknown")
    return x.cast(dtypes.from_code(to))


@lowers("CastLike", types=ANY, widen=False)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return cast(x, to=dtypes.to_code(like.dtype), round_mode=round_mode)


@lowers("Identity", types=ANY, widen=False)
def identity(x: Tensor) -> Tensor:
    return x


def _may_drop(node: ir.Node, attributes: Attributes) -> str | None:
    training = graphs.constant(node.inputs[2]) if len(node.inputs) > 2 else np.zeros(())
    if training is None or training.any() or any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        return "it may run in training mode, or its mask is used"
    return None


@lowers("Dropout", since=7, types=_EXACT, widen=False, declines=_may_drop)
def dropout(x: Tensor, ratio: object = None, training: object = None, *, seed: int | None = None) -> Tensor:
    need(all(product(t.shape) <= 1 for t in (ratio, training) if isinstance(t, Tensor)), "a parameter is no scalar")
    return x


def _single(tensor: Tensor) -> float | None:
    return float(tensor.load().item()) if isinstance(tensor, Constant) and math.prod(tensor.sizes) == 1 else None


def _exponent_varies(node: ir.Node, attributes: Attributes) -> str | None:
    dtype = graphs.dtype_of(node.inputs[1])
    exponent = graphs.constant(node.inputs[1])
    if dtype in FLOATS or (exponent is not None and (abs(exponent.astype(np.float64)) < 2**24).all()):
        return None
    return "its exponent would be rounded as a float32"


@lowers("Pow", since=7, declines=_exponent_varies)
def power(x: Tensor, exponent: Tensor) -> Tensor:
    known = _single(exponent) if exponent.rank <= x.rank else None
    if known in (2, 3):
        return x * x if known == 2 else x * x * x
    return x.apply("sqrt") if known == 0.5 else x.apply("pow", exponent.cast(x.dtype))


@lowers("Clip", since=11, types=NUMBERS, widen=False)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    describe: Any = ml_dtypes.finfo if x.is_float else np.iinfo
    limits = describe(x.dtype)
    wide = dtypes.FLOAT32 if x.dtype in HALVES else x.dtype
    x = x.cast(wide)
    for bound, default, quick, careful in ((low, limits.min, "at_least", "max"), (high, limits.max, "at_most", "min")):
        if bound is None or bound.is_empty:
            x = x.apply(quick, default)
        else:
            need(all(size == 1 for size in bound.shape), "a bound is no scalar")
            known = _single(bound)
            x = x.apply(careful if known is None or math.isnan(known) else quick, bound.reshape(()).cast(wide))
    return x


@lowers("Sign", types=NUMBERS)
def sign(x: Tensor) -> Tensor:
    return where(x > 0, 1, x if x.dtype.kind == "u" else where(x < 0, -1, x))


@lowers("IsInf", types=_EXACT)
def is_inf(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    signs = [-1] * bool(detect_negative) + [1] * bool(detect_positive)
    if not signs:
        return Number(0, dtypes.BOOL).broadcast_to(x.shape)
    return abs(x).equals(math.inf) if len(signs) == 2 else x.equals(signs[0] * math.inf)


@lowers("Mean", since=8, types=_EXACT)
def mean_of_all(*inputs: Tensor) -> Tensor:
    y = functools.reduce(Tensor.__add__, (x.cast(dtypes.FLOAT64) for x in inputs)) / len(inputs)
    if inputs[0].dtype != dtypes.FLOAT64:
        return y
    # No wider type holds this sum, which may overflow where the mean does not.
    return where(abs(y) < math.inf, y, functools.reduce(Tensor.__add__, (x / len(inputs) for x in inputs)))


def _shifts_oddly(node: ir.Node, attributes: Attributes) -> str | None:
    return None if attributes["direction"] in ("LEFT", "RIGHT") else "its direction is unknown"


@lowers("BitShift", types={t for t in INTEGERS if t.kind == "u"}, constants=["amount"], declines=_shifts_oddly)
def bit_shift(x: Tensor, amount: Constant, *, direction: str) -> Tensor:
    """A product or a quotient with a power of two. An amount of the type's width or more shifts every bit out."""
    amounts = amount.load()
    inside = amounts < 8 * x.dtype.itemsize
    powers = Constant.of(np.ones_like(amounts) << (amounts * inside))
    return where(Constant.of(inside), x * powers if direction == "LEFT" else x / powers, 0)
