"""Resize and Upsample, with the indices and weights that the reference code works out for each axis."""

import functools
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from refrt import limits
from refrt.compiler.ir.assembly import sizes_in
from refrt.compiler.ir.sizes import Dim, hint, pinned, product, same
from refrt.compiler.ir.tensors import Constant, Take, Tensor, need, required, scalar_of
from refrt.compiler.lowering.indexing import along, positions
from refrt.compiler.lowering.table import ANY, FLOATS, Attributes, Site, axes_of, lowers
from refrt.model import graphs
from refrt.ops.resize import MODES, TRANSFORMATIONS, Axis, Method, by_scales, by_sizes
from refrt.ops.windows import Ints
from refrt.values.arrays import Array
from refrt.values.dtypes import FLOAT32

_WHOLE = [(0.0, 1.0)]
_SAMPLE = 9  # An axis so long that no tap of its middle element reaches an end.
_LARGEST_PERIOD = 64


class _Taps:
    """What one axis of the result is made of: vectors of indices, and of their weights unless it is nearest."""

    def __init__(self, position: int, size: Dim, indices: list[Tensor], weights: list[Tensor]) -> None:
        self.position, self.indices, self.weights = position, indices, weights
        self.growth = hint(indices[0].shape[0]) / hint(size)

    @classmethod
    def listed(cls, method: Method, position: int, axis: Axis) -> "_Taps":
        """For one size alone."""
        need(axis.size and axis.resized, "an axis is empty")
        indices, weights = _tables(method, axis)
        return cls(position, axis.size, list(map(Constant.of, indices)), list(map(Constant.of, weights)))

    @classmethod
    def periodic(cls, method: Method, position: int, size: Dim, factor: int) -> "_Taps":
        """For any size: under a whole factor, each input element has the same taps around it."""
        indices, weights = _tables(method, Axis(0, _SAMPLE, _SAMPLE * factor, Fraction(factor)))
        middle = _SAMPLE // 2
        period, shape = slice(middle * factor, (middle + 1) * factor), (size, factor)
        nearby = [positions(size, 0, 2) + Constant.of(shifts) for shifts in indices[:, period] - middle]
        return cls(
            position,
            size,
            [index.clamp(0, scalar_of(size - 1)).reshape([size * factor]) for index in nearby],
            [Constant.of(shares).broadcast_to(shape).reshape([size * factor]) for shares in weights[:, period]],
        )


def _tables(method: Method, axis: Axis) -> tuple[Array, Array]:
    limits.check_tensor_size([4, axis.resized], 8)
    if method.mode == "nearest":
        return method.nearest(axis)[None], np.empty((0, axis.resized), np.float32)
    indices, weights = method.taps(axis)
    return indices, weights.astype(np.float32)


def _repeats(method: Method, size: Dim, factor: float) -> bool:
    periodic = method.transformation != "align_corners" and not method.exclude_outside
    return periodic and not isinstance(size, int) and factor in range(2, _LARGEST_PERIOD + 1)


def _placeholder(*sizes: Dim) -> Array:
    return np.broadcast_to(False, tuple(map(pinned, sizes)))


def _scaled(x: Tensor, method: Method, axes: Ints, scales: Array) -> list[_Taps]:
    need(scales.size == len(axes) == max(scales.shape, default=1), "it needs one scale for each axis")
    taps = []
    for position, scale in zip(axes, scales.reshape(-1).tolist(), strict=True):
        size = x.shape[position]
        if _repeats(method, size, scale):
            taps.append(_Taps.periodic(method, position, size, int(scale)))
        elif scale != 1:
            taps.append(_Taps.listed(method, position, *by_scales(_placeholder(size), (0,), np.array([scale]), _WHOLE)))
    return taps


