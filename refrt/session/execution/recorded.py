"""Runs a plan on a provider that records whole runs, as a plugin does with CUDA graphs.

A replay repeats the device's work on the very same buffers. So each combination of input shapes gets a recording with
buffers of its own: feeds are copied in before it, and results are copied out after it.
"""

import threading
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from refrt import _forks
from refrt.errors import ProviderError, UnsupportedError
from refrt.model import graphs
from refrt.passes.nodes import Semantics
from refrt.providers.context import RunContext, RunRecording
from refrt.providers.protocol import Provider
from refrt.session.execution.executor import Executor, run_step
from refrt.session.execution.plan import Plan, Step, split_at_borders
from refrt.session.execution.streams import StreamPool
from refrt.values.arrays import Value

_MAX_RECORDINGS = 16
"""For one plan. Runs of further shapes are not recorded."""
_MAX_TRIES = 8


def check_recordable(plan: Plan, provider: Provider, semantics: Semantics) -> None:
    """Refuse a plan in which the host has work to do that a replay would leave out."""
    assert provider.recorder is not None
    _, steps, _ = split_at_borders(plan.steps)
    own = [step for step in steps if step.provider is provider]
    live = {slot for step in own for at, slot in enumerate(step.outputs) if at not in step.program.host_outputs}
    live.update(slot for step in steps if step.partition is None for slot in step.inputs)
    for step in steps:
        if step.provider is provider:
            fits = not any(map(graphs.subgraphs, step.nodes))
        else:  # It runs only while recording, so it may work on nothing but shapes.
            apart = live.isdisjoint((*step.inputs, *step.outputs))
            fits = provider.recorder.allows_host_steps and apart and all(map(semantics.is_pure, step.nodes))
        if step.nodes and not fits:
            raise _unrecordable(provider, f"{graphs.describe_node(step.nodes[0])} needs the host in each run")
    if any(step.partition is None for step in steps):
        raise _unrecordable(provider, "a value passes between its device and the host in the middle of each run")


def _unrecordable(provider: Provider, reason: str) -> UnsupportedError:
    return UnsupportedError(f"{provider.name} captures graphs, but {reason}.\nSwitch its graph capture off.")


class _Recorded:
    def __init__(self, number: int, slots: list[Value]) -> None:
        self.recording, self.slots = RunRecording(number), slots


class RecordedExecutor(Executor):
    def __init__(self, plan: Plan, streams: StreamPool, hooked: Sequence[Provider], provider: Provider) -> None:
        super().__init__(plan, streams, hooked)
        assert provider.recorder is not None
        self._provider, self._recorder = provider, provider.recorder
        self._uploads, steps, self._downloads = split_at_borders(plan.steps)
        self._written = {slot for step in steps for slot in step.outputs}
        self._buffered, self._fixed = self._read_from_outside(steps)
        keeping = tuple(replace(step, frees=()) for step in steps)
        self._inner = Executor(Plan(keeping, plan.slots, tuple(range(len(plan.slots)))), streams, hooked)
        self._recordings: dict[Hashable, _Recorded] = {}
        self._lock = _forks.lock()

    def _read_from_outside(self, steps: Sequence[Step]) -> tuple[list[int], list[int]]:
        """The slots that the device reads in each replay, and those that the host reads only while it records."""
        reads = [
            (slot, step.provider is self._provider and position not in step.program.host_inputs)
            for step in steps
            for position, slot in enumerate(step.inputs)
            if slot not in self._written
        ]
        return sorted({slot for slot, live in reads if live}), sorted({slot for slot, live in reads if not live})

    def with_plan(self, plan: Plan) -> Executor:
        return RecordedExecutor(plan, self._streams, self._hooked, self._provider)

    def run(self, inputs: Sequence[Value], context: RunContext) -> list[Value]:
        tensors = all(x is None or hasattr(x, "shape") for x in inputs)
        if tensors and context.observer is None and self._recorder.serves(context.options):
            with self._lock:
                key = self._key(inputs, context)
                if key in self._recordings or len(self._recordings) < _MAX_RECORDINGS:
                    return self._run_recorded(key, [*inputs, *self.plan.slots[len(inputs) :]], context)
        return super().run(inputs, context)

    def _key(self, inputs: Sequence[Value], context: RunContext) -> Hashable:
        """A plugin may keep its recordings by thread."""
        shapes = tuple(None if x is None else (x.dtype, tuple(x.shape)) for x in inputs)
        contents = tuple(np.asarray(inputs[slot]).tobytes() for slot in self._fixed)
        return threading.get_ident(), frozenset(context.options.items()), shapes, contents

    def _run_recorded(self, key: Hashable, slots: list[Value], context: RunContext) -> list[Value]:
        memory = self._provider.memory
        for step in self._uploads:
            run_step(step, slots, context)
        recorded = self._recordings.get(key)
        if recorded is None or not self._recorder.is_recorded(recorded.recording.number):
            recorded = self._recordings[key] = self._record(slots, context)
        else:
            for slot in self._buffered:
                if slots[slot] is not None:
                    memory.copy_into(recorded.slots[slot], slots[slot])
            if context.check is not None:
                context.check()
            self._recorder.replay(recorded.recording.number)
        for slot in self._written:
            slots[slot] = recorded.slots[slot]
        for step in self._downloads:
            run_step(step, slots, context)
        return [self._copy(slots[slot]) if slot in self._written else slots[slot] for slot in self.plan.outputs]

    def _record(self, slots: list[Value], context: RunContext) -> _Recorded:
        """A provider may warm up in some runs before it records one."""
        own = [self._copy(x) if slot in self._buffered or slot in self._fixed else None for slot, x in enumerate(slots)]
        number = self._recorder.new_number()
        try:
            for _ in range(_MAX_TRIES):
                recorded = _Recorded(number, own)  # The buffers of the last try go first, to be used again.
                context.recording = recorded.recording
                recorded.slots = self._inner.run(own, context)
                if self._recorder.is_recorded(number):
                    return recorded
            raise ProviderError(f"{self._provider.name} has captured no graph in {_MAX_TRIES} runs.\nSwitch that off.")
        except BaseException:
            if self._recorder.is_recorded(number):
                self._recorder.release(number)
            raise
        finally:
            context.recording = None

    def _copy(self, x: Value) -> Value:
        if not hasattr(x, "shape"):
            return x
        if isinstance(x, np.ndarray | np.generic):
            return np.array(x)
        copy = self._provider.memory.allocate(tuple(x.shape), x.dtype)
        self._provider.memory.copy_into(copy, x)
        return copy
