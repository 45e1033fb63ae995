"""An application's `OrtSessionOptions` and `OrtRunOptions`. They mean what the Python API's do, which they hold."""

from refrt.compat import _options
from refrt.compat._native.defining import slot, without_effect
from refrt.compat._options import ExecutionMode, GraphOptimizationLevel, cloned, entries_of
from refrt.compat._value import OrtValue
from refrt_capi.abi import c, handles, slots
from refrt_capi.abi.handles import SlotError
from refrt_capi.api import options as shared
from refrt_capi.api.values import Value, to_array


class SessionOptions(shared.SessionOptions):
    def __init__(self, settings: _options.SessionOptions) -> None:
        self.settings, self.config = settings, entries_of(settings)


class RunOptions(shared.RunOptions):
    def __init__(self) -> None:
        self.settings = _options.RunOptions()
        self.config = entries_of(self.settings)


@slot
def CreateSessionOptions() -> SessionOptions:
    return SessionOptions(_options.SessionOptions()).give()


@slot
def CloneSessionOptions(options: SessionOptions) -> SessionOptions:
    return SessionOptions(cloned(options.settings)).give()


@slot
def SetIntraOpNumThreads(options: SessionOptions, threads: int) -> None:
    options.settings.intra_op_num_threads = threads


@slot
def DisablePerSessionThreads(options: SessionOptions) -> None:
    options.settings.use_per_session_threads = False


@slot
def SetSessionGraphOptimizationLevel(options: SessionOptions, level: int) -> None:
    if level not in list(GraphOptimizationLevel):
        raise SlotError(f"got {level}, which is no optimization level")
    options.settings.graph_optimization_level = GraphOptimizationLevel(level)


@slot
def SetSessionExecutionMode(options: SessionOptions, mode: int) -> None:
    if mode not in list(ExecutionMode):
        raise SlotError(f"got {mode}, which is no execution mode")
    options.settings.execution_mode = ExecutionMode(mode)


@slot
def GetSessionExecutionMode(options: SessionOptions) -> int:
    return options.settings.execution_mode


@slot
def EnableMemPattern(options: SessionOptions) -> None:
    options.settings.enable_mem_pattern = True


@slot
def DisableMemPattern(options: SessionOptions) -> None:
    options.settings.enable_mem_pattern = False


@slot
def GetMemPatternEnabled(options: SessionOptions) -> int:
    return options.settings.enable_mem_pattern


@slot
def SetOptimizedModelFilePath(options: SessionOptions, path: str) -> None:
    options.settings.optimized_model_filepath = path


@slot
def EnableProfiling(options: SessionOptions, prefix: str) -> None:
    options.settings.enable_profiling, options.settings.profile_file_prefix = True, prefix


@slot
def DisableProfiling(options: SessionOptions) -> None:
    options.settings.enable_profiling = False


@slot
def AddFreeDimensionOverrideByName(options: SessionOptions, name: str, size: int) -> None:
    options.settings.add_free_dimension_override_by_name(name, size)


def _initializer(value: Value) -> OrtValue:
    if not value.info.device.on_host:
        raise SlotError("an initializer must be in the CPU's memory")
    return OrtValue(to_array(value))


@slot
def AddInitializer(options: SessionOptions, name: str, value: Value) -> None:
    options.settings.add_initializer(name, _initializer(value))


@slot
def AddExternalInitializers(options: SessionOptions, names: c.Pointer, values: c.Pointer, count: int) -> None:
    given = (handles.resolve(n, Value, "OrtApi.AddExternalInitializers") for n in slots.read_addresses(values, count))
    options.settings.add_external_initializers(slots.read_texts(names, count), [*map(_initializer, given)])


@slot
def AddExternalInitializersFromFilesInMemory(
    options: SessionOptions, names: c.Pointer, contents: c.Pointer, lengths: c.Pointer, count: int
) -> None:
    sizes, addresses = slots.read_addresses(lengths, count), slots.read_addresses(contents, count)
    if not all(addresses):
        raise SlotError("got NULL for a file's content")
    buffers = [c.ffi.buffer(c.ffi.cast("char*", at), size) for at, size in zip(addresses, sizes, strict=True)]
    options.settings.add_external_initializers_from_files_in_memory(slots.read_texts(names, count), buffers, sizes)


@slot
def CreateRunOptions() -> RunOptions:
    return RunOptions().give()


@slot
def RunOptionsSetRunTag(options: RunOptions, tag: str) -> None:
    options.tag = options.settings.logid = tag


@slot
def RunOptionsSetRunLogSeverityLevel(options: RunOptions, level: int) -> None:
    options.severity = options.settings.log_severity_level = level


@slot
def RunOptionsSetRunLogVerbosityLevel(options: RunOptions, level: int) -> None:
    options.verbosity = options.settings.log_verbosity_level = level


@slot
def RunOptionsSetTerminate(options: RunOptions) -> None:
    options.settings.terminate = True


@slot
def RunOptionsUnsetTerminate(options: RunOptions) -> None:
    options.settings.terminate = False


without_effect(SessionOptions, "SetInterOpNumThreads", "SetDeterministicCompute")
without_effect(SessionOptions, "EnableCpuMemArena", "DisableCpuMemArena", "SetUserLoggingFunction")
without_effect(SessionOptions, "SetSessionLogId", "SetSessionLogSeverityLevel", "SetSessionLogVerbosityLevel")
without_effect(RunOptions, "RunOptionsDisableProfiling")
