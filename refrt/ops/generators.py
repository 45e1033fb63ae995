"""Operators that make a tensor from attributes or from a few numbers."""

import math
from collections.abc import Sequence

import numpy as np

from refrt import limits
from refrt.errors import InvalidModelError
from refrt.ops.checks import normalize_axis, one_of, require, scalar, whole
from refrt.ops.registry import op
from refrt.ops.shape import along, checked_shape
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace, read_only


@op("Constant")
class Constant:
    def __init__(
        self,
        *,
        value: Array | None = None,
        sparse_value: Array | None = None,
        value_float: float | None = None,
        value_floats: Sequence[float] | None = None,
        value_int: int | None = None,
        value_ints: Sequence[int] | None = None,
        value_string: str | None = None,
        value_strings: Sequence[str] | None = None,
    ) -> None:
        forms = (
            (None, (value, sparse_value)),
            (dtypes.FLOAT32, (value_float, value_floats)),
            (dtypes.INT64, (value_int, value_ints)),
            (dtypes.STRING, (value_string, value_strings)),
        )
        given = [np.asarray(item, dtype) for dtype, items in forms for item in items if item is not None]
        if len(given) != 1:
            raise InvalidModelError(f"exactly one attribute must give its value, but {len(given)} do.")
        self._value = read_only(given[0])

    def __call__(self) -> Array:
        return self._value


@op("ConstantOfShape", host=["shape"])
def constant_of_shape(shape: Array, *, value: Array | None) -> Array:
    if value is None:
        value = np.zeros(1, dtypes.FLOAT32)
    if value.size != 1:
        raise InvalidModelError(f'its attribute "value" must hold one element, but has shape {list(value.shape)}.')
    return np.full(checked_shape(shape, value.dtype), value.reshape(()), value.dtype)


@op("EyeLike", widen=False)
def eye_like(x: Array, *, dtype: int | None, k: int) -> Array:
    require(x.ndim == 2, f"the input must be a matrix, but has shape {list(x.shape)}.")
    xp, (rows, columns) = namespace(x), x.shape
    ones = xp.arange(columns) - xp.arange(rows)[:, None] == k
    return ones.astype(x.dtype if dtype is None else dtypes.from_code(dtype))


@op("Range", host=["start", "limit", "delta"], widen=False)
def range_of(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    first, end, step = scalar(start, "start"), scalar(limit, "limit"), scalar(delta, "delta")
    require(step != 0, "delta is 0.")
    if start.dtype in dtypes.INTEGERS:
        working, count = dtypes.INT64, -((first - end) // step)
    else:
        working = start.dtype
        if working in dtypes.NARROW_FLOATS:
            working = dtypes.from_code(one_of("stash_type", stash_type, sorted(map(dtypes.to_code, dtypes.FLOATS))))
        steps = (float(end) - float(first)) / float(step)
        require(steps < math.inf, f"the range from {first} to {end} in steps of {step} has no finite length.")
        count = math.ceil(max(steps, 0))
    limits.check_tensor_size([count], 8)
    return working.type(first) + np.arange(max(count, 0)).astype(working, copy=False) * working.type(step)


@op("OneHot", host=["depth"], widen=False)
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int, version: int) -> Array:
    require(values.shape == (2,), f"values must be [off, on], but has shape {list(values.shape)}.")
    xp, axis = namespace(indices, values), normalize_axis(axis, indices.ndim + 1)
    classes = whole(scalar(depth, "depth"), "depth")
    require(classes >= 0, f"depth is {classes}, but cannot be negative.")
    limits.check_tensor_size([indices.size, classes], values.itemsize)
    hot = xp.expand_dims(indices, axis).astype(dtypes.INT64)
    if version >= 11 and indices.dtype.kind != "u":  # Before, a negative index was out of range.
        hot = xp.where(hot < 0, hot + classes, hot)
    return xp.where(hot == along(xp.arange(classes), axis, hot.ndim), values[1:], values[:1])
