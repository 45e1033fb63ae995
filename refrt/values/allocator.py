"""Allocates tensors in one memory, and counts them."""

import contextlib
import functools
import math
import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refrt import _forks, limits
from refrt.errors import InvalidInputError, LimitError, quoted
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.device import HOST, Device, Memory
from refrt.values.dtypes import DType, checked_dtype
from refrt.values.memory import byte_size, owner
from refrt.values.tensor import Tensor

_ALIGNMENT = 64


@dataclass(frozen=True)
class DeviceAllocationCounts:
    """What an allocator has done so far."""

    allocations: int = 0
    frees: int = 0
    allocated_bytes: int = 0
    freed_bytes: int = 0

    @property
    def live_bytes(self) -> int:
        """The bytes that have been allocated and not yet freed."""
        return self.allocated_bytes - self.freed_bytes


class Allocator:
    """Makes tensors on one device, and frees each with its last view.

    Get one from `refrt.cpu_allocator` or from `InferenceSession.allocator`.
    """

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self._counts: Counter[str] = Counter()
        self._lock = _forks.lock()  # A finalizer may run while this thread counts.

    @property
    def device(self) -> Device:
        """Where its tensors lie."""
        return self.memory.device

    @property
    def counts(self) -> DeviceAllocationCounts:
        """How many tensors and bytes it has allocated and freed so far."""
        with self._lock:
            return DeviceAllocationCounts(**self._counts)

    def allocate(self, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Tensor:
        """A tensor of zeros on the host, aligned to 64 bytes; on a device, its content is undefined."""
        shape, dtype = checked_shape(shape, "a tensor's shape"), checked_dtype(dtype)
        limits.check_tensor_size(shape, dtype.itemsize)
        try:
            data = _aligned_zeros(shape, dtype) if self.memory is HOST else self.memory.allocate(shape, dtype)
        except (MemoryError, ValueError) as error:
            raise LimitError(f"a tensor of shape {list(shape)} does not fit on {self.device}.") from error
        size = byte_size(data)
        self._count(allocations=1, allocated_bytes=size)
        with contextlib.suppress(TypeError):  # A provider's tensor may take no weak references.
            holder = owner(data) if isinstance(data, np.ndarray) else data
            weakref.finalize(holder, self._count, frees=1, freed_bytes=size)
        return Tensor(data, self.memory)

    def _count(self, **amounts: int) -> None:
        with self._lock:
            self._counts.update(amounts)


@functools.cache
def cpu_allocator() -> Allocator:
    """The process's allocator of host tensors."""
    return Allocator(HOST)


def checked_shape(shape: Any, what: str) -> tuple[int, ...]:
    is_list = isinstance(shape, list | tuple) or (isinstance(shape, np.ndarray) and shape.ndim == 1)
    if not is_list or not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise InvalidInputError(f"{what} is a list of sizes, none of them negative, not {quoted(shape)}.")
    return tuple(map(int, shape))


def _aligned_zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    if dtype == dtypes.STRING:
        return np.full(shape, "", object)
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
