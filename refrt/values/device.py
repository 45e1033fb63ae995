"""Where a tensor lives, and how it gets there."""

import functools
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from refrt.errors import UnsupportedError
from refrt.values.arrays import Array
from refrt.values.dtypes import DType


@dataclass(frozen=True)
class Device:
    """A memory space: "cpu", "cuda", or the name that a plugin gives its own."""

    kind: str = "cpu"
    index: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "cpu" else f"{self.kind}:{self.index}"


CPU = Device()


class Memory(ABC):
    """Allocates tensors on one device and copies them across its border.

    A device tensor is any object with `shape` and `dtype`; it is freed when the last reference goes.
    `stream` is a stream of the provider that owns this memory, or None to copy at once.
    """

    device: Device

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Any: ...

    @abstractmethod
    def upload(self, array: Array, stream: Any = None) -> Any: ...

    @abstractmethod
    def download(self, tensor: Any, stream: Any = None) -> Array:
        """A host copy, which is complete when this returns."""

    def tensor_at(self, address: int, shape: tuple[int, ...], dtype: DType) -> Any:
        """A dense tensor in memory that belongs to another runtime, which must keep it while it is used."""
        raise UnsupportedError(f"{self.device} cannot use memory by its address.")

    def copy_into(self, target: Any, source: Any, stream: Any = None) -> None:
        """Copy within this memory. One that has streams overrides this, to queue the copy on `stream`."""
        target[...] = source


class _HostMemory(Memory):
    device = CPU

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Array:
        return np.empty(shape, dtype)

    def upload(self, array: Array, stream: Any = None) -> Array:
        return array

    def download(self, tensor: Array, stream: Any = None) -> Array:
        return tensor


HOST = _HostMemory()


class _CupyMemory(Memory):
    """Serves CuPy arrays that come from a caller, not from a provider."""

    def __init__(self, index: int) -> None:
        self.device = Device("cuda", index)
        self._cupy = sys.modules["cupy"]

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Any:
        with self._cupy.cuda.Device(self.device.index):
            return self._cupy.empty(shape, dtype)

    def upload(self, array: Array, stream: Any = None) -> Any:
        with self._cupy.cuda.Device(self.device.index):
            return self._cupy.array(array)

    def download(self, tensor: Any, stream: Any = None) -> Array:
        array: Array = tensor.get()
        return array


_cupy_memory = functools.cache(_CupyMemory)


def memory_of(data: object) -> Memory | None:
    """The memory of a NumPy or CuPy array; None for anything else."""
    if isinstance(data, np.ndarray):
        return HOST
    cupy = sys.modules.get("cupy")
    return _cupy_memory(data.device.id) if cupy is not None and isinstance(data, cupy.ndarray) else None
