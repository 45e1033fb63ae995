"""Hardware, the devices that a plugin offers on it, and descriptions of their memory."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from refrt import _forks
from refrt_capi.abi.handles import Handle
from refrt_capi.abi.slots import getters, releases, slot
from refrt_capi.abi.table import CONSTANTS
from refrt_capi.api.basics import KeyValuePairs

DEFAULT_MEM_TYPE = CONSTANTS["OrtMemTypeDefault"]
"""An `OrtMemType` says whether a kernel wants an operand on its device, as it does by default, or on the host."""
_HOST_MEM_TYPE = CONSTANTS["OrtMemTypeCPU"]
_CPU, _GPU, _NPU = (CONSTANTS[f"OrtMemoryInfoDeviceType_{kind}"] for kind in ("CPU", "GPU", "NPU"))
_DEFAULT_MEMORY = CONSTANTS["OrtDeviceMemoryType_DEFAULT"]
_HOST_ACCESSIBLE = CONSTANTS["OrtDeviceMemoryType_HOST_ACCESSIBLE"]
_DEVICE_ALLOCATOR, _READ_ONLY_ALLOCATOR = CONSTANTS["OrtDeviceAllocator"], CONSTANTS["OrtReadOnlyAllocator"]

_NAMED_MEMORIES = {
    "Cpu": (_CPU, _DEFAULT_MEMORY, 0),
    "CpuAligned4K": (_CPU, _DEFAULT_MEMORY, 0),
    "Cuda": (_GPU, _DEFAULT_MEMORY, 0x10DE),
    "CudaPinned": (_GPU, _HOST_ACCESSIBLE, 0x10DE),
    "DML": (_GPU, _DEFAULT_MEMORY, 0x1414),
    "Hip": (_GPU, _DEFAULT_MEMORY, 0x1002),
    "HipPinned": (_GPU, _HOST_ACCESSIBLE, 0x1002),
    "OpenVINO_GPU": (_GPU, _DEFAULT_MEMORY, 0x8086),
    "OpenVINO_RT_NPU": (_NPU, _DEFAULT_MEMORY, 0x8086),
    "QnnHtpShared": (_NPU, _HOST_ACCESSIBLE, 0x5143),
}
"""The device type, memory type and vendor that a name implies in `CreateMemoryInfo`. Any other name is a GPU's."""


class HardwareType(enum.IntEnum):
    """The kind of a `HardwareDevice`."""

    CPU = CONSTANTS["OrtHardwareDeviceType_CPU"]
    GPU = CONSTANTS["OrtHardwareDeviceType_GPU"]
    NPU = CONSTANTS["OrtHardwareDeviceType_NPU"]


