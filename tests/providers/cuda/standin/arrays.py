"""The stand-in's `cupy.ndarray` and ufuncs. They have only what CuPy has, and are at least as strict."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.providers.cuda.standin.runtime import (
    STREAMS,
    Allocation,
    Counters,
    Device,
    MemoryPointer,
    get_current_stream,
    refuse_capture,
)

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
TYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD")) | {BFLOAT16}
_ATOMIC = {"add": "ilILefd", "maximum": "ilILfd", "minimum": "ilILfd"}


def checked(dtype):
    if np.dtype(dtype) not in TYPES:
        raise ValueError(f"Unsupported dtype {np.dtype(dtype)}")
    return np.dtype(dtype)


def new(shape, dtype):
    allocation = Allocation(shape, checked(dtype))
    return ndarray(allocation.data, allocation, None)


def borrowed(interface):
    """Memory that another owns, and that nothing here keeps alive."""
    view = np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))
    return ndarray(view, SimpleNamespace(device=Device().id), None)


def raw(x):
    """The NumPy view behind an operand."""
    if isinstance(x, ndarray):
        if x._allocation.device != Device().id:
            raise ValueError("The device where the array resides is different from the current device.")
        return x._view
    if isinstance(x, np.ndarray | list | tuple):
        raise TypeError(f"Unsupported type {type(x)}")
    if isinstance(x, np.generic):
        checked(x.dtype)
    return x


def queue(work):
    Counters.launches += 1
    get_current_stream()._put(work)


def deferred(function, *operands, out=None):
    """Try `function` on whatever the memory holds now, for the result's type and shape, and queue the real thing."""
    views = [raw(x) for x in operands]
    with np.errstate(all="ignore"):
        trial = function(*views)
    if isinstance(trial, tuple):
        return tuple(deferred(lambda *v, k=k: function(*v)[k], *operands) for k in range(len(trial)))
    result = new(np.shape(trial), trial.dtype) if out is None else out
    target = raw(result)
    if not np.can_cast(trial.dtype, target.dtype, "same_kind") or np.broadcast(trial, target).shape != target.shape:
        raise TypeError(f"{trial.dtype}{trial.shape} does not go into {target.dtype}{target.shape}")
    queue(lambda: np.copyto(target, function(*views), "unsafe"))
    return result


def settled(x):
    """The content now, for which the host has to wait."""
    refuse_capture("the current stream is capturing, so D2H transfers are disallowed")
    get_current_stream().synchronize()
    return x._view


def uploaded(array):
    refuse_capture("the current stream is capturing, so H2D transfers are disallowed")
    Counters.uploads += 1
    return deferred(np.array(array).copy)


def refuse_blas(*operands):
    if np.result_type(*(x.dtype for x in operands)).kind in "fc":
        refuse_capture("calling cuBLAS API during stream capture is currently unsupported", NotImplementedError)


def _fmod(a, b):
    dtype = np.result_type(a, b)
    return np.fmod(a, b) if dtype.kind == "f" else np.fmod(np.float64(a), np.float64(b)).astype(dtype)


def _remainder(a, b):
    return a - np.floor(a / b) * b if np.result_type(a, b).kind == "f" else np.remainder(a, b)


_LESS_EXACT = {np.fmod: _fmod, np.remainder: _remainder}
"""Where CuPy's kernel computes otherwise than NumPy's."""


def _flushed(y):
    """CuPy compiles its kernels to flush subnormal float32 values to zero."""
    return np.where(abs(y) < np.finfo("f4").tiny, y * 0, y) if getattr(y, "dtype", None) == np.float32 else y


class ufunc:
    def __init__(self, function):
        self._function, self.__name__ = _LESS_EXACT.get(function, function), function.__name__

    def __call__(self, *operands, out=None, dtype=None):
        arrays = [x for x in operands if isinstance(x, ndarray)]
        if not arrays:
            raise TypeError(f"{self.__name__} has no operand on the device")
        if all(x.dtype.kind in "iu" for x in arrays) and self.__name__ != "ldexp":
            for number in (x for x in operands if type(x) is int):
                arrays[0].dtype.type(number)  # NumPy's comparisons take any integer, which is not relied on.
        options = {} if dtype is None else {"dtype": dtype}
        return deferred(lambda *views: _flushed(self._function(*views, **options)), *operands, out=out)

    def at(self, a, indices, b=None):
        if a.dtype.char not in _ATOMIC.get(self.__name__, ""):
            raise NotImplementedError(f"`cupy_{self.__name__}.at` is not supported for {a.dtype}")
        target, where, values = raw(a), raw(indices), raw(b)
        queue(lambda: self._function.at(target, where % len(target), values) if where.size else None)


