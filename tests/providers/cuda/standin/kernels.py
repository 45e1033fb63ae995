"""The stand-in's compiler: the very CUDA source, compiled for the host with g++ and run thread by thread.

Each warp runs as far ahead of the others as the barriers let it. Each access to device memory is held to the bounds of
an allocation and to its alignment.
"""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import threading
from pathlib import Path

import numpy as np

from refrt.providers.cuda.kernels.prelude import INSTRUCTIONS
from tests.providers.cuda.standin import arrays, runtime

_UNARY = "atan ceil cos erf exp expm1 fabs floor log log1p rint sin sqrt tanh"
_FAULTS = (None, "threads part ways at a barrier", "an access leaves its allocation", "an access is not aligned")
_SHARED = r"""
enum Wait { DONE, WARP, BLOCK };
struct Dimension { unsigned x; };
struct Machine {
    Dimension thread, block, grid;
    void (*wait)(Wait);
    bool (*allows)(const void*, unsigned long size, unsigned long alignment);
    unsigned posts[2][1024][6];
    int phase[1024];
};
"""
_DIALECT = (
    _SHARED
    + r"""
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static
#define threadIdx machine->thread
#define blockIdx machine->block
#define gridDim machine->grid
#define __syncthreads() machine->wait(BLOCK)
#define __syncwarp() machine->wait(WARP)
#define __shfl_xor_sync(mask, value, distance) __shfl_sync(mask, value, threadIdx.x % 32 ^ (distance))
#define fmaf __builtin_fmaf
#define fma __builtin_fma
#define fmaxf __builtin_fmaxf
static Machine* machine;
inline float __int_as_float(int i) { return __builtin_bit_cast(float, i); }
inline int __float_as_int(float f) { return __builtin_bit_cast(int, f); }
// What the lanes of the warp have posted.
inline auto exchange(const void* value, unsigned long size) {
    auto posts = machine->posts[machine->phase[threadIdx.x] ^= 1];
    __builtin_memcpy(posts[threadIdx.x], value, size);
    __syncwarp();
    return posts + threadIdx.x / 32 * 32;
}
template <class T> T __shfl_sync(unsigned, T value, int lane) {
    static_assert(sizeof(T) >= 4);
    __builtin_memcpy(&value, exchange(&value, sizeof value)[lane], sizeof value);
    return value;
}
inline void atomicMax(long long* p, long long value) { if (machine->allows(p, 8, 8) && *p < value) *p = value; }
inline float pow(float a, float b) { return __builtin_powf(a, b); }
inline double pow(double a, double b) { return __builtin_pow(a, b); }
inline double normcdf(double x) { return __builtin_erfc(-x * 0.7071067811865476) / 2; }
inline float normcdff(float x) { return normcdf(x); }
"""
    + "".join(
        f"inline {kind} {name}({kind} x) {{ return __builtin_{name}{suffix}(x); }}\n"
        for name in _UNARY.split()
        for kind, suffix in (("float", "f"), ("double", ""))
    )
)
# multiply_tile follows the figures for mma.m16n8k16 in NVIDIA's PTX ISA.
_INSTRUCTIONS = r"""
inline float widen(Half h) { return __builtin_bit_cast(_Float16, h.bits); }
inline float widen(Bfloat);
inline Half to_half(float f) { return {__builtin_bit_cast(unsigned short, (_Float16)f)}; }
template <int N, class T> Pack<T, N> fetch(const T* p) {
    return machine->allows(p, sizeof(Pack<T, N>), alignof(Pack<T, N>)) ? *(const Pack<T, N>*)p : Pack<T, N>{};
}
template <int N, class T> void put(T* p, Pack<T, N> value) {
    if (machine->allows(p, sizeof value, alignof(Pack<T, N>))) *(Pack<T, N>*)p = value;
}
template <class T> void multiply_tile(T, float (&c)[4], const unsigned (&a)[4], const unsigned (&b)[2]) {
    const unsigned own[6] = {a[0], a[1], a[2], a[3], b[0], b[1]};
    const auto lanes = exchange(own, sizeof own);
    const auto half = [&](int lane, int at, int k) {
        return widen(T{(unsigned short)(lanes[lane][at] >> k % 2 * 16)});
    };
    for (int i = 0; i < 4; ++i) {
        const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 16; ++k)
            c[i] += half(row % 8 * 4 + k % 8 / 2, row / 8 + k / 8 * 2, k) * half(column * 4 + k % 8 / 2, 4 + k / 8, k);
    }
}
"""
_SCHEDULER = (
    _SHARED
    + r"""
#include <ucontext.h>
static Machine machine;
static void *home[5], *fibers[1024][5];
static char stacks[1024][1 << 17];
static Wait waits[1024];
static void (*entry)(Machine*, long long*);
static long long* arguments;
static const unsigned long *starts, *ends;
static int count, fault;
static unsigned started;
static __attribute__((noinline)) void jump(void** to) { __builtin_longjmp(to, 1); }
static __attribute__((noinline)) void leave(void** from, void** to) { if (!__builtin_setjmp(from)) jump(to); }
static void wait(Wait what) { waits[machine.thread.x] = what; leave(fibers[machine.thread.x], home); }
static void run_thread() { for (;;) { wait(DONE); entry(&machine, arguments); } }
static __attribute__((noinline)) void start(unsigned thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[thread], 0, sizeof stacks[thread]};
    makecontext(&context, run_thread, 0);
    if (!__builtin_setjmp(home)) setcontext(&context);
}
static bool allows(const void* p, unsigned long size, unsigned long alignment) {
    const unsigned long address = (unsigned long)p;
    static int low;
    if (low >= count || address < starts[low] || address >= ends[low])
        for (int high = (low = 0, count); high - low > 1;)
            (starts[(low + high) / 2] <= address ? low : high) = (low + high) / 2;
    fault = fault ? fault : address < starts[low] || address + size > ends[low] ? 2 : address % alignment ? 3 : 0;
    return !fault;
}
static Wait run_warp(unsigned first) {
    do {
        for (unsigned& t = machine.thread.x = first; t < first + 32; ++t) leave(home, fibers[t]);
        for (unsigned t = first; t < first + 32; ++t) fault = waits[t] == waits[first] ? fault : 1;
    } while (waits[first] == WARP && fault != 1);
    return waits[first];
}
extern "C" int launch(decltype(entry) kernel, long long* given, unsigned blocks, unsigned threads,
                      const unsigned long* first_bytes, const unsigned long* end_bytes, int allocations) {
    entry = kernel, arguments = given, starts = first_bytes, ends = end_bytes, count = allocations, fault = 0;
    machine.wait = wait, machine.allows = allows, machine.grid.x = blocks;
    for (; started < threads; ++started) start(machine.thread.x = started);
    for (machine.block.x = blocks; machine.block.x-- && !fault;) {
        for (unsigned t = 0; t < threads; ++t) machine.phase[t] = 0;
        do {
            for (unsigned first = 0; first < threads; first += 32) if (run_warp(first) != waits[0]) fault = 1;
        } while (waits[0] != DONE && fault != 1);
    }
    if (fault == 1) started = 0;
    return fault;
}
"""
)


