"""Operators that surround a tensor, or blank a part of it."""

from collections.abc import Sequence

import numpy as np

from refrt import limits
from refrt.ops.checks import ints, normalize_axes, one_of, present, require, scalar_or, single
from refrt.ops.registry import op
from refrt.ops.shape import checked_shape, select
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace


def _zero_of(x: Array) -> Array:
    """The scalar that blanks `x`: 0, False or the empty string."""
    return np.array("", object) if x.dtype == dtypes.STRING else namespace(x).zeros((), x.dtype)


@op("Pad", since=11, host=["pads", "axes"], widen=False)
def pad(
    x: Array,
    pads: Array | Sequence[int],
    constant_value: Array | None = None,
    axes: Array | Sequence[int] | None = None,
    *,
    mode: str = "constant",
) -> Array:
    """Negative pads crop first, so the other modes see only what is left."""
    one_of("mode", mode, ("constant", "reflect", "edge", "wrap"))
    widths = _widths(x.ndim, ints(pads), axes)
    shape = [size + begin + end for size, (begin, end) in zip(x.shape, widths, strict=True)]
    require(min(shape, default=0) >= 0, f"the pads {list(ints(pads))} remove more than the shape {list(x.shape)} has.")
    limits.check_tensor_size(shape, x.itemsize)
    kept = [
        slice(max(-begin, 0), max(size + min(end, 0), 0)) for size, (begin, end) in zip(x.shape, widths, strict=True)
    ]
    x = select(x, *kept)
    offsets = [max(begin, 0) for begin, _ in widths]
    if mode == "constant" or 0 in shape:
        return _embedded(x, shape, offsets, constant_value)
    for axis, (length, offset) in enumerate(zip(shape, offsets, strict=True)):
        require(x.shape[axis], f'mode "{mode}" has nothing to repeat, because axis {axis} is empty.')
        if length != x.shape[axis]:
            x = x.take(_sources(namespace(x).arange(length) - offset, x.shape[axis], mode), axis)
    return x


def _widths(rank: int, pads: tuple[int, ...], axes: Array | Sequence[int] | None) -> list[tuple[int, int]]:
    """What each axis gains at its beginning and at its end."""
    chosen = range(rank) if axes is None else normalize_axes(ints(axes), rank)
    require(len(pads) == 2 * len(chosen), f"pads holds {len(pads)} values, but {len(chosen)} axes need two each.")
    widths = [(0, 0)] * rank
    for i, axis in enumerate(chosen):
        widths[axis] = pads[i], pads[i + len(chosen)]
    return widths


def _embedded(x: Array, shape: list[int], offsets: list[int], fill: Array | None) -> Array:
    y = namespace(x).empty(shape, x.dtype)
    y[...] = single("constant_value", fill) if present(fill) else _zero_of(x)
    select(y, *(slice(offset, offset + size) for offset, size in zip(offsets, x.shape, strict=True)))[...] = x
    return y


def _sources(positions: Array, size: int, mode: str) -> Array:
    """The element that each position shows, where positions run past both ends of an axis."""
    if mode == "wrap":
        return positions % size
    if mode == "edge" or size == 1:
        return positions.clip(0, size - 1)
    last = size - 1
    return last - abs(positions % (2 * last) - last)


@op("Pad", since=2, until=10, widen=False)
def pad_by_attributes(x: Array, *, pads: Sequence[int], mode: str, value: float) -> Array:
    return pad(x, pads, namespace(x).full((), value).astype(x.dtype), mode=mode)


@op("Pad", until=1, widen=False)
def pad_first_version(x: Array, *, paddings: Sequence[int], mode: str, value: float) -> Array:
    return pad_by_attributes(x, pads=paddings, mode=mode, value=value)


@op("CenterCropPad", host=["shape"], widen=False)
def center_crop_pad(x: Array, shape: Array, *, axes: Sequence[int] | None) -> Array:
    chosen = range(x.ndim) if axes is None else normalize_axes(axes, x.ndim)
    sizes = checked_shape(shape, x.dtype)
    require(len(sizes) == len(chosen), f"shape holds {len(sizes)} sizes for {len(chosen)} axes.")
    growth = [size - x.shape[axis] for axis, size in zip(chosen, sizes, strict=True)]
    begins = [more // 2 if more >= 0 else -(-more // 2) for more in growth]
    ends = [more - begin for more, begin in zip(growth, begins, strict=True)]
    return pad(x, begins + ends, axes=chosen)


@op("Trilu", host=["k"], widen=False)
def trilu(x: Array, k: Array | None = None, *, upper: int) -> Array:
    require(x.ndim >= 2, f"the input must hold matrices, but has shape {list(x.shape)}.")
    xp, diagonal = namespace(x), scalar_or(0, k, "k")
    offsets = xp.arange(x.shape[-1]) - xp.arange(x.shape[-2])[:, None]
    return xp.where(offsets >= diagonal if upper else offsets <= diagonal, x, _zero_of(x))
