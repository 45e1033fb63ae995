"""Hosts native ONNX Runtime plugin execution providers, without onnxruntime.

    session = refrt.load("model.onnx", providers=["plugin:/path/to/libplugin.so"])

`abi` has the mechanics of the boundary, `api` the functions that plugins call, `host` the provider that drives a
plugin, and `check` the tests of a plugin's conduct. `plugin` is the other direction: refrt within onnxruntime. Only the
names below are public.
"""

from refrt._stub import library_path
from refrt_capi.api.devices import EpDevice, HardwareDevice, HardwareType
from refrt_capi.api.streams import ExportedStream, export_stream, import_stream
from refrt_capi.host.provider import create_provider as create_provider  # The entry point of "plugin:PATH".
from refrt_capi.host.registry import ep_devices, provider_name, register_library, unregister_library

__all__ = [
    "EpDevice",
    "ExportedStream",
    "HardwareDevice",
    "HardwareType",
    "ep_devices",
    "export_stream",
    "import_stream",
    "library_path",
    "provider_name",
    "register_library",
    "unregister_library",
]
