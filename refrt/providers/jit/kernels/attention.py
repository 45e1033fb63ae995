"""Product, row formula and product in one kernel, so that attention scores never leave the cache.

A decoding step has a query or two and many keys. Packing those would cost more than the products, so the kernel then
reads keys and values where they lie. It chooses in each run, so that one trace serves a prompt and the steps after it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from refrt.compiler.ir.formula import Formula, Sink
from refrt.compiler.ir.sizes import ceil_div, larger, product, round_up, same, smaller
from refrt.compiler.ir.views import View, coalesce
from refrt.providers.jit.codegen.builder import Operand, Val, Variable
from refrt.providers.jit.commands import CpuCommands
from refrt.providers.jit.kernels.carry import Carry, resumes
from refrt.providers.jit.kernels.elementwise import allocate_stashes
from refrt.providers.jit.kernels.evaluation import convert, evaluate
from refrt.providers.jit.kernels.frame import Access, Cursor, Frame, Kernel, Lanes, describe_views
from refrt.providers.jit.kernels.micro import Micro, call_micro
from refrt.providers.jit.kernels.product import micro_for, pack_at_run_time
from refrt.providers.jit.kernels.rows import Row, RowPasses, fold_each
from refrt.values.dtypes import FLOAT32

_BLOCK_ROWS = 48
_PASS_STEPS = 128
_FEW_QUERIES = 2
_DEEPEST_IN_PLACE = 2048  # A score in place is one float32 sum in each lane.
_KEYS_AT_ONCE, _KEYS_AHEAD = 2, 16  # The addresses of more keys at once would not fit the registers.
_UNBOUNDED = 1 << 60
_DENSE = Access("float32", Lanes.DENSE)


class Reach(NamedTuple):
    """The keys that matter. Those from `counts` on are never read, and the others have weight only within a `Band`."""

    counts: View
    first: View
    before: int
    after: int


@dataclass(frozen=True)
class Attention(Kernel):
    """The operands are the queries, the keys and values, their panels, the reach, the row formula's, and the sink's."""

    scoring: Micro
    mixing: Micro
    inputs: tuple[Access, ...]
    row_formula: Formula
    """Its last operand is the row of scores."""
    row_accesses: tuple[Access, ...]
    formula: Formula
    accesses: tuple[Access, ...]
    batch_rank: int

    def run_task(self, frame: Frame) -> None:
        f = frame.f
        score, mix = frame.routine(), frame.routine()
        packed, blocks, queries, depth, length, columns, pitch, query_pitch, before, after = frame.integers(10)
        factor = f.load(frame.pointer(), "float")
        scores, scaled, stashes = (frame.pointer().at(frame.thread * frame.integer()) for _ in range(3))
        batch_sizes = frame.integers(self.batch_rank)
        cursors = frame.cursors(self.inputs + self.row_accesses + self.accesses, self.batch_rank + 2)
        first, end = frame.share(frame.task % blocks, f.constant(_BLOCK_ROWS), queries)
        located = frame.locate(cursors, frame.task // blocks, batch_sizes)
        query, keys, values, key_panels, value_panels, counts, diagonal, *rest = located
        query, *rest = (cursor.along(-2, first) for cursor in (query, *rest))
        operands, sink = rest[: len(self.row_accesses)], rest[len(self.row_accesses) :]
        rows, count = end - first, counts.load()
        # The block's queries see the keys from `low` to `high`.
        high = f.at_least(f.at_most(diagonal.load() + end + after, count), 0)
        low = f.at_most(f.at_least(diagonal.load() + first - before, 0), high)
        low -= low % self.scoring.width

        with f.loop(0, rows) as row:
            source, target = query.along(-2, row), scaled.at(row * query_pitch, "float")
            frame.vectors(
                0, depth, lambda at, mask: f.store(target.at(at, "float"), source.moved(at).load(mask) * factor)
            )
        with f.when(packed > 0), f.loop(low, high, self.scoring.width) as key:
            panel, tile = key_panels.pointer.at(key * depth, "float"), scores.at(key, "float")
            _multiply(self.scoring, score, scaled, query_pitch, rows, depth, panel, tile, pitch)
        with f.when(packed.equals(0)), f.loop(low, high, f.target.lanes) as key, f.loop(0, rows) as row:
            dots = _dots(frame, scaled.at(row * query_pitch, "float"), keys, values, key, high, depth)
            f.store(scores.at(row * pitch + key, "float"), dots)

        varies = [access.lanes is not Lanes.SAME for access in (*self.row_accesses, _DENSE)]
        weights, seen = scores.at(low, "float"), high - low
        with f.loop(0, rows) as row:
            line = Cursor(_DENSE, weights, (pitch,), row * pitch)
            here = [cursor.along(-2, row).along(-1, low) for cursor in operands]
            Row(frame, RowPasses(self.row_formula, varies), [*here, line, line], seen, stashes).emit()

        width = self.mixing.width
        sums, skipped = f.stack("float", _BLOCK_ROWS * width), f.stack("float", width)
        with f.loop(0, columns, width) as column:
            filled, part = f.at_most(columns - column, width), values.along(-1, column)
            self._mix_skipped(part, (low, high, count), filled, skipped)
            with f.when(packed > 0):
                panel = value_panels.pointer.at(column * length + low * width, "float")
                _multiply(self.mixing, mix, weights, pitch, rows, seen, panel, sums, f.constant(width))
            with f.loop(0, rows) as row:
                results = sums.at(row * width, "float")
                with f.when(packed.equals(0)):
                    self._mix_in_place(weights.at(row * pitch, "float"), part.along(-2, low), seen, filled, results)

                def finish(position: Val, mask: Val | None) -> None:
                    mixed, rest = (f.load(p.at(position, "float"), "float", f.target.lanes) for p in (results, skipped))
                    here = [cursor.along(-2, row).along(-1, column + position) for cursor in sink]
                    evaluate(frame, self.formula, here, f.select(seen > 0, mixed, 0) + rest, mask)

                frame.vectors(0, filled, finish)

    def _sum_rows(self, first: Operand, end: Val, columns: Val, term: Callable[[Val], tuple[Val, Cursor]]) -> list[Val]:
        """The first `columns` of a weighted sum of rows, in vectors. `term` gives each number's weight and row."""
        f, lanes = end.f, self.mixing.lanes
        starts = range(0, self.mixing.width, lanes)
        totals = [Variable(f.constant(0, "float", lanes)) for _ in starts]
        is_whole = columns >= self.mixing.width
        for masked in (False, True):  # AVX2 has no masked loads of 16 bits.
            masks = [f.first_lanes(columns - start, lanes) if masked else None for start in starts]
            with f.when(~is_whole if masked else is_whole), f.loop(first, end) as number:
                weight, row = term(number)
                for start, mask, total in zip(starts, masks, totals, strict=True):
                    total.set(f.math("fma", weight, _floats(row.along(-1, start), mask), total.get()))
        return [total.get() for total in totals]

    def _mix_skipped(self, values: Cursor, edges: tuple[Val, Val, Val], columns: Val, results: Val) -> None:
        """Zero times the values outside the band, so that one that is not finite spoils the sum as it should."""
        f, (low, high, count) = results.f, edges

        def term(number: Val) -> tuple[Val, Cursor]:
            return f.constant(0, "float"), values.along(-2, f.select(number < low, 0, high - low) + number)

        for vector, total in enumerate(self._sum_rows(0, count - (high - low), columns, term)):
            f.store(results.at(vector * self.mixing.lanes, "float"), total)

    def _mix_in_place(self, weights: Val, values: Cursor, length: Val, columns: Val, results: Val) -> None:
        f, lanes = weights.f, self.mixing.lanes

        def term(key: Val) -> tuple[Val, Cursor]:
            return f.load(weights.at(key, "float"), "float"), values.along(-2, key)

        carry = Carry(f, 1, self.mixing.width)
        with f.loop(0, length, _PASS_STEPS) as first:
            number, end = first // _PASS_STEPS, f.at_most(first + _PASS_STEPS, length)
            for vector, total in enumerate(self._sum_rows(first, end, columns, term)):
                place = results.at(vector * lanes, "float")
                f.store(place, total + f.select(resumes(number), f.load(place, "float", lanes), 0))
            carry.after_pass(number, end >= length, results, 0, 0, 1)