def _wrapped(view, index):
    """CuPy's integer indices wrap around, where NumPy's would be refused."""
    named = sum(part.ndim if _is_mask(part) else part is not None and part is not Ellipsis for part in index)
    axis, parts = 0, []
    for part in index:
        if isinstance(part, np.ndarray) and not _is_mask(part) and axis < view.ndim and view.shape[axis]:
            part = np.asarray(part.astype(np.int64, casting="same_kind") % view.shape[axis])
        axis += view.ndim - named if part is Ellipsis else part.ndim if _is_mask(part) else part is not None
        parts.append(part)
    return tuple(parts)


def _is_mask(part):
    return isinstance(part, np.ndarray) and part.dtype == bool


def _index(index):
    """Its parts, and whether they copy. Host arrays are uploaded, and masks are waited for."""
    parts = []
    for part in index if isinstance(index, tuple) else (index,):
        if isinstance(part, np.ndarray | list):
            part = uploaded(part)
        if isinstance(part, ndarray) and part.dtype == bool:
            settled(part)
        parts.append(part)
    if not any(part is Ellipsis for part in parts):
        parts.append(Ellipsis)
    return parts, any(isinstance(part, ndarray) for part in parts)


class ndarray:
    __array_priority__ = 100

    def __init__(self, view, allocation, base):
        self._view, self._allocation, self.base = view, allocation, base

    def _viewed(self, view):
        return ndarray(view, self._allocation, self if self.base is None else self.base)

    shape = property(lambda self: self._view.shape)
    strides = property(lambda self: self._view.strides)
    dtype = property(lambda self: self._view.dtype)
    ndim = property(lambda self: self._view.ndim)
    size = property(lambda self: self._view.size)
    itemsize = property(lambda self: self._view.itemsize)
    nbytes = property(lambda self: self._view.nbytes)
    flags = property(lambda self: self._view.flags)
    device = property(lambda self: Device(self._allocation.device))
    T = property(lambda self: self._viewed(self._view.T))
    real = property(lambda self: self._viewed(self._view.real))
    imag = property(lambda self: self._viewed(self._view.imag))
    __cuda_array_interface__ = property(lambda self: self._view.__array_interface__)

    @property
    def data(self):
        return MemoryPointer(self._allocation, self._view.ctypes.data)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, function, method, *inputs, **options):
        if method != "__call__" or not any(isinstance(x, np.generic | np.ndarray) for x in inputs):
            raise TypeError(f"numpy.{function.__name__} is called on a device array")
        # NumPy hands its own scalars over as arrays of rank 0.
        return ufunc(function)(*[x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs], **options)

    def __array_function__(self, function, types, arguments, options):
        if function not in (np.may_share_memory, np.shape):
            raise TypeError(f"numpy.{function.__name__} is called on a device array")
        return function(*[x._view for x in arguments])

    def __dlpack_device__(self):
        return 2, self._allocation.device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """The consumer's stream is made to wait for the current one. The capsule is only of use to the stand-in."""
        if stream != -1 and (consumer := STREAMS[0 if stream in (None, 1) else stream]) is not get_current_stream():
            consumer.wait_event(get_current_stream().record())
        return self

    def __len__(self):
        return len(self._view)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index):
        parts, copies = _index(index)
        if not copies:
            return self._viewed(self._view[tuple(parts)])
        return deferred(lambda view, *parts: view[_wrapped(view, parts)], self, *parts)

    def __setitem__(self, index, value):
        target, parts, source = raw(self), [raw(part) for part in _index(index)[0]], raw(value)
        if np.size(selected := target[_wrapped(target, parts)]):
            np.empty_like(selected)[...] = np.zeros_like(source) if isinstance(value, ndarray) else source
        queue(lambda: target.__setitem__(_wrapped(target, parts), source))

    def get(self):
        return settled(self).copy()

    def item(self):
        return settled(self).item()

    def tolist(self):
        return settled(self).tolist()

    def __bool__(self):
        return bool(self.item())

    def __int__(self):
        return int(self.item())

    def __float__(self):
        return float(self.item())

    def copy(self, order="C"):
        return deferred(np.ndarray.copy, self)

    def astype(self, dtype, *, copy=True):
        return self if self.dtype == checked(dtype) and not copy else deferred(lambda x: x.astype(dtype), self)

    def fill(self, value):
        self[...] = value

    def view(self, dtype=None):
        return self._viewed(self._view.view(self.dtype if dtype is None else checked(dtype)))

    def reshape(self, *shape):
        try:
            return self._viewed(self._view.reshape(*shape, copy=False))
        except ValueError:
            return deferred(lambda x: x.reshape(*shape), self)

    def ravel(self):
        return (self if self.flags.c_contiguous else self.copy()).reshape(-1)

    def flatten(self):
        return self.copy().reshape(-1)

    def squeeze(self, axis=None):
        return self._viewed(self._view.squeeze(axis))

    def transpose(self, *axes):
        return self._viewed(self._view.transpose(*axes))

    def swapaxes(self, axis1, axis2):
        return self._viewed(self._view.swapaxes(axis1, axis2))

    def take(self, indices, axis=None):
        indices = uploaded(indices) if isinstance(indices, np.ndarray | list) else indices
        length = max(self.size if axis is None else self.shape[axis], 1)
        return deferred(lambda x, at: x.take(np.asarray(at, np.int64) % length, axis), self, indices)

    def repeat(self, repeats, axis=None):
        return deferred(lambda x: x.repeat(int(repeats), axis), self)

    def clip(self, min=None, max=None, out=None):
        return deferred(np.clip, self, min, max, out=out)

    def conj(self):
        return deferred(np.conj, self)

    def sum(self, axis=None, dtype=None, out=None, keepdims=False):
        return deferred(lambda x: x.sum(axis, dtype, keepdims=keepdims), self, out=out)

    def prod(self, axis=None, dtype=None, out=None, keepdims=False):
        return deferred(lambda x: x.prod(axis, dtype, keepdims=keepdims), self, out=out)

    def mean(self, axis=None, dtype=None, out=None, keepdims=False):
        return deferred(lambda x: x.mean(axis, dtype, keepdims=keepdims), self, out=out)

    def max(self, axis=None, out=None, keepdims=False):
        return deferred(lambda x: x.max(axis, keepdims=keepdims), self, out=out)

    def min(self, axis=None, out=None, keepdims=False):
        return deferred(lambda x: x.min(axis, keepdims=keepdims), self, out=out)

    def all(self, axis=None, out=None, keepdims=False):
        return deferred(lambda x: x.all(axis, keepdims=keepdims), self, out=out)

    def any(self, axis=None, out=None, keepdims=False):
        return deferred(lambda x: x.any(axis, keepdims=keepdims), self, out=out)

    def argmax(self, axis=None, out=None, *, keepdims=False):
        return deferred(lambda x: x.argmax(axis, keepdims=keepdims), self, out=out)

    def argmin(self, axis=None, out=None, *, keepdims=False):
        return deferred(lambda x: x.argmin(axis, keepdims=keepdims), self, out=out)

    def cumsum(self, axis=None, dtype=None):
        return deferred(lambda x: x.cumsum(axis, dtype), self)

    def cumprod(self, axis=None, dtype=None):
        return deferred(lambda x: x.cumprod(axis, dtype), self)

    def __matmul__(self, other):
        raw(other)
        refuse_blas(self, other)
        return deferred(np.matmul, self, other)


def _add_operators():
    arithmetic = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide, "pow": np.power}
    arithmetic |= {"floordiv": np.floor_divide, "mod": np.remainder, "lshift": np.left_shift, "rshift": np.right_shift}
    arithmetic |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    others = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal}
    others |= {"ne": np.not_equal, "neg": np.negative, "abs": np.absolute, "invert": np.invert}
    for name, function in (arithmetic | others).items():
        apply = ufunc(function)
        setattr(ndarray, f"__{name}__", lambda *operands, apply=apply: apply(*operands))
        if name in arithmetic:
            setattr(ndarray, f"__r{name}__", lambda b, a, apply=apply: apply(a, b))
            setattr(ndarray, f"__i{name}__", lambda a, b, apply=apply: apply(a, b, out=a))
    ndarray.__hash__ = None


_add_operators()
