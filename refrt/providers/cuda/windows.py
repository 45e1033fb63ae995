"""Convolutions and pooling over up to three spatial axes. Each gives None where `refrt.ops` should take over.

CuPy has no binding of cuDNN, so a convolution is one kernel that lays out patches, and a product on cuBLAS.
"""

import functools
import math
from typing import Any

import cupy
import numpy as np

from refrt import limits
from refrt.ops.convolution import check_filters, grouped_filters
from refrt.ops.kernel import Kernel
from refrt.ops.operands import per_channel
from refrt.ops.sums import FLOAT32_TERMS, without_overflow
from refrt.ops.windows import Windows, counts_of, sliding_windows
from refrt.providers.cuda.fused import compute, converted
from refrt.providers.cuda.products import are_floats, product
from refrt.providers.cuda.scope import Scope
from refrt.providers.cuda.source import C_TYPES, MAX_ELEMENTS, THREADS, blocks_for, make_kernel, working_dtype
from refrt.values.dtypes import DType

_FIELDS = ("size", "kernel", "stride", "dilation", "begin", "end", "count")
_GEOMETRY = ("auto_pad", "pads", "strides", "dilations", "ceil_mode")
_MAX_RANK = 3
_PATCH_ELEMENTS = 1 << 27
"""How many elements of patches are laid out at a time, as long as one image needs no more."""


