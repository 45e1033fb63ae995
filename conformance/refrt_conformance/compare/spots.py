"""Finds what a relative L2 error hides: a few elements that are quite wrong, and labels that have flipped."""

import re
from dataclasses import dataclass

import numpy as np

from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt_conformance.comparison import describe_wrong_elements, widened
from refrt_conformance.distance import distances, usual

_STANDING_OUT = 10
"""How many times the tolerance an element must be off."""
_LOST = 0.5
_MIN_SLICE = 16
_SCORES = re.compile("logit|prob|score|class", re.IGNORECASE)


@dataclass(frozen=True)
class Spot:
    detail: str
    is_glaring: bool = False
    """Whether the error is about as large as the tensor's largest elements."""


def is_discrete(x: Array) -> bool:
    """Labels, indices, truth values and text. Short integers are more often pixels or quantized numbers."""
    return x.dtype in (dtypes.STRING, dtypes.BOOL) or (x.dtype in dtypes.INTEGERS and x.itemsize > 2)


def is_blank(x: Array) -> bool:
    """Whether it is empty or NaN throughout, so that agreeing with it shows nothing."""
    return not x.size or (x.dtype in dtypes.FLOATS and bool(np.isnan(x).all()))


def find_spot(got: Array, exact: Array, tolerance: float) -> Spot | None:
    apart = distances(got, exact)
    if is_discrete(exact):
        return Spot(describe_wrong_elements(got, exact, apart > 0)) if apart.any() else None
    size = np.nan_to_num(np.abs(widened(exact)), posinf=0)
    share, peak = min(_STANDING_OUT * tolerance, _LOST), float(size.max(initial=0))
    # The first term spares what is next to nothing: among probabilities, or else beside the largest element.
    wrong = apart > np.maximum(share * min(peak, 1), share * size)
    if wrong.any():
        wrong &= apart > share * _surroundings(size)
    if exact.dtype in dtypes.INTEGERS:
        wrong &= apart > 1
    if not wrong.any():
        return None
    expected = exact.astype(got.dtype) if got.dtype in dtypes.FLOATS else exact
    return Spot(describe_wrong_elements(got, expected, np.asarray(wrong)), bool(apart[wrong].max() > _LOST * peak))


def _surroundings(size: Array) -> Array:
    """How large the elements around each one are. One output may hold both boxes in pixels and scores below 1."""
    scale = np.full(size.shape, usual(size[size > 0]))
    for axis, length in enumerate(size.shape):
        if size.size >= _MIN_SLICE * length:
            others = tuple(other for other in range(size.ndim) if other != axis)
            scale = np.minimum(scale, np.sqrt(np.mean(size**2, others, keepdims=True)))
    return scale


def flipped_choice(name: str, got: Array, exact: Array) -> str | None:
    """For what look like scores along the last axis: where another one is the largest."""
    if exact.dtype not in dtypes.FLOATS or not exact.size or not (0 < exact.ndim <= 2 or _SCORES.search(name)):
        return None
    got, exact = np.atleast_2d(widened(got), widened(exact))
    chosen = got.argmax(-1)
    flipped = np.take_along_axis(exact, chosen[..., None], -1)[..., 0] < exact.max(-1)
    if not flipped.any():
        return None
    row = tuple(np.argwhere(flipped)[0].tolist())
    return (
        f"another element is the largest in {int(flipped.sum()):,} of {flipped.size:,} rows; "
        f"in row {list(row)} it is {chosen[row]}, expected {exact[row].argmax()}"
    )
