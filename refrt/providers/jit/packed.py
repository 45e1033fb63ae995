"""Where packed weights lie: on huge pages, and beyond `limits.MAX_PACKED_BYTES` in temporary files that are mapped."""

import contextlib
import mmap
import os
from collections.abc import Callable, Hashable
from typing import BinaryIO

import numpy as np

from refrt import limits
from refrt.compiler.ir.tensors import Constant
from refrt.compiler.weights import Weights
from refrt.model.storage import private_file
from refrt.providers.jit.commands import ALIGNMENT
from refrt.values.arrays import Array

_SMALLEST_MOVED = 1 << 16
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

    def has_room_for(self, array: Array) -> bool:
        """After a fork, what is left of a file is the parent's."""
        return self._used + array.nbytes <= len(self._mapping) and self._process == os.getpid()

    def put(self, array: Array) -> Array:
        start, content = self._used, array.reshape(-1).view(np.uint8)
        if self._file is None:
            self._mapping[start : start + array.nbytes] = content.data
        else:  # A full disk is an error here, but would be a crash through the mapping.
            self._file.seek(start)
            self._file.write(content.data)
            self._file.flush()
        self._used += array.nbytes + -array.nbytes % ALIGNMENT
        return np.frombuffer(self._mapping, np.uint8, array.nbytes, start).view(array.dtype).reshape(array.shape)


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
            return array if array is original or array.nbytes < _SMALLEST_MOVED else self._shelved(array)

        return super().prepared(constant, how, shelved)

    def _shelved(self, array: Array) -> Array:
        if self._in_memory + array.nbytes > limits.MAX_PACKED_BYTES:
            with contextlib.suppress(OSError):  # Without room on the disk, it stays in memory after all.
                if self._file is None or not self._file.has_room_for(array):
                    size = max(array.nbytes, _FILE_SHELF)
                    file = private_file(size, lambda file: file.truncate(size))
                    self._file = None if file is None else _Shelf(size, file)
                if self._file is not None:
                    return self._file.put(array)
        self._in_memory += array.nbytes
        # A small model would fill no huge page, and NumPy asks for them itself for a large array.
        if self._in_memory < 2 * _HUGE_PAGE or array.nbytes >= 2 * _HUGE_PAGE:
            return array
        if self._memory is None or not self._memory.has_room_for(array):
            self._memory = _Shelf(_MEMORY_SHELF, None)
        return self._memory.put(array)
