"""Lowers compiled partitions to a plan: gives values their slots, and adds the copies between host and devices."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from refrt.model import graphs
from refrt.providers.protocol import Partition, Program, Provider
from refrt.session.execution.plan import Copy, Plan, Step
from refrt.values.arrays import Value
from refrt.values.device import HOST, Memory

Compiled = Sequence[tuple[Provider, Partition, Program]]
"""A graph's partitions in the order in which they run."""


def lower(
    compiled: Compiled,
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
            copy = Copy(mover.memory, "upload" if upload else "download")
            self.steps.append(Step(copy, mover, None, (source,), (target,)))
        return self._slot[value, memory]


def _with_frees(steps: list[Step], kept: set[int]) -> tuple[Step, ...]:
    finished = []
    for step in reversed(steps):
        frees = tuple(slot for slot in dict.fromkeys((*step.inputs, *step.outputs)) if slot not in kept)
        kept.update(frees)
        finished.append(replace(step, frees=frees))
    return tuple(reversed(finished))
