"""Resampling, regions of interest and image decoding."""

import struct
from typing import Any

import numpy as np
from numpy.random import RandomState

from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType
from refrt_conformance.cells.sources import FLOATS, Source, among, anything, distinct, given, small, some
from refrt_conformance.cells.variants import Given, computes, moves

# Scales are exact in float32 and give whole lengths. Only floats are interpolated: the spec does not round integers.
_ANY, _IMAGE = anything(1, 2, 4, 6), some(1, 2, 4, 6)
_DOUBLED, _MIXED = [1, 1, 2, 2], [1, 1, 0.5, 1.5]


def _resizing(name: str, x: Source, since: int = 11, until: int = 99, **keywords: Any) -> None:
    if keywords.get("mode", "nearest") == "nearest":
        register, types = moves, frozenset(dtypes.ALL)
    else:
        register, types = computes, FLOATS
    # Opset 11 writes an omitted input as an empty tensor.
    early = Given(x, **{"roi": given([]).of(np.float32), "scales": []} | keywords).since(since).until(12)
    for call in early, Given(x, **keywords).since(max(since, 13)).until(until):
        register("Resize", **{name: (call.static() if "sizes" in keywords else call).only(types)})


_resizing("plain", _ANY, scales=[1, 1, 2, 3])
_resizing("sizes", _ANY, sizes=[1, 2, 7, 5])
for _rounding in "round_prefer_floor", "round_prefer_ceil", "floor", "ceil":
    _resizing(_rounding, _ANY, scales=[1, 1, 2, 4], nearest_mode=_rounding, coordinate_transformation_mode="asymmetric")
_resizing("linear", _IMAGE, scales=_MIXED, mode="linear")
_resizing("linear_line", some(2, 5), sizes=[2, 8], mode="linear")
_resizing("linear_volume", some(1, 1, 2, 3, 2), scales=[1, 1, 2, 2, 2], mode="linear")
_resizing("cubic", _IMAGE, scales=_DOUBLED, mode="cubic")
_resizing("cubic_inside", _IMAGE, scales=_MIXED, mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1)
for _mapping in "align_corners", "asymmetric", "pytorch_half_pixel":
    _resizing(_mapping, _IMAGE, sizes=[1, 2, 7, 4], mode="linear", coordinate_transformation_mode=_mapping)
_resizing("one_pixel", _IMAGE, sizes=[1, 2, 1, 3], mode="linear", coordinate_transformation_mode="pytorch_half_pixel")
_resizing(
    "symmetric",
    _IMAGE,
    since=19,
    scales=[1, 1, 1.625, 0.75],
    mode="linear",
    coordinate_transformation_mode="half_pixel_symmetric",
)
_resizing("for_nn", anything(4, 6), until=12, scales=[0.5, 2], coordinate_transformation_mode="tf_half_pixel_for_nn")
_resizing(
    "crop",
    _IMAGE,
    roi=given([0, 0, 0.25, -0.25, 1, 1, 0.75, 1.125]).of(np.float32),
    sizes=[1, 2, 3, 5],
    mode="linear",
    coordinate_transformation_mode="tf_crop_and_resize",
    extrapolation_value=7,
)
_resizing("antialias", some(1, 1, 8, 12), scales=[1, 1, 0.5, 0.25], mode="linear", antialias=1)
_resizing("antialias_cubic", some(1, 1, 8, 12), sizes=[1, 1, 3, 5], mode="cubic", antialias=1)
_resizing("axes", _ANY, scales=[3, 2], axes=[3, -2])
_resizing("not_larger", _ANY, sizes=[8, 30], axes=[2, 3], keep_aspect_ratio_policy="not_larger")
_resizing("not_smaller", _IMAGE, sizes=[2, 9], axes=[2, 3], keep_aspect_ratio_policy="not_smaller", mode="linear")

