"""Recipes that move elements, and the arithmetic on shapes that steers them."""

import math
from collections.abc import Sequence

import numpy as np

from refrt.values import dtypes
from refrt_conformance.fuzz.builder import Builder
from refrt_conformance.fuzz.elementwise import broadcast_shape, either_order
from refrt_conformance.fuzz.terms import FuzzTerm, Size, is_fixed, require

_FAR = (1 << 63) - 1


def _any(b: Builder, least_rank: int = 1) -> FuzzTerm:
    return b.pick(range(least_rank, 6), floats=False)


def size_of(b: Builder, x: FuzzTerm, axis: int) -> FuzzTerm:
    """One size of x as a vector of one element, in any of the ways that exporters ask for it."""
    require(-x.rank <= axis < x.rank)
    axis %= x.rank
    if b.opset >= 15 and b.chance(0.25):
        return b.node("Shape", x, start=axis, end=axis + 1)
    shape = b.node("Shape", x)
    if b.chance(0.25):
        return b.node("Slice", shape, b.constant([axis]), b.constant([axis + 1]))
    if b.chance(0.3):
        return b.node("Gather", shape, b.constant([axis - x.rank]))
    return b.with_lists("Unsqueeze", b.node("Gather", shape, b.constant(axis), axis=0), "axes", [0])


def reshape_to(b: Builder, x: FuzzTerm, kept: Sequence[int], rest: Sequence[int]) -> FuzzTerm:
    """x with the sizes of its `kept` axes first, and then `rest`."""
    if list(kept) == list(range(len(kept))) and b.chance(0.5):
        return b.node("Reshape", x, b.constant([0] * len(kept) + list(rest)))
    parts = [size_of(b, x, axis) for axis in kept] + [b.constant(rest)] * bool(rest)
    return b.node(
        "Reshape", x, b.node("Concat", *parts, axis=0), allowzero=1 if b.opset >= 14 and b.chance(0.3) else None
    )


def transpose(b: Builder) -> FuzzTerm:
    x = _any(b)
    for _ in range(b.choice([1, 1, 2])):
        x = b.node("Transpose", x, perm=None if b.chance(0.1) else b.random.sample(range(x.rank), x.rank))
    return x


def reshape(b: Builder) -> FuzzTerm:
    x = _any(b, 0)
    match b.between(0, 6):
        case 0:
            return b.node("Flatten", x, axis=b.between(-x.rank, x.rank))
        case 1:
            rank = x.rank + b.between(1, 2)
            axes = [axis - rank * b.chance(0.4) for axis in b.random.sample(range(rank), rank - x.rank)]
            return b.with_lists("Unsqueeze", x, "axes", axes)
        case 2:
            ones = [axis for axis, size in enumerate(x.shape) if set(size) == {1}]
            return b.with_lists("Squeeze", x, "axes", [b.choice(ones) - x.rank * b.chance(0.5)])
        case 3:
            return reshape_to(b, x, b.random.sample(range(x.rank), b.between(1, x.rank)), [-1])
        case 4:
            merged = b.node("Mul", size_of(b, x, 0), size_of(b, x, b.between(1, x.rank - 1)))
            return b.node("Reshape", x, b.node("Concat", *b.random.sample([merged, b.constant([-1])], 2), axis=0))
    kept = b.between(0, x.rank)
    parts = _factors(b, math.prod(x.fixed(axis) for axis in range(kept, x.rank)))
    if b.chance(0.4):
        parts[b.between(0, len(parts) - 1)] = -1
    return reshape_to(b, x, range(kept), parts)


def _factors(b: Builder, total: int) -> list[int]:
    parts = []
    for _ in range(b.between(0, 2)):
        parts.append(b.choice([n for n in range(1, min(total, 64) + 1) if total % n == 0] or [1]))
        total //= parts[-1]
    return [*parts, total]


def slice_(b: Builder) -> FuzzTerm:
    x = _any(b)
    axes = b.axes(x)[:2]
    if b.chance(0.2):  # Halves, as rotary embeddings take them.
        half = b.node("Div", size_of(b, x, axes[0]), b.constant([2]))
        bounds = (b.constant([0]), half) if b.chance(0.5) else (half, b.constant([_FAR]))
        return b.node("Slice", x, *bounds, b.constant(axes[:1]))
    starts, ends, steps = zip(*(_range(b, max(x.shape[axis])) for axis in axes), strict=True)
    y = b.node("Slice", x, *map(b.constant, (starts, ends, axes)), b.constant(steps) if set(steps) != {1} else None)
    require(any(array.size for array in y.arrays) or b.chance(0.15))
    return y


def _range(b: Builder, size: int) -> tuple[int, int, int]:
    start, end = sorted(b.between(0, size + 1) for _ in range(2))
    step = b.choice([1, 1, 1, 1, 2, 3, -1, -1, -2])
    start, end = (start, end) if step > 0 else (end, start)
    start = b.choice([start, start, start - size, 0 if step > 0 else -1])
    return start, b.choice([end, end - size, _FAR if step > 0 else -_FAR]), step


def concat(b: Builder) -> FuzzTerm:
    x = _any(b)
    axis = b.axis(x)

    def others(y: FuzzTerm) -> list[Size]:
        return [size for position, size in enumerate(y.shape) if position != axis % x.rank]

    parts = [x]
    for _ in range(b.choice([0, 1, 1, 1, 2, 3])):
        found = b.existing(lambda y: y.dtype == x.dtype and y.rank == x.rank and others(y) == others(x))
        shape = x.shape
        shape[axis] = b.size()
        parts.append(found if found and b.chance(0.6) else b.weights(shape, x.dtype, fed=0.6))
    b.random.shuffle(parts)
    return b.node("Concat", *parts, axis=axis)


