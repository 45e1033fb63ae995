"""`OrtValue`: a tensor in the host's memory or a plugin's, laid out as native code expects it."""

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Self

import numpy as np
import onnx_ir as ir

from refrt import limits
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType
from refrt_capi.abi import c
from refrt_capi.abi.handles import Handle, SlotError
from refrt_capi.abi.slots import fill, fill_bytes, getters, read_texts, releases, slot
from refrt_capi.api import types
from refrt_capi.api.allocators import HOST_POOL, Pool, aligned_bytes, pool_at, struct_at
from refrt_capi.api.devices import HOST_MEMORY, MemoryInfo
from refrt_capi.api.types import TensorTypeAndShapeInfo, TypeInfo

_ELEMENT_TYPES = {dtype: ir.DataType(dtypes.to_code(dtype)) for dtype in dtypes.ALL}
_CODES = {dtype: types.element_code(element_type) for dtype, element_type in _ELEMENT_TYPES.items()}
_DTYPES = {code: dtype for dtype, code in _CODES.items() if code}
_BITS = {dtype: dtypes.bit_width(dtype) for dtype in dtypes.ALL}


class AnyValue(Handle):
    """What every `OrtValue` can be asked, be it a tensor or not."""

    onnx_type: int
    has_value = True

    def type_info(self) -> TypeInfo:
        raise SlotError("the value is an empty optional")

    def alias(self) -> Self:
        """Another handle for the same content, which is released by itself."""
        alias = object.__new__(type(self))
        vars(alias).update(vars(self), _original=self)
        vars(alias).pop("_number", None)
        return alias


