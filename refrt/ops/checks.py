"""Small readers and checks that operators of all families share."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from refrt.errors import InvalidInputError, InvalidModelError, listed, quoted
from refrt.values import dtypes
from refrt.values.arrays import Array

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


def ints(values: Array | Sequence[int]) -> tuple[int, ...]:
    """Python integers from a host input, or from the attribute that stood for it in an older opset."""
    if isinstance(values, np.ndarray):
        require(values.ndim <= 1, f"expected a list of integers, but got a tensor of shape {list(values.shape)}.")
        return tuple(map(int, values.reshape(-1).tolist()))
    return tuple(values)


def scalar(value: Array | float, name: str) -> Any:
    """A Python number from a host input of one element, or from the attribute that stood for it."""
    if not isinstance(value, np.ndarray):
        return value
    require(value.size == 1, f"{name} must hold one element, but has shape {list(value.shape)}.")
    return value.item()


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidInputError(f"axis {axis} is out of range for rank {rank}.")
    return axis % rank


def normalize_axes(axes: Iterable[int], rank: int) -> tuple[int, ...]:
    normal = tuple(normalize_axis(axis, rank) for axis in axes)
    if len(set(normal)) != len(normal):
        raise InvalidInputError(f"the axes {list(normal)} name one axis twice.")
    return normal
