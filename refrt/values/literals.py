"""Python's numbers and strings, alone or in nested lists, as arrays.

NumPy gives a list one type for all its items. That is float64 for [2**63 + 1, 1] and for [2**53 + 1, 1.0], and it
loses the low bits. Here no integer passes through a float.
"""

import decimal
import numbers
from typing import Any

import ml_dtypes
import numpy as np

from refrt.errors import printable
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

EXACT_IN_FLOAT64 = 2**53
"""A float64 of a smaller magnitude cannot have come from rounding an integer."""


class MisfitError(ValueError):
    """An item that the wanted type cannot hold. The text completes a sentence such as "the input has ..."."""

    def __init__(self, item: object, index: tuple[int, ...], dtype: DType) -> None:
        shown = printable(repr(item) if isinstance(item, str | bytes) else str(item))[:60]
        super().__init__(f"{shown}{f' at {list(index)}' * bool(index)}, which is no {dtypes.display_name(dtype)}")
        self.index = index


def as_array(data: Any) -> Array:
    """`np.asarray`, but a list of nothing but integers always gets an integer type."""
    array = np.asarray(data)
    if array.dtype != dtypes.FLOAT64 or not isinstance(data, list | tuple) or not array.size:
        return array
    if (array != np.rint(array)).any() or not all(map(is_integer, items_of(data).flat)):
        return array
    return as_type(data, dtypes.INT64 if array.min() < 0 else np.dtype(np.uint64))


@np.errstate(all="ignore")
def as_type(data: Any, dtype: DType) -> Array:
    """The items as `dtype`. A float type rounds them. Any other must hold them exactly, or it is a `MisfitError`."""
    given, exact = np.asarray(data), dtype in dtypes.INTEGERS or dtype == dtypes.BOOL
    if not given.size:
        return given.astype(dtype)
    if dtype != dtypes.STRING and given.dtype.kind in ("biufc" if dtype.kind == "c" else "biuf"):
        array = given.astype(dtype)
        if not exact or (not may_be_rounded(given) and np.array_equal(array, given)):
            return array
    items = items_of(data)
    values = [_held(item, dtype) for item in items.flat]
    if None in values:
        index = tuple(map(int, np.unravel_index(values.index(None), items.shape)))
        raise MisfitError(items[index], index, dtype)
    return np.array(values, dtype).reshape(items.shape)


def may_be_rounded(array: Array) -> bool:
    """Whether NumPy may have rounded an integer when it made `array` of a list."""
    return array.dtype == dtypes.FLOAT64 and bool((abs(array) >= EXACT_IN_FLOAT64).any())


def items_of(data: Any) -> Array:
    """Each item in the type that it came in, as one of Python's own objects."""
    items = np.array(data, object)
    for position, item in enumerate(items.flat):
        if getattr(item, "shape", None) == ():
            items.flat[position] = item.item()
    return items


def is_integer(item: object) -> bool:
    return isinstance(item, numbers.Integral)


def _held(item: Any, dtype: DType) -> complex | str | None:
    """The item as the Python value from which NumPy makes a `dtype`, or None if there is none."""
    if dtype == dtypes.STRING:
        return item if isinstance(item, str) else None
    kinds = numbers.Number if dtype.kind == "c" else (numbers.Real, decimal.Decimal)
    if not isinstance(item, kinds):
        return None
    number: Any = item
    try:
        if dtype.kind == "c" or dtype in dtypes.FLOATS:
            return complex(number) if dtype.kind == "c" else float(number)
        whole = int(number)
    except (OverflowError, ValueError):
        return None
    describe: Any = ml_dtypes.iinfo
    least, most = (0, 1) if dtype == dtypes.BOOL else (describe(dtype).min, describe(dtype).max)
    return whole if whole == number and least <= whole <= most else None
