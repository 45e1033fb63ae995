"""The stand-in's cuBLAS: the C functions as NVIDIA documents them, on column-major matrices."""

import ctypes
import itertools
import types

import numpy as np

from tests.providers.cuda.standin.arrays import BFLOAT16
from tests.providers.cuda.standin.runtime import STREAMS, Counters

_INVALID_VALUE, _NOT_SUPPORTED = 7, 15
_TYPES = {0: np.dtype("f4"), 1: np.dtype("f8"), 2: np.dtype("f2"), 14: BFLOAT16}
_SUPPORTED = {(68, 0, 0), (77, 0, 0), (68, 2, 2), (68, 2, 0), (68, 14, 14), (68, 14, 0), (70, 1, 1)}
"""The compute type, that of A and B, and that of C."""
_CODES = {"p": ctypes.c_void_p, "i": ctypes.c_int, "l": ctypes.c_longlong, "z": ctypes.c_size_t}
_CODES["P"] = ctypes.POINTER(ctypes.c_void_p)
_handles, _numbers = {}, itertools.count(1)


class _Function:
    def __init__(self, codes, function):
        self._prototype, self._function = [_CODES[code] for code in codes], function

    def __call__(self, *arguments):
        assert list(self.argtypes) == self._prototype and self.restype is ctypes.c_int
        for kind, argument in zip(self.argtypes, arguments, strict=True):
            kind.from_param(argument)
        return self._function(*arguments) or 0


def _create(handle):
    Counters.blas_handles += 1
    handle._obj.value = next(_numbers)
    _handles[handle._obj.value] = {"stream": 0, "workspace": None}


def _matrices(address, code, leading, stride, rows, columns, count):
    """NumPy refuses any view that leaves the allocation."""
    dtype, memory = _TYPES[code], address.view
    strides = stride * dtype.itemsize, dtype.itemsize, leading * dtype.itemsize
    assert memory.dtype == dtype
    return np.ndarray((count, rows, columns), dtype, memory.view(np.uint8), address - memory.ctypes.data, strides)


def _gemm(handle, flip_a, flip_b, m, n, k, alpha, *rest):
    a, b, beta, c, (count, compute, algorithm) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
    sizes = (k, m) if flip_a else (m, k), (n, k) if flip_b else (k, n), (m, n)
    if any(matrix[2] < max(rows, 1) for matrix, (rows, _) in zip((a, b, c), sizes, strict=True)) or algorithm != -1:
        return _INVALID_VALUE
    if (compute, a[1], c[1]) not in _SUPPORTED or a[1] != b[1]:
        return _NOT_SUPPORTED
    working, number = (np.float64, ctypes.c_double) if compute == 70 else (np.float32, ctypes.c_float)
    assert type(alpha._obj) is type(beta._obj) is number and beta._obj.value == 0
    a, b, c = (_matrices(*matrix, *size, count) for matrix, size in zip((a, b, c), sizes, strict=True))
    a, b, factor = a.mT if flip_a else a, b.mT if flip_b else b, alpha._obj.value
    state = _handles[handle.value]
    stream = STREAMS[state["stream"]]
    assert state["workspace"] or not stream.is_capturing(), "cuBLAS would allocate within the graph"
    Counters.compute_types[compute] += 1
    Counters.launches += 1
    stream._put(lambda: np.copyto(c, factor * (a.astype(working) @ b.astype(working)), "unsafe"))
    return 0


def open_library():
    """It has no cublasDestroy, which would break any capture that is under way."""
    return types.SimpleNamespace(
        cublasCreate_v2=_Function("P", _create),
        cublasSetMathMode=_Function("pi", lambda handle, mode: None if mode in (0, 16) else _INVALID_VALUE),
        cublasSetStream_v2=_Function("pp", lambda handle, s: _handles[handle.value].update(stream=s, workspace=None)),
        cublasSetWorkspace_v2=_Function("ppz", lambda handle, at, size: _handles[handle.value].update(workspace=size)),
        cublasGemmStridedBatchedEx=_Function("piiiiippiilpiilppiiliii", _gemm),
    )
