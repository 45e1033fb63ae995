"""Operators that make tensors, read their shapes, or rearrange them without choosing among their elements."""

import math
from collections.abc import Sequence

import numpy as np

from refrt.errors import UnsupportedError
from refrt.tflite import quantized
from refrt.tflite.call import TfliteCall
from refrt.tflite.graph import Term
from refrt.tflite.operand import Operand, aligned, channels_first, checked_axis, expect, laid_out
from refrt.tflite.operators.registry import Result, lowers, present


@lowers("SHAPE", takes_complex=True)
def shape_of(call: TfliteCall, x: Operand) -> Term:
    sizes = x.stored.op("Shape") if x.stored.known_shape is None else call.graph.vector(*x.sizes())
    return sizes.cast(call.dtype)


@lowers("RANK", takes_complex=True)
def rank_of(call: TfliteCall, x: Operand) -> Term:
    return call.graph.constant(x.rank, call.dtype)


@lowers("RESHAPE", moves=True)
def reshape(call: TfliteCall, x: Operand, shape: Operand | None = None) -> Term:
    sizes: Sequence[Term | int]
    if shape is not None and shape.rank == 1:
        if shape.shape[0] is None:
            return x.term.op("Reshape", shape.term.cast(np.int64))
        sizes = shape.term.entries()
    else:
        stated = call.options.new_shape.tolist()
        sizes = [] if stated == [0] else stated  # How early converters wrote a scalar.
    if x.order is None:
        return x.stored.reshape(*sizes)
    long_axes = [axis for axis, size in zip(x.layout, x.stored.shape, strict=True) if size != 1]
    return (x.stored if long_axes == sorted(long_axes) else x.term).reshape(*sizes)


@lowers("SQUEEZE", moves=True)
def squeeze(call: TfliteCall, x: Operand) -> Operand:
    axes = sorted({checked_axis(axis, x.rank) for axis in call.options.axes.tolist()})
    axes = axes or [axis for axis, size in enumerate(x.shape) if size == 1]
    return x.without(x.stored.squeeze(*map(x.axis, axes)), axes)


@lowers("EXPAND_DIMS", moves=True)
def expand_dims(call: TfliteCall, x: Operand, axis: Operand) -> Operand:
    return _expanded(x, checked_axis(axis.integer("axis"), x.rank + 1))


def _expanded(x: Operand, axis: int) -> Operand:
    """The new axis is held just before the one that follows it, which keeps channels first where they are."""
    layout = [held + (held >= axis) for held in x.layout]
    position = layout.index(axis + 1) if axis < x.rank and (x.order is None or axis < x.rank - 1) else x.rank
    layout.insert(position, axis)
    return laid_out(x.stored.unsqueeze(position), layout)


@lowers("TRANSPOSE", moves=True)
def transpose(call: TfliteCall, x: Operand, permutation: Operand) -> Operand:
    axes = [checked_axis(axis, x.rank) for axis in permutation.integers("permutation")]
    expect(sorted(axes) == list(range(x.rank)), f"{axes} is no permutation of {x.rank} axes.")
    return x.permuted(axes)


def _requantized(call: TfliteCall, x: Operand) -> Operand:
    if not (x.is_quantized and call.is_quantized):
        return x
    target = call.quantization
    if (x.scale, x.zero_point) == (float(target.scale), int(target.zero_point)):
        return x
    factor = np.float32(x.scale) * (1 / target.scale)
    steps = quantized.round_away(x.stored.cast(np.float32) * float(factor) - float(x.zero_point * factor))
    return x.holding(quantized.saturate(steps + int(target.zero_point), call.dtype))


def _join(call: TfliteCall, parts: Sequence[Operand], axis: int) -> Operand:
    expect(len({x.rank for x in parts}) == 1, "its inputs differ in rank.")
    layout = aligned(*parts)[0] or range(parts[0].rank)
    held = layout.index(checked_axis(axis, len(layout)))
    return laid_out(call.graph.concat([x.arranged(layout) for x in parts], held), layout)


