"""Providers under onnxruntime's names: the CPU, CUDA, and the plugins that have been registered."""

import contextlib
import enum
import functools
import importlib
import os
import sys
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from refrt._version import __version__
from refrt.compat._devices import (
    OrtAllocatorType,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtMemoryInfo,
    OrtMemType,
    OrtSyncStream,
    device_of,
)
from refrt.compat._errors import EPFail, MisuseError, as_failure, refusal
from refrt.errors import ProviderError, listed, quoted
from refrt.session.devices import DevicePreference, find_gpu
from refrt.values.device import Memory

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"

TF32, GPU_MEMORY = "use_tf32", "gpu_mem_limit"

ProviderList: TypeAlias = Sequence[str | tuple[str, Mapping[str, Any]]]

# Options of onnxruntime's CUDA provider that only tune its arena and cuDNN.
_NEUTRAL_CUDA_OPTIONS = ("arena_extend_strategy", "cudnn_", "do_copy_in_default_stream", "prefer_nhwc")


class OrtHardwareDeviceType(enum.IntEnum):
    """The kind of an `OrtHardwareDevice`."""

    CPU = 0
    GPU = 1
    NPU = 2


@dataclass(frozen=True)
class OrtHardwareDevice:
    """A processor on which a provider can run."""

    type: OrtHardwareDeviceType
    vendor: str = ""
    vendor_id: int = 0
    device_id: int = 0
    metadata: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class OrtEpDevice:
    """A provider on one piece of hardware."""

    ep_name: str
    ep_vendor: str
    device: OrtHardwareDevice
    ep_metadata: Mapping[str, str] = field(default_factory=dict)
    ep_options: Mapping[str, str] = field(default_factory=dict)
    _plugin: Any = field(default=None, repr=False)

    def memory_info(self, memory_type: OrtDeviceMemoryType) -> OrtMemoryInfo | None:
        """The device's memory of this type, if it has any."""
        if self._plugin is not None:
            from refrt_capi.api.devices import memories

            own = (info for info in memories(self._plugin) if info.device.memory_type == memory_type)
            return next(map(_described, own), None)
        if self.ep_name == CPU or memory_type != OrtDeviceMemoryType.DEFAULT:
            return None
        index = int(self.ep_options["device_id"])
        return OrtMemoryInfo("Cuda", OrtAllocatorType.ORT_DEVICE_ALLOCATOR, index, OrtMemType.DEFAULT)

    def create_sync_stream(self) -> OrtSyncStream:
        """A new queue of work on this device. The CPU has none."""
        if self._plugin is not None:
            from refrt_capi.host.registry import library_of

            with as_failure(MisuseError):
                own = library_of(self._plugin).create_stream(self._plugin)
            stream = OrtSyncStream(own, own.handle)
            weakref.finalize(stream, own.release).atexit = False
            return stream
        if self.ep_name == CPU:
            raise MisuseError(f"{CPU} has no streams.\nChoose a device with memory of its own.")
        cuda = importlib.import_module("cupy").cuda
        with cuda.Device(int(self.ep_options["device_id"])):
            queue = cuda.Stream()
        return OrtSyncStream(queue, queue.ptr)


def plugin_device_of(device: OrtEpDevice) -> Any:
    """The device as `refrt_capi` has it; None for the CPU and CUDA."""
    return device._plugin


def _described(info: Any) -> OrtMemoryInfo:
    at = info.device
    return OrtMemoryInfo.create_v2(
        info.name, at.type, at.vendor_id, at.device_id, at.memory_type, 0, info.allocator_type
    )


def plugin_memory(device: OrtDevice) -> Memory | None:
    """That of the first registered plugin which keeps its tensors there."""
    for candidate in _plugin_devices():
        info = candidate.memory_info(OrtDeviceMemoryType.DEFAULT)
        if info is not None and device_of(info) == device:
            from refrt_capi.host.registry import library_of, lock

            with lock, as_failure(MisuseError):
                return library_of(candidate._plugin).shared_memory(candidate._plugin)
    return None


@dataclass(frozen=True)
class AddedProviders:
    """What has been added to a session's options, each with options of its own."""

    devices: list[tuple[Sequence[OrtEpDevice], dict[str, str]]] = field(default_factory=list)
    named: list[tuple[str, dict[str, str]]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.devices or self.named)


@dataclass(frozen=True)
class Choice:
    """One provider of a session, under onnxruntime's name and under refrt's."""

    name: str
    provider: str
    options: dict[str, str] = field(default_factory=dict)

    @property
    def is_cpu(self) -> bool:
        return self.name == CPU

    @property
    def is_plugin(self) -> bool:
        return self.provider.startswith("plugin:")


def register_execution_provider_library(registration_name: str, library_path: str | os.PathLike[str]) -> None:
    """Load a plugin, so that `get_ep_devices` lists its devices and sessions can use it."""
    import refrt_capi

    with as_failure(EPFail):
        refrt_capi.register_library(registration_name, library_path)


def unregister_execution_provider_library(registration_name: str) -> None:
    """Withdraw the plugin that was registered under this name."""
    import refrt_capi

    with as_failure(EPFail):
        refrt_capi.unregister_library(registration_name)


