"""Runs a kernel where its inputs are, and counts what has to move for that."""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refrt import _forks
from refrt.errors import InvalidInputError, UnsupportedError, quoted
from refrt.ops.kernel import Kernel
from refrt.session.devices import DevicePreference, find_gpu
from refrt.values import dtypes
from refrt.values.arrays import Value
from refrt.values.device import CPU, HOST, Device, Memory
from refrt.values.memory import byte_size
from refrt.values.tensor import Tensor

_Run = Callable[..., Sequence[Value]]


class CpuFallbackWarning(UserWarning):
    """An operator ran on the CPU, because the device that holds its inputs lacks it."""


@dataclass(frozen=True)
class TransferStats:
    """What a context has moved without being asked to."""

    uploads: int = 0
    upload_bytes: int = 0
    downloads: int = 0
    download_bytes: int = 0
    fallbacks: int = 0
    """Calls that ran on the CPU although their inputs were on a device."""


def _cuda(index: int) -> Any:
    """The provider's face for single operators. It is imported late, as most programs never need it."""
    return _forks.imported("refrt.providers.cuda").open_device(index)


def memory_for(name: Device | str) -> Memory:
    preference = DevicePreference.parse(str(name))
    if preference == DevicePreference.EXPLICIT:
        raise InvalidInputError('device cannot be "explicit" here.\nUse "cpu", "cuda", "cuda:1" or "auto".')
    memory: Memory = _cuda(preference.index).memory if find_gpu(preference).found else HOST
    return memory


def common_memory(inputs: Sequence[Any]) -> Memory:
    """The memory of the inputs that are on a device, or else the host's."""
    memories = {x.device: x.memory for x in inputs if isinstance(x, Tensor) and x.device != CPU}
    if len(memories) > 1:
        places = " and ".join(sorted(map(str, memories)))
        raise InvalidInputError(f"the inputs are on {places}.\nMove them to one with eager.tensor(x, device=...).")
    return next(iter(memories.values()), HOST)


class Mover:
    """One context's policy on implicit moves, and its account of them."""

    def __init__(self, strict: bool) -> None:
        self.strict = strict
        self._counts: Counter[str] = Counter()
        self._warned: set[tuple[str, Device]] = set()
        self._lock = _forks.lock()

    @property
    def stats(self) -> TransferStats:
        with self._lock:
            return TransferStats(**self._counts)

    def run(self, target: "DeviceKernel", inputs: Sequence[Any], literal: Sequence[bool], **bodies: Any) -> list[Value]:
        """`literal` marks the inputs that were written as Python's numbers, which even a strict context sends along."""
        if target.run is None:
            return self._run_on_host(target, inputs, **bodies)
        values = []
        for position, x in enumerate(inputs):
            if not isinstance(x, Tensor):
                values.append(x)
            elif target.kernel.operator.on_host(position):
                values.append(self._download(x))
            elif x.device == CPU:
                if not literal[position]:
                    self._permit(f"input {quoted(target.kernel.signature.input(position).name)}", CPU, target.device)
                    self._count("upload", x.data)
                values.append(target.memory.upload(x.data))
            else:
                values.append(x.data)
        return list(target.run(*values, **bodies))

    def _run_on_host(self, target: "DeviceKernel", inputs: Sequence[Any], **bodies: Any) -> list[Value]:
        label = target.kernel.signature.label
        if self.strict:
            raise UnsupportedError(f"it does not run on {target.device}: {target.refusal}.\nPass x.cpu() instead.")
        with self._lock:
            self._counts["fallbacks"] += 1
            first = (label, target.device) not in self._warned
            self._warned.add((label, target.device))
        if first:
            message = f"{label} runs on the CPU, not on {target.device}: {target.refusal}."
            warnings.warn(message, CpuFallbackWarning, stacklevel=_callers_level())
        results = target.kernel(*[self._download(x) if isinstance(x, Tensor) else x for x in inputs], **bodies)
        for position, y in enumerate(results):
            if isinstance(y, np.ndarray) and y.dtype in target.held_types:
                self._count("upload", y)
                results[position] = target.memory.upload(y)
        return results

    def _download(self, x: Tensor) -> Value:
        if x.device != CPU:
            self._permit("an input that is read as Python's numbers", x.device, CPU)
            self._count("download", x.data)
        return x.numpy()

    def _permit(self, what: str, source: Device, target: Device) -> None:
        if self.strict:
            raise InvalidInputError(
                f"{what} is on {source}, and a strict context does not move it to {target}.\n"
                f'Move it with eager.tensor(x, device="{target}").'
            )

    def _count(self, kind: str, data: Any) -> None:
        with self._lock:
            self._counts.update({f"{kind}s": 1, f"{kind}_bytes": byte_size(data)})


class DeviceKernel:
    """A kernel on one device: `run` if the device has it for these types, and else the `refusal`."""

    def __init__(self, kernel: Kernel, memory: Memory, inputs: Sequence[Any], has_bodies: bool) -> None:
        self.kernel, self.memory, self.device = kernel, memory, memory.device
        self.run: _Run | None = None
        self.refusal: str | None = "only sessions run operators there"
        self.held_types: frozenset[dtypes.DType] = frozenset()
        if self.device.kind != "cuda":
            return
        cuda = _cuda(self.device.index)
        self.memory, self.held_types = cuda.memory, cuda.held_types
        types = [x.dtype if isinstance(x, Tensor) else None for x in inputs if x is not None]
        self.refusal = None if has_bodies else cuda.refusal(kernel, types)
        if self.refusal is None:
            self.run = kernel if has_bodies else cuda.bind(kernel)


def place(array: Any, source: Memory, target: Memory) -> Tensor:
    if source.device == target.device:
        return Tensor(array, source)
    return Tensor(target.upload(source.download(array)), target)


def _callers_level() -> int:
    """The `stacklevel` of the nearest frame outside refrt and NumPy."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith(("refrt.", "numpy.")):
        level, frame = level + 1, frame.f_back
    return level
