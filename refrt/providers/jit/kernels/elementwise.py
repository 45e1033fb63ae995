"""The kernels that only evaluate a formula: element by element, or row by row if it has reductions."""

from dataclasses import dataclass

from refrt.compiler.ir.formula import ELEMENTARY, Formula, FormulaTerm, Sink
from refrt.compiler.ir.sizes import Dim, ceil_div, larger, product, round_up, same, typical
from refrt.compiler.ir.views import View, coalesce
from refrt.providers.jit.codegen.builder import Val
from refrt.providers.jit.commands import CpuCommands
from refrt.providers.jit.kernels.evaluation import Evaluation
from refrt.providers.jit.kernels.frame import Access, Frame, Kernel, describe_views, divide_work
from refrt.providers.jit.kernels.rows import STASH_BYTES, Row, RowPasses
from refrt.providers.jit.kernels.transpose import launch_transpose
from refrt.values.dtypes import UINT8

_CHUNK = 4096  # Long rows are shared among tasks in pieces of this many elements.


@dataclass(frozen=True)
class Elementwise(Kernel):
    formula: Formula
    accesses: tuple[Access, ...]
    rank: int

    def run_task(self, frame: Frame) -> None:
        per_task, units, chunks, length = frame.integers(4)
        outer = frame.integers(self.rank - 1)
        cursors = frame.cursors(self.accesses, self.rank)
        start, stop = frame.share(frame.task, per_task, units)
        with frame.walk(cursors, start // chunks, (stop + chunks - 1) // chunks, outer) as (row, at_row):

            def compute(position: Val, mask: Val | None) -> None:
                here = [cursor.along(-1, position) for cursor in at_row]
                here[-1].store(Evaluation(frame, self.formula, here, mask)[len(self.formula) - 1], mask)

            first, end = ((edge - row * chunks) * _CHUNK for edge in (start, stop))
            frame.vectors(frame.f.at_least(first, 0), frame.f.at_most(end, length), compute)


def launch_elementwise(commands: CpuCommands, sink: Sink) -> None:
    order = sink.out.order()
    views = coalesce([view.permuted(order) for view in sink.views])
    if views[0].rank == 0:
        views = [view.with_unit_axis(0) for view in views]
    elif views[0].rank > 1 and typical(views[0].shape[-1]) <= min(4, typical(views[0].shape[-2]) // 4):
        # Vectors along three colours would be nearly empty.
        views = [view.permuted([*range(view.rank - 2), -1, -2]) for view in views]
    *outer, length = views[0].shape
    chunks = larger(ceil_div(length, _CHUNK), 1)
    units = product(outer) * chunks
    tasks, per_task = divide_work(units, length // chunks * _weight(sink.formula), commands.threads)
    kernel = Elementwise(sink.formula, tuple(map(Access.of, views)), views[0].rank)
    commands.launch(kernel, tasks, [per_task, units, chunks, length, *outer, *describe_views(views)])


def launch_copy(commands: CpuCommands, source: View, target: View) -> None:
    """It casts to the target's type."""
    if not launch_transpose(commands, source, target):
        cast = [FormulaTerm("cast", target.dtype.name, (0,))] * (source.dtype != target.dtype)
        launch_elementwise(commands, Sink((FormulaTerm("load", source.dtype.name), *cast), (source,), target))


def _weight(formula: Formula) -> int:
    """Roughly how much more than a copy the formula costs."""
    return 1 + len(formula) // 6 + 2 * sum(term.op in ELEMENTARY for term in formula)


@dataclass(frozen=True)
class Rowwise(Kernel):
    formula: Formula
    accesses: tuple[Access, ...]
    varies: tuple[bool, ...]
    outer_rank: int
    across: bool

    def run_task(self, frame: Frame) -> None:
        f, passes = frame.f, RowPasses(self.formula, self.varies)
        per_task, units, length, width = frame.integers(4)
        scratch = frame.pointer().at(frame.thread * frame.integer())
        outer = frame.integers(self.outer_rank)
        cursors = frame.cursors(self.accesses, self.outer_rank + 1 + self.across)
        start, stop = frame.share(frame.task, per_task, units)
        if not self.across:
            with frame.walk(cursors, start, stop, outer) as (_, at_row):
                Row(frame, passes, at_row, length, scratch).emit()
            return
        lanes = f.target.lanes
        vectors = (width + lanes - 1) // lanes
        with f.loop(start, stop) as unit:
            column = unit % vectors * lanes
            here = [cursor.along(-1, column) for cursor in frame.locate(cursors, unit // vectors, outer)]
            Row(frame, passes, here, length, scratch, across=True, mask=f.first_lanes(width - column, lanes)).emit()


def launch_rowwise(commands: CpuCommands, sink: Sink, axis: int) -> None:
    """The views have the shape before any reduction; `out` has stride 0 along `axis` if the result is a reduced one."""
    full = [view for view in sink.operands if not same(view.strides[axis], 0)]
    leader = max(
        full or [sink.out],
        key=lambda view: (sum(not same(stride, 0) for stride in view.strides), not view.is_dense_along(axis)),
    )
    others = [other for other in leader.order() if other != axis]
    views = coalesce([view.permuted([*others, axis]) for view in sink.views], 0, len(others))
    leader = views[sink.views.index(leader)]
    across = leader.rank > 1 and _goes_across(leader, commands.target.lanes)
    varies = tuple(not same(view.strides[-1], 0) for view in views)
    length, lanes = leader.shape[-1], commands.target.lanes
    width: Dim = leader.shape[-2] if across else 1
    outer = leader.shape[: -1 - across]
    if across:
        views = [view.permuted([*range(len(outer)), -1, -2]) for view in views]
    units = product(outer) * ceil_div(width, lanes)
    elements = length * lanes if across else length
    tasks, per_task = divide_work(units, elements * _weight(sink.formula), commands.threads)
    scratch = allocate_stashes(commands, RowPasses(sink.formula, varies), elements)
    kernel = Rowwise(sink.formula, tuple(map(Access.of, views)), varies, len(outer), across)
    arguments = [per_task, units, length, width, scratch, scratch.strides[0], *outer, *describe_views(views)]
    commands.launch(kernel, tasks, arguments)


def _goes_across(leader: View, lanes: int) -> bool:
    """Whether to give each lane a row of its own. For many rows of a few classes, that pays even with a stride."""
    is_short = 2 * typical(leader.shape[-1]) <= lanes <= typical(leader.shape[-2])
    return is_short or (not leader.is_dense_along(-1) and leader.is_dense_along(-2))


def allocate_stashes(commands: CpuCommands, passes: RowPasses, elements: Dim) -> View:
    """Bytes, in one row for each thread."""
    room = round_up(elements, 16) * (STASH_BYTES * len(passes.stashes))
    return commands.allocate(UINT8, (commands.threads, room))
