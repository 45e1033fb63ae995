"""Buffers that stay bound to a model's inputs and outputs from run to run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refrt.errors import InvalidInputError
from refrt.session.calls.bound_buffer import BoundBuffer
from refrt.session.calls.feeds import checked_list
from refrt.values import dtypes
from refrt.values.allocator import checked_shape
from refrt.values.arrays import Array
from refrt.values.device import HOST, Device
from refrt.values.dtypes import DType
from refrt.values.memory import byte_size, has_views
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
        self._bound = BoundBuffer(input, output, buffer)
        if shape is not None:
            self.shape = shape

    @property
    def device(self) -> Device:
        """Where the buffer lies."""
        return self._bound.memory.device

    @property
    def shape(self) -> tuple[int, ...]:
        """The valid part. Set it to drop the end of a cache, or to declare what you wrote into the buffer."""
        return self._bound.shape

    @shape.setter
    def shape(self, shape: Sequence[int]) -> None:
        sizes = checked_shape(shape, "a binding's shape")
        self._bound.check_fit(sizes, self.dtype, "the shape")
        if not has_views(self._bound.buffer) and sizes != self.shape:
            if 0 not in sizes:
                raise InvalidInputError(f"a buffer on {self.device} cannot be cut to a part.\nUse write() instead.")
            self._bound.buffer = self._bound.memory.allocate(sizes, self.dtype)
        self._bound.resize(sizes)

    @property
    def tensor(self) -> Tensor:
        """A view of the valid part. Later runs change its content."""
        return self._bound.tensor

    @property
    def transfers(self) -> DeviceBindingTransferStats:
        """How often its content has been copied, and how often a run wrote it in place."""
        return DeviceBindingTransferStats(**self._bound.counts)

    def write(self, data: Any) -> None:
        """Replace the content, and the valid shape with it."""
        source = Tensor(data)
        self._bound.check_fit(source.shape, source.dtype, "the data")
        value = source.data
        if source.device != self.device:
            value = self._bound.memory.upload(source.numpy())
        self._bound.store(value)
        self._bound.count("upload", source.nbytes)

    def read(self) -> Array:
        """A host copy of the valid part."""
        valid = self._bound.valid
        self._bound.count("download", byte_size(valid))
        return np.array(valid, order="C") if self._bound.memory is HOST else self._bound.memory.download(valid)

    def __repr__(self) -> str:
        content = f"{dtypes.display_name(self.dtype)}{list(self.shape)} of {list(self.capacity)}"
        return f"DeviceIoBinding({self.input!r} -> {self.output!r}, {content} on {self.device})"


def bound_buffers(bindings: Iterable[DeviceIoBinding]) -> tuple[BoundBuffer, ...]:
    """The buffers behind a caller's `bindings` argument."""
    return tuple(binding._bound for binding in checked_list(bindings, DeviceIoBinding, "bindings"))
