"""Writes updates at indices that come from data. One task does it in order, so the last of equal indices wins."""

from collections.abc import Sequence
from dataclasses import dataclass

from refrt.compiler.ir.sizes import Dim, product, same
from refrt.compiler.ir.views import View, coalesce
from refrt.providers.jit.codegen.builder import Val
from refrt.providers.jit.commands import CpuCommands
from refrt.providers.jit.kernels.evaluation import apply, convert
from refrt.providers.jit.kernels.frame import Access, Frame, Kernel, Status, describe_views


@dataclass(frozen=True)
class Scatter(Kernel):
    """The operands are the indices, the updates and the target. The indices are the same along the last axis."""

    op: str | None
    """What combines an update with the present value, if it does not replace it."""
    accesses: tuple[Access, ...]
    outer_rank: int

    def run_task(self, frame: Frame) -> None:
        f = frame.f
        count, length = frame.integers(2)
        axes = [frame.integers(2) for _ in self.accesses[:-2]]
        outer = frame.integers(self.outer_rank)
        cursors = frame.cursors(self.accesses, self.outer_rank + 1)
        with frame.walk(cursors, f.constant(0), count, outer) as (_, (*indices, updates, target)):
            inside = f.constant(1, "i1")
            for cursor, (size, stride) in zip(indices, axes, strict=True):
                index = cursor.load()
                index = f.select(index < 0, index + size, index)
                inside, target = inside & index.is_within(size), target.moved(index * stride)
            frame.report(~inside, Status.UNUSUAL)

            def write(position: Val, mask: Val | None) -> None:
                place = target.along(-1, position)
                value = convert(updates.along(-1, position).load(mask), updates.access.dtype, place.access.dtype)
                place.store(apply(self.op, place.access.dtype, place.load(mask), value) if self.op else value, mask)

            with f.when(inside):
                frame.vectors(0, length, write)


def launch_scatter(
    commands: CpuCommands,
    indices: Sequence[View],
    axes: Sequence[tuple[Dim, Dim]],
    updates: View,
    target: View,
    op: str | None,
) -> None:
    """All views have the updates' shape. Each of the int64 `indices` moves `target` along an axis: (size, stride)."""
    views = coalesce([*indices, updates, target])
    # Lanes may be written together only if the indices are the same in all of them, and their places differ.
    moves = [bool(view.rank) and not same(view.strides[-1], 0) for view in views]
    if any(moves[:-2]) or not moves[-1]:
        views = [view.with_unit_axis(view.rank) for view in views]
    *outer, length = views[0].shape
    kernel = Scatter(op, tuple(map(Access.of, views)), len(outer))
    steps = [number for axis in axes for number in axis]
    commands.launch(kernel, 1, [product(outer), length, *steps, *outer, *describe_views(views)])
