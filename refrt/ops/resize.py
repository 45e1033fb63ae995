"""Resize and Upsample. Each axis is resampled in turn, with indices and weights worked out on the host."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from refrt import limits
from refrt.ops.cast import rounded_into
from refrt.ops.checks import as_list, normalize_axes, one_of, per_axis, present, require
from refrt.ops.exact import as_fractions, from_fractions, needs_fractions
from refrt.ops.operands import require_shape
from refrt.ops.registry import op
from refrt.ops.windows import Ints
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace

_Number = Callable[[Any], Any]
"""What coordinates and weights are computed in: float, or Fraction."""

_CROP = "tf_crop_and_resize"
MODES = {"nearest": "nearest", "linear": "linear", "bilinear": "linear", "cubic": "cubic"}
"""Upsample-1 says "bilinear", and exporters kept the name."""

TRANSFORMATIONS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
    *("align_corners", "asymmetric", _CROP),
)

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}

_FLOAT32_LENGTHS = 1 << 20
"""Below this length, float32 holds a coordinate to a fraction of an element."""


@dataclass(frozen=True)
class Axis:
    """How one axis is resized."""

    position: int
    size: int
    resized: int
    scale: Fraction
    region: tuple[float, float] = (0.0, 1.0)
    given_scale: bool = False

    @property
    def unchanged(self) -> bool:
        return self.size == self.resized and self.scale == 1 and self.region == (0, 1)

    def sources(self, transformation: str, number: _Number = float) -> Array:
        """Each output element's coordinate in the input."""
        i, last, half = np.arange(self.resized) * number(1), self.size - 1, number(0.5)
        if transformation == "asymmetric":
            return self._unscaled(i, number)
        if transformation == "align_corners":
            return i * last / max(self.resized - 1, 1)
        if transformation == _CROP:
            start, end = map(number, self.region)
            if self.resized == 1:
                return np.full(1, half * (start + end) * last)
            # Written so that rounding cannot push an end of the region out of the image.
            return np.linspace(start * last, end * last, self.resized)
        if transformation == "pytorch_half_pixel" and self.resized == 1:
            return i
        centers = self._unscaled(i + half, number)
        if transformation == "half_pixel_symmetric":
            centers = centers + number(self.size - self.resized / self.scale) / 2
        return centers if transformation == "tf_half_pixel_for_nn" else centers - half

    def _unscaled(self, x: Array, number: _Number) -> Array:
        """One division comes last, so that a coordinate which is whole, or a tie, is exactly so."""
        return x * number(self.scale.denominator) / number(self.scale.numerator)


@dataclass(frozen=True)
class Method:
    """How an axis is sampled at given coordinates."""

    mode: str
    transformation: str
    rounding: str | None
    """None rounds as opset 10 does: down when enlarging, up when shrinking."""
    antialias: bool = False
    cubic_a: float = -0.75
    exclude_outside: bool = False
    extrapolation: float = 0.0

    def resample(self, x: Array, axes: Sequence[Axis]) -> Array:
        shape = list(x.shape)
        for axis in axes:
            require(axis.size or not axis.resized, f"axis {axis.position} is empty, so it cannot be enlarged.")
            shape[axis.position] = axis.resized
        limits.check_tensor_size(shape, x.itemsize)
        if not math.prod(shape):
            return namespace(x).empty(shape, x.dtype)
        # Shrinking first keeps every intermediate within the size of the input or of the output.
        changed = sorted((axis for axis in axes if not axis.unchanged), key=lambda axis: axis.resized / axis.size)
        y = x
        if self.mode == "nearest":
            for axis in changed:
                y = y.take(namespace(x).asarray(self.nearest(axis)), axis.position)
        elif changed:
            exact = needs_fractions(x)
            y = as_fractions(x) if exact else as_float(x)
            for axis in changed:
                y = self._interpolated(y, axis, Fraction if exact else float)
            y = from_fractions(y, x) if exact else rounded_into(y, x.dtype)
        return self._extrapolated(y, changed) if self.transformation == _CROP else y

    def nearest(self, axis: Axis) -> Array:
        sources = axis.sources(self.transformation)
        if axis.given_scale and axis.size < _FLOAT32_LENGTHS:  # As a float32, the scale 1.2 must still map 6 to 5.
            sources = (sources + 0.5).astype(np.float32).astype(np.float64) - 0.5
        rounding = self.rounding or ("ceil" if axis.scale < 1 else "floor")
        return np.clip(_ROUNDINGS[rounding](sources), 0, axis.size - 1).astype(np.int64)

    def taps(self, axis: Axis, number: _Number = float) -> tuple[Array, Array]:
        """Indices and weights, each of shape [taps, resized]."""
        sources = axis.sources(self.transformation, number)
        squeeze = number(min(axis.scale, 1) if self.antialias else 1)
        radius = math.ceil((1 if self.mode == "linear" else 2) / squeeze)
        limits.check_tensor_size((2 * radius, axis.resized), 8)
        indices = np.floor(sources) + np.arange(1 - radius, radius + 1)[:, None]
        distances = abs(indices - sources) * squeeze
        weights = (
            np.maximum(1 - distances, 0) if self.mode == "linear" else cubic_weights(distances, number(self.cubic_a))
        )
        inside = np.clip(indices, 0, axis.size - 1)
        if self.exclude_outside:
            weights *= inside == indices
        totals = weights.sum(axis=0)
        return inside.astype(np.int64), weights / np.where(totals == 0, number(1), totals)

    def _interpolated(self, x: Array, axis: Axis, number: _Number) -> Array:
        xp = namespace(x)
        indices, weights = self.taps(axis, number)
        weights = weights.reshape(weights.shape + (1,) * (x.ndim - 1 - axis.position))
        taps = zip(xp.asarray(indices), xp.asarray(weights, x.real.dtype), strict=True)
        terms = (x.take(index, axis.position) * weight for index, weight in taps)
        y: Array = next(terms)
        for term in terms:
            y += term
        return y

    def _extrapolated(self, y: Array, axes: Sequence[Axis]) -> Array:
        fill = "" if y.dtype == dtypes.STRING else rounded_into(np.array([self.extrapolation]), y.dtype)[0]
        for axis in axes:  # With any axis here, `y` is a new array.
            sources = axis.sources(_CROP)
            outside = np.flatnonzero((sources < 0) | (sources > axis.size - 1))
            y[*[slice(None)] * axis.position, namespace(y).asarray(outside)] = fill
        return y


