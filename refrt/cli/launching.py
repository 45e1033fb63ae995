"""Starts another program, and stands in for it towards the shell: in signals and in its exit status."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator

from refrt.errors import InvalidInputError, quoted

_STANDARD_ERROR = 2
_SIGNALED = 128


def start(command: list[str], environment: dict[str, str], *, to_stderr: bool) -> "subprocess.Popen[bytes]":
    output = _STANDARD_ERROR if to_stderr else None
    try:
        return subprocess.Popen(command, env=environment, stdout=output, close_fds=False)
    except OSError as error:
        raise InvalidInputError(
            f"cannot start {quoted(command[0])}: {error.strerror}.\nName one, as in `refrt exec -- python app.py`."
        ) from error


def wait(process: "subprocess.Popen[bytes]") -> int:
    """The program's exit status, or 128 plus the signal that ended it, as a shell gives."""
    with _passing_signals_to(process):
        status = process.wait()
    return status if status >= 0 else _SIGNALED - status


@contextlib.contextmanager
def _passing_signals_to(process: "subprocess.Popen[bytes]") -> Iterator[None]:
    def forward(number: int, frame: object) -> None:
        if number != signal.SIGINT or not _in_foreground():  # A terminal's Ctrl-C reaches the program by itself.
            process.send_signal(number)

    before = {number: signal.signal(number, forward) for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _in_foreground() -> bool:
    for descriptor in range(3):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False
