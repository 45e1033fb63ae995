"""`OrtValue`: a tensor in the host's memory or a plugin's, laid out as native code expects it."""

import itertools
import math
import weakref
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from refrt import limits
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType
from refrt_capi.abi import c
from refrt_capi.abi.handles import Handle, SlotError
from refrt_capi.abi.native import Native
from refrt_capi.abi.slots import fill, getters, releases, slot
from refrt_capi.api import types
from refrt_capi.api.allocators import HOST_POOL, Pool, aligned_bytes, pool_at
from refrt_capi.api.devices import HOST_MEMORY, MemoryInfo
from refrt_capi.api.types import TensorTypeAndShapeInfo, TypeInfo

_MAX_AXES = 64
_KINDS = {dtype: ir.DataType(dtypes.to_code(dtype)) for dtype in dtypes.ALL}
_CODES = {dtype: types.element_code(kind) for dtype, kind in _KINDS.items()}
_BITS = {dtype: dtypes.bit_width(dtype) for dtype in dtypes.ALL}


class Value(Handle):
    """To a session it is a device tensor. Its memory goes with the last reference."""

    onnx_type, is_tensor = types.TENSOR, 1
    content: Array | None = None
    """The host memory at `address`: bytes, or for strings their encodings."""
    source: object = None
    """What a queued copy into this tensor still reads."""

    def __init__(self, shape: Sequence[int], dtype: DType, info: MemoryInfo = HOST_MEMORY, address: int = 0) -> None:
        self.shape, self.dtype, self.info, self.address = tuple(shape), dtype, info, address
        self.code = _CODES[dtype]
        self.size = math.prod(self.shape)
        self.nbytes = -(-self.size * _BITS[dtype] // 8)

    def _hold(self, content: Array) -> "Value":
        self.content, self.address = content, content.ctypes.data
        return self


def is_packed(dtype: DType) -> bool:
    """Whether native code keeps several elements in a byte, where NumPy has one."""
    return _BITS[dtype] < 8


def can_cross(dtype: DType) -> bool:
    return bool(_CODES[dtype])


def from_array(array: Array) -> Value:
    """A view of the array where its layout allows, else a copy."""
    value = Value(array.shape, array.dtype)
    if array.dtype == dtypes.STRING:
        return value._hold(np.array([c.encode(text) for text in array.flat], object))
    if not (array.flags.c_contiguous and array.flags.aligned):
        array = array.copy()
    if is_packed(array.dtype):
        bits = np.unpackbits(array.reshape(-1, 1).view(np.uint8), axis=1, count=_BITS[array.dtype], bitorder="little")
        array = np.packbits(bits, bitorder="little")
    return value._hold(array)


def to_array(value: Value) -> Array:
    """The content of a value that `allocate` made on the host. It is a view, but for strings and packed types."""
    content = value.content
    assert content is not None
    if value.dtype == dtypes.STRING:
        return np.array([text.decode(errors="surrogateescape") for text in content], object).reshape(value.shape)
    if is_packed(value.dtype):
        bits = np.unpackbits(content, count=value.size * _BITS[value.dtype], bitorder="little")
        content = np.packbits(bits.reshape(value.size, _BITS[value.dtype]), axis=1, bitorder="little")
    return content.view(value.dtype).reshape(value.shape)


def allocate(shape: Sequence[int], dtype: DType, pool: Pool = HOST_POOL, stream: Handle | None = None) -> Value:
    limits.check_tensor_size(shape, dtype.itemsize)
    value = Value(shape, dtype, pool.info)
    if dtype == dtypes.STRING:
        return value._hold(np.full(value.size, b"", object))
    if pool is HOST_POOL:
        return value._hold(aligned_bytes(value.nbytes))
    if value.nbytes:
        value.address = pool.allocate(value.nbytes, stream)
        weakref.finalize(value, pool.free, value.address).atexit = False
    return value


def read_shape(sizes: c.Pointer, rank: int) -> list[int]:
    if rank > _MAX_AXES or (rank and not sizes):
        raise SlotError(f"got no valid shape, but one of {rank} axes")
    shape = [sizes[axis] for axis in range(rank)]
    if any(size < 0 for size in shape):
        raise SlotError(f"no tensor has the shape {shape}")
    return shape


def _dtype(code: int) -> DType:
    return dtypes.from_code(types.element_type(code))


@slot
def CreateTensorAsOrtValue(allocator: int, sizes: c.Pointer, rank: int, code: int) -> Value:
    return allocate(read_shape(sizes, rank), _dtype(code), pool_at(allocator)).give()


@slot
def CreateTensorWithDataAsOrtValue(
    info: MemoryInfo, address: int, size: int, sizes: c.Pointer, rank: int, code: int
) -> Value:
    value = Value(read_shape(sizes, rank), _dtype(code), info, address)
    if value.dtype == dtypes.STRING or size < value.nbytes:
        raise SlotError(f"{size} bytes cannot hold {dtypes.display_name(value.dtype)}{list(value.shape)}")
    return value.give()


@slot
def CreateTensorWithDataAndDeleterAsOrtValue(
    deleter: int, address: int, size: int, sizes: c.Pointer, rank: int, code: int
) -> Value:
    value = CreateTensorWithDataAsOrtValue(pool_at(deleter).info, address, size, sizes, rank, code)
    weakref.finalize(value, Native("OrtAllocator", deleter).call, "Free", address).atexit = False
    return value


@slot
def GetTensorData(value: Value) -> int:
    if value.dtype == dtypes.STRING:
        raise SlotError("strings are read with GetStringTensorContent, and written with FillStringTensor")
    return value.address


@slot
def GetTensorMutableData(value: Value) -> int:
    return GetTensorData(value)


@slot
def GetTensorTypeAndShape(value: Value) -> TensorTypeAndShapeInfo:
    return TensorTypeAndShapeInfo(value.code, value.shape).give()


@slot
def GetTypeInfo(value: Value) -> TypeInfo:
    return TypeInfo(ir.TensorType(_KINDS[value.dtype]), value.shape).give()


@slot
def GetTensorElementTypeAndShapeDataReference(value: Value) -> tuple[int, int, int]:
    return value.code, value.array("int64_t", value.shape) if value.shape else 0, len(value.shape)


def _strings(value: Value) -> Array:
    if value.dtype != dtypes.STRING or value.content is None:
        raise SlotError(f"wants a tensor of strings, not of {dtypes.display_name(value.dtype)}")
    return value.content


def _copy_out(target: int, room: int, content: bytes) -> None:
    if room < len(content):
        raise SlotError(f"needs a buffer of {len(content)} bytes, but got {room}")
    c.write_bytes(target, content)


@slot
def GetStringTensorDataLength(value: Value) -> int:
    return sum(map(len, _strings(value)))


@slot
def GetStringTensorContent(value: Value, target: int, room: int, offsets: c.Pointer, offset_count: int) -> None:
    fill(offsets, offset_count, list(itertools.accumulate(map(len, _strings(value)), initial=0))[:-1])
    _copy_out(target, room, b"".join(_strings(value)))


@slot
def GetStringTensorElementLength(value: Value, index: int) -> int:
    return len(_strings(value)[index])


@slot
def GetStringTensorElement(value: Value, room: int, index: int, target: int) -> None:
    _copy_out(target, room, _strings(value)[index])


@slot
def FillStringTensor(value: Value, texts: c.Pointer, count: int) -> None:
    if count != value.size:
        raise SlotError(f"got {count} strings for a tensor of {value.size}")
    for index in range(count):
        FillStringTensorElement(value, c.read_text(texts[index]), index)


@slot
def FillStringTensorElement(value: Value, text: str, index: int) -> None:
    _strings(value)[index] = c.encode(text)


getters(
    Value,
    IsTensor="is_tensor",
    HasValue="is_tensor",
    GetValueType="onnx_type",
    GetTensorSizeInBytes="nbytes",
    GetTensorMemoryInfo="info",
    Value_GetMemoryDevice="info.device",
)
releases(Value)
