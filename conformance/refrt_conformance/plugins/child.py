"""The child process in which `refrt ep` runs a plugin, and what is known of its death."""

import dataclasses
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from refrt_capi.check.subject import Subject
from refrt_conformance.results import Status
from refrt_conformance.workers import Crashed, TimedOut, Worker

R = TypeVar("R")

_HEAP_COMPLAINT = re.compile(r"^(?:(?:free|malloc|realloc|munmap_chunk)\(\): |double free|corrupted |malloc: ).*", re.M)
_LAST_WORDS = re.compile(r"^(?:.*Assertion .* failed.*|\*\*\* .* \*\*\*.*| *what\(\):.*|thread .* panicked .*)", re.M)


class Died(Exception):
    """The child crashed or hung."""

    def __init__(self, error: Exception, subject: Subject) -> None:
        self.status = Status.CRASH if isinstance(error, Crashed) else Status.TIMEOUT
        self.calls = subject.last_calls()
        ending, _, words = str(error).replace("Fatal Python error", "\nFatal Python error").partition("\n")
        if found := _HEAP_COMPLAINT.search(words):
            ending += f", for a damaged heap ({found[0]}): it wrote outside a block of its own, or freed one twice"
        elif found := _LAST_WORDS.search(words):
            ending += f" ({found[0].strip()})"
        entered, host = (self.calls[key] or "none" for key in ("plugin_call", "host_call"))
        kind = "crash" if self.status == Status.CRASH else "hang"
        super().__init__(f"{kind}: {ending}.\nLast call into the plugin: {entered}.\nIts last host call: {host}.")


class Child:
    """A worker that records the plugin's calls, so that it can tell in which one it died."""

    def __init__(self, subject: Subject, timeout: float, on_trace: Callable[[str], None]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="refrt-ep-")
        self._subject = dataclasses.replace(subject, folder=Path(self._folder.name))
        self._worker, self._timeout, self._on_trace = Worker(timeout), timeout, on_trace

    def call(self, function: Callable[..., R], *arguments: Any, patience: int = 1) -> R:
        """`function(subject, *arguments)`, within `patience` timeouts. After a death, a new process takes over."""
        self._worker.timeout = self._timeout * patience
        try:
            result: R = self._worker.call_once(self._subject.watch, function, self._subject, *arguments)
        except (Crashed, TimedOut) as error:
            raise Died(error, self._subject) from error
        finally:
            if lines := self._subject.take_trace():
                self._on_trace(lines.removesuffix("\n"))
        return result

    @property
    def is_running(self) -> bool:
        return self._worker.pid is not None

    def interrupt(self) -> None:
        """End the call that another thread waits for."""
        self._worker.interrupt()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exception: object) -> None:
        self._worker.__exit__()
        self._folder.cleanup()