def conv(kernel: Kernel, scope: Scope, x: Any, w: Any, b: Any = None, *, keep_wide: bool = False) -> Any:
    """With `keep_wide` the result is not yet rounded, so that a fused kernel can add the bias and round once."""
    if not are_floats(x, w, b):
        return None
    group = kernel.attributes["group"]
    check_filters(x, w, b, group, kernel.attributes["kernel_shape"])
    windows = _windows(kernel, x, w.shape[2:], len(w))
    if windows is None:
        return None
    x = cupy.ascontiguousarray(x)
    if w.shape[1] == 1 and group > 1 and math.prod(w.shape[2:]) <= FLOAT32_TERMS:
        filters = cupy.ascontiguousarray(w), np.int32(len(w) // group), np.int32(len(w))
        y = _slide("depthwise", x, windows, len(w), *filters)
    else:
        y = _through_patches(scope, x, grouped_filters(w, group), windows)
    if y is None:
        return None
    dtype = y.dtype if keep_wide else x.dtype
    return converted(y, dtype) if b is None else compute("{0} + {1}", dtype, y, per_channel(b, y.ndim))


def max_pool(kernel: Kernel, scope: Scope, x: Any) -> Any:
    windows = _pooling_windows(kernel, x)
    if windows is None or kernel.output_count > 1 or kernel.attributes.get("storage_order", 0) not in (0, 1):
        return None
    return converted(_slide("max", cupy.ascontiguousarray(x), windows, x.shape[1]), x.dtype)


def average_pool(kernel: Kernel, scope: Scope, x: Any) -> Any:
    windows = _pooling_windows(kernel, x)
    if windows is None:
        return None
    with_pads = np.int32(bool(kernel.attributes.get("count_include_pad")))
    taps = math.prod(window.kernel for window in windows)
    y = without_overflow(lambda x: _slide("mean", cupy.ascontiguousarray(x), windows, x.shape[1], with_pads), x, taps)
    return converted(y, x.dtype)


def _pooling_windows(kernel: Kernel, x: Any) -> Windows | None:
    return _windows(kernel, x, kernel.attributes["kernel_shape"], x.shape[1]) if are_floats(x) and x.ndim > 2 else None


def _windows(kernel: Kernel, x: Any, taps: tuple[int, ...], channels: int) -> Windows | None:
    """The geometry, if these kernels' 32-bit indices can cover it."""
    geometry = {name: kernel.attributes[name] for name in _GEOMETRY if name in kernel.attributes}
    windows = sliding_windows(x.shape[2:], taps, **geometry)
    shape = (len(x), channels, *counts_of(windows))
    limits.check_tensor_size(shape, x.itemsize)
    largest = max(*(max(w.reach, w.begin + w.size + w.end, w.stride, w.dilation) for w in windows), math.prod(taps))
    fits = len(windows) <= _MAX_RANK and 0 < math.prod(shape) <= MAX_ELEMENTS and largest <= MAX_ELEMENTS
    return windows if fits else None


def _through_patches(scope: Scope, x: Any, filters: Any, windows: Windows) -> Any:
    group, maps, depth = filters.shape
    counts = counts_of(windows)
    positions, shape = math.prod(counts), (len(x), group * maps, *counts)
    if all(window.kernel == window.stride == 1 and window.count == window.size for window in windows):
        patches = x.reshape(len(x), group, depth, positions)
        return product(scope, filters, patches, working_dtype(x.dtype)).reshape(shape)
    of_image = group * depth * positions
    if of_image > MAX_ELEMENTS:
        return None
    step, parts = max(_PATCH_ELEMENTS // of_image, 1), []
    for start in range(0, len(x), step):
        images = x[start : start + step]
        patches = cupy.empty((len(images), group, depth, positions), x.dtype)
        arguments = (patches, images, np.int32(patches.size), *_geometry(windows))
        _patch_kernel(x.dtype, len(windows))(blocks_for(patches.size), (THREADS,), arguments)
        parts.append(product(scope, filters, patches, working_dtype(x.dtype)))
    return (parts[0] if len(parts) == 1 else cupy.concatenate(parts)).reshape(shape)


def _slide(kind: str, x: Any, windows: Windows, channels: int, *more: Any) -> Any:
    y = cupy.empty((len(x), channels, *counts_of(windows)), working_dtype(x.dtype))
    arguments = (y, x, np.int32(y.size), *_geometry(windows), *more)
    _sliding_kernel(kind, x.dtype, len(windows))(blocks_for(y.size), (THREADS,), arguments)
    return y


def _geometry(windows: Windows) -> list[np.int32]:
    return [np.int32(getattr(window, field)) for window in windows for field in _FIELDS]


def _parameters(result: str, source: str, rank: int) -> list[str]:
    geometry = [f"int {field}{axis}" for axis in range(rank) for field in _FIELDS]
    return [f"{result}* y", f"const {source}* x", "int total", *geometry]


def _split(name: str, extent: str, rank: int) -> str:
    """Take one coordinate for each axis off `rest`, the innermost first."""
    return "".join(
        f"int {name}{axis} = rest % {extent}{axis}; rest /= {extent}{axis};\n" for axis in reversed(range(rank))
    )


def _start(rank: int) -> str:
    return f"""unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i >= total) return;
        unsigned rest = i;
        {_split("position", "count", rank)}"""


def _locate(rank: int) -> str:
    """Where the tap at this position reads `plane`, and whether that is within it."""
    return "bool inside = true; unsigned at = plane;\n" + "".join(
        f"""int at{a} = position{a} * stride{a} + tap{a} * dilation{a} - begin{a};
        inside &= at{a} >= 0 && at{a} < size{a};
        at = at * size{a} + at{a};\n"""
        for a in range(rank)
    )


@functools.cache
def _patch_kernel(dtype: DType, rank: int) -> Any:
    stored = C_TYPES[dtype].stored
    body = f"""{_start(rank)}{_split("tap", "kernel", rank)}
        unsigned plane = rest;
        {_locate(rank)}
        y[i] = inside ? x[at] : 0;"""
    return make_kernel(_parameters(stored, stored, rank), body)


@functools.cache
def _sliding_kernel(kind: str, dtype: DType, rank: int) -> Any:
    stored, working, load, _ = C_TYPES[dtype]
    parameters, plane = _parameters(working, stored, rank), "rest"
    taps = " * ".join(f"kernel{axis}" for axis in range(rank))
    if kind == "depthwise":
        parameters += [f"const {stored}* w", "int multiplier", "int channels"]
        plane = "rest / multiplier"
    elif kind == "mean":
        parameters.append("int with_pads")
    padded = " && ".join(f"at{axis} < size{axis} + end{axis}" for axis in range(rank))
    start, update, result = {
        "max": (f"{working} result = -INF;", f"if (inside) result = larger(result, {load}(x[at]));", "result"),
        "mean": (
            "double result = 0; int counted = 0;",
            f"if (inside) result += {load}(x[at]); counted += with_pads ? {padded} : inside;",
            "result / larger(counted, 1)",
        ),
        "depthwise": (
            f"{working} result = 0; unsigned tap = 0;",
            f"result += (inside ? {load}(x[at]) : 0) * {load}(w[rest % channels * {taps} + tap++]);",
            "result",
        ),
    }[kind]
    loops = "".join(f"for (int tap{axis} = 0; tap{axis} < kernel{axis}; ++tap{axis})\n" for axis in range(rank))
    body = f"""{_start(rank)}
        unsigned plane = {plane};
        {start}
        {loops}{{
            {_locate(rank)}
            {update}
        }}
        y[i] = {result};"""
    return make_kernel(parameters, body)
