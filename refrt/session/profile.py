"""Where the time goes: by phase, by node, and as a Chrome trace."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from refrt import _forks
from refrt._files import write_atomically
from refrt.errors import printable
from refrt.providers.context import TraceEvent

_MAX_EVENTS = 500_000  # The totals go on beyond it; only the trace stops.


@dataclass(frozen=True)
class PhaseTime:
    """The total time of one phase of loading or running, over all its calls."""

    name: str
    calls: int
    seconds: float


@dataclass(frozen=True)
class NodeTime:
    """The total time of one node, over all its calls.

    A fused kernel goes by the name of one of its nodes. The time of If, Loop and Scan leaves out that of their bodies.
    """

    node: str
    operator: str
    provider: str
    calls: int
    seconds: float


class Profile:
    """Adds up the runs that it is passed to, from any number of threads."""

    def __init__(self) -> None:
        self._lock = _forks.lock()
        self.clear()

    def clear(self) -> None:
        """Forget all that has been measured."""
        with self._lock:
            self._phases: dict[str, tuple[int, int]] = {}
            self._nodes: dict[tuple[str, str, str], tuple[int, int]] = {}
            self._events: list[TraceEvent] = []
            self._dropped = 0

    @property
    def phases(self) -> list[PhaseTime]:
        """The time of each phase, in the order in which the phases first ended."""
        with self._lock:
            return [PhaseTime(name, calls, spent / 1e9) for name, (calls, spent) in self._phases.items()]

    @property
    def nodes(self) -> list[NodeTime]:
        """The time of each node, the slowest first."""
        with self._lock:
            times = [NodeTime(*key, calls, spent / 1e9) for key, (calls, spent) in self._nodes.items()]
        return sorted(times, key=lambda item: -item.seconds)

    def phase_table(self) -> str:
        """`phases` as a table to print."""
        return _table(["phase"], [([phase.name], phase.calls, phase.seconds) for phase in self.phases], None)

    def node_table(self, limit: int | None = 20) -> str:
        """The `limit` slowest nodes as a table to print, or all of them for None."""
        rows = [([item.node, item.operator, item.provider], item.calls, item.seconds) for item in self.nodes]
        return _table(["node", "operator", "provider"], rows, limit)

    def chrome_trace(self) -> dict[str, Any]:
        """The events in the format that chrome://tracing and Perfetto open."""
        with self._lock:
            events, dropped = sorted(self._events, key=lambda event: (event[2], -event[3])), self._dropped
        origin, process = events[0][2] if events else 0, os.getpid()
        return {
            "traceEvents": [
                {"name": name, "cat": category, "ph": "X", "pid": process, "tid": thread, "args": dict(details)}
                | {"ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
                for name, category, start, end, thread, details in events
            ],
            "displayTimeUnit": "ms",
            "otherData": {"version": 1, "dropped_events": dropped},
        }

    def save_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write `chrome_trace()` to a JSON file."""
        write_atomically(path, json.dumps(self.chrome_trace()))

    def _add_event(self, event: TraceEvent) -> None:
        if len(self._events) < _MAX_EVENTS or (event.category == "phase" and len(self._events) < 2 * _MAX_EVENTS):
            self._events.append(event)
        else:
            self._dropped += 1


_UNTIMED = contextlib.nullcontext()


def phase(profile: Profile | None, name: str) -> contextlib.AbstractContextManager[None]:
    """Times a block, if there is a profile."""
    return _UNTIMED if profile is None else _timed(profile, name)


@contextlib.contextmanager
def _timed(profile: Profile, name: str) -> Iterator[None]:
    start = time.perf_counter_ns()
    try:
        yield
    finally:
        end = time.perf_counter_ns()
        with profile._lock:
            calls, spent = profile._phases.get(name, (0, 0))
            profile._phases[name] = calls + 1, spent + end - start
            profile._add_event(TraceEvent(name, "phase", start, end, threading.get_native_id(), {}))


def record_node(
    profile: Profile, node: str, operator: str, provider: str, start: int, end: int, nested: int = 0
) -> None:
    """`nested` is the part of the time that the node's bodies took."""
    with profile._lock:
        calls, spent = profile._nodes.get((node, operator, provider), (0, 0))
        profile._nodes[node, operator, provider] = calls + 1, spent + end - start - nested
        details = {"operator": operator, "provider": provider}
        profile._add_event(TraceEvent(node, "node", start, end, threading.get_native_id(), details))


def record_events(profile: Profile, events: Sequence[TraceEvent]) -> None:
    """They lie within the time of nodes, so they add to no total."""
    with profile._lock:
        for event in events:
            profile._add_event(event)


def _table(headings: list[str], rows: Sequence[tuple[list[str], int, float]], limit: int | None) -> str:
    total = sum(seconds for _, _, seconds in rows) or 1
    cells = [[*headings, "calls", "total ms", "us/call", "share"]]
    for names, calls, seconds in rows[:limit]:
        figures = [f"{calls}", f"{seconds * 1e3:.3f}", f"{seconds * 1e6 / calls:.1f}", f"{seconds / total:.1%}"]
        cells.append([*(printable(name) for name in names), *figures])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    specs = [f"{'<' if column < len(headings) else '>'}{width}" for column, width in enumerate(widths)]
    lines = ["  ".join(map(format, row, specs)) for row in cells]
    if omitted := len(rows) - len(rows[:limit]):
        lines.append(f"and {omitted} more")
    return "\n".join(lines)
