"""The state that belongs to one call, and the memory account that a session's calls share."""

from collections.abc import Callable
from typing import Any

from refrt import _forks
from refrt.errors import LimitError
from refrt.providers.streams import Stream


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


class RunContext:
    """Passed to every program of one run."""

    stream: Stream | None = None
    """Where the running program queues its work."""
    check: Callable[[], None] | None = None
    """Raises once the run is cancelled or out of time. A long program calls it between its kernels."""
    on_kernel: Callable[[str, str, int, int], None] | None = None
    """While profiling: takes a kernel's node name, its operator, and its start and end by `perf_counter_ns`."""
    observer: Any = None
    """The session's own: it sees each step of the executor."""
