"""Formulas with reductions along one axis. Several threads share a row, and pass over it once for each depth."""

from typing import NamedTuple

from refrt.compiler.commands import CommandList
from refrt.compiler.ir.formula import REDUCTIONS, Formula, Sink, identity_of, varying
from refrt.compiler.ir.sizes import Dim, Size, ceil_div, product, same, typical
from refrt.compiler.ir.views import View, coalesce
from refrt.ops.sums import FLOAT32_TERMS
from refrt.providers.cuda.kernels.elementwise import with_views
from refrt.providers.cuda.kernels.formulas import Evaluation, converted, literal, operation, working
from refrt.providers.cuda.kernels.prelude import C_TYPES, WARP
from refrt.providers.cuda.kernels.writer import FEW_ROWS, THREADS, Writer, power_of_two, unrolled, width_along

_MOST_THREADS = 1024
_UNROLLED_STEPS = 4


class _Team(NamedTuple):
    """How a block's threads share rows: `lanes` of them, which lie `spacing` apart, take `width` elements each."""

    lanes: int
    spacing: int
    width: int

    @property
    def threads(self) -> int:
        return max(self.lanes * self.spacing, THREADS)


def launch_rows(commands: CommandList, sink: Sink, axis: int) -> None:
    lead = _leader(sink, axis)
    order = [*(other for other in sink.views[lead].order() if other != axis), axis]
    sink = with_views(sink, coalesce([view.permuted(order) for view in sink.views], 0, len(order) - 1))
    *outer, length = sink.out.shape
    rows, team, writer = product(outer), _team(sink, sink.views[lead]), Writer(product(sink.out.shape))
    each = team.threads // team.lanes
    coordinates, at = writer.unravel(f"smaller<Index>(row, {writer.count(rows - 1)})", outer, "i")
    lane, place = f"threadIdx.x % {team.lanes}", f"threadIdx.x / {team.lanes}"
    if team.spacing > 1:
        lane, place = f"threadIdx.x / {team.spacing}", f"threadIdx.x % {team.spacing}"
    lines = [f"const Index lane = {lane}, row = task * {each} + {place};", coordinates]
    formula, evaluation = sink.formula, Evaluation(writer, sink.formula, sink.operands)
    depths, varies = _analysed(formula, varying(sink.operands, [-1]))
    loop = _loop(writer, team, length)
    for depth in range(max(depths) + 1):
        sums = {
            i: _accumulator(formula[i].op, formula[i].dtype, length, team) for i in _reductions(formula, depths, depth)
        }
        if sums:
            starts, steps, ends = zip(*(_reduction(formula, i, dtype, team) for i, dtype in sums.items()), strict=True)
            terms = [formula[index].arguments[0] for index in sums]
            lines += [*starts, loop, evaluation.along(terms, [*at, "k"], team.width, "\n".join(steps)), "}", *ends]
            evaluation.known.update(sums)
        settled = [index for index in range(len(formula)) if depths[index] == depth and not varies[index]]
        lines.append(evaluation.declare(settled, [*at, "0"]))
        evaluation.known.update(settled)
    lines.append(f"if (row >= {writer.count(rows)}) return;")
    if same(sink.out.strides[-1], 0):
        lines.append(f"if (lane == 0) {evaluation.store(sink.out, [*at, '0'])}")
    else:
        lines += [loop, evaluation.store(sink.out, [*at, "k"], team.width), "}"]
    writer.launch(commands, "rows", ceil_div(rows, each), "\n".join(lines), team.threads)


def _leader(sink: Sink, axis: int) -> int:
    """The position of the view whose order the threads follow: the first of those that vary along the most axes."""

    def weight(position: int) -> tuple[bool, int]:
        view = sink.views[position]
        changes = [not same(stride, 0) for stride in view.strides]
        return view.buffer is not None and changes[axis], sum(changes)

    return max(range(len(sink.views)), key=weight)


def _team(sink: Sink, leader: View) -> _Team:
    length = leader.shape[-1]
    if leader.rank > 1 and not leader.is_dense_along(-1) and same(leader.strides[-2], 1):  # Columns of a matrix.
        lanes = WARP if isinstance(length, Size) else min(power_of_two(length // 8), WARP)
        return _Team(lanes, max(WARP, THREADS // lanes), 1)
    width = width_along(sink.views, -1)
    steps = typical(length) // width
    if product(leader.shape[:-1]) <= FEW_ROWS:
        return _Team(min(power_of_two(max(steps, 256 * isinstance(length, Size))), _MOST_THREADS), 1, width)
    lanes = max(power_of_two(steps // 4 + 1), WARP * isinstance(length, Size))
    return _Team(min(lanes, _MOST_THREADS if steps > 16 * _MOST_THREADS else 256), 1, width)


def _loop(writer: Writer, team: _Team, length: Dim) -> str:
    """Opens a loop of `k` over a lane's share. A short row is unrolled, and so stays in registers."""
    step, first = team.lanes * team.width, f"lane * {team.width}"
    if isinstance(length, int) and length % step == 0 and length // step <= _UNROLLED_STEPS:
        return f"{unrolled('step', length // step)} {{ const Index k = step * {step} + {first};"
    return f"#pragma unroll 2\nfor (Index k = {first}; k < {writer.count(length)}; k += {step}) {{"


def _analysed(formula: Formula, operand_varies: tuple[bool, ...]) -> tuple[list[int], list[bool]]:
    """For each term, how many passes come before it is known, and whether it changes along a row."""
    depths: list[int] = []
    varies: list[bool] = []
    for term in formula:
        reduces = term.op in REDUCTIONS
        depths.append(max((depths[argument] for argument in term.arguments), default=0) + reduces)
        own = term.op in ("load", "take") and operand_varies[int(term.detail)]
        varies.append(not reduces and (own or any(varies[argument] for argument in term.arguments)))
    return depths, varies


def _reductions(formula: Formula, depths: list[int], depth: int) -> list[int]:
    return [index for index, term in enumerate(formula) if term.op in REDUCTIONS and depths[index] == depth]


def _accumulator(op: str, dtype: str, length: Dim, team: _Team) -> str:
    is_short = isinstance(length, int) and length <= team.lanes * FLOAT32_TERMS // 4
    return "float64" if op == "sum" and "float" in dtype and not is_short else working(dtype)


def _reduction(formula: Formula, index: int, dtype: str, team: _Team) -> tuple[str, str, str]:
    """What comes before a pass, within it and after it."""
    term, name, kind = formula[index], f"sum{index}", C_TYPES[dtype]
    (argument,), op = term.arguments, REDUCTIONS[term.op]
    value = converted(f"t{argument}", formula[argument].dtype, dtype)
    combine = f"[]({kind} a, {kind} b) {{ return {operation(op, dtype, dtype, 'a', 'b')}; }}"
    total = f"across<{team.lanes}, {team.spacing}, {team.threads}>({name}, {combine})"
    return (
        f"{kind} {name} = {literal(identity_of(term.op, dtype), dtype)};",
        f"{name} = {operation(op, dtype, dtype, name, value)};",
        f"const {C_TYPES[term.dtype]} t{index} = {converted(total, dtype, term.dtype)};",
    )
