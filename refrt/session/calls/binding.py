"""Buffers that stay bound to a model's inputs and outputs from run to run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refrt.errors import InvalidInputError, LimitError, quoted
from refrt.session.calls.overlap import Footprint, overlap
from refrt.values import dtypes
from refrt.values.allocator import checked_shape
from refrt.values.arrays import Array, Value, describe
from refrt.values.device import HOST, Device
from refrt.values.dtypes import DType
from refrt.values.memory import byte_size, corner, fits, has_views, location
from refrt.values.tensor import Tensor


@dataclass(frozen=True)
class DeviceBindingTransferStats:
    """How a binding's content has moved."""

    uploads: int = 0
    """Calls of `write`, and copies from the host to a device that a run needed for it."""
    upload_bytes: int = 0
    downloads: int = 0
    """Calls of `read`, and copies from a device to the host that a run needed for it."""
    download_bytes: int = 0
    copies: int = 0
    """Runs whose output was computed elsewhere, and then copied into the buffer."""
    copy_bytes: int = 0
    in_place_writes: int = 0
    """Runs whose output was computed, or appended, in the buffer itself."""


class DeviceIoBinding:
    """A buffer that feeds an input, receives an output, or does both. `InferenceSession.bind` makes one.

    The buffer has the size `capacity`, and its leading corner of the size `shape` is valid. One run at a time may
    use a binding that has an output.
    """

    def __init__(self, input: str | None, output: str | None, buffer: Tensor, shape: Sequence[int] | None) -> None:
        self.input, self.output = input, output
        self.capacity: tuple[int, ...] = buffer.shape
        self.dtype: DType = buffer.dtype
        # A view of its own, which keeps its shape whatever the caller does to theirs.
        self._buffer = buffer.data[...] if has_views(buffer.data) else buffer.data
        self._memory = buffer.memory
        self._counts: Counter[str] = Counter()
        self._valid = self._buffer
        """The valid part. It stays the same object until the shape or the buffer changes."""
        if shape is not None:
            self.shape = shape

    @property
    def device(self) -> Device:
        return self._memory.device

    @property
    def shape(self) -> tuple[int, ...]:
        """The valid part. Set it to drop the end of a cache, or to declare what you wrote into the buffer."""
        return tuple(self._valid.shape)

    @shape.setter
    def shape(self, shape: Sequence[int]) -> None:
        sizes = checked_shape(shape, "a binding's shape")
        self._check_fit(sizes, self.dtype, "the shape")
        if not has_views(self._buffer) and sizes != self.shape:
            if 0 not in sizes:
                raise InvalidInputError(f"a buffer on {self.device} cannot be cut to a part.\nUse write() instead.")
            self._buffer = self._memory.allocate(sizes, self.dtype)
        self._resize(sizes)

    @property
    def tensor(self) -> Tensor:
        """A view of the valid part. Later runs change its content."""
        return Tensor(self._valid, self._memory)

    @property
    def transfers(self) -> DeviceBindingTransferStats:
        return DeviceBindingTransferStats(**self._counts)

    def write(self, data: Any) -> None:
        """Replace the content, and the valid shape with it."""
        source = Tensor(data)
        self._check_fit(source.shape, source.dtype, "the data")
        value = source.data
        if source.device != self.device:
            value = self._memory.upload(source.numpy())
        self._store(value)
        self._count("upload", source.nbytes)

    def read(self) -> Array:
        """A host copy of the valid part."""
        valid = self._valid
        self._count("download", byte_size(valid))
        return np.array(valid, order="C") if self._memory is HOST else self._memory.download(valid)

    def __repr__(self) -> str:
        content = f"{dtypes.display_name(self.dtype)}{list(self.shape)} of {list(self.capacity)}"
        return f"DeviceIoBinding({self.input!r} -> {self.output!r}, {content} on {self.device})"

    def _resize(self, shape: tuple[int, ...]) -> None:
        if not has_views(self._buffer):
            self._valid = self._buffer
        elif shape != self._valid.shape:
            self._valid = corner(self._buffer, shape)

    def _count(self, kind: str, size: int) -> None:
        self._counts["copies" if kind == "copy" else f"{kind}s"] += 1
        self._counts[f"{kind}_bytes"] += size

    def _check_fit(self, shape: tuple[int, ...], dtype: DType, what: str) -> None:
        if dtype == self.dtype and fits(shape, self.capacity):
            return
        misfit = (
            f"{what} is {dtypes.display_name(dtype)}{list(shape)}, but the binding of "
            f"{quoted(self.input or self.output)} holds {dtypes.display_name(self.dtype)} up to {list(self.capacity)}."
        )
        if dtype != self.dtype or len(shape) != len(self.capacity):
            raise InvalidInputError(f"{misfit}\nGive both the same element type and rank.")
        raise LimitError(f"{misfit}\nBind a buffer with a larger capacity.")

    def _store(self, value: Any) -> None:
        """An opaque buffer cannot be written to in part, so the value takes its place."""
        if has_views(self._buffer):
            self._resize(value.shape)
            self._memory.copy_into(self._valid, value)
        else:
            self._buffer = self._valid = value

    def _holds(self, value: Any) -> bool:
        """Whether `value` is the leading corner of the buffer."""
        if not (has_views(self._buffer) and overlap(value, self._buffer)):
            return value is self._buffer
        return location(value) == location(corner(self._buffer, value.shape))


def commit(bindings: Sequence[DeviceIoBinding], results: Sequence[Value]) -> None:
    """Make each result the content of its binding: all of them, or, if one does not fit, none."""
    for binding, result in zip(bindings, results, strict=True):
        if not hasattr(result, "shape"):
            raise InvalidInputError(f"output {quoted(binding.output)} is {describe(result)}.\nBind only tensors.")
        binding._check_fit(tuple(result.shape), np.dtype(result.dtype), f"output {quoted(binding.output)}")
    elsewhere = []
    for binding, result in zip(bindings, results, strict=True):
        if binding._holds(result):
            binding._resize(tuple(result.shape))
            binding._counts["in_place_writes"] += 1
        else:
            elsewhere.append((binding, result))
    if not elsewhere:
        return
    # A result that is a view of a bound input must be saved before any buffer is overwritten.
    buffers = Footprint(binding._buffer for binding in bindings)
    saved = [(binding, y.copy() if has_views(y) and buffers.overlaps(y) else y) for binding, y in elsewhere]
    for binding, result in saved:
        binding._store(result)
        binding._count("copy", byte_size(result))
