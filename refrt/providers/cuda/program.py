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
from refrt.providers.context import RunContext
from refrt.providers.cuda import seams
from refrt.providers.cuda.device import on_device
from refrt.providers.cuda.machine import Machine
from refrt.providers.cuda.scope import RecordingScope, Scope
from refrt.providers.cuda.steps import NodeStep, Step, Values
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
        machine: Machine,
    ) -> None:
        """`on_host` tells where an input or output is, and `weight` gives a constant's copy on the GPU."""
        self._partition, self.machine = partition, machine
        self.host_inputs = frozenset(at for at, value in enumerate(partition.inputs) if on_host(value))
        self.host_outputs = frozenset(at for at, value in enumerate(partition.outputs) if on_host(value))
        self._weights = {v: weight(v) for step in steps for v in step.device_reads if v.const_value is not None}
        read_here = [value for step in steps for value in (*step.host_reads, *step.other_reads)]
        self._constants = {value: array for value in read_here if (array := graphs.constant(value)) is not None}
        self._weight_ids = set(map(id, self._weights.values()))
        self._steps = _with_last_uses(steps, set(partition.outputs))
        self.takes_any_size = not any(isinstance(step, NodeStep) for step in steps)

    def release(self) -> None:
        self._steps, self._weights = [], {}

    def run(self, inputs: Sequence[Value], context: RunContext, out: _Destinations = None) -> Sequence[Value]:
        with on_device(self.machine.index, context.stream):
            return self.results(self.execute(inputs, out, Scope(self.machine, context)))

    @np.errstate(all="ignore")
    def execute(self, inputs: Sequence[Value], out: _Destinations, scope: Scope) -> Values:
        values, context = Values(scope, dict(self._constants), dict(self._weights)), scope.context
        for value, x in zip(self._partition.inputs, inputs, strict=True):
            values.put(value, x)
        for value, destination in zip(self._partition.outputs, out or (), strict=False):
            if destination is not None and not isinstance(destination.buffer, np.ndarray):
                values.offer(value, destination, self._partition.inputs)
        for step, finished in self._steps:
            if context.check is not None:
                context.check()
            if context.on_kernel is not None and isinstance(step, NodeStep):
                _run_timed(step, values, context.on_kernel)
            else:
                step.run(values)
            for value in finished:
                values.drop(value)
        return values

    def results(self, values: Values) -> list[Value]:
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
        for step in (step for step, _ in self._steps if isinstance(step, NodeStep) and step.device_reads):
            if reason := seams.NEVER_RECORDED.get(step.node.op_type):
                raise NotCapturableError(f"{step.node.op_type} cannot be part of a CUDA graph: {reason}")
        with on_device(self.machine.index, context.stream) as current:
            current.synchronize()
            return _Graph(self, inputs, out)


class _Graph(Recording):
    """Owns all that the graph's nodes point to, above all a pool that no other work allocates from.

    A graph cannot raise, so each check of indices or divisors leaves a word for the host.
    """

    def __init__(self, program: CudaProgram, inputs: Sequence[Value], out: _Destinations) -> None:
        self._program, self._inputs, self._out = program, inputs, out
        self._scope, kept = RecordingScope(program.machine), list[Any]()
        self._stream, self._pool = (
            cupy.cuda.Stream(non_blocking=True),
            cupy.cuda.MemoryPool(lambda n: _allocate(n, kept)),
        )
        with program.machine.gpu.lock, self._stream, cupy.cuda.using_allocator(self._pool.malloc):
            try:  # A rehearsal compiles the kernels for these very strides, fills the pool, and uploads host values.
                downloaded = self._queue().downloaded
            finally:
                self._stream.synchronize()
            if downloaded is not None:
                raise NotCapturableError(f"the host reads {quoted(downloaded.name)}; make it a constant")
            del self.outputs, self._words
            self._scope.end_rehearsal()
            self._graph = self._captured()
            self._scope.send_tables()
            self._stream.synchronize()

    def _queue(self) -> Values:
        """The steps, and the copies that put the words of all their checks side by side."""
        with data_checks.postponed() as checks:
            values = self._program.execute(self._inputs, self._out, self._scope)
        self.outputs = self._program.results(values)
        self._judges = [check.judge for check in checks]
        words = [*(check.value for check in checks), *self._scope.statuses]
        self._words = cupy.empty(len(words), np.int64)
        for position, word in enumerate(words):
            self._words[position] = word.reshape(())
        return values

    def _captured(self) -> Any:
        self._stream.begin_capture()
        try:
            self._queue()
        except BaseException as error:
            with contextlib.suppress(Exception):  # It fails too if the capture is already broken.
                self._stream.end_capture()
            if isinstance(error, RefrtError) and "captur" in (cause := str(_root_cause(error))):
                raise NotCapturableError(f"CuPy refuses: {cause}") from error
            raise
        return self._stream.end_capture()

    def replay(self, context: RunContext) -> None:
        """If a check fails, an ordinary run gives the error, or the result for a value that kernels do not handle."""
        with on_device(self._program.machine.index, context.stream) as stream:
            self._graph.launch(stream=stream)
            if self._words.size and not self._is_usual(self._words.get().tolist()):
                self._scope.send_tables()
                for output, result in zip(self.outputs, self._program.run(self._inputs, context), strict=True):
                    output[...] = result

    def _is_usual(self, words: Sequence[int]) -> bool:
        try:
            for judge, word in zip(self._judges, words, strict=False):
                judge(word)
        except RefrtError:
            return False
        return not any(words[len(self._judges) :])


def _allocate(size: int, kept: list[Any]) -> Any:
    """A pool that runs short frees its idle blocks, which the graph still uses. So they are kept here too."""
    kept.append(cupy.cuda.Memory(size))
    return cupy.cuda.MemoryPointer(kept[-1], 0)


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _run_timed(step: NodeStep, values: Values, report: Callable[[str, str, int, int], None]) -> None:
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
