"""Formulas without reductions, and copies."""

from collections.abc import Sequence

from refrt.compiler.commands import CommandList
from refrt.compiler.ir.formula import FormulaTerm, Sink
from refrt.compiler.ir.sizes import ceil_div, product, same, typical
from refrt.compiler.ir.views import View, coalesce
from refrt.providers.cuda.kernels.formulas import Evaluation, store
from refrt.providers.cuda.kernels.writer import THREADS, Writer, c_type, unrolled, width_along

_TILE = 32
_SHORTEST_TILED = 16
_MOST_TILES = 4


def launch_copy(commands: CommandList, source: View, target: View) -> None:
    launch_elementwise(commands, Sink((FormulaTerm("load", source.dtype.name),), (source,), target), "copy")


def launch_elementwise(commands: CommandList, sink: Sink, kind: str = "elementwise") -> None:
    """Threads follow the order of the result. An operand in another order passes through tiles in shared memory."""
    order = sink.out.order()
    sink = with_views(sink, coalesce([view.permuted(order) for view in sink.views]))
    sink = sink if sink.out.rank else sink.mapped(lambda view: view.with_unit_axis(0))
    crossing = _crossing_operands(sink)
    if crossing:
        axis = next(iter(crossing.values()))
        axes = [*(other for other in range(sink.out.rank - 1) if other != axis), axis, sink.out.rank - 1]
        tiled = [position for position in crossing if crossing[position] == axis][:_MOST_TILES]
        _launch_tiled(commands, sink.mapped(lambda view: view.permuted(axes)), tiled, kind)
        return
    width, (*outer, inner) = width_along(sink.views, -1), sink.out.shape
    sizes, writer = [*outer, inner // width], Writer(product(sink.out.shape))
    coordinates, at = writer.unravel("index", sizes, "i")
    body = f"""
        const Index index = task * {THREADS} + threadIdx.x;
        if (index >= {writer.count(product(sizes))}) return;
        {coordinates}
        {store(writer, sink, [*at[:-1], f"{at[-1]} * {width}"], width)}"""
    writer.launch(commands, kind, ceil_div(product(sizes), THREADS), body)


def with_views(sink: Sink, views: Sequence[View]) -> Sink:
    return Sink(sink.formula, tuple(views[:-1]), views[-1])


def _crossing_operands(sink: Sink) -> dict[int, int]:
    """The loaded operands that are dense along another long axis than the result, each with that axis."""
    *others, last = (axis if typical(size) >= _SHORTEST_TILED else None for axis, size in enumerate(sink.out.shape))
    loaded = {int(term.detail): sink.operands[int(term.detail)] for term in sink.formula if term.op == "load"}
    return {
        position: axis
        for position, view in loaded.items()
        if last is not None and view.buffer is not None and not any(same(view.strides[last], s) for s in (0, 1))
        for axis in others
        if axis is not None and same(view.strides[axis], 1)
    }


def _launch_tiled(commands: CommandList, sink: Sink, tiled: Sequence[int], kind: str) -> None:
    """The operands at the positions `tiled` are dense along the last axis but one."""
    *outer, height, width = sink.out.shape
    sizes, writer = [*outer, ceil_div(height, _TILE), ceil_div(width, _TILE)], Writer(product(sink.out.shape))
    coordinates, (*at, down, across) = writer.unravel("task", sizes, "i")
    at += ["row", "column"]

    def over_tile(row: str, column: str, statements: str) -> str:
        return f"""{unrolled("step", _TILE * _TILE // THREADS)} {{
            const int fast = threadIdx.x % {_TILE}, slow = threadIdx.x / {_TILE} + step * {THREADS // _TILE};
            const Index row = {down} * {_TILE} + {row}, column = {across} * {_TILE} + {column};
            if (row < {writer.count(height)} && column < {writer.count(width)}) {{ {statements} }}
        }}
        __syncthreads();"""

    tiles = "".join(f"__shared__ {c_type(sink.operands[k])} tile{k}[{_TILE}][{_TILE + 1}];" for k in tiled)
    loads = "".join(f"tile{k}[slow][fast] = {writer.element(sink.operands[k], at)};" for k in tiled)
    read = {k: f"tile{k}[fast][slow]" for k in tiled}
    stores = Evaluation(writer, sink.formula, sink.operands).store(sink.out, at, read=read)
    body = f"{tiles}\n{coordinates}{over_tile('fast', 'slow', loads)}{over_tile('slow', 'fast', stores)}"
    writer.launch(commands, f"{kind} in tiles", product(sizes), body)
