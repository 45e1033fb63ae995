"""A trace's commands with their memory laid out, and the table of words that its kernels read."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from refrt.compiler.arena import lay_out
from refrt.compiler.backend import Built
from refrt.compiler.commands import Argument, Code, Command
from refrt.compiler.ir.sizes import Dim, Size
from refrt.compiler.ir.views import Buffer, View
from refrt.providers.cuda.commands import Choice, LibraryCall, leaves
from refrt.providers.cuda.kernels.writer import Kernel
from refrt.providers.cuda.weights import Weight
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

ALIGNMENT = 256
_LARGEST_GRID = 1 << 20
_GRIDS = np.array([64, 256, 1024, 4096])
"""For a symbolic number of tasks, so that a length can grow far before a recording is stale."""


class Layout(NamedTuple):
    """A view in the numbers of one run."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    alignment: int
    """Of its address, in bytes."""


class Schedule:
    """The table starts the arena. Its first word is the status, and the others are the sizes and addresses that vary.

    A CUDA graph holds all other arguments, so it serves the runs that have one arena and one `recording_key`.
    """

    def __init__(self, commands: Sequence[Command], twins: Mapping[Buffer, Buffer]) -> None:
        self.commands = commands
        every = list(leaves(commands))
        self.weights = list(dict.fromkeys(b for c in every for b in c.buffers if isinstance(b, Weight)))
        self.checks = any(part.checks for c in every if isinstance(c.kernel, Kernel) for part in c.kernel.parts)
        offsets, self._size = lay_out(commands, ALIGNMENT)
        self._offsets = offsets | {twin: offsets[first] for twin, first in twins.items() if first in offsets}
        self._words: list[Dim] = [0]
        self._bases = [0]
        """What each word counts from: 0, the arena, one of the run's arrays or, if negative, one of `_sliding`."""
        self._sliding: list[Weight] = []
        self._distinct: dict[tuple[int, str], int] = {}
        self.slots: dict[int, int] = {}
        """Places in the table, by the id of a size or a view. The commands keep those alive."""
        self.distances: dict[View, int] = {}
        """For the other views, in bytes from the end of the table or from the start of a weight."""
        for argument in (argument for command in every for argument in command.arguments):
            self._enter(argument)
        self._tasks = _positions([self._enter(command.tasks) for command in every])
        for command in commands:
            if isinstance(command.kernel, Choice):
                self._describe([*command.arguments, *command.kernel.inputs.values(), command.kernel.out])
        self._held = _positions(
            [s for c in every if isinstance(c.kernel, LibraryCall) for s in self._describe(c.arguments)]
        )
        self._base_of_word = np.array(self._bases, np.intp)
        self.table_bytes = -(-8 * len(self._words) // ALIGNMENT) * ALIGNMENT

    def built(self) -> Built:
        return Built(self, self._words, self.table_bytes + self._size)

    def table(self, words: Array, arena: int, addresses: Sequence[int]) -> Array:
        """For a run with these arrays. The weights are on the device."""
        sliding = [weight.on_device.data.ptr for weight in reversed(self._sliding)]
        return words + np.array([0, arena + self.table_bytes, *addresses, *sliding], np.int64)[self._base_of_word]

    def recording_key(self, words: Array) -> Hashable:
        return self, words[self._held].tobytes(), _GRIDS[:-1].searchsorted(words[self._tasks]).tobytes()

    def _enter(self, argument: Argument) -> int:
        """The argument's place in the table, or 0 if it needs none."""
        if isinstance(argument, View):
            base, word = self._located(argument)
        elif isinstance(argument, Size):
            base, word = 0, argument
        else:
            return 0
        if isinstance(argument, View) and not isinstance(word, Size) and base <= 1:
            self.distances[argument] = word
            return 0
        slot = self.slots[id(argument)] = self._distinct.setdefault((base, repr(word)), len(self._words))
        if slot == len(self._words):
            self._words.append(word)
            self._bases.append(base)
        return slot

    def _located(self, view: View) -> tuple[int, Dim]:
        buffer, distance = view.buffer, view.offset * view.dtype.itemsize
        assert buffer is not None
        if isinstance(buffer, Weight):
            self._sliding += [buffer] * (isinstance(distance, Size) and buffer not in self._sliding)
            return -1 - self._sliding.index(buffer) if isinstance(distance, Size) else 0, distance
        return (1, distance + self._offsets[buffer]) if buffer.external is None else (2 + buffer.external, distance)

    def _describe(self, arguments: Sequence[Argument]) -> list[int]:
        """Enters all that a `Layout` of each view needs."""
        views = [view for view in arguments if isinstance(view, View) and view.buffer is not None]
        return [self._enter(word) for view in views for word in (view, view.offset, *view.shape, *view.strides)]


def _positions(slots: Sequence[int]) -> Array:
    return np.array(sorted(set(slots) - {0}), np.intp)


@dataclass(frozen=True)
class Frame:
    """A schedule's arguments in one run. A trial has some buffers `elsewhere`."""

    schedule: Schedule
    table: Array
    arena: int
    elsewhere: Mapping[Buffer, int] = field(default_factory=dict)

    def number(self, dim: Dim) -> int:
        return int(self.table[self.schedule.slots[id(dim)]] if isinstance(dim, Size) else dim)

    def parameter(self, argument: Argument) -> int:
        """As a kernel takes it: the value itself, or its place in the table, negated."""
        if isinstance(argument, View) and argument.buffer and argument.buffer in self.elsewhere:
            return self.elsewhere[argument.buffer] + self.number(argument.offset) * argument.dtype.itemsize
        if isinstance(argument, View) and argument in self.schedule.distances:
            buffer = argument.buffer
            base = buffer.on_device.data.ptr if isinstance(buffer, Weight) else self.arena + self.schedule.table_bytes
            return int(base) + self.schedule.distances[argument]
        return -self.schedule.slots[id(argument)] if isinstance(argument, Size | View | Code) else int(argument)

    def address(self, view: Argument) -> int:
        parameter = self.parameter(view)
        return parameter if parameter >= 0 else int(self.table[-parameter])

    def grid(self, tasks: Dim) -> int:
        if isinstance(tasks, Size):
            return int(_GRIDS[_GRIDS[:-1].searchsorted(self.number(tasks))])
        return min(max(tasks, 1), _LARGEST_GRID)

    def layout(self, view: Argument) -> Layout:
        assert isinstance(view, View)
        alignment = math.gcd(self.number(view.offset) * view.dtype.itemsize, ALIGNMENT)
        return Layout(view.dtype, tuple(map(self.number, view.shape)), tuple(map(self.number, view.strides)), alignment)
