"""What all device kernels share: their element types in CUDA C++, a prelude without headers, and their compilation."""

from typing import Any, NamedTuple

import cupy
import numpy as np

from refrt._cache import LruCache
from refrt.values import dtypes
from refrt.values.dtypes import DType

MAX_ELEMENTS = 2**31 - 1
"""cuBLAS and the provider's own kernels count in C ints."""
WARP, THREADS, MAX_THREADS = 32, 256, 1024
"""The threads that run in step, those of an ordinary block, and those of the largest."""
OPTIONS = ("--fmad=false",)
"""Else one node's product would reach the next one's sum unrounded, and `a * b - c` could miss 0 and change sign."""
KERNELS: LruCache[str, "DeviceKernel"] = LruCache(1024)
"""By source."""


class _CType(NamedTuple):
    """How an element is stored, what it is computed in, and the functions that convert between the two."""

    stored: str
    working: str
    load: str = ""
    store: str = ""


C_TYPES = {
    dtypes.FLOAT16: _CType("unsigned short", "float", "from_half", "to_half"),
    dtypes.BFLOAT16: _CType("unsigned short", "float", "from_bfloat", "to_bfloat"),
    dtypes.FLOAT32: _CType("float", "float"),
    dtypes.FLOAT64: _CType("double", "double"),
    dtypes.BOOL: _CType("bool", "bool"),
    dtypes.INT32: _CType("int", "int"),
    dtypes.INT64: _CType("long long", "long long"),
    np.dtype(np.uint8): _CType("unsigned char", "int"),
}

_PRELUDE = r"""
#define INF __int_as_float(0x7f800000)
__device__ inline float from_half(unsigned short h) {
    float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f;
}
__device__ inline unsigned short to_half(float f) {
    unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
}
__device__ inline float from_bfloat(unsigned short h) { return __int_as_float((int)((unsigned)h << 16)); }
__device__ inline unsigned short to_bfloat(float f) {
    unsigned bits = (unsigned)__float_as_int(f);
    return f != f ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}
// Unlike fmax and fmin, these pass NaN on.
template <class T> __device__ inline T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ inline T smaller(T a, T b) { return a < b || a != a ? a : b; }
template <class T> __device__ inline T added(T a, T b) { return a + b; }
template <class T> __device__ inline T sigmoid(T x) {
    T small = exp(-fabs(x));
    return (x > 0 ? T(1) : small) / (1 + small);
}
template <class T> __device__ inline T softplus(T x) { return larger(x, T(0)) + log1p(exp(-fabs(x))); }
// Every thread of the block calls it, and every one gets the result.
template <class T, T (*combine)(T, T)> __device__ inline T over_block(T value) {
    __shared__ T of_warp[32];
    for (int distance = 16; distance; distance /= 2)
        value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
    if (blockDim.x == 32) return value;
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) value = combine(value, of_warp[warp]);
    return value;
}
"""


def working_dtype(dtype: DType) -> DType:
    """What elements of this type are computed in."""
    return dtypes.FLOAT32 if dtype in dtypes.NARROW_FLOATS else dtype


class DeviceKernel:
    """Compiled on its first launch on each GPU. `cupy.RawKernel` would add -ftz=true, which no option can undo."""

    def __init__(self, code: str) -> None:
        self.code = code
        self._functions: dict[int, Any] = {}

    def __call__(self, grid: tuple[int], block: tuple[int], arguments: tuple[Any, ...]) -> None:
        index = cupy.cuda.Device().id
        if index not in self._functions:
            binary, _ = cupy.cuda.compiler.compile_using_nvrtc(self.code, OPTIONS, cache_in_memory=True)
            module = cupy.cuda.Module()
            module.load(binary)
            self._functions[index] = module.get_function("refrt_kernel")
        self._functions[index](grid, block, arguments)


def make_kernel(parameters: list[str], body: str, max_threads: int = THREADS) -> DeviceKernel:
    """The compiler must know the largest block, or it may use more registers than such a block has."""
    heading = f'extern "C" __global__ void __launch_bounds__({max_threads}) refrt_kernel({", ".join(parameters)})'
    code = f"{_PRELUDE}\n{heading} {{\n{body}\n}}\n"
    return KERNELS.get_or_build(code, lambda: DeviceKernel(code))


def blocks_for(count: int) -> tuple[int]:
    """The grid that gives each of `count` elements a thread."""
    return (-(-count // THREADS),)


def common_shape(*shapes: tuple[int, ...]) -> tuple[int, ...] | None:
    """None if the shapes do not broadcast."""
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None
