"""Runs one partition: binds a launch to the run's arrays, and hands it to the native loop."""

import contextlib
import functools
import itertools
import math
import time
import warnings
import weakref
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from refrt import _forks
from refrt.compiler.region import Region
from refrt.compiler.tracer import Offer
from refrt.compiler.traces import UNUSUAL, Fallback, Launch, Traces
from refrt.errors import LimitError
from refrt.model import graphs
from refrt.providers.context import FlagCheck, RunContext
from refrt.providers.jit.backend import JitBackend
from refrt.providers.jit.codegen import compiler
from refrt.providers.jit.codegen.command_loop import address_of
from refrt.providers.jit.commands import LinkedCommands
from refrt.providers.jit.machine import Machine
from refrt.providers.protocol import Destination, NotCapturableError, Program, Recording
from refrt.values.arrays import Array, Value
from refrt.values.memory import corner

_LARGEST_HEAP_BLOCK = 31 << 20  # glibc learns nothing from a larger one.
_SAMPLE_SIZES = ((1, 32), (1, 224), (1, 3, 224), *((1, head) for head in (64, 80, 96, 128, 256)))
"""Guesses at symbolic sizes, axis by axis: of text, of images, and of caches that leave the size of a head open.

The last number serves all further axes. A wrong guess fails before anything is packed or compiled.
"""
_WORTH_SHARING = 1 << 20  # In bytes of weights.

Destinations = Sequence[Destination | None] | None


class JitProgram(Program):
    takes_any_size = True

    def __init__(self, region: Region, machine: Machine) -> None:
        self.region, self.machine = region, machine
        self._by_value = region.inputs_read_as_sizes()
        self.host_inputs = frozenset(self._by_value)
        self._traces = Traces(region, functools.partial(JitBackend, machine), compiler.LOCK)
        self._identity = object()
        self._heap = 0
        self._recordings: weakref.WeakSet[_Recording] = weakref.WeakSet()
        _forks.readied(self)

    def _before_fork(self) -> None:
        """Pack the weights now, or each child would pack a copy of its own."""
        read = {value for node, _ in self.region.nodes for value in node.inputs if value is not None}
        if sum(value.const_value.nbytes for value in read if value.const_value is not None) >= _WORTH_SHARING:
            with contextlib.suppress(LimitError, MemoryError):
                self.rehearse()

    def rehearse(self) -> None:
        """If nothing has run yet, compile and pack for likely inputs. Their ranks must be known. It runs no kernel."""
        region = self.region
        for sizes in _SAMPLE_SIZES:
            if not self._traces and all(value.shape is not None for value in region.inputs):
                samples = [_sample(value, sizes, at in self._by_value) for at, value in enumerate(region.inputs)]
                self._traces.launch(samples, [None] * len(region.outputs))

    def release(self) -> None:
        for recording in list(self._recordings):
            recording.release()
        self.region = Region((), (), ())
        self._traces = Traces(self.region, functools.partial(JitBackend, self.machine), compiler.LOCK)

    def run(self, inputs: Sequence[Value], context: RunContext, out: Destinations = None) -> Sequence[Value]:
        machine = self.machine
        launch = self.prepare(inputs, out)
        if isinstance(launch, Fallback):
            return self._fall_back(inputs, context, launch)
        arena = machine.arenas.take(launch.arena_size)
        try:
            if out is None and context.memory_for is not None:
                results = self._lent_results(launch, context.memory_for)
                arrays = (arena, *inputs, *results)
            else:
                results, arrays = _bind(launch, arena, inputs, out)
            status = self._execute(launch, arrays, context)
        finally:
            machine.arenas.give_back(arena)
        return self._fall_back(inputs, context, UNUSUAL) if status else results

    def _lent_results(self, launch: Launch, memory_for: Callable[..., Array | None]) -> list[Array]:
        lent = [memory_for(value, *form) for value, form in zip(self.region.outputs, launch.outputs, strict=True)]
        return [np.empty(*form) if array is None else array for array, form in zip(lent, launch.outputs, strict=True)]

    def _execute(self, launch: Launch, arrays: tuple[Array, ...], context: RunContext) -> int:
        runner = self.machine.runner
        code: LinkedCommands = launch.trace.code
        if context.check is None and context.on_kernel is None:
            return runner.run(launch.address, len(code.starts), arrays, context.parallel_for)
        if isinstance(context.check, FlagCheck) and context.on_kernel is None:
            status = runner.run(launch.address, len(code.starts), arrays, context.parallel_for, context.check.address)
            context.check()
            return status
        for start, label in zip(code.starts, code.labels, strict=True):
            if context.check is not None:
                context.check()
            began = time.perf_counter_ns()
            status = runner.run(launch.address + 8 * start, 1, arrays, context.parallel_for)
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
        buffers: Sequence[Array] = ()
        offers: Sequence[Offer | None] = ()
        if out is not None:
            buffers, offers = _offers(inputs, out)
            key += (*offers, *[(x.shape, x.strides, x.dtype) for x in buffers])
        launch: Launch | Fallback | None = self.machine.launches.get(key)
        if launch is None:
            launch = self._traces.launch([*inputs, *buffers], offers or [None] * len(self.region.outputs))
            self.machine.launches.put(key, launch)
            if isinstance(launch, Launch) and out is None and len(launch.outputs) > 1:
                self._keep_heap_for(sum(math.prod(shape) * dtype.itemsize for shape, dtype in launch.outputs))
        return launch

    def _keep_heap_for(self, outputs: int) -> None:
        """Spares a decoder, with its many outputs, thousands of page faults in each step.

        glibc hands freed memory back to the system once it exceeds twice the largest block that has ever been freed.
        """
        if self._heap < min(outputs, _LARGEST_HEAP_BLOCK):
            self._heap = min(2 * outputs, _LARGEST_HEAP_BLOCK)
            np.empty(self._heap, np.uint8)

    @property
    def kernels(self) -> list[str]:
        """The keys of the routines that its traces use."""
        return list(dict.fromkeys(key for trace in self._traces for key in trace.code.kernels))

    def _fall_back(self, inputs: Sequence[Value], context: RunContext, fallback: Fallback) -> list[Value]:
        self.machine.note_fallback(fallback.reason)
        results = self.region.interpret(inputs, context.check)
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
            results = program._fall_back(self._inputs, context, UNUSUAL)
            for output, result in zip(self.outputs, results, strict=True):
                output[...] = result


def _sample(value: ir.Value, sizes: Sequence[int], is_read: bool) -> Array:
    guesses = itertools.chain(sizes, itertools.repeat(sizes[-1]))
    shape = [size if isinstance(size, int) else guess for size, guess in zip(value.shape or (), guesses, strict=False)]
    return (np.ones if is_read else np.empty)(shape, graphs.dtype_of(value))


def _offers(inputs: Sequence[Array], out: Sequence[Destination | None]) -> tuple[list[Array], list[Offer | None]]:
    """The destinations' buffers, and an offer of each that holds no input, or holds it at its very start."""
    buffers: list[Array] = []
    offers: list[Offer | None] = [None] * len(out)
    for number, destination in enumerate(out):
        if destination is not None:
            buffer, held = destination.buffer, destination.aliases
            if held is None or not inputs[held].size or address_of(inputs[held]) == address_of(buffer):
                offers[number] = Offer(len(inputs) + len(buffers), held, destination.may_overwrite)
            buffers.append(buffer)
    return buffers, offers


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
            results.append(corner(destination.buffer, shape))
    return results, (arena, *inputs, *(d.buffer for d in out if d is not None), *fresh)
