"""Spells the terms of a formula. The value of term 3 is called `t3`."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from refrt.compiler.ir.formula import ELEMENTARY, Formula, FormulaTerm, Sink
from refrt.compiler.ir.views import View
from refrt.providers.cuda.kernels.prelude import C_TYPES
from refrt.providers.cuda.kernels.writer import Writer, c_type, moved, packs, unrolled

_NARROWING = {"float16": "to_half", "bfloat16": "to_bfloat"}
_OPERATIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "fabs({0})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "!{0}",
    "equal": "{0} == {1}",
    "is_nan": "{0} != {0}",
    "less": "{0} < {1}",
    "less_equal": "{0} <= {1}",
    "max": "larger({0}, {1})",
    "min": "smaller({0}, {1})",
    "at_least": "{0} < {1} ? {1} : {0}",
    "at_most": "{1} < {0} ? {1} : {0}",
    "roundeven": "rint({0})",
    "pow": "pow({0}, {1})",
    "fma": "fma({0}, {1}, {2})",
    "fit": "{0}",
    **{name: f"{name}({{0}})" for name in (*ELEMENTARY, "sqrt", "floor", "ceil")},
}
_ON_INTEGERS = {  # In unsigned arithmetic, where overflow wraps.
    "add": "({u}){0} + ({u}){1}",
    "sub": "({u}){0} - ({u}){1}",
    "mul": "({u}){0} * ({u}){1}",
    "neg": "0 - ({u}){0}",
    "abs": "{0} < 0 ? 0 - ({u}){0} : ({u}){0}",
    "not": "~{0}",
    **dict.fromkeys(("floor", "ceil", "roundeven"), "{0}"),
}


def working(dtype: str) -> str:
    """What values of this type are computed in."""
    return "float32" if dtype in _NARROWING else dtype


def converted(x: str, source: str, target: str) -> str:
    """A float that becomes an integer is known to fit."""
    if source == target:
        return x
    x = f"widen({x})" if source in _NARROWING else x
    if target in _NARROWING:
        return f"{_NARROWING[target]}({x if working(source) == 'float32' else f'rounded_to_odd((double)({x}))'})"
    return f"(({x}) != 0)" if target == "bool" else f"({C_TYPES[target]})({x})"


def literal(value: float, dtype: str) -> str:
    if "float" in dtype:
        return converted(f"__int_as_float((int){np.float32(value).view(np.uint32):#x})", "float32", dtype)
    return f"({C_TYPES[dtype]}){int(value) % (1 << 64):#x}ULL"


def operation(op: str, dtype: str, result: str, *arguments: str) -> str:
    """One that cannot fail, on arguments of `dtype`."""
    wide = [converted(x, dtype, working(dtype)) for x in arguments]
    template = _ON_INTEGERS[op] if "int" in dtype and op in _ON_INTEGERS else _OPERATIONS[op]
    text = template.format(*wide, u="unsigned long long" if dtype.endswith("64") else "unsigned")
    return converted(f"({C_TYPES[working(result)]})({text})", working(result), result)


def needed_for(formula: Formula, wanted: Iterable[int], known: Collection[int] = ()) -> list[int]:
    """The terms to compute for these, in order."""
    found = set(wanted).difference(known)
    for index in reversed(range(len(formula))):
        if index in found:
            found.update(set(formula[index].arguments).difference(known))
    return sorted(found)


class Evaluation:
    """A formula on its operands, which `writer` makes parameters of its kernel."""

    def __init__(self, writer: Writer, formula: Formula, operands: Sequence[View]) -> None:
        self._writer, self._formula, self._operands = writer, formula, operands
        self.known: set[int] = set()
        """The terms that the text has declared further out."""

    def declare(self, terms: Iterable[int], at: Sequence[str], given: str = "", read: Mapping[int, str] = {}) -> str:
        """The terms for one element. `read` has the values of the operands that are already loaded."""
        lines = []
        for index in needed_for(self._formula, terms, self.known):
            term, names = self._formula[index], [f"t{argument}" for argument in self._formula[index].arguments]
            if term.op in ("load", "take"):
                position, view = int(term.detail), self._operands[int(term.detail)]
                if term.op == "take":
                    value = f"get({self._writer.source(view, at)} + {names[0]})"
                else:
                    value = read.get(position) or self._writer.element(view, at)
                value = converted(value, view.dtype.name, term.dtype)  # A widened constant lies narrow.
            else:
                value = given if term.op == "given" else self._computed(term, names)
            lines.append(f"const {C_TYPES[term.dtype]} t{index} = {value};")
        return "\n".join(lines)

    def along(
        self,
        terms: Sequence[int],
        at: Sequence[str],
        width: int,
        then: str,
        given: str = "",
        read: Mapping[int, str] = {},
    ) -> str:
        """For each `j` of `width` elements along the last axis, the terms, and then the statements `then`."""
        used = (self._formula[index] for index in needed_for(self._formula, terms, self.known))
        loaded = [int(term.detail) for term in used if term.op == "load" and term.detail not in read]
        packed = [position for position in loaded if packs(self._operands[position], -1, width)]
        loads = "\n".join(self._writer.elements(f"x{k}", self._operands[k], at, -1, width) for k in packed)
        lines = self.declare(terms, moved(at, -1, "j"), given, {k: f"x{k}.at[j]" for k in packed} | dict(read))
        return f"{{\n{loads}{unrolled('j', width)} {{\n{lines}\n{then}\n}}\n}}"

    def store(self, out: View, at: Sequence[str], width: int = 1, given: str = "", read: Mapping[int, str] = {}) -> str:
        """The result for `width` elements along the last axis. `given` and `read` may speak of `j`."""
        last = len(self._formula) - 1
        result = converted(f"t{last}", self._formula[last].dtype, out.dtype.name)
        computed = self.along([last], at, width, f"result.at[j] = {result};", given, read)
        if packs(out, -1, width):
            stored = f"put<{width}>({self._writer.target(out, at)}, result);"
        else:
            stored = f"{unrolled('j', width)} set({self._writer.target(out, moved(at, -1, 'j'))}, result.at[j]);"
        return f"{{\nPack<{c_type(out)}, {width}> result;\n{computed}\n{stored}\n}}"

    def _computed(self, term: FormulaTerm, names: Sequence[str]) -> str:
        if term.op == "number":
            return literal(float(term.detail), term.dtype)
        source = self._formula[term.arguments[0]].dtype
        if term.op == "where":
            return "{} ? {} : {}".format(*names)
        if term.op == "cast":
            truncates = "float" in source and "int" in term.dtype
            return (
                self._truncated(names[0], source, term.dtype) if truncates else converted(names[0], source, term.dtype)
            )
        if term.op == "unless":
            return self._checked("(report(table, {1}), {0})", *names)
        if term.op == "index":
            return self._checked("checked_index(table, {}, {})", *names)
        if term.op == "div" and "int" in source:
            return self._checked("checked_quotient(table, {}, {})", *names)
        return operation(term.op, source, term.dtype, *names)

    def _checked(self, template: str, *arguments: str) -> str:
        self._writer.checks = True
        return template.format(*arguments)

    def _truncated(self, x: str, source: str, target: str) -> str:
        """Out of range, int32 and int64 get what an x86 processor gives. T5 casts log(0) in every run, and drops it."""
        x, source, limits = converted(x, source, working(source)), working(source), np.iinfo(target)
        inside = f"({x} >= {literal(limits.min, source)} && {x} < {literal(limits.max + 1, source)})"
        whole = f"{inside} ? {converted(x, source, target)} : {literal(limits.min, target)}"
        return whole if target in ("int32", "int64") else self._checked("(report(table, !{}), {})", inside, whole)


def store(writer: Writer, sink: Sink, at: Sequence[str], width: int = 1, given: str = "") -> str:
    """Passes what a kernel has computed through its sink."""
    return Evaluation(writer, sink.formula, sink.operands).store(sink.out, at, width, given)


def with_given(formula: Formula, start: Sequence[FormulaTerm]) -> Formula:
    """The formula applied to the result of `start`."""
    terms, places = list(start), list[int]()
    for term in formula:
        if term.op != "given":
            terms.append(term._replace(arguments=tuple(places[argument] for argument in term.arguments)))
        places.append(len(start) - 1 if term.op == "given" else len(terms) - 1)
    return tuple(terms)
