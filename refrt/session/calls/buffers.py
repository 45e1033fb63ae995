"""Finds or allocates the buffer of a new binding, and checks it against the model."""

import dataclasses
import math
import weakref
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from refrt.errors import InvalidInputError, UnsupportedError, listed, quoted
from refrt.session.meta import IoMeta
from refrt.session.planning.cache import PlanCache
from refrt.values import dtypes
from refrt.values.allocator import Allocator, DeviceAllocationCounts, checked_shape
from refrt.values.device import CPU, HOST, Device
from refrt.values.dtypes import DType, checked_dtype
from refrt.values.memory import has_views, owner
from refrt.values.tensor import Tensor

_T = TypeVar("_T")


class Buffers:
    """A session's allocators, one for each device of its providers."""

    def __init__(self, plans: PlanCache) -> None:
        self._plans = plans
        memories = [HOST, *(provider.memory for provider in reversed(plans.resources.providers))]
        self._allocators = {str(memory.device): Allocator(memory) for memory in memories}

    @property
    def counts(self) -> DeviceAllocationCounts:
        counts = (dataclasses.astuple(allocator.counts) for allocator in self._allocators.values())
        return DeviceAllocationCounts(*map(sum, zip(*counts, strict=True)))

    def allocator(self, device: Device | str) -> Allocator:
        for name in (str(device), f"{device}:0"):
            if name in self._allocators:
                return self._allocators[name]
        raise InvalidInputError(f"no provider of this session is on {quoted(device)}.\nUse {listed(self._allocators)}.")

    def make(
        self,
        input: str | None,
        output: str | None,
        metas: Sequence[IoMeta],
        buffer: Any,
        capacity: Sequence[int] | None,
        dtype: Any,
        device: Device | str | None,
    ) -> Tensor:
        """`metas` describe the input and the output, as far as the model declares them."""
        wanted_dtype = None if dtype is None else checked_dtype(dtype)
        sizes = None if capacity is None else checked_shape(capacity, "a binding's capacity")
        if buffer is not None:
            tensor = _adopt(buffer, writable=output is not None)
            _check_agrees("capacity", sizes, tensor.shape)
            _check_agrees("dtype", wanted_dtype, tensor.dtype)
            _check_agrees("device", None if device is None else self.allocator(device).device, tensor.device)
            _check_against(metas, tensor.shape, tensor.dtype)
            return tensor
        wanted_dtype = _first([wanted_dtype, *(meta.dtype for meta in metas)])
        sizes = _first([sizes, *map(_fixed_shape, metas)])
        if wanted_dtype is None or sizes is None:
            missing = "dtype" if wanted_dtype is None else "capacity"
            raise InvalidInputError(f"the model does not fix the {missing} of {quoted(input or output)}.\nGive it.")
        _check_against(metas, sizes, wanted_dtype)
        allocator = self.allocator(self._home(input, output) if device is None else device)
        return self._allocate(allocator, sizes, wanted_dtype)

    def _home(self, input: str | None, output: str | None) -> Device:
        main = self._plans.main
        provider = main.device_writers.get(output) if input is None else main.device_readers.get(input)
        return CPU if provider is None else provider.memory.device

    def _allocate(self, allocator: Allocator, shape: tuple[int, ...], dtype: DType) -> Tensor:
        budget, size = self._plans.resources.settings.budget, math.prod(shape) * dtype.itemsize
        budget.reserve(size)
        try:
            tensor = allocator.allocate(shape, dtype)
        except BaseException:
            budget.release(size)
            raise
        storage = owner(tensor.data) if isinstance(tensor.data, np.ndarray) else tensor.data
        takes_weak_references = hasattr(storage, "__weakref__") or has_views(storage)
        weakref.finalize(storage if takes_weak_references else tensor, budget.release, size)
        return tensor


def _first(choices: Sequence[_T | None]) -> _T | None:
    return next((choice for choice in choices if choice is not None), None)


def _check_agrees(name: str, wanted: object, actual: object) -> None:
    if wanted is not None and wanted != actual:
        raise InvalidInputError(f"the buffer's {name} is {actual}, not {wanted}.\nLeave {name} out.")


def _adopt(buffer: Any, writable: bool) -> Tensor:
    if not hasattr(buffer, "__dlpack__"):
        raise InvalidInputError(
            f"a {type(buffer).__name__} cannot be shared.\nBind an array, a Tensor or a DLPack object."
        )
    tensor = Tensor(buffer)
    if isinstance(data := tensor.data, np.ndarray):
        if not data.flags.aligned or (isinstance(buffer, np.ndarray) and buffer.dtype != data.dtype):
            raise InvalidInputError("the buffer is not aligned, or not in native byte order.\nBind a copy of it.")
        if writable and not data.flags.writeable:
            raise InvalidInputError("the buffer is read-only, so no output can go into it.\nBind a writable array.")
    elif writable and not has_views(data):
        raise UnsupportedError(f"no output can go into your own tensor on {tensor.device}.\nGive a capacity instead.")
    return tensor


def _fixed_shape(meta: IoMeta) -> tuple[int, ...] | None:
    sizes = tuple(size for size in meta.shape or () if isinstance(size, int))
    return sizes if sizes == meta.shape else None


def _check_against(metas: Sequence[IoMeta], capacity: tuple[int, ...], dtype: DType) -> None:
    for meta in metas:
        if meta.dtype is None and not meta.type.startswith(("seq", "map", "optional")):
            continue
        if meta.dtype is None or meta.dtype != dtype or (meta.shape is not None and len(meta.shape) != len(capacity)):
            raise InvalidInputError(
                f"the buffer is {dtypes.display_name(dtype)}{list(capacity)}, but {quoted(meta.name)} is "
                f"{meta.description}.\nBind a tensor of the same element type and rank."
            )
