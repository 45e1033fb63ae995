"""The host's tensors as arrays: those of a run in place, and constants as copies that outlast the host's."""

import itertools
import math
import mmap
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from refrt.errors import UnsupportedError
from refrt.model import tensors, wire
from refrt.model.storage import borrowed, private_file
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType
from refrt_capi.abi import c
from refrt_capi.abi.host_api import HostApi
from refrt_capi.api import types, values

Shape = tuple[int, ...]

DTYPES = {
    types.element_code(ir.DataType(dtypes.to_code(dtype))): dtype for dtype in dtypes.ALL if values.can_cross(dtype)
}
"""By the host's number for the element type."""

_ALIGNMENT = 64


def form_of(host: HostApi, value: int) -> tuple[Shape, DType]:
    code, sizes, rank = host.GetTensorElementTypeAndShapeDataReference(value)
    if code not in DTYPES:
        raise UnsupportedError(f"the host has a tensor of the element type {code}, which refrt does not know.")
    return tuple(c.ffi.unpack(c.ffi.cast("int64_t*", sizes), rank)) if rank else (), DTYPES[code]


def array_at(address: int, shape: Shape, dtype: DType) -> Array:
    """A view of host memory. An empty tensor has no address."""
    size = math.prod(shape) * dtype.itemsize
    return np.ndarray(shape, dtype, c.ffi.buffer(c.ffi.cast("char*", address), size) if size else None)


def copy_of(host: HostApi, value: int) -> ir.TensorProtocol:
    shape, dtype = form_of(host, value)
    content = _strings(host, value, shape) if dtype == dtypes.STRING else _Weight(host, value).array().copy()
    return tensors.from_array(content)


def _strings(host: HostApi, value: int, shape: Shape) -> Array:
    size, count = host.GetStringTensorDataLength(value), math.prod(shape)
    text, starts = c.ffi.new("char[]", size + 1), c.ffi.new("size_t[]", count)
    host.GetStringTensorContent(value, c.address_of(text), size, starts, count)
    content = c.ffi.unpack(text, size)
    items = [content[start:end].decode(errors="surrogateescape") for start, end in itertools.pairwise([*starts, size])]
    return np.array(items, object).reshape(shape)


class _Weight:
    def __init__(self, host: HostApi, value: int) -> None:
        self.shape, self.dtype = form_of(host, value)
        self.content = array_at(host.GetTensorData(value), (host.GetTensorSizeInBytes(value),), dtypes.UINT8)

    def array(self) -> Array:
        value = values.Value(self.shape, self.dtype)
        value.content = borrowed(self.content)
        return values.to_array(value)


class Constants:
    """The constants that one call of the host's shows. Large ones lie in the host's memory until `move_out`."""

    def __init__(self, host: HostApi) -> None:
        self._host = host
        self._weights: list[_Weight] = []
        self._shared: dict[tuple[int, Shape, DType], ir.TensorProtocol] = {}

    def tensor(self, value: int) -> ir.TensorProtocol:
        """A weight that several partitions read is one tensor, so that it is copied and packed once."""
        host = self._host
        shape, dtype = form_of(host, value)
        if dtype == dtypes.STRING or math.prod(shape) * dtype.itemsize < wire.LARGE:
            return copy_of(host, value)
        key = host.GetTensorData(value), shape, dtype
        if key not in self._shared:
            self._weights.append(weight := _Weight(host, value))
            self._shared[key] = tensors.deferred(weight.array, dtype, shape, None)
        return self._shared[key]

    def move_out(self) -> None:
        """Copy them to a temporary file. The host then drops its own, and a provider keeps only what it has packed."""
        sizes = [weight.content.size + -weight.content.size % _ALIGNMENT for weight in self._weights]
        *starts, end = itertools.accumulate(sizes, initial=0)
        file = private_file(end, lambda file: self._write(file, starts)) if end else None
        if file is None:
            for weight in self._weights:
                weight.content = weight.content.copy()
            return
        with file:
            whole = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        for weight, start in zip(self._weights, starts, strict=True):
            weight.content = whole[start : start + weight.content.size]

    def _write(self, file: BinaryIO, starts: Sequence[int]) -> None:
        for weight, start in zip(self._weights, starts, strict=True):
            file.seek(start)
            file.write(weight.content.data)
