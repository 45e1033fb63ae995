"""A tiled matrix product without tensor cores. With windows as its rows, it is a convolution."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from refrt.compiler.commands import CommandList
from refrt.compiler.ir.formula import FormulaTerm, Sink
from refrt.compiler.ir.sizes import Dim, Shape, ceil_div, hint, larger, product, round_up, same
from refrt.compiler.ir.views import View
from refrt.ops.sums import FLOAT32_TERMS
from refrt.ops.windows import Window
from refrt.providers.cuda.kernels.elementwise import launch_elementwise
from refrt.providers.cuda.kernels.formulas import store, with_given
from refrt.providers.cuda.kernels.writer import Writer, unrolled, width_along
from refrt.values.dtypes import FLOAT32

_TILE, _DEPTH, _THREADS = 64, 16, 256
"""A block computes a square of results, 4 by 4 in each thread, from so many terms at a time."""
_BUSY_BLOCKS = 264
"""Twice the multiprocessors of a large GPU."""
_MOST_PARTS, _LEAST_PART = 16, 64


@dataclass(frozen=True)
class Matrices:
    """`left` is [batch..., rows..., inner...], and `right` is [batch..., columns, inner].

    With `windows`, their positions are the last axes of the rows, and their taps come before the last inner axis.
    """

    left: View
    right: View
    windows: Sequence[Window] = ()

    @property
    def batch(self) -> Shape:
        return self.right.shape[:-2]

    @property
    def rows(self) -> Shape:
        return self.left.shape[len(self.batch) : -1 - len(self.windows)]

    @property
    def columns(self) -> Dim:
        return self.right.shape[-2]

    @property
    def depth(self) -> Dim:
        return self.right.shape[-1]

    @property
    def tiles(self) -> Shape:
        return (*self.batch, ceil_div(product(self.rows), _TILE), ceil_div(self.columns, _TILE))


def useful_parts(matrices: Matrices) -> int:
    """Into how many parts to split the sums, so that a product with few results still fills a GPU."""
    parts = min(_BUSY_BLOCKS // hint(product(matrices.tiles)), hint(matrices.depth) // _LEAST_PART, _MOST_PARTS)
    return max(parts, 1)


def launch_in_parts(commands: CommandList, matrices: Matrices, sink: Sink, count: int) -> None:
    """Each part of the sums goes to memory, and a second kernel adds them up."""
    parts = commands.allocate(FLOAT32, (count, *sink.out.shape))
    _launch(commands, matrices, Sink.plain(parts))
    terms = [FormulaTerm("load", "float32", detail=len(sink.operands))]
    for part in range(1, count):
        terms += [FormulaTerm("load", "float32", detail=len(sink.operands) + part)]
        terms += [FormulaTerm("add", "float32", (len(terms) - 2, len(terms) - 1))]
    each = [parts.sliced(0, part, 1).permuted(range(1, parts.rank)) for part in range(count)]
    launch_elementwise(commands, Sink(with_given(sink.formula, terms), (*sink.operands, *each), sink.out))


def launch_product(commands: CommandList, matrices: Matrices, sink: Sink) -> None:
    """The sink's views are [batch..., rows..., columns]."""
    _launch(commands, matrices, sink.mapped(lambda view: view.with_unit_axis(0)))


