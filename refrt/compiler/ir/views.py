"""Strided views of buffers. Transposing, slicing, broadcasting and most reshaping only make a new view."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from refrt.compiler.ir.sizes import Dim, Shape, brief, matches, product, same, typical
from refrt.values.arrays import Array
from refrt.values.dtypes import DType


@dataclass(eq=False)
class Buffer:
    """Memory in the arena, unless it is a constant `array`, or the run's input or output number `external`."""

    size: Dim = 0
    array: Array | None = None
    external: int | None = None
    overread: bool = False
    """Whether a kernel reads a few bytes past its end, which is safe only in the arena."""
    is_fixed: bool = False
    """Whether a recording holds its address. It then stays in the arena, ahead of the buffers that may grow."""


@dataclass(frozen=True, eq=False)
class View:
    """Strides and offset count elements. Without a buffer, an element's value is its own offset, as for Range."""

    buffer: Buffer | None
    dtype: DType
    shape: Shape
    strides: Shape
    offset: Dim = 0

    @property
    def rank(self) -> int:
        return len(self.shape)

    def permuted(self, axes: Sequence[int]) -> "View":
        """Axes that are left out stay at their first index."""
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def sliced(self, axis: int, start: Dim, count: Dim, step: int = 1) -> "View":
        stride = self.strides[axis]
        return replace(self.with_axes(axis, (count,), (stride * step,)), offset=brief(self.offset + start * stride))

    def split(self, axis: int, outer: Dim, inner: Dim) -> "View":
        return self.with_axes(axis, (outer, inner), (self.strides[axis] * inner, self.strides[axis]))

    def with_axes(self, axis: int, shape: Shape, strides: Shape, count: int = 1) -> "View":
        """Put new axes in the place of `count` present ones."""
        return replace(
            self,
            shape=(*self.shape[:axis], *shape, *self.shape[axis + count :]),
            strides=(*self.strides[:axis], *strides, *self.strides[axis + count :]),
        )

    def with_unit_axis(self, axis: int) -> "View":
        return self.with_axes(axis, (1,), (0,), count=0)

    def broadcast(self, shape: Shape) -> "View":
        """`shape` is one that this view's is known to broadcast to."""
        added = len(shape) - self.rank
        pairs = zip(self.shape, self.strides, shape[added:], strict=True)
        strides = [stride if not same(size, 1) and size == wanted else 0 for size, stride, wanted in pairs]
        return replace(self, shape=shape, strides=(*[0] * added, *strides))

    def reshaped(self, shape: Shape) -> "View | None":
        """None if the elements would have to move. `shape` is known to have as many."""
        (runs,) = coalesce([self])
        strides: list[Dim] = []
        left = list(shape)
        for run in reversed(range(runs.rank)):
            count = len(left) if run == 0 else _axes_that_fill(left, runs.shape[run])
            if count is None:
                return None
            stride = runs.strides[run]
            for _ in range(count):
                strides.append(stride)
                stride = stride * left.pop()
        return replace(self, shape=shape, strides=(*[0] * len(left), *reversed(strides)))

    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost. Those without extent count as outermost."""

        def distance(axis: int) -> float:
            return float("inf") if same(self.shape[axis], 1) else abs(typical(self.strides[axis])) or float("inf")

        return sorted(range(self.rank), key=distance, reverse=True)

    def is_dense_along(self, axis: int) -> bool:
        return same(self.strides[axis], 1) or same(self.shape[axis], 1)

    @property
    def is_contiguous(self) -> bool:
        (runs,) = coalesce([self])
        return runs.rank == 0 or (runs.rank == 1 and same(runs.strides[0], 1))

    @property
    def is_uniform(self) -> bool:
        """Whether all its elements are one."""
        return all(same(stride, 0) or same(size, 1) for size, stride in zip(self.shape, self.strides, strict=True))


def constant_view(array: Array) -> View:
    """A view of a contiguous array, which keeps it alive for as long as the trace."""
    assert array.flags.c_contiguous
    return View(Buffer(array=array), array.dtype, array.shape, dense_strides(array.shape))


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    strides: list[Dim] = [0] * len(shape)
    step: Dim = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def coalesce(views: Sequence[View], start: int = 0, stop: int | None = None) -> list[View]:
    """Views of one shape, with as few axes from `start` to `stop` as they all allow."""
    stop = views[0].rank if stop is None else stop
    shape: list[Dim] = []
    columns: list[list[Dim]] = []
    for axis in range(start, stop):
        size, column = views[0].shape[axis], [view.strides[axis] for view in views]
        if same(size, 1):
            continue
        if columns and all(same(outer, inner * size) for outer, inner in zip(columns[-1], column, strict=True)):
            shape[-1], columns[-1] = shape[-1] * size, column
        else:
            shape.append(size)
            columns.append(column)
    return [
        view.with_axes(start, tuple(shape), tuple(column[index] for column in columns), stop - start)
        for index, view in enumerate(views)
    ]


def _axes_that_fill(shape: Sequence[Dim], size: Dim) -> int | None:
    """How many of the last axes have `size` elements together."""
    totals = [product(shape[-count:]) for count in range(1, len(shape) + 1)]
    for equal in (same, matches):
        for count, total in enumerate(totals, start=1):
            if equal(total, size):
                return count
    return None