def _floats(cursor: Cursor, mask: Val | None) -> Val:
    return convert(cursor.load(mask), cursor.access.dtype, "float32")


def _dots(frame: Frame, query: Val, keys: Cursor, values: Cursor, first: Val, end: Val, depth: Val) -> Val:
    """A vector of scores, for the keys from `first` on. Meanwhile later keys are fetched, and these keys' values."""
    f, lanes = frame.f, frame.f.target.lanes
    partial = f.stack("float", lanes * lanes)
    with f.loop(0, lanes, _KEYS_AT_ONCE) as lane:
        numbers = [f.at_most(first + lane + number, end - 1) for number in range(_KEYS_AT_ONCE)]
        totals = [Variable(f.constant(0, "float", lanes)) for _ in numbers]

        def accumulate(position: Val, mask: Val | None) -> None:
            part = f.load(query.at(position, "float"), "float", lanes, mask)
            for number, total in zip(numbers, totals, strict=True):
                key = keys.along(-2, number).along(-1, position)
                f.prefetch(key.along(-2, _KEYS_AHEAD).pointer, level=1)
                f.prefetch(values.along(-2, number).moved(position).pointer, level=2)
                total.set(f.math("fma", part, _floats(key, mask), total.get()))

        frame.vectors(0, depth, accumulate)
        for number, total in enumerate(totals):
            f.store(partial.at((lane + number) * lanes, "float"), total.get())
    return fold_each([f.load(partial.at(lane * lanes, "float"), "float", lanes) for lane in range(lanes)], Val.__add__)


