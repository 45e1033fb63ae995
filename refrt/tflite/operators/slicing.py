"""Operators that cut a tensor into parts, reverse it, or replace a part of it."""

from collections.abc import Mapping

import numpy as np

from refrt.tflite.call import TfliteCall
from refrt.tflite.graph import END, Term
from refrt.tflite.operand import Operand, checked_axis, expect
from refrt.tflite.operators.registry import Result, lowers


def _sliced(x: Operand, ranges: Mapping[int, tuple[Term | int, Term | int, int]]) -> Operand:
    """`ranges` gives some of the tensor's axes a start, an end and a step."""
    if not ranges:
        return x
    axes, graph = [x.axis(axis) for axis in ranges], x.stored.graph
    starts, ends, steps = (graph.vector(*column) for column in zip(*ranges.values(), strict=True))
    y = x.stored.op("Slice", starts, ends, axes, steps)
    return x.holding(y.refined(tuple(None if axis in axes else size for axis, size in enumerate(x.stored.shape))))


@lowers("SLICE", moves=True)
def slice_of(call: TfliteCall, x: Operand, begin: Operand, size: Operand) -> Operand:
    starts, counts = begin.term.entries(), size.term.entries()
    expect(len(starts) == len(counts) == x.rank, f"it needs a start and a size for each of {x.rank} axes.")
    ranges = {}
    for axis, (start, count) in enumerate(zip(starts, counts, strict=True)):
        first, length, whole = start.integer(), count.integer(), x.shape[axis]
        if first is not None and whole is not None:
            expect(0 <= first <= whole - max(length or 0, 0), f"it reaches beyond axis {axis}, of size {whole}.")
        if first != 0 or length is None or length not in (-1, whole):
            ranges[axis] = (start, (count < 0).where(END, start + count), 1)
    y = _sliced(x, ranges)
    y.stored.refined(tuple(None if (length := count.integer()) == -1 else length for count in x.by_axis(counts)))
    return y


@lowers("STRIDED_SLICE", moves=True)
def strided_slice(call: TfliteCall, x: Operand, begin: Operand, end: Operand, strides: Operand) -> Result:
    """NumPy's indexing. Each entry is a range, an index, a new axis or an ellipsis, as the masks say."""
    options, steps = call.options, strides.integers("strides")
    entries = list(zip(begin.term.entries(), end.term.entries(), steps, strict=True))
    new = [i for i in range(len(entries)) if (options.new_axis_mask & ~options.ellipsis_mask) >> i & 1]
    ranges: dict[int, tuple[Term | int, Term | int, int]] = {}
    indices: dict[int, Term] = {}
    added: list[int] = []
    axis = 0
    for i, (start, stop, step) in enumerate(entries):
        if i in new:
            added.append(axis - len(indices) + len(added))
            continue
        if options.ellipsis_mask >> i & 1:
            axis += max(x.rank - (len(entries) - len(new) - 1), 0)
            continue
        expect(step != 0, "a stride is 0.")
        open_start, open_end = options.begin_mask >> i & 1, options.end_mask >> i & 1
        if options.shrink_axis_mask >> i & 1:
            indices[checked_axis(axis, x.rank)] = call.graph.vector(0) if open_start else start
        elif not (open_start and open_end and step == 1):
            first = call.graph.vector(0 if step > 0 else -1) if open_start else start
            last = first + stop if options.offset else stop
            last = call.graph.vector(END if step > 0 else -END) if open_end else last
            if step < 0 and not open_start:
                # From before the first element nothing is left, but ONNX would start at it.
                last = (first + x.size(axis) < 0).where(0, last)
            ranges[axis] = (first, last, step)
        axis += 1
    y = _sliced(x, ranges)
    for axis, index in reversed(indices.items()):
        y = y.without(y.stored.op("Gather", index.reshape(), axis=y.axis(axis)), [axis])
    return y.term.unsqueeze(*added) if added else y


def _split(call: TfliteCall, x: Operand, axis: int, sizes: Term) -> list[Operand]:
    expect(call.outputs, "it has no output.")
    if len(call.outputs) == 1:
        return [x]
    parts = call.graph.ops("Split", len(call.outputs), x.stored, sizes, axis=x.axis(axis))
    others = tuple(None if held == x.axis(axis) else size for held, size in enumerate(x.stored.shape))
    return [x.holding(part.refined(others)) for part in parts]


@lowers("SPLIT", moves=True)
def split(call: TfliteCall, axis: Operand, x: Operand) -> list[Operand]:
    along, count = axis.integer("axis"), len(call.outputs)
    return _split(call, x, along, call.graph.vector(*[x.size(along) / max(count, 1)] * count))


@lowers("SPLIT_V", moves=True)
def split_v(call: TfliteCall, x: Operand, sizes: Operand, axis: Operand) -> list[Operand]:
    along, given = axis.integer("axis"), sizes.term.cast(np.int64)
    if given.constant is None or (given.constant < 0).any():
        given = (given < 0).where(x.size(along) - given.op("Max", 0).op("ReduceSum"), given)
    return _split(call, x, along, given)


@lowers("UNPACK", moves=True)
def unpack(call: TfliteCall, x: Operand) -> list[Operand]:
    axis = checked_axis(call.options.axis, x.rank)
    parts = _split(call, x, axis, call.graph.vector(*[1] * len(call.outputs)))
    return [x.without(part.stored.squeeze(x.axis(axis)), [axis]) for part in parts]


@lowers("REVERSE_V2", moves=True)
def reverse(call: TfliteCall, x: Operand, axes: Operand) -> Operand:
    return _sliced(x, {checked_axis(axis, x.rank): (-1, -END, -1) for axis in axes.integers("axes")})


@lowers("REVERSE_SEQUENCE")
def reverse_sequence(call: TfliteCall, x: Operand, lengths: Operand) -> Operand:
    leading = [checked_axis(axis, x.rank) for axis in (call.options.batch_axis, call.options.sequence_axis)]
    expect(leading[0] != leading[1], "its batch axis is its sequence axis.")
    layout = (*leading, *(axis for axis in x.layout if axis not in leading))
    y = x.arranged(layout).op("ReverseSequence", lengths.term.cast(np.int64), batch_axis=0, time_axis=1)
    return Operand(y, layout)


@lowers("DYNAMIC_UPDATE_SLICE")
def dynamic_update_slice(call: TfliteCall, x: Operand, update: Operand, starts: Operand) -> Operand:
    """A start that would put the update beyond an end is moved back. No shape depends on it."""
    expect(update.rank == x.rank, "its update differs from its operand in rank.")
    part, begins = update.arranged(x.layout), x.by_axis(starts.term.entries())

    def written(whole: Term, axes: list[int]) -> Term:
        if not axes:
            return part
        axis, count = axes[0], part.size(axes[0])
        positions = call.graph.arange(count) + begins[axis].op("Min", whole.size(axis) - count).op("Max", 0)
        inner = written(whole.op("Gather", positions, axis=axis), axes[1:])
        indices = positions.reshape(-1, *[1] * (x.rank - axis - 1)).op("Expand", call.graph.vector(*inner.sizes()))
        return whole.op("ScatterElements", indices, inner, axis=axis)

    shorter = [axis for axis, size in enumerate(part.shape) if size is None or size != x.stored.shape[axis]]
    return x.holding(written(x.stored, shorter))
