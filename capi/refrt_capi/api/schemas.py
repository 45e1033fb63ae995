"""`OrtOpSchema`: ONNX's schemas, in which a plugin looks up the names of the type constraints for its kernels."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import onnx

from refrt_capi.abi.handles import Handle, SlotError
from refrt_capi.abi.slots import getters, releases, slot

T = TypeVar("T")

MAX_OPSET = 2**31 - 1
"""The largest C int, which also ends a range of versions that is open."""


def find_schema(domain: str, name: str, opset: int) -> onnx.defs.OpSchema | None:
    """Every fused node has an operator name of its own, so unknown names must stay out of the cache."""
    return _schema(domain, name, opset) if onnx.defs.has(name, domain) else None


@functools.lru_cache(maxsize=1024)
def _schema(domain: str, name: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(name, min(opset, MAX_OPSET), domain)
    except onnx.defs.SchemaError:
        return None


def normalize_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


class OpSchemaTypeConstraint(Handle):
    def __init__(self, schema: onnx.defs.OpSchema, name: str, allowed: Sequence[str]) -> None:
        self.name, self.allowed = name, allowed
        self.inputs = [position for position, formal in enumerate(schema.inputs) if formal.type_str == name]
        self.outputs = [position for position, formal in enumerate(schema.outputs) if formal.type_str == name]


class OpSchema(Handle):
    def __init__(self, schema: onnx.defs.OpSchema) -> None:
        self.since_version, self.inputs, self.outputs = schema.since_version, schema.inputs, schema.outputs
        self.constraints = {
            item.type_param_str: OpSchemaTypeConstraint(schema, item.type_param_str, item.allowed_type_strs)
            for item in schema.type_constraints
        }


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
