"""Sampling images at coordinates that are data: grids, and the offsets of a deformable convolution."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from refrt import limits
from refrt.ops.cast import rounded_into
from refrt.ops.checks import one_of, per_axis, require, require_positive
from refrt.ops.convolution import check_filters, grouped_filters
from refrt.ops.exact import as_fractions, from_fractions, needs_fractions
from refrt.ops.operands import blank, per_channel, require_rank, require_shape
from refrt.ops.registry import op
from refrt.ops.resize import as_float, cubic_weights
from refrt.ops.sums import product
from refrt.ops.windows import Ints, Windows, counts_of, sliding_windows
from refrt.values.arrays import Array, namespace

_CUBIC_A = Fraction(-3, 4)
_MARGIN = 3
"""This far outside an image, no filter reaches into it."""


class _Tap(NamedTuple):
    """One neighbour along one axis, for each sample. The index is a whole float, and may lie outside the image."""

    place: Array
    weight: Array | None


def _taps(coordinates: Array, mode: str, exact: bool = False) -> list[_Tap]:
    xp = namespace(coordinates)
    if mode == "nearest":
        return [_Tap(xp.rint(coordinates), None)]
    low = xp.floor(coordinates)
    fraction = as_fractions(np.nan_to_num(coordinates - low)) if exact else coordinates - low
    if mode == "linear":
        return [_Tap(low, 1 - fraction), _Tap(low + 1, fraction)]
    a = _CUBIC_A if exact else float(_CUBIC_A)
    return [_Tap(low + step, cubic_weights(abs(fraction - step), a)) for step in (-1, 0, 1, 2)]


def _sample(x: Array, axes: Sequence[list[_Tap]]) -> Array:
    """[N, samples, C], from images [N, C, ...] and each axis's taps of shape [N, samples]. Outside, an image is 0."""
    xp = namespace(x)
    batch, channels, *sizes = x.shape
    pixels = batch * math.prod(sizes)
    limits.check_tensor_size((*axes[0][0].place.shape, channels), x.itemsize)
    # With the channels last, a sample is one row. The last row stands for all that lies outside.
    table = xp.full((pixels + 1, channels), blank(x.dtype) if axes[0][0].weight is None else 0, x.dtype)
    table[:pixels].reshape(batch, *sizes, channels)[...] = xp.moveaxis(x, 1, -1)

    def corner(taps: Sequence[_Tap]) -> Array:
        row, inside = xp.arange(batch)[:, None], True
        for tap, size in zip(taps, sizes, strict=True):
            row, inside = row * size + tap.place.astype(np.float64), inside & (tap.place >= 0) & (tap.place < size)
        values: Array = table.take(xp.where(inside, row, pixels).astype(np.int64), axis=0)
        if weights := [tap.weight for tap in taps if tap.weight is not None]:
            values *= xp.asarray(math.prod(weights), x.real.dtype)[..., None]
        return values

    corners = map(corner, itertools.product(*axes))
    total = next(corners)
    for values in corners:
        total += values
    return total


def _near_image(coordinates: Array, size: int) -> Array:
    """Coordinates that sample the same as the given ones, and are never infinite."""
    return coordinates.clip(-_MARGIN, size + _MARGIN)


@op("GridSample")
def grid_sample(x: Array, grid: Array, *, align_corners: int, mode: str, padding_mode: str) -> Array:
    """Opset 16 has two spatial axes, and names the modes for that. Every opset takes either name, and any rank."""
    mode = one_of("mode", mode, ("linear", "nearest", "cubic", "bilinear", "bicubic")).removeprefix("bi")
    one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    require_rank("X", x, 3)
    sizes = x.shape[2:]
    require_shape("grid", grid, len(x), *(f"D{axis + 1}" for axis in range(len(sizes))), len(sizes))
    points = grid.reshape(len(x), math.prod(grid.shape[1:-1]), len(sizes))
    if mode != "nearest":  # Which neighbour is nearest is settled in the precision that the grid was written in.
        points = points.astype(np.float64)
    exact = mode != "nearest" and needs_fractions(x)
    if exact:
        points = np.array(points.tolist()).reshape(points.shape)
    axes = [
        _grid_taps(points[..., -1 - axis], size, mode, padding_mode, bool(align_corners), exact)
        for axis, size in enumerate(sizes)
    ]
    if exact:
        y = from_fractions(_sample(as_fractions(x), axes), x)
    else:
        y = _sample(x, axes) if mode == "nearest" else rounded_into(_sample(as_float(x), axes), x.dtype)
    return y.swapaxes(1, 2).reshape(x.shape[:2] + grid.shape[1:-1])


