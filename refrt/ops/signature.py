"""What one version of an operator takes and gives: from its ONNX schema, or else from its Python function."""

import functools
import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, defs

from refrt.errors import UnsupportedError, quoted, suggestion
from refrt.model.structure import canonical_domain
from refrt.ops import registry
from refrt.ops.registry import (
    CHANNELS_LAST_DOMAIN,
    EXPERIMENTAL,
    GLOBAL,
    LATEST_OPSETS,
    Operator,
    OperatorRegistry,
    qualified_name,
)
from refrt.ops.subgraphs import Subgraph
from refrt.values import dtypes
from refrt.values.dtypes import DType

CONTEXT_KEYWORDS = frozenset({"version", "output_count", "double"})
"""Keywords that a kernel may ask for beside its attributes."""

HINT_ATTRIBUTES = frozenset({"consumed_inputs"})
"""Attributes of early opsets that advise on memory and have no bearing on a result."""

UNBOUNDED = 2**31 - 1
"""What schemas give as the greatest count of a variadic parameter."""


@dataclass(frozen=True)
class Parameter:
    """An input or an output. Parameters with one `variable` have one type, unless they are `mixed`."""

    name: str
    variable: str
    allowed: frozenset[str] | None
    """Types as schemas spell them, such as "tensor(float)". None allows any."""
    optional: bool = False
    variadic: bool = False
    mixed: bool = False
    fallback: "Parameter | None" = None
    """What gives an output its type when the node omits the input that would."""


@dataclass(frozen=True)
class Attribute:
    name: str
    kind: str | None
    """The `AttributeProto` type in lower case, such as "ints". None allows any."""
    required: bool
    default: Any = None


@dataclass(frozen=True, eq=False)
class Signature:
    domain: str
    name: str
    version: int
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    attributes: Mapping[str, Attribute]
    input_counts: range
    output_counts: range
    standard: bool
    """Whether it comes from an ONNX schema."""

    @property
    def label(self) -> str:
        return f"{qualified_name(self.domain, self.name)}-{self.version}"

    def input(self, position: int) -> Parameter:
        return self.inputs[min(position, len(self.inputs) - 1)]

    def output(self, position: int) -> Parameter:
        return self.outputs[min(position, len(self.outputs) - 1)]

    def output_dtypes(self, given: Mapping[int, DType | None], count: int) -> list[DType | None]:
        """The element types of the first `count` outputs, where the inputs settle them.

        Args:
            given: By position, the type of each input that the node has, or None if that is not known.
        """
        bound: dict[str, DType | None] = {}
        for position, dtype in given.items():
            parameter = self.input(position)
            if not parameter.mixed and bound.get(parameter.variable) is None:
                bound[parameter.variable] = dtype
        return [_output_dtype(self.output(position), bound) for position in range(count)]

    def __str__(self) -> str:
        def parameter(p: Parameter) -> str:
            return f"{p.name}{'?' * p.optional}{'...' * p.variadic}" + (f": {p.variable}" if self.standard else "")

        def attribute(a: Attribute) -> str:
            return a.name + (f": {a.kind}" if a.kind else "") + ("" if a.required else f" = {a.default!r}")

        arguments = [parameter(p) for p in self.inputs]
        if self.attributes:
            arguments += ["*", *map(attribute, self.attributes.values())]
        return f"{self.label}({', '.join(arguments)}) -> {', '.join(map(parameter, self.outputs))}"


def _output_dtype(parameter: Parameter, bound: Mapping[str, DType | None]) -> DType | None:
    if parameter.mixed:
        return None
    if parameter.fallback is not None and parameter.variable not in bound:
        return _output_dtype(parameter.fallback, bound)
    if (dtype := bound.get(parameter.variable)) is not None:
        return dtype
    if parameter.allowed is not None and len(parameter.allowed) == 1:
        (only,) = parameter.allowed
        if only.startswith("tensor("):
            return dtypes.from_schema_name(only[len("tensor(") : -1])
    return None


def resolve(domain: str, name: str, opset: int, operators: OperatorRegistry = GLOBAL) -> tuple[Operator, Signature]:
    """The implementation and signature of an operator as a model that imports `opset` means it.

    Exporters and optimizers write operators into models of an opset that does not have them yet. Such a node means
    the operator's first version.
    """
    domain = canonical_domain(domain)
    candidates = registry.versions_of(domain, name, operators)
    schema = _schema(domain, name, opset)
    if domain in LATEST_OPSETS:
        _refuse_newer(domain, name, opset, schema)
        if schema is None and (first := _first_schema(domain, name)) is not None:
            if former := [operator for operator in candidates if operator.covers(EXPERIMENTAL)]:
                return former[0], _from_function(former[0])
            schema = first
    for operator in candidates:
        if schema is not None and (operator.covers(schema.version) or operator.covers(opset)):
            return operator, schema
        if schema is None and operator.covers(opset) and _schema(domain, name, UNBOUNDED) is None:
            return operator, _from_function(operator)
    where = _where(domain, opset)
    known = {operator.name for operator in registry.all_operators() if operator.domain == domain} - {name}
    remedy = "Register one with @refrt.op, load a plugin provider that has it, or export the model without it."
    raise UnsupportedError(
        f"no kernel implements the operator {quoted(name)} ({where}).{suggestion(name, known)}\n{remedy}"
    )


@functools.lru_cache(maxsize=1024)
def _first_schema(domain: str, name: str) -> Signature | None:
    """The first version of a standard operator, for the opsets before it."""
    first = next(filter(None, (_schema(domain, name, v) for v in range(1, LATEST_OPSETS[domain] + 1))), None)
    if first is None or name != "LayerNormalization":
        return first
    # onnxruntime's optimizer folds the casts around one into it, so the scale has a type of its own, which Y takes.
    scale, bias, y = (replace(p, variable="V") for p in (*first.inputs[1:], first.outputs[0]))
    return replace(first, inputs=(first.inputs[0], scale, bias), outputs=(y, *first.outputs[1:]))


