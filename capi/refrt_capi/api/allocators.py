"""Sources of raw memory, the host's and a plugin's, and the `OrtAllocator` through which a plugin uses either."""

import functools
from abc import ABC, abstractmethod

import numpy as np

from refrt import _forks, limits
from refrt.errors import LimitError, ProviderError
from refrt.values.arrays import Array
from refrt_capi.abi import c, handles, trace
from refrt_capi.abi.handles import Handle, SlotError
from refrt_capi.abi.host_api import HostApi
from refrt_capi.abi.native import Native
from refrt_capi.abi.slots import Exported, releases, slot, slot_of
from refrt_capi.api.basics import KeyValuePairs
from refrt_capi.api.devices import HOST_MEMORY, MemoryInfo

_ALIGNMENT = 64


def aligned_bytes(size: int) -> Array:
    """Host memory, aligned as onnxruntime's is."""
    limits.check_tensor_size([size], 1)
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return block[start : start + size]


class Pool(ABC):
    """Hands out blocks of one kind of memory, and knows which of them are out."""

    info: MemoryInfo

    @abstractmethod
    def allocate(self, size: int, stream: Handle | None = None) -> int: ...

    def lend(self, size: int, stream: Handle | None = None) -> int:
        """A block that the plugin has asked for, and so must free itself."""
        return self.allocate(size, stream) if size else 0

    @abstractmethod
    def free(self, address: int) -> bool:
        """Whether the block was out."""


class _HostPool(Pool):
    info = HOST_MEMORY

    def __init__(self) -> None:
        self.blocks: dict[int, Array] = {}

    def allocate(self, size: int, stream: Handle | None = None) -> int:
        block = aligned_bytes(max(size, 1))
        self.blocks[block.ctypes.data] = block
        return int(block.ctypes.data)

    def free(self, address: int) -> bool:
        return self.blocks.pop(address, None) is not None

    def holds(self, address: int) -> bool:
        return address in self.blocks


class PluginPool(Pool):
    """A plugin's own `OrtAllocator`."""

    def __init__(self, native: Native, info: MemoryInfo) -> None:
        self.native, self.info = native, info
        self.closed = False
        self._out: dict[int, bool] = {}
        """For each block, whether the host owns it. A plugin may free its own without telling the host."""
        self._lock = _forks.lock()  # A finalizer may free while its thread allocates.

    def allocate(self, size: int, stream: Handle | None = None) -> int:
        with self._lock:
            if self.closed:
                raise ProviderError("the plugin's memory went with its session, which is closed.")
            if stream is not None and self.native.has("AllocOnStream"):
                address = int(self.native.call("AllocOnStream", size, stream))
            else:
                address = int(self.native.call("Alloc", size))
            if not address:
                raise LimitError(f"the plugin cannot allocate {size:,} bytes of {self.info.name}.\nUse smaller inputs.")
            self._out[address] = True
            return address

    def lend(self, size: int, stream: Handle | None = None) -> int:
        with self._lock:
            if address := super().lend(size, stream):
                self._out[address] = False
            return address

    def free(self, address: int) -> bool:
        with self._lock:
            if address not in self._out:
                return self.closed
            del self._out[address]
            self.native.call("Free", address)
            return True

    def statistics(self) -> dict[str, str]:
        number = self.native.get("GetStats") if self.native.has("GetStats") else 0
        return handles.take(number, KeyValuePairs, "OrtAllocator.GetStats").entries if number else {}

    def close(self) -> None:
        """Free what the host still has, since the allocator is about to go."""
        with self._lock:
            self.closed = True
            for address, is_ours in list(self._out.items()):
                if is_ours:
                    self.free(address)


class Allocator(Exported):
    struct = "OrtAllocator"

    def __init__(self, pool: Pool, host: HostApi | None = None) -> None:
        super().__init__(host)
        self.pool = pool

    def info(self) -> int:
        return self.pool.info.handle

    def new_statistics(self) -> int:
        return KeyValuePairs().give().handle


HOST_POOL = _HostPool()


@functools.cache
def _default_allocator() -> Allocator:
    """Made on first use, when its slots are defined."""
    return Allocator(HOST_POOL)


def struct_at(address: int, *needed: str) -> Native:
    """An `OrtAllocator*`, which may be anyone's. NULL and the handle of something else are refused."""
    if not 0 < address < handles.FIRST_NUMBER or handles.peek(address) is not None:
        handles.resolve(address, Allocator, "a slot")
    return Native("OrtAllocator", address, needed)


def pool_at(address: int) -> Pool:
    """The memory behind an `OrtAllocator*`, whether the host or the plugin made it."""
    if isinstance(known := handles.peek(address), Allocator):
        return known.pool
    native = struct_at(address)
    return PluginPool(native, handles.resolve(native.call("Info"), MemoryInfo, "the caller of OrtAllocator.Info"))


def require_host_allocator(address: int) -> None:
    if not pool_at(address).info.device.on_host:
        raise SlotError("needs an allocator of host memory")


def allocate_text(allocator: int, text: str) -> int:
    """A copy of a string, which the plugin frees with that allocator."""
    return allocate_copy(allocator, c.encode(text) + b"\0")


def allocate_texts(allocator: int, texts: list[str]) -> int:
    return allocate_copy(allocator, c.address_bytes(allocate_text(allocator, text) for text in texts))


def allocate_copy(allocator: int, content: bytes) -> int:
    """It is NULL if there is no content. onnxruntime-genai passes an allocator that can do nothing but `Alloc`."""
    native = struct_at(allocator, "Alloc")
    address = int(native.call("Alloc", len(content))) if content else 0
    if content and not address:
        raise SlotError(f"the allocator has not given {len(content)} bytes", "ORT_FAIL")
    c.write_bytes(address, content)
    return address


@slot_of("OrtAllocator")
def Alloc(allocator: Allocator, size: int) -> int:
    return allocator.pool.lend(size)


@slot_of("OrtAllocator")
def Reserve(allocator: Allocator, size: int) -> int:
    return Alloc(allocator, size)


@slot_of("OrtAllocator")
def AllocOnStream(allocator: Allocator, size: int, stream: int) -> int:
    is_ours = stream and allocator.host is None
    return allocator.pool.lend(size, handles.resolve(stream, Handle, "OrtAllocator.AllocOnStream") if is_ours else None)


@slot_of("OrtAllocator")
def Free(allocator: Allocator, address: int) -> None:
    if address and not allocator.pool.free(address):
        trace.violation("OrtAllocator.Free got a block that was freed before, or is another allocator's")


@slot_of("OrtAllocator")
def Info(allocator: Allocator) -> int:
    return allocator.info()


@slot_of("OrtAllocator")
def GetStats(allocator: Allocator) -> int:
    return allocator.new_statistics()


@slot
def GetAllocatorWithDefaultOptions() -> Allocator:
    return _default_allocator()


@slot
def AllocatorAlloc(allocator: int, size: int) -> int:
    return int(struct_at(allocator, "Alloc").call("Alloc", size))


@slot
def AllocatorFree(allocator: int, address: int) -> None:
    struct_at(allocator, "Free").call("Free", address)


@slot
def AllocatorGetInfo(allocator: int) -> MemoryInfo:
    return pool_at(allocator).info


@slot
def AllocatorGetStats(allocator: int) -> KeyValuePairs:
    pool = pool_at(allocator)
    return KeyValuePairs(pool.statistics() if isinstance(pool, PluginPool) else {}).give()


releases(Allocator)
