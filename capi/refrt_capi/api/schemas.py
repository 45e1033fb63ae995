"""Operators' schemas as onnxruntime has them, and `OrtOpSchema`, in which a plugin reads one."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, NamedTuple, TypeVar

import onnx
import onnx_ir as ir

from refrt_capi.abi.handles import Handle, SlotError
from refrt_capi.abi.slots import getters, releases, slot

T = TypeVar("T")

MAX_OPSET = 2**31 - 1
"""The largest C int, which also ends a range of versions that is open."""
CONTRIB_DOMAIN = "com.microsoft"
NHWC_DOMAIN = "com.ms.internal.nhwc"
"""Here an operator takes and gives its images with the channels last."""

_FORMAT = 1


class Formal(NamedTuple):
    """An input or an output, with its type or the name of its type constraint."""

    name: str
    type_str: str


@dataclass(frozen=True)
class Schema:
    since_version: int
    inputs: Sequence[Formal]
    outputs: Sequence[Formal]
    constraints: Mapping[str, Sequence[str]]
    attributes: Mapping[str, ir.Attr | None]
    """Each with its default, if it has one."""


def find_schema(domain: str, name: str, opset: int) -> Schema | None:
    """Every fused node has an operator name of its own, so unknown names must stay out of the cache."""
    if onnx.defs.has(name, domain) and (schema := _standard_schema(domain, name, opset)):
        return schema
    rows = [row for row in _own_rows().get(domain, {}).get(name, ()) if row["since"] <= opset]
    if rows:
        return _own_schema(rows[-1])
    return find_schema("", name, opset) or find_schema(CONTRIB_DOMAIN, name, 1) if domain == NHWC_DOMAIN else None


@functools.lru_cache(maxsize=1024)
def _standard_schema(domain: str, name: str, opset: int) -> Schema | None:
    try:
        schema = onnx.defs.get_schema(name, min(opset, MAX_OPSET), domain)
    except onnx.defs.SchemaError:
        return None
    defaults = {key: attribute.default_value for key, attribute in schema.attributes.items()}
    return Schema(
        schema.since_version,
        [Formal(formal.name, formal.type_str) for formal in schema.inputs],
        [Formal(formal.name, formal.type_str) for formal in schema.outputs],
        {item.type_param_str: item.allowed_type_strs for item in schema.type_constraints},
        {key: ir.serde.deserialize_attribute(proto) if proto.type else None for key, proto in defaults.items()},
    )


@functools.cache
def _own_rows() -> Mapping[str, Mapping[str, list[Any]]]:
    """onnxruntime's own operators by domain and name, the oldest version first. tools/ort_schemas.py writes them."""
    heading, *rows = map(json.loads, resources.files(__package__).joinpath("schemas.jsonl").read_text().splitlines())
    if heading["format"] != _FORMAT:
        raise ImportError(f"schemas.jsonl has the format {heading['format']}, not {_FORMAT}.")
    found: dict[str, dict[str, list[Any]]] = {}
    for row in rows:
        found.setdefault(row["domain"], {}).setdefault(row["name"], []).append(row)
    return found


def _own_schema(row: Mapping[str, Any]) -> Schema:
    return Schema(
        row["since"],
        [Formal(*formal) for formal in row["inputs"]],
        [Formal(*formal) for formal in row["outputs"]],
        row["types"],
        {
            name: None if default is None else ir.Attr(name, ir.AttributeType[kind], default)
            for name, (kind, default) in row["attributes"].items()
        },
    )


def normalize_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


class OpSchemaTypeConstraint(Handle):
    def __init__(self, schema: Schema, name: str) -> None:
        self.name, self.allowed = name, schema.constraints[name]
        self.inputs = [position for position, formal in enumerate(schema.inputs) if formal.type_str == name]
        self.outputs = [position for position, formal in enumerate(schema.outputs) if formal.type_str == name]


class OpSchema(Handle):
    def __init__(self, schema: Schema) -> None:
        self.since_version, self.inputs, self.outputs = schema.since_version, schema.inputs, schema.outputs
        self.constraints = {name: OpSchemaTypeConstraint(schema, name) for name in schema.constraints}


def _at(items: Sequence[T], position: int) -> T:
    if position >= len(items):
        raise SlotError(f"got the index {position}, but there are only {len(items)}")
    return items[position]


@slot
def GetOpSchema(name: str, opset: int, domain: str) -> OpSchema | None:
    schema = find_schema(normalize_domain(domain), name, opset)
    return None if schema is None else OpSchema(schema).give()


@slot
def OpSchema_GetNumInputs(schema: OpSchema) -> int:
    return len(schema.inputs)


@slot
def OpSchema_GetNumOutputs(schema: OpSchema) -> int:
    return len(schema.outputs)


@slot
def OpSchema_GetInputName(schema: OpSchema, position: int) -> str:
    return _at(schema.inputs, position).name


@slot
def OpSchema_GetOutputName(schema: OpSchema, position: int) -> str:
    return _at(schema.outputs, position).name


@slot
def OpSchema_GetInputTypeConstraint(schema: OpSchema, position: int) -> OpSchemaTypeConstraint | None:
    return schema.constraints.get(_at(schema.inputs, position).type_str)


@slot
def OpSchema_GetOutputTypeConstraint(schema: OpSchema, position: int) -> OpSchemaTypeConstraint | None:
    return schema.constraints.get(_at(schema.outputs, position).type_str)


@slot
def OpSchema_GetTypeConstraintCount(schema: OpSchema) -> int:
    return len(schema.constraints)


@slot
def OpSchema_GetTypeConstraint(schema: OpSchema, position: int) -> OpSchemaTypeConstraint:
    return _at(list(schema.constraints.values()), position)


@slot
def OpSchemaTypeConstraint_GetAllowedTypes(constraint: OpSchemaTypeConstraint) -> tuple[int, int]:
    return constraint.array("uintptr_t", map(constraint.text, constraint.allowed)), len(constraint.allowed)


@slot
def OpSchemaTypeConstraint_GetInputIndices(constraint: OpSchemaTypeConstraint) -> tuple[int, int]:
    return constraint.array("size_t", constraint.inputs), len(constraint.inputs)


@slot
def OpSchemaTypeConstraint_GetOutputIndices(constraint: OpSchemaTypeConstraint) -> tuple[int, int]:
    return constraint.array("size_t", constraint.outputs), len(constraint.outputs)


getters(OpSchema, OpSchema_GetSinceVersion="since_version")
getters(OpSchemaTypeConstraint, OpSchemaTypeConstraint_GetTypeParamName="name")
releases(OpSchema)
