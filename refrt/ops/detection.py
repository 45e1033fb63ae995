"""Operators of object detectors: pooling over regions of interest, and suppression of overlapping boxes."""

import itertools
import math

import numpy as np

from refrt import limits
from refrt.errors import InvalidModelError
from refrt.ops.checks import one_of, require, require_positive, scalar_or
from refrt.ops.data_checks import require_below
from refrt.ops.operands import require_shape
from refrt.ops.registry import op
from refrt.ops.shape import ceil_div
from refrt.ops.windows import Ints
from refrt.values.arrays import Array, namespace


@op("RoiAlign", host=("rois", "batch_indices"))
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "output_half_pixel",
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Array:
    """Opset 10 has no `coordinate_transformation_mode`, and does not shift by half a pixel."""
    xp = namespace(x)
    mode = one_of("mode", mode.lower(), ("avg", "max"))
    one_of("coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel"))
    require_shape("rois", rois, "num_rois", 4)
    require_shape("batch_indices", batch_indices, len(rois))
    y = _blank_regions(x, rois * spatial_scale, batch_indices, output_height, output_width)
    shifted = coordinate_transformation_mode == "half_pixel"
    corners = rois * spatial_scale - 0.5 * shifted
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    if not shifted:
        extents = np.maximum(extents, 1)
    images = xp.ascontiguousarray(x.transpose(0, 2, 3, 1))
    for region, (image, (left, top), (width, height)) in enumerate(zip(batch_indices, starts, extents, strict=True)):
        rows = _bin_taps(top, height, output_height, sampling_ratio, x.shape[2])
        columns = _bin_taps(left, width, output_width, sampling_ratio, x.shape[3])
        if rows[0].size and columns[0].size and x.size:
            y[region] = _pooled_bins(images[int(image)], rows, columns, mode).transpose(2, 0, 1)
    return y


def _blank_regions(x: Array, rois: Array, images: Array, height: int, width: int) -> Array:
    """Check what both kinds of region pooling take, and give their output, all zeros."""
    require_shape("X", x, "N", "C", "H", "W")
    require_positive("output height", height)
    require_positive("output width", width)
    require(np.isfinite(rois).all(), "rois must be finite, also once they are scaled.")
    require_below("the batch index", images, len(x))
    shape = (len(rois), x.shape[1], height, width)
    limits.check_tensor_size(shape, x.itemsize)
    return namespace(x).zeros(shape, x.dtype)


def _bin_taps(start: float, extent: float, bins: int, ratio: int, size: int) -> tuple[Array, Array]:
    """Along one axis, the two neighbours of each bin's samples and their weights, as [2, bins, samples]."""
    samples = ratio if ratio > 0 else max(math.ceil(extent / bins), 0)
    limits.check_tensor_size((2, bins, samples), 8)
    offsets = np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / max(samples, 1)
    coordinates = start + offsets * (float(extent) / bins)
    near = (coordinates >= -1) & (coordinates <= size)
    coordinates = coordinates.clip(0, size - 1)
    low = np.floor(coordinates)
    indices = np.stack([low, np.minimum(low + 1, size - 1)]).astype(np.int64)
    return indices, np.stack([1 - (coordinates - low), coordinates - low]) * near


def _pooled_bins(image: Array, rows: tuple[Array, Array], columns: tuple[Array, Array], mode: str) -> Array:
    """[bins down, bins across, C] of an image [H, W, C]."""
    xp = namespace(image)
    (row_indices, row_weights), (column_indices, column_weights) = rows, columns
    limits.check_tensor_size((row_indices.size, column_indices.size, image.shape[2]), image.itemsize)
    terms = image[xp.asarray(row_indices[..., None, None, None]), xp.asarray(column_indices)]
    terms *= xp.asarray(np.multiply.outer(row_weights, column_weights)[..., None], image.dtype)
    # ONNX's tests fix "max" as the largest weighted neighbour, not the largest interpolated sample.
    within_bin, samples = (0, 2, 3, 5), row_indices.shape[2] * column_indices.shape[2]
    return terms.max(within_bin) if mode == "max" else terms.sum(within_bin, np.float64) / samples


