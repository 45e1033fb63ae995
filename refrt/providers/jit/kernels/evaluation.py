"""Emits the terms of a formula for one vector."""

from collections.abc import Callable, Sequence

import numpy as np

from refrt.compiler.ir.formula import ELEMENTARY, Formula, FormulaTerm
from refrt.providers.jit.codegen import vector_math
from refrt.providers.jit.codegen.builder import FLOAT_KINDS, KIND_BYTES, Val
from refrt.providers.jit.kernels.frame import KINDS, Cursor, Frame, Status


class Evaluation:
    """Emits a formula's terms for one vector, each once, as they are asked for."""

    def __init__(
        self,
        frame: Frame,
        formula: Formula,
        cursors: Sequence[Cursor],
        mask: Val | None,
        known: Callable[[int], Val | None] = lambda index: None,
    ) -> None:
        self._frame, self._formula, self._cursors, self._mask, self._known = frame, formula, cursors, mask, known
        self.values: dict[int, Val] = {}

    def __getitem__(self, index: int) -> Val:
        if index not in self.values:
            self.values[index] = self._known(index) or self._compute(self._formula[index])
        return self.values[index]

    def _compute(self, term: FormulaTerm) -> Val:
        if term.op == "fit" and (rounded := self._formula[term.arguments[0]]).op == "roundeven":
            x = self[rounded.arguments[0]]
            if x.kind == "float" and x.lanes and x.f.target.is_x86:  # One instruction rounds and converts.
                return x.f.call(f"llvm.lrint.v{x.lanes}i32.v{x.lanes}f32", "i32", x.lanes, x)
        arguments = [self[index] for index in term.arguments]
        if term.op == "number":
            kind = KINDS[term.dtype]
            return self._frame.f.constant(float(term.detail) if kind in FLOAT_KINDS else int(term.detail), kind)
        if term.op in ("load", "take"):
            return self._cursors[int(term.detail)].load(self._mask, *arguments)
        source = self._formula[term.arguments[0]].dtype
        if term.op == "cast":
            return self._cast(arguments[0], source, term.dtype)
        if term.op == "unless":
            self._frame.report(arguments[1], Status.UNUSUAL, self._mask)
            return arguments[0]
        if term.op == "index":
            return self._index(*arguments)
        if term.op == "div" and arguments[0].kind not in FLOAT_KINDS:
            return self._divide(arguments[0], arguments[1], source)
        return apply(term.op, source, *arguments)

    def _index(self, index: Val, size: Val) -> Val:
        """An index from data: counted from the end if negative, and never outside the axis."""
        f = index.f
        index = f.select(index < 0, index + size, index)
        inside = index.is_within(size)
        self._frame.report(~inside, Status.UNUSUAL, self._mask)
        return f.select(inside, index, 0)

    def _divide(self, a: Val, b: Val, dtype: str) -> Val:
        f = a.f
        self._frame.report(b.equals(0), Status.UNUSUAL, self._mask)
        if dtype.startswith("u"):
            return a // f.select(b.equals(0), 1, b)
        negates = b.equals(-1)  # The least integer over -1 would trap.
        return f.select(negates, -a, f.binary("sdiv", a, f.select(negates | b.equals(0), 1, b)))

    def _cast(self, x: Val, source: str, target: str) -> Val:
        if x.kind not in FLOAT_KINDS or "int" not in target:
            return convert(x, source, target)
        f, limits = x.f, np.iinfo(target)
        x = x.convert("fpext", "float") if x.kind == "half" else x
        inside = (x >= float(limits.min)) & (x < float(limits.max + 1))
        whole = convert(f.select(inside, x, 0), source, target)
        if target not in ("int32", "int64"):
            self._frame.report(~inside, Status.UNUSUAL, self._mask)
            return whole
        # T5 casts log(0) in every run, and then drops it. Out of range, NumPy gives what the processor does.
        outside = f.constant(limits.min, whole.kind)
        if not f.target.is_x86:
            outside = f.select(x.is_nan(), 0, f.select(x > 0, limits.max, outside))
        return f.select(inside, whole, outside)


class Epilogue:
    """A formula for several vectors of one kernel's results, along axes on which few operands vary.

    What is the same for all of them, such as a bias, is computed once, where this is made.
    """

    def __init__(
        self, frame: Frame, formula: Formula, varies: Sequence[bool], cursors: Sequence[Cursor], mask: Val | None
    ) -> None:
        self._frame, self._formula, self._mask = frame, formula, mask
        terms = Evaluation(frame, formula, cursors, mask)
        self._settled: dict[int, Val] = {}
        for index, term in enumerate(formula):
            changes = term.op == "given" or (term.op in ("load", "take") and varies[int(term.detail)])
            if not changes and all(argument in self._settled for argument in term.arguments):
                self._settled[index] = terms[index]

    def finish(self, cursors: Sequence[Cursor], given: Val) -> None:
        def known(index: int) -> Val | None:
            return given if self._formula[index].op == "given" else self._settled.get(index)

        terms = Evaluation(self._frame, self._formula, cursors, self._mask, known)
        cursors[-1].store(terms[len(self._formula) - 1], self._mask)


