"""onnxruntime's Python API, served by refrt.

    import refrt.compat as ort
    outputs = ort.InferenceSession("model.onnx").run(None, {"x": x})

`refrt exec` gives it to programs that import onnxruntime themselves.
"""

from refrt.compat import capi
from refrt.compat._binding import IOBinding
from refrt.compat._compiler import ModelCompiler, OrtCompileApiFlags
from refrt.compat._devices import (
    OrtAllocatorType,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtMemoryInfo,
    OrtMemoryInfoDeviceType,
    OrtMemType,
    OrtSyncStream,
)
from refrt.compat._environment import (
    API_VERSION,
    disable_telemetry_events,
    enable_telemetry_events,
    get_build_info,
    get_version_string,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from refrt.compat._exec.modules import real_onnxruntime
from refrt.compat._options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from refrt.compat._providers import (
    OrtEpDevice,
    OrtHardwareDevice,
    OrtHardwareDeviceType,
    get_all_providers,
    get_available_providers,
    get_device,
    get_ep_devices,
    register_execution_provider_library,
    unregister_execution_provider_library,
)
from refrt.compat._session import InferenceSession, ModelMetadata, NodeArg
from refrt.compat._value import OrtValue, copy_tensors

__version__ = API_VERSION
"""The release of onnxruntime whose behaviour this package follows. refrt's own is `refrt.__version__`."""

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelCompiler",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtCompileApiFlags",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtEpDevice",
    "OrtHardwareDevice",
    "OrtHardwareDeviceType",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtMemoryInfoDeviceType",
    "OrtSyncStream",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "capi",
    "copy_tensors",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "preload_dlls",
    "real_onnxruntime",
    "register_execution_provider_library",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
    "unregister_execution_provider_library",
]
