"""Holds the types and shapes that a file declares against those of a run."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from refrt.errors import RefrtError, printable, quoted
from refrt.model import graphs
from refrt.model.source import ModelSource
from refrt.model.types import MapType, dimensions, read_type, text, type_string
from refrt.values import dtypes
from refrt_conformance.arbiter.program import Program
from refrt_conformance.axes import evaluate, is_name
from refrt_conformance.check.findings import Finding, Kind, Severity
from refrt_conformance.check.run import Form

_REMEDIES = {
    "input": "Correct the input's declaration.",
    "output": "Correct the output's declaration, or the nodes if the declaration is what was meant.",
    "value": "Remove the stale entries of value_info, and infer shapes again.",
}


@dataclass(frozen=True)
class Declaration:
    role: str
    """One of "input", "output" and "value"."""
    value: ir.Value
    kind: Any
    sizes: tuple[int | str | None, ...] | None
    binds_names: bool
    """Within a loop, a name may stand for another size in each iteration."""

    def __str__(self) -> str:
        return f"the {self.role} {quoted(self.value.name)}"


@dataclass(frozen=True)
class Contradiction:
    declaration: Declaration
    form: Form
    clash: tuple[str, int, Declaration | None] | None = None
    """If the fault lies in a dimension's name: that name, the size that it stands for, and what gave it that.

    A formula has its size from no single declaration.
    """

    def __str__(self) -> str:
        declared, form = self.declaration, self.form
        dtype = dtypes.from_code(declared.kind.dtype) if isinstance(declared.kind, ir.TensorType) else None
        if dtype is None and declared.kind is not None:
            wanted = type_string(declared.kind)
        else:
            wanted = ("" if dtype is None else dtypes.display_name(dtype)) + _bracketed(declared.sizes)
        element = dtype if form.dtype is None else form.dtype
        actual = ("" if element is None else dtypes.display_name(element)) + _bracketed(form.shape)
        if form.kind != "tensor":
            actual = (
                form.kind if form.kind == "nothing" else f"a {form.kind}{'' if form.dtype is None else f' of {actual}'}"
            )
        sentence = f"{declared} is declared as {wanted}, but is {actual}"
        if self.clash is None:
            return sentence
        name, size, source = self.clash
        return f"{sentence}, while {quoted(name)} is {size}{'' if source is None else f' in {source}'}"

    @property
    def is_formula(self) -> bool:
        return self.clash is not None and self.clash[2] is None

    def finding(self, condition: str = "") -> Finding:
        declared, remedy = self.declaration, _REMEDIES[self.declaration.role]
        severity = Severity.WARNING if self.is_formula else Severity.ERROR
        if self.is_formula:
            remedy = "Runtimes take a formula for a mere name, but it misleads readers. Correct it."
        elif self.clash is not None and declared.role != "value":
            remedy = "One name means one size. Give axes that may differ names of their own."
        value, message = declared.value, f"{self}{condition}."
        return Finding.blaming(value.producer(), severity, Kind.DECLARATION, message, remedy, value.name)


def _bracketed(sizes: Iterable[int | str | None] | None) -> str:
    return "" if sizes is None else f"[{', '.join('?' if size is None else printable(size) for size in sizes)}]"


def declarations(source: ModelSource, program: Program) -> list[Declaration]:
    """As the file has them, inputs first. The program's own values have the types that refrt inferred."""
    main, values = source.proto.graph, _by_name(program.graph)
    found = []
    for role, infos in ("input", main.input), ("output", main.output), ("value", main.value_info):
        for info in (info for info in infos if text(info.name) in values):
            with contextlib.suppress(RefrtError):  # It names a type that refrt lacks, and so no run has.
                found.append(_declared(role, values[text(info.name)], *read_type(info.type), binds_names=True))
    bodies = zip(graphs.all_graphs(source.build().graph), graphs.all_graphs(program.graph), strict=False)
    for written, body in list(bodies)[1:]:
        values = _by_name(body)
        for value in (value for value in graphs.own_values(written) if value.name in values):
            role = "input" if value.is_graph_input() else "output" if value.is_graph_output() else "value"
            found.append(_declared(role, values[str(value.name)], value.type, value.shape, binds_names=False))
    return found


def _by_name(graph: ir.Graph) -> dict[str, ir.Value]:
    return {str(value.name): value for value in graphs.own_values(graph)}


def _declared(role: str, value: ir.Value, kind: Any, shape: ir.Shape | None, binds_names: bool) -> Declaration:
    return Declaration(role, value, kind, None if shape is None else dimensions(shape), binds_names)


def contradictions(declared: Iterable[Declaration], forms: Mapping[ir.Value, Iterable[Form]]) -> list[Contradiction]:
    """At most one for each value."""
    found: dict[ir.Value, Contradiction] = {}
    bound: dict[str, tuple[int, Declaration, Form]] = {}
    for declaration in declared:
        for form in forms.get(declaration.value) or _stored(declaration.value):
            if not _fits(form, declaration.kind, declaration.sizes):
                found.setdefault(declaration.value, Contradiction(declaration, form))
                continue
            pairs = zip(declaration.sizes or (), form.shape or (), strict=False) if declaration.binds_names else ()
            for name, size in ((str(name), size) for name, size in pairs if is_name(name)):
                meant, source, _ = bound.setdefault(name, (size, declaration, form))
                if meant != size:
                    found.setdefault(declaration.value, Contradiction(declaration, form, (name, meant, source)))
    plain = {name: size for name, (size, _, _) in bound.items() if name.isidentifier()}
    for name, (size, declaration, form) in bound.items():
        if (result := evaluate(name, plain)) is not None and result != size:
            found.setdefault(declaration.value, Contradiction(declaration, form, (name, result, None)))
    return list(found.values())


def _stored(value: ir.Value) -> Iterator[Form]:
    if (tensor := value.const_value) is not None:
        yield Form("tensor", dtypes.from_code(tensor.dtype), tuple(tensor.shape.numpy()))


def _fits(form: Form, kind: Any, sizes: tuple[int | str | None, ...] | None) -> bool:
    if isinstance(kind, ir.OptionalType):
        return form.kind == "nothing" or _fits(form, kind.elem_type, sizes)
    if kind is not None:
        if form.kind != {MapType: "map", ir.SequenceType: "sequence"}.get(type(kind), "tensor"):
            return False
        if form.dtype is not None and form.dtype != dtypes.from_code(kind.dtype):
            return False
    if sizes is None or form.shape is None:
        return True
    fixed = (size == actual for size, actual in zip(sizes, form.shape, strict=False) if isinstance(size, int))
    return len(sizes) == len(form.shape) and all(fixed)