def evaluate(frame: Frame, formula: Formula, cursors: Sequence[Cursor], given: Val, mask: Val | None) -> None:
    """Pass a vector that a kernel has computed through a formula, to the last of the cursors."""
    Epilogue(frame, formula, [True] * len(cursors), cursors, mask).finish(cursors, given)


def convert(x: Val, source: str, target: str) -> Val:
    """A float that becomes an integer is known to fit."""
    kind, signed = KINDS[target], source.startswith("int")
    if target == "bool":
        return x if x.kind == "i1" else ~x.equals(0)
    if target == "bfloat16" and source != target:
        is_exact = x.kind in ("float", "half", "i1", "i8", "i16")
        return _bfloat(convert(x, source, "float32") if is_exact else _rounded_to_odd(convert(x, source, "float64")))
    if x.kind == kind:
        return x
    if (x.kind, kind) == ("double", "half"):
        return _rounded_to_odd(x).convert("fptrunc", kind)
    if x.kind in FLOAT_KINDS and kind in FLOAT_KINDS:
        return x.convert("fpext" if KIND_BYTES[kind] > KIND_BYTES[x.kind] else "fptrunc", kind)
    if x.kind in FLOAT_KINDS:
        if KIND_BYTES[kind] < 4:
            return x.convert("fptosi", "i32").convert("trunc", kind)
        return x.convert("fptosi" if target.startswith("int") else "fptoui", kind)
    if kind in FLOAT_KINDS:
        return x.convert("sitofp" if signed else "uitofp", kind)
    if x.kind != "i1" and KIND_BYTES[kind] < KIND_BYTES[x.kind]:
        return x.convert("trunc", kind)
    return x.convert("sext" if signed else "zext", kind)


def _bfloat(x: Val) -> Val:
    """The nearest bfloat16, and of two the even one. A NaN stays one, wherever its payload lies."""
    bits = x.convert("bitcast", "i32")
    rounded = x.f.select(x.is_nan(), bits | 1 << 22, bits + (bits >> 16 & 1) + 0x7FFF)
    return (rounded & -0x10000).convert("bitcast", "float")


def _rounded_to_odd(x: Val) -> Val:
    """A float32 that rounds to the same float of 16 bits as the double does. CPUs lack the direct conversion."""
    near = x.convert("fptrunc", "float")
    back, bits = near.convert("fpext", "double"), near.convert("bitcast", "i32")
    toward_zero = bits - (abs(back) > abs(x)).convert("zext", "i32")
    return x.f.select(back.equals(x) | x.is_nan(), bits, toward_zero | 1).convert("bitcast", "float")


def _less(dtype: str, a: Val, b: Val) -> Val:
    return a.f.compare("ult", a, b) if dtype[0] in "ub" else a < b


def _extreme(dtype: str, a: Val, b: Val, largest: bool) -> Val:
    plain = a.f.select(_less(dtype, a, b) if largest else _less(dtype, b, a), b, a)
    # Adding keeps the two steps apart, so that a reduction waits only for the first.
    return a.f.select(b.is_nan(), b + b, plain) if a.kind in FLOAT_KINDS else plain


_OPERATIONS: dict[str, Callable[..., Val]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda a: -a,
    "abs": abs,
    "and": lambda a, b: a & b,
    "or": lambda a, b: a | b,
    "xor": lambda a, b: a ^ b,
    "not": lambda a: ~a,
    "equal": Val.equals,
    "is_nan": Val.is_nan,
    "where": lambda condition, a, b: a.f.select(condition, a, b),
    **{name: getattr(vector_math, name) for name in ELEMENTARY},
}
_ORDERINGS: dict[str, Callable[..., Val]] = {
    "less": _less,
    "less_equal": lambda dtype, a, b: a <= b if a.kind in FLOAT_KINDS else ~_less(dtype, b, a),
    "max": lambda dtype, a, b: _extreme(dtype, a, b, largest=True),
    "min": lambda dtype, a, b: _extreme(dtype, a, b, largest=False),
    # For a bound that is no NaN.
    "at_least": lambda dtype, a, bound: a.f.select(_less(dtype, a, bound), bound, a),
    "at_most": lambda dtype, a, bound: a.f.select(_less(dtype, bound, a), bound, a),
}
_INTRINSICS = frozenset({"sqrt", "floor", "ceil", "roundeven", "pow", "fma"})


def apply(op: str, dtype: str, *arguments: Val) -> Val:
    """An operation that cannot fail. `dtype` is that of the first argument."""
    if op in _INTRINSICS:
        return arguments[0].f.math(op, *arguments)
    if op == "fit":  # A cast to int32 of a float that is known to fit.
        return convert(arguments[0], dtype, "int32")
    return _ORDERINGS[op](dtype, *arguments) if op in _ORDERINGS else _OPERATIONS[op](*arguments)
