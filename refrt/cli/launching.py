"""Starts another program, and stands in for it towards the shell: in signals and in its exit status."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from refrt._files import signals
from refrt.errors import InvalidInputError, quoted

_STANDARD_ERROR = 2
_SECONDS_BETWEEN_LOOKS = 0.05


def _named(*names: str) -> set[int]:
    return {number for name, number in signal.Signals.__members__.items() if name in names}


_OUR_OWN = _named("SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGFPE", "SIGILL")  # Uncatchable, or a fault of ours.
_STOPPING = _named("SIGTSTP", "SIGTTIN", "SIGTTOU")
_CHILD_ENDED = _named("SIGCHLD")
_IGNORED_BY_PYTHON = _named("SIGPIPE", "SIGXFSZ")
_HAS_JOB_CONTROL = all(hasattr(signal, name) for name in ("pthread_sigmask", "SIGSTOP")) and all(
    hasattr(os, name) for name in ("getpgid", "getpgrp")
)


class Program:
    """While it is entered, the program runs, and signals to this process are meant for it."""

    def __init__(self, command: list[str], environment: dict[str, str], *, to_stderr: bool) -> None:
        self._command, self._environment, self._to_stderr = command, environment, to_stderr
        self._received: queue.SimpleQueue[int] = queue.SimpleQueue()

    def __enter__(self) -> Self:
        catchable = signal.valid_signals() - _OUR_OWN
        ignored = {number for number in catchable if signal.getsignal(number) == signal.SIG_IGN} - _IGNORED_BY_PYTHON
        with contextlib.ExitStack() as stack:
            self._witness = stack.enter_context(_witnessing()) if _HAS_JOB_CONTROL else None
            stack.enter_context(signals.handled(catchable - ignored, self._received.put))
            self._process = self._start()
            stack.callback(self._process.kill)
            if self._witness is not None:
                self._witness.watch_over(self._process.pid)
            # Only now, so that the program inherits them as ignored, as under nohup. It may still handle them.
            stack.enter_context(signals.handled(ignored, self._received.put))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    def _start(self) -> "subprocess.Popen[bytes]":
        output = _STANDARD_ERROR if self._to_stderr else None
        try:
            return subprocess.Popen(self._command, env=self._environment, stdout=output, close_fds=False)
        except OSError as error:
            name = quoted(self._command[0])
            raise InvalidInputError(
                f"cannot start {name}: {error.strerror}.\nName one, as in `refrt exec -- python app.py`."
            ) from error

    def wait(self) -> int:
        """The program's exit status, or 128 plus the signal that ended it, as a shell gives."""
        while (status := self._process.poll()) is None:
            with contextlib.suppress(queue.Empty):  # A signal that another thread took does not wake this one.
                self._pass_on(self._received.get(timeout=_SECONDS_BETWEEN_LOOKS))
        return status if status >= 0 else signals.SIGNALED - status

    def _pass_on(self, number: int) -> None:
        if number in _CHILD_ENDED:
            return
        if not self._has_got(number):
            self._process.send_signal(number)
        if number in _STOPPING and _HAS_JOB_CONTROL:  # The shell must see the job stop.
            handler = signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            signal.signal(number, handler)

    def _has_got(self, number: int) -> bool:
        """What is sent to the whole group, as a terminal's Ctrl-C is, reaches the program by itself."""
        if self._witness is None:
            return number == signal.SIGINT
        with contextlib.suppress(ProcessLookupError):
            return self._witness.has_got(number) and os.getpgid(self.pid) == os.getpgrp()
        return True


class _Witness:
    """Our end of `witness.py`."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process = process

    def watch_over(self, pid: int) -> None:
        self._ask(pid)

    def has_got(self, number: int) -> bool:
        return self._ask(number)

    def _ask(self, number: int) -> bool:
        assert self._process.stdin is not None and self._process.stdout is not None
        if self._process.poll() is not None:
            return False
        with contextlib.suppress(OSError):
            self._process.stdin.write(b"%d\n" % number)
        return self._process.stdout.read(1) == b"y"


@contextlib.contextmanager
def _witnessing() -> Iterator[_Witness]:
    """Its command line does not name refrt, so that a `pkill -f` that is meant for us does not pass for the group's."""
    source = Path(__file__).with_name("witness.py").read_text(encoding="utf-8")
    command = [os.path.realpath(sys.executable), "-I", "-S", "-c", "import os; exec(os.environ['SOURCE'])"]
    pipe = subprocess.PIPE
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # It inherits this, from its first moment.
    try:
        process = subprocess.Popen(command, env=os.environ | {"SOURCE": source}, stdin=pipe, stdout=pipe, bufsize=0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    with process:
        try:
            yield _Witness(process)
        finally:
            process.kill()
