"""Finds the value of a model's run that an array from elsewhere stands for, by its shape and its content."""

import collections
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt_conformance.compare.layouts import layouts
from refrt_conformance.distance import relative_error

_SAMPLE = 2048
_MASKED = -9_000


class Match(NamedTuple):
    value: ir.Value
    array: Array
    """In the value's layout."""
    change: str
    """What that took."""
    error: float
    """Estimated from a sample."""


class Catalogue:
    def __init__(self, values: Mapping[ir.Value, Value]) -> None:
        self.tensors = {value: x for value, x in values.items() if isinstance(x, np.ndarray)}
        self._by_size = collections.defaultdict(list)
        for value, x in self.tensors.items():
            self._by_size[x.size].append(value)

    def matches(self, array: Array, among: Iterable[ir.Value] | None = None) -> list[Match]:
        """All values that the array can be laid out as, the nearest first. Of equals, the earlier comes first."""
        places = np.random.default_rng(0).integers(0, array.size, _SAMPLE) if array.size > _SAMPLE else slice(None)
        by_shape: dict[tuple[int, ...], list[tuple[Array, str, Array]]] = {}
        found = []
        for value in self._by_size[array.size] if among is None else among:
            x = self.tensors.get(value)
            if x is None or (x.dtype == dtypes.STRING) != (array.dtype == dtypes.STRING):
                continue
            if x.shape not in by_shape:
                by_shape[x.shape] = [(view, change, view.flat[places]) for view, change in layouts(array, x.shape)]
            found += [
                Match(value, view, how, _error(x.flat[places], sample)) for view, how, sample in by_shape[x.shape]
            ]
        return sorted(found, key=lambda match: match.error)


def _error(sample: Array, expected: Array) -> float:
    """Masks hold the least number of their type, or minus infinity, which would drown all else."""
    if expected.dtype in dtypes.FLOATS and sample.dtype in dtypes.FLOATS:
        unmasked = ~is_masked(sample, expected)
        sample, expected = sample[unmasked], expected[unmasked]
    error = relative_error(sample, expected)
    return math.inf if math.isnan(error) else error


def is_masked(a: Array, b: Array) -> Array:
    return np.asarray((a <= _MASKED) & (b <= _MASKED))