@functools.cache
def _library(code, optimization):
    folder = Path(os.environ["REFRT_CACHE_DIR"]) / "cuda-stand-in"
    path = folder / f"{hashlib.sha256(code.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        temporary = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        flags = [
            optimization,
            "-march=native",
            "-std=c++17",
            "-ffp-contract=off",
            "-fno-strict-aliasing",
            "-fno-exceptions",
            "-fno-gnu-unique",
            "-fvisibility-inlines-hidden",
        ]
        command = ["g++", "-xc++", "-pipe", "-shared", "-fPIC", "-nostdlib", *flags, "-o", temporary, "-", "-lgcc"]
        done = subprocess.run(command, input=code, text=True, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr
        temporary.replace(path)
    return ctypes.CDLL(path)


def compile_using_nvrtc(source, options=(), *, cache_in_memory=False):
    return source.encode(), {}


class Module:
    def load(self, cubin):
        self._code = cubin.decode()

    def get_function(self, name):
        return _Function(self._code, name)


class _Function:
    def __init__(self, code, name):
        bound, listed = re.search(rf"__global__ void __launch_bounds__\((\d+)\) {name}\((.*?)\)", code).groups()
        self._max_threads, self._count = int(bound), listed.count(",") + 1
        values = "".join(f", given[{position}]" for position in range(1, self._count))
        call = f"{name}((long long*)*given{values})"
        entry = f'extern "C" void entry(Machine* m, long long* given) {{ machine = m; {call}; }}'
        is_heavy = name in ("refrt_product", "refrt_convolution", "refrt_attention_in_tiles")
        self._entry = _library(
            _DIALECT + code.replace(INSTRUCTIONS, _INSTRUCTIONS) + entry, "-O1" if is_heavy else "-O0"
        ).entry

    def __call__(self, grid, block, args):
        (blocks,), (threads,) = grid, block
        assert 0 < blocks < 2**31 and 0 < threads <= self._max_threads <= 1024 and threads % 32 == 0
        assert isinstance(args, tuple) and len(args) == self._count <= 512 and {*map(type, args)} == {np.int64}
        launch, given = _library(_SCHEDULER, "-O1").launch, np.array(args)

        def work():
            blocks_of_memory = sorted(runtime.ALLOCATIONS.copy().items())
            starts, ends = np.array([(at, at + memory.size) for at, memory in blocks_of_memory], np.uint64).T.copy()
            fault = launch(self._entry, given.ctypes, blocks, threads, starts.ctypes, ends.ctypes, len(starts))
            assert not fault, _FAULTS[fault]

        arrays.queue(work)
