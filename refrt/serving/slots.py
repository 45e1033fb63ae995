"""A fixed number of slots behind one first-in-first-out queue, shared by threads and event loops."""

import asyncio
import numbers
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar, cast

from refrt import _forks
from refrt.errors import InvalidInputError
from refrt.serving.closing import closed_error, promise
from refrt.session.cancellation import Check

_T = TypeVar("_T")

_POLL_SECONDS = 0.02


def require_count(name: str, value: object, least: int = 1) -> int:
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise InvalidInputError(f"{name} is {value!r}, but must be a whole number of at least {least}.")
    return int(value)


@dataclass(eq=False)
class _Ticket:
    start: Callable[["_Ticket"], object]
    lane: object
    """Tickets of one lane hold a slot one after another. None is no lane."""


class Slots:
    """Blocking calls work on their own thread, and async ones on a worker, so no slot ever waits for an event loop."""

    def __init__(self, size: int, on_drained: Callable[[], None]) -> None:
        self.size = require_count("pool_size", size)
        self.peak = 0
        self.closed = False
        self._on_drained = on_drained
        self._lock = _forks.lock()
        self._start_idle()
        _forks.renewed(self)

    def _start_idle(self) -> None:
        self.waiting: deque[_Ticket] = deque()
        self.holding: set[_Ticket] = set()
        self._finishing = False
        self._drained: Future[None] = promise()
        self._workers = ThreadPoolExecutor(self.size, thread_name_prefix="refrt-slot")

    def _after_fork(self) -> None:
        """The workers, and those who held or awaited a slot, are the parent's."""
        self._start_idle()

    def run(self, work: Callable[[], _T], lane: object = None, check: Check | None = None) -> _T:
        """If `check` raises, waiting work leaves the queue."""
        turn = threading.Lock()
        turn.acquire()
        ticket = _Ticket(lambda _: turn.release(), lane)
        try:
            self._enter(ticket)
            while not turn.acquire(timeout=-1 if check is None else _POLL_SECONDS):
                assert check is not None
                check()
            return work()
        finally:
            self._leave(ticket)

    async def run_async(self, work: Callable[[], _T], interrupt: Callable[[], None], lane: object = None) -> _T:
        """If the caller is cancelled, waiting work never starts, and running work is told to stop by `interrupt`."""
        result: Future[_T | None] = Future()
        errors: list[BaseException] = []  # In the future, an error would form a cycle with its traceback and the model.
        ticket = _Ticket(lambda own: self._workers.submit(self._work_for, result, errors, work, own), lane)
        self._enter(ticket)
        try:
            value = await asyncio.wrap_future(result)
        except asyncio.CancelledError:
            if result.cancel():
                self._leave(ticket)
            else:
                interrupt()
                result.add_done_callback(lambda _: errors.clear())
            raise
        if errors:
            raise errors.pop()
        return cast(_T, value)

    def _work_for(
        self, result: "Future[_T | None]", errors: list[BaseException], work: Callable[[], _T], ticket: _Ticket
    ) -> None:
        value = None
        try:
            try:
                if result.set_running_or_notify_cancel():
                    value = work()
            finally:
                self._leave(ticket)  # First, so that a caller who has its answer finds the slot free.
        except BaseException as error:
            errors.append(error)
        if not result.cancelled():
            result.set_result(value)

    def _enter(self, ticket: _Ticket) -> None:
        with self._lock:
            if self.closed:
                raise closed_error("runner")
            self.waiting.append(ticket)
            self._admit()

    def _leave(self, ticket: _Ticket) -> None:
        with self._lock:
            if ticket in self.holding:
                self.holding.remove(ticket)
            elif ticket in self.waiting:
                self.waiting.remove(ticket)
            self._admit()
        if self.closed:
            self._finish_if_drained()

    def _admit(self) -> None:
        while self.waiting and len(self.holding) < self.size:
            busy = [held.lane for held in self.holding if held.lane is not None]
            ticket = next((ticket for ticket in self.waiting if ticket.lane not in busy), None)
            if ticket is None:
                return
            self.waiting.remove(ticket)
            self.holding.add(ticket)
            self.peak = max(self.peak, len(self.holding))
            ticket.start(ticket)

    def shut(self) -> "Future[None]":
        """Refuse new work. The future is done once accepted work has ended and `on_drained` has run."""
        with self._lock:
            self.closed = True
        self._finish_if_drained()
        return self._drained

    def _finish_if_drained(self) -> None:
        with self._lock:
            if self.waiting or self.holding or self._finishing:
                return
            self._finishing = True
        self._workers.shutdown(wait=False)
        try:
            self._on_drained()
        except Exception as error:
            self._drained.set_exception(error)
        else:
            self._drained.set_result(None)
