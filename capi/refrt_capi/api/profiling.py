"""The events that a plugin's profiler reads and reports."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from refrt_capi.abi import c, handles
from refrt_capi.abi.handles import Handle, SlotError
from refrt_capi.abi.slots import getters, releases, slot
from refrt_capi.abi.table import ENUMS

CATEGORIES = {code: name.rpartition("_")[2].lower() for name, code in ENUMS["OrtProfilingEventCategory"].items()}


@dataclass(eq=False)
class ProfilingEvent(Handle):
    category: int
    thread: int
    """Negative if it belongs to none."""
    name: str
    start: int
    """In microseconds since the profiling began, as is `duration`."""
    duration: int
    details: Mapping[str, str]


class ProfilingEventsContainer(Handle):
    def __init__(self) -> None:
        self.events: list[ProfilingEvent] = []


@slot
def CreateProfilingEvent(
    category: int,
    process: int,
    thread: int,
    name: str,
    start: int,
    duration: int,
    keys: c.Pointer,
    values: c.Pointer,
    count: int,
) -> ProfilingEvent:
    if category not in CATEGORIES or (count and not (keys and values)):
        raise SlotError("needs a known category, and as many keys and values as it is told")
    details = {c.read_text(keys[index]): c.read_text(values[index]) for index in range(count)}
    return ProfilingEvent(category, thread, name, start, duration, details).give()


@slot
def ProfilingEvent_GetArgValue(event: ProfilingEvent, key: str) -> str | None:
    return event.details.get(key)


@slot
def ProfilingEventsContainer_AddEvents(container: ProfilingEventsContainer, array: c.Pointer, count: int) -> None:
    """It takes copies."""
    given = [handles.resolve(array[i], ProfilingEvent, "ProfilingEventsContainer_AddEvents") for i in range(count)]
    container.events += map(replace, given)


getters(
    ProfilingEvent,
    ProfilingEvent_GetCategory="category",
    ProfilingEvent_GetName="name",
    ProfilingEvent_GetTimestampUs="start",
    ProfilingEvent_GetDurationUs="duration",
)
releases(ProfilingEvent)
