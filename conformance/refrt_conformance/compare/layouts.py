"""The ways in which frameworks lay out the same tensor: with or without a batch axis, channels first or last."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from refrt.session.meta import IoMeta
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

_MIN_RANK_WITH_CHANNELS = 3


class Layout(NamedTuple):
    array: Array
    change: str
    """What was done to the array, or nothing."""


def fits(shape: Sequence[int], declared: Sequence[int | str | None] | None) -> bool:
    if declared is None:
        return True
    pairs = zip(shape, declared, strict=False)
    return len(shape) == len(declared) and all(size == wanted for size, wanted in pairs if isinstance(wanted, int))


def layouts(array: Array, shape: Sequence[int | str | None] | None) -> list[Layout]:
    """The views of an array that fit a shape. One that fits as it is has no other, which could hide a transposition."""
    if shape is None or fits(array.shape, shape):
        return [Layout(array, "")]
    found = [layout for layout in _proposals(array, shape) if fits(layout.array.shape, shape)]
    return [layout for layout in found if layout.change == "reshaped"][:1] or found


def _proposals(array: Array, shape: Sequence[int | str | None]) -> Iterator[Layout]:
    fixed = [size for size in shape if isinstance(size, int)]
    if len(fixed) == len(shape) and [n for n in fixed if n != 1] == [n for n in array.shape if n != 1]:
        yield Layout(array.reshape(fixed), "reshaped")
    for batched in (array, array[None]):
        moved = [Layout(batched, "reshaped")]
        if batched.ndim >= _MIN_RANK_WITH_CHANNELS:
            moved.append(Layout(np.moveaxis(batched, -1, 1), "channels moved first"))
        if batched.ndim > _MIN_RANK_WITH_CHANNELS:
            moved.append(Layout(np.moveaxis(batched, 1, -1), "channels moved last"))
        for view, change in moved:
            if view.ndim == len(shape) + 1 and batched is array and len(view) == 1:
                yield Layout(view[0, ...], change)
            elif view.ndim == len(shape):
                yield Layout(view, change)


def retyped(array: Array, dtype: DType) -> Array:
    """In another type of number, if that changes it by rounding to a float at most. Otherwise it stays as it is."""
    if (
        array.dtype == dtype
        or dtypes.STRING in (array.dtype, dtype)
        or (array.dtype.kind == "c") != (dtype.kind == "c")
    ):
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    return cast if dtype in dtypes.FLOATS or dtype.kind == "c" or (cast == array).all() else array


def as_feeds(array: Array, meta: IoMeta) -> list[Array]:
    """The forms of an array that an input takes."""
    if meta.dtype is None or (cast := retyped(array, meta.dtype)).dtype != meta.dtype:
        return []
    return [layout.array for layout in layouts(cast, meta.shape)]
