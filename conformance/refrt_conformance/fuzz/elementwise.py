"""Recipes for elementwise nodes: chains with broadcasting and mixed types, activations, and their look-alikes."""

import math

import numpy as np

from refrt.values import dtypes
from refrt_conformance.fuzz.builder import Builder
from refrt_conformance.fuzz.terms import FuzzTerm, Size, is_fixed, require

_PLAIN_UNARY = """Abs Atan Ceil Cos Erf Exp Floor HardSwish Identity Mish Neg Relu Relu Round Sigmoid Sigmoid Sign Sin
    Softplus Softsign Tanh Tanh""".split()  # noqa: SIM905
_NOTABLE = (0, 1, 1, -1, 2, 0.5, 3, 6, 0.125, -0.5, 1e-3)
_CAST_TARGETS = ("float32", "float32", "float32", "float16", "float64", "int64", "int32", "int8", "uint8", "bool")


def scalar(b: Builder, x: FuzzTerm, value: float) -> FuzzTerm:
    """A constant of x's type with one element. Its rank may exceed x's, which a careless fusion forgets."""
    rank = 0 if b.chance(0.8) else b.between(1, min(x.rank + 1, 5))
    return b.constant(np.full((1,) * rank, value).astype(x.dtype), x.dtype)


def broadcast_shape(b: Builder, x: FuzzTerm, widen: bool = True) -> list[Size]:
    """A shape that broadcasts against x's; with `widen`, x may be the one that stretches."""
    one = b.as_size(1)
    shape = x.shape[b.choice([0, 0, max(x.rank - 1, 0), b.between(0, x.rank)]) :]
    if b.chance(0.5):
        shape = [one if b.chance(0.5) else size for size in shape]
    if widen and b.chance(0.15):
        shape = [b.size() if size == one else size for size in [*[one] * b.chance(0.3), *x.shape]]
    if b.chance(0.1):  # A symbol that is 1 in some runs only.
        shape = [size if is_fixed(size) else (size[0], 1, *size[2:]) for size in shape]
    return shape


def partner(b: Builder, x: FuzzTerm, style: str = "", widen: bool = True) -> FuzzTerm:
    """A second operand for x: an earlier value, a constant or a new input."""
    if (
        not style
        and b.chance(0.45)
        and (found := b.existing(lambda y: y.dtype == x.dtype and y is not x and _fit(x, y)))
    ):
        return found
    if not style and widen and b.chance(0.3):
        return scalar(b, x, b.choice(_NOTABLE))
    shape = broadcast_shape(b, x, widen)
    return b.input(shape, x.dtype, style) if b.chance(0.4) else b.weights(shape, x.dtype, style or "normal", fed=0)


def _fit(x: FuzzTerm, y: FuzzTerm) -> bool:
    """Whether y broadcasts to x's shape."""
    pairs = zip(reversed(x.shape), reversed(y.shape), strict=False)
    return y.rank <= x.rank and all(m in (n, 1) for ours, theirs in pairs for n, m in zip(ours, theirs, strict=True))


def either_order(b: Builder, operator: str, x: FuzzTerm, y: FuzzTerm) -> FuzzTerm:
    return b.node(operator, x, y) if b.chance(0.7) else b.node(operator, y, x)


def _activation(b: Builder, x: FuzzTerm) -> FuzzTerm:
    alpha = b.choice([None, 0.25, 1.5, -0.5])
    match b.between(0, 9):
        case 0:
            bounds = [b.choice([None, 0, -1, 0.5]), b.choice([None, 6, 1, 0.25])]
            return b.node("Clip", x, *(None if bound is None else b.constant(bound, x.dtype) for bound in bounds))
        case 1:
            return b.node(b.choice(["LeakyRelu", "Elu", "Selu", "ThresholdedRelu", "HardSigmoid"]), x, alpha=alpha)
        case 2:
            return b.node("Gelu", x, approximate=b.choice([None, "tanh"])) if b.opset >= 20 else _gelu(b, x)
        case 3:
            return b.node("PRelu", x, b.weights(broadcast_shape(b, x, widen=False), x.dtype))
        case 4:
            return _gelu(b, x) if b.chance(0.5) else _gated(b, x)
        case 5:
            return b.node("Relu", x)
    return b.node(b.choice(_PLAIN_UNARY), x)


def _nearly(b: Builder, x: FuzzTerm, value: float) -> FuzzTerm:
    """Mostly the constant that a pattern wants, and sometimes one that only a loose match takes for it."""
    return scalar(b, x, value * b.choice([1] * 8 + [1.002, 2, -1]))


def _gelu(b: Builder, x: FuzzTerm) -> FuzzTerm:
    if b.chance(0.6):
        scaled = b.node("Div", x, _nearly(b, x, 2**0.5)) if b.chance(0.6) else b.node("Mul", x, _nearly(b, x, 0.5**0.5))
        curve = b.node("Erf", scaled)
    else:
        cube = b.node("Pow", x, scalar(b, x, b.choice([3, 3, 3, 2])))
        inner = either_order(b, "Add", x, either_order(b, "Mul", cube, _nearly(b, x, 0.044715)))
        curve = b.node("Tanh", either_order(b, "Mul", inner, _nearly(b, x, math.sqrt(2 / math.pi))))
    factors = [
        either_order(b, "Add", curve, _nearly(b, x, 1)),
        x if b.chance(0.9) else partner(b, x),
        _nearly(b, x, 0.5),
    ]
    b.random.shuffle(factors)
    return b.node("Mul", b.node("Mul", *factors[:2]), factors[2])


