"""Calls into a plugin: through the structs of functions that it hands to the host."""

from typing import Any

from refrt.errors import ProviderError
from refrt_capi.abi import c, handles, table, trace
from refrt_capi.abi.handles import Handle, Status
from refrt_capi.abi.slots import pending

_REQUIRED = {
    "OrtEpFactory": ("GetName", "GetVendor", "GetSupportedDevices", "CreateEp", "ReleaseEp"),
    "OrtEp": ("GetName", "GetCapability"),
    "OrtAllocator": ("Alloc", "Free", "Info"),
    "OrtDataTransferImpl": ("Release", "CanCopy", "CopyTensors"),
    "OrtSyncStreamImpl": ("Release", "GetHandle", "CreateNotification", "Flush", "OnSessionRunEnd"),
    "OrtSyncNotificationImpl": ("Release", "Activate", "WaitOnDevice", "WaitOnHost"),
    "OrtNodeComputeInfo": ("CreateState", "Compute"),
    "OrtKernelImpl": ("Compute", "Release"),
    "OrtEpProfilerImpl": ("Release", "StartProfiling", "EndProfiling"),
}
_MAX_MESSAGE_LENGTH = 600
_IMPLAUSIBLE_VERSION = 1000
_CODES = {code: name for name, code in table.ENUMS["OrtErrorCode"].items()}


class ContractError(ProviderError):
    """A struct of the plugin's cannot be used as it is."""


class StatusError(ProviderError):
    """A plugin has returned a status."""

    status_code = 0
    """Its `OrtErrorCode`."""


def call(place: str, field: table.Field, address: int, *arguments: Any) -> Any:
    """Call a native function. A status that it returns is released, and raised as a `ProviderError`."""
    if trace.listeners:
        trace.emit(f"> {place}")
    lowered = [item.handle if isinstance(item, Handle) else 0 if item is None else item for item in arguments]
    outer, pending.error = pending.error, None
    try:
        result = c.ffi.cast(c.function_type(field), address)(*lowered)
    finally:
        error, pending.error = pending.error, outer
        if trace.listeners:
            trace.emit(f"= {place}")
    if result and field.returns_status:
        failure = _failure(place, result)
        error = error if error is not None and not isinstance(error, Exception) else failure
    if error is not None:
        raise error
    return result


def _failure(place: str, number: int) -> BaseException:
    status = handles.peek(number)
    if not isinstance(status, Status):
        trace.violation(f"{place} returned a status that is released, or that the host did not make")
        return ProviderError(f"the plugin's {place} failed, and returned an invalid status.")
    if number in handles.owned:
        handles.release(number, Status, place)
    message = " ".join(status.message.split())
    trace.emit(f"! {place}: {message}")
    shown = "".join(letter if letter.isprintable() else "?" for letter in message[:_MAX_MESSAGE_LENGTH])
    error = StatusError(f"the plugin's {place} failed ({_CODES.get(status.code, status.code)}): {shown}")
    error.status_code = status.code
    return status.cause or error


class Native:
    """One of a plugin's structs. A field is read only if the struct's version says that it is there."""

    def __init__(self, struct: str, address: int, needed: tuple[str, ...] = ()) -> None:
        """`needed` names the functions that must be there, if not all are that a host relies on."""
        if not address:
            raise ContractError(f"the plugin reported success, but gave NULL for an {struct}.")
        self.struct, self.address = struct, address
        self._fields = table.STRUCTS[struct]
        self._pointer = c.ffi.cast(c.struct_type(struct), address)
        self.version = int(getattr(self._pointer, next(iter(self._fields))))
        if not self.version:
            trace.violation(f"an {struct} has the version 0 instead of ORT_API_VERSION")
        oldest = table.OLDEST_API if struct in ("OrtEpFactory", "OrtEp") else 0
        if not oldest <= self.version < _IMPLAUSIBLE_VERSION:
            raise ContractError(
                f"the plugin's {struct} has the version {self.version}, but refrt hosts {table.OLDEST_API} and later.\n"
                "Its author must set the field to ORT_API_VERSION."
            )
        self._least_version = max(self._fields[name].since for name in _REQUIRED[struct])
        self.require(*(needed or _REQUIRED[struct]))

    def require(self, *names: str) -> None:
        for name in names:
            if not self.has(name):
                raise ContractError(f"the plugin's {self.struct}.{name} is NULL, but the host must call it.")

    def has(self, name: str) -> bool:
        """A struct whose version was left at 0 still works, as far as it does under onnxruntime."""
        present = self._fields[name].since <= max(self.version, self._least_version)
        return present and bool(getattr(self._pointer, name))

    def functions(self) -> list[str]:
        return [name for name, field in self._fields.items() if field.parameters is not None and self.has(name)]

    def call(self, name: str, *arguments: Any) -> Any:
        """Call a function, with the struct itself before `arguments`."""
        self.require(name)
        return call(f"{self.struct}.{name}", self._fields[name], getattr(self._pointer, name), self.address, *arguments)

    def get(self, name: str, *arguments: Any) -> Any:
        """Call a function whose last parameter receives the result."""
        result = c.ffi.new(c.erased((self._fields[name].parameters or ())[-1]))
        self.call(name, *arguments, result)
        return result[0]

    def text(self, name: str, *arguments: Any) -> str:
        """Call a function that returns a string, if it is there."""
        return c.read_text(self.call(name, *arguments)) if self.has(name) else ""
