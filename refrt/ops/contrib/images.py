"""Operators on images that TensorFlow's converters write for want of a standard one."""

import numpy as np

from refrt import limits
from refrt.ops.checks import as_list, ints, one_of, present, require
from refrt.ops.contrib.common import contrib_op, require_floats, require_integers
from refrt.ops.convolution import conv_transpose
from refrt.ops.data_checks import require_below
from refrt.ops.operands import require_broadcast, require_shape
from refrt.ops.pooling import max_pool
from refrt.ops.windows import Ints
from refrt.values.arrays import Array


@contrib_op("ConvTransposeWithDynamicPads", types=["x"], device=False)
def conv_transpose_with_dynamic_pads(
    x: Array,
    w: Array,
    pads: Array | None = None,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: tuple[int, ...] | None = None,
    group: int = 1,
    kernel_shape: tuple[int, ...] | None = None,
    output_padding: tuple[int, ...] | None = None,
    strides: tuple[int, ...] | None = None,
) -> Array:
    require_floats(X=x, W=w, B=b)
    require_integers(Pads=pads)
    return conv_transpose(
        *(x, w, b),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        output_padding=output_padding,
        pads=ints(pads) if present(pads) else None,
        strides=strides,
    )


@contrib_op("MaxpoolWithMask", types=["x"], device=False)
def max_pool_with_mask(
    x: Array,
    mask: Array,
    *,
    kernel_shape: tuple[int, ...],
    auto_pad: str = "NOTSET",
    pads: tuple[int, ...] | None = None,
    storage_order: int = 0,
    strides: tuple[int, ...] | None = None,
) -> Array:
    """An element whose mask is 0 counts as the lowest float32."""
    require_floats(X=x)
    require_broadcast("M", mask, x.shape)
    kept = np.where(mask != 0, x, np.finfo(np.float32).min)
    y: Array = max_pool(
        kept, kernel_shape=kernel_shape, auto_pad=auto_pad, pads=pads, storage_order=storage_order, strides=strides
    )
    return y


@contrib_op("CropAndResize", types=["x"], device=False)
def crop_and_resize(
    x: Array,
    rois: Array,
    batch_indices: Array,
    crop_size: Array,
    *,
    extrapolation_value: float = 0.0,
    mode: str = "bilinear",
) -> Array:
    """A box is [y1, x1, y2, x2], where 0 is the first pixel and 1 the last. Samples run from corner to corner."""
    nearest = one_of("mode", mode.lower(), ("bilinear", "nearest")) == "nearest"
    require_floats(X=x, rois=rois)
    require_integers(batch_indices=batch_indices, crop_size=crop_size)
    require_shape("X", x, "N", "C", "H", "W")
    require_shape("rois", rois, "boxes", 4)
    images, counts = as_list("batch_indices", batch_indices), ints(crop_size)
    require_shape("batch_indices", images, len(rois))
    require_below("the batch index", images, len(x))
    require(len(counts) == 2 and min(counts) > 0, f"crop_size must hold two positive sizes, not {list(counts)}.")
    require(all(x.shape[2:]), "an empty image cannot be cropped.")
    limits.check_tensor_size((max(len(rois), 1), max(x.shape[1], 1), *counts), 8)
    (rows, on_rows), (columns, on_columns) = (_samples(rois, axis, x.shape[2:], counts) for axis in (0, 1))
    y = sum(
        x[images[:, None, None], :, row[:, :, None], column[:, None]] * (down[:, :, None] * across[:, None])[..., None]
        for row, down in _neighbours(rows, nearest)
        for column, across in _neighbours(columns, nearest)
    )
    inside = on_rows[:, :, None, None] & on_columns[:, None, :, None]
    return np.where(inside, y, extrapolation_value).transpose(0, 3, 1, 2)


def _samples(rois: Array, axis: int, sizes: Ints, counts: Ints) -> tuple[Array, Array]:
    """Each box's coordinates along one axis, and which of them lie in the image. The others are set to 0."""
    first, last = rois[:, axis].astype(np.float64), rois[:, axis + 2].astype(np.float64)
    fractions = np.linspace(first, last, counts[axis], axis=1) if counts[axis] > 1 else (first + last)[:, None] / 2
    # Ties and edges are settled in the precision that the boxes were written in.
    places = (fractions * (sizes[axis] - 1)).astype(rois.dtype).astype(np.float64)
    inside = (places >= 0) & (places <= sizes[axis] - 1)
    return np.where(inside, places, 0), inside


def _neighbours(places: Array, nearest: bool) -> list[tuple[Array, Array]]:
    """The pixels that make up each sample along one axis, with their weights."""
    if nearest:
        return [(np.floor(places + 0.5).astype(np.int64), np.ones_like(places))]
    return [(np.floor(places).astype(np.int64), 1 - places % 1), (np.ceil(places).astype(np.int64), places % 1)]
