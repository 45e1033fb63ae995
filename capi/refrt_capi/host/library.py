"""Loads a plugin's shared library, and asks its factories for their devices."""

import contextlib
import ctypes
import itertools
import os
import weakref
from pathlib import Path

from refrt import _forks
from refrt.errors import ProviderError, printable, quoted
from refrt_capi.abi import c, handles, native, table
from refrt_capi.abi.native import Native
from refrt_capi.abi.slots import function_table
from refrt_capi.api import basics
from refrt_capi.api.basics import Logger
from refrt_capi.api.devices import DeviceEpIncompatibilityDetails, EpDevice, MemoryInfo, device_memory
from refrt_capi.api.streams import NativeStream
from refrt_capi.host.hardware import hardware
from refrt_capi.host.memory import PluginMemory, adopt_allocator, create_transfer, open_memory

_MAX_FACTORIES, _MAX_DEVICES = 8, 64
_EXPECTED_NAMES = {
    "providers_cuda": "CUDAExecutionProvider",
    "providers_migraphx": "MIGraphXExecutionProvider",
    "providers_nv_tensorrt_rtx": "NvTensorRTRTXExecutionProvider",
    "providers_openvino": "OpenVINOExecutionProvider",
    "providers_qnn": "QNNExecutionProvider",
    "providers_vitisai": "VitisAIExecutionProvider",
    "providers_webgpu": "WebGpuExecutionProvider",
}


def registration_name(path: Path) -> str:
    """The name to register a library under. Many plugins take it for their own, and write it into compiled models."""
    return next((name for mark, name in _EXPECTED_NAMES.items() if mark in path.name), path.stem)


def is_stream_aware(factory: Native) -> bool:
    return factory.has("IsStreamAware") and bool(factory.call("IsStreamAware"))


