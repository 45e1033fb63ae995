"""`OrtValue`: a tensor on some device, or a sequence, a map or nothing."""

import contextlib
import ctypes
import importlib
import math
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

from refrt import _forks, limits
from refrt.compat._devices import (
    OrtDevice,
    OrtDeviceVendorId,
    OrtMemoryInfo,
    OrtMemoryInfoDeviceType,
    OrtSyncStream,
    device_of,
    stream_of,
)
from refrt.compat._errors import MisuseError
from refrt.compat._providers import get_device, plugin_memory
from refrt.errors import quoted
from refrt.providers.streams import Stream
from refrt.values import dtypes
from refrt.values.arrays import Array, describe
from refrt.values.device import CPU
from refrt.values.dtypes import DType
from refrt.values.memory import has_views, location
from refrt.values.tensor import Tensor


class OrtValue:
    """A tensor, sequence or map, on the CPU or on a device. Its class methods make one, and so does a run.

    On the CPU it shares the memory that it is made from.
    """

    def __init__(self, content: Any) -> None:
        self._content = Tensor(content) if isinstance(content, np.ndarray) else content

    @_forks.cached_property
    def _place(self) -> Hashable:
        if not (self.is_tensor() and has_views(data := self._content.data)):
            return None
        return location(data), data.shape, data.dtype

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> Self:
        """A tensor with the array's content. A contiguous array is shared on the CPU, and copied to other devices."""
        tensor = Tensor(np.asarray(numpy_obj, order="C"))
        return cls(on_device(tensor, OrtDevice.make(device_type, device_id, vendor_id)))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, /, onnx_element_type: int) -> Self:
        """The bits of `data` as another type of the same size, such as uint16 as bfloat16."""
        dtype = _buffer_dtype(onnx_element_type)
        if dtypes.bit_width(dtype) != 8 * data.itemsize:
            raise MisuseError(f"{describe(data)} cannot be viewed as {dtype}: their elements differ in size.")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> Self:
        """Allocate a tensor. `memory_info` may stand in for the three arguments before it."""
        dtype = _buffer_dtype(element_type)
        limits.check_tensor_size(_checked_shape(shape), dtype.itemsize)
        device = OrtDevice.make(device_type, device_id, vendor_id) if memory_info is None else device_of(memory_info)
        return cls(on_device(Tensor(np.zeros(shape, dtype)), device))

    @classmethod
    def from_dlpack(cls, data: Any, /) -> Self:
        """A tensor on the memory of an object that has a `__dlpack__` method."""
        return cls(Tensor.from_dlpack(data))

    @property
    def _tensor(self) -> Tensor:
        if not isinstance(self._content, Tensor):
            raise MisuseError(f"this OrtValue is not a tensor, but {describe(self._content)}.")
        return self._content

    def numpy(self) -> Array:
        """The tensor's memory as a NumPy array, or a copy of it if it is on a device."""
        return self._tensor.numpy()

    def shape(self) -> list[int]:
        """The size of each of the tensor's axes."""
        return list(self._tensor.shape)

    def data_type(self) -> str:
        """Its type as ONNX spells it, such as "tensor(float)"."""
        return _type_string(self._content)

    def element_type(self) -> int:
        """The type of the tensor's elements, as a number of `onnx.TensorProto.DataType`."""
        return dtypes.to_code(self._tensor.dtype)

    def tensor_size_in_bytes(self) -> int:
        """The bytes that the tensor's elements take."""
        return self._tensor.nbytes

    def device_name(self) -> str:
        """The kind of device on which it lies, such as "cpu" or "cuda"."""
        return self._content.device.kind if self.is_tensor() else "cpu"

    def data_ptr(self) -> int:
        """The address of the tensor's first element, on its device."""
        data = self._tensor.data
        if isinstance(data, np.ndarray):
            return int(data.ctypes.data)
        return int(data.__cuda_array_interface__["data"][0] if has_views(data) else data.address)

    def has_value(self) -> bool:
        """False only for an optional that is empty."""
        return self._content is not None

    def is_tensor(self) -> bool:
        """Whether it is a tensor."""
        return isinstance(self._content, Tensor)

    def is_tensor_sequence(self) -> bool:
        """Whether it is a sequence of tensors."""
        return isinstance(self._content, list) and not any(isinstance(item, dict) for item in self._content)

    def is_sparse_tensor(self) -> bool:
        """Always False, since refrt has no sparse values."""
        return False

    def update_inplace(self, data: "Array | OrtValue") -> None:
        """Copy `data` into the tensor, which keeps its address."""
        source = data._tensor if isinstance(data, OrtValue) else Tensor(data)
        _check_fit(source, self._tensor)
        _copy(source, self._tensor)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return self._tensor.__array__(dtype, copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._tensor.__dlpack_device__()

    def __repr__(self) -> str:
        return f"OrtValue({describe(self._content)})"


def content_of(value: OrtValue) -> Any:
    """A `Tensor`, a list, a dict or None."""
    return value._content


def place_of(value: OrtValue) -> Hashable:
    """Equal for two values that are the same memory. None for one that cannot be written in part."""
    return value._place


def _buffer_dtype(element_type: Any) -> DType:
    """The dtype for a NumPy type, or for a `TensorProto.DataType` number. Strings have no fixed size, so no buffer."""
    dtype = dtypes.from_code(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    if dtype not in dtypes.ALL or dtype == dtypes.STRING:
        raise MisuseError(f"a buffer cannot hold elements of type {dtype}.\nUse one of ONNX's numeric types.")
    return dtype


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: OrtSyncStream | None = None) -> None:
    """Copy each source into its destination, on the stream if one is given. The copies are complete on return."""
    queue = stream_of(stream)
    if not src or len(src) != len(dst):
        raise MisuseError(f"there are {len(src)} sources and {len(dst)} destinations.\nGive one or more pairs.")
    pairs = [(source._tensor, target._tensor) for source, target in zip(src, dst, strict=True)]
    for source, target in pairs:
        _check_fit(source, target)
    with contextlib.nullcontext() if isinstance(queue, Stream | None) else queue:
        for source, target in pairs:
            _copy(source, target, queue if isinstance(queue, Stream) else None)
    if queue is not None:
        queue.flush() if isinstance(queue, Stream) else queue.synchronize()


def _check_fit(source: Tensor, target: Tensor) -> None:
    if source.dtype != target.dtype or source.size != target.size:
        raise MisuseError(f"{describe(source)} does not fit in {describe(target)}.")


def _copy(source: Tensor, target: Tensor, stream: Stream | None = None) -> None:
    """`stream` is one of a plugin's."""
    data = source.data
    if source.device != target.device or (not has_views(data) and source.shape != target.shape):
        data = source.memory.download(data, None if has_views(data) else stream)
        data = target.memory.upload(data) if has_views(target.data) else data
    data = data.reshape(target.shape) if has_views(data) else data
    target.memory.copy_into(target.data, data, None if has_views(target.data) else stream)


def _is_host(device: OrtDevice) -> bool:
    return device.device_type() == OrtMemoryInfoDeviceType.CPU or bool(device.device_mem_type())


def check_device(device: OrtDevice) -> None:
    """Refuse one that is not there."""
    if not _is_host(device) and plugin_memory(device) is None:
        _gpu_library(device)


def on_device(tensor: Tensor, device: OrtDevice) -> Tensor:
    """The tensor itself if it is there already, or else a copy."""
    if _is_host(device):
        return tensor if tensor.device == CPU else tensor.cpu()
    if (memory := plugin_memory(device)) is not None:
        moved = Tensor(memory.allocate(tensor.shape, tensor.dtype), memory)  # A session's own goes with the session.
        _copy(tensor, moved)
        return moved
    cupy = _gpu_library(device)
    with cupy.cuda.Device(device.device_id()):
        return Tensor(cupy.asarray(tensor.data if tensor.device.kind == "cuda" else tensor.numpy()))


def at_address(address: int, shape: Sequence[int], element_type: Any, device_type: str, index: int) -> Tensor:
    """A view of the caller's memory, which must outlive it."""
    dtype, sizes = _buffer_dtype(element_type), _checked_shape(shape)
    size = math.prod(sizes) * dtype.itemsize
    if dtypes.bit_width(dtype) < 8:
        raise MisuseError(f"packed {dtype} elements cannot be bound by address.\nBind an OrtValue instead.")
    device = OrtDevice.make(device_type, index)
    if not size:
        return on_device(Tensor(np.empty(sizes, dtype)), device)
    if not address:
        raise MisuseError("the buffer's address is null.\nPass the array's ctypes.data, or the tensor's data_ptr().")
    if _is_host(device):
        return Tensor(np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(sizes))
    if plugin_memory(device) is not None:
        raise MisuseError("a plugin's memory cannot be bound by address.\nBind an OrtValue instead.")
    cupy = _gpu_library(device)
    pointer = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, None, index), 0)
    return Tensor(cupy.ndarray(sizes, dtype, pointer))


def _gpu_library(device: OrtDevice) -> Any:
    kind, vendor = OrtMemoryInfoDeviceType(device.device_type()), device.device_vendor_id()
    if kind != OrtMemoryInfoDeviceType.GPU or vendor not in (0, OrtDeviceVendorId.NVIDIA) or get_device() != "GPU":
        raise MisuseError(
            f"there is no memory on {kind.name} {device.device_id()} of the vendor {vendor:#x} here.\n"
            'Use "cpu", or register a plugin that has such a device.'
        )
    return importlib.import_module("cupy")


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
        raise MisuseError(f"a buffer cannot have the shape {quoted(list(shape))}.\nGive a number for each axis.")
    return tuple(map(int, shape))


def _type_string(content: Any) -> str:
    if isinstance(content, list):
        return f"seq({_type_string(content[0]) if content else 'tensor(float)'})"
    if isinstance(content, dict):
        key = "string" if any(isinstance(key, str) for key in content) else "int64"
        return f"map({key},tensor(float))"
    return "none" if content is None else f"tensor({dtypes.schema_name(content.dtype)})"
