"""Interpolation of integers that are too large for float64. It is done on the host, in arrays of fractions."""

from fractions import Fraction

import numpy as np

from refrt.ops.cast import finite_range
from refrt.values.arrays import Array, namespace

_LARGE = 2**48
"""Below this, float64 has bits to spare for the roundings of a weighted sum."""


def needs_fractions(x: Array) -> bool:
    return x.dtype.kind in "iu" and x.itemsize == 8 and x.size > 0 and max(int(x.max()), -int(x.min())) >= _LARGE


def as_fractions(x: Array) -> Array:
    return np.array([Fraction(value) for value in x.reshape(-1).tolist()], object).reshape(x.shape)


def from_fractions(y: Array, like: Array) -> Array:
    """In the type and on the device of `like`. Ties go to even, and overflow saturates."""
    least, most = finite_range(like.dtype)
    values = np.array([min(max(round(value), least), most) for value in y.flat], like.dtype)
    return namespace(like).asarray(values.reshape(y.shape))
