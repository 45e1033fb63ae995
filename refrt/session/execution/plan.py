"""Lowers a placed graph to a flat, immutable list of steps over numbered slots."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from refrt.model import graphs
from refrt.providers.context import RunContext
from refrt.providers.protocol import Destination, Partition, Program, Provider
from refrt.values.arrays import Value
from refrt.values.device import HOST, Memory


@dataclass(frozen=True)
class Step:
    """One program, the slots that it reads and fills, and those that nothing needs after it."""

    program: Program
    provider: Provider
    partition: Partition | None
    """None for a copy between host and device."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    frees: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False)
class Plan:
    steps: tuple[Step, ...]
    slots: tuple[Value, ...]
    """The slots as a run starts: empty, but for constants that are outputs. The first ones take the inputs."""
    outputs: tuple[int, ...]


class Copy(Program):
    """Moves a tensor to a device, or back."""

    def __init__(self, memory: Memory, upload: bool) -> None:
        self.memory, self.upload = memory, upload

    def run(
        self, inputs: Sequence[Value], context: RunContext, out: Sequence[Destination | None] | None = None
    ) -> Sequence[Value]:
        move = self.memory.upload if self.upload else self.memory.download
        return [move(inputs[0], context.stream)]


def lower(
    compiled: Sequence[tuple[Provider, Partition, Program]],
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    device_inputs: Mapping[ir.Value, Provider] | None = None,
    device_outputs: Mapping[ir.Value, Provider] | None = None,
) -> Plan:
    """Inputs come from the host and outputs go there, but for those that are in the memory of a given provider."""
    device_inputs, device_outputs = device_inputs or {}, device_outputs or {}
    lowering = _Lowering()
    for value in inputs:
        lowering.define(value, device_inputs.get(value))
    for provider, partition, program in compiled:
        reads = [
            lowering.fetch(value, None if position in program.host_inputs else provider)
            for position, value in enumerate(partition.inputs)
        ]
        writes = [
            lowering.define(value, None if position in program.host_outputs else provider)
            for position, value in enumerate(partition.outputs)
        ]
        lowering.steps.append(Step(program, provider, partition, tuple(reads), tuple(writes)))
    results = tuple(lowering.fetch(value, device_outputs.get(value)) for value in outputs)
    return Plan(_with_frees(lowering.steps, set(results)), tuple(lowering.slots), results)


class _Lowering:
    """Knows in which slots each value is, and adds a copy where a value is not yet in the memory that needs it."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.slots: list[Value] = []
        self._slot: dict[tuple[ir.Value, Memory], int] = {}
        self._origin: dict[ir.Value, Provider | None] = {}

    def define(self, value: ir.Value, provider: Provider | None) -> int:
        self._origin.setdefault(value, provider)
        self._slot[value, provider.memory if provider else HOST] = len(self.slots)
        self.slots.append(None)
        return len(self.slots) - 1

    def fetch(self, value: ir.Value, provider: Provider | None) -> int:
        if value not in self._origin:
            self.slots[self.define(value, None)] = graphs.constant(value)
        memory, origin = provider.memory if provider else HOST, self._origin[value]
        if (value, memory) not in self._slot:
            upload = memory is not HOST
            mover = provider if upload else origin
            assert mover is not None
            source = self.fetch(value, None if upload else origin)
            target = self.define(value, provider)
            self.steps.append(Step(Copy(mover.memory, upload), mover, None, (source,), (target,)))
        return self._slot[value, memory]


def _with_frees(steps: list[Step], kept: set[int]) -> tuple[Step, ...]:
    finished = []
    for step in reversed(steps):
        frees = tuple(slot for slot in dict.fromkeys((*step.inputs, *step.outputs)) if slot not in kept)
        kept.update(frees)
        finished.append(replace(step, frees=frees))
    return tuple(reversed(finished))