def get_ep_devices() -> list[OrtEpDevice]:
    """Each provider on each of its devices: the CPU, the GPUs that work, and those of registered plugins."""
    return [_cpu_device(), *map(_gpu_device, range(_gpu_count())), *_plugin_devices()]


def _cpu_device() -> OrtEpDevice:
    return OrtEpDevice(CPU, "refrt", OrtHardwareDevice(OrtHardwareDeviceType.CPU), {"version": __version__})


def _gpu_device(index: int) -> OrtEpDevice:
    gpu = OrtHardwareDevice(
        OrtHardwareDeviceType.GPU, "NVIDIA", OrtDeviceVendorId.NVIDIA, metadata={"index": str(index)}
    )
    return OrtEpDevice(CUDA, "refrt", gpu, {"version": __version__}, {"device_id": str(index)})


@functools.cache
def _gpu_count() -> int:
    count = 0
    with contextlib.suppress(ProviderError):
        while find_gpu(DevicePreference.gpu(count)).found:
            count += 1
    return count


def _plugin_devices() -> list[OrtEpDevice]:
    host = sys.modules.get("refrt_capi")  # Nothing can be registered unless it has been imported.
    devices = []
    for own in host.ep_devices() if host else ():
        at = own.device
        hardware = OrtHardwareDevice(OrtHardwareDeviceType(at.type), at.vendor, at.vendor_id, at.device_id, at.metadata)
        devices.append(OrtEpDevice(own.ep_name, own.ep_vendor, hardware, own.ep_metadata, own.ep_options, own))
    return devices


def get_available_providers() -> list[str]:
    """The names of the providers that can run here. The CPU comes last, as it does in a session."""
    return list(dict.fromkeys([*(device.ep_name for device in get_ep_devices() if device.ep_name != CPU), CPU]))


def get_all_providers() -> list[str]:
    """The names of the available providers, and CUDA's even if there is no GPU."""
    return list(dict.fromkeys([CUDA, *get_available_providers()]))


def get_device() -> str:
    """The text "GPU" if the machine has one that works, and otherwise "CPU"."""
    return "GPU" if _gpu_count() else "CPU"


def choose(
    providers: ProviderList | None, provider_options: Sequence[Mapping[str, Any]] | None, added: AddedProviders
) -> list[Choice]:
    """A session's providers in order, down to the CPU. One that is not available is left out, with a warning."""
    wanted = _pairs(providers, provider_options)
    if wanted and added:
        warnings.warn("providers are given both as an argument and in SessionOptions; the argument wins.", stacklevel=4)
    groups = [] if wanted else list(added.devices)
    for name, own in wanted or added.named:
        if name == CPU:  # Listing all devices would start CUDA.
            groups.append(([_cpu_device()], own))
        elif devices := [device for device in get_ep_devices() if device.ep_name == name]:
            groups.append(([device for device in devices if device._plugin] or devices, own))
        else:
            warnings.warn(
                f"Specified provider {name!r} is not in available provider names, so the session runs without it. "
                f"Available providers: {listed(get_available_providers())}.",
                stacklevel=4,
            )
    choices: dict[str, Choice] = {}
    for choice in [*(_choice(devices, own) for devices, own in groups), Choice(CPU, "jit")]:
        choices.setdefault(choice.name, choice)
    return list(choices.values())


def _pairs(
    providers: ProviderList | None, provider_options: Sequence[Mapping[str, Any]] | None
) -> list[tuple[str, dict[str, str]]]:
    entries = [providers] if isinstance(providers, str) else list(providers or ())
    if provider_options and (len(provider_options) != len(entries) or not all(isinstance(e, str) for e in entries)):
        raise ValueError("provider_options needs one dict for each name in providers, and no (name, options) pairs.")
    pairs = []
    for position, entry in enumerate(entries):
        if isinstance(entry, str):
            entry = (entry, (provider_options[position] if provider_options else None) or {})
        if not isinstance(entry, tuple | list) or len(entry) != 2 or not isinstance(entry[1], Mapping):
            raise ValueError(f"a provider is a name or a (name, options) pair, not {quoted(entry)}.")
        pairs.append((entry[0], {str(key): str(value) for key, value in entry[1].items()}))
    return pairs


def _choice(devices: Sequence[OrtEpDevice], options: dict[str, str]) -> Choice:
    first = devices[0]
    if first._plugin is not None:
        import refrt_capi

        with as_failure(EPFail):
            return Choice(first.ep_name, refrt_capi.provider_name([device._plugin for device in devices]), options)
    if first.ep_name == CPU:
        return Choice(CPU, "jit")  # Its options only tune onnxruntime's arena.
    for key in options:
        if key not in ("device_id", TF32, GPU_MEMORY) and not key.startswith(_NEUTRAL_CUDA_OPTIONS):
            raise refusal(f"the option {quoted(key)} of {CUDA}", "Leave it out.")
    options = {**first.ep_options, **options}
    return Choice(CUDA, f"cuda:{options['device_id']}", options)
