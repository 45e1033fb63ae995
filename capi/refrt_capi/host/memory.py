"""A plugin's device memory: its allocator and its data transfer, as a refrt `Memory`."""

import contextlib
from typing import Any

import numpy as np

from refrt.errors import InvalidInputError, ProviderError
from refrt.values import dtypes
from refrt.values.arrays import Array, describe
from refrt.values.device import Device, Memory
from refrt.values.dtypes import DType
from refrt_capi.abi import c
from refrt_capi.abi.native import Native
from refrt_capi.api import values
from refrt_capi.api.allocators import PluginPool
from refrt_capi.api.devices import HOST_MEMORY, MemoryInfo
from refrt_capi.api.streams import NativeStream, SyncStream
from refrt_capi.api.values import Value


def record_of(stream: object) -> SyncStream | None:
    return stream.record if isinstance(stream, NativeStream) else None


def adopt_allocator(factory: Native, address: int, info: MemoryInfo, releases: contextlib.ExitStack) -> PluginPool:
    """An allocator that the plugin has just made. `releases` gives it back."""
    factory.require("ReleaseAllocator")
    releases.callback(factory.call, "ReleaseAllocator", address)
    pool = PluginPool(Native("OrtAllocator", address), info)
    releases.callback(pool.close)
    return pool


def create_transfer(factory: Native, releases: contextlib.ExitStack) -> Native | None:
    if not (factory.has("CreateDataTransfer") and (address := factory.get("CreateDataTransfer"))):
        return None
    transfer = Native("OrtDataTransferImpl", address)
    releases.callback(transfer.call, "Release")
    return transfer


def open_memory(
    info: MemoryInfo, pool: PluginPool | None, transfer: Native | None, lock: contextlib.AbstractContextManager[Any]
) -> "PluginMemory":
    if pool is None or transfer is None:
        lacking = "allocator" if pool is None else "data transfer"
        raise ProviderError(f"the plugin keeps tensors in {info.name}, but makes no {lacking} for it.")
    return PluginMemory(pool, transfer, lock)


class PluginMemory(Memory):
    def __init__(self, pool: PluginPool, transfer: Native, lock: contextlib.AbstractContextManager[Any]) -> None:
        self.pool, self.transfer, self._lock = pool, transfer, lock
        self.device = Device(pool.info.name, pool.info.device.device_id)
        host, own = HOST_MEMORY.device, pool.info.device
        if not (transfer.call("CanCopy", host, own) and transfer.call("CanCopy", own, host)):
            raise ProviderError(f"the plugin keeps tensors in {pool.info.name}, but cannot copy them there and back.")

    def allocate(self, shape: tuple[int, ...], dtype: DType, stream: Any = None) -> Value:
        if dtype == dtypes.STRING or not values.can_cross(dtype):
            raise InvalidInputError(f"{self.device} cannot hold tensors of {dtypes.display_name(dtype)}.")
        with self._lock:
            return values.allocate(shape, dtype, self.pool, record_of(stream))

    def upload(self, array: Array, stream: Any = None) -> Value:
        if not isinstance(array, np.ndarray):
            raise InvalidInputError(f"{self.device} holds tensors, not {describe(array)}.")
        tensor = self.allocate(array.shape, array.dtype, stream)
        self.copy_into(tensor, array, stream)
        return tensor

    def download(self, tensor: Value, stream: Any = None) -> Array:
        target = values.allocate(tensor.shape, tensor.dtype)
        self.copy_into(target, tensor, stream)
        if stream is not None:
            stream.flush()
        return values.to_array(target)

    def queue_download(self, tensor: Value, stream: Any) -> Array:
        if values.is_packed(tensor.dtype):  # It is unpacked on the host, which needs its content now.
            return self.download(tensor, stream)
        target = values.allocate(tensor.shape, tensor.dtype)
        self.copy_into(target, tensor, stream)
        return values.to_array(target)

    def copy_into(self, target: Value, source: Value | Array, stream: Any = None) -> None:
        if isinstance(source, np.ndarray):
            source = values.from_array(source)
            target.source = None if stream is None else source
        if self.pool.closed:
            raise ProviderError("the tensor's memory went with its session, which is closed.")
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            raise InvalidInputError(f"cannot copy {describe(source)} into {describe(target)}.")
        record = record_of(stream)
        streams = c.addresses([record.handle]) if record else c.ffi.NULL
        with self._lock:
            self.transfer.call("CopyTensors", c.addresses([source.handle]), c.addresses([target.handle]), streams, 1)
