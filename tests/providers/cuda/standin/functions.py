"""The stand-in's top-level functions. Their parameters have CuPy's names and places, which a test checks."""

import numpy as np

from tests.providers.cuda.standin import arrays as _arrays
from tests.providers.cuda.standin import runtime as _runtime

_deferred, _raw = _arrays.deferred, _arrays.raw


def _on_device(x):
    if not isinstance(x, _arrays.ndarray):
        raise TypeError(f"Unsupported type {type(x)}")
    return x


def _view(function, x, *arguments):
    return _on_device(x)._viewed(function(x._view, *arguments))


def _sorting(function, a):
    assert not _runtime.get_current_stream().is_capturing(), "Thrust would break the capture"
    if a.ndim == 0:
        raise ValueError("Sorting arrays with the rank of zero is not supported")
    return _deferred(function, a)


def empty(shape, dtype=float):
    return _arrays.new(shape, dtype)


def full(shape, fill_value, dtype=None):
    return _deferred(lambda value: np.full(shape, value, dtype), fill_value)


def zeros(shape, dtype=float):
    return full(shape, 0, dtype)


def ones(shape, dtype=float):
    return full(shape, 1, dtype)


def full_like(a, fill_value, dtype=None):
    return full(a.shape, fill_value, dtype or a.dtype)


def zeros_like(a, dtype=None):
    return full_like(a, 0, dtype)


def arange(start, stop=None, step=1, dtype=None):
    return _deferred(lambda: np.arange(start, stop, step, dtype=dtype))


def linspace(start, stop, num=50, *, dtype=None):
    return _deferred(lambda: np.linspace(start, stop, num, dtype=dtype))


def asarray(a, dtype=None):
    if isinstance(a, _arrays.ndarray):
        return a if dtype is None else a.astype(dtype, copy=False)
    if hasattr(a, "__cuda_array_interface__"):
        return _arrays.borrowed(a.__cuda_array_interface__)
    return _arrays.uploaded(np.asarray(a, dtype))


def array(obj, dtype=None):
    return asarray(obj, dtype).copy()


def asnumpy(a):
    return a.get()


def ascontiguousarray(a):
    return (a if _on_device(a).flags.c_contiguous else a.copy()).reshape(a.shape or 1)


def from_dlpack(array):
    return array.__dlpack__(stream=_runtime.get_current_stream().ptr or 1)


def get_default_memory_pool():
    return _runtime.MemoryPool()


def copyto(dst, src, casting="same_kind", where=None):
    if where is not None:
        _deferred(np.where, where, src, dst, out=dst)
    elif np.can_cast(np.result_type(_raw(src), dst.dtype) if np.isscalar(src) else src.dtype, dst.dtype, casting):
        dst[...] = src
    else:
        raise TypeError(f"Cannot cast to {dst.dtype} in {casting} casting mode")


def broadcast_to(array, shape):
    return _view(np.broadcast_to, array, shape)


def expand_dims(a, axis):
    return _view(np.expand_dims, a, axis)


def flip(a, axis=None):
    return _view(np.flip, a, axis)


def moveaxis(a, source, destination):
    return _view(np.moveaxis, a, source, destination)


def split(ary, indices_or_sections, axis=0):
    return [ary._viewed(part) for part in np.split(_raw(ary), indices_or_sections, axis)]


def as_strided(x, shape=None, strides=None):
    return _view(np.lib.stride_tricks.as_strided, x, shape, strides)


def concatenate(tup, axis=0):
    return _deferred(lambda *parts: np.concatenate(parts, axis), *map(_on_device, tup))


def stack(tup, axis=0):
    return concatenate([expand_dims(x, axis) for x in tup], axis)


def tile(A, reps):
    return _deferred(lambda x: np.tile(x, reps), A)


def meshgrid(*xi, indexing="xy"):
    return list(_deferred(lambda *axes: tuple(np.meshgrid(*axes, indexing=indexing)), *xi))


def where(condition, x, y):
    return _deferred(np.where, _on_device(condition), x, y)


def clip(a, a_min, a_max, out=None):
    return _on_device(a).clip(a_min, a_max, out)


def argmax(a, axis=None, *, keepdims=False):
    return a.argmax(axis, keepdims=keepdims)


def argmin(a, axis=None, *, keepdims=False):
    return a.argmin(axis, keepdims=keepdims)


def cumsum(a, axis=None, dtype=None):
    return a.cumsum(axis, dtype)


def cumprod(a, axis=None, dtype=None):
    return a.cumprod(axis, dtype)


def sort(a, axis=-1):
    return _sorting(lambda x: np.sort(x, axis), a)


def argsort(a, axis=-1, kind=None):
    assert kind in (None, "stable")
    return _sorting(lambda x: np.argsort(x, axis, kind="stable"), a)


def partition(a, kth, axis=-1):
    return _sorting(lambda x: np.partition(x, kth, axis), a)


def take_along_axis(a, indices, axis):
    return _deferred(lambda x, at: np.take_along_axis(x, at % max(x.shape[axis], 1), axis), a, indices)


def nonzero(a):
    return _deferred(_arrays.settled(a).copy().nonzero)


def unique(ar):
    return _deferred(np.unique(_arrays.settled(ar)).copy)


def matmul(x1, x2, *, out=None, dtype=None):
    _arrays.refuse_blas(x1, x2)
    return _deferred(lambda a, b: np.matmul(a, b, dtype=dtype), x1, x2, out=out)


def einsum(subscripts, *operands, optimize=False):
    if len(operands) > 1:
        _arrays.refuse_blas(*operands)
    return _deferred(lambda *views: np.einsum(subscripts, *views, optimize=optimize), *operands)


def det(a):
    assert not _runtime.get_current_stream().is_capturing(), "cuSOLVER would break the capture"
    return _deferred(np.linalg.det, a)


def _transform(name):
    def transform(a, n=None, axis=-1):
        assert not _runtime.get_current_stream().is_capturing(), "the graph would outlive cuFFT's plan"
        return _deferred(lambda x: getattr(np.fft, name)(x, n, axis), a)

    return transform


fft, ifft, rfft, irfft = map(_transform, ("fft", "ifft", "rfft", "irfft"))
