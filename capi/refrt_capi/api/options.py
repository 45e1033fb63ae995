"""`OrtSessionOptions` and `OrtRunOptions`, which to a plugin are mostly config entries."""

from collections.abc import Mapping

from refrt_capi.abi import c
from refrt_capi.abi.handles import Handle, SlotError
from refrt_capi.abi.slots import fill_text, getters, releases, slot
from refrt_capi.abi.table import CONSTANTS
from refrt_capi.api.basics import KeyValuePairs

_MAX_KEY, _MAX_VALUE = 1024, 8192


class _Configured(Handle):
    def __init__(self, config: Mapping[str, str]) -> None:
        self.config = dict(config)

    def add(self, key: str, value: str) -> None:
        if not 0 < len(c.encode(key)) <= _MAX_KEY or len(c.encode(value)) > _MAX_VALUE:
            raise SlotError(f"a config entry has a key of 1 to {_MAX_KEY} bytes, and a value of at most {_MAX_VALUE}")
        self.config[key] = value


class SessionOptions(_Configured):
    has_memory_pattern = False
    execution_mode = CONSTANTS["ORT_SEQUENTIAL"]


class RunOptions(_Configured):
    tag, verbosity, severity = "", 0, -1


class EpContextConfig(Handle):
    """It holds an application's functions that read and write a context's files. Without any, a plugin does that."""


@slot
def CreateSessionOptions() -> SessionOptions:
    return SessionOptions({}).give()


@slot
def CloneSessionOptions(options: SessionOptions) -> SessionOptions:
    return SessionOptions(options.config).give()


@slot
def AddSessionConfigEntry(options: SessionOptions, key: str, value: str) -> None:
    options.add(key, value)


@slot
def HasSessionConfigEntry(options: SessionOptions, key: str) -> int:
    return key in options.config


@slot
def GetSessionConfigEntry(options: SessionOptions, key: str, target: int, size: c.Pointer) -> None:
    if key not in options.config:
        raise SlotError(f"the session has no config entry {key!r}")
    fill_text(target, size, options.config[key])


@slot
def GetSessionOptionsConfigEntries(options: SessionOptions) -> KeyValuePairs:
    return KeyValuePairs(options.config).give()


@slot
def SessionOptionsGetWeightlessSourceModelBuffer(options: SessionOptions) -> tuple[None, int]:
    """Without a buffer, a plugin looks for the source model among the config entries and beside the compiled one."""
    return None, 0


@slot
def SessionOptionsGetEpContextConfig(options: SessionOptions) -> EpContextConfig:
    return EpContextConfig().give()


@slot
def EpContextConfigGetEpContextDataReadFunc(config: EpContextConfig) -> tuple[None, None]:
    return None, None


slot(EpContextConfigGetEpContextDataReadFunc, "EpContextConfigGetEpContextDataWriteFunc")


@slot
def CreateRunOptions() -> RunOptions:
    return RunOptions({}).give()


@slot
def AddRunConfigEntry(options: RunOptions, key: str, value: str) -> None:
    options.add(key, value)


@slot
def GetRunConfigEntry(options: RunOptions, key: str) -> str | None:
    return options.config.get(key)


getters(SessionOptions, GetMemPatternEnabled="has_memory_pattern", GetSessionExecutionMode="execution_mode")
getters(
    RunOptions,
    RunOptionsGetRunTag="tag",
    RunOptionsGetRunLogVerbosityLevel="verbosity",
    RunOptionsGetRunLogSeverityLevel="severity",
)
releases(SessionOptions, RunOptions, EpContextConfig)
