"""The stand-in's `cupy.cuda`: streams that do nothing until somebody waits, graphs, and memory that rots when freed."""

import collections
import contextlib
import ctypes
import itertools
import math
import threading
import weakref

import numpy as np


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    __module__ = "cupy_backends.cuda.api.runtime"


class Counters:
    """What tests look at."""

    capacity = None
    used = waits = uploads = launches = captures = replays = 0
    compute_types = collections.Counter()  # noqa: RUF012


class _Current(threading.local):
    def __init__(self):
        self.streams, self.pool, self.device = [], None, 0


_current, _handles, _lock = _Current(), itertools.count(0x1000, 0x10), threading.RLock()
STREAMS = weakref.WeakValueDictionary()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        assert null or non_blocking, "the stand-in has no streams that synchronise with the default one"
        self.ptr = 0 if null else next(_handles)
        self._queue, self._captured = collections.deque(), None
        self._queued = self._done = 0
        STREAMS[self.ptr] = self

    def __enter__(self):
        _current.streams.append(self)
        return self

    def __exit__(self, *exception):
        _current.streams.pop()

    def _put(self, work):
        if self._captured is not None:
            self._captured.append(work)
            return
        with _lock:
            self._queue.append(work)
            self._queued += 1

    def _run(self, until):
        with _lock, np.errstate(all="ignore"):
            while self._done < until:
                self._done += 1
                self._queue.popleft()()

    def synchronize(self):
        if self._captured is not None:
            raise CUDARuntimeError(
                "cudaErrorStreamCaptureUnsupported: operation not permitted when stream is capturing"
            )
        Counters.waits += 1
        self._run(self._queued)

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        stream, point = event._point
        self._put(lambda: stream._run(point))

    def is_capturing(self):
        return self._captured is not None

    def begin_capture(self):
        assert self.ptr and self._captured is None
        Counters.captures += 1
        self._captured = []

    def end_capture(self):
        graph, self._captured = Graph(self._captured), None
        return graph


_NULL = Stream(null=True)


def get_current_stream():
    return _current.streams[-1] if _current.streams else _NULL


def refuse_capture(message, kind=RuntimeError):
    if get_current_stream().is_capturing():
        raise kind(message)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._point = _NULL, 0

    def record(self, stream=None):
        stream = stream or get_current_stream()
        self._point = stream, stream._queued

    def synchronize(self):
        self._point[0]._run(self._point[1])


def get_elapsed_time(start_event, end_event):
    """Each launch counts as a millisecond."""
    return float(end_event._point[1] - start_event._point[1])


def getDeviceProperties(device):
    return {"name": b"stand-in", "major": 9, "minor": 0}


def driverGetVersion():
    return 13000


def memcpyAsync(dst, src, size, kind, stream):
    """From pageable memory, which CUDA has read by the time that the call returns."""
    assert kind == 1 and not STREAMS[stream].is_capturing()
    content = np.frombuffer(ctypes.string_at(src, size), np.uint8)
    STREAMS[stream]._put(lambda: np.copyto(memory_at(dst, np.uint8, [size], [1]), content))


ALLOCATIONS = {}
"""The bytes at each address, until their stream has come to the point where they were freed."""


def memory_at(address, dtype, shape, strides):
    """Strides count elements. NumPy refuses a view that leaves the allocation."""
    start = max(start for start in list(ALLOCATIONS) if start <= address)
    strides = [stride * np.dtype(dtype).itemsize for stride in strides]
    return np.ndarray(shape, dtype, ALLOCATIONS[start], address - start, strides)


class Graph:
    def __init__(self, work):
        self._work = work

    def launch(self, stream=None):
        Counters.replays += 1
        for work in self._work:
            (stream or get_current_stream())._put(work)


class Device:
    def __init__(self, device=None):
        self.id = _current.device if device is None else device

    def __enter__(self):
        self._outer, _current.device = _current.device, self.id
        return self

    def __exit__(self, *exception):
        _current.device = self._outer


class Memory:
    def __init__(self, size):
        self.size = size


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, offset


class MemoryPool:
    """Its blocks keep their content for as long as it lives."""

    def __init__(self, allocator=None):
        self._allocator, self._blocks = allocator, []

    def malloc(self, size):
        assert isinstance(self._allocator(size), MemoryPointer)

    def free_all_blocks(self, stream=None):
        assert isinstance(stream, Stream | None)

    def total_bytes(self):
        return Counters.used

    def set_limit(self, size=None):
        Counters.capacity = size or None


@contextlib.contextmanager
def using_allocator(allocator=None):
    outer, _current.pool = _current.pool, allocator.__self__
    try:
        yield
    finally:
        _current.pool = outer


def _spoil(data):
    data.reshape(-1).view(np.uint8)[:] = 1 if data.dtype == bool else 0x7F if data.dtype.kind in "iu" else 0xFF


class Allocation:
    """New memory holds NaN. Freed memory does again, in the order of its stream, as if a pool had handed it out."""

    def __init__(self, shape, dtype):
        size = math.prod(np.atleast_1d(shape).tolist() or [1]) * dtype.itemsize
        if Counters.capacity is not None and Counters.used + size > Counters.capacity:
            raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes.")
        block = np.empty(size + 512, np.uint8)
        block = block[-block.ctypes.data % 512 :][:size]
        data = block.view(dtype).reshape(shape)
        if size:
            ALLOCATIONS[block.ctypes.data] = block
        self.data, self.device, self._stream = data, _current.device, get_current_stream()
        Counters.used += data.nbytes
        _spoil(data)
        if _current.pool is not None:
            _current.pool.malloc(data.nbytes)
            _current.pool._blocks.append(self)

    def __del__(self):
        if (data := getattr(self, "data", None)) is not None:
            Counters.used -= data.nbytes
            if not self._stream.is_capturing():
                self._stream._put(lambda: (_spoil(data), data.size and ALLOCATIONS.pop(data.ctypes.data)))
