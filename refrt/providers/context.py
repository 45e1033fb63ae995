"""The state that belongs to one call, and the memory account that a session's calls share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import onnx_ir as ir

from refrt import _forks
from refrt.errors import LimitError
from refrt.providers.streams import Stream
from refrt.values.dtypes import DType

ParallelFor = Callable[[int, int, int], None]
"""`(function, count, data)` calls the native `function(data, index)` for each index, on any threads, and waits."""


class MemoryBudget:
    """Counts the working memory of a session's runs against its limit."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.used = self.peak = 0
        self._lock = _forks.lock()  # Finalizers release, and may run while this thread reserves.

    def reserve(self, size: int) -> None:
        with self._lock:
            if self.limit is not None and self.used + size > self.limit:
                raise LimitError(
                    f"the run needs {size:,} bytes beside the {self.used:,} in use, above the memory limit of "
                    f"{self.limit:,}.\nUse smaller inputs, or raise memory_limit."
                )
            self.used += size
            self.peak = max(self.peak, self.used)

    def release(self, size: int) -> None:
        with self._lock:
            self.used -= size


class TraceEvent(NamedTuple):
    """A span in a profile's trace, by `perf_counter_ns`."""

    name: str
    category: str
    start: int
    end: int
    thread: int
    details: Mapping[str, str]


@dataclass
class RunRecording:
    """A run that its provider is recording as a whole."""

    number: int
    kept: list[object] = field(default_factory=list)
    """Programs add whatever holds the memory that they use, since replays use it again."""


@dataclass
class FlagCheck:
    """A run's check that raises only while a word in memory is not zero. Native code can watch that word itself."""

    address: int
    check: Callable[[], None]

    def __call__(self) -> None:
        self.check()


class RunContext:
    """Passed to every program of one run."""

    stream: Stream | None = None
    """Where the running program queues its work."""
    check: Callable[[], None] | None = None
    """Raises once the run is cancelled or out of time. A long program calls it between its kernels."""
    on_kernel: Callable[[str, str, int, int], None] | None = None
    """While profiling: takes a kernel's node name, its operator, and its start and end by `perf_counter_ns`."""
    on_events: Callable[[Sequence[TraceEvent]], None] | None = None
    """While profiling: takes what a provider's own profiler has seen, for the trace alone."""
    options: Mapping[str, str] = MappingProxyType({})
    """The caller's, for the providers that take any."""
    parallel_for: ParallelFor | None = None
    """Within another runtime: its threads, which a program uses in place of its own."""
    memory_for: Callable[[ir.Value, tuple[int, ...], DType], Any] | None = None
    """Within another runtime: gives that one's dense tensor for a result whose shape is settled, or else None."""
    recording: RunRecording | None = None
    observer: Any = None
    """The session's own: it sees each step of the executor."""