def _multiply(
    micro: Micro, routine: Val, left: Val, pitch: Val, rows: Val, steps: Val, panel: Val, sums: Val, sums_pitch: Val
) -> None:
    """A block of evenly spaced rows times one panel."""
    f = routine.f
    offsets = micro.even_offsets(pitch)
    pace = micro.step_bytes * micro.rows // _BLOCK_ROWS
    carry = Carry(f, _BLOCK_ROWS, micro.width)
    with f.loop(0, steps, _PASS_STEPS) as step:
        part, length = panel.at(step * micro.step_bytes), f.at_most(steps - step, _PASS_STEPS)
        with f.loop(0, rows, micro.rows) as row:
            call_micro(
                routine,
                rows=f.at_most(rows - row, micro.rows),
                left=left.at(row * pitch + step, "float"),
                row_offsets=offsets,
                tap_offsets=offsets,  # Its first entry is zero.
                taps=f.constant(1),
                steps=length,
                panel=part,
                tile=sums.at(row * sums_pitch, "float"),
                tile_stride=sums_pitch,
                resumes=resumes(step // _PASS_STEPS),
                ahead=part.at(length * (row // micro.rows * pace + micro.step_bytes)),
                pace=f.constant(pace),
            )
        carry.after_pass(step // _PASS_STEPS, step + length >= steps, sums, sums_pitch, 0, rows)


def launch_attention(
    commands: CpuCommands,
    queries: View,
    factor: View,
    keys: View,
    weights: Sink,
    values: View,
    reach: Reach,
    sink: Sink,
) -> None:
    """Compute `weights`(queries * factor @ keys) @ values. Keys and values broadcast over the batch axes.

    `weights` turns the "given" scores, [batch..., queries, keys], into weights. Its `out` only tells their shape.
    """
    *batch, query_count, key_count = weights.out.shape
    rank, depth = len(batch), queries.shape[-1]
    by_key = [keys.permuted([*range(keys.rank - 2), -1, -2]), values]
    readable = all(view.buffer is not None and view.is_dense_along(-1) for view in by_key)
    excess = larger(query_count - _FEW_QUERIES, depth - _DEEPEST_IN_PLACE)
    packed = smaller(larger(excess, 0), 1) if readable else 1
    before, after = (min(n, _UNBOUNDED) if readable and n >= 0 else _UNBOUNDED for n in (reach.before, reach.after))
    scoring, mixing = (micro_for(commands, view) for view in (keys, values))
    with commands.only_if(packed):
        panels = [pack_at_run_time(commands, micro, view) for micro, view in ((scoring, keys), (mixing, values))]
    factors = [*by_key, *(view.with_axes(view.rank, (1, 1), (0, 0), count=0) for view in panels)]
    factors = [view.broadcast((*batch, *view.shape[-2:])) for view in factors]
    inputs = (
        *(Access(view.dtype.name, Lanes.DENSE) for view in (queries, *factors)),
        *(Access("int64", Lanes.SAME, view.buffer is not None) for view in (reach.counts, reach.first)),
    )
    edges = [view.broadcast((*batch, 1, 1)) for view in (reach.counts, reach.first)]
    views = coalesce([queries, *factors, *edges, *weights.operands, *sink.views], 0, rank)
    batch_sizes, count = views[0].shape[:-2], len(weights.operands)
    row_formula = weights.reading_given()
    accesses = tuple(map(Access.of, views[len(inputs) :]))
    varies = [*(not same(view.strides[-1], 0) for view in weights.operands), True]
    pitch = scoring.panel_count(key_count) * scoring.width + 16  # Not a power of two, for the cache's sake.
    query_pitch = round_up(depth, 16)
    scratch = [
        *(
            commands.allocate(FLOAT32, (commands.threads, smaller(query_count, _BLOCK_ROWS), n))
            for n in (pitch, query_pitch)
        ),
        allocate_stashes(commands, RowPasses(row_formula, varies), key_count),
    ]
    blocks = ceil_div(query_count, _BLOCK_ROWS)
    commands.launch(
        Attention(
            scoring, mixing, inputs, row_formula, accesses[:count], sink.formula, accesses[count:], len(batch_sizes)
        ),
        product(batch_sizes) * blocks,
        [
            *(scoring, mixing, packed, blocks, query_count, depth, key_count, sink.out.shape[-1], pitch, query_pitch),
            *(before, after, factor),
            *(argument for view in scratch for argument in (view, view.strides[0] * view.dtype.itemsize)),
            *(*batch_sizes, *describe_views(views)),
        ],
    )
