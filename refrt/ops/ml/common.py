"""What the ai.onnx.ml operators share: alternative attributes, feature matrices and score transforms."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refrt.errors import InvalidModelError, listed
from refrt.ops.activations import sigmoid, softmax
from refrt.ops.checks import one_of, require
from refrt.ops.registry import op
from refrt.values import dtypes
from refrt.values.arrays import Array, special

ml_op = functools.partial(op, domain="ai.onnx.ml", device=False)

OptionalInts = Sequence[int] | None
OptionalFloats = Sequence[float] | None
OptionalStrings = Sequence[str] | None


def _as_array(values: Sequence[Any] | Array) -> Array:
    """A list attribute in the element type that ONNX gives it."""
    if isinstance(values, np.ndarray):
        return values.reshape(-1)
    kinds = {str: dtypes.STRING, int: dtypes.INT64, float: dtypes.FLOAT32}
    return np.array(values, kinds[type(values[0])])


def _length(values: Sequence[Any] | Array) -> int:
    return values.size if isinstance(values, np.ndarray) else len(values)


def exactly_one(**alternatives: Sequence[Any] | Array | None) -> Array:
    """The one attribute that is set, among several that differ in element type."""
    given = [values for values in alternatives.values() if values is not None and _length(values)]
    if len(given) != 1:
        raise InvalidModelError(f"exactly one of the attributes {listed(alternatives)} must be set.")
    return _as_array(given[0])


def doubles(values: Sequence[float] | Array | None) -> Array:
    """Parameters as float64, which holds float32 exactly. Models here compute in it and round once."""
    return np.array(() if values is None else values, np.float64).reshape(-1)


def matrix(name: str, values: OptionalFloats, rows: int) -> Array:
    flat = doubles(values)
    if rows < 1 or not flat.size or flat.size % rows:
        raise InvalidModelError(f"{name} has {flat.size} entries, which do not make {rows} equal rows.")
    return flat.reshape(rows, -1)


def check_length(name: str, values: Sequence[Any] | Array, *allowed: int) -> None:
    if len(values) not in allowed:
        raise InvalidModelError(f"{name} has {len(values)} entries, but needs {' or '.join(map(str, allowed))}.")


def samples(x: Array, features: int | None = None) -> Array:
    """The input as float64[N, F]. A vector is one sample."""
    require(x.ndim in (1, 2), "the input must have shape [N, F] or [F].")
    require(features in (None, x.shape[-1]), f"the model takes {features} features, but the input has {x.shape[-1]}.")
    return np.atleast_2d(x).astype(np.float64, copy=False)


def both_classes(margin: Array) -> Array:
    """The two columns that one column of margins for the second class stands for."""
    return np.concatenate([-margin, margin], axis=1)


def _softmax_zero(scores: Array) -> Array:
    """A score of zero stays zero, and the others share the probability."""
    return np.where(scores == 0, 0, softmax(np.where(scores == 0, -np.inf, scores), axis=1))


TRANSFORMS: dict[str, Callable[[Array], Array]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": lambda scores: softmax(scores, axis=1),
    "LOGISTIC": sigmoid,
    "SOFTMAX_ZERO": _softmax_zero,
    "PROBIT": lambda scores: special(scores).ndtri(scores),
}
"""In the order of TreeEnsemble's numbers for them."""


class Transform:
    def __init__(self, name: str) -> None:
        self.name = one_of("post_transform", name, TRANSFORMS)

    def __call__(self, scores: Array) -> Array:
        return TRANSFORMS[self.name](scores)
