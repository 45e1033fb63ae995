"""Collects a trace's commands, lays their buffers out in one arena, and fills in the sizes for given inputs."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from refrt.providers.jit.codegen.command_loop import COMMAND_HEAD
from refrt.providers.jit.codegen.compiler import Routine
from refrt.providers.jit.codegen.target import Target
from refrt.providers.jit.tracing.sizes import Dim, Shape, Size, Sizes, hint, larger, product, same, typical
from refrt.providers.jit.tracing.views import Buffer, View, dense_strides
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

ALIGNMENT = 64
_ARENA_BASE = 1

Argument = int | Size | View | Routine
"""A view stands for its address, in two words: a base and a distance in bytes. A routine stands for its address."""


@dataclass(frozen=True)
class Command:
    kernel: Routine
    tasks: Dim
    arguments: Sequence[Argument]
    label: tuple[str, str]
    """The name and operator of the node that it is counted for."""


class CommandList:
    """What a kernel's launcher needs: the machine, memory, and a place for its command."""

    def __init__(self, target: Target, threads: int) -> None:
        self.target, self.threads = target, threads
        self.commands: list[Command] = []
        self.label = ("", "")
        self._wanted: Dim = 1

    @contextlib.contextmanager
    def only_if(self, wanted: Dim) -> Iterator[None]:
        """In runs where `wanted` is 0 rather than 1, the block's commands have no tasks and its buffers no size."""
        self._wanted = wanted
        yield
        self._wanted = 1

    def allocate(self, dtype: DType, shape: Shape, order: Sequence[int] | None = None) -> View:
        return View(Buffer(product(shape) * dtype.itemsize * self._wanted), dtype, shape, dense_strides(shape, order))

    def launch(self, kernel: Routine, tasks: Dim, arguments: Sequence[Argument]) -> None:
        if not same(self._wanted, 0):
            self.commands.append(Command(kernel, tasks * self._wanted, arguments, self.label))

    def as_arguments(self) -> list[Argument]:
        """For a kernel that runs these commands itself: each one's kernel and first word, then all their words."""
        heads: list[Argument] = []
        words: list[Argument] = []
        for command in self.commands:
            heads += [command.kernel, sum(1 + isinstance(argument, View) for argument in words)]
            words += command.arguments
        return heads + words


def constant_view(array: Array) -> View:
    """A view that keeps `array` alive for as long as the trace."""
    array = array if array.flags.c_contiguous else np.ascontiguousarray(array)
    return View(Buffer(array=array), array.dtype, array.shape, dense_strides(array.shape))


def aligned_empty(shape: Sequence[int], dtype: DType) -> Array:
    size = int(np.prod(shape, dtype=object)) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


class Template:
    """The words of a command list, with gaps for those that depend on the inputs' sizes."""

    def __init__(
        self, commands: Sequence[Command], addresses: dict[Routine, int], sizes: Sizes, extras: Sequence[Dim]
    ) -> None:
        """`extras` are further sizes that `fill` evaluates for the caller."""
        offsets, arena_size = _lay_out(commands)
        words: list[Dim] = []
        self.starts: list[int] = []
        self.labels = [command.label for command in commands]
        self._constants = [buffer.array for command in commands for buffer in _buffers(command)]
        for command in commands:
            arguments = [word for argument in command.arguments for word in _words(argument, offsets, addresses)]
            self.starts.append(len(words))
            words += [addresses[command.kernel], command.tasks, len(arguments), *arguments]
            assert len(words) - self.starts[-1] == COMMAND_HEAD + len(arguments)
        gaps = {position: word for position, word in enumerate(words) if isinstance(word, Size)}
        distinct = {repr(word): word for word in gaps.values()}
        numbers = {text: number for number, text in enumerate(distinct)}
        self._fixed = np.array([0 if isinstance(word, Size) else word for word in words], np.int64)
        self._gaps = np.array(list(gaps), np.intp)
        self._fillers = np.array([numbers[repr(word)] for word in gaps.values()], np.intp)
        self._count = len(distinct)
        self._evaluate = sizes.evaluator([*distinct.values(), arena_size, *extras])

    def fill(self, inputs: Sequence[object]) -> tuple[Array, int, list[int]] | None:
        """The words, the arena's size and the extras, or None if the inputs fail a guard."""
        values = self._evaluate(inputs)
        if values is None:
            return None
        words = self._fixed.copy()
        words[self._gaps] = np.array(values[: self._count], np.int64)[self._fillers]
        return words, values[self._count], values[self._count + 1 :]


def _words(argument: Argument, offsets: dict[Buffer, Dim], addresses: dict[Routine, int]) -> list[Dim]:
    if isinstance(argument, Routine):
        return [addresses[argument]]
    if not isinstance(argument, View):
        return [argument]
    buffer, distance = argument.buffer, argument.offset * argument.dtype.itemsize
    if buffer is None:
        return [0, argument.offset]
    if buffer.array is not None:
        return [0, distance + buffer.array.ctypes.data]
    if buffer.external is not None:
        return [_ARENA_BASE + 1 + buffer.external, distance]
    return [_ARENA_BASE, distance + offsets[buffer]]


def _buffers(command: Command) -> Iterator[Buffer]:
    return (a.buffer for a in command.arguments if isinstance(a, View) and a.buffer is not None)


class _FreeSlots:
    """The idle slots of an arena, by capacity, so that a search does not grow with their number."""

    def __init__(self) -> None:
        self._stacks: dict[int, list[tuple[int, int]]] = {}
        self._clock = itertools.count()

    def add(self, slot: int, capacity: int) -> None:
        self._stacks.setdefault(capacity, []).append((next(self._clock), slot))

    def take(self, need: int) -> int | None:
        """The slot that was freed last is the likeliest to be in cache, unless it is far too large or small."""
        fitting = [capacity for capacity in self._stacks if need // 2 <= capacity <= 16 * need + 4096]
        if not fitting:
            return None
        capacity = max(fitting, key=lambda capacity: self._stacks[capacity][-1])
        _, slot = self._stacks[capacity].pop()
        if not self._stacks[capacity]:
            del self._stacks[capacity]
        return slot


def _lay_out(commands: Sequence[Command]) -> tuple[dict[Buffer, Dim], Dim]:
    """Buffers that never live at once share a slot. Which ones do is settled now, so that offsets stay cheap."""
    used = [[b for b in dict.fromkeys(_buffers(c)) if b.array is None and b.external is None] for c in commands]
    last_use = {buffer: index for index, buffers in enumerate(used) for buffer in buffers}
    slot_of: dict[Buffer, int] = {}
    slots: list[dict[str, Dim]] = []
    capacities: list[int] = []
    free = _FreeSlots()
    for index, buffers in enumerate(used):
        for buffer in (b for b in buffers if b not in slot_of):
            need = typical(buffer.size)
            slot = free.take(need)
            if slot is None:
                slot = len(slots)
                slots.append({})
                capacities.append(0)
            slot_of[buffer] = slot
            slots[slot][repr(buffer.size)] = buffer.size
            capacities[slot] = max(capacities[slot], need)
        for slot in (slot_of[buffer] for buffer in buffers if last_use[buffer] == index):
            free.add(slot, capacities[slot])
    starts: list[Dim] = []
    end: Dim = 0
    for sizes in slots:
        starts.append(end)
        largest: Dim = 0
        for size in sorted(sizes.values(), key=hint):
            largest = larger(largest, size)
        end = larger(end + (largest // ALIGNMENT + 2) * ALIGNMENT, 0)  # With a line to spare, for reads past the end.
    return {buffer: starts[slot] for buffer, slot in slot_of.items()}, end
