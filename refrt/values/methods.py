"""NumPy's methods on a tensor. Each is computed by the library that holds the data, and so stays on its device."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from refrt.errors import InvalidInputError, UnsupportedError
from refrt.values import dtypes
from refrt.values.device import HOST, Memory
from refrt.values.dtypes import DType, checked_dtype
from refrt.values.memory import has_views

Axes: TypeAlias = int | tuple[int, ...] | None

_USER_DEFINED = 2  # As `dtype.isbuiltin` has it.


class ArrayMethods:
    """The base of `Tensor`. A result has the shape and the element type that NumPy gives."""

    __slots__ = ("data", "memory")

    data: Any
    """The NumPy array, the CuPy array or the provider's own object."""
    memory: Memory

    @property
    def T(self) -> Self:
        """A view with the axes in reverse order."""
        return self.transpose()

    @property
    def mT(self) -> Self:
        """A view with the last two axes swapped, which transposes each matrix of a batch."""
        return self.swapaxes(-1, -2)

    def transpose(self, *axes: int | Sequence[int]) -> Self:
        """A view with the axes in this order, or else in reverse."""
        return self._moved("transpose", *axes)

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        """A view with two axes swapped."""
        return self._moved("swapaxes", axis1, axis2)

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """The same elements in another shape, as a view if possible. One size may be -1, and 0 means 0."""
        return self._moved("reshape", *shape)

    def squeeze(self, axis: Axes = None) -> Self:
        """A view without these axes of size 1, or else without all such axes."""
        return self._moved("squeeze", axis)

    def ravel(self) -> Self:
        """The elements along one axis, as a view if possible."""
        return self._moved("ravel")

    def flatten(self) -> Self:
        """A copy of the elements along one axis."""
        return self._moved("flatten")

    def copy(self) -> Self:
        """A contiguous copy on the same device."""
        return self._moved("copy")

    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Self:
        """The numbers in another element type. With `copy=False`, a tensor of that type shares its memory."""
        wanted = checked_dtype(dtype)
        if wanted != self.data.dtype and dtypes.STRING in (wanted, self.data.dtype):
            raise InvalidInputError("astype converts only numbers.\nFor text, use eager.ops.cast.")
        with self._explained("astype"):
            return self._holding(_converted(self.data, wanted, copy))

    def sum(self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Self:
        """The sum along these axes, or of all elements. Narrow integers and booleans add up in 64 bits."""
        return self._computed("sum", axis=axis, dtype=dtype, keepdims=keepdims)

    def prod(self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Self:
        """The product along these axes, or of all elements."""
        return self._computed("prod", axis=axis, dtype=dtype, keepdims=keepdims)

    def mean(self, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False) -> Self:
        """The mean along these axes, or of all elements. That of integers is float64."""
        return self._computed("mean", axis=axis, dtype=dtype, keepdims=keepdims)

    def var(self, axis: Axes = None, dtype: DTypeLike | None = None, *, ddof: int = 0, keepdims: bool = False) -> Self:
        """The variance. Its divisor is the number of elements less `ddof`."""
        return self._computed("var", axis=axis, dtype=dtype, ddof=ddof, keepdims=keepdims)

    def std(self, axis: Axes = None, dtype: DTypeLike | None = None, *, ddof: int = 0, keepdims: bool = False) -> Self:
        """The square root of `var`."""
        return self._computed("std", axis=axis, dtype=dtype, ddof=ddof, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        """The largest element, or NaN if there is one."""
        return self._computed("max", axis=axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        """The smallest element, or NaN if there is one."""
        return self._computed("min", axis=axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Self:
        """The index of the first largest element along an axis, or else in the flattened tensor."""
        return self._computed("argmax", axis=axis, keepdims=keepdims)

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> Self:
        """The index of the first smallest element along an axis, or else in the flattened tensor."""
        return self._computed("argmin", axis=axis, keepdims=keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        """Whether any element is not zero."""
        return self._computed("any", axis=axis, keepdims=keepdims)

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        """Whether no element is zero."""
        return self._computed("all", axis=axis, keepdims=keepdims)

    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None) -> Self:
        """The running sums along an axis, or else along the flattened tensor."""
        return self._computed("cumsum", axis=axis, dtype=dtype)

    def round(self, decimals: int = 0) -> Self:
        """Each element to so many decimals. A tie goes to the even neighbour."""
        return self._computed("round", decimals=decimals)

    def clip(self, min: Any = None, max: Any = None) -> Self:
        """Each element within two bounds. A bound is a number, None, or a tensor on the same device."""
        return self._computed("clip", *(x.data if isinstance(x, ArrayMethods) else x for x in (min, max)))

    def _moved(self, name: str, *arguments: Any) -> Self:
        with self._explained(name):
            return self._holding(getattr(self.data, name)(*arguments))

    def _computed(self, name: str, *arguments: Any, **keywords: Any) -> Self:
        """Floats below 32 bits are computed in float32 and rounded once, or a sum of bfloat16 would stall at 256."""
        own = np.dtype(self.data.dtype)
        if own == dtypes.STRING:
            raise InvalidInputError(f"{name} needs numbers, but the tensor holds text.")
        with self._explained(name):
            wide = _computing_type(own)
            if keywords.get("dtype") is not None:
                own = checked_dtype(keywords["dtype"])
                keywords["dtype"] = _computing_type(own)
            result = self._holding(getattr(_converted(self.data, wide), name)(*arguments, **keywords))
            has_other_types = any(getattr(x, "dtype", own) != own for x in arguments)
            if result.data.dtype == _computing_type(own) and not has_other_types:
                result.data = _converted(result.data, own)
            return result

    @contextlib.contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        if not has_views(self.data):
            raise UnsupportedError(f"a tensor on {self.memory.device} has no {name}.\nUse x.cpu() first.")
        try:
            with np.errstate(all="ignore"):
                yield
        except (IndexError, OverflowError, TypeError, ValueError) as error:
            tensor = f"{dtypes.display_name(self.data.dtype)}{list(self.data.shape)}"
            raise InvalidInputError(f"{name} does not fit a tensor of {tensor}: {error}") from error

    def _holding(self, data: Any) -> Self:
        result = object.__new__(type(self))
        result.data, result.memory = np.asarray(data) if self.memory is HOST else data, self.memory
        return result


def _computing_type(dtype: DType) -> DType:
    if dtype in dtypes.INTEGERS and dtype.isbuiltin == _USER_DEFINED:  # Their own sums would wrap at 2 or 4 bits.
        return np.dtype(np.uint8 if dtype.name.startswith("u") else np.int8)
    return dtypes.FLOAT32 if dtype in dtypes.FLOATS and dtype.itemsize < 4 else dtype


def _converted(data: Any, dtype: DType, copy: bool = False) -> Any:
    """ml_dtypes has no casts between some of its own types, and float32 holds all of those exactly."""
    if dtype != data.dtype and dtype.isbuiltin == data.dtype.isbuiltin == _USER_DEFINED:
        data = data.astype(dtypes.FLOAT32)
    return data.astype(dtype, copy=copy)
