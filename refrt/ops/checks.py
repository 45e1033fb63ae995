"""Readers and checks for attributes, and for the inputs that are read as Python numbers."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeGuard, TypeVar

import numpy as np

from refrt import limits
from refrt.errors import InvalidInputError, InvalidModelError, listed, quoted
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

T = TypeVar("T")

STORAGE_FLOATS = frozenset({dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32, dtypes.FLOAT64})
"""The floats in which models hold ordinary values. Narrower ones are quantized levels."""


def require(condition: object, message: str) -> None:
    """Refuse inputs that do not fit. `message` says what is wrong; the executor adds where."""
    if not condition:
        raise InvalidInputError(message)


def one_of(name: str, value: T, choices: Collection[T]) -> T:
    """Check an attribute that names one of several choices."""
    if value not in choices:
        raise InvalidModelError(f"its attribute {quoted(name)} is {quoted(value)}, not one of {listed(choices, 16)}.")
    return value


def require_positive(name: str, value: float) -> None:
    """Check an attribute that must be above 0."""
    if not value > 0:
        raise InvalidModelError(f'its attribute "{name}" must be positive, but is {value}.')


def float_type(name: str, element_type: int) -> DType:
    """The float type that an attribute such as `stash_type` names."""
    dtype = dtypes.from_code(element_type)
    if dtype not in STORAGE_FLOATS:
        shown = dtypes.display_name(dtype)
        raise InvalidModelError(f'its attribute "{name}" names {shown}, not a float of 16 bits or more.')
    return dtype


def as_list(name: str, x: Array) -> Array:
    """An input that the spec gives rank 1. Exporters also write a scalar, a row or a column."""
    if x.ndim == 1:
        return x
    if sum(size != 1 for size in x.shape) > 1:
        raise InvalidInputError(f"{name} must have rank 1, but has shape {list(x.shape)}.")
    return x.reshape(-1)


def present(x: Array | None) -> TypeGuard[Array]:
    """Whether an optional input is given. Exporters write an empty tensor for one that is not."""
    return x is not None and x.size > 0


def ints(values: Array | Sequence[int]) -> tuple[int, ...]:
    """Python integers from a host input, or from the attribute that stood for it in an older opset."""
    if isinstance(values, np.ndarray):
        return tuple(map(int, as_list("a list of integers", values).tolist()))
    return tuple(values)


def scalar(value: Array | float, name: str) -> Any:
    """A Python number from a host input of one element, or from the attribute that stood for it."""
    return single(name, value).item() if isinstance(value, np.ndarray) else value


def scalar_or(default: object, value: Array | None, name: str) -> Any:
    """`scalar` for an optional input."""
    return scalar(value, name) if present(value) else default


def single(name: str, x: Array) -> Array:
    """An input of one element as a tensor of rank 0. Unlike `scalar`, it stays on its device."""
    if x.size != 1:
        raise InvalidInputError(f"{name} must hold one element, but has shape {list(x.shape)}.")
    return x.reshape(())


def whole(value: float, name: str) -> int:
    """A count that a few operators take as a float."""
    if not math.isfinite(value):
        raise InvalidInputError(f"{name} must be a finite number, but is {value}.")
    return int(value)


def per_axis(values: Array | Sequence[int], name: str) -> tuple[int, ...]:
    """`ints` for a list with at most one entry an axis. A longer one is refused before it is multiplied or shown."""
    entries = ints(values)
    if len(entries) > limits.MAX_AXES:
        raise InvalidInputError(f"{name} has {len(entries):,} entries, but no tensor has over {limits.MAX_AXES} axes.")
    return entries


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidInputError(f"axis {axis} is out of range for rank {rank}.")
    return axis % rank


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    normal = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(normal)) != len(normal):
        raise InvalidInputError(f"the axes {list(normal)} name one axis twice.")
    return normal
