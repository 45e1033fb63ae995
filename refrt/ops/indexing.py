"""Operators that pick elements out of a tensor."""

from collections.abc import Sequence

import numpy as np

from refrt import limits
from refrt.errors import InvalidModelError
from refrt.ops.checks import as_list, ints, normalize_axes, normalize_axis, require
from refrt.ops.data_checks import check_indices, require_within
from refrt.ops.operands import blank
from refrt.ops.registry import op
from refrt.ops.shape import along, select, select_along, without
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace


@op("Slice", host=["starts", "ends", "axes", "steps"], widen=False)
def slice_tensor(
    x: Array,
    starts: Array | Sequence[int],
    ends: Array | Sequence[int],
    axes: Array | Sequence[int] | None = None,
    steps: Array | Sequence[int] | None = None,
) -> Array:
    starts, ends = ints(starts), ints(ends)
    axes = normalize_axes(range(len(starts)) if axes is None else ints(axes), x.ndim)
    steps = (1,) * len(starts) if steps is None else ints(steps)
    require(len(starts) == len(ends) == len(axes) == len(steps), "starts, ends, axes and steps differ in length.")
    require(0 not in steps, "a step is 0.")
    window = [slice(None)] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        # Python clamps as the spec does, except that a backward slice from before the first element is empty.
        window[axis] = slice(max(start, -x.shape[axis]), end, step)
    return select(x, *window)


@op("Gather", widen=False)
def gather(x: Array, indices: Array, *, axis: int) -> Array:
    axis = normalize_axis(axis, x.ndim)
    check_indices(indices, x.shape[axis], axis)
    if indices.size > x.shape[axis]:
        limits.check_tensor_size(indices.shape + without(x.shape, axis), x.itemsize)
    # Not `take`, which first copies the whole of a table that is strided or unaligned.
    return select_along(x, axis, indices)


def element_coordinates(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """For each entry of `indices`, its own position with that on `axis` replaced by its value."""
    axis = normalize_axis(axis, x.ndim)
    require(indices.ndim == x.ndim, f"indices has rank {indices.ndim}, but the data has rank {x.ndim}.")
    require(
        all(used <= size for used, size in zip(without(indices.shape, axis), without(x.shape, axis), strict=True)),
        f"indices of shape {list(indices.shape)} may exceed the data's shape {list(x.shape)} on axis {axis} only.",
    )
    check_indices(indices, x.shape[axis], axis)
    xp = namespace(x)
    return tuple(indices if i == axis else along(xp.arange(size), i, x.ndim) for i, size in enumerate(indices.shape))


def tuple_coordinates(x: Array, indices: Array, first_axis: int = 0) -> tuple[Array, ...]:
    """The index tuples along the last axis of `indices`, as one array for each axis of `x` that they address."""
    require(indices.ndim >= 1, "indices must have rank 1 or more.")
    depth, available = indices.shape[-1], x.ndim - first_axis
    require(depth <= available, f"each index tuple has {depth} entries, but the data has {available} axes for them.")
    coordinates = tuple(indices[..., i] for i in range(depth))
    for axis, coordinate in enumerate(coordinates, first_axis):
        check_indices(coordinate, x.shape[axis], axis)
    return coordinates


@op("GatherElements", widen=False)
def gather_elements(x: Array, indices: Array, *, axis: int) -> Array:
    return x[element_coordinates(x, indices, axis)]


@op("GatherND", widen=False)
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    require(
        0 <= batch_dims < min(x.ndim, indices.ndim),
        f"batch_dims is {batch_dims}, but must be 0 or more, and below the ranks {x.ndim} and {indices.ndim}.",
    )
    batch = x.shape[:batch_dims]
    require(indices.shape[:batch_dims] == batch, f"indices must begin with the data's batch shape {list(batch)}.")
    require(indices.shape[-1] >= 1, "the index tuples are empty.")
    coordinates = tuple_coordinates(x, indices, batch_dims)
    limits.check_tensor_size(indices.shape[:-1] + x.shape[batch_dims + len(coordinates) :], x.itemsize)
    samples = [along(namespace(x).arange(size), i, indices.ndim - 1) for i, size in enumerate(batch)]
    return select(x, *samples, *coordinates)


@op("Compress", host=["condition"], widen=False)
def compress(x: Array, condition: Array, *, axis: int | None) -> Array:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, normalize_axis(axis, x.ndim))
    chosen = np.flatnonzero(as_list("condition", condition))
    check_indices(chosen, x.shape[axis], axis)
    return select_along(x, axis, namespace(x).asarray(chosen))


@op("NonZero")
def non_zero(x: Array) -> Array:
    xp = namespace(x)
    present = x != blank(x.dtype)
    if x.ndim == 0:
        return xp.empty((0, int(present)), dtypes.INT64)
    return xp.stack(xp.nonzero(present))


@op("ReverseSequence", widen=False)
def reverse_sequence(x: Array, sequence_lens: Array, *, batch_axis: int, time_axis: int) -> Array:
    if {batch_axis, time_axis} != {0, 1}:
        raise InvalidModelError(f"batch_axis and time_axis are {batch_axis} and {time_axis}; one must be 0, one 1.")
    require(x.ndim >= 2, f"the input needs a batch axis and a time axis, but has shape {list(x.shape)}.")
    xp, batch, duration = namespace(x), x.shape[batch_axis], x.shape[time_axis]
    require(sequence_lens.shape == (batch,), f"sequence_lens must have shape [{batch}].")
    require_within(sequence_lens, 0, duration, "the sequence length")
    lengths, samples = along(sequence_lens, batch_axis, 2), along(xp.arange(batch), batch_axis, 2)
    times = along(xp.arange(duration), time_axis, 2)
    sources = xp.where(times < lengths, lengths - 1 - times, times)
    return x[sources, samples] if time_axis == 0 else x[samples, sources]
