"""Runs one partition: finds or makes a trace for the inputs, fills in their sizes, and hands it to the native loop."""

import time
import warnings
import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from refrt import limits
from refrt.errors import LimitError
from refrt.providers.context import RunContext
from refrt.providers.jit.codegen import compiler
from refrt.providers.jit.machine import Machine
from refrt.providers.jit.region import Region
from refrt.providers.jit.tracing.commands import Template
from refrt.providers.jit.tracing.tensors import UntraceableError
from refrt.providers.jit.tracing.tracer import Offer, Output, Tracer
from refrt.providers.protocol import Destination, NotCapturableError, Program, Recording
from refrt.values.arrays import Array, Value
from refrt.values.dtypes import DType

_MAX_TRACES = 16
_OVERLAPS = -1

Destinations = Sequence[Destination | None] | None


@dataclass(frozen=True)
class _Trace:
    kind: Hashable
    """What the guards do not check: types, ranks and offered buffers."""
    template: Template
    outputs: Sequence[Output]
    kernels: Sequence[str]


@dataclass(frozen=True)
class Launch:
    """A trace with the sizes of certain inputs filled in."""

    trace: _Trace
    words: Array
    address: int
    count: int
    arena_size: int
    outputs: Sequence[tuple[tuple[int, ...], DType]]


@dataclass(frozen=True)
class Fallback:
    """Why certain inputs run on the reference kernels."""

    reason: str
    foreseen: bool = True


_UNUSUAL = Fallback("a kernel met an index or a value that it does not handle")


