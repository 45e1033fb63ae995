"""The child process in which `refrt ep` runs a plugin, and what is known of its death."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from refrt.cli.options import parse_pairs
from refrt.cli.output import remark
from refrt_capi.check.subject import Subject
from refrt_capi.host.provider import HARDWARE
from refrt_conformance.workers import Crashed, TimedOut, Worker

R = TypeVar("R")


@contextlib.contextmanager
def open_subject(argument: str, hardware: str | None, pairs: Sequence[str] | None, traced: bool) -> Iterator[Subject]:
    given = parse_pairs(pairs, "--option", "KEY=VALUE") | ({} if hardware is None else {HARDWARE: hardware})
    with tempfile.TemporaryDirectory(prefix="refrt-ep-") as folder:
        yield Subject(os.path.abspath(os.path.expanduser(argument)), tuple(given.items()), Path(folder), traced)


class Died(Exception):
    """The child crashed or hung."""

    def __init__(self, error: Exception, subject: Subject) -> None:
        self.status, self.calls = "crash" if isinstance(error, Crashed) else "timeout", subject.last_calls()
        ending = str(error).partition("\n")[0]
        entered, host = (self.calls[key] or "none" for key in ("plugin_call", "host_call"))
        super().__init__(
            f"{self.status}: {ending}.\nLast call into the plugin: {entered}.\nIts last host call: {host}."
        )


class Child(Worker):
    """A worker that records the plugin's calls, so that it can tell in which one it died."""

    def __init__(self, subject: Subject, timeout: float) -> None:
        super().__init__(timeout)
        self._subject = subject

    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        try:
            result: R = super().call(self._subject.watch, function, *arguments)
        except (Crashed, TimedOut) as error:
            raise Died(error, self._subject) from error
        finally:
            if lines := self._subject.take_trace():
                remark(lines.removesuffix("\n"))
        return result
