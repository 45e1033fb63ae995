"""The tables themselves, and statuses, key-value pairs and logging."""

import logging
from collections.abc import Mapping

from refrt._version import __version__
from refrt_capi.abi import table, trace
from refrt_capi.abi.handles import Handle, Status
from refrt_capi.abi.slots import function_table, getters, releases, slot

_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)  # By OrtLoggingLevel.

requested_versions: list[int] = []
"""What `GetApi` was asked for while the last library was loaded."""


class KeyValuePairs(Handle):
    def __init__(self, entries: Mapping[str, str] | None = None) -> None:
        self.entries = dict(entries or {})


class Logger(Handle):
    def __init__(self, name: str) -> None:
        self.log = trace.log.getChild(name)

    @property
    def severity(self) -> int:
        return next((index for index, level in enumerate(_LEVELS) if self.log.isEnabledFor(level)), len(_LEVELS) - 1)


class CustomOpDomain(Handle):
    """It gives onnxruntime schemas. refrt offers a plugin every node, with a schema or without, so it needs none."""


_HOST = Handle()


@slot
def GetApi(version: int) -> int:
    if version not in requested_versions:
        requested_versions.append(version)
    return function_table("OrtApi") if 1 <= version <= table.NEWEST_API else 0


@slot
def GetVersionString() -> int:
    """Plugins choose by this which slots they call."""
    return _HOST.text(f"1.{table.NEWEST_API}.0")


@slot
def GetBuildInfoString() -> int:
    return _HOST.text(f"refrt {__version__}")


@slot
def GetEpApi() -> int:
    return function_table("OrtEpApi")


@slot
def GetModelEditorApi() -> int:
    return function_table("OrtModelEditorApi")


@slot
def GetExperimentalFunction(name: str) -> None:
    return None


@slot
def CreateStatus(code: int, message: str) -> Status:
    return Status(code, message).give()


@slot
def GetErrorCode(status: Status | None) -> int:
    return status.code if status else 0


@slot
def CreateKeyValuePairs() -> KeyValuePairs:
    return KeyValuePairs().give()


@slot
def AddKeyValuePair(pairs: KeyValuePairs, key: str, value: str) -> None:
    if key:
        pairs.entries[key] = value


@slot
def GetKeyValue(pairs: KeyValuePairs, key: str) -> str | None:
    return pairs.entries.get(key)


@slot
def GetKeyValuePairs(pairs: KeyValuePairs) -> tuple[int, int, int]:
    keys, values = (map(pairs.text, texts) for texts in (pairs.entries.keys(), pairs.entries.values()))
    return pairs.array("uintptr_t", keys), pairs.array("uintptr_t", values), len(pairs.entries)


@slot
def RemoveKeyValuePair(pairs: KeyValuePairs, key: str) -> None:
    pairs.entries.pop(key, None)


@slot
def GetEnvConfigEntries() -> KeyValuePairs:
    return KeyValuePairs().give()


@slot
def Logger_LogMessage(logger: Logger, severity: int, message: str, file: str, line: int, function: str) -> None:
    logger.log.log(_LEVELS[min(max(severity, 0), len(_LEVELS) - 1)], "%s", message)


@slot
def CreateCustomOpDomain(domain: str) -> CustomOpDomain:
    return CustomOpDomain().give()


@slot
def CustomOpDomain_Add(domain: CustomOpDomain, operator: int) -> None:
    return None


getters(Status, GetErrorMessage="message_address")
getters(Logger, Logger_GetLoggingSeverityLevel="severity")
releases(Status, KeyValuePairs, CustomOpDomain)
