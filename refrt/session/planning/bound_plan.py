"""Lowers a compiled graph again, for values that stay on devices and outputs that go into callers' buffers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from refrt.model import graphs
from refrt.passes.nodes import Semantics
from refrt.providers.context import RunContext
from refrt.providers.protocol import Destination, Program, Provider, Recording
from refrt.session.execution.plan import Direction, Step
from refrt.session.planning.lowering import lower
from refrt.session.planning.planner import PlannedModel
from refrt.values.arrays import Value


@dataclass(frozen=True)
class IoLayout:
    """Where the inputs and outputs of a run are."""

    device_inputs: tuple[tuple[str, Provider], ...] = ()
    device_outputs: tuple[tuple[str, Provider], ...] = ()
    targets: tuple[tuple[str, str | None], ...] = ()
    """Each output that has a buffer, with the input that shares this buffer, if any."""


class _Target(NamedTuple):
    """An output of a step that may go straight into a caller's buffer."""

    position: int
    buffer_slot: int
    aliases: int | None
    """The position of the step's input that shares the buffer."""
    may_overwrite: bool = False


class BoundPlan:
    """Its executor takes the graph's inputs, and after them a buffer, or None, for each of the layout's targets."""

    def __init__(self, planned: PlannedModel, layout: IoLayout, semantics: Semantics) -> None:
        graph, self._semantics = planned.model.graph, semantics
        inputs = dict(zip(planned.input_names, graph.inputs, strict=True))
        outputs = dict(zip(planned.output_names, graph.outputs, strict=True))
        sources = {inputs[name]: provider for name, provider in layout.device_inputs}
        sinks = {outputs[name]: provider for name, provider in layout.device_outputs}
        buffers = [ir.Value() for _ in layout.targets]
        plan = lower(planned.compiled, [*graph.inputs, *buffers], list(graph.outputs), sources, sinks)
        self._steps = list(plan.steps)
        self._producers = {slot: index for index, step in enumerate(plan.steps) for slot in step.outputs}
        self._copies_of: dict[int, list[Step]] = defaultdict(list)
        for step in plan.steps:
            if step.direction is not None:
                self._copies_of[step.inputs[0]].append(step)
        input_slots = {name: slot for slot, name in enumerate(planned.input_names)}
        self._private = {slot for slot, value in enumerate(graph.inputs) if graphs.is_read_once(value)}
        output_slots = dict(zip(planned.output_names, plan.outputs, strict=True))

        self.input_transfers = {name: self._transfers_from(slot) for name, slot in input_slots.items()}
        self.output_transfers = {name: self._transfers_to(slot) for name, slot in output_slots.items()}
        """The copies between host and device that each input and each output goes through."""

        buffers_of: dict[int, dict[int, tuple[int, int | None]]] = defaultdict(dict)
        for buffer_slot, (output, shared) in enumerate(layout.targets, len(inputs)):
            slot, shared_slot = self._origin(output_slots[output]), None if shared is None else input_slots[shared]
            if slot in self._producers:
                buffers_of[self._producers[slot]].setdefault(slot, (buffer_slot, shared_slot))
        for index, buffer_slots in buffers_of.items():
            if targets := self._targets(self._steps[index], buffer_slots):
                self._steps[index] = self._writing_into(self._steps[index], targets)
        self.executor = planned.executor.with_plan(replace(plan, steps=tuple(self._steps)))

    def _transfers_from(self, slot: int) -> list[Direction]:
        found = []
        for step in self._copies_of.get(slot, ()):
            assert step.direction is not None
            found += [step.direction, *self._transfers_from(step.outputs[0])]
        return found

    def _transfers_to(self, slot: int) -> list[Direction]:
        if slot not in self._producers or (step := self._steps[self._producers[slot]]).direction is None:
            return []
        return [*self._transfers_to(step.inputs[0]), step.direction]

    def _origin(self, slot: int) -> int:
        """The slot that `slot` repeats through Identity nodes, or itself."""
        while slot in self._producers:
            step = self._steps[self._producers[slot]]
            if not (step.inputs and step.on_reference and self._semantics.is_standard(step.nodes[0], "Identity")):
                break
            slot = step.inputs[0]
        return slot

    def _targets(self, step: Step, buffer_slots: Mapping[int, tuple[int, int | None]]) -> list[_Target]:
        """`buffer_slots` gives, for outputs of the step, the slots of the buffer and of the input that shares it."""
        if step.partition is None:
            return []
        # Where several inputs repeat one value, the first counts.
        positions = {self._origin(slot): position for position, slot in reversed(list(enumerate(step.inputs)))}
        targets = []
        for position, slot in enumerate(step.outputs):
            if slot in buffer_slots:
                buffer_slot, shared_slot = buffer_slots[slot]
                if shared_slot is None:
                    targets.append(_Target(position, buffer_slot, None))
                elif shared_slot in positions:  # Or else it is no append, and would overwrite what others still read.
                    targets.append(_Target(position, buffer_slot, positions[shared_slot], shared_slot in self._private))
        return targets

    def _writing_into(self, step: Step, targets: Sequence[_Target]) -> Step:
        inputs = (*step.inputs, *(target.buffer_slot for target in targets))
        return replace(step, program=_Into(step.program, len(step.outputs), targets), inputs=inputs)


class _Into(Program):
    """Takes buffers after a program's own inputs, and offers them to it as destinations."""

    def __init__(self, program: Program, output_count: int, targets: Sequence[_Target]) -> None:
        self._program, self._output_count, self._targets = program, output_count, targets
        self.host_inputs, self.host_outputs = program.host_inputs, program.host_outputs
        self.takes_any_size = program.takes_any_size

    def _destinations(self, inputs: Sequence[Value]) -> list[Destination | None]:
        out: list[Destination | None] = [None] * self._output_count
        for target, buffer in zip(self._targets, inputs[-len(self._targets) :], strict=True):
            out[target.position] = None if buffer is None else Destination(buffer, target.aliases, target.may_overwrite)
        return out

    def run(
        self, inputs: Sequence[Value], context: RunContext, out: Sequence[Destination | None] | None = None
    ) -> Sequence[Value]:
        return self._program.run(inputs[: -len(self._targets)], context, self._destinations(inputs))

    def capture(
        self, inputs: Sequence[Value], context: RunContext, out: Sequence[Destination | None] | None = None
    ) -> Recording:
        return self._program.capture(inputs[: -len(self._targets)], context, self._destinations(inputs))
