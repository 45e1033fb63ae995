"""onnxruntime's descriptions of devices and their memory, and `OrtSyncStream`."""

import enum
from dataclasses import dataclass
from typing import Any, Self

from refrt.compat._errors import MisuseError
from refrt.errors import listed, quoted


class OrtAllocatorType(enum.IntEnum):
    """The kind of allocator that an `OrtMemoryInfo` describes."""

    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    """Whether an `OrtMemoryInfo` means a provider's own memory, or host memory that the provider can use."""

    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(enum.IntEnum):
    """Whether memory is a device's own, or host memory that the device can reach."""

    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtMemoryInfoDeviceType(enum.IntEnum):
    """The kind of device that an `OrtMemoryInfo` describes."""

    CPU = 0
    GPU = 1
    FPGA = 2
    NPU = 3


class OrtDeviceVendorId(enum.IntEnum):
    """The numbers by which devices name their vendors."""

    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


_Kind, _Vendor = OrtMemoryInfoDeviceType, OrtDeviceVendorId
_DEVICE_NAMES = {
    "cpu": (_Kind.CPU, _Vendor.NONE),
    "gpu": (_Kind.GPU, _Vendor.NONE),
    "npu": (_Kind.NPU, _Vendor.NONE),
    "cuda": (_Kind.GPU, _Vendor.NVIDIA),
    "dml": (_Kind.GPU, _Vendor.MICROSOFT),
    "cann": (_Kind.NPU, _Vendor.HUAWEI),
    "webgpu": (_Kind.GPU, _Vendor.NONE),
}
_MEMORY_NAMES = {"Cpu": "cpu", "Cuda": "cuda", "CudaPinned": "cuda", "DML": "dml", "WebGPU_Buf": "webgpu"}


@dataclass(frozen=True)
class OrtDevice:
    """A place for tensors. Get one from `make`."""

    _kind: int
    _memory_type: int
    _vendor: int
    _index: int

    @classmethod
    def make(cls, ort_device_name: str, device_id: int, vendor_id: int = -1) -> Self:
        """The device of a kind such as "cpu" or "cuda", with this index. By default the kind decides the vendor."""
        if not isinstance(ort_device_name, str) or ort_device_name.lower() not in _DEVICE_NAMES:
            raise MisuseError(f"there is no device type {quoted(ort_device_name)}.\nUse {listed(_DEVICE_NAMES)}.")
        kind, vendor = _DEVICE_NAMES[ort_device_name.lower()]
        return cls(int(kind), 0, int(vendor if vendor_id < 0 else vendor_id), device_id)

    def device_id(self) -> int:
        """Its index among the devices of its kind."""
        return self._index

    def device_type(self) -> int:
        """Its kind, as a number of `OrtMemoryInfoDeviceType`."""
        return self._kind

    def device_vendor_id(self) -> int:
        """Its vendor, as a number of `OrtDeviceVendorId`."""
        return self._vendor

    def device_mem_type(self) -> int:
        """The kind of its memory, as a number of `OrtDeviceMemoryType`."""
        return self._memory_type


class OrtMemoryInfo:
    """A kind of memory on a device."""

    def __init__(self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType) -> None:
        if name not in _MEMORY_NAMES:
            raise MisuseError(f"no memory is known by the name {quoted(name)}.\nDescribe it with create_v2.")
        kind, vendor = _DEVICE_NAMES[_MEMORY_NAMES[name]]
        self.name, self.allocator_type, self.mem_type = name, OrtAllocatorType(allocator_type), OrtMemType(mem_type)
        self.device_id, self.device_vendor_id, self._kind = 0 if name == "Cpu" else device_id, int(vendor), kind
        self.device_mem_type = OrtDeviceMemoryType["HOST_ACCESSIBLE" if name == "CudaPinned" else "DEFAULT"]

    @classmethod
    def create_v2(
        cls,
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> Self:
        """`alignment` describes an allocator. None is made from this, so it has no effect, as in onnxruntime."""
        info = cls("Cpu", allocator_type, 0, OrtMemType.CPU if device_mem_type else OrtMemType.DEFAULT)
        info.name, info.device_id, info.device_vendor_id = name, device_id, vendor_id
        info._kind, info.device_mem_type = _Kind(device_type), OrtDeviceMemoryType(device_mem_type)
        return info

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OrtMemoryInfo) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.name, self.device_id))

    def __repr__(self) -> str:
        return f"<OrtMemoryInfo {self.name!r} on {self._kind.name.lower()} {self.device_id}>"


def device_of(info: OrtMemoryInfo) -> OrtDevice:
    return OrtDevice(int(info._kind), int(info.device_mem_type), info.device_vendor_id, info.device_id)


class OrtSyncStream:
    """A stream of a device, from `OrtEpDevice.create_sync_stream`. It is released with its last reference."""

    def __init__(self, stream: Any, handle: int) -> None:
        self._stream, self._handle = stream, handle

    def get_handle(self) -> int:
        """The native handle, such as a `cudaStream_t`, which a provider's option `user_compute_stream` takes."""
        return self._handle


def stream_of(stream: OrtSyncStream | None) -> Any:
    if not isinstance(stream, OrtSyncStream | None):
        raise TypeError(f"stream is an OrtSyncStream or None, not {type(stream).__name__}.")
    return None if stream is None else stream._stream
