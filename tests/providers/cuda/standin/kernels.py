"""The stand-in's compiler: the very CUDA source, compiled for the host with g++ and run thread by thread."""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import threading
from pathlib import Path

import numpy as np

from tests.providers.cuda.standin import arrays

LAUNCHED = set()
"""The source and the options of every kernel that was launched."""

_UNARY = "acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp expm1 fabs floor log log1p rint sin sinh sqrt tan"
_SHARED = r"""
struct Dimension { unsigned x; };
struct Machine { Dimension thread, block, threads; void (*yield)(); double lanes[2][1024]; int phase[1024]; };
"""
_DIALECT = (
    _SHARED
    + r"""
#define __global__
#define __device__
#define __launch_bounds__(threads)
#define __shared__ static
#define threadIdx machine->thread
#define blockIdx machine->block
#define blockDim machine->threads
#define __syncthreads machine->yield
static Machine* machine;
inline float __int_as_float(int i) { return __builtin_bit_cast(float, i); }
inline int __float_as_int(float f) { return __builtin_bit_cast(int, f); }
template <class T> T __shfl_xor_sync(unsigned, T value, int distance) {
    int phase = machine->phase[threadIdx.x] ^= 1;
    machine->lanes[phase][threadIdx.x] = value;
    machine->yield();
    return machine->lanes[phase][threadIdx.x ^ distance];
}
inline float pow(float a, float b) { return __builtin_powf(a, b); }
inline double pow(double a, double b) { return __builtin_pow(a, b); }
"""
    + "".join(
        f"inline {kind} {name}({kind} x) {{ return __builtin_{name}{suffix}(x); }}\n"
        for name in [*_UNARY.split(), "tanh"]
        for kind, suffix in (("float", "f"), ("double", ""))
    )
)
_INSTRUCTIONS = {
    'asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h))': "f = __builtin_bit_cast(_Float16, h)",
    'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f))': "h = __builtin_bit_cast(unsigned short, (_Float16)f)",
}
# The threads of a block that cooperate take turns: each runs until its next shuffle or barrier.
_SCHEDULER = (
    _SHARED
    + r"""
#include <ucontext.h>
static Machine machine;
static ucontext_t home, fibers[1024];
static char stacks[1024][1 << 15];
static unsigned left;
static void (*entry)(Machine*, void**);
static void** arguments;
static void yield() { swapcontext(&fibers[machine.thread.x], &home); }
static void run_thread() { entry(&machine, arguments); --left; }
extern "C" int launch(void (*kernel)(Machine*, void**), void** given, unsigned blocks, unsigned threads, int together) {
    entry = kernel, arguments = given, machine.threads.x = threads, machine.yield = yield;
    unsigned& t = machine.thread.x;
    for (machine.block.x = 0; machine.block.x < blocks; ++machine.block.x) {
        for (t = 0, left = threads; t < threads; ++t) {
            if (!together) { run_thread(); continue; }
            getcontext(&fibers[t]);
            fibers[t].uc_stack = {stacks[t], 0, sizeof stacks[t]}, fibers[t].uc_link = &home, machine.phase[t] = 0;
            makecontext(&fibers[t], run_thread, 0);
        }
        while (left) {
            for (t = 0; t < threads; ++t) swapcontext(&home, &fibers[t]);
            if (left && left != threads) return 1;
        }
    }
    return 0;
}
"""
)
_POINTEES = {"float": "f", "double": "d", "unsigned short": "eE", "bool": "?", "int": "i", "long long": "lq"}
_POINTEES["unsigned char"] = "B"


@functools.cache
def _library(code):
    folder = Path(os.environ["REFRT_CACHE_DIR"]) / "cuda-stand-in"
    path = folder / f"{hashlib.sha256(code.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        temporary = path.with_suffix(f".{os.getpid()}-{threading.get_ident()}")
        command = ["g++", "-xc++", "-pipe", "-shared", "-fPIC", "-fno-exceptions", "-nostdlib", "-o", temporary, "-"]
        done = subprocess.run([*command, "-lgcc"], input=code, text=True, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr
        temporary.replace(path)
    return ctypes.CDLL(path)


def compile_using_nvrtc(source, options=(), *, cache_in_memory=False):
    return (source, options), {}


class Module:
    def load(self, cubin):
        self._code, self._options = cubin

    def get_function(self, name):
        return _Function(self._code, name, self._options)


class _Function:
    def __init__(self, code, name, options):
        self._code, self._name, self._options = code, name, options
        heading = rf'extern "C" __global__ void __launch_bounds__\((\d+)\) {name}\((.*?)\)(.*)'
        bound, listed, body = re.search(heading, code, re.DOTALL).groups()
        self._max_threads = int(bound)
        self._types = [parameter.strip().removeprefix("const ").rpartition(" ")[0] for parameter in listed.split(",")]
        self._together = "over_block" in body

    def _entry(self):
        code = self._code
        for instruction, replacement in _INSTRUCTIONS.items():
            code = code.replace(instruction, replacement)
        values = ", ".join(f"*({kind}*)given[{k}]" for k, kind in enumerate(self._types))
        entry = f'extern "C" void entry(Machine* m, void** given) {{ machine = m; {self._name}({values}); }}'
        return _library(_DIALECT + code + entry).entry

    def __call__(self, grid, block, args):
        (blocks,), (threads,) = grid, block
        assert (
            0 < blocks < 2**31
            and 0 < threads <= self._max_threads <= 1024
            and threads % 32 == 0
            and isinstance(args, tuple)
        )
        LAUNCHED.add((self._code, self._options))
        cells, views = [], []
        for kind, argument in zip(self._types, args, strict=True):
            if kind.endswith("*"):
                assert isinstance(argument, arrays.ndarray) and argument.dtype.char in _POINTEES[kind[:-1]], kind
                views.append(arrays.raw(argument))
                cells.append(ctypes.c_void_p(views[-1].ctypes.data))
            else:
                assert kind == "int" and type(argument) is np.int32
                cells.append(ctypes.c_int(argument))
        entry, launch = self._entry(), _library(_SCHEDULER).launch

        def work(views=views):
            pointers = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
            assert launch(entry, pointers, blocks, threads, self._together) == 0, "threads part ways at a barrier"

        arrays.queue(work)
