"""The best few elements of each row, by a heap whose root is the worst of the best so far.

Most elements of a long row are no better than that one, and are passed over a vector at a time.
"""

from dataclasses import dataclass

from refrt.compiler.ir.sizes import product
from refrt.compiler.ir.views import View, coalesce
from refrt.providers.jit.codegen.builder import FLOAT_KINDS, KIND_BYTES, Operand, Val, Variable
from refrt.providers.jit.commands import CpuCommands
from refrt.providers.jit.kernels.frame import Access, Cursor, Frame, Kernel, describe_views, divide_work
from refrt.values.dtypes import INT64

_Entry = tuple[Val, Val]
"""A key, which is larger for a better element, and a position."""


class _Heap:
    def __init__(self, start: Val) -> None:
        self._start = start

    def __getitem__(self, slot: Operand) -> _Entry:
        place = self._start.at(16 * slot)
        return place.f.load(place, "i64"), place.f.load(place.at(8), "i64")

    def __setitem__(self, slot: Operand, entry: _Entry) -> None:
        for offset, part in zip((0, 8), entry, strict=True):
            part.f.store(self._start.at(16 * slot + offset), part)

    def sink(self, entry: _Entry, slot: Operand, size: Val) -> None:
        """Put `entry` at `slot`, or further down, in place of what is there."""
        f = size.f
        hole = Variable(f.lift(slot, "i64"))
        with f.forever() as end:
            left = 2 * hole.get() + 1
            f.leave(end, left >= size)
            right = f.at_most(left + 1, size - 1)
            child = f.select(_is_worse(self[right], self[left]), right, left)
            f.leave(end, _is_worse(entry, self[child]))
            self[hole.get()] = self[child]
            hole.set(child)
        self[hole.get()] = entry


def _is_worse(a: _Entry, b: _Entry) -> Val:
    return (a[0] < b[0]) | (a[0].equals(b[0]) & (a[1] > b[1]))


@dataclass(frozen=True)
class Rank(Kernel):
    """The operands are the rows, and the positions that it gives. Both are dense along their last axis."""

    largest: bool
    accesses: tuple[Access, Access]
    outer_rank: int

    def run_task(self, frame: Frame) -> None:
        f, lanes = frame.f, frame.f.target.lanes
        per_task, rows, length, count = frame.integers(4)
        heap, keys = _Heap(frame.pointer().at(frame.thread * frame.integer(), "i64")), f.stack("i64", lanes)
        outer = frame.integers(self.outer_rank)
        cursors = frame.cursors(self.accesses, self.outer_rank + 1)
        with frame.walk(cursors, *frame.share(frame.task, per_task, rows), outer) as (_, (row, out)):

            def fill(position: Val, mask: Val | None) -> None:
                f.store(keys, self._keys(row.along(-1, position), mask))
                with f.loop(0, f.at_most(count - position, lanes)) as lane:
                    heap[position + lane] = f.load(keys.at(lane, "i64"), "i64"), position + lane

            def offer(position: Val, mask: Val | None) -> None:
                vector = self._keys(row.along(-1, position), mask)
                with f.when(f.any(vector > heap[0][0])):
                    f.store(keys, vector)
                    with f.loop(0, f.at_most(length - position, lanes)) as lane:
                        key = f.load(keys.at(lane, "i64"), "i64")
                        with f.when(key > heap[0][0]):
                            heap.sink((key, position + lane), 0, count)

            frame.vectors(0, count, fill)
            with f.loop(0, count // 2) as step:
                slot = count // 2 - 1 - step
                heap.sink(heap[slot], slot, count)
            frame.vectors(count, length, offer)
            with f.loop(0, count) as taken:
                last = count - 1 - taken
                f.store(out.moved(last).pointer, heap[0][1])
                heap.sink(heap[last], 0, last)

    def _keys(self, elements: Cursor, mask: Val | None) -> Val:
        f, dtype = elements.base.f, elements.access.dtype
        x = f.spread(elements.load(mask), f.target.lanes)
        if x.kind in FLOAT_KINDS:
            x = x.convert("fpext", "float") if x.kind == "half" else x
            bits = 8 * KIND_BYTES[x.kind]
            size = abs(x).convert("bitcast", f"i{bits}")
            x = f.select(x.is_nan(), (1 << bits - 1) - 1, f.select(x < 0, -size, size))
        if x.kind != "i64":
            x = x.convert("zext" if dtype.startswith("u") else "sext", "i64")
        elif dtype == "uint64":
            x = x ^ -(1 << 63)
        return x if self.largest else ~x


def launch_ranking(commands: CpuCommands, rows: View, positions: View, largest: bool) -> None:
    rows, positions = coalesce([rows, positions], 0, rows.rank - 1)
    (*outer, length), count = rows.shape, positions.shape[-1]
    heaps = commands.allocate(INT64, (commands.threads, 2 * count + 8))
    tasks, per_task = divide_work(product(outer), length + 32 * count, commands.threads)
    kernel = Rank(largest, (Access.of(rows), Access.of(positions)), len(outer))
    sizes = per_task, product(outer), length, count
    commands.launch(kernel, tasks, [*sizes, heaps, heaps.strides[0], *outer, *describe_views([rows, positions])])
