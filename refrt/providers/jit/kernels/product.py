"""Matrix products and convolutions: blocks of rows times packed panels, with a formula applied to each tile."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from refrt.compiler.ir.formula import ELEMENTARY, Formula, FormulaTerm, Sink, varying
from refrt.compiler.ir.sizes import Dim, ceil_div, larger, product, round_up, same, smaller
from refrt.compiler.ir.views import View, coalesce
from refrt.providers.jit.codegen.builder import KIND_BYTES, Val, Variable
from refrt.providers.jit.commands import ALIGNMENT, CpuCommands
from refrt.providers.jit.kernels.byte_panels import add_excess
from refrt.providers.jit.kernels.carry import LONGEST_PASS, PASSES_A_ROUND, Carry, resumes
from refrt.providers.jit.kernels.elementwise import launch_copy, launch_elementwise
from refrt.providers.jit.kernels.evaluation import Epilogue
from refrt.providers.jit.kernels.frame import Access, Cursor, Frame, Kernel, Lanes, describe_views
from refrt.providers.jit.kernels.micro import Arithmetic, Micro, call_micro

_MAX_ROWS = 264  # In one task. Their sums lie on the stack.
_ROWS_FOR_SMALL_WEIGHTS = 48
_SMALL_WEIGHTS = 160 << 10  # Weights that stay in the second level of cache from one block of rows to the next.
_PASS_BYTES = 32 << 10  # Of a panel, for all tiles of a block before the next part is read.
_SMALLEST_TASK = 1 << 17  # In multiplications.


@dataclass(frozen=True)
class Product(Kernel):
    """The operands are the left one, the panels, those of the formula, and the output."""

    micro: Micro
    formula: Formula
    accesses: tuple[Access, ...]
    varies: tuple[bool, ...]
    """For the formula's operands and the output, whether each changes from row to row."""
    batch_rank: int
    row_rank: int
    span: int
    """The lanes of the formula's vectors."""
    ragged: bool
    """Whether the columns may end within a vector."""
    carries: bool
    """Whether the sums are floats, and may take more than one round of passes."""

    def run_task(self, frame: Frame) -> None:
        f, micro = frame.f, self.micro
        routine = frame.routine()
        row_blocks, block_rows, rows, panel_blocks, block_panels, panels, columns = frame.integers(7)
        taps, steps, pass_taps, pass_steps = frame.integers(4)
        batch_sizes, row_sizes = frame.integers(self.batch_rank), frame.integers(self.row_rank)
        cursors = frame.cursors(self.accesses, self.batch_rank + self.row_rank + 1)
        block = frame.task // panel_blocks
        left, right, *sink = frame.locate(cursors, block // row_blocks, batch_sizes)
        first_row, end_row = frame.share(block % row_blocks, block_rows, rows)
        count = end_row - first_row
        # Rows may lie anywhere, so each operand that they differ in gets a table of their offsets.
        left_table = f.stack("i64", _MAX_ROWS)
        tables = {index: f.stack("i64", _MAX_ROWS) for index, varies in enumerate(self.varies) if varies}
        origins = [replace(cursor, offset=f.constant(0)) for cursor in (*sink, left)]
        with frame.walk(origins, first_row, end_row, row_sizes, self.batch_rank) as (row, at_row):
            f.store(left_table.at(row - first_row, "i64"), at_row[-1].offset * micro.arithmetic.left.itemsize)
            for index, table in tables.items():
                f.store(table.at(row - first_row, "i64"), at_row[index].offset)

        def at(row: Val, column: Val) -> list[Cursor]:
            shifts = {index: f.load(table.at(row, "i64"), "i64") for index, table in tables.items()}
            return [cursor.moved(shifts.get(index, 0)).along(-1, column) for index, cursor in enumerate(sink)]

        sums = f.stack(micro.sum_kind, _MAX_ROWS * micro.width)
        carry = Carry(f, _MAX_ROWS, micro.width) if self.carries else None
        passes = Variable(f.constant(0))
        one_pass = (pass_taps >= taps) & (pass_steps >= steps)
        tiles = (count + micro.rows - 1) // micro.rows
        pace = (tiles + micro.step_bytes - 1) // tiles  # Together, the tiles fetch the part that comes next.
        with (
            f.loop(*frame.share(frame.task % panel_blocks, block_panels, panels)) as panel,
            f.loop(0, taps, pass_taps) as tap,
            f.loop(0, steps, pass_steps) as step,
        ):
            tap_count, step_count = f.at_most(taps - tap, pass_taps), f.at_most(steps - step, pass_steps)
            part = right.pointer.at(((panel * taps + tap) * steps + step) * micro.step_bytes)
            length = tap_count * step_count
            pass_number = f.select(tap + step > 0, passes.get(), 0)
            passes.set(pass_number + 1)
            with f.loop(0, tiles) as number:
                row = number * micro.rows
                tile = sums.at(f.select(one_pass, 0, row * micro.width), micro.sum_kind)
                height, column = f.at_most(count - row, micro.rows), panel * micro.width
                finishes = (tap + tap_count >= taps) & (step + step_count >= steps)
                with f.when(finishes), f.loop(row, row + height) as coming:
                    self._prefetch(at(coming, column))
                call_micro(
                    routine,
                    rows=height,
                    left=left.pointer.at(step * micro.left_step_bytes),
                    row_offsets=left_table.at(row, "i64"),
                    tap_offsets=frame.rest().at(tap, "i64"),
                    taps=tap_count,
                    steps=step_count,
                    panel=part,
                    tile=tile,
                    tile_stride=f.constant(micro.width),
                    resumes=resumes(pass_number) if carry else pass_number > 0,
                    ahead=part.at(length * (pace * number + micro.step_bytes)),
                    pace=pace,
                )
                if carry:
                    carry.after_pass(pass_number, finishes, sums, micro.width, row, row + height)
                with f.when(finishes):
                    if micro.arithmetic is Arithmetic.BYTES:
                        add_excess(
                            micro,
                            right.pointer.at(panels * taps * steps * micro.step_bytes),
                            panel,
                            rows=height,
                            left=left.pointer,
                            row_offsets=left_table.at(row, "i64"),
                            tap_offsets=frame.rest(),
                            tile=tile,
                        )
                    self._finish_tile(
                        frame, at, tile, (row, column), (height, f.at_most(columns - column, micro.width))
                    )

    def _prefetch(self, sink: Sequence[Cursor]) -> None:
        """What the formula will read and write for one row, so that it arrives while the tile is multiplied."""
        for cursor, varies in zip(sink, self.varies, strict=True):
            if varies and cursor.access.in_memory and cursor.access.lanes is Lanes.DENSE:
                for distance in range(0, self.micro.width * KIND_BYTES[cursor.kind], ALIGNMENT):
                    cursor.base.f.prefetch(cursor.pointer.at(distance), level=1)

    def _finish_tile(
        self,
        frame: Frame,
        at: Callable[[Val, Val], list[Cursor]],
        tile: Val,
        corner: tuple[Val, Val],
        size: tuple[Val, Val],
    ) -> None:
        f, micro, (top, left), (height, width) = frame.f, self.micro, corner, size

        def finish(position: Val, mask: Val | None) -> None:
            epilogue = Epilogue(frame, self.formula, self.varies, at(top, left + position), mask)
            with f.loop(0, height) as row:
                sums = f.load(tile.at(row * micro.width + position, micro.sum_kind), micro.sum_kind, self.span)
                epilogue.finish(at(top + row, left + position), sums)

        with f.vectors_of(self.span):
            frame.vectors(0, width, finish, self.ragged)


def launch_product(
    commands: CpuCommands,
    micro: Micro,
    left: View,
    panels: View,
    sink: Sink,
    batch_rank: int,
    taps: Sequence[Dim] = (0,),
    times: Dim = 1,
) -> None:
    """Multiply `left`, [batch..., rows..., inner], by `panels`, [batch...], into [batch..., rows..., columns].

    `left` is dense along its last axis, which it repeats at each of the offsets `taps`. An element of `panels` is the
    start of one packed matrix. `times` is 1, or 0 for the sizes that another command serves.
    """
    *_, inner = left.shape
    *shape, columns = sink.out.shape
    row_rank = len(shape) - batch_rank
    everywhere = panels.with_axes(batch_rank, (*shape[batch_rank:], 1), (0,) * (row_rank + 1), count=0)
    views = coalesce([left, everywhere, *sink.views], batch_rank, len(shape))
    row_rank = views[0].rank - 1 - batch_rank
    views = coalesce(views, 0, batch_rank)
    batch_rank = views[0].rank - 1 - row_rank
    batch_sizes, row_sizes = views[0].shape[:batch_rank], views[0].shape[batch_rank:-1]
    batches, rows, panel_count = product(batch_sizes), product(row_sizes), micro.panel_count(columns)
    steps = ceil_div(inner, micro.step)
    row_blocks, block_rows, block_panels = _blocks(
        commands.threads, micro, batches, rows, panel_count, steps * len(taps)
    )
    panel_blocks = ceil_div(panel_count, block_panels)
    most_steps = min(_PASS_BYTES // micro.step_bytes, LONGEST_PASS)
    pass_steps = round_up(ceil_div(steps, larger((steps + most_steps // 2) // most_steps, 1)), micro.grain)
    pass_taps = larger(most_steps // steps, 1)
    passes = ceil_div(len(taps), pass_taps) * ceil_div(steps, pass_steps)
    carries = micro.sum_kind == "float" and (not isinstance(passes, int) or passes > PASSES_A_ROUND)
    ragged = not isinstance(columns, int) or columns % micro.lanes != 0
    accesses = (*(Access(view.dtype.name, Lanes.DENSE) for view in views[:2]), *map(Access.of, views[2:]))
    commands.launch(
        Product(
            micro.outline,
            sink.formula,
            accesses,
            varying(views[2:], range(batch_rank, batch_rank + row_rank)),
            batch_rank,
            row_rank,
            _span(micro, sink, accesses[2:]),
            ragged,
            carries,
        ),
        times * batches * row_blocks * panel_blocks,
        [
            *(micro, row_blocks, block_rows, rows, panel_blocks, block_panels, panel_count, columns),
            *(len(taps), steps, pass_taps, pass_steps, *batch_sizes, *row_sizes),
            *describe_views(views),
            *(tap * left.dtype.itemsize for tap in taps),
        ],
    )


def _span(micro: Micro, sink: Sink, accesses: Sequence[Access]) -> int:
    """A narrow tile is finished a whole row at a time, which halves the cost of the loop and of narrowing."""
    is_short = all(term.op not in (*ELEMENTARY, "take") for term in sink.formula)
    is_dense = all(access.lanes is not Lanes.STRIDED for access in accesses)
    is_whole = micro.vectors == 2 and same(sink.out.shape[-1] % micro.width, 0)
    return micro.width if is_short and is_dense and is_whole else micro.lanes


def _blocks(threads: int, micro: Micro, batches: Dim, rows: Dim, panels: Dim, steps: Dim) -> tuple[Dim, Dim, Dim]:
    """How many blocks of rows there are, and how many rows and panels one task takes."""
    weights = steps * panels * micro.step_bytes
    small = isinstance(weights, int) and weights <= _SMALL_WEIGHTS
    # Large weights are best read once: each task then takes all the rows that it can, and few panels.
    blocks = ceil_div(rows, _ROWS_FOR_SMALL_WEIGHTS if small else _MAX_ROWS)
    work = batches * rows * steps * panels * micro.width * micro.step_cost
    wanted = smaller(work // _SMALLEST_TASK + 1, 3 * threads) if threads > 1 else 1
    blocks = larger(blocks, ceil_div(wanted, batches * panels))
    block_rows = round_up(ceil_div(rows, blocks), micro.rows)
    blocks = ceil_div(rows, block_rows)
    fewest = 1 if not small else ceil_div(panels, ceil_div(wanted, batches * blocks))
    panel_work = block_rows * steps * micro.width * micro.step_cost
    return blocks, block_rows, smaller(larger(fewest, _SMALLEST_TASK // panel_work), panels)


def micro_for(commands: CpuCommands, right: View) -> Micro:
    """For a right operand that is packed at run time."""
    columns = right.shape[-1]
    return Micro.choose(commands.target, Arithmetic.FLOAT, columns if isinstance(columns, int) else None)


def pack_at_run_time(commands: CpuCommands, micro: Micro, right: View) -> View:
    """Pack a float [batch..., inner, columns] in every run, and give the starts of its matrices as [batch...]."""
    *batch, inner, columns = right.shape
    count, rank = micro.panel_count(columns), len(batch)
    packed = commands.allocate(micro.arithmetic.right, (*batch, count, inner, micro.width))
    by_column = packed.permuted([*range(rank), rank + 1, rank, rank + 2])
    whole = count - 1
    last = by_column.sliced(rank + 1, whole, 1).permuted([*range(rank + 1), rank + 2])
    rest = columns - whole * micro.width
    if not isinstance(rest, int) or rest < micro.width:  # Stale bits could be denormal numbers, which are slow.
        zeros = Sink(
            (FormulaTerm("number", packed.dtype.name, detail="0"),), (), last.sliced(rank + 1, rest, micro.width - rest)
        )
        launch_elementwise(commands, zeros)
    launch_copy(commands, right.sliced(rank + 1, whole * micro.width, rest), last.sliced(rank + 1, 0, rest))
    if not isinstance(whole, int) or whole:
        launch_copy(commands, right.split(rank + 1, whole, micro.width), by_column.sliced(rank + 1, 0, whole))
    return packed.permuted(range(rank))
