"""Recipes for control flow. Bodies read values from around them, and branches hold any other recipe."""

from collections.abc import Callable

import numpy as np

from refrt.values import dtypes
from refrt_conformance.fuzz import elementwise, movement, products, rows
from refrt_conformance.fuzz.builder import Builder
from refrt_conformance.fuzz.elementwise import epilogue, partner
from refrt_conformance.fuzz.terms import FuzzTerm, require

_MAX_STEPS = 6


def branch(b: Builder) -> FuzzTerm:
    """The two branches agree in type and rank, and not always in shape."""
    with b.body() as first:
        y = b.choice(_WITHIN_BRANCHES)(b)
        then_branch = first.returning(y)
    with b.body() as second:
        other = b.existing(lambda x: (x.dtype, x.rank) == (y.dtype, y.rank)) or b.weights(y.shape, y.dtype)
        other = epilogue(b, other)
        require((other.dtype, other.rank) == (y.dtype, y.rank))
        else_branch = second.returning(other)
    return b.control("If", [_decision(b)], then_branch=then_branch, else_branch=else_branch)[0]


def _decision(b: Builder) -> FuzzTerm:
    """A constant, which lets an optimizer inline a branch; an input; or a test of a size."""
    if b.chance(0.2):
        return b.constant(b.chance(0.5), bool)
    if b.chance(0.5):
        return b.input([], bool)
    size = movement.size_of(b, b.pick(range(1, 6), floats=False), -1)
    return b.node("Greater", size, b.constant([b.choice([1, 4, 16])]))


def loop(b: Builder) -> FuzzTerm:
    """It carries a value that keeps its shape or grows, may stop early, and may stack a value from each step."""
    start, grows = b.pick(range(1, 5)), b.chance(0.25)
    with b.body() as body:
        step, going = body.parameter(np.array(0, np.int64)), body.parameter(np.array(True))
        state = body.parameter(*start.arrays, sized=not grows)
        following = _stepped(b, state, b.cast(step, state.dtype) if b.chance(0.4) else None)
        if grows:
            following = b.node("Concat", b.node("Tanh", state), start, axis=b.axis(start))
        if b.chance(0.3):
            going = b.node("Less", step, b.constant(b.between(0, _MAX_STEPS)))
        stacked = [epilogue(b, state)] if not grows and b.chance(0.5) else []
        graph = body.returning(going, following, *stacked)
    counts = [np.array(b.between(1 if stacked else 0, _MAX_STEPS), np.int64) for _ in range(b.sets)]
    count = b.given(counts) if b.chance(0.5) else b.constant(counts[0])
    return b.choice(b.control("Loop", [count, b.constant(True, bool), start], 1 + len(stacked), body=graph))


def scan(b: Builder) -> FuzzTerm:
    x = b.pick(range(1, 5), fits=lambda x: min(map(min, x.shape)) > 0)
    axis = b.axis(x)
    require(max(x.shape[axis]) <= 4 * _MAX_STEPS)
    slices = [np.asarray(array.take(0, axis)) for array in x.arrays]
    start = b.weights(FuzzTerm("", tuple(slices)).shape, x.dtype, fed=0.5)
    with b.body() as body:
        state, item = body.parameter(*start.arrays), body.parameter(*slices)
        following = _stepped(b, state, item)
        graph = body.returning(following, epilogue(b, following))
    results = b.control(
        "Scan",
        [start, x],
        2,
        body=graph,
        num_scan_inputs=1,
        scan_input_axes=[axis],
        scan_input_directions=[b.choice([0, 1])],
        scan_output_directions=[b.choice([0, 1])],
    )
    return b.choice(results)


def _stepped(b: Builder, state: FuzzTerm, news: FuzzTerm | None) -> FuzzTerm:
    """The next state, of the same shape. It is bounded, so that no number of steps makes it overflow."""
    y = b.node("Add", state, news or partner(b, state, widen=False))
    if state.rank and state.dtype != dtypes.FLOAT16 and b.chance(0.3):
        width = state.fixed(-1)
        y = b.node("MatMul", y, b.weights([width, width], state.dtype, scale=(width or 1) ** -0.5))
    y = b.node(b.choice(["Tanh", "Sigmoid", "Softsign"]), epilogue(b, y))
    require(y.shape == state.shape and y.dtype == state.dtype)
    return y


_WITHIN_BRANCHES: tuple[Callable[[Builder], FuzzTerm], ...] = (
    *(elementwise.chain, elementwise.chain, products.matmul, rows.reduction, rows.written_norm),
    *(movement.reshape, movement.slice_, movement.from_sizes, branch, loop),
)
