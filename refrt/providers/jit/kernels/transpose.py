"""Copies four-byte elements between two layouts, a square of vectors at a time, by shuffles instead of gathers."""

from dataclasses import dataclass

from refrt.compiler.ir.sizes import ceil_div, product, same, typical
from refrt.compiler.ir.views import View, coalesce
from refrt.providers.jit.codegen.builder import Val
from refrt.providers.jit.commands import CpuCommands
from refrt.providers.jit.kernels.frame import Access, Frame, Kernel, Lanes, describe_views, divide_work

_BLOCK = 64  # Squares are taken in blocks of this side, whose lines and pages stay at hand.
_SHORTEST_SIDE = 8


@dataclass(frozen=True)
class Transpose(Kernel):
    """Over [outer..., rows, columns], the source is dense along the rows and the target along the columns."""

    outer_rank: int

    def run_task(self, frame: Frame) -> None:
        f, lanes = frame.f, frame.f.target.lanes
        per_task, blocks, down, across, rows, columns = frame.integers(6)
        outer = frame.integers(self.outer_rank)
        cursors = frame.cursors([Access("int32", Lanes.STRIDED)] * 2, self.outer_rank + 2)
        with f.loop(*frame.share(frame.task, per_task, blocks)) as block:
            source, target = frame.locate(cursors, block // (down * across), outer)
            with (
                f.loop(*frame.share(block // across % down, f.constant(_BLOCK), rows), lanes) as row,
                f.loop(*frame.share(block % across, f.constant(_BLOCK), columns), lanes) as column,
            ):
                # Past an edge, the last column is read again, and lanes are masked.
                height, width = f.first_lanes(rows - row, lanes), f.first_lanes(columns - column, lanes)
                read = [source.moved(row).along(-1, f.at_most(column + i, columns - 1)) for i in range(lanes)]
                square = _transposed([f.load(cursor.pointer, "i32", lanes, height) for cursor in read])
                for i, vector in enumerate(square):
                    with f.when(row + i < rows):
                        f.store(target.along(-2, row + i).moved(column).pointer, vector, width)


def _transposed(vectors: list[Val]) -> list[Val]:
    """Interleaving the two halves of the list, once for each bit of its length, transposes it."""
    count, half = len(vectors), len(vectors) // 2
    picks = [[start + lane // 2 + count * (lane % 2) for lane in range(count)] for start in (0, half)]
    for _ in range(count.bit_length() - 1):
        vectors = [
            a.f.shuffle(a, pick, b) for a, b in zip(vectors[:half], vectors[half:], strict=True) for pick in picks
        ]
    return vectors


def launch_transpose(commands: CpuCommands, source: View, target: View) -> bool:
    """Whether the copy is one that this kernel does well, and so was launched."""
    if source.buffer is None or source.dtype != target.dtype or source.dtype.itemsize != 4:
        return False
    views = coalesce([view.permuted(target.order()) for view in (source, target)])
    shape, last = views[0].shape, views[0].rank - 1
    dense = [axis for axis in range(last) if same(views[0].strides[axis], 1)]
    if not dense or not same(views[1].strides[last], 1) or same(views[0].strides[last], 0):
        return False
    rows, columns = shape[dense[-1]], shape[last]
    if min(typical(rows), typical(columns)) < _SHORTEST_SIDE:
        return False
    others = [axis for axis in range(last) if axis != dense[-1]]
    outer = [shape[axis] for axis in others]
    down, across = ceil_div(rows, _BLOCK), ceil_div(columns, _BLOCK)
    blocks = product(outer) * down * across
    tasks, per_task = divide_work(blocks, _BLOCK * _BLOCK, commands.threads)
    described = describe_views([view.permuted([*others, dense[-1], last]) for view in views])
    commands.launch(Transpose(len(outer)), tasks, [per_task, blocks, down, across, rows, columns, *outer, *described])
    return True
