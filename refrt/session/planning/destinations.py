"""Lowers a compiled graph again, for values that stay on devices and outputs that go into callers' buffers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from refrt.model import graphs
from refrt.ops.shape import without
from refrt.passes.nodes import Semantics
from refrt.providers.context import RunContext
from refrt.providers.protocol import Destination, Partition, Program, Provider, Recording
from refrt.providers.reference import ReferenceProvider
from refrt.session.execution.plan import Copy, Step, lower
from refrt.session.planning.planner import PlannedModel
from refrt.values.arrays import Value
from refrt.values.memory import corner, fits


@dataclass(frozen=True)
class Layout:
    """Where the inputs and outputs of a run are."""

    device_inputs: tuple[tuple[str, Provider], ...] = ()
    device_outputs: tuple[tuple[str, Provider], ...] = ()
    targets: tuple[tuple[str, str | None], ...] = ()
    """Each output that has a buffer, with the input that shares this buffer, if any."""


class BoundPlan:
    """Its executor takes the graph's inputs, and after them a buffer, or None, for each of the layout's targets."""

    def __init__(self, planned: PlannedModel, layout: Layout, semantics: Semantics) -> None:
        graph, self._semantics = planned.model.graph, semantics
        inputs = dict(zip(planned.input_names, graph.inputs, strict=True))
        outputs = dict(zip(planned.output_names, graph.outputs, strict=True))
        sources = {inputs[name]: provider for name, provider in layout.device_inputs}
        sinks = {outputs[name]: provider for name, provider in layout.device_outputs}
        buffers = [ir.Value() for _ in layout.targets]
        plan = lower(planned.compiled, [*graph.inputs, *buffers], list(graph.outputs), sources, sinks)
        self._steps = list(plan.steps)
        self._producers = {slot: index for index, step in enumerate(plan.steps) for slot in step.outputs}
        input_slots = {name: slot for slot, name in enumerate(planned.input_names)}
        output_slots = dict(zip(planned.output_names, plan.outputs, strict=True))

        self.input_transfers = {name: self._transfers_from(slot) for name, slot in input_slots.items()}
        self.output_transfers = {name: self._transfers_to(slot) for name, slot in output_slots.items()}
        """For each output, whether every copy on its way is an "upload" or a "download"."""

        writes: dict[int, dict[int, tuple[int, int | None]]] = {}
        for buffer_slot, (output, alias) in enumerate(layout.targets, len(inputs)):
            if found := self._writer(output_slots[output], None if alias is None else input_slots[alias]):
                index, position, aliases = found
                writes.setdefault(index, {}).setdefault(position, (buffer_slot, aliases))
        for index, targets in writes.items():
            self._steps[index] = self._writing_into(self._steps[index], targets)
        self.executor = planned.executor.with_plan(replace(plan, steps=tuple(self._steps)))

    def _transfers_from(self, slot: int) -> list[str]:
        copies = [step for step in self._steps if step.partition is None and step.inputs == (slot,)]
        return [kind for step in copies for kind in (_direction(step), *self._transfers_from(step.outputs[0]))]

    def _transfers_to(self, slot: int) -> list[str]:
        if slot not in self._producers or (step := self._steps[self._producers[slot]]).partition is not None:
            return []
        return [*self._transfers_to(step.inputs[0]), _direction(step)]

    def _is_reference(self, step: Step, operator: str) -> bool:
        on_reference = step.partition is not None and isinstance(step.provider, ReferenceProvider)
        return (
            on_reference
            and step.partition is not None
            and self._semantics.is_standard(step.partition.nodes[0], operator)
        )

    def _origin(self, slot: int) -> int:
        """The slot that `slot` repeats through Identity nodes, or itself."""
        while slot in self._producers:
            step = self._steps[self._producers[slot]]
            if not (step.inputs and self._is_reference(step, "Identity")):
                break
            slot = step.inputs[0]
        return slot

    def _writer(self, output: int, alias: int | None) -> tuple[int, int, int | None] | None:
        """The step that may write an output into its buffer, the output's position there, and that of the alias."""
        slot = self._origin(output)
        if slot not in self._producers or (step := self._steps[self._producers[slot]]).partition is None:
            return None
        sources = [self._origin(source) for source in step.inputs]
        if alias is not None and alias not in sources:
            return None  # It is no append, and would overwrite an input that other steps may still read.
        return self._producers[slot], step.outputs.index(slot), None if alias is None else sources.index(alias)

    def _writing_into(self, step: Step, targets: dict[int, tuple[int, int | None]]) -> Step:
        program = step.program
        if step.partition is not None and self._is_reference(step, "Concat"):
            program = _Append(program, step.partition)
        positions = [(position, aliases) for position, (_, aliases) in targets.items()]
        buffer_slots = [slot for slot, _ in targets.values()]
        return replace(step, program=_Into(program, len(step.outputs), positions), inputs=(*step.inputs, *buffer_slots))


