"""GridSample, as a weighted sum of the pixels around each point."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from refrt.compiler.ir.sizes import Dim
from refrt.compiler.ir.tensors import Take, Tensor, need, scalar_of, where
from refrt.compiler.lowering.table import FLOATS, Attributes, lowers
from refrt.model import graphs
from refrt.values.dtypes import FLOAT32, FLOAT64, INT64


class _Tap(NamedTuple):
    """One neighbour along one axis, for each point. The index is 0 where the neighbour is not inside."""

    place: Tensor
    inside: Tensor
    weight: Tensor | None


def _taps(normalized: Tensor, size: Dim, nearest: bool, border: bool, align_corners: int) -> list[_Tap]:
    """Which neighbour is nearest is settled in the precision that the grid was written in."""
    shifted = normalized.cast(FLOAT32 if nearest else FLOAT64) + 1
    length, last = scalar_of(size, shifted.dtype), scalar_of(size - 1, shifted.dtype)
    coordinates = (shifted / 2 * last if align_corners else (shifted * length - 1) / 2).clamp(-3, length + 3)

    def tap(place: Tensor, weight: Tensor | None = None) -> _Tap:
        place = place.clamp(0, last) if border else place
        inside = (place > -1).apply("and", place < length)
        return _Tap(where(inside, place, 0).cast(INT64), inside, weight)

    if nearest:
        return [tap(coordinates.apply("roundeven"))]
    low = coordinates.apply("floor")
    fraction = coordinates - low
    return [tap(low, -fraction + 1), tap(low + 1, fraction)]


def _corner(x: Tensor, taps: Sequence[_Tap]) -> Tensor:
    shape = (*x.shape[:2], *taps[0].place.shape[2:])
    pixels = Take(x, {axis: tap.place for axis, tap in enumerate(taps, 2)}, [0, 1, *[None] * len(taps)], shape)
    values = where(functools.reduce(lambda a, b: a.apply("and", b), (tap.inside for tap in taps)), pixels, 0)
    weights = [tap.weight for tap in taps if tap.weight is not None]
    return values * functools.reduce(Tensor.__mul__, weights).cast(FLOAT32) if weights else values


def _samples_oddly(node: ir.Node, attributes: Attributes) -> str | None:
    if "cubic" in attributes["mode"] or attributes["padding_mode"] not in ("zeros", "border"):
        return "it is cubic, or reflects"
    return None if graphs.dtype_of(node.inputs[1]) in FLOATS else "its grid is no float of 16 or 32 bits"


@lowers("GridSample", declines=_samples_oddly)
def grid_sample(x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: str) -> Tensor:
    need(mode in ("linear", "bilinear", "nearest"), "the mode is unknown")
    batch, *points, depth = grid.shape
    need(x.rank == grid.rank > 2 and (batch, depth) == (x.shape[0], x.rank - 2), "the grid does not fit")
    axes = []
    for axis, size in enumerate(x.shape[2:]):
        normalized = grid.slice(x.rank - 1, x.rank - 3 - axis, 1).reshape([batch, 1, *points])
        axes.append(_taps(normalized, size, mode == "nearest", padding_mode == "border", align_corners))
    return functools.reduce(Tensor.__add__, (_corner(x, taps) for taps in itertools.product(*axes)))
