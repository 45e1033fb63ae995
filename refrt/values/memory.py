"""Questions about the memory behind an array: whose it is, where it lies, and which parts of it can be viewed."""

import functools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from refrt.values.arrays import Array


def byte_size(data: Any) -> int:
    return int(math.prod(data.shape) * np.dtype(data.dtype).itemsize)


def owner(array: Array) -> Array:
    """The array that `array` is a view of, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def location(data: Any) -> Hashable:
    """Equal for two tensors of one shape exactly when they are the same elements in memory."""
    if isinstance(data, np.ndarray):
        address = data.ctypes.data  # __array_interface__ interns its keys anew, which now and then allocates megabytes.
    elif hasattr(type(data), "__cuda_array_interface__"):
        address = data.__cuda_array_interface__["data"][0]
    else:
        return id(data)
    return address, tuple([stride for stride, size in zip(data.strides, data.shape, strict=True) if size > 1])


def has_views(data: object) -> bool:
    """Whether a part of the tensor can be viewed and written. A plugin's tensors are opaque."""
    return hasattr(type(data), "__setitem__")


def corner(buffer: Any, shape: tuple[int, ...]) -> Any:
    """The view of a buffer's first `shape` elements along each axis."""
    return buffer[_leading(shape)]


@functools.lru_cache(maxsize=16)
def _leading(shape: tuple[int, ...]) -> tuple[Any, ...]:
    """A decoder asks for one shape a hundred times in each step."""
    return (*map(slice, shape), ...)


def fits(shape: tuple[int, ...], capacity: tuple[int, ...]) -> bool:
    return len(shape) == len(capacity) and all(map(operator.le, shape, capacity))


def join_in(buffer: Any, parts: Sequence[Any], axis: int, holds_first: bool) -> Any | None:
    """Concatenate `parts` in the leading corner of `buffer`, and return that corner; or None if they do not fit there.

    A buffer that `holds_first` part already is only appended to.
    """
    if not -buffer.ndim <= axis < buffer.ndim:
        return None
    if not all(has_views(part) and (part.dtype, part.ndim) == (buffer.dtype, buffer.ndim) for part in parts):
        return None
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    if not fits(tuple(shape), buffer.shape) or len({part.swapaxes(0, axis).shape[1:] for part in parts}) > 1:
        return None
    result, start = corner(buffer, tuple(shape)), 0
    for number, part in enumerate(parts):
        end = start + part.shape[axis]
        if number or not holds_first:
            result.swapaxes(0, axis)[start:end] = part.swapaxes(0, axis)
        start = end
    return result