def cubic_weights(distances: Array, a: Any) -> Array:
    """Keys' cubic convolution kernel. `a` is a float, or a Fraction if the distances are."""
    xp, d = namespace(distances), distances
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
    return xp.where(d <= 1, near, xp.where(d >= 2, 0, far))


def as_float(x: Array) -> Array:
    """`x` in a type that can be interpolated."""
    require(x.dtype != dtypes.STRING, 'strings cannot be interpolated; only mode "nearest" takes them.')
    return x if x.dtype.kind in "fc" else x.astype(np.float64)


def by_scales(x: Array, axes: Ints, scales: Array, regions: Sequence[tuple[float, float]]) -> list[Axis]:
    scales = as_list("scales", scales)
    require_shape("scales", scales, len(axes))
    require(np.all(np.isfinite(scales) & (scales > 0)), f"the scales {scales.tolist()} must be positive and finite.")
    resized = []
    for position, scale, (start, end) in zip(axes, scales.tolist(), regions, strict=True):
        length = x.shape[position] * abs(end - start) * scale
        if length < _FLOAT32_LENGTHS:  # As a float32, the scale 0.7 must still turn 10 into 7.
            length = float(np.float32(length))
        resized.append(Axis(position, x.shape[position], math.floor(length), Fraction(scale), (start, end), True))
    return resized


def by_sizes(x: Array, axes: Ints, sizes: Ints, regions: Sequence[tuple[float, float]], policy: str) -> list[Axis]:
    fits = len(sizes) == len(axes) and min(sizes, default=0) >= 0
    require(fits, f"sizes must be {len(axes)} integers of at least 0, not {list(sizes)}.")
    old = [x.shape[position] for position in axes]
    scales = [Fraction(new, size) if size else Fraction(1) for new, size in zip(sizes, old, strict=True)]
    if policy != "stretch":
        scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
        sizes = tuple(math.floor(scales[0] * size + Fraction(1, 2)) for size in old)
    return [Axis(*fields) for fields in zip(axes, old, sizes, scales, regions, strict=True)]


def _regions(roi: Array | None, count: int) -> list[tuple[float, float]]:
    if not present(roi):
        return [(0.0, 1.0)] * count
    roi = as_list("roi", roi)
    require_shape("roi", roi, 2 * count)
    require(np.isfinite(roi).all(), "roi must be finite.")
    return list(zip(roi[:count].tolist(), roi[count:].tolist(), strict=True))


@op("Resize", since=11, host=("roi", "scales", "sizes"))
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    method = Method(
        MODES[one_of("mode", mode, MODES)],
        one_of("coordinate_transformation_mode", coordinate_transformation_mode, TRANSFORMATIONS),
        one_of("nearest_mode", nearest_mode, _ROUNDINGS) if mode == "nearest" else None,
        bool(antialias),
        cubic_coeff_a,
        bool(exclude_outside),
        extrapolation_value,
    )
    policy = one_of("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ("stretch", "not_larger", "not_smaller"))
    axes = normalize_axes(axes or range(x.ndim), x.ndim)
    regions = _regions(roi if method.transformation == _CROP else None, len(axes))
    if present(sizes):
        require(not present(scales), "it takes scales or sizes, not both.")
        return method.resample(x, by_sizes(x, axes, per_axis(sizes, "sizes"), regions, policy))
    require(not axes or present(scales), "it needs either scales or sizes.")
    return x if scales is None else method.resample(x, by_scales(x, axes, scales, regions))


@op("Resize", since=10, until=10, host=("scales",))
def resize_asymmetric(x: Array, scales: Array, *, mode: str) -> Array:
    """Before opset 11, a coordinate is divided by the scale, with no half-pixel shift."""
    method = Method(MODES[one_of("mode", mode, MODES)], "asymmetric", None)
    return method.resample(x, by_scales(x, tuple(range(x.ndim)), scales, _regions(None, x.ndim)))


@op("Upsample", since=7, host=("scales",))
def upsample(x: Array, scales: Array | Sequence[float], *, mode: str) -> Array:
    factors = np.asarray(scales)
    require(np.all(factors >= 1), f"the scales {factors.tolist()} must be at least 1. Resize can shrink a tensor.")
    return resize_asymmetric(x, factors, mode=mode)


@op("Upsample", until=6)
def upsample_image(x: Array, *, height_scale: float, width_scale: float, mode: str) -> Array:
    require_shape("X", x, "N", "C", "H", "W")
    return upsample(x, (1.0, 1.0, height_scale, width_scale), mode=mode)
