"""Numeric feature preparation: selecting, scaling, imputing, normalizing and joining."""

import math

import numpy as np

from refrt import limits
from refrt.errors import InvalidModelError
from refrt.ops.checks import one_of, require
from refrt.ops.data_checks import require_below
from refrt.ops.ml.common import OptionalFloats, OptionalInts, check_length, doubles, exactly_one, ml_op
from refrt.ops.sums import norm_over
from refrt.values.arrays import Array


@ml_op("ArrayFeatureExtractor")
def array_feature_extractor(x: Array, indices: Array) -> Array:
    require(x.ndim, "the input needs an axis to select from.")
    require_below("the index", indices, x.shape[-1])
    limits.check_tensor_size((*x.shape[:-1], indices.size), x.itemsize)
    return np.atleast_2d(x)[..., indices.reshape(-1)]


@ml_op("Binarizer")
def binarizer(x: Array, *, threshold: float) -> Array:
    exact = math.floor(threshold) if x.dtype.kind == "i" and math.isfinite(threshold) else threshold
    return x > exact


@ml_op("Scaler")
class Scaler:
    def __init__(self, *, offset: OptionalFloats, scale: OptionalFloats) -> None:
        self.offset, self.scale = doubles(offset or [0]), doubles(scale or [1])

    def __call__(self, x: Array) -> Array:
        offset, scale = _per_feature("offset", self.offset, x), _per_feature("scale", self.scale, x)
        if x.dtype.kind == "f":
            return (x - offset.astype(x.dtype)) * scale.astype(x.dtype)
        low = x & 0x7FF  # float64 holds these bits exactly, and the others too.
        return ((x - low) - offset + low) * scale


@ml_op("Imputer")
class Imputer:
    def __init__(
        self,
        *,
        imputed_value_floats: OptionalFloats,
        imputed_value_int64s: OptionalInts,
        replaced_value_float: float,
        replaced_value_int64: int,
    ) -> None:
        self.values = exactly_one(imputed_value_floats=imputed_value_floats, imputed_value_int64s=imputed_value_int64s)
        self.replaced = replaced_value_float if imputed_value_floats else replaced_value_int64

    def __call__(self, x: Array) -> Array:
        values = _per_feature("the list of imputed values", self.values, x).astype(x.dtype)
        require(x.dtype.kind == self.values.dtype.kind, "floats are imputed with floats, and integers with integers.")
        require(x.dtype.kind == "f" or (values == self.values).all(), "an imputed value does not fit the input's type.")
        return np.where(np.isnan(x) if math.isnan(self.replaced) else x == self.replaced, values, x)


def _per_feature(name: str, values: Array, x: Array) -> Array:
    if len(values) == 1:
        return values.reshape(())
    require(x.shape[-1:] == values.shape, f"{name} has {len(values)} entries, so the last axis must have as many.")
    return values


@ml_op("Normalizer")
def normalizer(x: Array, *, norm: str) -> Array:
    require(x.ndim in (1, 2), "the input must have shape [N, C] or [C].")
    x = x.astype(np.float64, copy=False)
    if one_of("norm", norm, ("MAX", "L1", "L2")) == "MAX":
        divisor = x.max(-1, keepdims=True, initial=-np.inf)
    else:
        divisor = norm_over(x, (x.ndim - 1,), 1 if norm == "L1" else 2)
    return x / np.where(divisor == 0, 1, divisor)


@ml_op("FeatureVectorizer")
def feature_vectorizer(*inputs: Array, inputdimensions: OptionalInts) -> Array:
    """An input is cut or padded with zeros to the size that `inputdimensions` gives it."""
    blocks = [x.reshape(len(x), math.prod(x.shape[1:])) for x in map(np.atleast_2d, inputs)]
    widths = inputdimensions or [block.shape[1] for block in blocks]
    check_length("inputdimensions", widths, len(blocks))
    if min(widths) < 0:
        raise InvalidModelError("inputdimensions must not be negative.")
    require(len({len(block) for block in blocks}) == 1, "all inputs must have the same number of rows.")
    limits.check_tensor_size((len(blocks[0]), sum(widths)), 8)
    return np.concatenate(
        [
            np.pad(block[:, :width], [(0, 0), (0, max(width - block.shape[1], 0))])
            for block, width in zip(blocks, widths, strict=True)
        ],
        axis=1,
    )
