"""Arithmetic, logic and activations."""

import math

import numpy as np

from refrt.values import dtypes
from refrt_conformance.cells.sources import (
    FLOATS,
    INTEGERS,
    LONG,
    SIGNED,
    Source,
    among,
    anything,
    by_type,
    few,
    given,
    huge,
    positive,
    some,
)
from refrt_conformance.cells.variants import Given, computes, moves

_SPECIAL = given([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan])
_TAILS = given([-1000, -100, -20, -8, -1e-3, 0, 1e-3, 8, 20, 100, 1000])
_DIVISORS = (-5, -3, -2, -1, 1, 2, 3, 7)


def _unary(low: float = -3, high: float = 3) -> dict[str, Given]:
    """105 elements fill whole vectors of any width, and leave a tail."""
    shapes = {"plain": (3, 5, 7), "scalar": (), "empty": (2, 0, 3)}
    return {name: Given(some(*shape, low=low, high=high)) for name, shape in shapes.items()}


_WIDE = (dtypes.FLOAT32, dtypes.FLOAT64, dtypes.FLOAT16, dtypes.BFLOAT16)
_IEEE = Given(_SPECIAL).only(_WIDE)

computes("Asinh Atan Cos Cosh Exp Expm1 Sin Sinh Tanh", **_unary(), special=_IEEE)
computes("Acos Asin Atanh Tan", **_unary(-0.95, 0.95), special=_IEEE)
computes("Log Log1p Reciprocal Sqrt", **_unary(0.05, 9), special=_IEEE)
computes("Acosh", **_unary(1, 9), special=_IEEE)
computes("Erf", **{name: call.only(FLOATS) for name, call in _unary().items()}, special=_IEEE)
computes("Erf", zero=Given([0, 0]).only(INTEGERS))  # The spec does not say how any other result becomes an integer.
computes("Cos Sin", far=Given(some(33, low=-900, high=900)))
moves("Abs Ceil Floor Neg Round Sign", **_unary(-9, 9))
moves("Abs Neg Sign", huge=Given(huge(5)).only(LONG))
moves("Abs Ceil Floor Neg Round", special=_IEEE)
moves("Round", ties=Given([-2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 3.5]))
moves("Not BitwiseNot", plain=Given(anything(3, 5, 7)), scalar=Given(anything()), empty=Given(anything(0, 2)))
moves("IsInf IsNaN", plain=Given(_SPECIAL), scalar=Given(math.nan), empty=Given(some(0)))
moves("IsInf", positive=Given(_SPECIAL, detect_negative=0), negative=Given(_SPECIAL, detect_positive=0))

computes(
    "Celu Elu Gelu HardSigmoid HardSwish LeakyRelu Mish Relu Selu Sigmoid Softplus Softsign Swish ThresholdedRelu",
    **_unary(-4, 4),
    tails=Given(_TAILS).only(FLOATS),
)
computes("Celu Elu HardSigmoid LeakyRelu Selu Swish ThresholdedRelu", alpha=Given(some(5, 7), alpha=1.75))
computes("Elu LeakyRelu", negative_alpha=Given(some(5, 7), alpha=-0.5))
computes("HardSigmoid", beta=Given(some(5, 7), alpha=0.375, beta=0.25))
computes("Selu", gamma=Given(some(5, 7), alpha=0.5, gamma=2.5))
computes("ThresholdedRelu", boundary=Given([0.5, 1, 1.5, -1]))
computes("Gelu", tanh=Given(some(5, 7), approximate="tanh"), tanh_tails=Given(_TAILS, approximate="tanh"))
computes("Relu", huge=Given(huge(5)).only(LONG))
computes(
    "Shrink",
    plain=Given(some(5, 7, low=-9, high=9), bias=2, lambd=3),
    defaults=Given(some(5, 7)),
    huge=Given(huge(5), bias=1).only(LONG),
)
computes("GeGLU SwiGLU", plain=Given(some(3, 7), some(3, 7)), empty=Given(some(0, 2), some(0, 2)))
computes("GeGLU", tanh=Given(some(3, 7), some(3, 7), approximate="tanh"))
computes("SwiGLU", alpha=Given(some(3, 7), some(3, 7), alpha=1.75))
computes(
    "PRelu",
    plain=Given(some(2, 3, 5), some(3, 1)).since(7),
    shared=Given(some(2, 3, 5), some(1)),
    last_axis=Given(some(2, 3, 5), some(5)).since(7),
    same_shape=Given(some(2, 3, 5), some(2, 3, 5)),
)
computes(
    "Softmax LogSoftmax Hardmax",
    plain=Given(some(2, 3, 19)),
    first_axis=Given(some(3, 2, 4), axis=0),
    middle_axis=Given(some(2, 3, 4, 2), axis=2),
    negative_axis=Given(some(2, 3, 4), axis=-2).since(11),
    far_apart=Given(among([-1000, -2, 0, 1000, 1004], 6, 5)),
    empty=Given(some(0, 3)),
)