def _grid_taps(normalized: Array, size: int, mode: str, padding: str, align_corners: bool, exact: bool) -> list[_Tap]:
    coordinates = (normalized + 1) / 2 * (size - 1) if align_corners else ((normalized + 1) * size - 1) / 2
    if padding == "reflection":
        coordinates = _reflected(coordinates, size, align_corners)
    taps = _taps(_near_image(coordinates, size), mode, exact)
    if padding == "reflection":
        taps = [_Tap(_reflected(tap.place, size, align_corners), tap.weight) for tap in taps]
    return taps if padding == "zeros" else [_Tap(tap.place.clip(0, size - 1), tap.weight) for tap in taps]


def _reflected(coordinates: Array, size: int, align_corners: bool) -> Array:
    """The mirrors stand on the outermost pixels' centers with `align_corners`, and else on their outer edges."""
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if span <= 0:
        return coordinates * 0
    phase = abs(coordinates - low) % (2 * span)
    return low + namespace(phase).minimum(phase, 2 * span - phase)


@op("AffineGrid", host=("size",))
def affine_grid(theta: Array, size: Array, *, align_corners: int) -> Array:
    xp, shape = namespace(theta), per_axis(size, "size")
    require(
        len(shape) in (4, 5) and min(shape) >= 0, f"size must be [N, C, H, W] or [N, C, D, H, W], not {list(shape)}."
    )
    batch, _, *sizes = shape
    rank = len(sizes)
    require_shape("theta", theta, batch, rank, rank + 1)
    limits.check_tensor_size((max(batch, 1), *sizes, rank + 1), 8)
    lines = [xp.linspace(-1, 1, n) if align_corners else (2 * xp.arange(n) + 1) / n - 1 for n in sizes]
    planes = xp.meshgrid(*lines, indexing="ij")
    points = xp.stack([*reversed(planes), xp.ones(sizes)], axis=-1).reshape(-1, rank + 1)
    grid: Array = points @ theta.swapaxes(1, 2).astype(np.float64)
    return grid.reshape(batch, *sizes, rank)


@op("DeformConv")
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Ints | None,
    group: int,
    kernel_shape: Ints | None,
    offset_group: int,
    pads: Ints | None,
    strides: Ints | None,
) -> Array:
    check_filters(x, w, bias, group, kernel_shape)
    require_positive("offset_group", offset_group)
    batch, channels, *sizes = x.shape
    require(channels % offset_group == 0, f"the {channels} channels do not divide into {offset_group} offset groups.")
    windows = sliding_windows(x.shape[2:], w.shape[2:], pads=pads, strides=strides, dilations=dilations)
    counts, kernel = counts_of(windows), math.prod(w.shape[2:])
    require_shape("offset", offset, batch, offset_group * kernel * len(sizes), *counts)
    require_shape("mask", mask, batch, offset_group * kernel, *counts)

    # Each offset group is sampled as an image of its own.
    images, positions = batch * offset_group, math.prod(counts)
    regular = namespace(x).asarray(_regular_coordinates(windows))
    coordinates = regular + offset.reshape(images, kernel, len(sizes), positions)
    axes = [
        _taps(_near_image(coordinates[:, :, axis].reshape(images, kernel * positions), size), "linear")
        for axis, size in enumerate(sizes)
    ]
    samples = _sample(x.reshape(images, channels // offset_group, *sizes), axes)
    if mask is not None:
        samples *= mask.reshape(images, kernel * positions, 1)
    columns = samples.swapaxes(1, 2).reshape(batch, group, channels // group * kernel, positions)
    y: Array = product(grouped_filters(w, group), columns).reshape(batch, len(w), *counts)
    return y if bias is None else y + per_channel(bias, y.ndim)


def _regular_coordinates(windows: Windows) -> Array:
    """[taps, axes, positions]: where a plain convolution would read."""
    rank = len(windows)
    places = np.indices([window.kernel for window in windows]).reshape(rank, -1)
    positions = np.indices(counts_of(windows)).reshape(rank, -1)
    along_each = [
        places[axis, :, None] * window.dilation + positions[axis] * window.stride - window.begin
        for axis, window in enumerate(windows)
    ]
    return np.stack(along_each, axis=1).astype(np.float64)
