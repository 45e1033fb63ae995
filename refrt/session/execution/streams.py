"""Runs a plan whose providers queue their work on streams, in the order that onnxruntime keeps."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from refrt.providers.context import RunContext
from refrt.providers.protocol import Destination, Provider
from refrt.providers.streams import Notification, Stream
from refrt.session.execution.plan import Copy, Plan, Step, split_at_borders
from refrt.values.arrays import Array, Value

_Lane = tuple[Provider, int]
"""One of a provider's streams."""


@runtime_checkable
class _QueuesDownloads(Protocol):
    """A `Memory` whose copies to the host need not hold up the run."""

    def queue_download(self, tensor: Any, stream: Any) -> Array:
        """A host array that has the tensor's content once the stream has done all that is queued so far."""


class _RunStreams:
    """The streams of one run. They are made on first use, and later runs use them again."""

    def __init__(self) -> None:
        self.streams: dict[_Lane, Stream] = {}
        self.held: list[list[Value]] = []
        """Values that queued work may still read or write."""

    def get(self, lane: _Lane) -> Stream:
        if lane not in self.streams:
            self.streams[lane] = lane[0].create_stream()
        return self.streams[lane]

    def finish(self) -> None:
        try:
            for stream in self.streams.values():
                stream.on_run_end()
                stream.flush()
        except BaseException:
            self.drain()
            raise
        self.held.clear()

    def drain(self) -> None:
        """After a failure: wait for all queued work, so that its buffers can go. The first error is the one to tell."""
        for stream in self.streams.values():
            with contextlib.suppress(Exception):
                stream.flush()
        self.held.clear()

    def release(self) -> None:
        if self.held:
            self.drain()
        with contextlib.ExitStack() as stack:
            for stream in self.streams.values():
                stack.callback(stream.release)
            self.streams = {}


class StreamPool:
    """The streams that no run of a session is using. Plans own none, so dropping a plan leaves nothing behind."""

    def __init__(self) -> None:
        self._idle: list[_RunStreams] = []

    @contextlib.contextmanager
    def borrow(self) -> Iterator[_RunStreams]:
        try:
            streams = self._idle.pop()
        except IndexError:
            streams = _RunStreams()
        try:
            yield streams
        finally:
            self._idle.append(streams)

    def release(self) -> None:
        while self._idle:
            self._idle.pop().release()


@dataclass(frozen=True)
class _Task:
    """A step with its stream, and the earlier steps that the host or that stream must wait for."""

    step: Step
    lane: _Lane | None
    host_waits: tuple[int, ...]
    device_waits: tuple[int, ...]
    frees: tuple[int, ...]


class StreamSchedule:
    """Feeds go to their devices first and results come back last. Notifications last only for the steps between."""

    def __init__(self, plan: Plan) -> None:
        first, between, last = split_at_borders(list(map(_with_queued_download, plan.steps)))
        self._tasks = _tasks([*first, *between, *last], plan.outputs)
        self._first, self._last = len(first), len(first) + len(between)
        awaited = sorted({source for task in self._tasks for source in (*task.host_waits, *task.device_waits)})
        self._awaited = [(source, lane) for source in awaited if (lane := self._tasks[source].lane)]
        self._lanes = list(dict.fromkeys(task.lane for task in self._tasks if task.lane))

    def run(
        self,
        slots: list[Value],
        context: RunContext,
        run_streams: _RunStreams,
        run_step: Callable[[Step, list[Value], RunContext], None],
    ) -> None:
        """Queue all steps. The outputs are complete after `run_streams.finish()`."""
        streams = {lane: run_streams.get(lane) for lane in self._lanes}
        notifications: dict[int, Notification] = {}

        def queue(start: int, stop: int | None) -> None:
            for index, task in enumerate(self._tasks[start:stop], start):
                stream = context.stream = task.lane and streams[task.lane]
                for source in task.host_waits:
                    notifications[source].wait_on_host()
                for source in task.device_waits:
                    assert stream is not None
                    notifications[source].wait_on_device(stream)
                run_step(task.step, slots, context)
                if index in notifications:
                    notifications[index].activate()
                for slot in task.frees:
                    slots[slot] = None

        run_streams.held.append(slots)
        outer = context.stream
        with contextlib.ExitStack() as releases:
            try:
                queue(0, self._first)
                for source, lane in self._awaited:
                    notifications[source] = streams[lane].create_notification()
                    releases.callback(notifications[source].release)
                    if source < self._first:
                        notifications[source].activate()
                queue(self._first, self._last)
                releases.close()
                queue(self._last, None)
            except BaseException:
                run_streams.drain()
                raise
            finally:
                context.stream = outer


