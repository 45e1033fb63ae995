"""Operators that write updates into a copy of a tensor, which is how exporters spell assignment to a slice."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from refrt.model import graphs
from refrt.ops.sums import FLOAT32_TERMS
from refrt.providers.jit.kernels.elementwise import launch_copy, launch_elementwise
from refrt.providers.jit.kernels.formula import Sink
from refrt.providers.jit.kernels.scatter import launch_scatter
from refrt.providers.jit.lowering.indexing import checked, positions
from refrt.providers.jit.lowering.table import ANY, NUMBERS, Attributes, axis_of, lowers
from refrt.providers.jit.tracing.scheduler import Scheduler
from refrt.providers.jit.tracing.sizes import pinned, product
from refrt.providers.jit.tracing.tensors import Anchor, Tensor, need
from refrt.values.dtypes import FLOAT16, FLOAT32, FLOAT64, INT64

_REDUCTIONS = ("add", "mul", "max", "min")


class _Scattered(Anchor):
    """The inverse of `Take`: `indices` and `kept` say, in the same way, where in `x` each update goes."""

    def __init__(
        self, x: Tensor, updates: Tensor, indices: dict[int, Tensor], kept: Sequence[int | None], op: str | None
    ) -> None:
        need(not x.is_empty, "the data is empty")
        super().__init__(x.shape, x.dtype, [x, updates, *(index.cast(INT64) for index in indices.values())], x.order)
        self._axes, self._kept, self._op = list(indices), kept, op

    def emit(self, scheduler: Scheduler, sink: Sink) -> None:
        commands, (x, updates, *indices) = scheduler.commands, map(scheduler.view, self.inputs)
        is_plain = len(sink.formula) == 1
        whole = sink.out if is_plain else commands.allocate(self.dtype, self.shape, self.order)
        launch_copy(commands, x, whole)
        strides = tuple(0 if axis is None else whole.strides[axis] for axis in self._kept)
        axes = [(whole.shape[axis], whole.strides[axis]) for axis in self._axes]
        target = replace(whole, shape=updates.shape, strides=strides)
        launch_scatter(commands, [view.broadcast(updates.shape) for view in indices], axes, updates, target, self._op)
        if not is_plain:  # Values are final only once all updates are in.
            launch_elementwise(commands, Sink(sink.reading_given(), (*sink.operands, whole), sink.out))


def _scatter(
    x: Tensor, updates: Tensor, indices: dict[int, Tensor], kept: Sequence[int | None], reduction: str
) -> Tensor:
    if updates.is_empty:
        need(all(index.is_empty for index in indices.values()), "indices would go unchecked")
        return x
    if reduction in ("add", "mul"):
        colliding = product([size for axis, size in zip(kept, updates.shape, strict=True) if axis is None])
        x = x.cast(FLOAT64) if x.dtype == FLOAT32 and colliding > FLOAT32_TERMS else x
    return _Scattered(x, updates, indices, kept, None if reduction == "none" else reduction)


def _reduces_oddly(node: ir.Node, attributes: Attributes) -> str | None:
    reduction, dtype = attributes.get("reduction", "none"), graphs.dtype_of(node.inputs[0])
    plain = reduction == "none" or (reduction in _REDUCTIONS and dtype in NUMBERS - {FLOAT16})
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
    return _scatter(cache, update, {axis: places}, kept, "none")
