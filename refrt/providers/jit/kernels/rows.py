"""Evaluates a formula with reductions over one row, in as many passes as the reductions depend on one another.

Layer norm takes three: for the mean, the variance and the result. What one pass computes and a later one needs is
stashed in scratch memory.
"""

import functools
from collections.abc import Callable, Sequence

from refrt.compiler.ir.formula import REDUCTIONS, Formula, identity_of
from refrt.providers.jit.codegen.builder import Operand, Val, Variable
from refrt.providers.jit.kernels.evaluation import Evaluation, apply, convert
from refrt.providers.jit.kernels.frame import KINDS, Cursor, Frame

STASH_BYTES = 8
"""The room for one stashed element."""
_BLOCK = (
    32  # A float32 sum takes so many steps before it joins a float64 total, so its error does not grow with the row.
)


class RowPasses:
    """Which terms each pass computes. `varies` says for each operand whether it changes along the row.

    The output is the last operand.
    """

    def __init__(self, formula: Formula, varies: Sequence[bool]) -> None:
        self.formula, self.fills_row = formula, varies[-1]
        self.varying: list[bool] = []
        self.levels: list[int] = []
        for term in formula:
            reduces = term.op in REDUCTIONS
            own = term.op in ("load", "take") and varies[int(term.detail)]
            self.varying.append(not reduces and (own or any(self.varying[index] for index in term.arguments)))
            self.levels.append(max((self.levels[index] for index in term.arguments), default=0) + reduces)
        self.passes = [
            [index for index, term in enumerate(formula) if term.op in REDUCTIONS and self.levels[index] == level + 1]
            for level in range(max(self.levels))
        ]
        self.stashes: dict[int, int] = {}
        self._computed_in: dict[int, int] = {}
        targets = [[formula[index].arguments[0] for index in reductions] for reductions in self.passes]
        for number, wanted in enumerate([*targets, [len(formula) - 1]]):
            for index in wanted:
                self._visit(index, number)

    def _visit(self, index: int, number: int) -> None:
        if not self.varying[index] or self.formula[index].op == "load":
            return
        if index not in self._computed_in:
            self._computed_in[index] = number
            for argument in self.formula[index].arguments:
                self._visit(argument, number)
        elif self._computed_in[index] < number:
            self.stashes.setdefault(index, len(self.stashes))

    def is_stashed_before(self, index: int, number: int) -> bool:
        return index in self.stashes and self._computed_in[index] < number


