"""How runners, caches and runtimes close: they refuse new runs, wait for the accepted ones, and release the models."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self, TypeVar

from refrt.errors import InvalidInputError

_T = TypeVar("_T")


def promise() -> "Future[_T]":
    """A future that none of those who wait for it can cancel for the others."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()
    return future


def closed_error(kind: str) -> InvalidInputError:
    return InvalidInputError(f"the {kind} is closed, and takes no more runs.\nMake a new one.")


class Pending:
    """Counts work that a close must wait for. Once it is shut, it takes no more."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._count = 1  # One for being open, so that it reaches 0 just once.
        self._closed = False
        self._drained: Future[None] = promise()
        self._lock = threading.Lock()

    def require_open(self) -> None:
        if self._closed:
            raise closed_error(self._kind)

    def begin(self) -> None:
        with self._lock:
            self.require_open()
            self._count += 1

    def end(self) -> None:
        with self._lock:
            self._count -= 1
            drained = not self._count
        if drained:
            self._drained.set_result(None)

    def shut(self) -> "Future[None]":
        with self._lock:
            was_open, self._closed = not self._closed, True
        if was_open:
            self.end()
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
        await asyncio.wrap_future(self._shut())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close_async()


def _within_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
