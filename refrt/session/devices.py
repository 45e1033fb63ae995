"""Which hardware a session prefers."""

import importlib
import importlib.util
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from refrt.errors import InvalidInputError, ProviderError, quoted
from refrt.providers.protocol import Provider


@dataclass(frozen=True)
class DevicePreference:
    """`AUTO` takes a GPU if one works, `CPU` and `gpu(index)` insist, and `EXPLICIT` follows the `providers` option."""

    AUTO: ClassVar["DevicePreference"]
    CPU: ClassVar["DevicePreference"]
    EXPLICIT: ClassVar["DevicePreference"]

    kind: str = "auto"
    index: int = 0

    def __post_init__(self) -> None:
        indexed = type(self.index) is int and (self.index == 0 or (self.index > 0 and self.kind == "gpu"))
        if self.kind not in ("auto", "cpu", "gpu", "explicit") or not indexed:
            raise _unknown_device(f"{self.kind}:{self.index}" if self.index else self.kind)

    @classmethod
    def gpu(cls, index: int = 0) -> "DevicePreference":
        return cls("gpu", index)

    @classmethod
    def parse(cls, device: "DevicePreference | str") -> "DevicePreference":
        if isinstance(device, DevicePreference):
            return device
        if not isinstance(device, str):
            raise _unknown_device(device)
        gpu = re.fullmatch(r"(?:gpu|cuda)(?::([0-9]{1,6}))?", device)
        return cls.gpu(int(gpu[1] or 0)) if gpu else cls(device)

    def __str__(self) -> str:
        return f"gpu:{self.index}" if self.kind == "gpu" else self.kind

    def _accelerators(self) -> list[str]:
        """The providers that go before those of the CPU."""
        if self.kind not in ("auto", "gpu"):
            return []
        obstacle = _probe(self.index)
        if obstacle is not None and self.kind == "gpu":
            raise ProviderError(
                f'GPU {self.index} cannot be used: {obstacle.rstrip(".")}.\nUse device="auto" to fall back on the CPU.'
            )
        return [f"cuda:{self.index}"] if obstacle is None else []

    def _check(self, providers: Sequence[Provider]) -> None:
        """Refuse a list of providers that contradicts this preference."""
        accelerators = [provider for provider in providers if provider.accelerator]
        if self.kind == "cpu" and accelerators:
            conflict = f"the provider {quoted(accelerators[0].name)} is an accelerator"
        elif self.kind == "gpu" and all(provider.memory.device.index != self.index for provider in accelerators):
            conflict = "no provider in the list runs there"
        else:
            return
        raise InvalidInputError(f'device is "{self}", but {conflict}.\nGive either device or providers.')


DevicePreference.AUTO = DevicePreference("auto")
DevicePreference.CPU = DevicePreference("cpu")
DevicePreference.EXPLICIT = DevicePreference("explicit")


def _unknown_device(device: object) -> InvalidInputError:
    return InvalidInputError(f'device cannot be {quoted(device)}.\nUse "auto", "cpu", "gpu", "gpu:1" or "explicit".')


def _probe(index: int) -> str | None:
    """Why the GPU cannot be used, or None if it can."""
    if importlib.util.find_spec("cupy") is None:
        return "CuPy is not installed; install refrt[cuda12] or refrt[cuda13]"
    obstacle: str | None = importlib.import_module("refrt.providers.cuda").probe(index)
    return obstacle