class Row:
    """Emits the passes over one row.

    With `across`, each lane has a row of its own, which runs along the cursors' second-last axis, and `mask` selects
    the lanes. Otherwise the row runs along the lanes. `scratch` has room for the stashes, in whole vectors.
    """

    def __init__(
        self,
        frame: Frame,
        passes: RowPasses,
        cursors: Sequence[Cursor],
        length: Val,
        scratch: Val,
        across: bool = False,
        mask: Val | None = None,
    ) -> None:
        self._frame, self._f, self._passes, self._formula = frame, frame.f, passes, passes.formula
        self._cursors, self._length, self._scratch, self._across, self._mask = cursors, length, scratch, across, mask
        self._lanes = frame.f.target.lanes
        self._settled = Evaluation(frame, self._formula, cursors, mask)

    def emit(self) -> None:
        """The result goes to the last cursor."""
        for number, reductions in enumerate(self._passes.passes):
            self._settle(number)
            self._reduce(number, reductions)
        number, result = len(self._passes.passes), len(self._formula) - 1
        self._settle(number)
        if not self._passes.fills_row:
            self._cursors[-1].store(self._settled[result], self._mask)
            return

        def store(position: Val, mask: Val | None) -> None:
            terms, out = self._terms(number, position, mask)
            out.store(terms[result], mask)

        self._sweep(0, self._length, store)

    def _settle(self, level: int) -> None:
        """Compute, outside the loops, what is known by now and is the same all along the row."""
        for index, varying in enumerate(self._passes.varying):
            if not varying and self._passes.levels[index] <= level:
                self._settled[index]

    def _sweep(self, start: Operand, stop: Val, body: Callable[[Val, Val | None], None]) -> None:
        if self._across:
            with self._f.loop(start, stop) as position:
                body(position, self._mask)
        else:
            self._frame.vectors(start, stop, body)

    def _stash(self, index: int, position: Val) -> tuple[Val, str]:
        kind = "i8" if self._is_bool(index) else self._kind(index)
        room = self._length * self._lanes if self._across else (self._length + self._lanes - 1) & -self._lanes
        start = self._scratch.at(room * (self._passes.stashes[index] * STASH_BYTES))
        return start.at(position * self._lanes if self._across else position, kind), kind

    def _kind(self, index: int) -> str:
        return KINDS[self._formula[index].dtype]

    def _is_bool(self, index: int) -> bool:
        return self._formula[index].dtype == "bool"

    def _terms(self, number: int, position: Val, mask: Val | None) -> tuple[Evaluation, Cursor]:
        def known(index: int) -> Val | None:
            if not self._passes.varying[index]:
                return self._settled[index]
            if not self._passes.is_stashed_before(index, number):
                return None
            value = self._f.load(*self._stash(index, position), self._lanes)
            return ~value.equals(0) if self._is_bool(index) else value

        cursors = [cursor.along(-2 if self._across else -1, position) for cursor in self._cursors]
        return Evaluation(self._frame, self._formula, cursors, mask, known), cursors[-1]

    def _identity(self, index: int) -> Val:
        term = self._formula[index]
        return self._f.constant(identity_of(term.op, term.dtype), self._kind(index), self._lanes)

    def _combine(self, index: int, total: Val, value: Val) -> Val:
        return apply(REDUCTIONS[self._formula[index].op], self._formula[index].dtype, total, value)

    def _as_total(self, index: int, partial: Val) -> Val:
        term = self._formula[index]
        return convert(partial, term.dtype, "float64") if (term.op, term.dtype) == ("sum", "float32") else partial

    def _reduce(self, number: int, reductions: list[int]) -> None:
        f = self._f
        totals = {index: Variable(self._as_total(index, self._identity(index))) for index in reductions}
        partial = {index: Variable(self._identity(index)) for index in reductions}
        span = _BLOCK * (1 if self._across else self._lanes)
        has_blocks = self._length > span
        with f.loop(0, self._length, span) as start:

            def accumulate(position: Val, mask: Val | None) -> None:
                terms, _ = self._terms(number, position, mask)
                for index in reductions:
                    value = terms[self._formula[index].arguments[0]]
                    value = value if mask is None else f.select(mask, value, self._identity(index))
                    partial[index].set(self._combine(index, partial[index].get(), value))
                for index, value in terms.values.items():
                    if index in self._passes.stashes and not self._passes.is_stashed_before(index, number):
                        stored = value.convert("zext", "i8") if self._is_bool(index) else value
                        f.store(self._stash(index, position)[0], f.spread(stored, self._lanes))

            self._sweep(start, f.at_most(start + span, self._length), accumulate)
            with f.when(has_blocks):
                for index in reductions:
                    block = self._as_total(index, partial[index].get())
                    totals[index].set(self._combine(index, totals[index].get(), block))
                    partial[index].set(self._identity(index))
        with f.when(has_blocks):
            for index in reductions:
                total = totals[index].get()
                partial[index].set(total if total.kind == self._kind(index) else total.convert("fptrunc", "float"))
        for index in reductions:
            total, combine = partial[index].get(), functools.partial(self._combine, index)
            self._settled.values[index] = total if self._across else fold_lanes(total, combine)


def fold_lanes(vector: Val, combine: Callable[[Val, Val], Val]) -> Val:
    """One scalar from all lanes, by halves."""
    f = vector.f
    while vector.lanes > 1:
        half = vector.lanes // 2
        vector = combine(f.shuffle(vector, range(half)), f.shuffle(vector, range(half, 2 * half)))
    return f.value(vector.kind, 0, f"extractelement {vector}, i32 0")


def fold_each(vectors: Sequence[Val], combine: Callable[[Val, Val], Val]) -> Val:
    """`fold_lanes` of as many vectors as one has lanes, as a vector."""
    f, lanes = vectors[0].f, vectors[0].lanes
    while len(vectors) > 1:
        run = len(vectors)  # So many lanes still belong to each of the first vectors.
        halves = [[lane for lane in range(2 * lanes) if (lane % run >= run // 2) == upper] for upper in (False, True)]
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(*(f.shuffle(a, half, b) for half in halves)) for a, b in pairs]
    return vectors[0]
