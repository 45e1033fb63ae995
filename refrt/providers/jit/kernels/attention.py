"""Product, row formula and product in one kernel, so that attention scores never leave the cache.

A decoding step has a query or two and many keys. Packing those would cost more than the products, so the kernel then
reads keys and values where they lie. It chooses in each run, so that one trace serves a prompt and the steps after it.
"""

from dataclasses import dataclass

from refrt.compiler.ir.formula import Formula, Sink
from refrt.compiler.ir.sizes import ceil_div, larger, product, same, smaller
from refrt.compiler.ir.views import View, coalesce
from refrt.providers.jit.codegen.builder import Val, Variable
from refrt.providers.jit.commands import CpuCommands
from refrt.providers.jit.kernels.carry import Carry, resumes
from refrt.providers.jit.kernels.elementwise import allocate_stashes
from refrt.providers.jit.kernels.evaluation import evaluate
from refrt.providers.jit.kernels.frame import Access, Cursor, Frame, Kernel, Lanes, describe_views
from refrt.providers.jit.kernels.micro import Micro, call_micro
from refrt.providers.jit.kernels.product import micro_for, pack_at_run_time
from refrt.providers.jit.kernels.rows import Row, RowPasses, fold_lanes
from refrt.values.dtypes import FLOAT32

_BLOCK_ROWS = 48
_PASS_STEPS = 128
_FEW_QUERIES = 2
_DEEPEST_IN_PLACE = 2048  # A score in place is one float32 sum in each lane.
_DENSE = Access("float32", Lanes.DENSE)


