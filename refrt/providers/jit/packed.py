"""Where packed weights lie: on huge pages, and beyond `limits.MAX_PACKED_BYTES` in temporary files that are mapped."""

import contextlib
import mmap
import os
from collections.abc import Callable, Hashable, Iterable
from typing import BinaryIO

import numpy as np

from refrt import limits
from refrt.compiler.ir.tensors import Constant
from refrt.compiler.weights import Weights
from refrt.model.storage import private_file
from refrt.providers.jit.commands import ALIGNMENT
from refrt.providers.jit.kernels.micro import Arithmetic, Micro
from refrt.values.arrays import Array

_SMALLEST_MOVED = 1 << 16
_PART = 16 << 20
_HUGE_PAGE = 2 << 20
_MEMORY_SHELF, _FILE_SHELF = 16 * _HUGE_PAGE, 1 << 29  # Each mapped file stays open, so there must be few.


class _Shelf:
    """A mapping that arrays are put on, one after another. It ends with the last of them."""

    def __init__(self, size: int, file: BinaryIO | None) -> None:
        self._file, self._used, self._process = file, 0, os.getpid()
        if file is None:
            self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # It is advice, which only Linux takes.
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
        else:
            self._mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ)

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()

    def has_room_for(self, size: int) -> bool:
        """After a fork, what is left of a file is the parent's."""
        return self._used + size <= len(self._mapping) and self._process == os.getpid()

    def put(self, parts: Iterable[Array]) -> Array:
        """Their bytes, one after another."""
        start = end = self._used
        for part in parts:
            content = part.reshape(-1).view(np.uint8).data
            if self._file is None:
                self._mapping[end : end + part.nbytes] = content
            else:  # A full disk is an error here, but would be a crash through the mapping.
                self._file.seek(end)
                self._file.write(content)
                self._file.flush()
            end += part.nbytes
        self._used = end + -end % ALIGNMENT
        return np.frombuffer(self._mapping, np.uint8, end - start, start)


class PackedWeights(Weights):
    """The system may drop the pages of a file and read them again, so a model can be larger than the memory."""

    def __init__(self) -> None:
        super().__init__()
        self._in_memory = 0
        self._memory: _Shelf | None = None
        self._file: _Shelf | None = None

    def prepared(self, constant: Constant, how: Hashable, prepare: Callable[[Array], Array]) -> Array:
        def shelved(original: Array) -> Array:
            array = np.asarray(prepare(original))
            return array if array is original else self._shelved(array)

        return super().prepared(constant, how, shelved)

    def panels(self, weights: Constant, micro: Micro) -> Array:
        """`micro.pack` of the weights. A matrix that goes to a file is packed a few panels at a time."""
        batch, taps, inner, columns = weights.sizes
        panel_bytes = taps * -(-inner // micro.step) * micro.step_bytes
        size, span = batch * -(-columns // micro.width) * panel_bytes, (_PART // panel_bytes + 1) * micro.width

        def pack(original: Array) -> Array:
            parts = (micro.pack(m[None, ..., c : c + span]) for m in original for c in range(0, columns, span))
            is_plain = micro.arithmetic is not Arithmetic.BYTES  # Those panels are followed by their excess.
            filed = self._filed(parts, size) if is_plain and size > _PART else None
            if filed is None:
                return self._shelved(micro.pack(original))
            return filed.view(micro.arithmetic.right).reshape(batch, -1)

        return super().prepared(weights, micro, pack)

    def _filed(self, parts: Iterable[Array], size: int) -> Array | None:
        """None while they may stay in memory, or must, for want of room on the disk."""
        if self._in_memory + size > limits.MAX_PACKED_BYTES:
            with contextlib.suppress(OSError):
                if self._file is None or not self._file.has_room_for(size):
                    room = max(size, _FILE_SHELF)
                    file = private_file(room, lambda file: file.truncate(room))
                    self._file = None if file is None else _Shelf(room, file)
                if self._file is not None:
                    return self._file.put(parts)
        return None

    def _shelved(self, array: Array) -> Array:
        if array.nbytes < _SMALLEST_MOVED:
            return array
        moved = self._filed([array], array.nbytes)
        if moved is None:
            self._in_memory += array.nbytes
            # A small model would fill no huge page, and NumPy asks for them itself for a large array.
            if self._in_memory < 2 * _HUGE_PAGE or array.nbytes >= 2 * _HUGE_PAGE:
                return array
            if self._memory is None or not self._memory.has_room_for(array.nbytes):
                self._memory = _Shelf(_MEMORY_SHELF, None)
            moved = self._memory.put([array])
        return moved.view(array.dtype).reshape(array.shape)
