"""Recipes for rarer families: recurrent layers, scatters, lookups and seldom used functions."""

import numpy as np

from refrt_conformance.fuzz.builder import Builder
from refrt_conformance.fuzz.elementwise import scalar
from refrt_conformance.fuzz.terms import FuzzTerm, require

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_ANY_REAL = ("Asinh", "Celu", "Cosh", "Sinh", "Shrink")


def recurrent(b: Builder) -> FuzzTerm:
    x, operator = b.pick([3], fits=lambda x: x.is_finite and min(map(min, x.shape)) > 0), b.choice(list(_GATES))
    direction, layout = b.choice([None, "reverse", "bidirectional"]), int(b.opset >= 14 and b.chance(0.15))
    steps, batch = x.shape[:2][:: -1 if layout else 1]
    require(max(steps) <= 24)
    ways, hidden = 1 + (direction == "bidirectional"), b.choice([1, 3, 4, 8, 16, 17, 32, 40])
    rows = _GATES[operator] * hidden

    def optional(*shape: int | tuple[int, ...], chance: float = 0.5) -> FuzzTerm | None:
        return b.weights(shape, x.dtype, scale=0.5) if b.chance(chance) else None

    state = (batch, ways, hidden) if layout else (ways, batch, hidden)
    lengths = [np.array([b.between(1, most) for _ in range(n)], np.int32) for most, n in zip(steps, batch, strict=True)]
    inputs = [
        b.weights([ways, rows, x.fixed(2)], x.dtype, scale=x.fixed(2) ** -0.5, fed=0.05),
        b.weights([ways, rows, hidden], x.dtype, scale=hidden**-0.5, fed=0.05),
        optional(ways, 2 * rows, chance=0.8),
        b.given(lengths) if b.chance(0.3) else None,
        optional(*state),
        *([optional(*state), optional(ways, 3 * hidden, chance=0.2)] if operator == "LSTM" else []),
    ]
    return b.nodes(
        operator,
        b.between(1, 3 if operator == "LSTM" else 2),
        x,
        *inputs,
        hidden_size=hidden,
        direction=direction,
        layout=layout or None,
        clip=0.75 if b.chance(0.15) else None,
        linear_before_reset=b.choice([0, 1]) if operator == "GRU" else None,
    )[0]


def _distinct(b: Builder, x: FuzzTerm, axis: int) -> FuzzTerm:
    """Indices along an axis, none of them twice, so that the order of writes cannot matter."""
    count = b.between(1, min(x.shape[axis]))
    drawn = [np.array(b.random.sample(range(size), count), np.int64) for size in x.shape[axis]]
    return b.given(drawn) if b.chance(0.6) else b.constant(drawn[int(np.argmin(x.shape[axis]))])


def scatter(b: Builder) -> FuzzTerm:
    x = b.pick(range(1, 5), floats=False)
    reduction = b.choice([None, None, "add", "mul", "max", "min"][: 2 if b.opset < 16 else 4 if b.opset < 18 else 6])
    if b.chance(0.5):
        rows = b.indices([b.between(1, 6)], x.shape[0]) if reduction else _distinct(b, x, 0)
        updates = b.weights([*rows.shape, *x.shape[1:]], x.dtype, fed=0.7)
        return b.node("ScatterND", x, b.with_lists("Unsqueeze", rows, "axes", [1]), updates, reduction=reduction)
    axis, shape = b.axis(x), x.shape
    shape[axis] = b.as_size(b.between(1, 4) if reduction else 1)
    indices, updates = b.indices(shape, x.shape[axis]), b.weights(shape, x.dtype, fed=0.7)
    return b.node("ScatterElements", x, indices, updates, axis=axis, reduction=reduction)


def lookup(b: Builder) -> FuzzTerm:
    if b.chance(0.3):
        depth = b.between(1, 20)
        indices = b.indices(b.any_shape(b.between(1, 2)), b.as_size(depth))
        values = b.constant([b.choice([0, -1]), b.choice([1, 2.5])], b.float_type)
        return b.node("OneHot", indices, b.constant(depth), values, axis=b.between(-1, indices.rank))
    x = b.pick(range(1, 5), floats=False)
    batch = b.between(0, min(x.rank - 1, 1)) if b.opset >= 12 else 0
    shape = [*x.shape[:batch], *b.any_shape(b.between(0, 2)), b.as_size(1)]
    columns = [b.indices(shape, size) for size in x.shape[batch : batch + b.between(1, 2)]]
    return b.node("GatherND", x, b.node("Concat", *columns, axis=-1), batch_dims=batch or None)


def rare_elementwise(b: Builder) -> FuzzTerm:
    x = b.pick()
    if b.chance(0.5):
        return b.node(b.choice(_ANY_REAL), x)
    if b.chance(0.2):
        return b.node("Acosh", b.node("Add", b.node("Abs", x), scalar(b, x, 1.25)))
    within = b.node("Mul", b.node("Tanh", x), scalar(b, x, 0.95))
    return b.node(b.choice(["Acos", "Asin", "Atanh", "Tan"]), within)
