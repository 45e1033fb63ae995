"""`Tensor`: an array together with the device that it is on."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refrt.errors import InvalidInputError
from refrt.values import dlpack, dtypes, literals, operators
from refrt.values.arrays import Array
from refrt.values.device import HOST, Device, Memory, memory_of
from refrt.values.dtypes import DType
from refrt.values.memory import byte_size
from refrt.values.methods import ArrayMethods

_MAX_SHOWN_ELEMENTS = 64


def _unary(name: str) -> Callable[["Tensor"], Any]:
    return lambda x: operators.implementation()(name, x)


def _binary(name: str) -> Callable[["Tensor", Any], Any]:
    return lambda x, y: operators.implementation()(name, x, y)


def _both_ways(name: str) -> tuple[Callable[["Tensor", Any], Any], Callable[["Tensor", Any], Any]]:
    return _binary(name), lambda y, x: operators.implementation()(name, x, y)


class Tensor(ArrayMethods):
    """A tensor on the host or on a device. It shares the memory of the array or DLPack object that it is made from.

    Args:
        data: A NumPy or CuPy array, any DLPack object, or what `np.asarray` takes.
        memory: For a provider's own tensor, the memory that it came from.
    """

    __slots__ = ("__weakref__",)
    __array_priority__ = 1000  # So that `array + tensor` is the tensor's to compute.

    def __init__(self, data: Any, memory: Memory | None = None) -> None:
        if isinstance(data, Tensor):
            data, memory = data.data, data.memory
        elif memory is None:
            data = _as_array(data)
            memory = memory_of(data) or HOST
        self.data, self.memory = data, memory

    @classmethod
    def from_dlpack(cls, exporter: Any) -> "Tensor":
        """A tensor on the memory of an object that has a `__dlpack__` method, such as a PyTorch tensor."""
        if not hasattr(exporter, "__dlpack__"):
            raise InvalidInputError(f"a {type(exporter).__name__} has no __dlpack__ method.\nUse Tensor(data).")
        return cls(exporter)

    @property
    def device(self) -> Device:
        """Where its elements lie."""
        return self.memory.device

    @property
    def dtype(self) -> DType:
        """NumPy's type of its elements."""
        dtype: DType = np.dtype(self.data.dtype)
        return dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return tuple(self.data.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.data.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.nbytes // self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes that its elements take."""
        return byte_size(self.data)

    def numpy(self) -> Array:
        """The same memory as a NumPy array; for a tensor on a device, a copy."""
        return self.memory.download(self.data)

    def cpu(self) -> "Tensor":
        """The tensor itself if it is on the host, and otherwise a copy there."""
        return self if self.memory is HOST else Tensor(self.numpy(), HOST)

    def tolist(self) -> Any:
        """Its elements as nested lists of Python's numbers."""
        return self.numpy().tolist()

    def item(self) -> Any:
        """Its only element, as a number of Python's."""
        if self.size != 1:
            raise InvalidInputError(f"a tensor of shape {list(self.shape)} is not one number.\nReduce it first.")
        return self.numpy().item()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False and self.memory is not HOST:
            raise ValueError(f"a tensor on {self.device} cannot become a NumPy array without a copy")
        return np.array(self.numpy(), dtype, copy=copy)

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        """NumPy's functions give NumPy's results. Left alone, they would call the methods of the same names."""
        arguments = tuple(map(_for_numpy, arguments))
        keywords = {name: _for_numpy(value) for name, value in keywords.items()}
        return np.empty(0).__array_function__(function, (), arguments, keywords)

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, index = self._exporter().__dlpack_device__()
        return kind, index

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """`stream` is the consumer's, which a device's library makes wait for the tensor. The host has none."""
        options = {"max_version": max_version, "dl_device": dl_device, "copy": copy}
        given = {name: value for name, value in options.items() if value is not None}
        if self.memory is not HOST:
            return self._exporter().__dlpack__(stream=stream, **given)
        if stream not in (None, -1):
            raise BufferError("a tensor on the host takes no stream")
        return dlpack.export_array(self.data, **given)

    def _exporter(self) -> Any:
        if not hasattr(self.data, "__dlpack__"):
            raise BufferError(f"the memory of {self.device} cannot be shared through DLPack; use numpy() for a copy")
        return self.data

    def __repr__(self) -> str:
        heading = f"Tensor({dtypes.display_name(self.dtype)}{list(self.shape)} on {self.device}"
        if self.memory is not HOST and self.size > _MAX_SHOWN_ELEMENTS:
            return f"{heading})"
        content = np.array2string(self.numpy(), separator=", ", threshold=_MAX_SHOWN_ELEMENTS, prefix=" " * 7)
        separator = "\n" + " " * 7 if "\n" in content else " "
        return f"{heading},{separator}{content})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("truediv")
    __floordiv__, __rfloordiv__ = _both_ways("floordiv")
    __mod__, __rmod__ = _both_ways("mod")
    __pow__, __rpow__ = _both_ways("pow")
    __matmul__, __rmatmul__ = _both_ways("matmul")
    __and__, __rand__ = _both_ways("and_")
    __or__, __ror__ = _both_ways("or_")
    __xor__, __rxor__ = _both_ways("xor")
    __lshift__, __rlshift__ = _both_ways("lshift")
    __rshift__, __rrshift__ = _both_ways("rshift")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __neg__, __pos__, __abs__, __invert__ = _unary("neg"), _unary("pos"), _unary("abs"), _unary("invert")
    __getitem__ = _binary("getitem")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None else operators.implementation()("eq", self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if other is None else operators.implementation()("ne", self, other)


def _for_numpy(x: Any) -> Any:
    return x.numpy() if isinstance(x, Tensor) else x


def _as_array(data: Any) -> Any:
    """A NumPy or CuPy array of one of ONNX's element types."""
    if hasattr(data, "__dlpack__") and memory_of(data) is None:
        return dlpack.import_array(data)
    array = _as_host_array(data) if memory_of(data) in (None, HOST) else data
    dtypes.to_code(array.dtype)  # It raises for any other type.
    return array


def _as_host_array(data: Any) -> Array:
    try:
        array = literals.as_array(data)
    except (TypeError, ValueError) as error:
        raise InvalidInputError(f"the data cannot be read as an array: {str(error)[:200]}") from error
    if array.dtype.kind in "UT":
        # From the data itself: NumPy's own text type drops trailing null characters, and turns numbers into text.
        array = np.array(data, object)
    elif not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype == dtypes.STRING and not all(isinstance(item, str) for item in array.flat):
        raise InvalidInputError("the data must hold only numbers or only strings, and no other objects.")
    return array
