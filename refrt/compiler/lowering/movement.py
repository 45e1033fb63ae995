"""Operators that make or rearrange elements without arithmetic. Most give only another view."""

import itertools
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from refrt.compiler.ir.assembly import concatenate, from_sizes, sizes_in
from refrt.compiler.ir.sizes import Dims, brief, ceil_div, pinned, product, same
from refrt.compiler.ir.tensors import (
    Constant,
    Source,
    Tensor,
    broadcast_shapes,
    extent,
    need,
    scalar_of,
    where,
)
from refrt.compiler.ir.views import View
from refrt.compiler.lowering.indexing import positions
from refrt.compiler.lowering.table import Attributes, Site, axes_of, axis_of, lowers, lowers_movement
from refrt.compiler.shape_arithmetic import MAX_ELEMENTS, bounds_a_range
from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.arrays import Array

_MAX_STEP = 2**24  # Times a stride, it still fits 64 bits.


def _vector(sizes: Dims) -> Tensor:
    elements = np.empty(len(sizes), object)
    elements[:] = sizes
    return from_sizes(elements, dtypes.INT64)


@lowers_movement("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return _vector(x.shape[start:end])


@lowers_movement("Size")
def size_of(x: Tensor) -> Tensor:
    return from_sizes(sizes_in(_vector([product(x.shape)])).reshape(()), dtypes.INT64)


@lowers_movement("Reshape", since=5, sizes=["shape"])
def reshape(x: Tensor, shape: Dims, *, allowzero: int = 0) -> Tensor:
    sizes = [x.shape[axis] if not allowzero and size == 0 else size for axis, size in enumerate(shape)]
    free = [axis for axis, size in enumerate(sizes) if size == -1]
    if free:
        sizes[free[0]] = 1
        sizes[free[0]] = product(x.shape) // product(sizes)
    need(product(sizes) == product(x.shape), "the shape has another number of elements")
    return x.reshape([extent(size) for size in sizes])


@lowers_movement("Flatten")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return x.reshape((product(x.shape[:axis]), product(x.shape[axis:])))


@lowers_movement("Squeeze", sizes=["axes"])
def squeeze(x: Tensor, axes: Dims | None = None) -> Tensor:
    need(axes is None or len(axes), "the list of axes is empty")
    gone = [axis for axis, size in enumerate(x.shape) if size == 1] if axes is None else axes_of(axes, x.rank)
    need(all(x.shape[axis] == 1 for axis in gone), "an axis has more than one element")
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in gone])


