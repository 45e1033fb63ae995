"""Attention for many queries. Each warp takes 16 of them through tiles of keys in shared memory.

A warp holds results as tensor cores deliver them: of each 8 columns, a lane has columns `2 * (lane % 4)` and the
next, in rows `lane / 4` and 8 further down. 16-bit operands are multiplied there, and float32 ones in the same layout.
"""

from collections.abc import Sequence
from typing import NamedTuple

from refrt.compiler.commands import CommandList
from refrt.compiler.ir.formula import Sink
from refrt.compiler.ir.sizes import ceil_div, larger, product
from refrt.compiler.ir.views import View
from refrt.providers.cuda.kernels.attention import Attention
from refrt.providers.cuda.kernels.formulas import converted, literal, store
from refrt.providers.cuda.kernels.prelude import C_TYPES, WARP
from refrt.providers.cuda.kernels.writer import PACK_BYTES, Writer, unrolled, width_along
from refrt.values.dtypes import FLOAT32, DType

_SHARED_BYTES = 48 << 10
_ROWS = 16
_LARGEST_VALUE = 256


class Tiling(NamedTuple):
    dtype: DType
    warps: int
    keys: int
    size: int
    out_size: int
    """Both sizes are padded with zeros to whole tiles."""

    def pitch(self, length: int) -> int:
        """Rows are a little longer than their content, which spreads a column over the banks."""
        return length + PACK_BYTES // self.dtype.itemsize

    @property
    def shared_bytes(self) -> int:
        rows = self.warps * _ROWS
        elements = (rows + self.keys) * self.pitch(self.size) + (rows + self.out_size) * self.pitch(self.keys)
        return elements * self.dtype.itemsize


