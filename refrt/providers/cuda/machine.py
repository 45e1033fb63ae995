"""Runs launches for one session on one GPU: its weights, its arenas, and the CUDA graphs that are recorded in those."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from refrt import _forks, limits
from refrt._cache import LruCache
from refrt.compiler.traces import Launch
from refrt.providers.context import MemoryBudget, RunContext
from refrt.providers.cuda import device
from refrt.providers.cuda.gpu import Ready, gpu_at
from refrt.providers.cuda.schedule import Frame, Schedule
from refrt.providers.cuda.trials import trials_on
from refrt.providers.protocol import ProviderSettings

_MOST_GRAPHS = 256
_LEAST_ARENA = 1 << 20


@dataclass
class _Replay:
    launches: Sequence[Ready]
    graph: Any = None
    """Made when the launches are first repeated. False if CUDA refused."""


class Arena:
    """Working memory for one run at a time. It starts with the table, and graphs hold its address."""

    def __init__(self, size: int, budget: MemoryBudget) -> None:
        limits.check_tensor_size([size], 1)
        budget.reserve(size)
        self.release = weakref.finalize(self, budget.release, size)
        self._memory = cupy.empty(size, np.uint8)
        self.size, self.address, self.status = size, int(self._memory.data.ptr), self._memory[:8].view(np.int64)
        self.replays: LruCache[Hashable, _Replay] = LruCache(_MOST_GRAPHS)
        self.last_use = cupy.cuda.Event(disable_timing=True)
        self.last_use.record()

    def send(self, frame: Frame) -> None:
        """Queue the upload of a table, which clears the status. CUDA has copied pageable memory when this returns."""
        runtime, table, stream = cupy.cuda.runtime, frame.table, cupy.cuda.get_current_stream()
        runtime.memcpyAsync(self.address, table.ctypes.data, table.nbytes, runtime.memcpyHostToDevice, stream.ptr)


class Machine:
    """Its GPU must be the current one. Any number of threads may share it."""

    def __init__(self, index: int, settings: ProviderSettings) -> None:
        self.index, self.budget = index, settings.budget
        self.gpu, self._trials = gpu_at(index), trials_on(index)
        self._idle: list[Arena] = []
        self._loaded: weakref.WeakSet[Schedule] = weakref.WeakSet()
        self._lock = _forks.lock()
        self.growths = self.recordings = self.fallbacks = 0
        self.fallback_reasons: deque[str] = deque(maxlen=8)

    def run(self, launch: Launch, addresses: Sequence[int], context: RunContext) -> bool:
        """Queue a launch on the current stream. If its kernels check values, wait and tell whether all were usual."""
        schedule: Schedule = launch.trace.code
        stream, arena = cupy.cuda.get_current_stream(), self._take(launch.arena_size)
        try:
            stream.wait_event(arena.last_use)  # Another stream may still be reading the table.
            frame, key = self.frame(launch, addresses, arena), schedule.recording_key(launch.words)
            if (replay := arena.replays.get(key)) is None:
                replay = arena.replays.put(key, _Replay(self.resolved(frame, arena)))
            elif replay.graph is None:
                replay.graph = self._recorded(replay.launches, frame)
            arena.send(frame)
            if context.on_kernel is not None:
                self._run_timed(replay.launches, frame, context.on_kernel)
            elif replay.graph:
                replay.graph.launch(stream=stream)
            else:
                self.gpu.issue(replay.launches, frame)
            return not (schedule.checks and arena.status.get()[0])
        finally:
            arena.last_use.record(stream)
            self._idle.append(arena)

    def frame(self, launch: Launch, addresses: Sequence[int], arena: Arena) -> Frame:
        schedule: Schedule = launch.trace.code
        if schedule not in self._loaded:
            with self._lock:
                for weight in (weight for weight in schedule.weights if weight.on_device is None):
                    array = device.upload(weight.load().reshape(-1).view(np.uint8))
                    cupy.cuda.get_current_stream().synchronize()  # Other streams read it too.
                    weight.on_device = array
                self._loaded.add(schedule)
        return Frame(schedule, schedule.table(launch.words, arena.address, addresses), arena.address)

    def resolved(self, frame: Frame, arena: Arena) -> list[Ready]:
        """Compiles kernels, and holds the trials that are due."""
        arena.send(frame)
        return self._trials.resolved(frame)

    def _recorded(self, launches: Sequence[Ready], frame: Frame) -> Any:
        """A recording fails if another thread waits for the whole GPU meanwhile. The launches are right without it."""
        self.recordings += 1
        try:
            return self.gpu.record(launches, frame)
        except Exception:
            return False

    def _run_timed(self, launches: Sequence[Ready], frame: Frame, report: Callable[[str, str, int, int], None]) -> None:
        stream = cupy.cuda.get_current_stream()
        stream.synchronize()
        for launch in launches:
            start = time.perf_counter_ns()
            self.gpu.issue([launch], frame)
            stream.synchronize()
            report(*launch.command.label, start, time.perf_counter_ns())

    def _take(self, size: int) -> Arena:
        """A new arena has no graphs, so sizes that creep up, as a cache's do, get room to spare."""
        roomy = max(size, _LEAST_ARENA)
        try:
            arena = self._idle.pop()
        except IndexError:
            pass
        else:
            if arena.size >= size:
                return arena
            roomy = max(size, arena.size * 3 // 2)
            arena.last_use.synchronize()
            arena.release()
            del arena
        self.growths += 1
        return Arena(roomy if self.budget.limit is None else size, self.budget)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().release()
