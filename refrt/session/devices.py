"""Which hardware a session prefers, and the search for a GPU that works."""

import importlib
import importlib.util
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from refrt import _forks
from refrt.errors import InvalidInputError, ProviderError, quoted
from refrt.providers.protocol import Provider


@dataclass(frozen=True)
class DevicePreference:
    """The value of the session option `device`, which also takes its text, such as "gpu:1".

    `AUTO` takes a GPU if one works. `CPU` and `gpu(index)` insist, and `EXPLICIT` follows the option `providers`.
    """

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
        """Insist on the GPU with this index."""
        return cls("gpu", index)

    @classmethod
    def parse(cls, device: "DevicePreference | str") -> "DevicePreference":
        """The preference that "auto", "cpu", "gpu", "gpu:1" or "explicit" names. "cuda" may stand for "gpu"."""
        if isinstance(device, DevicePreference):
            return device
        if not isinstance(device, str):
            raise _unknown_device(device)
        gpu = re.fullmatch(r"(?:gpu|cuda)(?::([0-9]{1,6}))?", device)
        return cls.gpu(int(gpu[1] or 0)) if gpu else cls(device)

    def __str__(self) -> str:
        return f"gpu:{self.index}" if self.kind == "gpu" else self.kind


DevicePreference.AUTO = DevicePreference("auto")
DevicePreference.CPU = DevicePreference("cpu")
DevicePreference.EXPLICIT = DevicePreference("explicit")


def _unknown_device(device: object) -> InvalidInputError:
    return InvalidInputError(f'device cannot be {quoted(device)}.\nUse "auto", "cpu", "gpu", "gpu:1" or "explicit".')


class GpuSearch(NamedTuple):
    """What came of looking for the GPU that a preference asks for."""

    found: bool = False
    fault: str | None = None
    """Why a GPU that the machine has is not used."""


def find_gpu(device: DevicePreference) -> GpuSearch:
    """Raises `ProviderError` if `device` insists on a GPU that cannot be used."""
    if device.kind not in ("auto", "gpu"):
        return GpuSearch()
    obstacle = _probe(device.index)
    if obstacle is None:
        return GpuSearch(found=True)
    if device.kind == "gpu":
        raise ProviderError(
            f'GPU {device.index} cannot be used: {obstacle}.\nUse device="auto" to fall back on the CPU.'
        )
    if not _is_present(device.index):
        return GpuSearch()
    fault = f"GPU {device.index} is not used: {obstacle}"
    warnings.warn(f"{fault}.", RuntimeWarning, stacklevel=2)  # Its owner would not think to read the report.
    return GpuSearch(fault=fault)


def check_providers(device: DevicePreference, providers: Sequence[Provider]) -> None:
    """Refuse a list of providers that contradicts the preference."""
    accelerators = [provider for provider in providers if provider.accelerator]
    if device.kind == "cpu" and accelerators:
        conflict = f"the provider {quoted(accelerators[0].name)} is an accelerator"
    elif device.kind == "gpu" and all(provider.memory.device.index != device.index for provider in accelerators):
        conflict = "no provider in the list runs there"
    else:
        return
    raise InvalidInputError(f'device is "{device}", but {conflict}.\nGive either device or providers.')


def _cuda() -> Any:
    """The CUDA provider's package, or None without CuPy: most machines need not pay for importing it."""
    return importlib.util.find_spec("cupy") and _forks.imported("refrt.providers.cuda")


def _probe(index: int) -> str | None:
    """Why the GPU cannot be used, or None if it can."""
    if (cuda := _cuda()) is None:
        return "CuPy is not installed; install refrt[cuda12] or refrt[cuda13]"
    obstacle: str | None = cuda.probe(index)
    return obstacle


def _is_present(index: int) -> bool:
    return (cuda := _cuda()) is not None and bool(cuda.is_present(index))
