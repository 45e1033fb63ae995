"""How runners, caches and runtimes close: they refuse new runs, wait for the accepted ones, and release the models."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Self, TypeVar

from refrt import _forks
from refrt.errors import InvalidInputError

_T = TypeVar("_T")
_BEING_OPEN = object()  # It counts as work, so that the work runs out just once.


def promise() -> "Future[_T]":
    """A future that none of those who wait for it can cancel for the others."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()
    return future


def closed_error(kind: str) -> InvalidInputError:
    return InvalidInputError(f"the {kind} is closed, and takes no more runs.\nMake a new one.")


class Pending:
    """Lists work that a close must wait for. Once it is shut, it takes no more."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._closed = False
        self._lock = _forks.lock()
        self.restart(())

    def restart(self, work: Iterable[object]) -> None:
        """Wait for this work alone, as a forked child must."""
        self._work = {_BEING_OPEN, *work}
        self._drained: Future[None] = promise()

    def require_open(self) -> None:
        if self._closed:
            raise closed_error(self._kind)

    def begin(self, work: object) -> None:
        with self._lock:
            self.require_open()
            self._work.add(work)

    def end(self, work: object) -> None:
        with self._lock:
            drained = len(self._work) == 1 and work in self._work
            self._work.discard(work)
        if drained:
            self._drained.set_result(None)

    def shut(self) -> "Future[None]":
        with self._lock:
            self._closed = True
        self.end(_BEING_OPEN)
        return self._drained


def after(first: "Future[None]", second: "Callable[[], Future[None]]") -> "Future[None]":
    """Call `second` once `first` is done. The result is done when the future that it gave is."""
    both: Future[None] = promise()
    first.add_done_callback(lambda _: second().add_done_callback(lambda _: both.set_result(None)))
    return both


class Closing(ABC):
    @abstractmethod
    def _shut(self) -> "Future[None]":
        """Refuse new runs. The future is done once the accepted ones have ended and all is released."""

    def close(self) -> None:
        """Refuse new runs, wait for the accepted ones, and release the models. It may be called again.

        Within an event loop it does not wait, since those runs may need the loop. `close_async` does.
        """
        drained = self._shut()
        if drained.done() or not _within_event_loop():
            drained.result()

    async def close_async(self) -> None:
        """`close`, for asyncio."""
        await asyncio.wrap_future(self._shut())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close_async()


def shut(closing: Closing) -> "Future[None]":
    """Begin to close it, without waiting. The future is done once it has released everything."""
    return closing._shut()


def _within_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
