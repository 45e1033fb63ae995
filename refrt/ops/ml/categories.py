"""Look-ups in tables of categories, and conversions between maps and tensors."""

import itertools
from typing import Any

import numpy as np

from refrt import _forks, limits
from refrt.errors import InvalidInputError, InvalidModelError, quoted
from refrt.ops.cast import convert
from refrt.ops.checks import one_of, require
from refrt.ops.ml.common import OptionalFloats, OptionalInts, OptionalStrings, check_length, exactly_one, ml_op
from refrt.ops.operands import blank
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.sequence import TensorSequence

_FEW = 32  # So many integers are found sooner in a dict than by NumPy.


class KeyIndex:
    """Finds the positions of keys. The last of equal keys wins, and NaN finds NaN."""

    def __init__(self, keys: Array, *, bitwise: bool = False) -> None:
        self.keys, self.bitwise = keys, bitwise
        if keys.dtype != dtypes.STRING:
            comparable = self._comparable(keys)
            self._order = np.argsort(comparable, kind="stable")
            self._sorted = comparable[self._order]

    @_forks.cached_property
    def _by_key(self) -> dict[str | int, int]:
        return {key: position for position, key in enumerate(self.keys.tolist())}

    def _comparable(self, x: Array) -> Array:
        if x.dtype.kind != "f":
            return x
        x = x.astype(np.float64)
        return (x if self.bitwise else np.where(np.isnan(x), np.nan, x + 0.0)).view(np.int64)

    def find(self, x: Array) -> Array:
        """Each element's position among the keys, or -1."""
        if x.dtype.kind != self.keys.dtype.kind:
            raise InvalidInputError(f"the input must be {dtypes.display_name(self.keys.dtype)}, as the keys are.")
        if x.dtype == dtypes.STRING or (x.size <= _FEW and x.dtype.kind == "i"):
            positions = map(self._by_key.get, x.ravel().tolist(), itertools.repeat(-1))
            return np.fromiter(positions, np.int64, x.size).reshape(x.shape)
        x = self._comparable(x)
        nearest = np.searchsorted(self._sorted, x, side="right") - 1
        return np.where(self._sorted[nearest] == x, self._order[nearest], -1)


class Table:
    def __init__(self, keys: Array, values: Array, default: object, *, bitwise: bool = False) -> None:
        check_length("the list of values", values, len(keys))
        self.index = KeyIndex(keys, bitwise=bitwise)
        self.values = np.append(values, np.array([default], values.dtype))  # Position -1 then gives the default.

    def __call__(self, x: Array) -> Array:
        return self.values[self.index.find(x).reshape(-1)].reshape(x.shape)


@ml_op("CategoryMapper")
class CategoryMapper:
    """The input's type decides the direction."""

    def __init__(
        self, *, cats_int64s: OptionalInts, cats_strings: OptionalStrings, default_int64: int, default_string: str
    ) -> None:
        numbers, names = exactly_one(cats_int64s=cats_int64s), exactly_one(cats_strings=cats_strings)
        self._to_numbers = Table(names, numbers, default_int64)
        self._to_names = Table(numbers, names, default_string)

    def __call__(self, x: Array) -> Array:
        return self._to_numbers(x) if x.dtype == dtypes.STRING else self._to_names(x)


@ml_op("LabelEncoder", until=1)
class ClassEncoder(CategoryMapper):
    """In opset 1, strings map to and from their positions in one list."""

    def __init__(self, *, classes_strings: OptionalStrings, default_int64: int, default_string: str) -> None:
        super().__init__(
            cats_int64s=range(len(exactly_one(classes_strings=classes_strings))),
            cats_strings=classes_strings,
            default_int64=default_int64,
            default_string=default_string,
        )


@ml_op("LabelEncoder", since=2)
class LabelEncoder(Table):
    """Before opset 4, floats match by their bits."""

    def __init__(
        self,
        *,
        keys_floats: OptionalFloats,
        keys_int64s: OptionalInts,
        keys_strings: OptionalStrings,
        values_floats: OptionalFloats,
        values_int64s: OptionalInts,
        values_strings: OptionalStrings,
        default_float: float,
        default_int64: int,
        default_string: str,
        version: int,
        keys_tensor: Array | None = None,
        values_tensor: Array | None = None,
        default_tensor: Array | None = None,
    ) -> None:
        keys = exactly_one(
            keys_floats=keys_floats, keys_int64s=keys_int64s, keys_strings=keys_strings, keys_tensor=keys_tensor
        )
        values = exactly_one(
            values_floats=values_floats,
            values_int64s=values_int64s,
            values_strings=values_strings,
            values_tensor=values_tensor,
        )
        default = {"f": default_float, "O": default_string}.get(values.dtype.kind, default_int64)
        if default_tensor is not None:
            if default_tensor.size != 1 or default_tensor.dtype != values.dtype:
                raise InvalidModelError("default_tensor must hold one element of the values' type.")
            default = default_tensor.item()
        super().__init__(keys, values, default, bitwise=version < 4)