class Value(AnyValue):
    """A tensor, which to a session is a device tensor. Its memory goes with the last reference."""

    onnx_type = types.TENSOR
    content: Array | None = None
    """The host memory at `address`: bytes, or for strings their encodings."""
    source: object = None
    """What a queued copy into this tensor still reads."""

    def __init__(self, shape: Sequence[int], dtype: DType, info: MemoryInfo = HOST_MEMORY, address: int = 0) -> None:
        self.shape, self.dtype, self.info, self.address = tuple(shape), dtype, info, address
        self.code = _CODES[dtype]
        self.size = math.prod(self.shape)
        self.nbytes = -(-self.size * _BITS[dtype] // 8)

    def type_info(self) -> TypeInfo:
        return TypeInfo(tensor_type(self.dtype), self.shape)


def _holding(value: Value, content: Array, borrowed: bool = False) -> Value:
    """As in onnxruntime, an empty tensor's data is NULL, unless the memory is the caller's."""
    value.content, value.address = content, content.ctypes.data if value.size or borrowed else 0
    return value


def tensor_type(dtype: DType) -> ir.TensorType:
    return ir.TensorType(_ELEMENT_TYPES[dtype])


def is_packed(dtype: DType) -> bool:
    """Whether native code keeps several elements in a byte, where NumPy has one."""
    return _BITS[dtype] < 8


def is_viewable(dtype: DType) -> bool:
    """Whether native code and NumPy lay such elements out alike."""
    return dtype != dtypes.STRING and not is_packed(dtype)


def can_cross(dtype: DType) -> bool:
    return bool(_CODES[dtype])


def from_array(array: Array, borrowed: bool = False) -> Value:
    """A view of the array where its layout allows, else a copy. `borrowed` says that it is a caller's feed."""
    value = Value(array.shape, array.dtype)
    if array.dtype == dtypes.STRING:
        return _holding(value, np.array([c.encode(text) for text in array.flat], object))
    if not (array.flags.c_contiguous and array.flags.aligned):
        array = array.copy()
    if is_packed(array.dtype):
        bits = np.unpackbits(array.reshape(-1, 1).view(np.uint8), axis=1, count=_BITS[array.dtype], bitorder="little")
        array = np.packbits(bits, bitorder="little")
    return _holding(value, array, borrowed)


def to_array(value: Value) -> Array:
    """The content of a value on the host. It is a view, but for strings and packed types."""
    content = _memory(value)
    if value.dtype == dtypes.STRING:
        return np.array([text.decode(errors="surrogateescape") for text in content], object).reshape(value.shape)
    if is_packed(value.dtype):
        bits = np.unpackbits(content, count=value.size * _BITS[value.dtype], bitorder="little")
        content = np.packbits(bits.reshape(value.size, _BITS[value.dtype]), axis=1, bitorder="little")
    return content.view(value.dtype).reshape(value.shape)


def overwrite(value: Value, array: Array) -> None:
    """Give a tensor of strings or of packed elements the content of an array of its type and shape."""
    _memory(value)[...] = from_array(array).content


def _memory(value: Value) -> Array:
    if value.content is not None:
        return value.content
    return np.frombuffer(c.ffi.buffer(c.ffi.cast("char*", value.address), value.nbytes), np.uint8)


def allocate(shape: Sequence[int], dtype: DType, pool: Pool = HOST_POOL, stream: Handle | None = None) -> Value:
    limits.check_tensor_size(shape, dtype.itemsize)
    value = Value(shape, dtype, pool.info)
    if dtype == dtypes.STRING:
        return _holding(value, np.full(value.size, b"", object))
    if pool is HOST_POOL:
        return _holding(value, aligned_bytes(value.nbytes))
    if value.nbytes:
        value.address = pool.allocate(value.nbytes, stream)
        weakref.finalize(value, pool.free, value.address).atexit = False
    return value


def read_shape(sizes: c.Pointer, rank: int) -> list[int]:
    if rank > limits.MAX_AXES or (rank and not sizes):
        raise SlotError(f"got no valid shape, but one of {rank} axes")
    shape = [sizes[axis] for axis in range(rank)]
    if any(size < 0 for size in shape):
        raise SlotError(f"no tensor has the shape {shape}")
    return shape


def _dtype(code: int) -> DType:
    if code not in _DTYPES:
        raise SlotError(f"got {code}, which is no element type")
    return _DTYPES[code]


@slot
def IsTensor(value: AnyValue) -> int:
    return value.onnx_type == types.TENSOR


@slot
def IsSparseTensor(value: AnyValue) -> int:
    return False


@slot
def GetTypeInfo(value: AnyValue) -> TypeInfo:
    return value.type_info().give()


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
    if value.nbytes and not address:
        raise SlotError("got NULL for the tensor's data")
    return value.give()


@slot
def CreateTensorWithDataAndDeleterAsOrtValue(
    deleter: int, address: int, size: int, sizes: c.Pointer, rank: int, code: int
) -> Value:
    value = CreateTensorWithDataAsOrtValue(pool_at(deleter).info, address, size, sizes, rank, code)
    weakref.finalize(value, struct_at(deleter).call, "Free", address).atexit = False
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
def TensorAt(value: Value, coordinates: c.Pointer, rank: int) -> int:
    place = read_shape(coordinates, rank)
    if rank != len(value.shape) or any(at >= size for at, size in zip(place, value.shape, strict=True)):
        raise SlotError(f"a tensor of the shape {list(value.shape)} has no element at {place}")
    index = int(np.ravel_multi_index(place, value.shape)) if rank else 0
    return GetTensorData(value) + index * _BITS[value.dtype] // 8


@slot
def GetTensorTypeAndShape(value: Value) -> TensorTypeAndShapeInfo:
    return TensorTypeAndShapeInfo(value.code, value.shape).give()


@slot
def GetTensorElementTypeAndShapeDataReference(value: Value) -> tuple[int, int, int]:
    return value.code, value.array("int64_t", value.shape) if value.shape else 0, len(value.shape)


def _strings(value: Value) -> Array:
    if value.dtype != dtypes.STRING or value.content is None:
        raise SlotError(f"wants a tensor of strings, not of {dtypes.display_name(value.dtype)}")
    return value.content


def _element(value: Value, index: int) -> int:
    if index >= value.size:
        raise SlotError(f"got the index {index} for a tensor of {value.size}")
    return index


@slot
def GetStringTensorDataLength(value: Value) -> int:
    return sum(map(len, _strings(value)))


@slot
def GetStringTensorContent(value: Value, target: int, room: int, offsets: c.Pointer, offset_count: int) -> None:
    fill(offsets, offset_count, list(itertools.accumulate(map(len, _strings(value)), initial=0))[:-1])
    fill_bytes(target, room, b"".join(_strings(value)))


@slot
def GetStringTensorElementLength(value: Value, index: int) -> int:
    return len(_strings(value)[_element(value, index)])


@slot
def GetStringTensorElement(value: Value, room: int, index: int, target: int) -> None:
    fill_bytes(target, room, _strings(value)[_element(value, index)])


@slot
def FillStringTensor(value: Value, texts: c.Pointer, count: int) -> None:
    if count != value.size:
        raise SlotError(f"got {count} strings for a tensor of {value.size}")
    _strings(value)[:] = [c.encode(text) for text in read_texts(texts, count)]


@slot
def FillStringTensorElement(value: Value, text: str, index: int) -> None:
    _strings(value)[_element(value, index)] = c.encode(text)


@slot
def GetResizedStringTensorElementBuffer(value: Value, index: int, size: int) -> int:
    text = _strings(value)[_element(value, index)] = bytearray(size)
    return c.address_of(c.ffi.from_buffer(text))


getters(AnyValue, HasValue="has_value", GetValueType="onnx_type")
getters(Value, GetTensorSizeInBytes="nbytes", GetTensorMemoryInfo="info", Value_GetMemoryDevice="info.device")
releases(AnyValue)
