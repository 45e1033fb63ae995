"""`OrtIoBinding`: inputs and outputs that stay attached to a session from run to run."""

from refrt.compat._binding import known_name
from refrt.compat._native import runs
from refrt.compat._native.defining import releases, slot, without_effect
from refrt.compat._native.options import RunOptions
from refrt.compat._native.sessions import Session, require_host
from refrt_capi.abi import c
from refrt_capi.abi.handles import Handle, SlotError
from refrt_capi.api.allocators import allocate_copy, require_host_allocator
from refrt_capi.api.devices import MemoryInfo
from refrt_capi.api.values import AnyValue


class IoBinding(Handle):
    """It keeps its values alive, so the application may release its own references."""

    def __init__(self, session: Session) -> None:
        self.input_names, self.output_names = session.engine.inputs.keys(), session.engine.outputs.keys()
        self.inputs: dict[str, AnyValue] = {}
        self.outputs: dict[str, AnyValue | None] = {}
        """None for one that each run allocates anew."""
        self.results: dict[str, AnyValue] = {}
        """What the last run has allocated."""


@slot
def CreateIoBinding(session: Session) -> IoBinding:
    return IoBinding(session).give()


@slot
def BindInput(binding: IoBinding, name: str, value: AnyValue) -> None:
    binding.inputs[known_name(name, binding.input_names, "input")] = value


@slot
def BindOutput(binding: IoBinding, name: str, value: AnyValue) -> None:
    binding.outputs[known_name(name, binding.output_names, "output")] = value
    binding.results.pop(name, None)


@slot
def BindOutputToDevice(binding: IoBinding, name: str, info: MemoryInfo) -> None:
    require_host(info)
    binding.outputs[known_name(name, binding.output_names, "output")] = None
    binding.results.pop(name, None)


@slot
def ClearBoundInputs(binding: IoBinding) -> None:
    binding.inputs.clear()


@slot
def ClearBoundOutputs(binding: IoBinding) -> None:
    binding.outputs.clear()
    binding.results.clear()


@slot
def RunWithBinding(session: Session, options: RunOptions | None, binding: IoBinding) -> None:
    binding.results = runs.run(session, options, binding.inputs, binding.outputs)


@slot
def GetBoundOutputNames(binding: IoBinding, allocator: int) -> tuple[int, int, int]:
    """The names without anything between them, their lengths, and their number."""
    names = [c.encode(name) for name in binding.outputs]
    lengths = c.address_bytes(map(len, names))
    return allocate_copy(allocator, b"".join(names)), allocate_copy(allocator, lengths), len(names)


@slot
def GetBoundOutputValues(binding: IoBinding, allocator: int) -> tuple[int, int]:
    found = [value or binding.results.get(name) for name, value in binding.outputs.items()]
    if None in found:
        raise SlotError("an output that is bound to a device has no value before the first run", "ORT_FAIL")
    require_host_allocator(allocator)
    numbers = [value.alias().give().handle for value in filter(None, found)]
    return allocate_copy(allocator, c.address_bytes(numbers)), len(numbers)


without_effect(IoBinding, "SynchronizeBoundInputs", "SynchronizeBoundOutputs")  # Nothing is ever queued.
releases(IoBinding)
