"""Products with a few rows, whose speed is that of reading the weights, and weights of a few bits."""

from dataclasses import dataclass
from typing import Protocol

from refrt.compiler.commands import CommandList
from refrt.compiler.ir.formula import FormulaTerm, Sink
from refrt.compiler.ir.sizes import Dim, ceil_div, hint, larger, product, same
from refrt.compiler.ir.views import View
from refrt.ops.sums import FLOAT32_TERMS
from refrt.providers.cuda.kernels.formulas import store
from refrt.providers.cuda.kernels.prelude import WARP
from refrt.providers.cuda.kernels.writer import (
    FEW_ROWS,
    PACK_BYTES,
    THREADS,
    Writer,
    power_of_two,
    unrolled,
    width_along,
)

_LOADS_IN_FLIGHT = 4
_DEQUANTIZED_AT_ONCE = 8


class Columns(Protocol):
    """A matrix whose columns each lie in one piece."""

    @property
    def width(self) -> int:
        """How many weights a thread reads at once."""

    def load(self, writer: Writer, width: int) -> str:
        """Fills `weights` with that many floats of `column`, from `k` on."""


@dataclass(frozen=True)
class FloatColumns:
    view: View
    """[columns, inner]"""

    @property
    def width(self) -> int:
        return width_along([self.view], -1)

    def load(self, writer: Writer, width: int) -> str:
        loaded = writer.elements("loaded", self.view, ["column", "k"], -1, width)
        return f"{loaded}{unrolled('j', width)} weights[j] = widen(loaded.at[j]);"


@dataclass(frozen=True)
class BlockColumns:
    """`codes` is [columns, bytes]. `scales` and `zeros` are [columns, blocks]; without zeros, the middle code is 0."""

    codes: View
    scales: View
    zeros: View | None
    bits: int
    block_size: int

    @property
    def width(self) -> int:
        return min(self.block_size, PACK_BYTES * 8 // self.bits, 32)

    def load(self, writer: Writer, width: int) -> str:
        """A code is put into the last bits of the float 2**23, which is quicker than converting it."""
        block, count = ["column", f"k / {self.block_size}"], width * self.bits // 8
        zero = writer.element(self.zeros, block) if self.zeros else 1 << self.bits - 1
        code = f"loaded.at[j * {self.bits} / 8] >> j * {self.bits} % 8 & {(1 << self.bits) - 1}"
        return f"""
            {writer.elements("loaded", self.codes, ["column", f"k / {8 // self.bits}"], -1, count)}
            const float scale = widen({writer.element(self.scales, block)}), zero = __int_as_float(0x4b000000 | {zero});
            {unrolled("j", width)} weights[j] = (__int_as_float(0x4b000000 | ({code})) - zero) * scale;"""


def launch_few_rows(commands: CommandList, left: View, right: Columns, sink: Sink) -> None:
    """`left` is [rows..., inner], with no more than `FEW_ROWS` rows, and the sink's views are [rows..., columns]."""
    *outer, depth = left.shape
    columns, width, rows = sink.out.shape[-1], right.width, product(outer)
    count, writer = 1 if rows == 1 else FEW_ROWS, Writer(larger(columns, depth) + THREADS * width)
    lanes = _lanes(depth, width)
    row, at = writer.unravel(f"smaller<Index>(row, {writer.count(rows - 1)})" if count > 1 else "0", outer, "r")
    is_long = not (isinstance(depth, int) and depth <= lanes * FLOAT32_TERMS)
    piece = min(width, PACK_BYTES // left.dtype.itemsize)
    body = f"""
        const Index lane = threadIdx.x % {lanes}, own = task * {THREADS // lanes} + threadIdx.x / {lanes};
        const Index column = smaller<Index>(own, {writer.count(columns - 1)});
        {"double" if is_long else "float"} sums[{count}] = {{}};
        #pragma unroll {_LOADS_IN_FLIGHT}
        for (Index first = 0; first < {writer.count(depth)}; first += {lanes * width}) {{
            const Index k = first + lane * {width};
            {"" if same(depth % (lanes * width), 0) else f"if (k >= {writer.count(depth)}) break;"}
            float weights[{width}];
            {right.load(writer, width)}
            {unrolled("row", count)} {{
                {row}
                float sum = 0;
                {unrolled("part", width // piece)} {{
                    {writer.elements("x", left, [*at, f"k + part * {piece}"], -1, piece)}
                    {unrolled("j", piece)} sum = fmaf(widen(x.at[j]), weights[part * {piece} + j], sum);
                }}
                sums[row] += sum;
            }}
        }}
        {unrolled("row", count)} {{
            const float sum = across<{lanes}, 1, {THREADS}>(sums[row], Add());
            {row}
            if (lane == 0 && own == column{f" && row < {writer.count(rows)}" * (count > 1)})
                {store(writer, sink, [*at, "column"], given="sum")}
        }}"""
    writer.launch(commands, "product of few rows", ceil_div(columns, THREADS // lanes), body)


def _lanes(depth: Dim, width: int) -> int:
    """How many threads share a column. Each has several loads in flight, unless that would leave a warp idle."""
    steps = hint(depth) // width
    return min(max(power_of_two(steps // _LOADS_IN_FLIGHT), min(power_of_two(steps), WARP)), THREADS)


def launch_dequantize(commands: CommandList, weights: BlockColumns, out: View) -> None:
    """`out` is [columns, inner]."""
    (columns, depth), width = out.shape, _DEQUANTIZED_AT_ONCE
    writer, total = Writer(columns * depth), columns * (depth // width)
    coordinates, (column, step) = writer.unravel("index", [columns, depth // width], "i")
    body = f"""
        const Index index = task * {THREADS} + threadIdx.x;
        if (index >= {writer.count(total)}) return;
        {coordinates}
        const Index column = {column}, k = {step} * {width};
        float weights[{width}];
        {weights.load(writer, width)}
        {store(writer, Sink((FormulaTerm("given", "float32"),), (), out), ["column", "k"], width, "weights[j]")}"""
    writer.launch(commands, "dequantize", ceil_div(total, THREADS), body)