def _binary(first: Source, second: Source) -> dict[str, Given]:
    """Each way to broadcast. The sources say which values suit the operator, and must hold 120 of them."""

    def cut(source: Source, shape: tuple[int, ...]) -> Source:
        return Source(lambda random, dtype: source.draw(random, dtype)[: math.prod(shape)].reshape(shape))

    def pair(a: tuple[int, ...], b: tuple[int, ...], **attributes: int) -> Given:
        return Given(cut(first, a), cut(second, b), **attributes)

    return {
        "plain": pair((3, 5, 7), (3, 5, 7)),
        "both_grow": pair((2, 1, 5), (3, 1)).since(7),
        "scalar_first": pair((), (2, 17)).since(7),
        "scalar_second": pair((2, 17), ()).since(7),
        "empty": pair((2, 0, 1), (3,)).since(7),
        "suffix": pair((2, 3, 4), (3, 4), broadcast=1),
        "from_axis": pair((2, 3, 3, 3), (3, 3), broadcast=1, axis=1),
    }


def _broadcasting(operators: str, first: Source, second: Source) -> None:
    computes(operators, **_binary(first, second))


_broadcasting("Add Mul", some(120, low=-9, high=9), some(120, low=-9, high=9))
_broadcasting("Sub", some(120, low=5, high=9), some(120, low=-5, high=5))
_broadcasting("Div", some(120, low=-50, high=50), among(_DIVISORS, 120))
_broadcasting("Pow", positive(120), some(120, low=0, high=3))
_broadcasting("And Or Xor BitwiseAnd BitwiseOr BitwiseXor", anything(120), anything(120))
_LEVELS = by_type(among([-2, 0, 1], 120), {dtypes.STRING: among(["", "a", "ab"], 120)})
_broadcasting("Equal Greater GreaterOrEqual Less LessOrEqual", _LEVELS, _LEVELS)
computes("Add Sub Mul Div", huge=Given(huge(9), some(9, low=1, high=5)).only(LONG))
computes("Add Sub Mul Div", special=Given(given([[0.0], [math.inf], [-2.0]]), _SPECIAL).since(7).only(FLOATS))
computes(
    "Equal Greater GreaterOrEqual Less LessOrEqual",
    huge=Given(huge(20), huge(20)).only(LONG),
    special=Given(given([[0.0], [math.inf], [math.nan]]), _SPECIAL).since(7).only(FLOATS),
)
computes(
    "Pow",
    negative_base=Given(among(_DIVISORS, 4, 5), among([0, 1, 2, 3], 4, 5)).only(SIGNED),
    fractional=Given(positive(4, 5), some(4, 5)).only(FLOATS),
    square=Given(some(4, 5), 2).since(7),
    integer_exponent=Given(some(4, 5), some(5, low=0, high=4).of(np.int32)),
    float_exponent=Given(positive(4, 5), among([1, 2, 3], 5).of(np.float32)).since(12),
    huge=Given([3, 7, 11], [39, 22, 18]).only(LONG),
)

_DIVIDENDS = some(3, 20, low=-50, high=50)
computes(
    "Mod",
    fmod=Given(_DIVIDENDS, among(_DIVISORS, 20), fmod=1),
    plain=Given(_DIVIDENDS, among(_DIVISORS, 20)).only(INTEGERS),
    floored=Given(_DIVIDENDS, among(_DIVISORS, 20)).only(FLOATS).since(28),
    huge=Given(huge(9), 7).only(LONG),
    huge_fmod=Given(huge(9), 7, fmod=1).only(LONG),
    empty=Given(some(0, 2), [1, 2], fmod=1),
)
moves(
    "BitShift",
    left=Given(anything(3, 9), some(9, low=0, high=7), direction="LEFT"),
    right=Given(anything(3, 9), some(3, 1, low=0, high=7), direction="RIGHT"),
    all_out_left=Given(anything(4), [64, 65, 100, 127], direction="LEFT").since(28),
    all_out_right=Given(anything(4), [64, 65, 100, 127], direction="RIGHT").since(28),
)

for _operators, _register in ("Max Min", moves), ("Mean Sum", computes):
    _register(
        _operators,
        plain=Given(some(3, 7), some(3, 7), some(3, 7)),
        single=Given(some(2, 3)),
        broadcast=Given(some(2, 1, 5), some(3, 1), some()).since(8),
        empty=Given(some(0, 3), some(1, 3)).since(8),
    )
moves("Max Min", full_range=Given(anything(3, 7), anything(3, 7)), huge=Given(huge(20), huge(20)).only(LONG))
moves(
    "Clip",
    plain=Given(some(5, 7, low=-9, high=9), min=2, max=6),
    no_bounds=Given(anything(3, 4)),
    min_only=Given(anything(3, 7), min=1),
    max_only=Given(anything(3, 7), max=1),
    crossed=Given(some(3, 7), min=2, max=1).since(13),
    scalar=Given(some(), min=0, max=1),
    huge=Given(huge(20), min=2**55 + 2, max=2**55 + 5).only(LONG),
)
for _dtype in dtypes.ALL[:16]:  # The first input is the condition, so the values' types are variants.
    moves("Where", **{f"of_{dtypes.display_name(_dtype)}": Given(anything(3, 1, 5), anything(4, 1).of(_dtype), few(5))})
moves("Where", scalar=Given(anything(), some(), some()), empty=Given(anything(0, 1), some(1, 3), some(3)))
