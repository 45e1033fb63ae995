"""One `OrtEp`, with the allocators, data transfer and streams that belong to it."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from refrt import _forks
from refrt.errors import ProviderError
from refrt.providers.context import RunContext
from refrt_capi.abi import c, handles
from refrt_capi.abi.native import Native
from refrt_capi.abi.table import CONSTANTS
from refrt_capi.api.allocators import HOST_POOL, PluginPool
from refrt_capi.api.basics import KeyValuePairs
from refrt_capi.api.devices import (
    EpDevice,
    MemoryDevice,
    MemoryInfo,
    device_memory,
    memories,
    metadata_pairs,
    read_only_memory,
)
from refrt_capi.api.kernel_calls import Surroundings
from refrt_capi.api.kernels import EpGraphSupportInfo, KernelRegistry
from refrt_capi.api.options import SessionOptions
from refrt_capi.api.streams import NativeStream
from refrt_capi.api.views import Graph
from refrt_capi.host.library import Library
from refrt_capi.host.memory import PluginMemory, adopt_allocator, create_transfer, open_memory
from refrt_capi.host.profiler import PluginProfiler

_NHWC = CONSTANTS["OrtEpDataLayout_NHWC"]


def option_prefix(name: str) -> str:
    """What a provider's options start with among the session's config entries."""
    return "ep.cuda." if name == "CUDAExecutionProvider" else f"ep.{name.lower()}."


class Ep:
    def __init__(self, library: Library, devices: Sequence[EpDevice], config: Mapping[str, str]) -> None:
        self.factory = library.factory_of(devices[0])
        self.closed = False
        self.profilers: dict[RunContext, PluginProfiler] = {}
        """Those of the runs under way."""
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
            self.name = self.native.text("GetName") or devices[0].ep_name
            self.registry = self._kernel_registry()
            home = self._home(devices)
            concurrent = not self.native.has("IsConcurrentRunSupported") or self.native.get("IsConcurrentRunSupported")
            self.lock: contextlib.AbstractContextManager[Any]
            self.lock = contextlib.nullcontext() if concurrent else _forks.lock()
            self.memory: PluginMemory | None = None
            """Where it keeps tensors, unless that is the host's memory."""
            self.constant_memory: PluginMemory | None = None
            pools = self._open_memories(devices, home)
            own = self.memory.pool if self.memory else HOST_POOL
            self.around = Surroundings(address, library.logger, self._options.config, own, pools)
            self._releases = stack.pop_all()

    def _kernel_registry(self) -> KernelRegistry | None:
        number = self.native.get("GetKernelRegistry") if self.native.has("GetKernelRegistry") else 0
        return handles.resolve(number, KernelRegistry, "the caller of OrtEp.GetKernelRegistry") if number else None

    def _home(self, devices: Sequence[EpDevice]) -> MemoryInfo | None:
        """The device memory in which it computes."""
        name = "GetDefaultMemoryDevice"
        if not (self.native.has(name) and (number := self.native.get(name))):
            return device_memory(devices[0])
        chosen = handles.resolve(number, MemoryDevice, f"the caller of OrtEp.{name}")
        found = next((info for device in devices for info in memories(device) if info.device == chosen), None)
        if found is None and not chosen.on_host:
            raise ProviderError(f"the plugin's {name} gives memory that none of the session's devices has.")
        return None if chosen.on_host else found

    def _open_memories(self, devices: Sequence[EpDevice], home: MemoryInfo | None) -> list[PluginPool]:
        transfer = create_transfer(self.factory, self._releases)
        infos = (info for device in devices for info in (*memories(device), read_only_memory(device)) if info)
        pools = {info: pool for info in dict.fromkeys(infos) if (pool := self._create_pool(info))}
        if home is not None:
            self.memory = self.constant_memory = open_memory(home, pools.get(home), transfer, self.lock)
            for info in filter(None, map(read_only_memory, devices)):
                if info.device == home.device and info in pools:
                    self.constant_memory = open_memory(info, pools[info], transfer, self.lock)
        return list(pools.values())

    def _create_pool(self, info: MemoryInfo) -> PluginPool | None:
        address = 0
        if self.native.has("CreateAllocator"):
            address = self.native.get("CreateAllocator", info)
        elif self.factory.has("CreateAllocator"):
            prefix = option_prefix(self.name)
            own = {key.removeprefix(prefix): v for key, v in self._options.config.items() if key.startswith(prefix)}
            arena = {key: value for key, value in own.items() if key.startswith("arena.")}
            options = KeyValuePairs(arena | {"ep_instance_id": str(self.native.address)})
            address = self.factory.get("CreateAllocator", info, options)
        return adopt_allocator(self.factory, address, info, self._releases) if address else None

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

    def end_initialization(self) -> None:
        if self.native.has("OnSessionInitializationEnd"):
            with self.lock:
                self.native.call("OnSessionInitializationEnd")

    def set_dynamic_options(self, options: Mapping[str, str]) -> bool:
        if not self.native.has("SetDynamicOptions"):
            return False
        pairs = KeyValuePairs(options)
        keys, values = (c.addresses(map(pairs.text, texts)) for texts in (options.keys(), options.values()))
        with self.lock:
            self.check_open()
            self.native.call("SetDynamicOptions", keys, values, len(options))
        return True

    def check_open(self) -> None:
        if self.closed:
            raise ProviderError("the plugin was released with its session.\nLoad the model again.")

    def close(self) -> None:
        self.closed = True
        self._releases.close()