def tiling_for(attention: Attention) -> Tiling | None:
    """The largest that fits, if any does."""
    dtype = attention.queries.dtype
    dtype = dtype if dtype == attention.keys.dtype == attention.values.dtype else FLOAT32
    size, out_size = (-(-size // 16) * 16 for size in attention.sizes)
    tilings = (Tiling(dtype, warps, keys, size, out_size) for warps, keys in ((4, 64), (4, 32), (2, 32), (2, 16)))
    return next((t for t in tilings if t.shared_bytes <= _SHARED_BYTES and out_size <= _LARGEST_VALUE), None)


def launch_in_tiles(commands: CommandList, attention: Attention, tiling: Tiling, sink: Sink) -> None:
    """The sink's views are [batch..., queries, size]."""
    (*outer, queries, _), (dtype, warps, keys, size, out_size) = sink.out.shape, tiling
    rows, kind = warps * _ROWS, C_TYPES[dtype.name]
    tasks = [*outer, ceil_div(queries, rows)]
    writer = Writer(larger(product(tasks) * rows, attention.length + keys))
    coordinates, (*batch, block) = writer.unravel("task", tasks, "i")
    last, row = writer.count(queries - 1), [*batch, "query[h]"]
    row_begin, row_end = attention.seen(writer, batch, "query[h]")
    before, after = (attention.scale, "1") if dtype == FLOAT32 else ("1", attention.scale)
    scores, sums = (f"{unrolled('n', count // 8)}{unrolled('j', 2)}" for count in (keys, out_size))
    halves, width = unrolled("h", 2), min(width_along(sink.views, -1), 2)
    fill = _Filler(writer, tiling, batch)
    body = f"""
        __shared__ __align__(16) {kind} queries[{rows}][{tiling.pitch(size)}], keys[{keys}][{tiling.pitch(size)}];
        __shared__ __align__(16) {kind} weights[{rows}][{tiling.pitch(keys)}], values[{out_size}][{tiling.pitch(keys)}];
        {coordinates}
        const int high = threadIdx.x % 32 / 4, low = threadIdx.x % 4 * 2, line = threadIdx.x / 32 * {_ROWS} + high;
        const Index top = {block} * {rows}, bottom = smaller<Index>(top + {rows - 1}, {last});
        const Index query[2] = {{smaller<Index>(top + line, bottom), smaller<Index>(top + line + 8, bottom)}};
        const long long end = {attention.end(writer, batch)};
        const long long earliest = {attention.seen(writer, batch, "top")[0]};
        const long long latest = {attention.seen(writer, batch, "bottom")[1]};
        float sums[{out_size // 8}][4] = {{}}, peaks[2] = {{-INF, -INF}}, totals[2] = {{}};
        __syncthreads();
        {fill(attention.queries, rows, size, "top", "bottom + 1", "queries[row][column]", before)}
        for (long long base = 0; base < end; base += {keys}) {{
            const bool is_seen = base < latest && base + {keys} > earliest;
            __syncthreads();
            if (is_seen) {{ {fill(attention.keys, keys, size, "base", "end", "keys[row][column]")} }}
            {fill(attention.values, keys, out_size, "base", "end", "values[column][row]")}
            __syncthreads();
            if (!is_seen) {{
                {halves}{scores} weights[line + 8 * h][n * 8 + low + j] = {literal(0, dtype.name)};
                __syncwarp();
                {_multiplied(dtype, "sums", "weights", "values", out_size, keys)}
                continue;
            }}
            float scores[{keys // 8}][4] = {{}};
            {_multiplied(dtype, "scores", "queries", "keys", keys, size)}
            {halves} {{
                const long long from = {row_begin} - base, to = {row_end} - base;
                const int least = smaller(larger(from, 0LL), {keys}LL), most = smaller(larger(to, 0LL), {keys}LL);
                float next = peaks[h], added = 0;
                {scores} {{
                    const int column = n * 8 + low + j;
                    float& score = scores[n][2 * h + j];
                    const Index key = smaller<Index>(Index(base) + column, Index(end - 1));
                    {attention.score(writer, [*row, "key"], f"score * {after}", "score")}
                    score = column >= least && column < most ? score : -INF;
                    next = fmaxf(next, score);
                }}
                next = across<4, 1, {warps * WARP}>(next, [](float a, float b) {{ return fmaxf(a, b); }});
                const float shift = next == -INF ? 0 : next, kept = exp(peaks[h] - shift);
                {scores} {{
                    const float weight = exp(scores[n][2 * h + j] - shift);
                    weights[line + 8 * h][n * 8 + low + j] = {converted("weight", "float32", dtype.name)};
                    added += weight;
                }}
                {sums} sums[n][2 * h + j] *= kept;
                totals[h] = fmaf(totals[h], kept, added), peaks[h] = next;
            }}
            __syncwarp();
            {_multiplied(dtype, "sums", "weights", "values", out_size, keys)}
        }}
        {halves} {{
            const float peak = peaks[h], total = across<4, 1, {warps * WARP}>(totals[h], Add());
            if (top + line + 8 * h <= bottom) {{
                {sums} if (n * 8 + low + j < {attention.sizes[1]})
                    {attention.normalized(writer, row, "n * 8 + low + j", "sums[n][2 * h + j]")}
                {unrolled("n", out_size // 8)}{unrolled("part", 2 // width)} {{
                    const int column = n * 8 + low + part;
                    if (column < {attention.sizes[1]})
                        {store(writer, sink, [*row, "column"], width, "sums[n][2 * h + part + j]")}
                }}
            }}
        }}"""
    writer.launch(commands, "attention in tiles", product(tasks), body, warps * WARP)


class _Filler(NamedTuple):
    writer: Writer
    tiling: Tiling
    batch: Sequence[str]

    def __call__(self, view: View, rows: int, size: int, first: str, end: str, place: str, factor: str = "1") -> str:
        """The block copies rows of a matrix to shared memory, with zeros from row `end` on and past its last column."""
        width, dtype, threads = width_along([view], -1), self.tiling.dtype.name, self.tiling.warps * WARP
        steps, value = size // width, converted("x.at[j]", view.dtype.name, dtype)
        split = f"row = at / {steps}, start = at % {steps} * {width}"
        if place.endswith("[row]"):  # Transposed, neighbouring threads take neighbouring rows.
            split = f"row = at % {rows}, start = at / {rows} * {width}"
        return f"""{unrolled("turn", ceil_div(rows * steps, threads))} {{
            const int at = turn * {threads} + threadIdx.x, {split};
            if (at < {rows * steps}) {{
                Pack<{C_TYPES[dtype]}, {width}> loaded = {{}};
                if ({first} + row < {end} && start < {self.writer.number(view.shape[-1])}) {{
                    {self.writer.elements("x", view, [*self.batch, f"{first} + row", "start"], -1, width)}
                    {unrolled("j", width)} loaded.at[j] = {value if factor == "1" else f"{value} * {factor}"};
                }}
                {unrolled("j", width)} {{ const int column = start + j; {place} = loaded.at[j]; }}
            }}
        }}"""


def _multiplied(dtype: DType, result: str, left: str, right: str, columns: int, depth: int) -> str:
    """Adds the warp's rows of `left` times the transpose of `right` to `result`."""
    if dtype == FLOAT32:
        return f"""
            #pragma unroll 2
            for (int k = 0; k < {depth}; k += 4) {{
                const Pack<float, 4> a[2] = {{four(&{left}[line][k]), four(&{left}[line + 8][k])}};
                {unrolled("n", columns // 8)}{unrolled("j", 2)} {{
                    const auto b = four(&{right}[n * 8 + low + j][k]);
                    {unrolled("h", 2)}{unrolled("step", 4)}
                        {result}[n][2 * h + j] = fmaf(a[h].at[step], b.at[step], {result}[n][2 * h + j]);
                }}
            }}"""
    corners = ", ".join(f"two(&{left}[line + {down}][k + low + {on}])" for on in (0, 8) for down in (0, 8))
    return f"""
        #pragma unroll
        for (int k = 0; k < {depth}; k += 16) {{
            const unsigned a[4] = {{{corners}}};
            {unrolled("n", columns // 8)} {{
                const auto start = &{right}[n * 8 + high][k + low];
                const unsigned b[2] = {{two(start), two(start + 8)}};
                multiply_tile({C_TYPES[dtype.name]}(), {result}[n], a, b);
            }}
        }}"""
