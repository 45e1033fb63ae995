"""WebNN's element types and shapes, and the conversion of a caller's data to them."""

import math
import numbers
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from refrt import limits
from refrt.errors import InvalidInputError, listed, quoted
from refrt.values import literals
from refrt.values.arrays import Array, read_only

DATA_TYPES = ("float32", "float16", "int32", "uint32", "int64", "uint64", "int8", "uint8")
MAX_DIMENSION = 2**31 - 1
MAX_RANK = 16

Shape: TypeAlias = tuple[int, ...]
Data: TypeAlias = ArrayLike | bytes | bytearray | memoryview


def data_type_name(data_type: DTypeLike) -> str:
    """WebNN's name for a type that is given by that name, or as NumPy's."""
    try:
        name = data_type if isinstance(data_type, str) else np.dtype(data_type).name
    except TypeError:
        name = repr(data_type)
    if name not in DATA_TYPES:
        raise InvalidInputError(f"WebNN has no data type {quoted(name)}.\nIts types are {listed(DATA_TYPES)}.")
    return name


def whole_numbers(what: str, values: Any, least: int, most: int = MAX_DIMENSION) -> Shape:
    try:
        if isinstance(values, str | bytes | Mapping | set):
            raise TypeError
        items = tuple(map(operator.index, values))
    except TypeError:
        raise InvalidInputError(f"{what} is {quoted(values)}, but must be a list of whole numbers.") from None
    if not all(least <= item <= most for item in items):
        raise InvalidInputError(f"{what} is {list(items[:MAX_RANK])}, but each must lie from {least} to {most:,}.")
    return items


@dataclass(frozen=True, init=False)
class MLOperandDescriptor:
    """A shape, in which every size is known and positive, and a data type."""

    shape: Shape
    data_type: str

    def __init__(self, shape: Iterable[int], data_type: DTypeLike = "float32") -> None:
        object.__setattr__(self, "shape", whole_numbers("the shape", shape, least=1))
        object.__setattr__(self, "data_type", data_type_name(data_type))
        if len(self.shape) > MAX_RANK:
            raise InvalidInputError(f"the shape has {len(self.shape)} axes, but may have at most {MAX_RANK}.")
        if (count := math.prod(self.shape)) > MAX_DIMENSION:
            raise InvalidInputError(
                f"the shape {list(self.shape)} has {count:,} elements, but WebNN allows at most {MAX_DIMENSION:,}."
            )
        limits.check_tensor_size(self.shape, np.dtype(self.data_type).itemsize)

    def __str__(self) -> str:
        return f"{self.data_type}{list(self.shape)}"


class Described:
    """What operands and tensors have in common."""

    descriptor: MLOperandDescriptor

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self.descriptor.shape

    @property
    def data_type(self) -> str:
        """WebNN's name of the type of its elements, such as "float32"."""
        return self.descriptor.data_type

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.descriptor})"


DescriptorLike: TypeAlias = MLOperandDescriptor | Mapping[str, Any]
"""The spec's dictionary has the keys "shape" and "dataType", which may also be spelled "data_type"."""
ShapeOrDescriptor: TypeAlias = Iterable[int] | DescriptorLike


def _from_dictionary(fields: Mapping[str, Any]) -> MLOperandDescriptor:
    for key in ("data_type", "dataType"):
        if fields.keys() == {"shape", key}:
            return MLOperandDescriptor(fields["shape"], fields[key])
    raise InvalidInputError(f'a descriptor has the keys "shape" and "data_type", not {listed(fields)}.')


def describe(shape: ShapeOrDescriptor, data_type: DTypeLike | None) -> MLOperandDescriptor:
    """The descriptor for a call that takes one, or a shape and a type."""
    if isinstance(shape, Mapping):
        shape = _from_dictionary(shape)
    if not isinstance(shape, MLOperandDescriptor):
        return MLOperandDescriptor(shape, "float32" if data_type is None else data_type)
    if data_type is not None:
        raise InvalidInputError("a descriptor already holds a data type.\nGive it alone, or give a shape and a type.")
    return shape


def cast_number(what: str, value: object, data_type: str) -> Array:
    """A scalar by the spec's casting: the nearest value of the type, where integers saturate and take NaN as 0."""
    if not isinstance(value, numbers.Real):
        raise InvalidInputError(f"{what} is {quoted(value)}, but must be a number.")
    number = int(value) if isinstance(value, numbers.Integral) else float(value)
    if data_type.startswith("float"):
        with np.errstate(over="ignore"):
            return np.array(min(max(number, -1e300), 1e300) if number == number else number, data_type)
    bounds = np.iinfo(data_type)
    return np.array(round(min(max(number, bounds.min), bounds.max)) if number == number else 0, data_type)


def as_array(what: str, data: Data, data_type: str) -> Array:
    """A copy of raw bytes, of an array of this very type, or of Python's numbers if they fit it."""
    try:
        if isinstance(data, memoryview) and data.format != "B":  # A typed view is held to its type, as an array is.
            data = np.asarray(data)
        if isinstance(data, bytes | bytearray | memoryview):
            return np.frombuffer(bytes(data), data_type)
        if not hasattr(data, "dtype"):
            return np.asarray(literals.as_type(data, np.dtype(data_type)), order="C")
        given = np.asarray(data)
        if given.dtype.name != data_type:
            raise InvalidInputError(
                f"{what} is {given.dtype.name}, but must be {data_type}.\nConvert it with .astype(np.{data_type})."
            )
        return np.array(given, data_type, order="C")
    except literals.MisfitError as error:
        raise InvalidInputError(f"{what} cannot be read as {data_type}: it has {error}.") from error
    except (ValueError, TypeError) as error:
        raise InvalidInputError(f"{what} cannot be read as {data_type}: {str(error)[:200]}.") from error


def fill(what: str, data: Data, descriptor: MLOperandDescriptor) -> Array:
    """A read-only copy of `data`, which has the descriptor's shape, or is flat as the spec's buffers are."""
    array = as_array(what, data, descriptor.data_type)
    if array.shape != descriptor.shape and (array.ndim > 1 or array.size != math.prod(descriptor.shape)):
        raise InvalidInputError(
            f"{what} has shape {list(array.shape)}, but must fill {descriptor}.\nGive it that shape, or a flat one."
        )
    return read_only(array.reshape(descriptor.shape))
