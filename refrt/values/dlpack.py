"""Exchanges arrays through DLPack, including the bfloat16 and float8 types that NumPy's own exchange refuses."""

import ctypes
from typing import Any

import ml_dtypes
import numpy as np

from refrt.errors import InvalidInputError, UnsupportedError
from refrt.values.arrays import Array

_HOST_DEVICE = (1, 0)
_HOST_KINDS = (1, 3, 11)  # Ordinary memory, and the pinned memory of CUDA and ROCm.
_CUDA_KINDS = (2, 13)
_UNSIGNED = 1
_CODES = {
    np.dtype(ml_dtypes.bfloat16): 4,
    np.dtype(ml_dtypes.float8_e4m3fn): 10,
    np.dtype(ml_dtypes.float8_e4m3fnuz): 11,
    np.dtype(ml_dtypes.float8_e5m2): 12,
    np.dtype(ml_dtypes.float8_e5m2fnuz): 13,
    np.dtype(ml_dtypes.float8_e8m0fnu): 14,
}
_TYPES = {code: dtype for dtype, code in _CODES.items()}
# Where the type code lies in a DLManagedTensor and in a DLManagedTensorVersioned: after data, device and rank.
_POINTER = ctypes.sizeof(ctypes.c_void_p)
_CODE_OFFSETS = {b"dltensor": _POINTER + 12, b"dltensor_versioned": 16 + 3 * _POINTER + 12}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    if name not in _CODE_OFFSETS:
        raise BufferError("the capsule holds no DLPack tensor, or is already used")
    return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _CODE_OFFSETS[name])


class _AsBits:
    """Presents an exporter's narrow floats as unsigned integers, and remembers what they were."""

    def __init__(self, exporter: Any) -> None:
        self._exporter = exporter
        self.dtype: np.dtype[Any] | None = None

    def __dlpack__(self, **arguments: Any) -> Any:
        capsule = self._exporter.__dlpack__(**arguments)
        code = _type_code(capsule)
        if code.value in _TYPES:
            self.dtype, code.value = _TYPES[code.value], _UNSIGNED
        return capsule


def import_array(exporter: Any) -> Array:
    """A NumPy or CuPy view of a DLPack object's memory."""
    try:
        kind, _ = exporter.__dlpack_device__() if hasattr(exporter, "__dlpack_device__") else _HOST_DEVICE
        if kind in _CUDA_KINDS:
            return _import_from_cuda(exporter)
        if kind not in _HOST_KINDS:
            raise UnsupportedError(f"the tensor is on DLPack device type {int(kind)}.\nCopy it to the host first.")
        bits = _AsBits(exporter)
        array: Array = np.from_dlpack(bits)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidInputError(
            f"the {type(exporter).__name__} cannot be shared through DLPack: {str(error)[:200]}\n"
            "Convert it to a NumPy array first."
        ) from error
    return array if bits.dtype is None else array.view(bits.dtype)


def _import_from_cuda(exporter: Any) -> Array:
    try:
        import cupy
    except ImportError:
        raise UnsupportedError(
            "the tensor is on a GPU, and CuPy is not installed.\nInstall refrt[cuda12], or copy it to the host."
        ) from None
    array: Array = cupy.from_dlpack(exporter)
    return array


def export_array(array: Array, **arguments: Any) -> Any:
    """A capsule for a NumPy array. The arguments are those of `__dlpack__`."""
    if array.dtype not in _CODES:
        return array.__dlpack__(**arguments)
    capsule = array.view(f"u{array.itemsize}").__dlpack__(**arguments)
    _type_code(capsule).value = _CODES[array.dtype]
    return capsule