def _direction(step: Step) -> str:
    return "upload" if isinstance(step.program, Copy) and step.program.upload else "download"


class _Into(Program):
    """Takes buffers after a program's own inputs, and offers them to it as destinations."""

    def __init__(self, program: Program, output_count: int, targets: Sequence[tuple[int, int | None]]) -> None:
        self._program, self._output_count, self._targets = program, output_count, targets
        self.host_inputs, self.host_outputs = program.host_inputs, program.host_outputs

    def _destinations(self, inputs: Sequence[Value]) -> list[Destination | None]:
        out: list[Destination | None] = [None] * self._output_count
        for (position, aliases), buffer in zip(self._targets, inputs[-len(self._targets) :], strict=True):
            out[position] = None if buffer is None else Destination(buffer, aliases)
        return out

    def run(
        self, inputs: Sequence[Value], context: RunContext, out: Sequence[Destination | None] | None = None
    ) -> Sequence[Value]:
        return self._program.run(inputs[: -len(self._targets)], context, self._destinations(inputs))

    def capture(
        self, inputs: Sequence[Value], context: RunContext, out: Sequence[Destination | None] | None = None
    ) -> Recording:
        return self._program.capture(inputs[: -len(self._targets)], context, self._destinations(inputs))


class _Append(Program):
    """A Concat that writes into its destination, and leaves its first input alone if that is already there."""

    def __init__(self, concat: Program, partition: Partition) -> None:
        (node,) = partition.nodes
        self._concat, self._axis = concat, node.attributes.get_int("axis", 1)
        self._positions = [partition.inputs.index(v) if v in partition.inputs else None for v in node.inputs]
        self._constants: list[Value] = [graphs.constant(value) for value in node.inputs]

    def run(
        self, inputs: Sequence[Value], context: RunContext, out: Sequence[Destination | None] | None = None
    ) -> Sequence[Value]:
        parts = [c if at is None else inputs[at] for at, c in zip(self._positions, self._constants, strict=True)]
        target = out[0] if out else None
        shape = None if target is None else self._joined_shape(parts, target)
        if target is None or shape is None:
            return self._concat.run(inputs, context)
        result, start = corner(target.buffer, shape), 0
        along = result.swapaxes(0, self._axis)
        for number, part in enumerate(parts):
            end = start + part.shape[self._axis]
            if number or target.aliases is None:
                along[start:end] = part.swapaxes(0, self._axis)
            start = end
        return [result]

    def _joined_shape(self, parts: Sequence[Value], target: Destination) -> tuple[int, ...] | None:
        """The result's shape, if it can be built in the buffer. Otherwise Concat itself computes or complains."""
        buffer = target.buffer
        if target.aliases not in (None, self._positions[0]) or not -buffer.ndim <= self._axis < buffer.ndim:
            return None
        if not all(isinstance(p, np.ndarray) and (p.dtype, p.ndim) == (buffer.dtype, buffer.ndim) for p in parts):
            return None
        axis, shape = self._axis % buffer.ndim, list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        agree = all(without(part.shape, axis) == without(parts[0].shape, axis) for part in parts)
        return tuple(shape) if agree and fits(tuple(shape), buffer.shape) else None
