"""A partition as a list of steps on one stream, and its recording as a CUDA graph."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

import cupy
import numpy as np
import onnx_ir as ir

from refrt.errors import RefrtError, quoted
from refrt.model import graphs
from refrt.ops import data_checks
from refrt.ops.failures import located
from refrt.providers.context import RunContext
from refrt.providers.cuda import seams
from refrt.providers.cuda.device import on_device
from refrt.providers.cuda.scope import RecordingScope, Scope
from refrt.providers.cuda.steps import Step, Values
from refrt.providers.protocol import Destination, NotCapturableError, Partition, Program, Recording
from refrt.values.arrays import Value

_Destinations = Sequence[Destination | None] | None


class CudaProgram(Program):
    def __init__(
        self,
        partition: Partition,
        steps: Sequence[Step],
        on_host: Callable[[ir.Value], bool],
        weight: Callable[[ir.Value], Any],
        index: int,
        scope: Scope,
    ) -> None:
        """`on_host` tells where an input or output is, and `weight` gives a constant's copy on the GPU."""
        self._partition, self._index, self._scope = partition, index, scope
        self.host_inputs = frozenset(at for at, value in enumerate(partition.inputs) if on_host(value))
        self.host_outputs = frozenset(at for at, value in enumerate(partition.outputs) if on_host(value))
        self._weights = {v: weight(v) for step in steps for v in step.device_reads if v.const_value is not None}
        read_here = [value for step in steps for value in (*step.host_reads, *step.other_reads)]
        self._constants = {value: array for value in read_here if (array := graphs.constant(value)) is not None}
        self._weight_ids = set(map(id, self._weights.values()))
        self._steps = _with_last_uses(steps, set(partition.outputs))

    def run(self, inputs: Sequence[Value], context: RunContext, out: _Destinations = None) -> Sequence[Value]:
        with on_device(self._index, context.stream):
            return self._results(self._execute(inputs, context, out, self._scope))

    @np.errstate(all="ignore")
    def _execute(
        self,
        inputs: Sequence[Value],
        context: RunContext,
        out: _Destinations,
        scope: Scope,
        status: "_Status | None" = None,
    ) -> Values:
        values = Values(scope, dict(self._constants), dict(self._weights))
        for value, x in zip(self._partition.inputs, inputs, strict=True):
            values.put(value, x)
        for value, destination in zip(self._partition.outputs, out or (), strict=False):
            if destination is not None and not isinstance(destination.buffer, np.ndarray):
                values.offer(value, destination, self._partition.inputs)
        for step, finished in self._steps:
            if context.check is not None:
                context.check()
            if status is not None:
                status.run(step, values)
            elif context.on_kernel is None:
                step.run(values)
            else:
                _run_timed(step, values, context.on_kernel)
            for value in finished:
                values.drop(value)
        return values

    def _results(self, values: Values) -> list[Value]:
        results = []
        for position, value in enumerate(self._partition.outputs):
            if position in self.host_outputs:
                results.append(values.on_host(value))
            else:
                y = values.on_device(value)
                # The caller may be handed it, and write to it.
                results.append(y.copy() if id(y) in self._weight_ids or id(y.base) in self._weight_ids else y)
        return results

    def capture(self, inputs: Sequence[Value], context: RunContext, out: _Destinations = None) -> Recording:
        for step, _ in self._steps:
            if step.device_reads and (reason := seams.NEVER_RECORDED.get(step.node.op_type)):
                raise NotCapturableError(f"{step.node.op_type} cannot be part of a CUDA graph: {reason}")
        with on_device(self._index, context.stream) as current:
            current.synchronize()
            recording = _Graph(self._index, RecordingScope(self._scope.tf32), [inputs, self._weights])
            recording.record(
                lambda status: self._execute(inputs, RunContext(), out, recording.scope, status), self._results
            )
        return recording


class _Status:
    """A recording's checks of indices and divisors. A graph cannot raise, so it leaves a word for each to the host."""

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._judges: list[tuple[Callable[[int], None], str]] = []

    def run(self, step: Step, values: Values) -> None:
        with data_checks.postponed() as checks:
            step.run(values)
        self._values += [check.value for check in checks]
        self._judges += [(check.judge, graphs.describe_node(step.node)) for check in checks]

    def gather(self) -> None:
        """Queue the copies that put all words side by side."""
        self._words = cupy.empty(len(self._values), np.int64)
        for position, value in enumerate(self._values):
            self._words[position] = value.reshape(())
        self._values = []

    def judge(self) -> None:
        """Wait for the launch if it checks anything, and raise what an ordinary run would have raised."""
        for word, (judge, place) in zip(self._words.get().tolist() if self._judges else (), self._judges, strict=True):
            try:
                judge(word)
            except RefrtError as error:
                raise located(error, place, [])  # noqa: B904 (it sets the cause)


class _Graph(Recording):
    """Owns all that the graph's nodes point to, above all a pool that no other work allocates from."""

    def __init__(self, index: int, scope: RecordingScope, kept: list[Any]) -> None:
        self._index, self.scope, self._kept = index, scope, kept
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._pool = cupy.cuda.MemoryPool(lambda size: _allocate(size, kept))
        self._status = _Status()

    def record(self, execute: Callable[[_Status], Values], results: Callable[[Values], list[Value]]) -> None:
        """A rehearsal compiles the kernels for these very strides, fills the pool, and uploads the host values."""
        with self._stream, cupy.cuda.using_allocator(self._pool.malloc):
            try:
                values = execute(rehearsed := _Status())
                rehearsed.gather()
                results(values)
            finally:
                self._stream.synchronize()
            if values.downloaded is not None:
                raise NotCapturableError(f"the host reads {quoted(values.downloaded.name)}; make it a constant")
            del values, rehearsed
            self.scope.end_rehearsal()
            self._stream.begin_capture()
            try:
                self.outputs = results(execute(self._status))
                self._status.gather()
            except BaseException as error:
                with contextlib.suppress(Exception):  # It fails too if the capture is already broken.
                    self._stream.end_capture()
                if isinstance(error, RefrtError) and "captur" in (cause := str(_root_cause(error))):
                    raise NotCapturableError(f"CuPy refuses: {cause}") from error
                raise
            self._graph = self._stream.end_capture()

    def replay(self, context: RunContext) -> None:
        with on_device(self._index, context.stream) as stream:
            self._graph.launch(stream=stream)
            self._status.judge()


def _allocate(size: int, kept: list[Any]) -> Any:
    """A pool that runs short frees its idle blocks, which the graph still uses. So they are kept here too."""
    kept.append(cupy.cuda.Memory(size))
    return cupy.cuda.MemoryPointer(kept[-1], 0)


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _run_timed(step: Step, values: Values, report: Callable[[str, str, int, int], None]) -> None:
    start = time.perf_counter_ns()
    step.run(values)
    cupy.cuda.get_current_stream().synchronize()
    report(graphs.node_name(step.node), graphs.operator_name(step.node), start, time.perf_counter_ns())


def _with_last_uses(steps: Sequence[Step], kept: set[ir.Value]) -> list[tuple[Step, list[ir.Value]]]:
    pairs = []
    for step in reversed(steps):
        touched = dict.fromkeys((*step.host_reads, *step.device_reads, *step.other_reads, *step.writes))
        pairs.append((step, [value for value in touched if value not in kept]))
        kept.update(touched)
    return pairs[::-1]