class Library:
    """The code stays mapped for the life of the process: few plugins survive being unloaded."""

    def __init__(self, name: str | None, path: Path, description: str) -> None:
        """Without a name, it is known by its file's, and is told the one that it expects."""
        self.name, self.path = name or path.stem, path
        self.hardware = hardware(description)
        self.logger = Logger(self.name)
        self.factories: list[Native] = []
        self.devices: list[EpDevice] = []
        self._factory_of: dict[EpDevice, Native] = {}
        self._memories: dict[MemoryInfo, PluginMemory] = {}
        self._streams: weakref.WeakSet[NativeStream] = weakref.WeakSet()
        with contextlib.ExitStack() as stack:
            self._create_factories(name or registration_name(path), stack)
            for factory in self.factories:
                self._add_devices(factory)
            self._releases = stack.pop_all()

    def factory_of(self, device: EpDevice) -> Native:
        return self._factory_of[device]

    def shared_memory(self, device: EpDevice) -> PluginMemory:
        """The device's memory, for tensors that belong to no session. It lasts as long as the library."""
        factory, info = self.factory_of(device), device_memory(device)
        assert info is not None
        if info not in self._memories:
            address = factory.get("CreateAllocator", info, None) if factory.has("CreateAllocator") else 0
            pool = adopt_allocator(factory, address, info, self._releases) if address else None
            self._memories[info] = open_memory(info, pool, create_transfer(factory, self._releases), _forks.lock())
        return self._memories[info]

    def create_stream(self, device: EpDevice) -> NativeStream:
        """A stream that belongs to no session. It goes with the library, unless it is released before."""
        if (info := device_memory(device)) is None or not self.has_streams(device):
            raise ProviderError(f"{quoted(device.ep_name)} has no streams on this device.")
        stream = NativeStream(self.factory_of(device).get("CreateSyncStreamForDevice", info.device, None))
        self._streams.add(stream)
        return stream

    def has_streams(self, device: EpDevice) -> bool:
        """As in onnxruntime, work in host memory gets no stream."""
        return device_memory(device) is not None and is_stream_aware(self.factory_of(device))

    def objections(self) -> list[str]:
        """What the factories have to say about the hardware, when they offer nothing on it."""
        found, name = [], "GetHardwareDeviceIncompatibilityDetails"
        for factory, device in itertools.product(self.factories, self.hardware):
            details = DeviceEpIncompatibilityDetails()
            if factory.has(name):
                with contextlib.suppress(ProviderError):
                    factory.call(name, device, details)
            found += [f"{device}: {printable(details.notes)}"] if details.notes else []
        return list(dict.fromkeys(found))

    def close(self) -> None:
        for stream in list(self._streams):
            stream.release()
        self._releases.close()

    def _create_factories(self, registered_as: str, releases: contextlib.ExitStack) -> None:
        create, release = _entry_points(self.path)
        name, found, count = self.logger.text(registered_as), c.addresses(_MAX_FACTORIES), c.ffi.new("size_t*")
        basics.requested_versions.clear()
        try:
            arguments = name, function_table("OrtApiBase"), self.logger, found, _MAX_FACTORIES, count
            native.call("CreateEpFactories", table.CALLBACKS["CreateEpApiFactoriesFn"], create, *arguments)
        except ProviderError:
            self._refuse_newer()
            raise
        self.api_versions = tuple(basics.requested_versions)
        if not 0 < count[0] <= _MAX_FACTORIES:  # A plugin that is refused its version may still report success.
            self._refuse_newer()
            raise ProviderError(f"{quoted(self.path)} made {count[0]} factories, not 1 to {_MAX_FACTORIES}.")
        releaser = table.CALLBACKS["ReleaseEpApiFactoryFn"]
        for address in filter(None, found[0 : count[0]]):
            releases.callback(native.call, "ReleaseEpFactory", releaser, release, address)
        self.factories = [Native("OrtEpFactory", address) for address in found[0 : count[0]]]

    def _refuse_newer(self) -> None:
        if max(basics.requested_versions, default=0) > table.NEWEST_API:
            raise ProviderError(
                f"{quoted(self.path)} wants version {max(basics.requested_versions)} of ONNX Runtime's API, but refrt "
                f"offers up to {table.NEWEST_API}.\nUpgrade refrt, or use an older build of the plugin."
            )

    def _add_devices(self, factory: Native) -> None:
        shown = c.addresses(device.handle for device in self.hardware)
        found = c.addresses(_MAX_DEVICES)
        count = factory.get("GetSupportedDevices", shown, len(shown), found, _MAX_DEVICES)
        for number in filter(None, found[0 : min(count, _MAX_DEVICES)]):
            device = handles.take(number, EpDevice, "the caller of OrtEpFactory.GetSupportedDevices")
            device.ep_name, device.ep_vendor = factory.text("GetName"), factory.text("GetVendor")
            device.library_name, device.library_path, device.index = self.name, self.path, len(self.devices)
            if version := factory.text("GetVersion"):
                device.ep_metadata.setdefault("version", version)
            device.ep_metadata["library_path"] = str(self.path)
            self.devices.append(device)
            self._factory_of[device] = factory


def _entry_points(path: Path) -> tuple[int, int]:
    if not os.path.isfile(path):
        raise ProviderError(
            f"there is no plugin library {quoted(path)}.\nGive the path of its .so, .dylib or .dll file."
        )
    try:
        library = ctypes.CDLL(str(path))  # Unlike cffi, ctypes never unloads a library.
    except OSError as error:
        reason = str(error).removeprefix(f"{path}: ")
        raise ProviderError(
            f"cannot load {quoted(path)}: {reason}.\nIt must be a library for this machine, with all that it needs."
        ) from error
    found = []
    for name in ("CreateEpFactories", "ReleaseEpFactory"):
        if not hasattr(library, name):
            raise ProviderError(
                f"{quoted(path)} is no plugin execution provider: it does not export {name}.\n"
                "Libraries for onnxruntime's older provider bridge cannot be hosted; use the plugin build."
            )
        found.append(ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0)
    return found[0], found[1]
