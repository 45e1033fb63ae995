"""Strings, types and shapes between protobuf and the IR, with the map type that the IR lacks."""

import functools
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from onnx import GraphProto, ModelProto, TypeProto

from refrt.errors import UnsupportedError
from refrt.values import dtypes

_ELEMENT_TYPES = {dtypes.schema_name(dtype): ir.DataType(dtypes.to_code(dtype)) for dtype in dtypes.ALL}


@dataclass(unsafe_hash=True)
class MapType:
    """It has the members that the IR asks of every type."""

    key_type: ir.DataType
    elem_type: Any
    denotation: str | None = None

    @property
    def dtype(self) -> ir.DataType:
        return ir.DataType(self.elem_type.dtype)


def text(field: str | bytes) -> str:
    """A string field. Protobuf gives one that is not UTF-8 as bytes, which are kept readable and distinct."""
    return field if isinstance(field, str) else field.decode(errors="backslashreplace")


def read_metadata(proto: ModelProto | GraphProto) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in proto.metadata_props}


def read_type(proto: TypeProto) -> tuple[Any, ir.Shape | None]:
    """The IR's type and shape; either is None when it is not declared. A negative size stands for an unknown one."""
    kind = proto.WhichOneof("value")
    if kind is None:
        return None, None
    inner = getattr(proto, kind)
    if kind in ("tensor_type", "sparse_tensor_type"):
        shape = ir.Shape([_dimension(d) for d in inner.shape.dim]) if inner.HasField("shape") else None
        return (ir.TensorType(_element_type(inner.elem_type)) if inner.elem_type else None), shape
    if kind == "map_type":
        values, _ = read_type(inner.value_type)
        return values and MapType(_element_type(inner.key_type), values), None
    if kind in ("sequence_type", "optional_type"):
        element, shape = read_type(inner.elem_type)
        return element and (ir.SequenceType if kind == "sequence_type" else ir.OptionalType)(element), shape
    raise UnsupportedError(f"values of the type {kind} are not supported.")


def _element_type(code: int) -> ir.DataType:
    dtypes.from_code(code)
    return ir.DataType(code)


def _dimension(proto: Any) -> int | str | None:
    if proto.HasField("dim_value"):
        return int(proto.dim_value) if proto.dim_value >= 0 else None
    return text(proto.dim_param) or None


def write_type(proto: TypeProto, kind: Any, shape: ir.Shape | None) -> None:
    if isinstance(kind, MapType):
        proto.map_type.key_type = kind.key_type
        write_type(proto.map_type.value_type, kind.elem_type, None)
    elif isinstance(kind, ir.SequenceType):
        write_type(proto.sequence_type.elem_type, kind.elem_type, shape)
    elif isinstance(kind, ir.OptionalType):
        write_type(proto.optional_type.elem_type, kind.elem_type, shape)
    elif kind is not None:
        proto.tensor_type.elem_type = kind.dtype
        if shape is not None:
            proto.tensor_type.shape.SetInParent()
            for size in dimensions(shape):
                dimension = proto.tensor_type.shape.dim.add()
                if size is not None:
                    setattr(dimension, "dim_value" if isinstance(size, int) else "dim_param", size)


def dimensions(shape: ir.Shape) -> tuple[int | str | None, ...]:
    """A size, a symbol's name, or None, for each axis."""
    return tuple(d if isinstance(d, int) else d.value for d in shape)


def type_string(kind: Any) -> str:
    """A type as schemas spell it, such as "seq(map(int64,tensor(float)))"."""
    if isinstance(kind, MapType):
        return f"map({dtypes.schema_name(dtypes.from_code(kind.key_type))},{type_string(kind.elem_type)})"
    if isinstance(kind, ir.SequenceType | ir.OptionalType):
        return f"{'seq' if isinstance(kind, ir.SequenceType) else 'optional'}({type_string(kind.elem_type)})"
    return "unknown" if kind is None else f"tensor({dtypes.schema_name(dtypes.from_code(kind.dtype))})"


@functools.lru_cache(maxsize=256)
def parse_type(spelled: str) -> Any:
    """The type that `type_string` spells so. It is shared, and must not be changed."""
    head, _, inner = spelled.removesuffix(")").partition("(")
    if head == "map":
        key, _, item = inner.partition(",")
        return MapType(_ELEMENT_TYPES[key], parse_type(item))
    if head in ("seq", "optional"):
        return (ir.SequenceType if head == "seq" else ir.OptionalType)(parse_type(inner))
    return ir.TensorType(_ELEMENT_TYPES[inner]) if head == "tensor" else None