class JitProgram(Program):
    def __init__(self, region: Region, machine: Machine) -> None:
        self.region, self.machine = region, machine
        self._by_value = region.inputs_read_as_sizes()
        self.host_inputs = frozenset(self._by_value)
        self._traces: deque[_Trace] = deque(maxlen=_MAX_TRACES)
        self._identity = object()
        self._recordings: weakref.WeakSet[_Recording] = weakref.WeakSet()

    def release(self) -> None:
        for recording in list(self._recordings):
            recording.release()
        self._traces.clear()
        self.region = Region((), (), ())

    def run(self, inputs: Sequence[Value], context: RunContext, out: Destinations = None) -> Sequence[Value]:
        machine = self.machine
        launch = self.prepare(inputs, out)
        if isinstance(launch, Fallback):
            return self._fall_back(inputs, context, launch)
        arena = machine.arenas.take(launch.arena_size)
        try:
            results, arrays = _bind(launch, arena, inputs, out)
            status = self._execute(launch, arrays, context)
        finally:
            machine.arenas.give_back(arena)
        return self._fall_back(inputs, context, _UNUSUAL) if status else results

    def _execute(self, launch: Launch, arrays: tuple[Array, ...], context: RunContext) -> int:
        runner = self.machine.runner
        if context.check is None and context.on_kernel is None:
            return runner.run(launch.address, launch.count, arrays)
        template = launch.trace.template
        for start, label in zip(template.starts, template.labels, strict=True):
            if context.check is not None:
                context.check()
            began = time.perf_counter_ns()
            status = runner.run(launch.address + 8 * start, 1, arrays)
            if context.on_kernel is not None:
                context.on_kernel(*label, began, time.perf_counter_ns())
            if status:
                return status
        return 0

    def prepare(self, inputs: Sequence[Value], out: Destinations) -> Launch | Fallback:
        """The launch for inputs like these, or the reason why there is none."""
        try:
            key: tuple[object, ...] = (self._identity, *[(x.shape, x.strides, x.dtype) for x in inputs])
        except AttributeError:
            return Fallback("an input is no tensor")
        if self._by_value:
            key += tuple(inputs[position].tobytes() for position in self._by_value)
        if out is not None:
            key += tuple(d and (d.buffer.shape, d.buffer.strides, d.buffer.dtype, _aliasing(d, inputs)) for d in out)
        launch: Launch | Fallback | None = self.machine.launches.get(key)
        if launch is None:
            launch = self._new_launch(inputs, out)
            self.machine.launches.put(key, launch)
        return launch

    def _new_launch(self, inputs: Sequence[Array], out: Destinations) -> Launch | Fallback:
        arrays, offers = list(inputs), list[Offer | None]()
        for destination in out or [None] * len(self.region.outputs):
            usable = destination is not None and _aliasing(destination, inputs) != _OVERLAPS
            offers.append(Offer(len(arrays), destination.aliases) if destination and usable else None)
            arrays += [destination.buffer] if destination else []
        if any(stride % x.itemsize for x in arrays for stride in x.strides):
            return Fallback("an array's strides are no multiples of its item size")
        kind = (*offers, *((x.dtype, x.ndim) for x in arrays))
        try:
            if launch := self._reuse(kind, arrays):
                return launch
            with compiler.LOCK:
                if launch := self._reuse(kind, arrays):  # Another thread may have traced meanwhile.
                    return launch
                self._traces.appendleft(self._trace(kind, arrays, offers))
                return _fill(self._traces[0], arrays) or Fallback("the inputs fail their own guards", foreseen=False)
        except LimitError:
            raise
        except UntraceableError as error:
            return Fallback(str(error))
        except Exception as error:  # If the inputs are at fault, the reference kernels will say how.
            return Fallback(f"{type(error).__name__}: {error}", foreseen=False)

    def _reuse(self, kind: Hashable, arrays: Sequence[Array]) -> Launch | None:
        launches = (_fill(trace, arrays) for trace in tuple(self._traces) if trace.kind == kind)
        return next(filter(None, launches), None)

    def _trace(self, kind: Hashable, arrays: list[Array], offers: list[Offer | None]) -> _Trace:
        machine = self.machine
        tracer = Tracer(machine.target, machine.runner.threads, machine.weights, machine.fusions, arrays)
        with np.errstate(all="ignore"):
            commands, outputs = tracer.trace(self.region, offers)
        routines = [a for c in commands for a in (c.kernel, *c.arguments) if isinstance(a, compiler.Routine)]
        linked = {routine: machine.link(routine) for routine in dict.fromkeys(routines)}
        addresses = {routine: address for routine, (_, address) in linked.items()}
        template = Template(commands, addresses, tracer.sizes, [size for output in outputs for size in output.shape])
        return _Trace(kind, template, outputs, [key for key, _ in linked.values()])

    @property
    def kernels(self) -> list[str]:
        """The keys of the routines that its traces use."""
        return list(dict.fromkeys(key for trace in self._traces for key in trace.kernels))

    def _fall_back(self, inputs: Sequence[Value], context: RunContext, fallback: Fallback) -> list[Value]:
        self.machine.note_fallback(fallback.reason)
        results = self.region.interpret(inputs, context)
        if not fallback.foreseen:  # The reference kernels found no fault in the inputs, so it is the JIT's.
            message = (
                f"refrt's JIT failed on valid inputs, which ran on the slower reference kernels: {fallback.reason}"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return results

    def capture(self, inputs: Sequence[Value], context: RunContext, out: Destinations = None) -> Recording:
        launch = self.prepare(inputs, out)
        if isinstance(launch, Fallback):
            raise NotCapturableError(f"these inputs run on the reference kernels: {launch.reason}")
        return _Recording(self, launch, inputs, out)


class _Recording(Recording):
    def __init__(self, program: JitProgram, launch: Launch, inputs: Sequence[Value], out: Destinations) -> None:
        self._program, self._launch, self._inputs = program, launch, list(inputs)
        arena = program.machine.arenas.take_for(self, launch.arena_size)
        self.outputs, self._arrays = _bind(launch, arena, inputs, out)
        program._recordings.add(self)

    def release(self) -> None:
        vars(self).clear()

    def replay(self, context: RunContext) -> None:
        program = self._program
        if program._execute(self._launch, self._arrays, context):
            results = program._fall_back(self._inputs, context, _UNUSUAL)
            for output, result in zip(self.outputs, results, strict=True):
                output[...] = result


def _aliasing(destination: Destination, inputs: Sequence[Array]) -> int | None:
    """The input that starts the buffer, or `_OVERLAPS` if the buffer holds an input in any other way."""
    if destination.aliases is None:
        return None
    held = inputs[destination.aliases]
    return destination.aliases if not held.size or held.ctypes.data == destination.buffer.ctypes.data else _OVERLAPS


def _fill(trace: _Trace, arrays: Sequence[Array]) -> Launch | None:
    filled = trace.template.fill(arrays)
    if filled is None:
        return None
    words, arena_size, sizes = filled
    remaining = iter(sizes)
    outputs = [(tuple(next(remaining) for _ in output.shape), output.dtype) for output in trace.outputs]
    for shape, dtype in outputs:
        limits.check_tensor_size(shape, dtype.itemsize)
    return Launch(trace, words, words.ctypes.data, len(trace.template.starts), arena_size, outputs)


def _bind(
    launch: Launch, arena: Array, inputs: Sequence[Array], out: Destinations
) -> tuple[list[Array], tuple[Array, ...]]:
    """The results, and all arrays in the order of their bases."""
    if out is None:
        results = [np.empty(shape, dtype) for shape, dtype in launch.outputs]
        return results, (arena, *inputs, *results)
    results, fresh = [], []
    for (shape, dtype), output, destination in zip(launch.outputs, launch.trace.outputs, out, strict=True):
        if output.offer is None or destination is None:
            fresh.append(np.empty(shape, dtype))
            results.append(fresh[-1])
        else:
            results.append(destination.buffer[(*map(slice, shape), ...)])
    return results, (arena, *inputs, *(d.buffer for d in out if d is not None), *fresh)
