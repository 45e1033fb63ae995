"""An ONNX runtime that settles what a model should compute, hosts plugin execution providers and gates regressions.

    session = refrt.load("model.onnx")
    outputs = session.run({"x": x})

Names are imported on first use, so that the command line starts quickly.
"""

import functools
from typing import TYPE_CHECKING, Any

from refrt import _forks, limits
from refrt._version import __version__
from refrt.errors import InvalidInputError, InvalidModelError, LimitError, ProviderError, RefrtError, UnsupportedError
from refrt.values import operators as _operators

if TYPE_CHECKING:
    from refrt._cache import CacheStats
    from refrt.ops.registry import OperatorRegistry, op
    from refrt.passes.pipeline import OptimizationLevel
    from refrt.session.builder import SessionBuilder, load
    from refrt.session.calls.binding import DeviceBindingTransferStats, DeviceIoBinding
    from refrt.session.cancellation import CancellationToken, RunCancelledError
    from refrt.session.capture.captured_run import CapturedRun
    from refrt.session.capture.seams import (
        CaptureDecline,
        CaptureDeclineReport,
        CapturePathKind,
        CaptureSegment,
        SeamReason,
    )
    from refrt.session.devices import DevicePreference
    from refrt.session.ep_context.api import (
        EpContextPlacement,
        RestoredContext,
        dump_session_ep_context,
        load_ep_context_nodes,
    )
    from refrt.session.ep_context.writer import EpContextDumpConfig
    from refrt.session.meta import IoMeta, ModelMetadata, Quantization
    from refrt.session.options import DecodePrecision, PassInfo, list_passes
    from refrt.session.planning.fallback import ExecutionProviderFallbackReport
    from refrt.session.planning.placement import ExecutionProviderDecline, NodePlacement
    from refrt.session.planning.resources import ControlFlowStats
    from refrt.session.profile import NodeTime, PhaseTime, Profile
    from refrt.session.session import InferenceSession, SessionCounters, print_exec_phase_profile
    from refrt.session.warmup import WarmupShape
    from refrt.values.allocator import Allocator, DeviceAllocationCounts, cpu_allocator
    from refrt.values.device import Device
    from refrt.values.tensor import Tensor

_PACKAGES = ("backend", "compat", "eager", "serving", "tflite", "webnn")
_HOMES = {
    "refrt._cache": ("CacheStats",),
    "refrt.ops.registry": ("OperatorRegistry", "op"),
    "refrt.passes.pipeline": ("OptimizationLevel",),
    "refrt.session.calls.binding": ("DeviceBindingTransferStats", "DeviceIoBinding"),
    "refrt.session.builder": ("SessionBuilder", "load"),
    "refrt.session.cancellation": ("CancellationToken", "RunCancelledError"),
    "refrt.session.capture.captured_run": ("CapturedRun",),
    "refrt.session.devices": ("DevicePreference",),
    "refrt.session.planning.fallback": ("ExecutionProviderFallbackReport",),
    "refrt.session.ep_context.writer": ("EpContextDumpConfig",),
    "refrt.session.ep_context.api": (
        "EpContextPlacement",
        "RestoredContext",
        "dump_session_ep_context",
        "load_ep_context_nodes",
    ),
    "refrt.session.meta": ("IoMeta", "ModelMetadata", "Quantization"),
    "refrt.session.options": ("DecodePrecision", "PassInfo", "list_passes"),
    "refrt.session.planning.placement": ("ExecutionProviderDecline", "NodePlacement"),
    "refrt.session.planning.resources": ("ControlFlowStats",),
    "refrt.session.profile": ("NodeTime", "PhaseTime", "Profile"),
    "refrt.session.capture.seams": (
        "CaptureDecline",
        "CaptureDeclineReport",
        "CapturePathKind",
        "CaptureSegment",
        "SeamReason",
    ),
    "refrt.session.session": ("InferenceSession", "SessionCounters", "print_exec_phase_profile"),
    "refrt.session.warmup": ("WarmupShape",),
    "refrt.values.allocator": ("Allocator", "DeviceAllocationCounts", "cpu_allocator"),
    "refrt.values.device": ("Device",),
    "refrt.values.tensor": ("Tensor",),
}

__all__ = [
    "Allocator",
    "CacheStats",
    "CancellationToken",
    "CaptureDecline",
    "CaptureDeclineReport",
    "CapturePathKind",
    "CaptureSegment",
    "CapturedRun",
    "ControlFlowStats",
    "DecodePrecision",
    "Device",
    "DeviceAllocationCounts",
    "DeviceBindingTransferStats",
    "DeviceIoBinding",
    "DevicePreference",
    "EpContextDumpConfig",
    "EpContextPlacement",
    "ExecutionProviderDecline",
    "ExecutionProviderFallbackReport",
    "InferenceSession",
    "InvalidInputError",
    "InvalidModelError",
    "IoMeta",
    "LimitError",
    "ModelMetadata",
    "NodePlacement",
    "NodeTime",
    "OperatorRegistry",
    "OptimizationLevel",
    "PassInfo",
    "PhaseTime",
    "Profile",
    "ProviderError",
    "Quantization",
    "RefrtError",
    "RestoredContext",
    "RunCancelledError",
    "SeamReason",
    "SessionBuilder",
    "SessionCounters",
    "Tensor",
    "UnsupportedError",
    "WarmupShape",
    "__version__",
    "cpu_allocator",
    "dump_session_ep_context",
    "limits",
    "list_passes",
    "load",
    "load_ep_context_nodes",
    "op",
    "print_exec_phase_profile",
]


_operators.implementation = functools.cache(lambda: _forks.imported("refrt.eager._python_operators").apply)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return _forks.imported(f"{__name__}.{name}")
    for module, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(_forks.imported(module), name)
            return value
    raise AttributeError(f"module 'refrt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
