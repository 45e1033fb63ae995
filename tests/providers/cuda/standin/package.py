"""Puts the stand-in in the place of CuPy, and takes it away again. It is no GPU, and tells nothing of speed."""

import contextlib
import importlib.machinery
import inspect
import sys
import types
from unittest import mock

import numpy as np
import scipy.special

from refrt.providers import cuda
from refrt.values import device
from tests.providers.cuda.standin import arrays, cublaslt, cudnn, functions, kernels, runtime

GPUS = 2
_UFUNCS = """abs absolute add arccos arccosh arcsin arcsinh arctan arctanh ceil copysign cos cosh exp expm1 floor fmax
fmin fmod frexp isfinite isinf isnan ldexp log log1p maximum minimum multiply negative power reciprocal rint sign
signbit sin sinh sqrt square tan tanh trunc"""
_NESTED = {
    "cupy.fft": ("fft", "ifft", "rfft", "irfft"),
    "cupy.linalg": ("det",),
    "cupy.lib.stride_tricks": ("as_strided",),
}
_RUNTIME = (
    "Device Event Graph Memory MemoryPointer MemoryPool Stream get_current_stream get_elapsed_time using_allocator"
)
_HOLDING_CUPY = (
    "device gpu libraries.blas libraries.dnn machine operations program provider scope single steps trials trust"
)
DISK = {}
"""In the place of the cache on disk, so that no verdict outlives the tests."""


def contents():
    """The names in each module."""
    top = {name: f for name, f in vars(functions).items() if inspect.isfunction(f) and not name.startswith("_")}
    nested = {module: {name: top.pop(name) for name in names} for module, names in _NESTED.items()}
    top |= {name: arrays.ufunc(getattr(np, name)) for name in _UFUNCS.split()}
    return {
        "cupy": top | {"ndarray": arrays.ndarray, "__version__": "14"},
        "cupy.cuda": {name: getattr(runtime, name) for name in _RUNTIME.split()} | {"Module": kernels.Module},
        "cupy.cuda.compiler": {"compile_using_nvrtc": kernels.compile_using_nvrtc},
        "cupy.cuda.memory": {"OutOfMemoryError": runtime.OutOfMemoryError},
        "cupy.cuda.nvrtc": {"getVersion": lambda: (13, 0)},
        "cupy.cuda.runtime": {
            name: getattr(runtime, name) for name in ("driverGetVersion", "getDeviceProperties", "memcpyAsync")
        }
        | {"memcpyHostToDevice": 1},
        "cupy.lib": {},
        **nested,
        "cupyx": {},
        "cupyx.scipy": {},
        "cupyx.scipy.special": {name: arrays.ufunc(getattr(scipy.special, name)) for name in ("erf", "erfc", "ndtri")},
    }


def libraries():
    def public(module):
        return {name: getattr(module, name) for name in module.__all__}

    finder = {"load_nvidia_dynamic_lib": lambda libname: None}
    return {
        "nvmath": {},
        "nvmath.bindings": {},
        "nvmath.bindings.cublasLt": public(cublaslt),
        "cudnn": public(cudnn),
        "cuda": {},
        "cuda.pathfinder": finder,
    }


def _forget_cupy():
    """Drop what holds on to one CuPy, be it the real one or this."""
    for name in _HOLDING_CUPY.split():
        parent, _, child = f"{cuda.__name__}.{name}".rpartition(".")
        if sys.modules.pop(f"{parent}.{child}", None):
            vars(sys.modules[parent]).pop(child, None)
    cuda.availability._working.clear()
    device._cupy_memory.cache_clear()


@contextlib.contextmanager
def installed(disk=DISK, timed=False):
    """Unless `timed`, a trial takes the way with the fewest launches, and spares running it."""
    modules = {}
    for name, members in (contents() | libraries()).items():
        module = modules[name] = types.ModuleType(name)
        vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None), __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(modules[parent], child, module)
    displaced = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    _forget_cupy()
    files = types.SimpleNamespace(
        read=lambda folder, key: disk.get(key), write=lambda folder, key, data: disk.update({key: data})
    )
    try:
        with (
            mock.patch(f"{cuda.__name__}.trials.milliseconds", lambda gpu, launches, frame: len(launches))
            if not timed
            else contextlib.nullcontext(),
            mock.patch.object(cuda.availability, "device_count", lambda: GPUS),
            mock.patch(f"{cuda.__name__}.gpu.disk_cache", files),
        ):
            yield modules["cupy"]
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(displaced)
        _forget_cupy()
