"""Recipes that reduce along axes: reductions, softmax and norms, as single nodes, written out, and look-alikes."""

from collections.abc import Sequence

from refrt.values import dtypes
from refrt_conformance.fuzz.builder import Builder
from refrt_conformance.fuzz.elementwise import either_order, partner, scalar
from refrt_conformance.fuzz.terms import FuzzTerm, require

_ANY_TYPE = ("ReduceSum", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceSumSquare")
_FLOATS_ONLY = ("ReduceMean", "ReduceMean", "ReduceMean", "ReduceL2", "ReduceLogSumExp", "ReduceProd")


def _reduce(
    b: Builder, operator: str, x: FuzzTerm, axes: Sequence[int] | None, keepdims: int | None = None
) -> FuzzTerm:
    return b.with_lists(operator, x, "axes", axes, keepdims=keepdims)


def reduction(b: Builder) -> FuzzTerm:
    x = b.pick(range(1, 6), floats=False)
    if b.chance(0.15):
        last = b.choice([None, None, 1]) if b.opset >= 12 else None
        operator = b.choice(["ArgMax", "ArgMin"])
        return b.node(operator, x, axis=b.axis(x), keepdims=b.choice([0, 1]), select_last_index=last)
    if b.chance(0.07):
        return b.node("CumSum", x, b.constant(b.axis(x)), exclusive=b.choice([0, 1]), reverse=b.choice([0, 1]))
    operator = b.choice(_ANY_TYPE + _FLOATS_ONLY * x.is_float)
    # A long product may overflow on its way in one order, and not in another.
    require(operator != "ReduceProd" or max(array.size for array in x.arrays) <= 16)
    y = _reduce(b, operator, x, None if b.chance(0.1) else b.axes(x), b.choice([None, 0, 1]))
    return either_order(b, b.choice(["Sub", "Mul", "Add"]), x, y) if b.chance(0.35) else y


def softmax(b: Builder) -> FuzzTerm:
    x = b.pick(range(1, 6))
    if b.chance(0.6):
        return b.node(b.choice(["Softmax", "Softmax", "LogSoftmax"]), x, axis=None if b.chance(0.2) else b.axis(x))
    axes = [b.axis(x)]
    shifted = b.node("Sub", x, _reduce(b, b.choice(["ReduceMax"] * 5 + ["ReduceMean"]), x, _mostly(b, x, axes)))
    powers = b.node("Exp", shifted)
    total = _reduce(b, "ReduceSum", powers, _mostly(b, x, axes), 0 if b.chance(0.1) else None)
    return b.node("Div", powers, total) if b.chance(0.8) else b.node("Sub", shifted, b.node("Log", total))


def _mostly(b: Builder, x: FuzzTerm, axes: Sequence[int]) -> Sequence[int]:
    return axes if b.chance(0.88) else b.axes(x)


def written_norm(b: Builder) -> FuzzTerm:
    """Layer norm or RMS norm as exporters write it. Each part is sometimes something else."""
    x = b.pick(range(1, 6))
    x = b.node("Add", x, partner(b, x)) if b.chance(0.3) else x
    axes = [-1] if b.chance(0.7) else b.axes(x)
    if b.chance(0.7):
        mean = _reduce(b, "ReduceMean", x, _mostly(b, x, axes), 0 if b.chance(0.08) else None)
        centered = b.node("Sub", x, mean) if b.chance(0.92) else b.node("Sub", mean, x)
    else:
        centered = x
    power = b.choice([2] * 8 + [4])
    square = b.node("Mul", centered, centered) if b.chance(0.3) else b.node("Pow", centered, scalar(b, x, power))
    variance = _reduce(b, b.choice(["ReduceMean"] * 9 + ["ReduceSum"]), square, _mostly(b, x, axes))
    spread = b.node("Sqrt", either_order(b, "Add", variance, scalar(b, x, b.choice([1e-5, 1e-5, 1e-3, 0.1, 5]))))
    above = centered if b.chance(0.9) else x
    y = b.node("Div", above, spread) if b.chance(0.7) else either_order(b, "Mul", above, b.node("Reciprocal", spread))
    for operator in ("Mul", "Add")[: b.choice([0, 1, 2, 2])]:
        y = either_order(b, operator, y, b.weights(x.shape[-1:], x.dtype) if b.chance(0.75) else partner(b, y))
    return y


def norm(b: Builder) -> FuzzTerm:
    x, epsilon = b.pick(range(2, 6)), b.choice([None, 1e-3, 0.5])
    match b.between(0, 6):
        case 0:
            return batch_norm(b, x)
        case 1:
            require(x.rank > 2)
            return b.node("InstanceNormalization", x, *_channel_weights(b, x, 2), epsilon=epsilon)
        case 2:
            groups = b.choice([n for n in range(1, x.fixed(1) + 1) if x.fixed(1) % n == 0])
            require(b.opset >= 21)
            return b.node("GroupNormalization", x, *_channel_weights(b, x, 2), num_groups=groups, epsilon=epsilon)
        case 3:
            return b.node("LpNormalization", x, axis=b.axis(x), p=b.choice([1, 2]))
    axis = -1 if b.chance(0.6) else b.axis(x)
    shape = x.shape[axis:] if b.chance(0.85) else x.shape[-1:]
    scale = b.weights(shape, x.dtype)
    if b.opset >= 23 and b.chance(0.4):
        return b.node("RMSNormalization", x, scale, axis=axis, epsilon=epsilon)
    bias = b.weights(shape, x.dtype) if b.chance(0.7) else None
    count = b.choice([1] * 6 + [2, 3]) if x.dtype == dtypes.FLOAT32 else 1
    return b.nodes("LayerNormalization", count, x, scale, bias, axis=axis, epsilon=epsilon)[0]


def batch_norm(b: Builder, x: FuzzTerm) -> FuzzTerm:
    variance = b.weights(x.shape[1:2], x.dtype, "positive", fed=0.03)
    return b.node("BatchNormalization", x, *_channel_weights(b, x, 3), variance, epsilon=b.choice([None, 1e-3, 0.5]))


def _channel_weights(b: Builder, x: FuzzTerm, count: int) -> list[FuzzTerm]:
    return [b.weights(x.shape[1:2], x.dtype, fed=0.03) for _ in range(count)]
