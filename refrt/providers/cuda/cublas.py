"""The few cuBLAS calls that matrix products need.

CuPy's own binding refuses every call while a stream is captured, although cuBLAS can be captured, and it takes the
choice of TF32 from the environment. This one does neither.
"""

import ctypes
import functools
import importlib
import weakref
from collections import defaultdict
from ctypes import POINTER, c_int, c_longlong, c_size_t, c_void_p
from typing import Any, NamedTuple

import cupy

from refrt.errors import ProviderError
from refrt.values import dtypes

DATA_TYPES = {dtypes.FLOAT32: 0, dtypes.FLOAT64: 1, dtypes.FLOAT16: 2, dtypes.BFLOAT16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_NO_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1
_ALLOCATION_FAILED = 3
_WORKSPACE_BYTES = 32 << 20

_MATRIX = (c_void_p, c_int, c_int, c_longlong)
_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cublasCreate_v2": (POINTER(c_void_p),),
    "cublasSetMathMode": (c_void_p, c_int),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmStridedBatchedEx": (c_void_p, *[c_int] * 5, c_void_p, *_MATRIX * 2, c_void_p, *_MATRIX, *[c_int] * 3),
}


class Matrices(NamedTuple):
    """A batch of matrices as cuBLAS addresses them, in elements."""

    array: Any
    transposed: bool
    """Whether columns, and not rows, are contiguous."""
    leading: int
    batch_stride: int

    def arguments(self) -> tuple[int, int, int, int]:
        return self.array.data.ptr, DATA_TYPES[self.array.dtype], self.leading, self.batch_stride


def open_library() -> Any:
    """The very library that CuPy would load."""
    return ctypes.CDLL(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path)


@functools.cache
def _functions() -> dict[str, Any]:
    library = open_library()
    functions = {name: getattr(library, name) for name in _PROTOTYPES}
    for name, function in functions.items():
        function.argtypes, function.restype = _PROTOTYPES[name], c_int
    return functions


def _call(name: str, *arguments: Any) -> None:
    status = _functions()[name](*arguments)
    if status == _ALLOCATION_FAILED:
        raise ProviderError('the GPU is out of memory for cuBLAS.\nUse smaller inputs, or device="cpu".')
    if status:
        raise ProviderError(f'{name} fails with status {status}.\nCheck the CUDA installation, or use device="cpu".')


def _create_handle() -> c_void_p:
    handle = c_void_p()
    _call("cublasCreate_v2", ctypes.byref(handle))
    _call("cublasSetMathMode", handle, _NO_REDUCED_PRECISION_REDUCTION)
    return handle


_idle: defaultdict[int, list[c_void_p]] = defaultdict(list)
"""By GPU. No handle is destroyed: that waits for the whole GPU, which breaks a capture that is under way."""


class Handle:
    """cuBLAS on one GPU, which must be the current one, for one thread at a time."""

    def __init__(self, index: int, own_workspace: bool = False) -> None:
        """A graph keeps the address of the workspace, so a handle that is captured needs its own."""
        try:
            self._handle = _idle[index].pop()
        except IndexError:
            self._handle = _create_handle()
        weakref.finalize(self, _idle[index].append, self._handle)
        self._workspace = cupy.empty(_WORKSPACE_BYTES, "uint8") if own_workspace else None
        self._stream: int | None = None

    def multiply(self, a: Matrices, b: Matrices, y: Matrices, sizes: tuple[int, int, int, int], tf32: bool) -> None:
        """Queue y = a @ b on the current stream. `sizes` are the batch, the rows, the depth and the columns."""
        stream = cupy.cuda.get_current_stream().ptr
        if stream != self._stream:
            _call("cublasSetStream_v2", self._handle, stream)
            self._stream = stream
            if self._workspace is not None:  # Setting a stream resets it.
                _call("cublasSetWorkspace_v2", self._handle, self._workspace.data.ptr, _WORKSPACE_BYTES)
        dtype = a.array.dtype
        number = ctypes.c_double if dtype == dtypes.FLOAT64 else ctypes.c_float
        compute = _COMPUTE_64F if dtype == dtypes.FLOAT64 else _COMPUTE_32F
        if tf32 and dtype == dtypes.FLOAT32:
            compute = _COMPUTE_TF32
        batch, rows, depth, columns = sizes
        # cuBLAS counts by columns, so to it these are the transposes, and it multiplies them in the other order.
        _call(
            "cublasGemmStridedBatchedEx",
            *(self._handle, int(b.transposed), int(a.transposed), columns, rows, depth),
            *(ctypes.byref(number(1)), *b.arguments(), *a.arguments()),
            *(ctypes.byref(number(0)), *y.arguments()),
            *(batch, compute, _DEFAULT_ALGORITHM),
        )