@op("MaxRoiPool", host=("rois",))
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Ints, spatial_scale: float) -> Array:
    """A region's corners are rounded to pixels, and both belong to it. A bin outside the image gives 0."""
    if len(pooled_shape) != 2:
        raise InvalidModelError(f"its pooled_shape must be a height and a width, not {list(pooled_shape)}.")
    require_shape("rois", rois, "num_rois", 5)
    y = _blank_regions(x, rois * spatial_scale, rois[:, 0], *pooled_shape)
    if not y.size:
        return y
    corners = (rois[:, 1:] * spatial_scale).astype(np.float64)
    for region, (left, top, right, bottom) in enumerate(np.trunc(corners + np.copysign(0.5, corners)).tolist()):
        image = x[int(rois[region, 0])]
        rows = _bins(int(top), int(bottom), pooled_shape[0], x.shape[2])
        columns = _bins(int(left), int(right), pooled_shape[1], x.shape[3])
        for (i, down), (j, across) in itertools.product(rows, columns):
            y[region, :, i, j] = image[:, down, across].max((1, 2))
    return y


def _bins(first: int, last: int, count: int, size: int) -> list[tuple[int, slice]]:
    """The number and the pixels of each bin that reaches into the image."""
    extent = max(last - first + 1, 1)
    edges = [
        (max(first + i * extent // count, 0), min(first + ceil_div((i + 1) * extent, count), size))
        for i in range(count)
    ]
    return [(i, slice(start, stop)) for i, (start, stop) in enumerate(edges) if start < stop]


@op("NonMaxSuppression", device=False)
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int,
) -> Array:
    require_shape("boxes", boxes, "batches", "boxes", 4)
    require_shape("scores", scores, len(boxes), "classes", boxes.shape[1])
    most = scalar_or(0, max_output_boxes_per_class, "max_output_boxes_per_class")
    overlap = scalar_or(0.0, iou_threshold, "iou_threshold")
    least = scalar_or(-math.inf, score_threshold, "score_threshold")
    require(0 <= overlap <= 1, f"iou_threshold must lie in [0, 1], but is {overlap}.")
    first, second = boxes[..., :2], boxes[..., 2:]
    if one_of("center_point_box", center_point_box, (0, 1)):
        lows, highs = first - second / 2, first + second / 2
    else:
        lows, highs = np.minimum(first, second), np.maximum(first, second)
    passing = scores >= least
    selected = []
    for batch, label in np.argwhere(passing.any(axis=2)).tolist():
        candidates = np.flatnonzero(passing[batch, label])
        candidates = candidates[np.argsort(-scores[batch, label, candidates], kind="stable")]
        kept = _suppress(lows[batch, candidates].T, highs[batch, candidates].T, most, overlap)
        selected += [(batch, label, box) for box in candidates[kept].tolist()]
    return np.array(selected, np.int64).reshape(-1, 3)


def _suppress(lows: Array, highs: Array, most: int, overlap: float) -> list[int]:
    """Which boxes are kept, of corners [2, boxes] in order of falling score."""
    areas = (highs - lows).prod(axis=0)
    alive = np.ones(len(areas), bool)
    kept: list[int] = []
    while len(kept) < most and alive[best := int(alive.argmax())]:
        kept.append(best)
        sides = np.minimum(highs[:, best:], highs[:, best, None]) - np.maximum(lows[:, best:], lows[:, best, None])
        shared = np.maximum(sides[0], 0) * np.maximum(sides[1], 0)
        alive[best:] &= ~(shared / (areas[best] + areas[best:] - shared) > overlap)  # Empty boxes give NaN, and stay.
        alive[best] = False
    return kept
