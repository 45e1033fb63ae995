"""Sequences and optionals. Only ConcatFromSequence copies data; an empty optional is None, a full one is its value."""

import itertools

import numpy as np

from refrt import limits
from refrt.errors import InvalidInputError, InvalidModelError
from refrt.ops.checks import ints, normalize_axis, one_of, present, require, scalar, scalar_or
from refrt.ops.registry import op
from refrt.ops.shape import select_along
from refrt.values import dtypes
from refrt.values.arrays import Array, Value, describe, namespace
from refrt.values.sequence import TensorSequence

_VIEW_BYTES = 128
"""About what one item of a sequence costs beside its data."""


@op("SequenceEmpty", since=11, widen=False)
def sequence_empty(*, dtype: int | None) -> TensorSequence:
    return TensorSequence(dtype=dtypes.FLOAT32 if dtype is None else dtypes.from_code(dtype))


@op("SequenceConstruct", since=11, widen=False)
def sequence_construct(*tensors: Array) -> TensorSequence:
    return TensorSequence(tensors)


@op("SequenceLength", since=11, widen=False)
def sequence_length(sequence: TensorSequence) -> Array:
    return np.array(len(sequence), np.int64)


@op("SequenceAt", since=11, host=["position"], widen=False)
def sequence_at(sequence: TensorSequence, position: Array) -> Value:
    return sequence[_index(position, len(sequence), last=len(sequence) - 1)]


@op("SequenceInsert", since=11, host=["position"], widen=False)
def sequence_insert(sequence: TensorSequence, tensor: Array, position: Array | None = None) -> TensorSequence:
    if sequence.dtype is not None and sequence.dtype != tensor.dtype:
        raise InvalidInputError(f"a sequence of {dtypes.display_name(sequence.dtype)} cannot take {describe(tensor)}.")
    index = len(sequence) if position is None else _index(position, len(sequence), last=len(sequence))
    if index == len(sequence):
        return sequence.appended(tensor)
    items = list(sequence)
    items.insert(index, tensor)
    return TensorSequence(items)


@op("SequenceErase", since=11, host=["position"], widen=False)
def sequence_erase(sequence: TensorSequence, position: Array | None = None) -> TensorSequence:
    require(len(sequence), "nothing can be erased from an empty sequence.")
    items = list(sequence)
    del items[-1 if position is None else _index(position, len(items), last=len(items) - 1)]
    return TensorSequence(items, sequence.dtype)


def _index(position: Array, length: int, *, last: int) -> int:
    index: int = scalar(position, "position")
    if not -length <= index <= last:
        raise InvalidInputError(f"position {index} is out of range for a sequence of {length}.")
    return index + length if index < 0 else index


@op("SplitToSequence", since=11, host=["split"], widen=False)
def split_to_sequence(x: Array, split: Array | None = None, *, axis: int, keepdims: int) -> TensorSequence:
    axis = normalize_axis(axis, x.ndim)
    size = x.shape[axis]
    if present(split) and split.ndim > 0:
        lengths = ints(split)
        require(
            min(lengths, default=0) >= 0 and sum(lengths) == size,
            f"the lengths in split must not be negative and must add up to {size}, but are {list(lengths[:16])}.",
        )
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return TensorSequence([select_along(x, axis, slice(start, stop)) for start, stop in bounds], x.dtype)
    chunk = scalar_or(1, split, "split")
    require(chunk > 0, f"a scalar split must be positive, but is {chunk}.")
    limits.check_tensor_size([size // chunk], _VIEW_BYTES)  # An empty tensor may have an axis of any length.
    if not present(split) and not keepdims:
        return TensorSequence([select_along(x, axis, i) for i in range(size)], x.dtype)
    return TensorSequence([select_along(x, axis, slice(i, i + chunk)) for i in range(0, size, chunk)], x.dtype)


@op("ConcatFromSequence", since=11, widen=False)
def concat_from_sequence(sequence: TensorSequence, *, axis: int, new_axis: int) -> Array:
    require(len(sequence), "an empty sequence has no shape to concatenate to.")
    items = list(sequence)
    first, xp = items[0], namespace(items[0])
    axis = normalize_axis(axis, first.ndim + one_of("new_axis", new_axis, (0, 1)))

    def fixed_sizes(x: Array) -> tuple[int, ...]:
        return x.shape if new_axis else (x.ndim, *x.shape[:axis], *x.shape[axis + 1 :])

    expected = fixed_sizes(first)
    for position, item in enumerate(items):
        if fixed_sizes(item) != expected:
            raise InvalidInputError(f"item {position} is {describe(item)}, which does not fit {describe(first)}.")
    limits.check_tensor_size([sum(item.size for item in items)], first.dtype.itemsize)
    return xp.stack(items, axis) if new_axis else xp.concatenate(items, axis)


@op("Optional", since=15, widen=False)
def optional(value: Value = None, *, type: object) -> Value:
    if value is None and type is None:
        raise InvalidModelError('it needs an input, or else the attribute "type".')
    return value


@op("OptionalHasElement", since=15, widen=False)
def optional_has_element(value: Value = None) -> Array:
    return np.array(value is not None)


@op("OptionalGetElement", since=15, widen=False)
def optional_get_element(value: Value) -> Value:
    require(value is not None, "the optional is empty.\nCheck it with OptionalHasElement first.")
    return value
