"""Running sums and products, and scatters."""

from collections.abc import Sequence
from dataclasses import dataclass

from refrt.compiler.commands import CommandList
from refrt.compiler.ir.formula import FormulaTerm, Sink
from refrt.compiler.ir.sizes import Dim, ceil_div, product, typical
from refrt.compiler.ir.views import View
from refrt.providers.cuda.kernels.elementwise import launch_elementwise
from refrt.providers.cuda.kernels.formulas import converted, literal, operation, store
from refrt.providers.cuda.kernels.prelude import C_TYPES, WARP
from refrt.providers.cuda.kernels.writer import THREADS, Writer
from refrt.values.dtypes import INT64

_FEW_COLLISIONS = 16


def launch_scan(commands: CommandList, x: View, sink: Sink, *, op: str, dtype: str, exclusive: bool) -> None:
    """Along the last axis. A warp shares a dense sum. A product keeps its order, on which an overflow depends."""
    *outer, length = x.shape
    lanes = WARP if op == "add" and x.is_dense_along(-1) and typical(length) >= WARP // 2 else 1
    writer, rows, kind = Writer(product(x.shape) + THREADS), product(outer), C_TYPES[dtype]
    coordinates, at = writer.unravel(f"smaller<Index>(row, {writer.count(rows - 1)})", outer, "i")

    def joined(a: str, b: str) -> str:
        return operation(op, dtype, dtype, a, b)

    def of_lane(value: str, lane: str) -> str:
        return value if lanes == 1 else f"__shfl_sync(0xffffffffu, {value}, {lane})"

    body = f"""
        const int lane = threadIdx.x % {lanes};
        const Index row = task * {THREADS // lanes} + threadIdx.x / {lanes};
        {coordinates}
        {kind} carried = {literal(op == "mul", dtype)};
        for (Index first = 0; first < {writer.count(length)}; first += {lanes}) {{
            const Index k = smaller<Index>(first + lane, {writer.count(length - 1)});
            {kind} running = {converted(writer.element(x, [*at, "k"]), x.dtype.name, dtype)};
            for (int distance = 1; distance < {lanes}; distance *= 2) {{
                const {kind} earlier = {of_lane("running", "(lane - distance) & 31")};
                if (lane >= distance) running = {joined("earlier", "running")};
            }}
            running = {joined("carried", "running")};
            const {kind} before = {of_lane("running", "(lane - 1) & 31")};
            if (row < {writer.count(rows)} && k == first + lane)
                {store(writer, sink, [*at, "k"], given="lane ? before : carried" if exclusive else "running")}
            carried = {of_lane("running", "31")};
        }}"""
    writer.launch(commands, "scan", ceil_div(rows, THREADS // lanes), body)


@dataclass(frozen=True)
class Scatter:
    """`indices` pick along `axes` of the target, and `kept` names its axis, if any, for each axis of `updates`."""

    updates: View
    indices: Sequence[View]
    axes: Sequence[int]
    kept: Sequence[int | None]

    def address(self, writer: Writer, target: View, at: Sequence[str]) -> str:
        """Of the element that the update at these coordinates goes to.

        Once any check of the run has failed, nothing more is written: the target may be a caller's cache.
        """
        writer.checks, place = True, ["0"] * target.rank
        for axis, coordinate in zip(self.kept, at, strict=True):
            if axis is not None:
                place[axis] = coordinate
        checks = []
        for axis, view in zip(self.axes, self.indices, strict=True):
            place[axis] = f"index{axis}"
            found = f"checked_index(table, {writer.element(view, at)}, {writer.number(target.shape[axis])})"
            checks.append(f"const long long index{axis} = {found};")
        return f"{''.join(checks)} if (get(table)) return; const auto address = {writer.target(target, place)};"


def launch_scatter(commands: CommandList, scatter: Scatter, target: View, op: str | None) -> None:
    """Updates that may collide are applied in order, by one thread. If there are many, the last is found first."""
    updates, dtype = scatter.updates, target.dtype.name
    colliding = [axis for axis, kept in enumerate(scatter.kept) if kept is None]
    if op is None and product([updates.shape[axis] for axis in colliding]) > _FEW_COLLISIONS:
        _launch_last_wins(commands, scatter, target)
        return
    apart, writer = [axis for axis in range(updates.rank) if axis not in colliding], Writer(product(updates.shape))
    outer, inner = ([updates.shape[axis] for axis in axes] for axes in (apart, colliding))
    (first, names), (second, more) = writer.unravel("index", outer, "i"), writer.unravel("turn", inner, "k")
    at = [name for _, name in sorted(zip([*apart, *colliding], [*names, *more], strict=True))]
    value = converted(writer.element(updates, at), updates.dtype.name, dtype)
    body = f"""{first}
        for (Index turn = 0; turn < {writer.count(product(inner))}; ++turn) {{
            {second}
            {scatter.address(writer, target, at)}
            const auto present = get(address), value = {value};
            set(address, {"value" if op is None else operation(op, dtype, dtype, "present", "value")});
        }}"""
    _launch_each(commands, writer, product(outer), body)


def _launch_last_wins(commands: CommandList, scatter: Scatter, target: View) -> None:
    updates, last = scatter.updates, commands.allocate(INT64, target.shape)
    launch_elementwise(commands, Sink((FormulaTerm("number", "int64", detail="0"),), (), last))
    for is_vote in True, False:
        writer = Writer(product(updates.shape))
        coordinates, at = writer.unravel("index", updates.shape, "i")
        value = converted(writer.element(updates, at), updates.dtype.name, target.dtype.name)
        action = "atomicMax(address, (long long)index);"
        if not is_vote:
            action = f"if (get(address) == index) {{ {scatter.address(writer, target, at)} set(address, {value}); }}"
        _launch_each(
            commands, writer, product(updates.shape), f"{coordinates}{scatter.address(writer, last, at)}{action}"
        )


def _launch_each(commands: CommandList, writer: Writer, count: Dim, body: str) -> None:
    start = f"const Index index = task * {THREADS} + threadIdx.x; if (index >= {writer.count(count)}) return;"
    writer.launch(commands, "scatter", ceil_div(count, THREADS), f"{start}\n{body}")
