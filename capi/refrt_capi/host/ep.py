"""One `OrtEp`, with the allocators, data transfer and streams that belong to it."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from refrt import _forks
from refrt.errors import ProviderError
from refrt_capi.abi import c, handles
from refrt_capi.abi.native import Native
from refrt_capi.abi.table import CONSTANTS
from refrt_capi.api.allocators import HOST_POOL, PluginPool
from refrt_capi.api.devices import EpDevice, MemoryInfo, device_memory, memories, metadata_pairs
from refrt_capi.api.kernel_calls import Surroundings
from refrt_capi.api.kernels import EpGraphSupportInfo, KernelRegistry
from refrt_capi.api.options import RunOptions, SessionOptions
from refrt_capi.api.streams import NativeStream
from refrt_capi.api.views import Graph
from refrt_capi.host.library import Library
from refrt_capi.host.memory import PluginMemory

_RUN_OPTIONS = RunOptions({})
_NHWC = CONSTANTS["OrtEpDataLayout_NHWC"]


def is_stream_aware(factory: Native) -> bool:
    return factory.has("IsStreamAware") and bool(factory.call("IsStreamAware"))


class Ep:
    def __init__(self, library: Library, devices: Sequence[EpDevice], config: Mapping[str, str]) -> None:
        self.factory, self.name = library.factory_of(devices[0]), devices[0].ep_name
        self.closed = False
        self._hardware = c.addresses(device.device.handle for device in devices)
        self._options = SessionOptions(config)
        metadata = c.addresses(metadata_pairs(device).handle for device in devices)
        with contextlib.ExitStack() as stack:
            self._releases = stack
            """Undoes, last first, all that was made on this `OrtEp`."""
            address = self.factory.get(
                "CreateEp", self._hardware, metadata, len(devices), self._options, library.logger
            )
            if address:
                stack.callback(self.factory.call, "ReleaseEp", address)
            self.native = Native("OrtEp", address)
            self.registry = self._kernel_registry()
            concurrent = not self.native.has("IsConcurrentRunSupported") or self.native.get("IsConcurrentRunSupported")
            self.lock: contextlib.AbstractContextManager[Any]
            self.lock = contextlib.nullcontext() if concurrent else _forks.lock()
            self.memory = self._create_memory(device_memory(devices[0]))
            pools = [self.memory.pool] if self.memory else []
            shared = [info for info in memories(devices[0]) if self.memory and info.device.on_host]
            pools += filter(None, map(self._create_pool, shared))
            own = self.memory.pool if self.memory else HOST_POOL
            self.around = Surroundings(address, library.logger, config, own, pools)
            self._releases = stack.pop_all()

    def _kernel_registry(self) -> KernelRegistry | None:
        number = self.native.get("GetKernelRegistry") if self.native.has("GetKernelRegistry") else 0
        return handles.resolve(number, KernelRegistry, "the caller of OrtEp.GetKernelRegistry") if number else None

    def _create_pool(self, info: MemoryInfo) -> PluginPool | None:
        if self.native.has("CreateAllocator"):
            address = self.native.get("CreateAllocator", info)
        else:
            address = self.factory.get("CreateAllocator", info, None)
        if not address:
            return None
        self.factory.require("ReleaseAllocator")
        self._releases.callback(self.factory.call, "ReleaseAllocator", address)
        pool = PluginPool(Native("OrtAllocator", address), info)
        self._releases.callback(pool.close)
        return pool

    def _create_memory(self, info: MemoryInfo | None) -> PluginMemory | None:
        if info is None:
            return None
        transfer = Native("OrtDataTransferImpl", self.factory.get("CreateDataTransfer"))
        self._releases.callback(transfer.call, "Release")
        pool = self._create_pool(info)
        if pool is None:
            raise ProviderError(f"the plugin keeps tensors in {info.name}, but makes no allocator for it.")
        return PluginMemory(pool, transfer, self.lock)

    def create_stream(self) -> NativeStream:
        device = self.around.pool.info.device
        if self.native.has("CreateSyncStreamForDevice"):
            address = self.native.get("CreateSyncStreamForDevice", device)
        else:
            address = self.factory.get("CreateSyncStreamForDevice", device, None)
        stream = NativeStream(address)
        self._releases.callback(stream.release)
        return stream

    def capability(self, graph: Graph) -> EpGraphSupportInfo:
        support = EpGraphSupportInfo(self.registry, self.name)
        with self.lock:
            self.native.call("GetCapability", graph, support)
        return support

    def prefers_channels_last(self) -> bool:
        return self.native.has("GetPreferredDataLayout") and self.native.get("GetPreferredDataLayout") == _NHWC

    def wants_channels_last(self, domain: str, operator: str) -> bool | None:
        """None leaves it to the host."""
        if not self.native.has("ShouldConvertDataLayoutForOp"):
            return None
        answer, texts = c.ffi.new("int*", -1), map(self._options.text, (domain, operator))
        self.native.call("ShouldConvertDataLayoutForOp", *texts, _NHWC, answer)
        return None if answer[0] < 0 else bool(answer[0])

    def compatibility(self, information: str) -> int:
        """What the plugin thinks of a context that recorded this about itself: an `OrtCompiledModelCompatibility`."""
        name = "ValidateCompiledModelCompatibilityInfo"
        if not self.factory.has(name):
            return 0
        return int(self.factory.get(name, self._hardware, len(self._hardware), self._options.text(information)))

    def start_run(self) -> None:
        """A plugin that cannot serve two runs at once stays locked until `end_run`."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.lock)
            self.check_open()
            if self.native.has("OnRunStart"):
                self.native.call("OnRunStart", _RUN_OPTIONS)
            stack.pop_all()

    def end_run(self) -> None:
        try:
            if self.native.has("OnRunEnd") and not self.closed:
                self.native.call("OnRunEnd", _RUN_OPTIONS, True)
        finally:
            self.lock.__exit__(None, None, None)

    def check_open(self) -> None:
        if self.closed:
            raise ProviderError("the plugin was released with its session.\nLoad the model again.")

    def close(self) -> None:
        self.closed = True
        self._releases.close()
