"""Attention with a block for each query. For decoding, several blocks split the keys, and their sums are joined."""

from collections.abc import Callable, Sequence

from refrt.compiler.commands import CommandList
from refrt.compiler.ir.formula import Sink
from refrt.compiler.ir.sizes import Dim, ceil_div, larger, product
from refrt.compiler.ir.views import View
from refrt.ops.sums import FLOAT32_TERMS
from refrt.providers.cuda.kernels.attention import Attention
from refrt.providers.cuda.kernels.formulas import store
from refrt.providers.cuda.kernels.prelude import WARP
from refrt.providers.cuda.kernels.writer import THREADS, Writer, power_of_two, unrolled, width_along
from refrt.values.dtypes import FLOAT32

LARGEST_HEAD = 512
_KEYS_AT_ONCE = 4
"""For each group of threads, so that their loads overlap."""


def launch_by_row(commands: CommandList, attention: Attention, sink: Sink, parts: int = 1) -> None:
    """A few threads share each key. The sink's views are [batch..., queries, size]."""
    rows, (size, out_size) = sink.out.shape[:-1], attention.sizes
    width = min(width_along([attention.keys], -1), width_along([attention.values], -1))
    lanes = min(power_of_two(max(size, out_size) // width), WARP)
    groups, span = THREADS // lanes, lanes * width
    writer = Writer(larger(product(rows) * parts, attention.length + THREADS * _KEYS_AT_ONCE * parts))
    coordinates, (*row, part) = writer.unravel("task", [*rows, parts], "i")
    begin, end = attention.seen(writer, row[:-1], row[-1])
    partial = commands.allocate(FLOAT32, (*rows, parts, out_size + 2))

    def over_columns(count: Dim, statements: str) -> str:
        """`column` is the first of this lane's `width`."""
        return f"""{unrolled("piece", ceil_div(count, span))} {{
            const int column = piece * {span} + lane * {width};
            if (column < {count}) {{ {statements} }}
        }}"""

    def read(view: View, key: str, name: str) -> str:
        loaded = writer.elements("x", view, [*row[:-1], key, "column"], -1, width)
        return over_columns(view.shape[-1], f"{loaded}{unrolled('j', width)} {name}[piece][j] = widen(x.at[j]);")

    def keep(column: str) -> str:
        totals = f"set({writer.target(partial, [*row, part, str(out_size)])}, peak);"
        totals += f"set({writer.target(partial, [*row, part, str(out_size + 1)])}, total);"
        return f"set({writer.target(partial, [*row, part, column])}, mixed); if ({column} == 0) {{ {totals} }}"

    pieces, out_pieces = ceil_div(size, span), ceil_div(out_size, span)
    each_key, each_sum = unrolled("n", _KEYS_AT_ONCE), f"{unrolled('piece', out_pieces)}{unrolled('j', width)}"
    stride = groups * _KEYS_AT_ONCE
    finish = keep("column") if parts > 1 else _finished(writer, attention, sink, row)
    body = f"""
        __shared__ float shared[{groups}][{out_pieces * span + 2}];
        {coordinates}
        const int lane = threadIdx.x % {lanes}, group = threadIdx.x / {lanes};
        const long long end = {attention.end(writer, row[:-1])}, least = {begin}, most = {end};
        float query[{pieces}][{width}] = {{}}, peak = -INF;
        {_sum_type(attention, groups)} sums[{out_pieces}][{width}] = {{}}, total = 0;
        {read(attention.queries, row[-1], "query")}
        for (long long base = {part} * {stride}; base < end; base += {stride * parts}) {{
            float scores[{_KEYS_AT_ONCE}], values[{_KEYS_AT_ONCE}][{out_pieces}][{width}] = {{}}, next = peak;
            {each_key} {{
                const Index key = smaller(base + n * {groups} + group, end - 1);
                float keys[{pieces}][{width}] = {{}};
                {read(attention.keys, "key", "keys")}
                {read(attention.values, "key", "values[n]")}
                scores[n] = 0;
                {unrolled("piece", pieces)}{unrolled("j", width)}
                    scores[n] = fmaf(query[piece][j] * {attention.scale}, keys[piece][j], scores[n]);
            }}
            {each_key} {{
                const Index key = smaller(base + n * {groups} + group, end - 1);
                const float product = across<{lanes}, 1, {THREADS}>(scores[n], Add());
                {attention.score(writer, [*row, "key"], "product", "scores[n]")}
                if (key < least || key >= most) scores[n] = -INF;
                if (base + n * {groups} + group < end) next = fmaxf(next, scores[n]);
            }}
            const float shift = next == -INF ? 0 : next, kept = exp(peak - shift);
            float added[{out_pieces}][{width}] = {{}}, weights = 0;
            {each_key} if (base + n * {groups} + group < end) {{
                const float weight = exp(scores[n] - shift);
                weights += weight;
                {each_sum} added[piece][j] = fmaf(weight, values[n][piece][j], added[piece][j]);
            }}
            {each_sum} sums[piece][j] = sums[piece][j] * kept + added[piece][j];
            total = total * kept + weights, peak = next;
        }}
        __syncthreads();
        {each_sum} shared[group][piece * {span} + lane * {width} + j] = sums[piece][j];
        __syncthreads();
        if (lane == 0) shared[group][{out_size}] = peak, shared[group][{out_size + 1}] = total;
        __syncthreads();
        for (int column = threadIdx.x; column < {out_size}; column += {THREADS}) {{
            {_joined(groups, out_size, lambda at: f"shared[n][{at}]")}
            {finish}
        }}"""
    writer.launch(commands, "attention", product(rows) * parts, body)
    if parts > 1:
        _launch_joining(commands, attention, partial, sink)


def _sum_type(attention: Attention, groups: int) -> str:
    """Sums for 16-bit values are rounded far more than a long float32 sum errs."""
    is_short = isinstance(attention.length, int) and attention.length <= groups * FLOAT32_TERMS
    return "float" if is_short or attention.values.dtype != FLOAT32 else "double"


def _launch_joining(commands: CommandList, attention: Attention, partial: View, sink: Sink) -> None:
    total = product(sink.out.shape)
    writer = Writer(total)
    coordinates, (*row, column) = writer.unravel("index", sink.out.shape, "i")
    body = f"""
        const Index index = task * {THREADS} + threadIdx.x;
        if (index >= {writer.count(total)}) return;
        {coordinates}
        const Index column = {column};
        {_joined(partial.shape[-2], attention.sizes[1], lambda at: writer.element(partial, [*row, "n", at]))}
        {_finished(writer, attention, sink, row)}"""
    writer.launch(commands, "attention", ceil_div(total, THREADS), body)


def _joined(count: Dim, size: int, element: Callable[[str], str]) -> str:
    """Declares `peak`, `total` and `mixed` from those of the parts `n`: `size` sums, then the peak and the total."""
    return f"""
        float peak = -INF, total = 0, mixed = 0;
        for (int n = 0; n < {count}; ++n) peak = fmaxf(peak, {element(str(size))});
        for (int n = 0; n < {count}; ++n) {{
            const float kept = exp({element(str(size))} - (peak == -INF ? 0 : peak));
            total = fmaf({element(str(size + 1))}, kept, total);
            mixed = fmaf({element("column")}, kept, mixed);
        }}"""


def _finished(writer: Writer, attention: Attention, sink: Sink, row: Sequence[str]) -> str:
    return attention.normalized(writer, row, "column", "mixed") + store(writer, sink, [*row, "column"], given="mixed")