@ml_op("OneHotEncoder")
class OneHotEncoder:
    def __init__(self, *, cats_int64s: OptionalInts, cats_strings: OptionalStrings, zeros: int) -> None:
        categories = exactly_one(cats_int64s=cats_int64s, cats_strings=cats_strings)
        self.index, self.allow_unknown = KeyIndex(categories), bool(zeros)

    def __call__(self, x: Array) -> Array:
        if x.dtype.kind == "f":
            positions = np.where(np.abs(x) < 2.0**63, self.index.find(x.astype(np.int64)), -1)
        else:
            positions = self.index.find(x)
        if not self.allow_unknown and (positions < 0).any():
            raise InvalidInputError(f"the category {quoted(x[positions < 0][0])} is unknown, and zeros is 0.")
        limits.check_tensor_size((x.size, len(self.index.keys)), 4)
        return positions[..., None] == np.arange(len(self.index.keys))


@ml_op("ZipMap")
class ZipMap:
    def __init__(self, *, classlabels_int64s: OptionalInts, classlabels_strings: OptionalStrings) -> None:
        self._keys = exactly_one(
            classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings
        ).tolist()
        self._blank = dict.fromkeys(self._keys, 0.0)

    def __call__(self, x: Array) -> TensorSequence:
        return TensorSequence(self.maps(x))

    def maps(self, x: Array) -> list[dict[Any, float]]:
        if x.shape == (1, len(self._keys)):
            return [dict(zip(self._keys, *x.tolist(), strict=False))]
        if x.ndim not in (1, 2) or x.shape[-1] != len(self._keys):
            raise InvalidInputError(f"the input must have shape [N, {len(self._keys)}].")
        columns = x.reshape(-1, len(self._keys)).T.tolist()
        maps = [self._blank.copy() for _ in columns[0]]  # Twice as quick as building each from its row.
        for key, column in zip(self._keys, columns, strict=True):
            for row, value in zip(maps, column, strict=True):
                row[key] = value
        return maps


@ml_op("DictVectorizer")
class DictVectorizer:
    """Keys outside the vocabulary are dropped, as scikit-learn's models expect."""

    def __init__(self, *, int64_vocabulary: OptionalInts, string_vocabulary: OptionalStrings) -> None:
        self._keys = exactly_one(int64_vocabulary=int64_vocabulary, string_vocabulary=string_vocabulary).tolist()

    def __call__(self, x: dict[Any, Any]) -> Array:
        _check_keys(x, textual=isinstance(self._keys[0], str))
        dtype = _value_type(x)
        return np.array([[x.get(key, blank(dtype)) for key in self._keys]], dtype)


@ml_op("CastMap")
def cast_map(x: dict[Any, Any], *, cast_to: str, map_form: str, max_map: int) -> Array:
    targets = {"TO_FLOAT": dtypes.FLOAT32, "TO_INT64": dtypes.INT64, "TO_STRING": dtypes.STRING}
    dtype = targets[one_of("cast_to", cast_to, targets)]
    _check_keys(x, textual=False)
    keys = sorted(x)
    values = np.array([_cast_value(x[key], dtype) for key in keys], dtype)
    if one_of("map_form", map_form, ("DENSE", "SPARSE")) == "DENSE":
        return values[None]
    require(all(0 <= key < max_map for key in keys), f"each key must be from 0 to {max_map - 1}.")
    limits.check_tensor_size([max_map], dtype.itemsize)
    y = np.full((1, max_map), _cast_value(0.0, dtype), dtype)
    y[0, keys] = values
    return y


def _cast_value(value: Any, dtype: dtypes.DType) -> object:
    if dtype == dtypes.STRING:
        return value if isinstance(value, str) else str(np.float32(value))
    if isinstance(value, str):
        return convert(np.array(value, object), dtype).item()
    return int(value) if dtype == dtypes.INT64 else float(value)


def _check_keys(x: dict[Any, Any], *, textual: bool) -> None:
    require(isinstance(x, dict), "the input must be one map.")
    require(
        all(isinstance(key, str) == textual for key in x),
        f"the map's keys must be {'strings' if textual else 'integers'}.",
    )


def _value_type(x: dict[Any, Any]) -> dtypes.DType:
    """NumPy scalars carry their type. Python's floats stand for float32, as in every common export."""
    values = list(x.values())
    if values and isinstance(values[0], str):
        return dtypes.STRING
    if values and isinstance(values[0], np.generic | np.ndarray):
        return np.dtype(values[0].dtype)
    return dtypes.INT64 if values and all(isinstance(value, int) for value in values) else dtypes.FLOAT32
