"""`OrtEnv`, and what else concerns the whole process. refrt keeps no log, sends no telemetry and plans its memory."""

from refrt.compat._native.defining import releases, slot, without_effect
from refrt_capi.abi import c, handles, slots
from refrt_capi.abi.handles import Handle, SlotError
from refrt_capi.api.allocators import Allocator, GetAllocatorWithDefaultOptions
from refrt_capi.api.basics import KeyValuePairs
from refrt_capi.api.devices import MemoryInfo


class ThreadingOptions(Handle):
    threads = 0


class Env(Handle):
    def __init__(self, threading: ThreadingOptions | None = None) -> None:
        self.threads = None if threading is None else threading.threads
        """How many threads a session has that does without its own. None if there are no global thread pools."""


class ArenaCfg(Handle):
    pass


class PrepackedWeightsContainer(Handle):
    """In onnxruntime it lets sessions share their packed weights. Each session of refrt packs its own."""


@slot
def CreateEnv(severity: int, name: int) -> Env:
    return Env().give()


@slot
def CreateEnvWithCustomLogger(logger: int, context: int, severity: int, name: int) -> Env:
    return Env().give()


@slot
def CreateEnvWithGlobalThreadPools(severity: int, name: int, threading: ThreadingOptions) -> Env:
    return Env(threading).give()


@slot
def CreateEnvWithCustomLoggerAndGlobalThreadPools(
    logger: int, context: int, severity: int, name: int, threading: ThreadingOptions
) -> Env:
    return Env(threading).give()


@slot
def CreateEnvWithOptions(options: int) -> Env:
    if not options:
        raise SlotError("got NULL for an OrtEnvCreationOptions")
    # Two 32-bit numbers are followed by the name, the logger and its context, and then by these.
    threading, entries = c.ffi.cast("uintptr_t*", options)[4:6]
    if entries and handles.resolve(entries, KeyValuePairs, "OrtApi.CreateEnvWithOptions").entries:
        raise SlotError("refrt does not support config entries of an environment", "ORT_NOT_IMPLEMENTED")
    return Env(
        handles.resolve(threading, ThreadingOptions, "OrtApi.CreateEnvWithOptions") if threading else None
    ).give()


@slot
def CreateThreadingOptions() -> ThreadingOptions:
    return ThreadingOptions().give()


@slot
def SetGlobalIntraOpNumThreads(options: ThreadingOptions, threads: int) -> None:
    options.threads = threads


@slot
def CreateArenaCfg(most: int, strategy: int, first_chunk: int, dead_bytes: int) -> ArenaCfg:
    return ArenaCfg().give()


@slot
def CreateArenaCfgV2(keys: c.Pointer, values: c.Pointer, count: int) -> ArenaCfg:
    return ArenaCfg().give()


@slot
def CreatePrepackedWeightsContainer() -> PrepackedWeightsContainer:
    return PrepackedWeightsContainer().give()


@slot
def GetSharedAllocator(env: Env, info: MemoryInfo) -> Allocator | None:
    return GetAllocatorWithDefaultOptions() if info.device.on_host else None


@slot
def GetCompileApi() -> int:
    """Language bindings read this table, and the next, when they start. So NULL would not do."""
    return slots.absent_table("OrtCompileApi")


@slot
def GetInteropApi() -> int:
    return slots.absent_table("OrtInteropApi")


# Bindings enable telemetry by default, and take a failure for that of the whole environment.
without_effect(Env, "EnableTelemetryEvents", "DisableTelemetryEvents", "SetLanguageProjection")
without_effect(Env, "UpdateEnvWithCustomLogLevel", "CreateAndRegisterAllocator", "CreateAndRegisterAllocatorV2")
without_effect(Env, "RegisterAllocator", "UnregisterAllocator")
without_effect(ThreadingOptions, "SetGlobalInterOpNumThreads", "SetGlobalSpinControl", "SetGlobalDenormalAsZero")
without_effect(ThreadingOptions, "SetGlobalIntraOpThreadAffinity")
releases(Env, ThreadingOptions, ArenaCfg, PrepackedWeightsContainer)