def _sized(x: Tensor, method: Method, axes: Ints, sizes: Sequence[Dim], policy: str) -> list[_Taps]:
    need(len(sizes) == len(axes) and not x.is_empty, "it needs one size for each axis")
    if policy != "stretch":
        found = by_sizes(_placeholder(*x.shape), axes, tuple(map(pinned, sizes)), _WHOLE * len(axes), policy)
        return [_Taps.listed(method, axis.position, axis) for axis in found if not axis.unchanged]
    taps = []
    for position, resized in zip(axes, sizes, strict=True):
        size = x.shape[position]
        factor = hint(resized) / hint(size)
        if _repeats(method, size, factor) and resized == size * int(factor):
            taps.append(_Taps.periodic(method, position, size, int(factor)))
        elif resized != size:
            (axis,) = by_sizes(_placeholder(size), (0,), (pinned(resized),), _WHOLE, policy)
            taps.append(_Taps.listed(method, position, axis))
    return taps


def _picked(x: Tensor, indices: Mapping[int, Tensor]) -> Tensor:
    shape = tuple(indices[axis].shape[0] if axis in indices else size for axis, size in enumerate(x.shape))
    placed = {axis: along(vector, axis, x.rank) for axis, vector in indices.items()}
    return Take(x, placed, [None if axis in indices else axis for axis in range(x.rank)], shape)


def _resample(x: Tensor, method: Method, axes: Sequence[_Taps]) -> Tensor:
    if method.mode == "nearest":
        return _picked(x, {taps.position: taps.indices[0] for taps in axes}) if axes else x
    for taps in sorted(axes, key=lambda taps: taps.growth):  # Shrinking first keeps the intermediates small.
        terms = [
            _picked(x, {taps.position: index}).cast(FLOAT32) * along(weights, taps.position, x.rank)
            for index, weights in zip(taps.indices, taps.weights, strict=True)
        ]
        x = functools.reduce(Tensor.__add__, terms)
    return x


def _resamples_oddly(node: ir.Node, attributes: Attributes) -> str | None:
    if attributes.get("antialias") or attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return "it smooths or crops"
    if attributes["mode"] != "nearest" and graphs.dtype_of(node.inputs[0]) not in FLOATS:
        return "it interpolates only floats of 16 or 32 bits"
    position = 2 if "coordinate_transformation_mode" in attributes else 1
    scales = node.inputs[position] if position < len(node.inputs) else None
    return None if scales is None or scales.const_value is not None else "its input scales is not a constant"


_resamples = functools.partial(lowers, types=ANY, widen=False, declines=_resamples_oddly)


def _asymmetric(x: Tensor, scales: Array, mode: str) -> Tensor:
    need(mode in MODES, "the mode is unknown")
    method = Method(MODES[mode], "asymmetric", None)
    return _resample(x, method, _scaled(x, method, tuple(range(x.rank)), scales))


@_resamples("Resize", since=10, sizes=["sizes"])
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Constant | None = None,
    sizes: Sequence[Dim] | None = None,
    *,
    mode: str,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "",
    cubic_coeff_a: float = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "",
    site: Site,
) -> Tensor:
    """`roi` and `extrapolation_value` concern only cropping. In opset 10, the scales are the second input."""
    if site.version == 10:
        return _asymmetric(x, sizes_in(required(roi, "scales")).astype(np.float64), mode)
    need(mode in MODES, "the mode is unknown")
    need(coordinate_transformation_mode in TRANSFORMATIONS, "the transformation is unknown")
    need(keep_aspect_ratio_policy in ("stretch", "not_larger", "not_smaller"), "the policy is unknown")
    need(
        mode != "nearest" or nearest_mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        "the rounding is unknown",
    )
    method = Method(
        MODES[mode], coordinate_transformation_mode, nearest_mode, False, cubic_coeff_a, bool(exclude_outside)
    )
    chosen = tuple(axes_of(axes or range(x.rank), x.rank))
    factors = np.empty(0) if scales is None or same(product(scales.shape), 0) else scales.load()
    if not sizes:
        return _resample(x, method, _scaled(x, method, chosen, factors))
    need(not factors.size, "it has both scales and sizes")
    return _resample(x, method, _sized(x, method, chosen, sizes, keep_aspect_ratio_policy))


@_resamples("Upsample", since=9)
def upsample(x: Tensor, scales: Constant, *, mode: str) -> Tensor:
    need((scales.load() >= 1).all(), "a scale is less than 1")
    return _asymmetric(x, scales.load(), mode)
