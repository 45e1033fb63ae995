"""Types and shapes, as they are known before a run or found in a tensor."""

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from refrt.model.types import MapType, dimensions
from refrt_capi.abi import c
from refrt_capi.abi.handles import Handle
from refrt_capi.abi.slots import getters, releases, slot
from refrt_capi.abi.table import CONSTANTS

UNKNOWN, TENSOR, SEQUENCE, MAP = (CONSTANTS[f"ONNX_TYPE_{kind}"] for kind in ("UNKNOWN", "TENSOR", "SEQUENCE", "MAP"))
_KINDS = {
    ir.TensorType: TENSOR,
    ir.SequenceType: SEQUENCE,
    ir.OptionalType: CONSTANTS["ONNX_TYPE_OPTIONAL"],
    MapType: MAP,
}

_Dimensions = Sequence[int | str | None]


def element_code(element_type: ir.DataType) -> int:
    """The C enum's number for a type, which is not always ONNX's. It is 0 for a type that the enum lacks."""
    return CONSTANTS.get(f"ONNX_TENSOR_ELEMENT_DATA_TYPE_{element_type.name}", 0)


class TensorTypeAndShapeInfo(Handle):
    def __init__(self, code: int, shape: _Dimensions | None) -> None:
        self.code, self.has_shape = code, shape is not None
        self.sizes = [size if isinstance(size, int) else -1 for size in shape or ()]
        self.symbols = [size if isinstance(size, str) else "" for size in shape or ()]


class _Container(Handle):
    def __init__(self, kind: Any, shape: _Dimensions | None) -> None:
        self._element, self._shape = kind.elem_type, shape
        self.key_code = element_code(kind.key_type) if isinstance(kind, MapType) else 0

    @property
    def new_element_type(self) -> "TypeInfo":
        return TypeInfo(self._element, self._shape).give()


class SequenceTypeInfo(_Container):
    pass


class OptionalTypeInfo(_Container):
    pass


class MapTypeInfo(_Container):
    pass


class TypeInfo(Handle):
    """Of the four views, the one that fits the type is set."""

    def __init__(self, kind: Any, shape: _Dimensions | None) -> None:
        self._described = kind, shape
        self.kind = _KINDS.get(type(kind), UNKNOWN)
        self.tensor = TensorTypeAndShapeInfo(element_code(kind.dtype), shape) if self.kind == TENSOR else None
        self.sequence = SequenceTypeInfo(kind, shape) if isinstance(kind, ir.SequenceType) else None
        self.optional = OptionalTypeInfo(kind, shape) if isinstance(kind, ir.OptionalType) else None
        self.map = MapTypeInfo(kind, None) if isinstance(kind, MapType) else None

    def copy(self) -> "TypeInfo":
        return TypeInfo(*self._described)


def type_info(value: ir.Value) -> TypeInfo:
    if value.type is None:  # Plugins expect a type. They decline a tensor of undefined elements, but fail on NULL.
        return TypeInfo(ir.TensorType(ir.DataType.UNDEFINED), None)
    if value.const_value is not None:
        return TypeInfo(value.type, value.const_value.shape.numpy())
    return TypeInfo(value.type, None if value.shape is None else dimensions(value.shape))


@slot
def GetDenotationFromTypeInfo(info: TypeInfo) -> tuple[str, int]:
    return "", 0


@slot
def CreateTensorTypeAndShapeInfo() -> TensorTypeAndShapeInfo:
    return TensorTypeAndShapeInfo(0, None).give()


@slot
def SetTensorElementType(info: TensorTypeAndShapeInfo, code: int) -> None:
    info.code = code


@slot
def SetDimensions(info: TensorTypeAndShapeInfo, sizes: c.Pointer, rank: int) -> None:
    info.sizes, info.has_shape = [sizes[axis] for axis in range(rank)], True
    info.symbols = (info.symbols + [""] * rank)[:rank]


@slot
def SetSymbolicDimensions(info: TensorTypeAndShapeInfo, symbols: c.Pointer, rank: int) -> None:
    info.symbols, info.has_shape = [c.read_text(symbols[axis]) for axis in range(rank)], True
    info.sizes = (info.sizes + [-1] * rank)[:rank]


@slot
def GetDimensionsCount(info: TensorTypeAndShapeInfo) -> int:
    return len(info.sizes)


@slot
def GetDimensions(info: TensorTypeAndShapeInfo, target: c.Pointer, room: int) -> None:
    for axis, size in enumerate(info.sizes[:room]):
        target[axis] = size


@slot
def GetSymbolicDimensions(info: TensorTypeAndShapeInfo, target: c.Pointer, room: int) -> None:
    for axis, symbol in enumerate(info.symbols[:room]):
        target[axis] = info.text(symbol)


@slot
def GetTensorShapeElementCount(info: TensorTypeAndShapeInfo) -> int:
    return int(c.ffi.cast("size_t", -1 if -1 in info.sizes else math.prod(info.sizes)))


getters(
    TypeInfo,
    GetOnnxTypeFromTypeInfo="kind",
    CastTypeInfoToTensorInfo="tensor",
    CastTypeInfoToSequenceTypeInfo="sequence",
    CastTypeInfoToOptionalTypeInfo="optional",
    CastTypeInfoToMapTypeInfo="map",
)
getters(TensorTypeAndShapeInfo, GetTensorElementType="code", TensorTypeAndShape_HasShape="has_shape")
getters(SequenceTypeInfo, GetSequenceElementType="new_element_type")
getters(OptionalTypeInfo, GetOptionalContainedTypeInfo="new_element_type")
getters(MapTypeInfo, GetMapKeyType="key_code", GetMapValueType="new_element_type")
releases(TypeInfo, TensorTypeAndShapeInfo)
