"""A plan: a flat, immutable list of steps over numbered slots."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from refrt.providers.context import RunContext
from refrt.providers.protocol import Destination, Partition, Program, Provider
from refrt.providers.reference import ReferenceProvider
from refrt.values.arrays import Value
from refrt.values.device import Memory

Direction = Literal["upload", "download"]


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

    @property
    def nodes(self) -> tuple[ir.Node, ...]:
        return () if self.partition is None else self.partition.nodes

    @property
    def on_reference(self) -> bool:
        """Whether it is one node that runs on NumPy."""
        return isinstance(self.provider, ReferenceProvider)

    @property
    def direction(self) -> Direction | None:
        """Which way it copies, if it is a copy."""
        return self.program.direction if isinstance(self.program, Copy) else None


@dataclass(frozen=True, eq=False)
class Plan:
    steps: tuple[Step, ...]
    slots: tuple[Value, ...]
    """The slots as a run starts: empty, but for constants that are outputs. The first ones take the inputs."""
    outputs: tuple[int, ...]


def without_spelling(plan: Plan) -> tuple[Plan, int] | None:
    """If the last step only spells an output `as_objects`: the plan that gives its tensor instead, and its position."""
    last = plan.steps[-1] if plan.steps else None
    if last is None or last.program.as_objects is None or len(last.inputs) != 1 or len(last.outputs) != 1:
        return None
    if plan.outputs.count(*last.outputs) != 1:
        return None
    position = plan.outputs.index(*last.outputs)
    outputs = *plan.outputs[:position], *last.inputs, *plan.outputs[position + 1 :]
    return Plan(plan.steps[:-1], plan.slots, outputs), position


def split_at_borders(steps: Sequence[Step]) -> tuple[list[Step], list[Step], list[Step]]:
    """The uploads of feeds, the steps between, and the downloads of results."""
    written = {slot for step in steps for slot in step.outputs}
    read = {slot for step in steps for slot in step.inputs}
    first: list[Step] = []
    between: list[Step] = []
    last: list[Step] = []
    for step in steps:
        if step.direction == "upload" and written.isdisjoint(step.inputs):
            first.append(step)
        elif step.direction == "download" and read.isdisjoint(step.outputs):
            last.append(step)
        else:
            between.append(step)
    return first, between, last


class Copy(Program):
    """Moves a tensor to a device, or back."""

    def __init__(self, memory: Memory, direction: Direction) -> None:
        self.memory, self.direction = memory, direction

    def run(
        self, inputs: Sequence[Value], context: RunContext, out: Sequence[Destination | None] | None = None
    ) -> Sequence[Value]:
        move = self.memory.upload if self.direction == "upload" else self.memory.download
        return [move(inputs[0], context.stream)]
