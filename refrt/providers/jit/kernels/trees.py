"""Runs a forest from its packed tables, without a branch on the data.

`Walk` follows each row's own path, in scalar code, since gathering a vector of nodes is slower on most CPUs. `Sweep`
tests every branch for whole vectors of rows, which is quicker for many rows and small trees. Both join a row's votes
in the order of the trees, and so give the same bits.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from refrt.compiler.commands import Argument
from refrt.compiler.ir.formula import REDUCTIONS, identity_of
from refrt.compiler.ir.sizes import Dim, ceil_div, larger, round_up, smaller
from refrt.compiler.ir.views import View, constant_view
from refrt.providers.jit.codegen.builder import Operand, Val, Variable
from refrt.providers.jit.commands import ALIGNMENT, CpuCommands
from refrt.providers.jit.kernels.evaluation import apply
from refrt.providers.jit.kernels.frame import Access, Cursor, Frame, Kernel, Lanes, describe_views
from refrt.providers.jit.kernels.tree_tables import SLOT, VOTE, WALKERS, TreeTables, record_type, step_type
from refrt.values.dtypes import UINT8, DType

_KEYS_BYTES = 16 << 10  # A block's keys stay in the first level of cache.
_CACHED_RECORDS = 1 << 20  # Larger tables are read once for as many rows as may be.
_MAX_ROWS = 1024
_SMALLEST_TASK = 1024  # In rows times trees.
_STEPS_A_LOOK = 2
_VECTORS = 4  # That a sweep takes together.
_VECTOR_TESTS_A_STEP = 1.25  # Take as long as one step of a walk.


class _Block(NamedTuple):
    """A task's rows, from the first on."""

    rows: Val
    features: Cursor
    sums: Cursor
    """[rows, targets]."""
    keys: Val
    slots: Val
    slot_count: Val
    votes: Val


def _field(start: Val, layout: DType, name: str) -> Val:
    kind, offset = layout.fields[name][:2]  # type: ignore[index]
    return start.f.load(start.at(offset), "double" if kind.kind == "f" else f"i{8 * kind.itemsize}")


def _wide(offset: Val) -> Val:
    return offset.convert("zext", "i64")


@dataclass(frozen=True)
class _Voting:
    """What the two kernels share."""

    dtype: str
    """That of the features."""
    votes: int
    """Those of each leaf."""
    reduction: str

    @property
    def key_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize

    def run_task(self, frame: Frame) -> None:
        f = frame.f
        block_rows, rows, columns, slot_count = frame.integers(4)
        slots, votes, keys = frame.pointer(), frame.pointer(), frame.pointer().at(frame.thread * frame.integer())
        first, end = frame.share(frame.task, block_rows, rows)
        accesses = Access(self.dtype, Lanes.SAME), Access("float64", Lanes.SAME)
        features, sums = (cursor.along(0, first) for cursor in frame.cursors(accesses, 2))
        with f.loop(0, columns) as column, f.loop(0, end - first) as row:
            f.store(
                sums.along(1, column).moved(row).pointer, f.constant(identity_of(self.reduction, "float64"), "double")
            )
        self.run_block(frame, _Block(end - first, features, sums, keys, slots, slot_count, votes))

    @abstractmethod
    def run_block(self, frame: Frame, block: _Block) -> None: ...

    def store_keys(self, block: _Block, first: Operand, count: Val, row_pitch: int, slot_pitch: int) -> None:
        f, bits = count.f, 8 * self.key_bytes
        with f.loop(0, count) as row, f.loop(0, block.slot_count) as number:
            slot = block.slots.at(number * SLOT.itemsize)
            value = block.features.along(0, row + first).along(1, _field(slot, SLOT, "feature")).load()
            raw, missing = value.convert("bitcast", f"i{bits}"), _field(slot, SLOT, "missing")
            sign = raw >> bits - 1
            key = ((raw & (1 << bits - 1) - 1) ^ sign) - sign
            key = f.select(value.is_nan(), missing if bits == 64 else missing.convert("trunc", raw.kind), key)
            f.store(block.keys.at(row * row_pitch + number * slot_pitch), key)

    def add_votes(self, block: _Block, row: Val, leaf: Val) -> None:
        f = row.f
        with f.loop(0, self.votes * VOTE.itemsize, VOTE.itemsize) as offset:
            vote = block.votes.at(_wide(leaf) + offset)
            cell, weight = (
                block.sums.along(1, _field(vote, VOTE, "target")).moved(row).pointer,
                _field(vote, VOTE, "weight"),
            )
            f.store(cell, apply(REDUCTIONS[self.reduction], "float64", f.load(cell, "double"), weight))