@lowers_movement("Unsqueeze", sizes=["axes"])
def unsqueeze(x: Tensor, axes: Dims) -> Tensor:
    shape = list(x.shape)
    for axis in sorted(axes_of(axes, x.rank + len(axes))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@lowers_movement("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None) -> Tensor:
    perm = range(x.rank)[::-1] if perm is None else perm
    need(sorted(perm) == list(range(x.rank)), "perm is no permutation of the axes")
    return x.transpose(perm)


@lowers_movement("Expand", sizes=["shape"])
def expand(x: Tensor, shape: Dims) -> Tensor:
    return x.broadcast_to(broadcast_shapes(x.shape, tuple(map(extent, shape))))


@lowers_movement("Tile", since=6, sizes=["repeats"])
def tile(x: Tensor, repeats: Dims) -> Tensor:
    pairs = list(zip(map(extent, repeats), x.shape, strict=True))
    spread = x.reshape([size for _, own in pairs for size in (1, own)])
    return spread.broadcast_to(tuple(size for pair in pairs for size in pair)).reshape([a * b for a, b in pairs])


@lowers_movement("ConstantOfShape", sizes=["shape"])
def constant_of_shape(shape: Dims, *, value: Array | None) -> Tensor:
    element = np.zeros((), np.float32) if value is None else value.reshape(())
    sizes = tuple(map(extent, shape))
    if len(sizes) <= 1 and all(
        isinstance(size, int) and size <= MAX_ELEMENTS for size in sizes
    ):  # It may become a shape.
        return Constant.of(np.full(tuple(map(pinned, sizes)), element))
    return Constant.of(element).broadcast_to(sizes)


def _has_fractions(node: ir.Node, attributes: Attributes) -> str | None:
    def is_whole(value: ir.Value | None) -> bool:
        known = graphs.constant(value)
        if known is None:
            return value is not None and bounds_a_range(value.producer())
        return bool((known % 1 == 0).all())

    plain = graphs.dtype_of(node.inputs[0]) != dtypes.FLOAT32 or all(map(is_whole, node.inputs))
    return None if plain else "its bounds may be no whole numbers"


@lowers(
    "Range",
    types={dtypes.INT32, dtypes.INT64, dtypes.FLOAT32},
    sizes=["start", "limit", "delta"],
    declines=_has_fractions,
)
def range_of(start: Dims, limit: Dims, delta: Dims, *, stash_type: int = 1, site: Site) -> Tensor:
    """`stash_type` concerns only narrow floats."""
    if graphs.dtype_of(site.node.outputs[0]) == dtypes.FLOAT32:
        start, limit, delta = ([int(n) if isinstance(n, float) else n for n in part] for part in (start, limit, delta))
        need(all(-(2**23) <= n <= 2**23 for n in (*start, *limit)), "a bound is too large to be exact")
    (first,), (end,), (step,) = start, limit, map(pinned, delta)
    count = ceil_div(end - first, step) if step > 0 else ceil_div(first - end, -step)
    return Source(View(None, dtypes.INT64, (count if count > 0 else 0,), (step,), first))


@lowers_movement("Slice", sizes=["starts", "ends", "axes", "steps"])
def slice_tensor(x: Tensor, starts: Dims, ends: Dims, axes: Dims | None = None, steps: Dims | None = None) -> Tensor:
    chosen = axes_of(range(len(starts)) if axes is None else axes, x.rank)
    strides = [1] * len(starts) if steps is None else list(map(pinned, steps))
    need(all(0 < abs(step) <= _MAX_STEP for step in strides), "a step is 0, or huge")
    for axis, start, end, step in zip(chosen, starts, ends, strides, strict=True):
        size = x.shape[axis]
        start, end = (edge + size if edge < 0 else edge for edge in (start, end))
        if step > 0:
            start, end = (min(max(edge, 0), size) for edge in (start, end))
        else:
            start, end = min(max(start, 0), size - 1), min(max(end, -1), size - 1)
        count = ceil_div(end - start, step) if step > 0 else ceil_div(start - end, -step)
        x = x.slice(axis, start, count if count > 0 else 0, 1 if same(count, 1) else step)
    return x


@lowers_movement("Split", since=2, sizes=["split"])
def split_tensor(
    x: Tensor, split: Dims | None = None, *, axis: int, num_outputs: int | None = None, site: Site
) -> tuple[Tensor, ...]:
    axis, count = axis_of(axis, x.rank), len(site.node.outputs)
    size = x.shape[axis]
    need(not split or num_outputs is None, "it has both split and num_outputs")
    need(num_outputs in (None, count), "num_outputs differs from the number of outputs")
    if not split:
        share = ceil_div(size, count)
        split = [share] * (count - 1) + [share if num_outputs is None else size - share * (count - 1)]
    *starts, end = itertools.accumulate([0, *split], lambda start, length: brief(start + length))
    need(len(split) == count and end == size, "the parts do not add up")
    return tuple(x.slice(axis, start, extent(length)) for start, length in zip(starts, split, strict=True))


@lowers_movement("Concat", since=4)
def concat(*parts: Tensor, axis: int) -> Tensor:
    """A part of size 0 on the axis adds nothing, whatever its other sizes."""
    need(all(part.rank == parts[0].rank for part in parts), "the parts differ in rank")
    axis = axis_of(axis, parts[0].rank)
    return concatenate([part for part in parts if not same(part.shape[axis], 0)] or parts[:1], axis)


@lowers_movement("Trilu", domain="com.microsoft", sizes=["k"])
@lowers_movement("Trilu", sizes=["k"])
def trilu(x: Tensor, k: Dims | None = None, *, upper: int) -> Tensor:
    need(x.rank >= 2, "it needs a matrix")
    (shift,) = k or [0]
    rows, columns = x.shape[-2:]
    diagonal = positions(columns, 1, 2) - positions(rows, 0, 2)
    return where(diagonal < scalar_of(shift) if upper else diagonal > scalar_of(shift), 0, x)


@lowers_movement("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    need(blocksize > 0 and channels % blocksize**2 == 0 and mode in ("DCR", "CRD"), "the blocks do not fit")
    depth, block = channels // blocksize**2, (blocksize, blocksize)
    if mode == "DCR":
        blocks = x.reshape((batch, *block, depth, height, width)).transpose([0, 3, 4, 1, 5, 2])
    else:
        blocks = x.reshape((batch, depth, *block, height, width)).transpose([0, 1, 4, 2, 5, 3])
    return blocks.reshape((batch, depth, height * blocksize, width * blocksize))


@lowers_movement("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    need(blocksize > 0 and height % blocksize == width % blocksize == 0 and mode in ("DCR", "CRD"), "odd blocks")
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape((batch, channels, rows, blocksize, columns, blocksize))
    depth = (3, 5, 1) if mode == "DCR" else (1, 3, 5)
    # The copy that this reshape makes is channels-last, as the convolution after it wants.
    pixels = blocks.transpose([0, 2, 4, *depth]).reshape((batch, rows, columns, channels * blocksize**2))
    return pixels.transpose([0, 3, 1, 2])
