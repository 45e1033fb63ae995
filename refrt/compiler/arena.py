"""Lays the buffers of a list of commands out in one block of memory, the arena."""

import itertools
from collections.abc import Sequence

from refrt.compiler.commands import Command
from refrt.compiler.ir.sizes import Dim, hint, larger, typical
from refrt.compiler.ir.views import Buffer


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


def lay_out(commands: Sequence[Command], alignment: int) -> tuple[dict[Buffer, Dim], Dim]:
    """Each buffer's offset, and the arena's size.

    Buffers that never live at once share a slot. Which ones do is settled now, so that offsets stay cheap.
    """
    used = [[b for b in dict.fromkeys(c.buffers) if b.array is None and b.external is None] for c in commands]
    fixed, middle = _in_slots([[b for b in buffers if b.is_fixed] for buffers in used], 0, alignment)
    others, end = _in_slots([[b for b in buffers if not b.is_fixed] for buffers in used], middle, alignment)
    return fixed | others, end


def _in_slots(used: Sequence[Sequence[Buffer]], end: Dim, alignment: int) -> tuple[dict[Buffer, Dim], Dim]:
    """`used` has the buffers of each command, and `end` is that of the memory that is already taken."""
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
    for sizes in slots:
        starts.append(end)
        largest: Dim = 0
        for size in sorted(sizes.values(), key=hint):
            largest = larger(largest, size)
        end = larger(end + (largest // alignment + 2) * alignment, 0)  # With a line to spare, for reads past the end.
    return {buffer: starts[slot] for buffer, slot in slot_of.items()}, end
