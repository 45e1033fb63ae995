"""Times the runs of one engine on one model. A pass runs each feed of the workload once."""

import contextlib
import gc
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

_MAX_PASSES = 2000
_CACHES_MATTER_SECONDS = 0.05
_MAX_MESSAGE_LENGTH = 1000


class Stopwatch(ABC):
    run: Callable[[Any], Any]
    workload: Sequence[Any]

    @abstractmethod
    def keep(self, outputs: Any) -> Any:
        """What `run` gave, safe from the next run."""

    @abstractmethod
    def finish(self) -> tuple[int | None, Any, Any]:
        """The peak of memory in bytes, and the outputs of the first pass and of one after all others."""

    def warm_up(self, runs: int) -> tuple[float, float]:
        """The times of the first run, and of the first pass, which comes after `runs` more on the first feeds."""
        first_run = self._time(self.workload[:1])
        for _ in range(runs):
            self.run(self.workload[0])
        self.first_outputs, self._last_time = self.kept_pass()
        gc.collect()
        gc.freeze()  # What loading left behind is not the runs' to collect.
        return first_run, self._last_time

    def take_turn(self, seconds: float, passes: int | None) -> list[float]:
        """The times of `passes` passes, or of as many as fit in `seconds`."""
        if self._last_time < _CACHES_MATTER_SECONDS:  # The other engines have had the processor's caches.
            self.run(self.workload[0])
        times, deadline = [], perf_counter() + seconds
        for _ in range(passes or _MAX_PASSES):
            times.append(self._time(self.workload))
            if passes is None and perf_counter() >= deadline:
                break
        self._last_time = min(times)
        return times

    def kept_pass(self) -> tuple[list[Any], float]:
        outputs, seconds = [], 0.0
        for feeds in self.workload:
            started = perf_counter()
            result = self.run(feeds)
            seconds += perf_counter() - started
            outputs.append(self.keep(result))
        return outputs, seconds

    def _time(self, workload: Sequence[Any]) -> float:
        run, started = self.run, perf_counter()
        for feeds in workload:
            run(feeds)
        return perf_counter() - started


_of_this_process: dict[type[Stopwatch], Stopwatch] = {}


def do(kind: type[Stopwatch], method: str, *arguments: Any) -> tuple[Any, str | None]:
    """What a method of this process's stopwatch gives, or else why it failed."""
    if kind not in _of_this_process:
        _of_this_process[kind] = kind()
    try:
        return getattr(_of_this_process[kind], method)(*arguments), None
    except Exception as error:  # Each engine has kinds of its own, which the caller cannot import.
        return None, f"{type(error).__name__}: {str(error).strip()[:_MAX_MESSAGE_LENGTH]}"


def own_peak() -> int | None:
    """`getrusage` would not do: its peak survives `exec`, so it includes the parent's."""
    with contextlib.suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(found[1]) << 10
    return None
