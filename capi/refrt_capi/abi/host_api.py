"""Calls into a host that has loaded refrt as a plugin, through the function tables that it has handed over."""

from collections.abc import Callable
from typing import Any

from refrt.errors import InvalidInputError, InvalidModelError, ProviderError, RefrtError
from refrt_capi.abi import c, table

OLDEST_HOST = 24

_CODES: dict[type, str] = {InvalidInputError: "ORT_INVALID_ARGUMENT", InvalidModelError: "ORT_INVALID_GRAPH"}
"""Any other failure is ORT_FAIL. On ORT_EP_FAIL, onnxruntime's Python package would go on with another provider."""


class HostError(ProviderError):
    """The host has returned a status."""


class HostApi:
    """Each slot of the host's `OrtApi` and `OrtEpApi` is a method, whose objects are plain addresses.

    It returns what the host writes to the parameters that the caller leaves out, or else the slot's result. A status
    is released, and raised as a `HostError`.
    """

    def __init__(self, base: int) -> None:
        self._tables = {"OrtApiBase": base}
        self.is_supported = bool(self.GetApi(OLDEST_HOST))
        """Of an older host, only the first version's slots may be called."""
        self._tables["OrtApi"] = self.GetApi(OLDEST_HOST if self.is_supported else 1)
        if self.is_supported:
            self._tables["OrtEpApi"] = self.GetEpApi()

    def __getattr__(self, name: str) -> Callable[..., Any]:
        for struct, address in self._tables.items():
            if name in (fields := table.STRUCTS[struct]):
                function = c.ffi.cast("uintptr_t*", address)[list(fields).index(name)]
                method = vars(self)[name] = self._method(fields[name], function)
                return method
        raise AttributeError(name)

    def _method(self, field: table.Field, address: int) -> Callable[..., Any]:
        kind, new = c.function_type(field), c.ffi.new
        function, parameters, returns_status = c.ffi.cast(kind, address), kind.args, field.returns_status
        makes_status = field.name == "CreateStatus"

        def call(*arguments: Any) -> Any:
            outputs = list(map(new, parameters[len(arguments) :]))
            result = function(*arguments, *outputs)
            if returns_status and result and not makes_status:
                message = c.read_text(self.GetErrorMessage(result))
                self.ReleaseStatus(result)
                raise HostError(f"the host's {field.name} failed: {message}")
            if not outputs:
                return result
            return outputs[0][0] if len(outputs) == 1 else [output[0] for output in outputs]

        return call

    def listed(self, prefix: str, name: str, owner: int) -> list[int]:
        """What the slots `<prefix>_GetNum<name>` and `<prefix>_Get<name>` give."""
        items = c.addresses(getattr(self, f"{prefix}_GetNum{name}")(owner))
        getattr(self, f"{prefix}_Get{name}")(owner, items, len(items))
        return list(items)

    def new_pairs(self, entries: dict[str, str]) -> int:
        pairs: int = self.CreateKeyValuePairs()
        for key, value in entries.items():
            with c.strings(key, value) as texts:
                self.AddKeyValuePair(pairs, *texts)
        return pairs

    def take_pairs(self, pairs: int) -> dict[str, str]:
        """The content of an `OrtKeyValuePairs`, which is released."""
        keys, values, count = self.GetKeyValuePairs(pairs)
        keys, values = (c.ffi.cast("uintptr_t*", texts) for texts in (keys, values))
        entries = {c.read_text(keys[index]): c.read_text(values[index]) for index in range(count)}
        self.ReleaseKeyValuePairs(pairs)
        return entries

    def status_of(self, error: BaseException) -> int:
        message = str(error) if isinstance(error, RefrtError) else f"{type(error).__name__}: {error}"
        with c.strings(f"refrt: {message}") as (text,):
            return int(self.CreateStatus(table.CONSTANTS[_CODES.get(type(error), "ORT_FAIL")], text))
