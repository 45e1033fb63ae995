"""Tensors that are put together from parts: concatenations, padding, and short lists of sizes."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from refrt.compiler.ir.sizes import Dim, Shape, brief, same
from refrt.compiler.ir.tensors import (
    Constant,
    Number,
    Order,
    Tensor,
    UntraceableError,
    extent,
    need,
    scalar_of,
)
from refrt.compiler.ir.views import View
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

Place: TypeAlias = Callable[[View], View]
"""From a view of the whole to a view of one part."""


class Assembled(Tensor):
    """A tensor whose parts are written, with broadcasting, to their places in it, as for Concat and Pad."""

    def __init__(self, shape: Shape, dtype: DType, parts: Sequence[tuple[Tensor, Place]], order: Order | None) -> None:
        filled = [(part, place) for part, place in parts if not part.is_empty]
        super().__init__(shape, dtype, [part for part, _ in filled], order)
        self.places = [place for _, place in filled]
        self.positions = {part: index for index, part in enumerate(self.inputs)}


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    first, placed = parts[0], []
    start: Dim = 0
    for part in parts:
        others = (*part.shape[:axis], *part.shape[axis + 1 :]), (*first.shape[:axis], *first.shape[axis + 1 :])
        need(part.rank == first.rank and others[0] == others[1], "the parts of a concatenation do not fit")
        placed.append((part, functools.partial(View.sliced, axis=axis, start=start, count=part.shape[axis])))
        start = brief(start + part.shape[axis])
    order = next((part.order for part in parts if not part.is_empty), None)
    return Assembled((*first.shape[:axis], start, *first.shape[axis + 1 :]), first.dtype, placed, order)


def pad_axis(x: Tensor, axis: int, before: Dim, after: Dim, value: float, order: Order | None = None) -> Tensor:
    pads: list[tuple[Dim, Dim]] = [(0, 0)] * x.rank
    pads[axis] = before, after
    return pad(x, pads, Number(value, x.dtype), order)


def pad(x: Tensor, pads: Sequence[tuple[Dim, Dim]], value: Tensor, order: Order | None = None) -> Tensor:
    """`pads` gives each axis what comes before and after it; none is negative."""
    shape = tuple(extent(before + size + after) for size, (before, after) in zip(x.shape, pads, strict=True))

    def place(axis: int, start: Dim, count: Dim) -> Place:
        def cut(view: View) -> View:
            for outer in range(axis):
                view = view.sliced(outer, pads[outer][0], x.shape[outer])
            return view.sliced(axis, start, count)

        return cut

    parts = [(x, place(x.rank - 1, pads[-1][0], x.shape[-1]))]
    for axis, (before, after) in enumerate(pads):
        borders = (0, before), (before + x.shape[axis], after)  # Unlike a tensor, a place may turn out empty.
        parts += [(value, place(axis, start, count)) for start, count in borders if not same(count, 0)]
    return Assembled(shape, x.dtype, parts, order or x.order)


class Symbolic(Assembled):
    """A few integers, some of which are sizes. It is written to memory only if a kernel needs it."""

    def __init__(self, elements: Array, dtype: DType) -> None:
        def place(index: int) -> Place:
            return lambda view: View(view.buffer, dtype, (), (), view.offset + index)

        parts = [(scalar_of(element, dtype), place(index)) for index, element in enumerate(elements.flat)]
        super().__init__(elements.shape, dtype, parts, None)
        self.elements = elements


def from_sizes(elements: Array, dtype: DType) -> Tensor:
    """`elements` is an object array of ints and sizes."""
    if all(isinstance(element, int | np.generic) for element in elements.flat):
        return Constant.of(elements.astype(dtype))
    return Symbolic(elements, dtype)


def sizes_in(tensor: Tensor) -> Array:
    """The elements, as an object array, of a tensor whose content is known while tracing."""
    if isinstance(tensor, Symbolic):
        return tensor.elements
    if not isinstance(tensor, Constant):
        raise UntraceableError("a size depends on data")
    return tensor.load().astype(object)