def _launch(commands: CommandList, matrices: Matrices, sink: Sink) -> None:
    """The sink's first axis numbers the parts of the sums."""
    rows, columns, depth, parts = product(matrices.rows), matrices.columns, matrices.depth, sink.out.shape[0]
    share, tasks = round_up(ceil_div(depth, parts), _DEPTH), (parts, *matrices.tiles)
    writer = Writer(larger(product(sink.out.shape), 2 * depth) + _TILE)
    tile, (part, *batch, down, across) = writer.unravel("task", tasks, "i")
    last_row, last_column = writer.count(rows - 1), writer.count(columns - 1)
    own_row, row = writer.unravel(f"smaller<Index>({down} * {_TILE} + line, {last_row})", matrices.rows, "r")
    out_row, at = writer.unravel("row", matrices.rows, "o")
    kind = "int" if matrices.left.dtype.kind in "iu" else "float"
    is_long = kind == "float" and not (isinstance(share, int) and share <= FLOAT32_TERMS)
    each = f"{unrolled('y', 4)}{unrolled('x', 4)}"
    carry = f"if ((k - first) % {FLOAT32_TERMS} == 0) {{ {each} totals[y][x] += sums[y][x], sums[y][x] = 0; }}"
    width = min(width_along(sink.views, -1), 4)
    given = "float(totals[y][x + j] + sums[y][x + j])" if is_long else "sums[y][x + j]"
    body = f"""
        __shared__ Pack<{kind}, 4> lefts[{_DEPTH}][{_TILE // 4 + 1}], rights[{_DEPTH}][{_TILE // 4 + 1}];
        {tile}
        const int line = threadIdx.x / 4, piece = threadIdx.x % 4 * 4, high = threadIdx.x / 16, low = threadIdx.x % 16;
        {own_row}
        const Index own_column = smaller<Index>({across} * {_TILE} + line, {last_column});
        const Index first = {part} * {writer.count(share)};
        const Index end = smaller<Index>(first + {writer.count(share)}, {writer.count(depth)});
        {kind} a[4], b[4], sums[4][4] = {{}};
        {"double totals[4][4] = {};" * is_long}
        const auto load = [&](Index from) {{
            {_loads(writer, "a", matrices.left, [*batch, *row], matrices.windows)}
            {_loads(writer, "b", matrices.right, [*batch, "own_column"], ())}
        }};
        load(first + piece);
        for (Index k = first; k < end; k += {_DEPTH}) {{
            {unrolled("j", 4)} {{
                lefts[piece + j][line / 4].at[line % 4] = a[j];
                rights[piece + j][line / 4].at[line % 4] = b[j];
            }}
            __syncthreads();
            load(k + {_DEPTH} + piece);
            {carry * is_long}
            {unrolled("step", _DEPTH)} {{
                const auto left = lefts[step][high], right = rights[step][low];
                {each} sums[y][x] = multiply_add(left.at[y], right.at[x], sums[y][x]);
            }}
            __syncthreads();
        }}
        {unrolled("y", 4)} {{
            const Index row = {down} * {_TILE} + high * 4 + y;
            {out_row}
            #pragma unroll
            for (int x = 0; x < 4; x += {width}) {{
                const Index column = {across} * {_TILE} + low * 4 + x;
                if (row <= {last_row} && column <= {last_column})
                    {store(writer, sink, [part, *batch, *at, "column"], width, given)}
            }}
        }}"""
    writer.launch(commands, "convolution" if matrices.windows else "product", product(tasks), body, _THREADS)


def _loads(writer: Writer, name: str, view: View, outer: Sequence[str], windows: Sequence[Window]) -> str:
    """Fills four registers with the terms from `from` on, and with zeros beyond the end and in the padding."""
    width = min(width_along([view], -1), 4)
    taps, inner = writer.unravel("from + at", view.shape[len(outer) :], "k")
    positions = outer[len(outer) - len(windows) :]
    conditions = ["from + at < end", *map(is_inside, [writer] * len(windows), windows, positions, inner)]
    return f"""
        #pragma unroll
        for (int at = 0; at < 4; at += {width}) {{
            {taps}
            {unrolled("j", width)} {name}[at + j] = 0;
            if ({" && ".join(conditions)}) {{
                {writer.elements("loaded", view, [*outer, *inner], -1, width)}
                {unrolled("j", width)} {name}[at + j] = widen(loaded.at[j]);
            }}
        }}"""


def is_inside(writer: Writer, window: Window, position: str, tap: str) -> str:
    """Whether a tap reads the image, and not its padding."""
    if same(window.begin, 0) and same(window.end, 0) and window.reach <= window.size:
        return "true"
    place = f"{position} * {window.stride}LL + {tap} * {window.dilation}LL - {writer.number(window.begin)}"
    return f"(unsigned long long)({place}) < (unsigned long long){writer.number(window.size)}"


def windowed(image: View, windows: Sequence[Window]) -> View:
    """[batch, positions..., taps..., channels] of a [batch, places..., channels]. Its taps may lie in the padding."""
    (batch, *_, channels), (batch_step, *steps, channel_step) = image.shape, image.strides
    pairs = list(zip(windows, steps, strict=True))
    return replace(
        image,
        shape=(batch, *(w.count for w in windows), *(w.kernel for w in windows), channels),
        strides=(batch_step, *(w.stride * s for w, s in pairs), *(w.dilation * s for w, s in pairs), channel_step),
        offset=image.offset - sum(window.begin * step for window, step in pairs),
    )