# Before opset 11 the spec gives no mapping of coordinates. Any mapping repeats pixels, and keeps a flat image flat.
_FLAT = Source(lambda random, dtype: np.broadcast_to(some(1, 2, 1, 1).draw(random, dtype), (1, 2, 3, 4)).copy())
moves("Resize Upsample", repeated=Given(_ANY, scales=[1, 1, 2, 3]).until(10))
computes("Resize Upsample", flat=Given(_FLAT, scales=[1, 1, 2, 1.5], mode="linear").until(10).only(FLOATS))
moves("Upsample", image=Given(_ANY, height_scale=2, width_scale=3))
computes("Upsample", flat_image=Given(_FLAT, height_scale=2, width_scale=1.5, mode="bilinear").only(FLOATS))

_GRID = some(1, 3, 5, 2, low=-1.4, high=1.4)
_OFF_THE_TIES = among([-0.875, -0.625, -0.125, 0.25, 0.5625, 0.8125], 1, 3, 5, 2)
for _mode in "linear", "cubic":
    for _padding, _corners in ("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1):
        _name = f"{_mode}_{_padding}{'_corners' * _corners}"
        _attributes = {"padding_mode": _padding, "align_corners": _corners}
        computes("GridSample", **{_name: Given(_IMAGE, _GRID, mode=f"bi{_mode}", **_attributes).until(19).only(FLOATS)})
        computes("GridSample", **{_name: Given(_IMAGE, _GRID, mode=_mode, **_attributes).since(20).only(FLOATS)})
moves("GridSample", nearest=Given(_ANY, _OFF_THE_TIES, mode="nearest"))
computes("GridSample", volume=Given(some(2, 2, 3, 2, 4), small(2, 2, 1, 3, 3)).since(20).only(FLOATS))
computes(
    "AffineGrid",
    plain=Given(small(2, 2, 3), [2, 1, 3, 4]),
    volume=Given(small(1, 3, 4), [1, 2, 2, 3, 4], align_corners=1),
)

_MAPS, _REGIONS = some(2, 2, 6, 8), [[0.5, 1, 6, 4.5], [2, 0, 7, 5], [1, 1, 3.25, 3.5]]
computes(
    "RoiAlign",
    plain=Given(_MAPS, _REGIONS, [1, 0, 1], output_height=2, output_width=3, sampling_ratio=2),
    adaptive=Given(_MAPS, _REGIONS, [0, 0, 1]),
    scaled=Given(_MAPS, _REGIONS, [0, 1, 1], spatial_scale=0.5, output_height=2, mode="avg"),
    unshifted=Given(_MAPS, _REGIONS, [1, 0, 0], output_width=2, coordinate_transformation_mode="output_half_pixel"),
    empty=Given(_MAPS, some(0, 4), []),
)
moves(
    "MaxRoiPool",
    plain=Given(_MAPS, [[0, 0, 0, 7, 5], [1, 2, 1, 5, 4]], pooled_shape=[2, 2]),
    scaled=Given(_MAPS, [[1, 2, 2, 12, 8]], pooled_shape=[2, 3], spatial_scale=0.5),
)

_CORNERS = [[[0, 0, 2, 2], [0.25, 0, 2.25, 2], [2, 2.5, 0, 0.5], [5, 5, 6, 7], [5, 5.5, 6, 7], [9, 9, 10, 10]]]
_CENTERS = [[[1, 1, 2, 2], [1.25, 1, 2, 2], [4, 4, 1, 3], [4, 4.5, 1, 3], [8, 8, 1, 1], [1, 2.75, 2, 2]]]
moves(
    "NonMaxSuppression",
    plain=Given(_CORNERS, distinct(1, 2, 6), [5], [0.5], [-4.5]),
    limited=Given(_CORNERS * 2, distinct(2, 1, 6), [2], [0.7]),
    centers=Given(_CENTERS, distinct(1, 1, 6), 6, 0.4, center_point_box=1),
    none=Given(_CORNERS, distinct(1, 1, 6)),
)


def _bitmap(random: RandomState, dtype: DType) -> Array:
    """A BMP of 4 by 3 pixels. Its rows are a multiple of four bytes, so they need no padding."""
    pixels = random.randint(0, 256, 36, np.uint8).tobytes()
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 54 + len(pixels), 54, 40, 4, 3, 1, 24)
    return np.frombuffer(header + pixels, dtype).copy()


moves("ImageDecoder", plain=Given(Source(_bitmap)), bgr=Given(Source(_bitmap), pixel_format="BGR"))
