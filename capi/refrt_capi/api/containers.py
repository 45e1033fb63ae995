"""Sequences, maps and optionals as `OrtValue`s. A kernel can read sequences, but has no slot to output one."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.model.types import MapType
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType
from refrt_capi.abi import c, handles
from refrt_capi.abi.handles import SlotError
from refrt_capi.abi.slots import read_addresses, slot
from refrt_capi.api import types, values
from refrt_capi.api.allocators import require_host_allocator
from refrt_capi.api.values import AnyValue, Value

_KEY_DTYPES = (dtypes.STRING, np.dtype(np.int64))


class SequenceValue(AnyValue):
    onnx_type = types.SEQUENCE

    def __init__(self, items: Iterable[Any], kind: Any) -> None:
        """The items are arrays or dicts, of the type `kind`."""
        self.items, self.item_type = list(items), kind

    def type_info(self) -> types.TypeInfo:
        return types.TypeInfo(ir.SequenceType(self.item_type), None)


class MapValue(AnyValue):
    """The C API shows it as two tensors: its keys in order, and their values."""

    onnx_type = types.MAP

    def __init__(self, entries: Mapping[Any, Any], kind: MapType) -> None:
        self.entries, self.type = entries, kind

    def type_info(self) -> types.TypeInfo:
        return types.TypeInfo(self.type, None)

    def columns(self) -> tuple[Array, Array]:
        keys = sorted(self.entries)
        items = np.array([self.entries[key] for key in keys], dtypes.from_code(self.type.dtype))
        return np.array(keys, dtypes.from_code(self.type.key_type)), items


class EmptyOptional(AnyValue):
    """An optional that holds something is passed as that thing."""

    onnx_type, has_value = types.UNKNOWN, False


def content_dtype(kind: Any) -> DType | None:
    """That of the tensors in a value of this type. It is None for one that holds maps or nested sequences."""
    for container in (ir.OptionalType, ir.SequenceType):
        kind = kind.elem_type if isinstance(kind, container) else kind
    return dtypes.from_code(kind.dtype) if isinstance(kind, ir.TensorType) else None


def to_python(value: AnyValue) -> Any:
    """A value on the host as a session takes it: an array, a list, a dict or None."""
    if isinstance(value, Value):
        return values.to_array(value)
    if isinstance(value, SequenceValue):
        return value.items
    return value.entries if isinstance(value, MapValue) else None


def from_python(content: Any, kind: Any) -> AnyValue:
    """The other way. `kind` is the declared type, which a container that is empty does not show."""
    if isinstance(content, np.ndarray):
        return values.from_array(content)
    if content is None:
        return EmptyOptional()
    if kind is None:
        raise SlotError("the model declares no type for a sequence or map that it outputs", "ORT_NOT_IMPLEMENTED")
    kind = kind.elem_type if isinstance(kind, ir.OptionalType) else kind
    return MapValue(content, kind) if isinstance(kind, MapType) else SequenceValue(content, kind.elem_type)


def _parts(container: AnyValue) -> tuple[Any, ...] | list[Any]:
    if isinstance(container, MapValue):
        return container.columns()
    if not isinstance(container, SequenceValue):
        raise SlotError("wants a sequence or a map", "ORT_FAIL")
    return container.items


@slot
def GetValueCount(container: AnyValue) -> int:
    return len(_parts(container))


@slot
def GetValue(container: AnyValue, position: int, allocator: int) -> AnyValue:
    parts = _parts(container)
    if not 0 <= position < len(parts):
        raise SlotError(f"got the index {position} for a value of {len(parts)} parts")
    require_host_allocator(allocator)
    kind = container.item_type if isinstance(container, SequenceValue) else None
    return from_python(parts[position].copy(), kind).give()


@slot
def CreateValue(parts: c.Pointer, count: int, onnx_type: int) -> AnyValue:
    """It holds copies of its parts."""
    given = [handles.resolve(number, AnyValue, "OrtApi.CreateValue") for number in read_addresses(parts, count)]
    if onnx_type not in (types.SEQUENCE, types.MAP) or not given:
        raise SlotError("makes a sequence or a map, from one value or more")
    kinds, contents = [_part_type(value) for value in given], [to_python(value).copy() for value in given]
    if onnx_type == types.SEQUENCE:
        if any(kind != kinds[0] for kind in kinds):
            raise SlotError("the items of a sequence must have one type")
        return SequenceValue(contents, kinds[0]).give()
    if count != 2 or any(np.ndim(column) != 1 for column in contents) or len(contents[0]) != len(contents[1]):
        raise SlotError("a map is made of two tensors of one axis and one length: its keys and its values")
    if contents[0].dtype not in _KEY_DTYPES:
        raise SlotError("the keys of a map are strings or int64")
    return MapValue(dict(zip(contents[0].tolist(), contents[1], strict=True)), MapType(kinds[0].dtype, kinds[1])).give()


def _part_type(value: AnyValue) -> Any:
    if isinstance(value, MapValue):
        return value.type
    if not (isinstance(value, Value) and value.info.device.on_host):
        raise SlotError("the parts of a container are maps, or tensors on the host")
    return values.tensor_type(value.dtype)
