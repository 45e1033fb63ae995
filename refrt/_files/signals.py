"""Lets cleanup happen when a signal asks the process to end. Python has handlers only in its main thread."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterable, Iterator

SIGNALED = 128
"""A shell adds this to the number of the signal that ended a program."""

_ENDING = [
    number
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
    if (number := getattr(signal, name, None))
]
_is_guest = False


def leave_to_host() -> None:
    """For an interpreter within a native program, whose handlers Python neither sees nor could put back."""
    global _is_guest
    _is_guest = True
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # Importing `signal` has installed it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextlib.contextmanager
def handled(numbers: Iterable[int], handler: Callable[[int], object]) -> Iterator[None]:
    with contextlib.ExitStack() as restoring:
        for number in numbers if threading.current_thread() is threading.main_thread() and not _is_guest else ():
            if (before := signal.getsignal(number)) is not None:  # Native code's could not be put back.
                restoring.callback(signal.signal, number, before)
                signal.signal(number, lambda number, frame: handler(number))
        yield


@contextlib.contextmanager
def exiting() -> Iterator[list[int]]:
    """A signal that would end the process on the spot raises SystemExit instead, once. The list then holds it."""
    caught: list[int] = []

    def stop(number: int) -> None:
        if not caught:
            caught.append(number)
            raise SystemExit(SIGNALED + number)

    with handled([number for number in _ENDING if signal.getsignal(number) == signal.SIG_DFL], stop):
        yield caught


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
    """For use in someone else's program: the signal unwinds the block, and then ends the process as it would have."""
    caught: list[int] = []
    try:
        with exiting() as caught:
            yield
    finally:
        for number in caught:
            signal.raise_signal(number)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Signals take effect only after the block."""
    caught: list[int] = []
    try:
        with handled([number for number in _ENDING if signal.getsignal(number) != signal.SIG_IGN], caught.append):
            yield
    finally:
        for number in caught:
            signal.raise_signal(number)
