"""The cells of the standard: an operator version, and an element type of its first input (or else of its output)."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from onnx import defs

from refrt.ops.registry import LATEST_OPSETS
from refrt.values import dtypes
from refrt.values.dtypes import DType


@dataclass(frozen=True)
class Formal:
    """An input or an output in a schema."""

    name: str
    variable: str
    types: frozenset[str]
    """As schemas spell them, such as "seq(tensor(float))"."""
    required: bool

    @functools.cached_property
    def elements(self) -> tuple[DType, ...]:
        """The element types within `types`, in ONNX's order."""
        names = {spelling.rsplit("(", 1)[1].rstrip(")") for spelling in self.types}
        return tuple(dtype for dtype in dtypes.ALL if dtypes.schema_name(dtype) in names)


@dataclass(frozen=True, eq=False)
class Schema:
    """What is needed of one `OpSchema`, whose own properties are rebuilt on every access."""

    inputs: tuple[Formal, ...]
    outputs: tuple[Formal, ...]
    max_inputs: int
    max_outputs: int
    attributes: Mapping[str, int]
    """The `AttributeProto` type of each."""
    required_attributes: frozenset[str]
    deprecated: bool
    newest: bool

    @property
    def first(self) -> Formal:
        """The parameter whose types make the cells."""
        return (self.inputs or self.outputs)[0]

    def input(self, position: int) -> Formal:
        return self.inputs[min(position, len(self.inputs) - 1)]


@dataclass(frozen=True)
class Cell:
    domain: str
    operator: str
    version: int
    dtype: DType

    @property
    def name(self) -> str:
        return f"{self.operator}_{self.version}_{dtypes.display_name(self.dtype)}"

    @property
    def schema(self) -> Schema:
        return _schema(self.domain, self.operator, self.version)


def all_versions() -> list[tuple[str, str, int]]:
    """The domain, name and version of every schema that refrt is written for."""
    found = {(schema.domain, schema.name, schema.since_version) for schema in defs.get_all_schemas_with_history()}
    return sorted(key for key in found if key[2] <= LATEST_OPSETS.get(key[0], 0))


def all_cells() -> Iterator[Cell]:
    for key in all_versions():
        for dtype in _schema(*key).first.elements:
            yield Cell(*key, dtype)


@functools.cache
def _schema(domain: str, operator: str, version: int) -> Schema:
    schema = defs.get_schema(operator, version, domain)

    def formal(parameter: defs.OpSchema.FormalParameter) -> Formal:
        required = parameter.option != defs.OpSchema.FormalParameterOption.Optional and parameter.min_arity > 0
        return Formal(parameter.name, parameter.type_str, frozenset(parameter.types), required)

    attributes: dict[str, Any] = schema.attributes
    return Schema(
        tuple(map(formal, schema.inputs)),
        tuple(map(formal, schema.outputs)),
        schema.max_input,
        schema.max_output,
        {name: int(attribute.type) for name, attribute in attributes.items()},
        frozenset(name for name, attribute in attributes.items() if attribute.required),
        schema.deprecated,
        newest=defs.get_schema(operator, LATEST_OPSETS[domain], domain).since_version == version,
    )
