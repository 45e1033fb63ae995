"""A plugin's own profiler, for the length of one run. As in onnxruntime, its failure is logged and ends no run."""

import contextlib
import time
from collections.abc import Iterator, Mapping

from refrt.errors import ProviderError
from refrt.providers.context import TraceEvent
from refrt_capi.abi import trace
from refrt_capi.abi.native import Native
from refrt_capi.abi.table import CONSTANTS
from refrt_capi.api.profiling import CATEGORIES, ProfilingEvent, ProfilingEventsContainer

_NODE = CONSTANTS["OrtProfilingEventCategory_NODE"]


@contextlib.contextmanager
def _logged() -> Iterator[None]:
    try:
        yield
    except ProviderError as error:
        trace.log.error("The profile lacks a plugin's events: %s", error)


class PluginProfiler:
    def __init__(self, ep: Native) -> None:
        self._native: Native | None = None
        self._start = time.perf_counter_ns()
        self._last_id = 0
        with _logged():
            if address := ep.get("CreateProfiler"):
                self._native = Native("OrtEpProfilerImpl", address)
        self._tell("StartProfiling", time.perf_counter_ns() - self._start)

    def _tell(self, name: str, *arguments: object) -> None:
        if self._native is not None and self._native.has(name):
            with _logged():
                self._native.call(name, *arguments)

    @contextlib.contextmanager
    def event(self, name: str, details: Mapping[str, str]) -> Iterator[None]:
        """Lets the plugin tie its own events to the node that computes within the block."""
        number = self._last_id = max(time.time_ns() // 1000, self._last_id + 1)
        start = time.perf_counter_ns()
        self._tell("StartEvent", number)
        try:
            yield
        finally:
            times = (start - self._start) // 1000, (time.perf_counter_ns() - start) // 1000
            self._tell("StopEvent", number, ProfilingEvent(_NODE, -1, name, *times, details))

    def finish(self) -> list[TraceEvent]:
        container = ProfilingEventsContainer()
        self._tell("EndProfiling", container)
        self._tell("Release")
        return list(map(self._traced, container.events))

    def _traced(self, event: ProfilingEvent) -> TraceEvent:
        start, category = self._start + 1000 * event.start, f"plugin {CATEGORIES[event.category]}"
        return TraceEvent(event.name, category, start, start + 1000 * event.duration, event.thread, event.details)
