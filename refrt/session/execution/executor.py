"""Runs plans. All state of a run is in its slots and its context, so one executor serves many threads."""

import contextlib
from collections.abc import Callable, Sequence

from refrt.providers.context import RunContext
from refrt.providers.protocol import Provider
from refrt.session.execution.plan import Plan, Step
from refrt.session.execution.streams import StreamPool, StreamSchedule
from refrt.values.arrays import Value


class Executor:
    def __init__(self, plan: Plan, streams: StreamPool, hooked: Sequence[Provider] = ()) -> None:
        """`hooked` are the providers to tell when a run starts and ends."""
        self.plan = plan
        self._streams, self._hooked = streams, tuple(hooked)
        self._schedule = StreamSchedule(plan) if any(step.provider.stream_count for step in plan.steps) else None

    def with_plan(self, plan: Plan) -> "Executor":
        return Executor(plan, self._streams, self._hooked)

    def shortest_path(self, input_count: int) -> Callable[[Sequence[Value], RunContext], Sequence[Value]]:
        """What to call for a run that nobody observes: the program itself, if the plan is nothing more."""
        if len(self.plan.steps) == 1 and self._schedule is None and not self._hooked:
            (step,) = self.plan.steps
            if step.inputs == tuple(range(input_count)) and step.outputs == self.plan.outputs:
                return step.program.run
        return self.run

    def run(self, inputs: Sequence[Value], context: RunContext) -> list[Value]:
        slots = [*inputs, *self.plan.slots[len(inputs) :]]
        if self._schedule is None and not self._hooked:
            self._run_steps(slots, context)
        else:
            self._run_on_devices(slots, context)
        return [slots[slot] for slot in self.plan.outputs]

    def _run_steps(self, slots: list[Value], context: RunContext) -> None:
        for step in self.plan.steps:
            run_step(step, slots, context)
            for slot in step.frees:
                slots[slot] = None

    def _run_on_devices(self, slots: list[Value], context: RunContext) -> None:
        with self._streams.borrow() as streams:
            with contextlib.ExitStack() as stack:
                for provider in self._hooked:
                    provider.on_run_start(context)
                    stack.callback(provider.on_run_end, context)
                if self._schedule is None:
                    self._run_steps(slots, context)
                else:
                    self._schedule.run(slots, context, streams, run_step)
            streams.finish()


def run_step(step: Step, slots: list[Value], context: RunContext) -> None:
    if context.check is not None:
        context.check()
    inputs = [slots[slot] for slot in step.inputs]
    results = (
        step.program.run(inputs, context) if context.observer is None else context.observer.run(step, inputs, context)
    )
    if len(step.outputs) == 1:
        (slots[step.outputs[0]],) = results
    else:
        for slot, result in zip(step.outputs, results, strict=True):
            slots[slot] = result


def has_run_hooks(provider: Provider) -> bool:
    kind = type(provider)
    return kind.on_run_start is not Provider.on_run_start or kind.on_run_end is not Provider.on_run_end