@dataclass(eq=False)
class HardwareDevice(Handle):
    """A processor, as the host shows it to plugins."""

    type: HardwareType
    vendor_id: int = 0
    device_id: int = 0
    vendor: str = ""
    metadata: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.type.name.lower()}:{self.vendor_id:#06x}:{self.device_id:#06x}"

    @_forks.cached_property
    def _pairs(self) -> KeyValuePairs:
        return KeyValuePairs(self.metadata)


class DeviceEpIncompatibilityDetails(Handle):
    notes = ""


@dataclass(unsafe_hash=True)
class MemoryDevice(Handle):
    type: int = _CPU
    memory_type: int = _DEFAULT_MEMORY
    vendor_id: int = 0
    device_id: int = 0

    @property
    def on_host(self) -> bool:
        return self.type == _CPU or self.memory_type != _DEFAULT_MEMORY


@dataclass(unsafe_hash=True)
class MemoryInfo(Handle):
    name: str
    device: MemoryDevice
    allocator_type: int = _DEVICE_ALLOCATOR
    mem_type: int = DEFAULT_MEM_TYPE


HOST_MEMORY = MemoryInfo("Cpu", MemoryDevice())


class EpDevice(Handle):
    """A piece of hardware on which one of a library's execution providers offers to run."""

    ep_name = ep_vendor = ""
    library_name = ""
    library_path = Path()
    index = 0
    """Its position among its library's devices."""

    def __init__(self, device: HardwareDevice, metadata: Mapping[str, str], options: Mapping[str, str]) -> None:
        self.device = device
        self._metadata, self._options = KeyValuePairs(metadata), KeyValuePairs(options)
        self._memories: dict[int, MemoryInfo] = {}
        self._read_only_memory: MemoryInfo | None = None

    @property
    def ep_metadata(self) -> dict[str, str]:
        """What the provider says about itself on this device, such as its version."""
        return self._metadata.entries

    @property
    def ep_options(self) -> dict[str, str]:
        """The defaults of the provider's options on this device."""
        return self._options.entries

    def __repr__(self) -> str:
        return f"<EpDevice {self.ep_name!r} on {self.device}>"


def device_memory(device: EpDevice) -> MemoryInfo | None:
    """Where the device keeps tensors, unless that is the host's own memory."""
    info = device._memories.get(_DEFAULT_MEMORY)
    return None if info is None or info.device.on_host else info


def memories(device: EpDevice) -> list[MemoryInfo]:
    return list(device._memories.values())


def read_only_memory(device: EpDevice) -> MemoryInfo | None:
    """Where the device wants its constants, if that is a place of their own."""
    return device._read_only_memory


def metadata_pairs(device: EpDevice) -> KeyValuePairs:
    return device._metadata


@slot
def CreateHardwareDevice(
    kind: int, vendor_id: int, device_id: int, vendor: str, metadata: KeyValuePairs | None
) -> HardwareDevice:
    return HardwareDevice(HardwareType(kind), vendor_id, device_id, vendor, _copied(metadata)).give()


@slot
def DeviceEpIncompatibilityDetails_SetDetails(
    details: DeviceEpIncompatibilityDetails, reasons: int, code: int, notes: str
) -> None:
    details.notes = notes


@slot
def CreateEpDevice(
    factory: int, hardware: HardwareDevice, metadata: KeyValuePairs | None, options: KeyValuePairs | None
) -> EpDevice:
    return EpDevice(hardware, _copied(metadata), _copied(options)).give()


def _copied(pairs: KeyValuePairs | None) -> dict[str, str]:
    return dict(pairs.entries) if pairs else {}


@slot
def EpDevice_AddAllocatorInfo(device: EpDevice, info: MemoryInfo) -> None:
    if info.allocator_type == _READ_ONLY_ALLOCATOR:
        device._read_only_memory = info
    else:
        device._memories[info.device.memory_type] = info


@slot
def EpDevice_MemoryInfo(device: EpDevice, memory_type: int) -> MemoryInfo | None:
    return device._memories.get(memory_type)


@slot
def CreateMemoryInfo_V2(
    name: str, kind: int, vendor_id: int, device_id: int, memory_type: int, alignment: int, allocator_type: int
) -> MemoryInfo:
    mem_type = DEFAULT_MEM_TYPE if memory_type == _DEFAULT_MEMORY else _HOST_MEM_TYPE
    return MemoryInfo(name, MemoryDevice(kind, memory_type, vendor_id, device_id), allocator_type, mem_type).give()


@slot
def CreateMemoryInfo(name: str, allocator_type: int, device_id: int, mem_type: int) -> MemoryInfo:
    kind, memory_type, vendor_id = _NAMED_MEMORIES.get(name, (_GPU, _DEFAULT_MEMORY, 0))
    device = MemoryDevice(kind, memory_type, vendor_id, 0 if kind == _CPU else device_id)
    return MemoryInfo(name, device, allocator_type, mem_type).give()


@slot
def CreateCpuMemoryInfo(allocator_type: int, mem_type: int) -> MemoryInfo:
    return MemoryInfo(HOST_MEMORY.name, MemoryDevice(), allocator_type, mem_type).give()


@slot
def CompareMemoryInfo(first: MemoryInfo, second: MemoryInfo) -> int:
    return 0 if first == second else -1


@slot
def MemoryDevice_AreEqual(first: MemoryDevice, second: MemoryDevice) -> bool:
    return first == second


getters(
    HardwareDevice,
    HardwareDevice_Type="type",
    HardwareDevice_VendorId="vendor_id",
    HardwareDevice_Vendor="vendor",
    HardwareDevice_DeviceId="device_id",
    HardwareDevice_Metadata="_pairs",
)
getters(
    EpDevice,
    EpDevice_EpName="ep_name",
    EpDevice_EpVendor="ep_vendor",
    EpDevice_EpMetadata="_metadata",
    EpDevice_EpOptions="_options",
    EpDevice_Device="device",
)
getters(
    MemoryInfo,
    MemoryInfoGetName="name",
    MemoryInfoGetId="device.device_id",
    MemoryInfoGetMemType="mem_type",
    MemoryInfoGetType="allocator_type",
    MemoryInfoGetDeviceType="device.type",
    MemoryInfoGetDeviceMemType="device.memory_type",
    MemoryInfoGetVendorId="device.vendor_id",
    MemoryInfo_GetMemoryDevice="device",
)
getters(
    MemoryDevice,
    MemoryDevice_GetDeviceType="type",
    MemoryDevice_GetMemoryType="memory_type",
    MemoryDevice_GetVendorId="vendor_id",
    MemoryDevice_GetDeviceId="device_id",
)
releases(HardwareDevice, EpDevice, MemoryInfo)