@dataclass(frozen=True)
class Attention(Kernel):
    """The operands are the queries, the keys and values, their panels, the row formula's, and the sink's."""

    scoring: Micro
    mixing: Micro
    row_formula: Formula
    """Its last operand is the row of scores."""
    row_accesses: tuple[Access, ...]
    formula: Formula
    accesses: tuple[Access, ...]
    batch_rank: int

    def run_task(self, frame: Frame) -> None:
        f = frame.f
        score, mix = frame.routine(), frame.routine()
        packed, blocks, queries, depth, length, columns, pitch = frame.integers(7)
        scores = frame.pointer().at(frame.thread * frame.integer(), "float")
        stashes = frame.pointer().at(frame.thread * frame.integer())
        batch_sizes = frame.integers(self.batch_rank)
        cursors = frame.cursors((_DENSE,) * 5 + self.row_accesses + self.accesses, self.batch_rank + 2)
        first, end = frame.share(frame.task % blocks, f.constant(_BLOCK_ROWS), queries)
        query, keys, values, key_panels, value_panels, *rest = frame.locate(cursors, frame.task // blocks, batch_sizes)
        query, *rest = (cursor.along(-2, first) for cursor in (query, *rest))
        operands, sink = rest[: len(self.row_accesses)], rest[len(self.row_accesses) :]
        rows = end - first

        with f.when(packed > 0), f.loop(0, length, self.scoring.width) as key:
            panel, tile = key_panels.pointer.at(key * depth, "float"), scores.at(key, "float")
            _multiply(self.scoring, score, query.pointer, query.strides[-2], rows, depth, panel, tile, pitch)
        with f.when(packed.equals(0)), f.loop(0, rows) as row, f.loop(0, length) as key:
            f.store(
                scores.at(row * pitch + key, "float"), _dot(frame, query.along(-2, row), keys.along(-2, key), depth)
            )

        varies = [access.lanes is not Lanes.SAME for access in (*self.row_accesses, _DENSE)]
        with f.loop(0, rows) as row:
            line = Cursor(_DENSE, scores, (pitch,), row * pitch)
            here = [cursor.along(-2, row) for cursor in operands]
            Row(frame, RowPasses(self.row_formula, varies), [*here, line, line], length, stashes).emit()

        width = self.mixing.width
        sums = f.stack("float", _BLOCK_ROWS * width)
        with f.loop(0, columns, width) as column:
            count = f.at_most(columns - column, width)
            with f.when(packed > 0):
                panel = value_panels.pointer.at(column * length, "float")
                _multiply(self.mixing, mix, scores, pitch, rows, length, panel, sums, f.constant(width))
            with f.loop(0, rows) as row:
                results = sums.at(row * width, "float")
                with f.when(packed.equals(0)):
                    self._mix_in_place(
                        scores.at(row * pitch, "float"), values.along(-1, column), length, count, results
                    )

                def finish(position: Val, mask: Val | None) -> None:
                    given = f.load(results.at(position, "float"), "float", f.target.lanes)
                    here = [cursor.along(-2, row).along(-1, column + position) for cursor in sink]
                    evaluate(frame, self.formula, here, given, mask)

                frame.vectors(0, count, finish)

    def _mix_in_place(self, weights: Val, values: Cursor, length: Val, count: Val, results: Val) -> None:
        """The weighted sum of the values' first `count` columns."""
        f, lanes = weights.f, self.mixing.lanes
        starts = range(0, self.mixing.width, lanes)
        masks = [f.first_lanes(count - start, lanes) for start in starts]
        carry = Carry(f, 1, self.mixing.width)
        with f.loop(0, length, _PASS_STEPS) as first:
            number, end = first // _PASS_STEPS, f.at_most(first + _PASS_STEPS, length)
            totals = [Variable(f.constant(0, "float", lanes)) for _ in starts]
            with f.loop(first, end) as key:
                weight = f.load(weights.at(key, "float"), "float")
                for start, mask, total in zip(starts, masks, totals, strict=True):
                    total.set(f.math("fma", weight, values.along(-2, key).along(-1, start).load(mask), total.get()))
            for start, total in zip(starts, totals, strict=True):
                place = results.at(start, "float")
                f.store(place, total.get() + f.select(resumes(number), f.load(place, "float", lanes), 0))
            carry.after_pass(number, end >= length, results, 0, 0, 1)


def _dot(frame: Frame, a: Cursor, b: Cursor, length: Val) -> Val:
    f = frame.f
    total = Variable(f.constant(0, "float", f.target.lanes))

    def accumulate(position: Val, mask: Val | None) -> None:
        total.set(f.math("fma", a.along(-1, position).load(mask), b.along(-1, position).load(mask), total.get()))

    frame.vectors(0, length, accumulate)
    return fold_lanes(total.get(), Val.__add__)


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


def launch_attention(commands: CpuCommands, queries: View, keys: View, weights: Sink, values: View, sink: Sink) -> None:
    """Compute `weights`(queries @ keys) @ values. Keys and values broadcast over the batch axes.

    `weights` turns the "given" scores, [batch..., queries, keys], into weights. Its `out` only tells their shape.
    """
    *batch, query_count, key_count = weights.out.shape
    rank = len(batch)
    by_key = [keys.permuted([*range(keys.rank - 2), -1, -2]), values]
    readable = all(view.buffer is not None and view.dtype == FLOAT32 and view.is_dense_along(-1) for view in by_key)
    excess = larger(query_count - _FEW_QUERIES, queries.shape[-1] - _DEEPEST_IN_PLACE)
    packed = smaller(larger(excess, 0), 1) if readable else 1
    scoring, mixing = (micro_for(commands, view) for view in (keys, values))
    with commands.only_if(packed):
        panels = [pack_at_run_time(commands, micro, view) for micro, view in ((scoring, keys), (mixing, values))]
    factors = [*by_key, *(view.with_axes(view.rank, (1, 1), (0, 0), count=0) for view in panels)]
    factors = [view.broadcast((*batch, *view.shape[-2:])) for view in factors]
    queries, *views = coalesce([queries, *factors, *weights.operands, *sink.views], 0, rank)
    batch_sizes, count = queries.shape[:-2], len(weights.operands)
    row_formula = weights.reading_given()
    accesses = tuple(map(Access.of, views[len(factors) :]))
    varies = [*(not same(view.strides[-1], 0) for view in weights.operands), True]
    pitch = scoring.panel_count(key_count) * scoring.width + 16  # Not a power of two, for the cache's sake.
    scores = commands.allocate(FLOAT32, (commands.threads, smaller(query_count, _BLOCK_ROWS), pitch))
    stashes = allocate_stashes(commands, RowPasses(row_formula, varies), key_count)
    blocks = ceil_div(query_count, _BLOCK_ROWS)
    commands.launch(
        Attention(scoring, mixing, row_formula, accesses[:count], sink.formula, accesses[count:], len(batch_sizes)),
        product(batch_sizes) * blocks,
        [
            *(scoring, mixing, packed, blocks, query_count, queries.shape[-1], key_count, sink.out.shape[-1], pitch),
            *(scores, scores.strides[0], stashes, stashes.strides[0], *batch_sizes, *describe_views([queries, *views])),
        ],
    )
