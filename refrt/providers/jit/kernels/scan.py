"""Running sums and products along one axis."""

from dataclasses import dataclass

from refrt.compiler.ir.formula import Formula, Sink
from refrt.compiler.ir.sizes import ceil_div, product, same
from refrt.compiler.ir.views import View, coalesce
from refrt.providers.jit.codegen.builder import Variable
from refrt.providers.jit.commands import CpuCommands
from refrt.providers.jit.kernels.evaluation import apply, convert, evaluate
from refrt.providers.jit.kernels.frame import KINDS, Access, Frame, Kernel, describe_views, divide_work


@dataclass(frozen=True)
class Scan(Kernel):
    """The operands are the input and the sink's, as [outer..., scanned axis, lanes]."""

    op: str
    dtype: str
    """That of the running total."""
    exclusive: bool
    across: bool
    """Whether each lane has a total of its own. Otherwise the last axis has one element, and the code is scalar."""
    formula: Formula
    accesses: tuple[Access, ...]
    outer_rank: int

    def run_task(self, frame: Frame) -> None:
        f, lanes = frame.f, frame.f.target.lanes
        per_task, units, length, width = frame.integers(4)
        outer = frame.integers(self.outer_rank)
        cursors = frame.cursors(self.accesses, self.outer_rank + 2)
        vectors = (width + lanes - 1) // lanes
        with f.loop(*frame.share(frame.task, per_task, units)) as unit:
            column = unit % vectors * lanes
            line = [cursor.along(-1, column) for cursor in frame.locate(cursors, unit // vectors, outer)]
            mask = f.first_lanes(width - column, lanes) if self.across else None
            total = Variable(f.constant(int(self.op == "mul"), KINDS[self.dtype], lanes * self.across))
            with f.loop(0, length) as position:
                source, *sink = (cursor.along(-2, position) for cursor in line)
                before = total.get()
                total.set(
                    apply(self.op, self.dtype, before, convert(source.load(mask), source.access.dtype, self.dtype))
                )
                evaluate(frame, self.formula, sink, before if self.exclusive else total.get(), mask)


def launch_scan(
    commands: CpuCommands, source: View, sink: Sink, axis: int, *, op: str, dtype: str, exclusive: bool, reverse: bool
) -> None:
    length, others = source.shape[axis], [other for other in sink.out.order() if other != axis]
    views = [view.sliced(axis, length - 1, length, -1) if reverse else view for view in (source, *sink.views)]
    views = coalesce([view.permuted([*others, axis]) for view in views], 0, len(others))
    across = views[-1].rank > 1 and same(views[-1].strides[-2], 1)
    views = [v.permuted([*range(v.rank - 2), -1, -2]) if across else v.with_unit_axis(v.rank) for v in views]
    *outer, _, width = views[0].shape
    units = product(outer) * ceil_div(width, commands.target.lanes)
    tasks, per_task = divide_work(units, length * commands.target.lanes, commands.threads)
    kernel = Scan(op, dtype, exclusive, across, sink.formula, tuple(map(Access.of, views)), len(outer))
    commands.launch(kernel, tasks, [per_task, units, length, width, *outer, *describe_views(views)])
