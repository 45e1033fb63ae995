"""Resizing, sampling and regions of interest."""

import itertools
import math
from fractions import Fraction

import numpy as np

from tests.conformance.witnesses.derivations.evaluator import LeftOpen, NotDerived, build, derives, replaced
from tests.conformance.witnesses.derivations.movement import along

_HALF = Fraction(1, 2)
_COORDINATES = {
    "half_pixel": lambda place, scale: (place + _HALF) / scale - _HALF,
    "asymmetric": lambda place, scale: place / scale,
    "tf_half_pixel_for_nn": lambda place, scale: (place + _HALF) / scale,
}
_NEAREST = {
    "round_prefer_floor": lambda position: math.ceil(position - _HALF),
    "round_prefer_ceil": lambda position: math.floor(position + _HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


@derives("Resize", since=11)
def resize(x, roi=None, scales=None, sizes=None, *, mode, nearest_mode, coordinate_transformation_mode, **others):
    if coordinate_transformation_mode not in _COORDINATES:
        raise NotDerived(coordinate_transformation_mode)
    axes, policy = others.get("axes", range(x.ndim)), others.get("keep_aspect_ratio_policy", "stretch")
    if sizes is None:
        factors = [*map(Fraction, scales)]
        lengths = [math.floor(x.shape[axis] * factor) for axis, factor in zip(axes, factors, strict=True)]
    else:
        factors = [Fraction(size, x.shape[axis]) for axis, size in zip(axes, sizes, strict=True)]
        if policy != "stretch":
            factors = [(min if policy == "not_larger" else max)(factors)] * len(factors)
        lengths = [math.floor(x.shape[axis] * factor + _HALF) for axis, factor in zip(axes, factors, strict=True)]
    for axis, factor, length in zip(axes, factors, lengths, strict=True):
        positions = [_COORDINATES[coordinate_transformation_mode](place, factor) for place in range(length)]
        if mode == "nearest":
            x = along(x, axis, [_inside(_NEAREST[nearest_mode](at), x.shape[axis]) for at in positions])
        else:
            x = _interpolated(x, axis, positions, mode, min(factor, 1) if others.get("antialias") else 1, others)
    return x


def _inside(place, size):
    return min(max(place, 0), size - 1)


def _interpolated(x, axis, positions, mode, narrowing, attributes):
    """Antialiasing stretches the kernel, by narrowing the distances that it sees."""
    size = x.shape[axis]
    places = range(size) if attributes["exclude_outside"] else range(-2 * size, 3 * size)

    def weight(distance):
        return max(1 - distance, 0) if mode == "linear" else _cubic_weight(distance, attributes["cubic_coeff_a"])

    weights = [{place: weight(float(abs(at - place) * narrowing)) for place in places} for at in positions]

    def element(*index):
        own = weights[index[axis]]
        return sum(w * x[replaced(index, axis, _inside(place, size))] for place, w in own.items()) / sum(own.values())

    return build(replaced(x.shape, axis, len(positions)), element)


@derives("Resize Upsample", until=10)
def upsample(x, given=None, *, mode, scales=None, height_scale=None, width_scale=None):
    """The text has no coordinates. Its example repeats pixels, and interpolating equal pixels gives them back."""
    factors = scales or ([1, 1, height_scale, width_scale] if given is None else given)
    for axis, factor in enumerate(factors):
        places = [int(place / factor) for place in range(math.floor(x.shape[axis] * factor))]
        repeats = factor == 1 or (mode == "nearest" and factor == int(factor))
        if not repeats and (x != along(x, axis, [0])).any():
            raise LeftOpen("the coordinates of a resized pixel")
        x = along(x, axis, places)
    return x


def _cubic_weight(distance, a=-0.75):
    """Keys' kernel. The default coefficient is that of torch's grid_sample, to which the spec refers."""
    if distance <= 1:
        return (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return a * distance**3 - 5 * a * distance**2 + 8 * a * distance - 4 * a if distance < 2 else 0


def _taps(normalized, size, mode, padding_mode, align_corners):
    """The pixels along one axis from which a sample is made, with their weights."""
    low, high = (0, size - 1) if align_corners else (-0.5, size - 0.5)
    position = low + (normalized + 1) / 2 * (high - low)
    left = math.floor(position)
    if mode == "nearest":
        taps = [(round(position), 1)]
    elif mode.endswith("linear"):
        taps = [(place, 1 - abs(position - place)) for place in (left, left + 1)]
    else:
        taps = [(place, _cubic_weight(abs(position - place))) for place in range(left - 1, left + 3)]
    for place, weight in taps:
        while padding_mode == "reflection" and not low <= place <= high:
            place = round(2 * (low if place < low else high) - place)
        if padding_mode == "border":
            place = min(max(place, 0), size - 1)
        if 0 <= place < size:
            yield place, weight


@derives("GridSample")
def grid_sample(x, grid, *, mode, padding_mode, align_corners):
    def element(n, c, *index):
        coordinates = zip(reversed(grid[n, *index]), x.shape[2:], strict=True)
        corners = itertools.product(*(_taps(*pair, mode, padding_mode, align_corners) for pair in coordinates))
        terms = [(x[n, c, *(place for place, _ in taps)], math.prod(weight for _, weight in taps)) for taps in corners]
        return terms[0][0] if mode == "nearest" and terms else sum(value * weight for value, weight in terms)

    return build((*x.shape[:2], *grid.shape[1:-1]), element)


@derives("RoiAlign", until=15)
def roi_align(x, rois, images, *, mode, output_height, output_width, sampling_ratio, spatial_scale):
    """Opset 16 shifts the regions by half a pixel, and calls the unshifted ones backward-compatible."""
    if mode != "avg":
        raise NotDerived(mode)

    def samples(start, end, bins, place):
        width = (end - start) / bins
        count = sampling_ratio or math.ceil(width)
        return [start + width * (place + (sample + 0.5) / count) for sample in range(count)]

    def element(roi, c, row, column):
        left, top, right, bottom = rois[roi] * spatial_scale
        ys, xs = samples(top, bottom, output_height, row), samples(left, right, output_width, column)
        pixels = np.ndenumerate(x[images[roi], c])
        total = sum(
            value * max(1 - abs(y - i), 0) * max(1 - abs(z - j), 0) for (i, j), value in pixels for y in ys for z in xs
        )
        return total / (len(ys) * len(xs))

    return build((len(rois), x.shape[1], output_height, output_width), element)


@derives("MaxRoiPool")
def max_roi_pool(x, rois, **_):
    raise LeftOpen("which pixels belong to a region, and to each of its bins")
