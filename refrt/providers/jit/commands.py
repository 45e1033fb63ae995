"""Commands as the native loop reads them, and the memory that they work in."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from refrt.compiler.arena import lay_out
from refrt.compiler.backend import Built
from refrt.compiler.commands import Argument, Code, CommandList
from refrt.compiler.ir.sizes import Dim
from refrt.compiler.ir.views import Buffer, View
from refrt.providers.jit.codegen.command_loop import COMMAND_HEAD
from refrt.providers.jit.codegen.compiler import Routine
from refrt.providers.jit.codegen.target import Target
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

ALIGNMENT = 64
_ARENA_BASE = 1


@dataclass(frozen=True)
class LinkedCommands:
    """What a run needs beside the words."""

    starts: Sequence[int]
    """The position of each command's first word."""
    labels: Sequence[tuple[str, str]]
    kernels: Sequence[str]
    """The keys of the routines that they use."""
    constants: Sequence[Array]
    """The arrays whose addresses are among the words."""


class CpuCommands(CommandList):
    """A view takes two words: a base, and a distance in bytes. A routine takes one, its address."""

    def __init__(self, target: Target, threads: int) -> None:
        super().__init__()
        self.target, self.threads = target, threads

    def as_arguments(self) -> list[Argument]:
        """For a kernel that runs these commands itself: each one's kernel and first word, then all their words."""
        heads: list[Argument] = []
        words: list[Argument] = []
        for command in self.commands:
            heads += [command.kernel, sum(1 + isinstance(argument, View) for argument in words)]
            words += command.arguments
        return heads + words

    def build(self, link: Callable[[Sequence[Routine]], Mapping[Routine, tuple[str, int]]]) -> Built:
        """`link` gives each routine's key and its address."""
        routines = [a for c in self.commands for a in (c.kernel, *c.arguments) if isinstance(a, Routine)]
        linked = link(list(dict.fromkeys(routines)))
        addresses: dict[Code, int] = {routine: address for routine, (_, address) in linked.items()}
        offsets, arena_size = lay_out(self.commands, ALIGNMENT)
        words: list[Dim] = []
        starts: list[int] = []
        for command in self.commands:
            arguments = [word for argument in command.arguments for word in _words(argument, offsets, addresses)]
            starts.append(len(words))
            words += [addresses[command.kernel], command.tasks, len(arguments), *arguments]
            assert len(words) - starts[-1] == COMMAND_HEAD + len(arguments)
        labels = [command.label for command in self.commands]
        constants = [b.array for command in self.commands for b in command.buffers if b.array is not None]
        return Built(LinkedCommands(starts, labels, [key for key, _ in linked.values()], constants), words, arena_size)


def _words(argument: Argument, offsets: dict[Buffer, Dim], addresses: dict[Code, int]) -> list[Dim]:
    if isinstance(argument, Code):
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


def aligned_empty(shape: Sequence[int], dtype: DType) -> Array:
    size = int(np.prod(shape, dtype=object)) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
