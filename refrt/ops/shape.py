"""Operators that read a shape, or rearrange, join and split tensors without looking at their values."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refrt import limits
from refrt.errors import InvalidInputError, InvalidModelError
from refrt.ops.broadcasting import broadcast_shape
from refrt.ops.checks import ints, normalize_axes, normalize_axis, one_of, per_axis, require, scalar, whole
from refrt.ops.registry import op
from refrt.values import dtypes
from refrt.values.arrays import Array, Value, namespace
from refrt.values.dtypes import DType


def along(vector: Array, axis: int, rank: int) -> Array:
    """`vector`, shaped to broadcast along one axis of a tensor of that rank."""
    return vector.reshape([vector.size if i == axis else 1 for i in range(rank)])


def without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return shape[:axis] + shape[axis + 1 :]


def select(x: Array, *index: Any) -> Array:
    """`x[index]`, which stays an array where NumPy would give a bare element."""
    return x[(*index, ...)]


def select_along(x: Array, axis: int, index: Any) -> Array:
    """`select` on one axis."""
    return select(x, *[slice(None)] * axis, index)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def checked_shape(shape: Array | Sequence[int], dtype: DType) -> tuple[int, ...]:
    """The shape of a new tensor, read from an input or an attribute."""
    sizes = per_axis(shape, "the shape")
    require(min(sizes, default=0) >= 0, f"the shape {list(sizes)} has a negative dimension.")
    limits.check_tensor_size(sizes, dtype.itemsize)
    return sizes


@op("Identity", widen=False)
def identity(x: Value) -> Value:
    return x


@op("Shape", widen=False)
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], dtypes.INT64)


@op("Size", widen=False)
def size_of(x: Array) -> Array:
    return np.array(x.size, dtypes.INT64)


@op("Reshape", host=["shape"], widen=False)
def reshape(x: Array, shape: Array | Sequence[int] | None = None, *, allowzero: int = 0) -> Array:
    if shape is None:
        raise InvalidModelError('its attribute "shape" is missing.')
    sizes = wanted = per_axis(shape, "the shape")
    if 0 in wanted and not allowzero:
        require(0 not in wanted[x.ndim :], f"a 0 in the shape {list(wanted)} copies an axis that the input lacks.")
        sizes = tuple(x.shape[axis] if size == 0 else size for axis, size in enumerate(wanted))
    if sizes.count(-1) == 1 and (known := -math.prod(sizes)) > 0:
        sizes = tuple(x.size // known if size == -1 else size for size in sizes)
    if math.prod(sizes) != x.size or min(sizes, default=0) < 0:
        raise InvalidInputError(f"a tensor of shape {list(x.shape)} cannot take the shape {list(wanted)}.")
    return x.reshape(sizes)


@op("Flatten", widen=False)
def flatten(x: Array, *, axis: int) -> Array:
    require(-x.ndim <= axis <= x.ndim, f"axis {axis} is out of range for rank {x.ndim}.")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", host=["axes"], widen=False)
def squeeze(x: Array, axes: Array | Sequence[int] | None = None) -> Array:
    if axes is None:
        return x.squeeze()
    chosen = {normalize_axis(axis, x.ndim) for axis in ints(axes)}
    for axis in chosen:
        require(x.shape[axis] == 1, f"axis {axis} has size {x.shape[axis]}, but only size 1 can be squeezed.")
    return x.squeeze(tuple(chosen))


@op("Unsqueeze", host=["axes"], widen=False)
def unsqueeze(x: Array, axes: Array | Sequence[int]) -> Array:
    sizes, added = list(x.shape), per_axis(axes, "axes")
    for axis in sorted(normalize_axes(added, x.ndim + len(added))):
        sizes.insert(axis, 1)
    return x.reshape(sizes)


@op("Transpose", widen=False)
def transpose(x: Array, *, perm: Sequence[int] | None) -> Array:
    if perm is None:
        return x.T
    require(sorted(perm) == list(range(x.ndim)), f"perm {list(perm)} is no permutation of {x.ndim} axes.")
    return x.transpose(perm)


@op("Expand", host=["shape"], widen=False)
def expand(x: Array, shape: Array) -> Array:
    sizes = checked_shape(shape, x.dtype)
    return namespace(x).broadcast_to(x, checked_shape(broadcast_shape(x.shape, sizes), x.dtype))


@op("Tile", since=6, host=["repeats"], widen=False)
def tile(x: Array, repeats: Array | Sequence[int]) -> Array:
    counts = per_axis(repeats, "repeats")
    require(
        len(counts) == x.ndim and min(counts, default=0) >= 0,
        f"repeats is {list(counts)}, but must hold a count of 0 or more for each of {x.ndim} axes.",
    )
    sizes = checked_shape([size * count for size, count in zip(x.shape, counts, strict=True)], x.dtype)
    return namespace(x).empty(sizes, x.dtype) if 0 in sizes else namespace(x).tile(x, counts)


@op("Tile", until=5, host=["tiles", "axis"], widen=False)
def tile_one_axis(x: Array, tiles: Array, axis: Array) -> Array:
    repeats = [1] * x.ndim
    repeats[normalize_axis(whole(scalar(axis, "axis"), "axis"), x.ndim)] = whole(scalar(tiles, "tiles"), "tiles")
    return tile(x, repeats)


@op("Concat", widen=False)
def concat(*inputs: Array, axis: int = 1) -> Array:
    """An input of size 0 on the axis adds nothing, whatever its other sizes: decoders are fed such a first cache."""
    rank = inputs[0].ndim
    axis = normalize_axis(axis, rank)
    parts = [x for x in inputs if x.ndim != rank or x.shape[axis]] or inputs[:1]
    others = without(parts[0].shape, axis)
    for x in parts:
        if x.ndim != rank or without(x.shape, axis) != others:
            shown = " and ".join(dict.fromkeys(str(list(x.shape)) for x in inputs))
            raise InvalidInputError(f"the shapes {shown} may differ on axis {axis} only.")
    return namespace(*parts).concatenate(parts, axis)


@op("Split", since=2, host=["split"], widen=False)
def split_tensor(
    x: Array,
    split: Array | Sequence[int] | None = None,
    *,
    axis: int,
    num_outputs: int | None = None,
    output_count: int,
) -> tuple[Array, ...]:
    axis = normalize_axis(axis, x.ndim)
    length, sizes = x.shape[axis], () if split is None else ints(split)
    if sizes and num_outputs is not None:
        raise InvalidModelError('it takes either the input "split" or the attribute "num_outputs", and not both.')
    if num_outputs not in (None, output_count):
        raise InvalidModelError(f'its attribute "num_outputs" is {num_outputs}, but it has {output_count} outputs.')
    if sizes:
        require(len(sizes) == output_count, f"split lists {len(sizes)} sizes for {output_count} outputs.")
        require(
            min(sizes) >= 0 and sum(sizes) == length, f"the sizes {list(sizes)} do not divide up {length} elements."
        )
    else:
        require(num_outputs or length % output_count == 0, f"{length} elements make no {output_count} equal parts.")
        sizes = (ceil_div(length, output_count),) * output_count
    edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return tuple(select_along(x, axis, slice(start, end)) for start, end in edges)


@op("Split", until=1, host=["lengths"], widen=False)
def split_first_version(
    x: Array, lengths: Array | None = None, *, axis: int = 0, split: Sequence[int] | None, output_count: int
) -> tuple[Array, ...]:
    """Opset 1 has both an input and an attribute for the sizes."""
    if lengths is not None:
        split = [whole(length, "a size in split") for length in lengths.reshape(-1).tolist()]
    return split_tensor(x, split, axis=axis, output_count=output_count)


def _check_blocks(x: Array, blocksize: int, mode: str) -> None:
    one_of("mode", mode, ("DCR", "CRD"))
    if blocksize < 1:
        raise InvalidModelError(f'its attribute "blocksize" is {blocksize}, but must be positive.')
    require(x.ndim == 4, f"the input must have the four axes [N, C, H, W], but has shape {list(x.shape)}.")


@op("DepthToSpace", widen=False)
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    _check_blocks(x, blocksize, mode)
    batch, depth, height, width = x.shape
    channels, rest = divmod(depth, blocksize**2)
    require(rest == 0, f"{depth} channels do not fill blocks of {blocksize} by {blocksize}.")
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, channels, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, channels, height * blocksize, width * blocksize)


@op("SpaceToDepth", widen=False)
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    _check_blocks(x, blocksize, mode)
    batch, channels, height, width = x.shape
    require(
        height % blocksize == width % blocksize == 0,
        f"an image of {height} by {width} does not divide into blocks of {blocksize} by {blocksize}.",
    )
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(order).reshape(batch, channels * blocksize**2, rows, columns)
