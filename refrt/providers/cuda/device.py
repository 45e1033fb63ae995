"""A GPU's memory and streams, behind the provider protocol."""

import contextlib
import functools
import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import cupy
import numpy as np

from refrt.errors import InvalidInputError, ProviderError
from refrt.providers.cuda.support import HELD_TYPES
from refrt.providers.streams import Notification, Stream
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.device import Device, Memory
from refrt.values.dtypes import DType


def device_failure(error: Exception) -> ProviderError | None:
    """The error to raise for one of CUDA's own, or None if `error` is of another kind."""
    text = (str(error).strip() or type(error).__name__).splitlines()[0][:300]
    if isinstance(error, cupy.cuda.memory.OutOfMemoryError) or "cudaErrorMemoryAllocation" in text:
        return ProviderError(f'the GPU is out of memory: {text}\nUse smaller inputs, or device="cpu".')
    if type(error).__module__.startswith(("cupy", "cuda.")) or isinstance(error, ImportError):
        return ProviderError(f'CUDA has failed: {text}\nCheck the installation with nvidia-smi, or use device="cpu".')
    return None


@contextlib.contextmanager
def on_device(index: int, stream: "Stream | None" = None) -> Iterator[Any]:
    """Make the GPU current, and `stream` if there is one. Gives CuPy's current stream."""
    try:
        with cupy.cuda.Device(index):
            if isinstance(stream, CudaStream):
                with stream.after_callers_work():
                    yield stream.native
            else:
                yield cupy.cuda.get_current_stream()
    except Exception as error:
        failure = device_failure(error)
        if failure is None:
            raise
        raise failure from error


class _CudaMemory(Memory):
    def __init__(self, index: int) -> None:
        self.device = Device("cuda", index)

    def allocate(self, shape: tuple[int, ...], dtype: DType) -> Any:
        with on_device(self.device.index):
            return cupy.empty(shape, _held(dtype))

    def upload(self, array: Array, stream: Any = None) -> Any:
        _held(array.dtype)
        with on_device(self.device.index, stream) as native:
            tensor = upload(array)
            if stream is None:
                native.synchronize()
        return tensor

    def download(self, tensor: Any, stream: Any = None) -> Array:
        with on_device(self.device.index, stream):
            array: Array = tensor.get()
        return array

    def tensor_at(self, address: int, shape: tuple[int, ...], dtype: DType) -> Any:
        if not (size := math.prod(shape) * dtype.itemsize):
            return self.allocate(shape, dtype)
        interface = {"version": 2, "data": (address, False), "shape": (size,), "typestr": "|u1"}
        with on_device(self.device.index):
            return cupy.asarray(SimpleNamespace(__cuda_array_interface__=interface)).view(_held(dtype)).reshape(shape)

    def copy_into(self, target: Any, source: Any, stream: Any = None) -> None:
        with on_device(self.device.index, stream) as native:
            cupy.copyto(target, source)
            if stream is None:
                native.synchronize()


memory_on = functools.cache(_CudaMemory)


def upload(array: Array) -> Any:
    """A copy on the current GPU, queued on the current stream."""
    return cupy.asarray(np.asarray(array, order="C"))


def _held(dtype: DType) -> DType:
    if dtype not in HELD_TYPES:
        raise InvalidInputError(f"a GPU holds no {dtypes.display_name(dtype)} tensors.\nKeep this one on the host.")
    return dtype


class CudaStream(Stream):
    """A stream that is independent of the default one."""

    def __init__(self, index: int) -> None:
        self.index = index
        with on_device(index):
            self._native = cupy.cuda.Stream(non_blocking=True)
        self._joined = False

    @property
    def native(self) -> Any:
        if self._native is None:
            raise ProviderError("the CUDA stream is already released.")
        return self._native

    @property
    def handle(self) -> int:
        return int(self.native.ptr)

    def after_callers_work(self) -> Any:
        """CuPy's stream, which from the start of a run waits for what the caller has queued to fill the feeds."""
        if not self._joined:
            self.native.wait_event(cupy.cuda.get_current_stream().record())
            self._joined = True
        return self.native

    def create_notification(self) -> Notification:
        return _Event(self)

    def flush(self) -> None:
        self._joined = False
        with on_device(self.index):
            self.native.synchronize()

    def on_run_end(self) -> None:
        self._joined = False

    def release(self) -> None:
        """CuPy destroys the stream with its last reference. What its pool keeps for the stream could serve no other."""
        if self._native is not None:
            self.flush()
            with on_device(self.index):
                cupy.get_default_memory_pool().free_all_blocks(stream=self._native)
            self._native = None


class _Event(Notification):
    def __init__(self, stream: CudaStream) -> None:
        self._stream = stream
        with on_device(stream.index):
            self._event = cupy.cuda.Event(disable_timing=True)

    def activate(self) -> None:
        with on_device(self._stream.index):
            self._event.record(self._stream.native)

    def wait_on_device(self, stream: Stream) -> None:
        if not isinstance(stream, CudaStream):  # Its handle need not be a cudaStream_t.
            self.wait_on_host()
            return
        with on_device(stream.index):
            stream.native.wait_event(self._event)

    def wait_on_host(self) -> None:
        with on_device(self._stream.index):
            self._event.synchronize()

    def release(self) -> None:
        self._event = None
