"""The memory behind a binding, as runs read and fill it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from refrt.errors import InvalidInputError, LimitError, quoted
from refrt.session.calls.overlap import Footprint, overlap
from refrt.values import dtypes
from refrt.values.arrays import Value, describe
from refrt.values.dtypes import DType
from refrt.values.memory import byte_size, corner, fits, has_views, location
from refrt.values.tensor import Tensor


class BoundBuffer:
    def __init__(self, input: str | None, output: str | None, tensor: Tensor) -> None:
        self.input, self.output = input, output
        self.capacity, self.dtype, self.memory = tensor.shape, tensor.dtype, tensor.memory
        # A view of its own, which keeps its shape whatever the caller does to theirs.
        self.buffer = tensor.data[...] if has_views(tensor.data) else tensor.data
        self.valid = self.buffer
        """The valid part. It stays the same object until the shape or the buffer changes."""
        self._start = (self.buffer.ctypes.data, self.buffer.strides) if type(self.buffer) is np.ndarray else None
        self.counts: Counter[str] = Counter()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.valid.shape)

    @property
    def tensor(self) -> Tensor:
        return Tensor(self.valid, self.memory)

    def resize(self, shape: tuple[int, ...]) -> None:
        if not has_views(self.buffer):
            self.valid = self.buffer
        elif shape != self.valid.shape:
            self.valid = corner(self.buffer, shape)

    def count(self, kind: str, size: int) -> None:
        self.counts["copies" if kind == "copy" else f"{kind}s"] += 1
        self.counts[f"{kind}_bytes"] += size

    def check_fit(self, shape: tuple[int, ...], dtype: DType, what: str) -> None:
        if dtype == self.dtype and fits(shape, self.capacity):
            return
        misfit = (
            f"{what} is {dtypes.display_name(dtype)}{list(shape)}, but the binding of "
            f"{quoted(self.input or self.output)} holds {dtypes.display_name(self.dtype)} up to {list(self.capacity)}."
        )
        if dtype != self.dtype or len(shape) != len(self.capacity):
            raise InvalidInputError(f"{misfit}\nGive both the same element type and rank.")
        raise LimitError(f"{misfit}\nBind a buffer with a larger capacity.")

    def store(self, value: Any) -> None:
        """An opaque buffer cannot be written to in part, so the value takes its place."""
        if has_views(self.buffer):
            self.resize(value.shape)
            self.memory.copy_into(self.valid, value)
        else:
            self.buffer = self.valid = value

    def holds(self, value: Any) -> bool:
        """Whether `value` is the leading corner of the buffer."""
        if type(value) is np.ndarray and value.size and (value.ctypes.data, value.strides) == self._start:
            return True
        if not (has_views(self.buffer) and overlap(value, self.buffer)):
            return value is self.buffer
        return location(value) == location(corner(self.buffer, value.shape))


def commit(bindings: Sequence[BoundBuffer], results: Sequence[Value]) -> None:
    """Make each result the content of its binding: all of them, or, if one does not fit, none."""
    for binding, result in zip(bindings, results, strict=True):
        if not hasattr(result, "shape"):
            raise InvalidInputError(f"output {quoted(binding.output)} is {describe(result)}.\nBind only tensors.")
        if result.dtype != binding.dtype or not fits(result.shape, binding.capacity):
            binding.check_fit(tuple(result.shape), np.dtype(result.dtype), f"output {quoted(binding.output)}")
    elsewhere = []
    for binding, result in zip(bindings, results, strict=True):
        if binding.holds(result):
            binding.resize(tuple(result.shape))
            binding.counts["in_place_writes"] += 1
        else:
            elsewhere.append((binding, result))
    if not elsewhere:
        return
    # A result that is a view of a bound input must be saved before any buffer is overwritten.
    buffers = Footprint(binding.buffer for binding in bindings)
    saved = [(binding, y.copy() if has_views(y) and buffers.overlaps(y) else y) for binding, y in elsewhere]
    for binding, result in saved:
        binding.store(result)
        binding.count("copy", byte_size(result))
