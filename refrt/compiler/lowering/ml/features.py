"""The steps of a pipeline that come before its model: selecting, scaling, imputing, encoding and joining."""

import math
from collections.abc import Sequence

import numpy as np

from refrt.compiler.ir.assembly import concatenate, pad_axis
from refrt.compiler.ir.sizes import pinned, product
from refrt.compiler.ir.tensors import Constant, Number, Tensor, need, where
from refrt.compiler.lowering.indexing import checked, gather, positions, take
from refrt.compiler.lowering.ml.common import as_floats, lowers_ml
from refrt.compiler.lowering.reductions import squares, total
from refrt.compiler.lowering.table import NUMBERS
from refrt.ops.ml.categories import KeyIndex, LabelEncoder, OneHotEncoder
from refrt.ops.ml.features import Imputer, Scaler
from refrt.values.arrays import Array
from refrt.values.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64

_SQUARABLE = 1e150


def _at_least_a_matrix(x: Tensor) -> Tensor:
    return x.reshape([*[1] * (2 - x.rank), *x.shape])


@lowers_ml("ArrayFeatureExtractor", widen=False)
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    need(x.rank, "the input is a scalar")
    x, indices = _at_least_a_matrix(x), indices.reshape([product(indices.shape)])
    if isinstance(indices, Constant) and not indices.is_empty:
        first, *_ = known = indices.load().tolist()
        if known == list(range(first, first + len(known))) and first >= 0 and first + len(known) <= x.shape[-1]:
            return x.slice(x.rank - 1, first, len(known))
    return gather(x, checked(indices, 0, x.shape[-1] - 1), axis=-1)


def _per_feature(values: Array, x: Tensor) -> Constant:
    need(len(values) == 1 or x.shape[-1:] == values.shape, "there is not one value for each feature")
    return Constant.of(values.reshape(() if len(values) == 1 else -1).astype(x.dtype))


@lowers_ml("Scaler")
def scaler(x: Tensor, *, prepared: Scaler) -> Tensor:
    x = as_floats(x)
    return (x - _per_feature(prepared.offset, x)) * _per_feature(prepared.scale, x)


@lowers_ml("Imputer")
def imputer(x: Tensor, *, prepared: Imputer) -> Tensor:
    values, replaced = prepared.values, prepared.replaced
    need(x.dtype.kind == values.dtype.kind, "the types differ")
    need(x.dtype != INT32 or np.abs(np.append(values, replaced).astype(float)).max() < 2**31, "a value is too large")
    return where(
        x.apply("is_nan", dtype=BOOL) if math.isnan(replaced) else x.equals(replaced), _per_feature(values, x), x
    )


@lowers_ml("Binarizer")
def binarizer(x: Tensor, *, threshold: float) -> Tensor:
    return as_floats(x) > threshold


@lowers_ml("Normalizer")
def normalizer(x: Tensor, *, norm: str) -> Tensor:
    need(x.rank in (1, 2) and norm in ("MAX", "L1", "L2"), "the input or the norm is odd")
    wide, axes = x.cast(FLOAT64), [x.rank - 1]
    if norm == "MAX":
        divisor = wide.reduce("largest", axes)
    else:
        if x.dtype == FLOAT64:  # No wider type holds its squares.
            extreme = (abs(wide) > _SQUARABLE).apply("or", (abs(wide) < 1 / _SQUARABLE).apply("and", abs(wide) > 0))
            wide = wide.apply("unless", extreme)
        divisor = total(abs(wide), axes) if norm == "L1" else total(squares(wide), axes).apply("sqrt")
    return wide / where(divisor.equals(0), 1, divisor)


@lowers_ml("FeatureVectorizer")
def feature_vectorizer(*inputs: Tensor, inputdimensions: Sequence[int] | None) -> Tensor:
    blocks = [x.reshape([x.shape[0], product(x.shape[1:])]).cast(FLOAT32) for x in map(_at_least_a_matrix, inputs)]
    widths = inputdimensions or [pinned(block.shape[1]) for block in blocks]
    need(len(widths) == len(blocks) and min(widths) >= 0, "inputdimensions does not fit")
    fitted = [
        block.slice(1, 0, width) if block.shape[1] >= width else pad_axis(block, 1, 0, width - block.shape[1], 0)
        for block, width in zip(blocks, widths, strict=True)
    ]
    return concatenate(fitted, 1)


def _position_among(index: KeyIndex, x: Tensor) -> Tensor:
    """As `index.find`, by a binary search whose steps are spelled out."""
    keys = index.keys
    need(x.dtype.kind == keys.dtype.kind, "the types differ")
    wide = FLOAT64 if keys.dtype.kind == "f" else INT64
    x, ordered = x.cast(wide), np.unique(keys[keys == keys])
    need(len(ordered), "no key is a number")
    table = np.pad(ordered.astype(wide), (0, (1 << (len(ordered) - 1).bit_length()) - len(ordered)), "edge")

    def entry(array: Array, at: Tensor) -> Tensor:
        return take(Constant.of(array), {0: at}, [None] * x.rank, x.shape)

    at, step = Number(0, INT64).broadcast_to(x.shape), len(table)
    while step := step // 2:
        at = where(x < entry(table[step:], at), at, at + step)
    found = where(x.equals(entry(table, at)), entry(index.find(table.astype(keys.dtype)), at), -1)
    if keys.dtype.kind != "f":
        return found
    if not index.bitwise:
        return where(x.apply("is_nan", dtype=BOOL), int(index.find(np.array([np.nan], keys.dtype))[0]), found)
    # Keys match by their bits, which comparing does not tell for NaN, nor for the two zeros.
    zeros = index.find(np.array([0.0, -0.0], keys.dtype)).tolist()
    found = where(x.equals(0), where(1 / x > 0, found.lift(zeros[0]), zeros[1]), found)
    return found.apply("unless", x.apply("is_nan", dtype=BOOL)) if np.isnan(keys).any() else found


@lowers_ml("LabelEncoder", since=2, types=NUMBERS)
def label_encoder(x: Tensor, *, prepared: LabelEncoder) -> Tensor:
    """Position -1 picks the default."""
    return take(Constant.of(prepared.values), {0: _position_among(prepared.index, x)}, [None] * x.rank, x.shape)


@lowers_ml("OneHotEncoder")
def one_hot_encoder(x: Tensor, *, prepared: OneHotEncoder) -> Tensor:
    if x.dtype.kind == "f":
        found = where(abs(x) < 2.0**63, _position_among(prepared.index, x.cast(INT64)), -1)
    else:
        found = _position_among(prepared.index, x)
    found = found if prepared.allow_unknown else found.apply("unless", found < 0)
    return found.reshape([*x.shape, 1]).equals(positions(len(prepared.index.keys), 0, 1))