def _where(domain: str, opset: int) -> str:
    return f"domain {quoted(domain or 'ai.onnx')}, opset {opset}"


def newest_opset(domain: str) -> int:
    """The last opset of a standard domain that both refrt and the installed onnx know."""
    return min(LATEST_OPSETS[domain], _installed_opset(domain))


def _refuse_newer(domain: str, name: str, opset: int, schema: Signature | None) -> None:
    """An operator never runs with an older meaning than its model gives it."""
    latest, installed = LATEST_OPSETS[domain], _installed_opset(domain)
    if opset > max(latest, installed) or (schema is not None and schema.version > latest):
        last, lagging = latest, "refrt"
    elif opset > installed:
        last, lagging = installed, "onnx"
    else:
        return
    raise UnsupportedError(
        f"the operator {quoted(name)} ({_where(domain, opset)}) is newer than opset {last}, the last that {lagging} "
        f"knows.\nUpgrade {lagging}, or export the model for an older opset."
    )


@functools.cache
def _installed_opset(domain: str) -> int:
    _, newest = defs.C.schema_version_map().get(domain, (0, 0))
    return int(newest)


@functools.lru_cache(maxsize=8192)
def _schema(domain: str, name: str, opset: int) -> Signature | None:
    if domain == CHANNELS_LAST_DOMAIN:  # Its operators have the standard versions and schemas, but only one output.
        twin = _schema("", name, opset)
        return twin and replace(twin, domain=domain, output_counts=range(1, 2))
    try:
        schema = defs.get_schema(name, min(max(opset, 0), UNBOUNDED), domain)
    except (defs.SchemaError, TypeError):
        return None
    if schema.since_version != opset:
        return _schema(domain, name, schema.since_version)
    option = defs.OpSchema.FormalParameterOption

    def parameter(p: Any) -> Parameter:
        variadic = p.option == option.Variadic
        mixed = variadic and not p.is_homogeneous
        return Parameter(p.name, p.type_str, frozenset(p.types), p.option == option.Optional, variadic, mixed)

    attributes = {
        key: Attribute(key, _attribute_kind(a.type), a.required, _default(a.default_value))
        for key, a in sorted(schema.attributes.items())
    }
    return Signature(
        domain,
        name,
        schema.since_version,
        tuple(map(parameter, schema.inputs)),
        tuple(map(parameter, schema.outputs)),
        attributes,
        range(schema.min_input, schema.max_input + 1),
        range(schema.min_output, schema.max_output + 1),
        standard=True,
    )


def _attribute_kind(kind: Any) -> str:
    """onnx's stubs lack the name of this enumeration."""
    return str(kind.name).lower()


def _default(proto: AttributeProto) -> Any:
    if proto.type == AttributeProto.UNDEFINED:
        return None
    value = onnx.helper.get_attribute_value(proto)
    if isinstance(value, list):
        return tuple(item.decode() if isinstance(item, bytes) else item for item in value)
    return value.decode() if isinstance(value, bytes) else value


_KINDS = {"int": "int", "float": "float", "str": "string"}
_ANNOTATION = re.compile(r"(int|float|str)|(?:Sequence|list|tuple)\[(int|float|str)(?:, \.\.\.)?\]")


def _annotated_kind(annotation: object) -> str | None:
    """The kind of attribute that an annotation asks for. It goes by the text, as a postponed one is nothing else."""
    if annotation in (Subgraph, Subgraph | None):
        return "graph"
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    match = _ANNOTATION.fullmatch(text.removesuffix(" | None").removeprefix("collections.abc."))
    if match is None:
        return None
    return _KINDS[match[1]] if match[1] else f"{_KINDS[match[2]]}s"


@functools.lru_cache(maxsize=1024)
def _from_function(operator: Operator) -> Signature:
    """Every input gets a type variable of its own name, which `operator.types` may then give to an output."""
    inputs = tuple(
        Parameter(p.name, p.name, None, p.default is not p.empty, variadic, variadic)
        for p in operator.inputs
        for variadic in [p.kind is p.VAR_POSITIONAL]
    )
    names = {p.name for p in inputs}

    def output(position: int, rule: Any) -> Parameter:
        name, optional = f"output_{position}", position > 0
        if isinstance(rule, tuple):
            return Parameter(name, rule[0], None, optional, fallback=output(position, rule[1]))
        if isinstance(rule, str) and rule in names:
            return Parameter(name, rule, None, optional)
        fixed = f"tensor({dtypes.schema_name(np.dtype(rule))})"
        return Parameter(name, fixed, frozenset({fixed}), optional)

    def attribute(p: inspect.Parameter) -> Attribute:
        required = p.default is p.empty
        return Attribute(p.name, _annotated_kind(p.annotation), required, None if required else p.default)

    if operator.types is None:
        outputs: tuple[Parameter, ...] = (Parameter("outputs", "", None, variadic=True, mixed=True),)
    else:
        outputs = tuple(output(position, rule) for position, rule in enumerate(operator.types))
    max_inputs = UNBOUNDED if any(p.variadic for p in inputs) else len(inputs)
    return Signature(
        operator.domain,
        operator.name,
        operator.since,
        inputs,
        outputs,
        {name: attribute(p) for name, p in operator.keywords.items() if name not in names | CONTEXT_KEYWORDS},
        range(sum(not (p.optional or p.variadic) for p in inputs), max_inputs + 1),
        range(1, (UNBOUNDED if operator.types is None else len(outputs)) + 1),
        standard=False,
    )
