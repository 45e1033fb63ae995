"""`OrtEpFactory`: one offers the CPU, and one the GPUs. They have two names, since a session takes one device."""

from collections.abc import Sequence

from refrt._version import __version__
from refrt.errors import InvalidInputError, ProviderError
from refrt_capi.abi import c, handles
from refrt_capi.abi.host_api import HostApi
from refrt_capi.abi.slots import Exported, slot_of
from refrt_capi.api.allocators import Allocator
from refrt_capi.api.devices import HardwareType
from refrt_capi.api.streams import ExportedStream
from refrt_capi.plugin import gpus
from refrt_capi.plugin.devices import EpTarget
from refrt_capi.plugin.ep import Ep
from refrt_capi.plugin.gpus import DataTransfer, Gpu


class Factory(Exported):
    struct = "OrtEpFactory"
    name: str
    host: HostApi

    def __init__(self, host: HostApi) -> None:
        super().__init__(host)
        self.targets: dict[int, EpTarget] = {}
        """By their `OrtHardwareDevice`."""
        self.gpus: list[Gpu] = []

    def offer(self, hardware: Sequence[int]) -> Sequence[EpTarget]:
        """Its devices, given those that the host has found."""
        raise NotImplementedError

    def gpu(self, memory_device: int) -> Gpu:
        found = gpus.gpu_with(memory_device, self.gpus)
        if found is None:
            raise ProviderError(f"{self.name} has no GPU with this memory.")
        return found

    def on_release(self) -> None:
        for gpu in self.gpus:
            gpu.release()


class CpuFactory(Factory):
    name = "RefrtExecutionProvider"

    def offer(self, hardware: Sequence[int]) -> Sequence[EpTarget]:
        cpus = [device for device in hardware if self.host.HardwareDevice_Type(device) == HardwareType.CPU]
        return [EpTarget(self.host, device) for device in cpus[:1]]


class GpuFactory(Factory):
    name = "RefrtCudaExecutionProvider"

    def offer(self, hardware: Sequence[int]) -> Sequence[EpTarget]:
        """The host's list is not used: it knows nothing of CUDA's numbering, nor of which GPUs the process may see."""
        self.gpus = self.gpus or [Gpu(self.host, index) for index in range(gpus.gpu_count())]
        return self.gpus


@slot_of("OrtEpFactory")
def GetName(factory: Factory) -> str:
    return factory.name


@slot_of("OrtEpFactory")
def GetVendor(factory: Factory) -> str:
    return "refrt"


@slot_of("OrtEpFactory")
def GetVendorId(factory: Factory) -> int:
    return 0


@slot_of("OrtEpFactory")
def GetVersion(factory: Factory) -> str:
    return __version__


@slot_of("OrtEpFactory")
def GetSupportedDevices(factory: Factory, hardware: c.Pointer, count: int, devices: c.Pointer, room: int) -> int:
    targets = factory.offer(list(hardware[0:count]) if count else [])[:room]
    for position, target in enumerate(targets):
        factory.targets[target.hardware] = target
        devices[position] = target.new_ep_device(factory.handle)
    return len(targets)


@slot_of("OrtEpFactory")
def CreateEp(factory: Factory, hardware: c.Pointer, metadata: c.Pointer, count: int, options: int, logger: int) -> Ep:
    if count != 1 or hardware[0] not in factory.targets:
        raise InvalidInputError(f"a session takes one of {factory.name}'s devices, not {count}.\nChoose one of them.")
    config = factory.host.take_pairs(factory.host.GetSessionOptionsConfigEntries(options))
    return Ep(factory.name, factory.targets[hardware[0]], config, logger).give()


@slot_of("OrtEpFactory")
def ReleaseEp(factory: Factory, ep: int) -> None:
    handles.release(ep, Ep, "OrtEpFactory.ReleaseEp")


@slot_of("OrtEpFactory")
def CreateAllocator(factory: Factory, info: int, options: int) -> Allocator | None:
    """NULL stands for the host's own allocator."""
    found = gpus.gpu_with(factory.host.MemoryInfo_GetMemoryDevice(info), factory.gpus) if info else None
    return None if found is None else found.new_allocator()


@slot_of("OrtEpFactory")
def ReleaseAllocator(factory: Factory, allocator: int) -> None:
    handles.release(allocator, Allocator, "OrtEpFactory.ReleaseAllocator")


@slot_of("OrtEpFactory")
def CreateDataTransfer(factory: Factory) -> DataTransfer | None:
    return DataTransfer(factory.host, factory.gpus).give() if factory.gpus else None


@slot_of("OrtEpFactory")
def IsStreamAware(factory: Factory) -> bool:
    return bool(factory.gpus)


@slot_of("OrtEpFactory")
def CreateSyncStreamForDevice(factory: Factory, memory_device: int, options: int) -> ExportedStream:
    return factory.gpu(memory_device).new_stream()
