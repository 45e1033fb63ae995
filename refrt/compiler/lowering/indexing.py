"""Picking elements by indices. If one is out of range, the reference kernels take the run and say what is wrong."""

from collections.abc import Sequence

from refrt.compiler.ir.assembly import Symbolic, sizes_in
from refrt.compiler.ir.sizes import Dim, Dims, Shape, pinned, product
from refrt.compiler.ir.tensors import (
    Constant,
    Source,
    Take,
    Tensor,
    need,
    scalar_of,
    where,
)
from refrt.compiler.ir.views import View
from refrt.compiler.lowering.table import axis_of, lowers_movement
from refrt.values import dtypes


def checked(x: Tensor, least: Dim, most: Dim) -> Tensor:
    """Integers that must lie in a range, as int64. A kernel reports any other."""
    need(x.dtype.kind in "iu", "a count is no integer")
    wide = x.cast(dtypes.INT64)
    outside = (wide < scalar_of(least)).apply("or", wide > scalar_of(most))
    return wide.apply("unless", outside)


def rows_of(table: Tensor, ids: Tensor, shape: Shape, axis: int) -> Tensor:
    """Rows of a matrix, which run along `axis` of `shape`. The ids broadcast to it, and none may be negative."""
    need(table.rank == 2 and ids.dtype.kind in "iu", "it needs a matrix and integer ids")
    ids = ids.broadcast_to(shape).cast(dtypes.INT64)  # In the full shape, the check joins the kernel that reads.
    beyond = where(ids < 0, scalar_of(table.shape[0]), ids)
    result = Take(table, {0: beyond}, [1 if other == axis else None for other in range(len(shape))], shape)
    need(not result.is_empty, "ids would go unchecked")
    return result


def positions(size: Dim, axis: int, rank: int, start: Dim = 0) -> Tensor:
    """start, start + 1, ... along one axis, ready to broadcast."""
    return Source(View(None, dtypes.INT64, (size, *[1] * (rank - axis - 1)), (1, *[0] * (rank - axis - 1)), start))


def along(x: Tensor, axis: int, rank: int) -> Tensor:
    """`x` with its first axis at `axis`, ready to broadcast to that rank."""
    return x.reshape([*x.shape, *[1] * (rank - axis - x.rank)])


def take(table: Tensor, indices: dict[int, Tensor], kept: Sequence[int | None], shape: Dims) -> Tensor:
    result = Take(table, indices, kept, tuple(shape))
    need(not result.is_empty or all(index.is_empty for index in indices.values()), "indices would go unchecked")
    return result


@lowers_movement("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = axis_of(axis, x.rank)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if isinstance(indices, Constant | Symbolic) and product(indices.shape) == 1:
        (index,) = sizes_in(indices).flat
        need(-x.shape[axis] <= index < x.shape[axis], "an index is out of range")
        return x.slice(axis, index + x.shape[axis] if index < 0 else index, 1).reshape(shape)
    kept = [*range(axis), *[None] * indices.rank, *range(axis + 1, x.rank)]
    return take(x, {axis: along(indices, axis, len(shape))}, kept, shape)


@lowers_movement("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = axis_of(axis, x.rank)
    others = [other for other in range(x.rank) if other != axis]
    need(indices.rank == x.rank and all(indices.shape[a] <= x.shape[a] for a in others), "the indices do not fit")
    return take(x, {axis: indices}, [a if a != axis else None for a in range(x.rank)], indices.shape)


@lowers_movement("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    *points, length = indices.shape
    end = batch_dims + pinned(length)
    need(0 <= batch_dims < end <= x.rank and batch_dims < indices.rank, "the indices do not fit")
    need(indices.shape[:batch_dims] == x.shape[:batch_dims], "the batch axes differ")
    shape = (*points, *x.shape[end:])
    columns = {
        axis: along(indices.slice(len(points), axis - batch_dims, 1).reshape(points), 0, len(shape))
        for axis in range(batch_dims, end)
    }
    return take(x, columns, [*range(batch_dims), *[None] * (len(points) - batch_dims), *range(end, x.rank)], shape)
