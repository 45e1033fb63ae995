"""What every kernel's source starts with. It includes no header, so NVRTC needs no toolkit."""

import numpy as np

from refrt.values import dtypes

WARP = 32
OPTIONS = ("--fmad=false", "--std=c++17")
"""With fused multiply-adds, one node's product would reach the next one's sum unrounded. Products ask for them."""

C_TYPES = {
    dtypes.FLOAT16.name: "Half",
    dtypes.BFLOAT16.name: "Bfloat",
    "float32": "float",
    "float64": "double",
    "bool": "bool",
    **{
        np.dtype(f"{kind}{size}").name: f"{sign} {name}"
        for kind, sign in (("i", "signed"), ("u", "unsigned"))
        for size, name in ((1, "char"), (2, "short"), (4, "int"), (8, "long long"))
    },
}

_TYPES = r"""
#define INF __int_as_float(0x7f800000)
#define INLINE __device__ __forceinline__
struct Half { unsigned short bits; };
struct Bfloat { unsigned short bits; };
template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack { T at[N]; };
"""

INSTRUCTIONS = r"""
INLINE float widen(Half h) { float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h.bits)); return f; }
INLINE Half to_half(float f) { Half h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h.bits) : "f"(f)); return h; }
template <int N, class T> INLINE Pack<T, N> fetch(const T* p) {
    __builtin_assume(__isGlobal(p));
    return *(const Pack<T, N>*)p;
}
template <int N, class T> INLINE void put(T* p, Pack<T, N> value) {
    __builtin_assume(__isGlobal(p));
    *(Pack<T, N>*)p = value;
}
#define MULTIPLY_TILE(Type, name) \
INLINE void multiply_tile(Type, float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) { \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." name "." name ".f32" \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1])); \
}
MULTIPLY_TILE(Half, "f16")
MULTIPLY_TILE(Bfloat, "bf16")
"""
"""All that only a GPU can do. Every access to its memory goes through `fetch` and `put`."""

_HELPERS = r"""
template <class T> INLINE T get(const T* p) { return fetch<1>(p).at[0]; }
template <class T> INLINE void set(T* p, T value) { put<1>(p, Pack<T, 1>{{value}}); }
// Neighbours in shared memory. A barrier lies between their stores and these loads, which have another type.
INLINE Pack<float, 4> four(const float* p) { return *(const Pack<float, 4>*)p; }
INLINE unsigned two(const void* p) { return *(const unsigned*)p; }
// A negative parameter names a word of the table. Word 0 is the status.
INLINE long long word(const long long* table, long long given) { return given < 0 ? get(table - given) : given; }
INLINE void report(long long* table, bool is_unusual) { if (is_unusual) set(table, 1LL); }

INLINE float widen(Bfloat h) { return __int_as_float((int)((unsigned)h.bits << 16)); }
template <class T> INLINE T widen(T x) { return x; }
INLINE Bfloat to_bfloat(float f) {
    const unsigned bits = (unsigned)__float_as_int(f);
    return {(unsigned short)(f != f ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
// A float that rounds to 16 bits as the double would.
INLINE float rounded_to_odd(double x) {
    const float near = (float)x;
    if ((double)near == x || x != x) return near;
    return __int_as_float((__float_as_int(near) - (fabs((double)near) > fabs(x))) | 1);
}

// Unlike fmax and fmin, these pass NaN on.
template <class T> INLINE T larger(T a, T b) { return a < b || b != b ? b : a; }
template <class T> INLINE T smaller(T a, T b) { return b < a || b != b ? b : a; }
template <class T> INLINE T sigmoid(T x) {
    const T small = exp(-fabs(x));
    return (x > 0 ? T(1) : small) / (1 + small);
}
INLINE float normal_cdf(float x) { return normcdff(x); }
INLINE double normal_cdf(double x) { return normcdf(x); }
INLINE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
INLINE double multiply_add(double a, double b, double c) { return fma(a, b, c); }
INLINE int multiply_add(int a, int b, int c) { return (int)((unsigned)a * (unsigned)b + (unsigned)c); }

// An index from data: counted from the end if negative, and never outside the axis.
INLINE long long checked_index(long long* table, long long index, long long size) {
    index += index < 0 ? size : 0;
    const bool inside = (unsigned long long)index < (unsigned long long)size;
    report(table, !inside);
    return inside ? index : 0;
}
template <class T> INLINE T checked_quotient(long long* table, T a, T b) {
    report(table, b == 0);
    return b == 0 ? a : T(-1) < 0 && b == T(-1) ? T(0 - (unsigned long long)a) : T(a / b);
}

// All reductions of a kernel take turns in it.
template <int N> INLINE void* shared_words() { __shared__ long long words[N]; return words; }
// Combines the values of LANES threads that lie SPACING apart. The whole block calls it, and each gets its result.
template <int LANES, int SPACING, int THREADS, class T, class Combine> INLINE T across(T value, Combine combine) {
    if constexpr (SPACING == 1) {
        #pragma unroll
        for (int distance = (LANES < 32 ? LANES : 32) / 2; distance; distance /= 2)
            value = combine(value, (T)__shfl_xor_sync(0xffffffffu, +value, distance));
    }
    constexpr int STEP = SPACING == 1 ? 32 : SPACING, SPAN = LANES * SPACING;
    if constexpr (SPAN > STEP) {
        T* const partial = (T*)shared_words<THREADS>();
        __syncthreads();
        partial[threadIdx.x] = value;
        __syncthreads();
        const unsigned first = threadIdx.x / SPAN * SPAN + threadIdx.x % SPACING;
        value = partial[first];
        for (int at = STEP; at < SPAN; at += STEP) value = combine(value, partial[first + at]);
    }
    return value;
}
struct Add { template <class T> INLINE T operator()(T a, T b) const { return a + b; } };
"""

PRELUDE = _TYPES + INSTRUCTIONS + _HELPERS