def _tasks(steps: Sequence[Step], outputs: Collection[int]) -> list[_Task]:
    producers = {slot: index for index, step in enumerate(steps) for slot in step.outputs}
    sources = [list(dict.fromkeys(producers[slot] for slot in step.inputs if slot in producers)) for step in steps]
    lanes = _assign_lanes(steps, sources)
    freeable = _unshared_slots(steps, lanes).difference(outputs)
    last_use = {slot: index for index, step in enumerate(steps) for slot in (*step.inputs, *step.outputs)}
    waited: set[tuple[int, _Lane | None]] = set()  # The host is None. Once it has waited, no stream needs to.
    tasks = []
    for index, (step, lane) in enumerate(zip(steps, lanes, strict=True)):
        waits: dict[bool, list[int]] = {True: [], False: []}
        for source in sources[index]:
            on_host = _wait_is_on_host(steps[source], lanes[source], step, lane)
            waiter = None if on_host else lane
            if on_host is not None and waited.isdisjoint({(source, None), (source, waiter)}):
                waited.add((source, waiter))
                waits[on_host].append(source)
        frees = tuple(slot for slot in (*step.inputs, *step.outputs) if slot in freeable and last_use[slot] == index)
        tasks.append(_Task(step, lane, tuple(waits[True]), tuple(waits[False]), frees))
    return tasks


class _QueuedDownload(Copy):
    def run(
        self, inputs: Sequence[Value], context: RunContext, out: Sequence[Destination | None] | None = None
    ) -> Sequence[Value]:
        assert isinstance(self.memory, _QueuesDownloads)
        return [self.memory.queue_download(inputs[0], context.stream)]


def _with_queued_download(step: Step) -> Step:
    memory = step.provider.memory
    if step.direction == "download" and step.provider.stream_count and isinstance(memory, _QueuesDownloads):
        return replace(step, program=_QueuedDownload(memory, "download"))
    return step


def _assign_lanes(steps: Sequence[Step], sources: Sequence[Sequence[int]]) -> list[_Lane | None]:
    """A chain stays on its stream, and each further branch takes the stream that has been idle longest.

    An upload goes with its first reader, and a download with its source.
    """
    lanes: list[_Lane | None] = [None] * len(steps)
    last_step: dict[_Lane, int] = defaultdict(lambda: -1)
    for index, step in enumerate(steps):
        if not step.provider.stream_count or step.direction == "upload":
            continue
        own = [source for source in sources[index] if steps[source].provider is step.provider]
        if step.direction == "download":
            lane = (lanes[own[0]] if own else None) or (step.provider, 0)
        else:
            tails = (tail for source in own if (tail := lanes[source]) and last_step[tail] == source)
            choices = [(step.provider, number) for number in range(step.provider.stream_count)]
            lane = next(tails, None) or min(choices, key=last_step.__getitem__)
            last_step[lane] = index
        for placed in (index, *own):
            lanes[placed] = lanes[placed] or lane
    return [
        lane or ((s.provider, 0) if s.provider.stream_count else None) for lane, s in zip(lanes, steps, strict=True)
    ]


def _wait_is_on_host(source: Step, source_lane: _Lane | None, reader: Step, lane: _Lane | None) -> bool | None:
    """Whether the host or the reader's stream must wait for the source, or None if neither need."""
    if source_lane is None:
        return None
    if isinstance(source.program, _QueuedDownload):
        return True
    if source_lane == lane or source.direction == "download":
        return None
    on_host = {source.outputs[position] for position in source.program.host_outputs}
    return lane is None or source.provider is not reader.provider or not on_host.isdisjoint(reader.inputs)


def _unshared_slots(steps: Sequence[Step], lanes: Sequence[_Lane | None]) -> set[int]:
    """The slots that can be freed after their last step: those that only the host, or only one stream, touches.

    A device reuses memory in the order of a stream. Anything else, and either side of a copy, must last until the
    streams are flushed.
    """
    users: dict[int, set[_Lane | None]] = defaultdict(set)
    written = {slot for step in steps for slot in step.outputs}
    for step, lane in zip(steps, lanes, strict=True):
        for slot in (*step.inputs, *step.outputs):
            users[slot].add(lane)
        for position, slot in enumerate(step.outputs):
            if step.direction or position in step.program.host_outputs:
                users[slot].add(None)
    return {slot for slot, found in users.items() if len(found) == 1 and slot in written}