def _gated(b: Builder, x: FuzzTerm) -> FuzzTerm:
    gate = x if b.chance(0.6) else b.node("Mul", x, scalar(b, x, 1.702))
    gate = b.node("Sigmoid", gate) if b.chance(0.7) else b.node("HardSigmoid", gate, alpha=b.choice([1 / 6, 0.2]))
    return either_order(b, "Mul", x if b.chance(0.8) else partner(b, x), gate)


def _arithmetic(b: Builder, x: FuzzTerm) -> FuzzTerm:
    if x.dtype == dtypes.BOOL:
        return b.node("Not", x) if b.chance(0.3) else b.node(b.choice(["And", "Or", "Xor"]), x, partner(b, x))
    operator = b.choice(["Add", "Add", "Add", "Mul", "Mul", "Mul", "Sub", "Sub", "Max", "Min", "Div"])
    if operator == "Div":
        divisor = partner(b, x, "positive")
        divisor = b.node("Neg", divisor) if b.chance(0.2) else divisor
        if x.is_float and b.chance(0.2):
            divisor = b.input(broadcast_shape(b, x), x.dtype)
        elif b.chance(0.2):
            return b.node("Mul", b.node("Div", scalar(b, x, 1), divisor), x)
        return b.node("Div", x, divisor)
    return either_order(b, operator, x, x if b.chance(0.07) else partner(b, x))


def _variadic(b: Builder, x: FuzzTerm) -> FuzzTerm:
    return b.node(b.choice(["Sum", "Mean", "Max", "Min"]), x, *(partner(b, x) for _ in range(b.between(0, 3))))


def _restricted(b: Builder, x: FuzzTerm) -> FuzzTerm:
    """An operator with a domain. It mostly gets what lies within it."""
    safe = x if b.chance(0.15) else b.node("Add", b.node("Abs", x), scalar(b, x, b.choice([0.5, 1, 1e-2])))
    if b.chance(0.6):
        return b.node(b.choice(["Sqrt", "Sqrt", "Log", "Reciprocal"] if safe is not x else ["Sqrt", "Log"]), safe)
    if b.chance(0.5):
        return b.node("Pow", x, b.constant(b.choice([2, 2, 3, 4, 1, 0]), b.choice([x.dtype, x.dtype, dtypes.INT64])))
    return b.node("Pow", safe, scalar(b, x, b.choice([0.5, -0.5, -1, -2, 1.5])))


def _integer(b: Builder, x: FuzzTerm) -> FuzzTerm:
    match b.between(0, 3):
        case 0:
            return b.node("Mod", x, partner(b, x, "positive"), fmod=b.choice([None, 1]))
        case 1:
            return b.node(b.choice(["BitwiseAnd", "BitwiseOr", "BitwiseXor"]), x, partner(b, x))
        case 2:
            return b.node("Clip", x, b.constant(1, x.dtype), b.constant(5, x.dtype))
    return b.node(b.choice(["Abs", "Neg", "Sign", "Relu"]), x)


def _condition(b: Builder, x: FuzzTerm) -> FuzzTerm:
    if x.dtype == dtypes.BOOL:
        return x
    if x.is_float and b.chance(0.15):
        return b.node(b.choice(["IsNaN", "IsInf"]), x)
    # Whether two computed floats are equal is up to rounding.
    exact = not x.is_float or x.name.startswith("x")
    operator = b.choice(["Less", "Greater", "LessOrEqual", "GreaterOrEqual", *["Equal"] * exact])
    return b.node(operator, x, partner(b, x, "ties" if operator == "Equal" else ""))


def _select(b: Builder, x: FuzzTerm) -> FuzzTerm:
    chosen = _condition(b, x) if b.chance(0.6) else b.input(broadcast_shape(b, x), bool)
    chosen = b.node("Not", chosen) if b.chance(0.2) else chosen
    return b.node("Where", chosen, *b.random.sample([x, partner(b, x)], 2))


def _convert(b: Builder, x: FuzzTerm) -> FuzzTerm:
    target = np.dtype(b.choice(_CAST_TARGETS))
    if x.is_float and target in dtypes.INTEGERS:  # Beyond the range, the result is undefined.
        require(x.is_finite)
        x = b.node("Clip", x, b.constant(0 if target.kind == "u" else -100, x.dtype), b.constant(100, x.dtype))
    y = b.cast(x, target)
    return b.cast(y, b.float_type) if b.chance(0.5) else y


def chain(b: Builder) -> FuzzTerm:
    x = b.pick(floats=False)
    for _ in range(b.between(1, 5)):
        own = (
            [_activation] * 6 + [_restricted, _restricted, _variadic] if x.is_float else [_integer, _integer, _convert]
        )
        x = b.choice([*[_arithmetic] * 7, *own, _select, _select, _condition, _convert])(b, x)
    return x


def epilogue(b: Builder, x: FuzzTerm) -> FuzzTerm:
    """What often follows a product: bias, scale, residual and _activation, in any order."""
    for _ in range(b.choice([0, 1, 1, 2, 3])):
        x = _activation(b, x) if x.is_float and b.chance(0.4) else _arithmetic(b, x)
    return x