def split(b: Builder) -> FuzzTerm:
    x, count = _any(b), b.between(2, 3)
    axis = b.axis(x)
    if b.chance(0.5):
        require(b.opset >= 18 or all(size % count == 0 for size in x.shape[axis]))
        parts = b.nodes("Split", count, x, axis=axis, num_outputs=count if b.opset >= 18 else None)
    else:
        cuts = sorted(b.between(0, x.fixed(axis)) for _ in range(count - 1))
        sizes = np.diff([0, *cuts, x.fixed(axis)]).tolist()
        old = b.opset < 13
        parts = b.nodes("Split", count, x, None if old else b.constant(sizes), axis=axis, split=sizes if old else None)
    for part in parts:
        b.offer(part)
    return b.node("Mul", parts[0], parts[1]) if parts[0].shape == parts[1].shape and b.chance(0.5) else b.choice(parts)


def gather(b: Builder) -> FuzzTerm:
    index_type = b.choice([np.int64, np.int64, np.int32])
    if b.chance(0.25):
        table = b.weights([b.between(1, 50), b.count()], b.float_type, fed=0)
        return b.node("Gather", table, b.indices(b.any_shape(b.between(0, 2)), table.shape[0], index_type))
    x = _any(b)
    axis = b.axis(x)
    if b.chance(0.7):
        return b.node(
            "Gather", x, b.indices(b.any_shape(b.choice([0, 0, 1, 1, 2])), x.shape[axis], index_type), axis=axis
        )
    shape = x.shape
    shape[axis] = b.size()
    return b.node("GatherElements", x, b.indices(shape, x.shape[axis], index_type), axis=axis)


def stretch(b: Builder) -> FuzzTerm:
    x = _any(b, 0)
    if x.rank and b.chance(0.3):
        return b.node("Tile", x, b.constant([b.choice([1, 1, 2, 3]) for _ in range(x.rank)]))
    shape = [b.size() if set(size) == {1} else size for size in broadcast_shape(b, x)]
    shape = [b.as_size(b.between(1, 3)), *x.shape] if b.chance(0.3) else shape
    target = b.constant([size[0] for size in shape]) if all(map(is_fixed, shape)) else b.node("Shape", b.input(shape))
    return b.node("Expand", x, target)


def pad(b: Builder) -> FuzzTerm:
    x = _any(b)
    if x.rank >= 2 and b.chance(0.25):
        return b.node("Trilu", x, b.constant(b.between(-2, 2)) if b.chance(0.6) else None, upper=b.choice([0, 1]))
    mode = b.choice([None, None, "edge", "reflect", "wrap" if b.opset >= 19 else None])
    least = -1 if mode is None and b.chance(0.3) else 0
    limits = [3 if mode is None else min(3, min(size) - 1) for size in x.shape]
    pads = [b.between(least, limit) if b.chance(0.5) else 0 for limit in limits * 2]
    value = b.weights([], x.dtype) if mode is None and b.chance(0.5) else None
    return b.node("Pad", x, b.constant(pads), value, mode=mode)


def from_sizes(b: Builder) -> FuzzTerm:
    """Values that are made from a tensor's sizes: positions, masks, fills and scales."""
    x = b.pick(range(1, 6))
    length = b.with_lists("Squeeze", size_of(b, x, -1), "axes", [0])
    match b.between(0, 4):
        case 0:
            made = b.node("ConstantOfShape", b.node("Shape", x), value=np.array([b.choice([0, 1, -2.5])], x.dtype))
        case 1:
            made = b.node("Sqrt", b.cast(length if b.chance(0.7) else b.node("Size", x), x.dtype))
        case 2:
            operator = b.choice(["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min"])
            shifted = b.node("Sub", length, b.constant(b.between(0, 9)))
            made = b.cast(b.node(operator, shifted, b.constant(b.choice([2, 3, -2]))), x.dtype)
        case 3:
            columns = b.node("Range", b.constant(0), length, b.constant(1))
            height = b.with_lists("Squeeze", size_of(b, x, -2), "axes", [0])
            rows = b.with_lists("Unsqueeze", b.node("Range", b.constant(0), height, b.constant(1)), "axes", [1])
            return b.node("Where", b.node("Greater", columns, rows), b.constant(-100, x.dtype), x)
        case _:
            start, step = b.between(-3, 3), b.choice([1, 1, 2, -1])
            end = b.node("Add", b.node("Mul", length, b.constant(step)), b.constant(start))
            made = b.cast(b.node("Range", b.constant(start), end, b.constant(step)), x.dtype)
    return either_order(b, b.choice(["Add", "Mul"]), x, made)


def select(b: Builder) -> FuzzTerm:
    """Operators whose result depends on the order or the number of values; they also cut a fused region in two."""
    x = b.pick(range(1, 5), floats=False, fits=lambda x: x.dtype != dtypes.BOOL and x.is_finite)
    axis = b.axis(x)
    if b.chance(0.6):
        count = b.constant([b.between(1, min(x.shape[axis]))])
        return b.nodes("TopK", 2, x, count, axis=axis, largest=b.choice([None, 0]))[0]
    return b.node("Compress", x, b.input([x.shape[axis]], bool), axis=axis)
