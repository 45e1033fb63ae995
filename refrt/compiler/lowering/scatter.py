"""Operators that write updates into a copy of a tensor, which is how exporters spell assignment to a slice."""

import functools
from collections.abc import Sequence

import onnx_ir as ir

from refrt.compiler.ir.anchors import Scattered
from refrt.compiler.ir.sizes import pinned, product
from refrt.compiler.ir.tensors import HALVES, Tensor, need
from refrt.compiler.lowering.indexing import checked, positions
from refrt.compiler.lowering.table import ANY, NUMBERS, Attributes, axis_of, lowers
from refrt.model import graphs
from refrt.ops.sums import FLOAT32_TERMS
from refrt.values.dtypes import FLOAT32, FLOAT64

_REDUCTIONS = ("add", "mul", "max", "min")


def _scatter(
    x: Tensor, updates: Tensor, indices: dict[int, Tensor], kept: Sequence[int | None], reduction: str
) -> Tensor:
    if updates.is_empty:
        need(all(index.is_empty for index in indices.values()), "indices would go unchecked")
        return x
    if reduction in ("add", "mul"):
        colliding = product([size for axis, size in zip(kept, updates.shape, strict=True) if axis is None])
        x = x.cast(FLOAT64) if x.dtype == FLOAT32 and colliding > FLOAT32_TERMS else x
    return Scattered(x, updates, indices, kept, None if reduction == "none" else reduction)


def _reduces_oddly(node: ir.Node, attributes: Attributes) -> str | None:
    reduction, dtype = attributes.get("reduction", "none"), graphs.dtype_of(node.inputs[0])
    plain = reduction == "none" or (reduction in _REDUCTIONS and dtype in NUMBERS - HALVES)
    return None if plain else "it has no kernel for this reduction of this type"


_scatters = functools.partial(lowers, types=ANY, widen=False, declines=_reduces_oddly)


@_scatters("ScatterElements", "Scatter")
def scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none") -> Tensor:
    axis = axis_of(axis, x.rank)
    kept = [other if other != axis else None for other in range(x.rank)]
    need(indices.rank == x.rank and updates.shape == indices.shape, "the updates do not fit")
    need(all(other is None or indices.shape[other] <= x.shape[other] for other in kept), "the indices do not fit")
    return _scatter(x, updates, {axis: indices}, kept, reduction)


@_scatters("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    *points, length = indices.shape
    depth = pinned(length)
    need(0 < depth <= x.rank and updates.shape == (*points, *x.shape[depth:]), "the updates do not fit")
    shape = [*points, *[1] * (x.rank - depth)]
    columns = {axis: indices.slice(len(points), axis, 1).reshape(shape) for axis in range(depth)}
    return _scatter(x, updates, columns, [*[None] * len(points), *range(depth, x.rank)], reduction)


def cache_update(cache: Tensor, update: Tensor, axis: int, places: Tensor) -> Tensor:
    """Writing it twice gives what writing it once does, so the reference kernels can take over a run half done."""
    kept = [other if other != axis else None for other in range(cache.rank)]
    updated = Scattered(cache, update, {axis: places}, kept, None)
    updated.may_overwrite = True
    return updated


def _wraps(node: ir.Node, attributes: Attributes) -> str | None:
    return None if attributes["mode"] == "linear" else "its mode is not linear"


@lowers("TensorScatter", types=ANY, widen=False, declines=_wraps)
def tensor_scatter(cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int, mode: str) -> Tensor:
    axis = axis_of(axis, cache.rank)
    kept = [other if other != axis else None for other in range(cache.rank)]
    need(axis and update.rank == cache.rank and update.shape[axis] <= cache.shape[axis], "the update does not fit")
    need(all(other is None or update.shape[other] == cache.shape[other] for other in kept), "the update does not fit")
    need(not update.is_empty and (starts is None or starts.shape == cache.shape[:1]), "write_indices does not fit")
    places = positions(update.shape[axis], axis, cache.rank)
    if starts is not None:
        first = checked(starts, 0, cache.shape[axis] - update.shape[axis])
        places = places + first.reshape([*first.shape, *[1] * (cache.rank - 1)])
    return cache_update(cache, update, axis, places)