@dataclass(frozen=True)
class Walk(_Voting, Kernel):
    """Several rows take each tree together. Rows that are left over each take several trees at once."""

    pitch: int
    """The bytes from one row's keys to the next's."""

    def run_block(self, frame: Frame, block: _Block) -> None:
        f, size = frame.f, record_type(self.key_bytes).itemsize
        trees, records, depths = frame.integer(), frame.pointer(), frame.pointer()
        self.store_keys(block, 0, block.rows, self.pitch, self.key_bytes)

        def vote(tree: Val, row: Val, tree_step: int, row_step: int) -> None:
            starts = [(tree + walker * tree_step) * size for walker in range(WALKERS)]
            keys = [block.keys.at(row * self.pitch).at(walker * row_step * self.pitch) for walker in range(WALKERS)]
            for walker, leaf in enumerate(self._walk(records, starts, keys, f.load(depths.at(tree, "i64"), "i64"))):
                self.add_votes(block, row + walker * row_step, leaf)

        together = block.rows - block.rows % WALKERS
        with f.when(together > 0), f.loop(0, trees) as tree, f.loop(0, together, WALKERS) as row:
            vote(tree, row, tree_step=0, row_step=1)
        with f.loop(together, block.rows) as row, f.loop(0, trees, WALKERS) as tree:
            vote(tree, row, tree_step=1, row_step=0)

    def _walk(self, records: Val, starts: Sequence[Val], row_keys: Sequence[Val], depth: Val) -> list[Val]:
        """Where the votes of each walk's leaf lie. Only after `depth` steps does it look whether all have arrived."""
        f, record = records.f, record_type(self.key_bytes)
        places, steps = [Variable(start) for start in starts], Variable(depth)

        def field(place: Variable, name: str) -> Val:
            return _field(records.at(place.get()), record, name)

        with f.forever() as end:
            with f.loop(0, steps.get()):
                for place, keys in zip(places, row_keys, strict=True):
                    bound = field(place, "bound")
                    is_high = f.load(keys.at(_wide(field(place, "slot"))), bound.kind) > bound
                    place.set(_wide(field(place, "child") + is_high.convert("zext", "i32") * record.itemsize))
            signs = f.constant(0, "i32")
            for place in places:
                signs |= field(place, "votes")
            f.leave(end, signs >= 0)
            steps.set(_STEPS_A_LOOK)
        return [field(place, "votes") for place in places]


@dataclass(frozen=True)
class Sweep(_Voting, Kernel):
    """Each lane holds the name of the node that its row has come to, and moves on when that node's turn comes."""

    def run_block(self, frame: Frame, block: _Block) -> None:
        f, lanes, layout = frame.f, frame.f.target.lanes, step_type(self.key_bytes)
        trees, steps, spans, group = frame.integer(), frame.pointer(), frame.pointer(), _VECTORS * lanes
        leaves = f.stack("i32", group)
        with f.loop(0, block.rows, group) as first:
            count, start = f.at_most(block.rows - first, group), Variable(f.constant(0))
            self.store_keys(block, first, count, self.key_bytes, group * self.key_bytes)
            with f.loop(0, trees) as tree:
                root, end = (f.load(spans.at(2 * tree + column, "i64"), "i64") for column in range(2))
                places = [Variable(f.spread(root.convert("trunc", "i32"), lanes)) for _ in range(_VECTORS)]
                with f.loop(start.get(), end) as number:
                    step = steps.at(number * layout.itemsize)
                    bound, slot, name, low, high = (_field(step, layout, part) for part in layout.names or ())
                    for vector, place in enumerate(places):
                        keys = f.load(
                            block.keys.at(_wide(slot) * group).at(vector * lanes, bound.kind), bound.kind, lanes
                        )
                        place.set(f.select(place.get().equals(name), f.select(keys > bound, high, low), place.get()))
                start.set(end)
                for vector, place in enumerate(places):
                    f.store(leaves.at(vector * lanes, "i32"), place.get())
                with f.loop(0, count) as row:
                    self.add_votes(block, first + row, f.load(leaves.at(row, "i32"), "i32"))


def launch_forest(commands: CpuCommands, tables: TreeTables, features: View, sums: View, reduction: str) -> None:
    """`sums` is [rows, targets + 1], and dense along the rows. Its last column takes the padding of the votes."""
    rows, trees, lanes = features.shape[0], len(tables.spans), commands.target.lanes
    shared, row_bytes = (
        (features.dtype.name, tables.votes.shape[1], reduction),
        len(tables.slots) * features.dtype.itemsize,
    )
    fair = larger(ceil_div(rows, 8 * commands.threads), _SMALLEST_TASK // trees)

    def launch(kernel: Kernel, block_rows: Dim, keys_bytes: Dim, *own: Argument) -> None:
        keys = commands.allocate(UINT8, (commands.threads, keys_bytes))
        sizes = block_rows, rows, sums.shape[1], len(tables.slots)
        operands = constant_view(tables.slots), constant_view(tables.votes), keys, keys.strides[0]
        commands.launch(
            kernel, ceil_div(rows, block_rows), [*sizes, *operands, *describe_views([features, sums]), *own]
        )

    # A sweep pays from so many rows on. A walk goes on for about two steps beyond the mean depth.
    tests, steps = len(tables.steps) * _VECTORS * features.dtype.itemsize // 4, int(tables.depths.sum()) + 2 * trees
    fewest, group = int(tests / (steps * _VECTOR_TESTS_A_STEP)) + 1, _VECTORS * lanes
    sweeps = smaller(rows // fewest, 1) if len(tables.steps) and fewest < group else 0
    with commands.only_if(sweeps):
        steps_and_spans = map(constant_view, (tables.steps, tables.spans))
        launch(Sweep(*shared), round_up(fair, group), group * row_bytes, trees, *steps_and_spans)
    with commands.only_if(1 - sweeps):
        pitch = (-(-row_bytes // ALIGNMENT) | 1) * ALIGNMENT  # Odd, for the cache's sake.
        room = _KEYS_BYTES * (1 if tables.records.nbytes <= _CACHED_RECORDS else 16)
        block_rows = round_up(smaller(fair, min(max(room // pitch, 1), _MAX_ROWS)), WALKERS)
        records_and_depths = map(constant_view, (tables.records, tables.depths))
        launch(Walk(*shared, pitch), block_rows, smaller(block_rows, rows) * pitch, trees, *records_and_depths)