@lowers("CONCATENATION", moves=True)
def concatenation(call: TfliteCall, first: Operand, *others: Operand | None) -> Operand:
    y = _join(call, [_requantized(call, x) for x in present([first, *others])], call.options.axis)
    return call.finish_levels(y) if call.is_quantized else call.finish(y)


@lowers("PACK", moves=True)
def pack(call: TfliteCall, first: Operand, *others: Operand | None) -> Operand:
    axis = checked_axis(call.options.axis, first.rank + 1)
    return _join(call, [_expanded(_requantized(call, x), axis) for x in present([first, *others])], axis)


@lowers("TILE", moves=True)
def tile(call: TfliteCall, x: Operand, multiples: Operand) -> Operand:
    return x.holding(x.stored.op("Tile", call.graph.vector(*x.by_axis(multiples.term.entries()))))


@lowers("BROADCAST_TO", moves=True)
def broadcast_to(call: TfliteCall, x: Operand, shape: Operand) -> Term:
    return x.term.op("Expand", shape.term.cast(np.int64))


@lowers("BROADCAST_ARGS")
def broadcast_args(call: TfliteCall, a: Operand, b: Operand) -> Term:
    lists = [a.term.entries(), b.term.entries()]
    first, second = (call.graph.vector(*[1] * (max(map(len, lists)) - len(sizes)), *sizes) for sizes in lists)
    return first.op("Equal", 1).where(second, first).cast(call.dtype)


@lowers("FILL")
def fill(call: TfliteCall, shape: Operand, value: Operand) -> Term:
    return value.term.reshape().op("Expand", shape.term.cast(np.int64))


@lowers("ZEROS_LIKE")
def zeros_like(call: TfliteCall, x: Operand) -> Operand:
    return x.holding(call.graph.full(call.graph.vector(*x.stored.sizes()), 0, x.dtype).refined(x.stored.shape))


@lowers("RANGE")
def range_of(call: TfliteCall, start: Operand, limit: Operand, delta: Operand) -> Term:
    expect(delta.stored.constant is None or delta.stored.constant.all(), "its step is 0.")
    return call.graph.op("Range", *(x.term.reshape() for x in (start, limit, delta))).refined((None,))


