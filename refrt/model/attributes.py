"""Reads a node's attributes from protobuf."""

from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx import AttributeProto, GraphProto

from refrt.errors import InvalidModelError, quoted
from refrt.model.tensors import TensorReader
from refrt.model.types import read_type

# For each type, the field that holds one value and the field that holds a list of them.
_FIELDS = {
    "FLOAT": ("f", "floats"),
    "INT": ("i", "ints"),
    "STRING": ("s", "strings"),
    "TENSOR": ("t", "tensors"),
    "GRAPH": ("g", "graphs"),
    "SPARSE_TENSOR": ("sparse_tensor", "sparse_tensors"),
    "TYPE_PROTO": ("tp", "type_protos"),
}
_FIELD_OF = {kind + "S" * plural: fields[plural] for kind, fields in _FIELDS.items() for plural in (0, 1)}


def read_attribute(
    name: str, proto: AttributeProto, tensors: TensorReader, read_graph: Callable[[GraphProto], ir.Graph]
) -> ir.Attr:
    """A sparse tensor becomes a dense one."""
    kind = AttributeProto.AttributeType.Name(proto.type) if proto.type else _undeclared_kind(proto)
    if kind not in _FIELD_OF or not isinstance(name, str):
        raise InvalidModelError(f"the attribute {quoted(name)} has no value of a known type.")
    readers: dict[str, Callable[[Any], Any]] = {
        # Bytes that are no UTF-8, as in a compiled blob, come back whole when they are encoded the same way.
        "STRING": lambda raw: raw.decode(errors="surrogateescape"),
        "TENSOR": tensors.dense,
        "SPARSE_TENSOR": tensors.sparse,
        "GRAPH": read_graph,
        "TYPE_PROTO": lambda declared: ir.TypeAndShape(*read_type(declared)),
    }
    read, content = readers.get(kind.removesuffix("S")), getattr(proto, _FIELD_OF[kind])
    if kind.endswith("S"):
        value = list(map(read, content)) if read else content[:]
    else:
        value = read(content) if read else content
    return ir.Attr(name, ir.AttributeType[kind.removeprefix("SPARSE_")], value)


def _undeclared_kind(proto: AttributeProto) -> str:
    """The first IR version had no `type` field: the one that is filled tells."""
    filled = {descriptor.name for descriptor, _ in proto.ListFields()}
    return next((kind for kind, field in _FIELD_OF.items() if field in filled), "")
