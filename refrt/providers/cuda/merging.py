"""Saves launches, each of which costs a few microseconds however little it does."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from refrt.compiler.commands import Argument, Command
from refrt.compiler.ir.views import Buffer, View
from refrt.providers.cuda.kernels.writer import THREADS, Kernel, Target

_MOST_PARTS = 6
_MOST_PARAMETERS = 256
_FURTHEST = 12
"""How many launches back a kernel may move. Its result holds memory meanwhile."""
_LIGHT = frozenset({"elementwise", "copy", "rows", "scatter", "product of few rows"})


def without_waste(commands: Sequence[Command]) -> tuple[list[Command], dict[Buffer, Buffer]]:
    """Drops the kernels that repeat an earlier one, as each layer's masks do, and those whose result nobody reads.

    Also gives, for the buffers of the former, the ones that hold the same.
    """
    writers = Counter(buffer for command in commands for buffer in _written(command))
    twins: dict[Buffer, Buffer] = {}
    earlier: dict[Hashable, Buffer] = {}
    distinct = []
    for command in commands:
        arguments = [
            replace(a, buffer=twins[a.buffer]) if isinstance(a, View) and a.buffer in twins else a
            for a in command.arguments
        ]
        command = replace(command, arguments=arguments)
        result, *others = _written(command)
        is_final = (
            all(writers[buffer] <= 1 for buffer in command.buffers) and not others and result not in _read(command)
        )
        if isinstance(command.kernel, Kernel) and is_final and _is_private(result) and not result.is_fixed:
            first = earlier.setdefault((command.kernel, repr(result.size), *map(_identity, arguments)), result)
            if first is not result:
                twins[result] = first
                continue
        distinct.append(command)
    needed: set[Buffer] = set()
    kept = []
    for command in reversed(distinct):
        checks = not isinstance(command.kernel, Kernel) or any(part.checks for part in command.kernel.parts)
        if checks or any(buffer in needed or not _is_private(buffer) for buffer in _written(command)):
            needed.update(command.buffers)
            kept.append(command)
    return kept[::-1], twins


def side_by_side(commands: Sequence[Command]) -> list[Command]:
    """Joins light kernels that do not depend on one another, such as the products for queries, keys and values."""
    merged: list[Command] = []
    for command in commands:
        host = None
        for position in reversed(range(max(len(merged) - _FURTHEST, 0), len(merged))):
            if not _is_light(command) or _depends(command, merged[position]):
                break
            host = position if _has_room(merged[position], command) else host
        if host is None:
            merged.append(command)
            continue
        first = merged[host]
        assert isinstance(first.kernel, Kernel) and isinstance(command.kernel, Kernel)
        kernel = Kernel(first.kernel.parts + command.kernel.parts, THREADS)
        merged[host] = Command(kernel, first.tasks + command.tasks, [*first.arguments, *command.arguments], first.label)
    return merged


def _written(command: Command) -> list[Buffer]:
    return list(dict.fromkeys(a.buffer for a in command.arguments if isinstance(a, Target) and a.buffer))


def _read(command: Command) -> list[Buffer]:
    return [a.buffer for a in command.arguments if isinstance(a, View) and not isinstance(a, Target) and a.buffer]


def _is_private(buffer: Buffer) -> bool:
    return buffer.external is None


def _identity(argument: Argument) -> Hashable:
    """A kernel's text tells how it uses an address."""
    if isinstance(argument, View):
        return None if isinstance(argument, Target) else argument.buffer, repr(argument.offset)
    return repr(argument)


def _is_light(command: Command) -> bool:
    kernel = command.kernel
    return isinstance(kernel, Kernel) and kernel.threads == THREADS and all(p.kind in _LIGHT for p in kernel.parts)


def _has_room(host: Command, command: Command) -> bool:
    fits = len(host.arguments) + len(command.arguments) <= _MOST_PARAMETERS
    return fits and _is_light(host) and isinstance(host.kernel, Kernel) and len(host.kernel.parts) < _MOST_PARTS


def _depends(a: Command, b: Command) -> bool:
    """An input of the run may lie in the buffer of an output, so among those any read depends on any write."""
    for one, other in (a, b), (b, a):
        written = _written(one)
        if not set(written).isdisjoint(other.buffers):
            return True
        if not all(map(_is_private, written)) and not all(map(_is_private, _read(other))):
            return True
    return False