@lowers("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def random(call: TfliteCall, shape: Operand) -> Term:
    seeds = call.options.seed, call.options.seed2
    attributes = {"seed": float(hash(seeds) % (1 << 24))} if any(seeds) else {}
    template = call.graph.full(shape.term.cast(np.int64), 0, call.dtype)
    return template.op("RandomUniformLike" if call.name == "RANDOM_UNIFORM" else "RandomNormalLike", **attributes)


@lowers("DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def move_blocks(call: TfliteCall, x: Operand) -> Result:
    block, to_space = call.options.block_size, call.name == "DEPTH_TO_SPACE"
    expect(x.rank == 4 and 1 <= block < 1 << 16, f"it has blocks of {block} for a tensor of rank {x.rank}.")
    if x.order == channels_first(4) and x.dtype in (np.float32, np.int8, np.uint8):
        return x.holding(x.stored.op("DepthToSpace" if to_space else "SpaceToDepth", blocksize=block))
    n, h, w, c = x.sizes()
    if to_space:
        cells, sizes = x.term.reshape(n, h, w, block, block, c / block**2), (h * block, w * block, c / block**2)
    else:
        cells, sizes = x.term.reshape(n, h / block, block, w / block, block, c), (h / block, w / block, c * block**2)
    return cells.transpose((0, 1, 3, 2, 4, 5)).reshape(n, *sizes)


def _pairs(paddings: Operand, count: int) -> list[tuple[Term, Term]]:
    entries = paddings.term.entries()
    expect(len(entries) == 2 * count, f"it needs {count} pairs of paddings, but has {len(entries)} numbers.")
    expect(all((entry.integer() or 0) >= 0 for entry in entries), "a padding is negative.")
    return list(zip(entries[::2], entries[1::2], strict=True))


def _padded(x: Operand, pairs: Sequence[tuple[Term, Term]], value: Term | None = None, **attributes: str) -> Operand:
    """With real zeros, unless `value` or a mode says otherwise."""
    pairs, graph = x.by_axis(pairs), x.stored.graph
    if value is None and x.is_quantized and not attributes:
        value = graph.constant(x.zero_point, x.dtype)
    pads = graph.vector(*(before for before, _ in pairs), *(after for _, after in pairs))
    sizes = [size + before + after for size, (before, after) in zip(x.stored.sizes(), pairs, strict=True)]
    return x.holding(x.stored.op("Pad", pads, value, **attributes).refined(tuple(size.integer() for size in sizes)))


@lowers("PAD", "PADV2")
def pad(call: TfliteCall, x: Operand, paddings: Operand, value: Operand | None = None) -> Operand:
    return _padded(x, _pairs(paddings, x.rank), None if value is None else value.term.reshape())


@lowers("MIRROR_PAD")
def mirror_pad(call: TfliteCall, x: Operand, paddings: Operand) -> Operand:
    pairs = _pairs(paddings, x.rank)
    if not call.options.symmetric:
        return _padded(x, pairs, mode="reflect")
    y = x.stored
    for axis, (before, after) in enumerate(x.by_axis(pairs)):
        if before.integer() != 0 or after.integer() != 0:
            size = y.size(axis)
            position = call.graph.arange(before + size + after) - before
            y = y.op("Gather", position.op("Max", -1 - position).op("Min", size * 2 - 1 - position), axis=axis)
    return x.holding(y)


def _block_shape(x: Operand, blocks: Operand) -> list[int]:
    sizes = blocks.integers("block shape")
    expect(0 < len(sizes) < x.rank and min(sizes) >= 1, f"it has blocks of {sizes[:8]} for a tensor of rank {x.rank}.")
    if math.prod(sizes) >= 1 << 31:
        raise UnsupportedError("its blocks are too large.")
    return sizes


@lowers("SPACE_TO_BATCH_ND")
def space_to_batch(call: TfliteCall, x: Operand, blocks: Operand, paddings: Operand) -> Term:
    block = _block_shape(x, blocks)
    count, none = len(block), (call.graph.vector(0), call.graph.vector(0))
    padded = _padded(x, [none, *_pairs(paddings, count), *[none] * (x.rank - 1 - count)]).term
    batch, *sizes = padded.sizes()
    outer, rest = [size / step for size, step in zip(sizes, block, strict=False)], sizes[count:]
    cells = padded.reshape(batch, *_interleaved(outer, block), *rest)
    order = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, cells.rank)]
    return cells.transpose(order).reshape(batch * math.prod(block), *outer, *rest)


@lowers("BATCH_TO_SPACE_ND")
def batch_to_space(call: TfliteCall, x: Operand, blocks: Operand, crops: Operand) -> Term:
    block = _block_shape(x, blocks)
    count, (batch, *sizes) = len(block), x.sizes()
    batch /= math.prod(block)
    cells = x.term.reshape(*block, batch, *sizes)
    pairs = [axis for i in range(count) for axis in (count + 1 + i, i)]
    spread = [size * step for size, step in zip(sizes, block, strict=False)]
    y = cells.transpose([count, *pairs, *range(2 * count + 1, cells.rank)]).reshape(batch, *spread, *sizes[count:])
    for axis, (before, after) in enumerate(_pairs(crops, count), start=1):
        y = y.narrow(axis, before, spread[axis - 1] - after)
    return y


def _interleaved(first: Sequence[Term], second: Sequence[int]) -> list[Term | int]:
    pairs: list[tuple[Term | int, ...]] = list(zip(first, second, strict=True))
    return [item for pair in pairs for item in pair]
