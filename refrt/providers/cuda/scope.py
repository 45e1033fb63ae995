"""What a step needs beside its inputs: a cuBLAS handle, and a way to send host values along."""

import threading
from typing import Any

from refrt.providers.cuda import cublas, device
from refrt.values.arrays import Array


class Scope:
    """That of ordinary runs on one GPU. Any number of threads may share it."""

    def __init__(self, tf32: bool) -> None:
        self.tf32 = tf32

    def blas(self, index: int) -> cublas.Handle:
        if index not in _of_thread.handles:
            _of_thread.handles[index] = cublas.Handle(index)
        return _of_thread.handles[index]

    def upload(self, array: Array) -> Any:
        return device.upload(array)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.handles: dict[int, cublas.Handle] = {}


_of_thread = _ThreadState()


class RecordingScope(Scope):
    """That of one recording. Nothing may be uploaded during capture, so it repeats what a rehearsal uploaded."""

    def __init__(self, tf32: bool) -> None:
        super().__init__(tf32)
        self._handle: cublas.Handle | None = None
        self._uploads: list[Any] = []
        self._next: int | None = None

    def end_rehearsal(self) -> None:
        self._next = 0

    def blas(self, index: int) -> cublas.Handle:
        if self._handle is None:
            self._handle = cublas.Handle(index, own_workspace=True)
        return self._handle

    def upload(self, array: Array) -> Any:
        if self._next is None:
            self._uploads.append(device.upload(array))
            return self._uploads[-1]
        self._next += 1
        return self._uploads[self._next - 1]
