"""Ends all that a worker has started when the worker ends, however it does.

The process that the caller started forks. The child does the work, and the parent stays behind as its keeper.
The keeper runs no foreign code, so it cannot hang or crash. It imports nothing heavy.
"""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

CAN_KEEP = all(hasattr(os, name) for name in ("fork", "setsid", "setpgid", "wait", "WNOHANG")) and all(
    hasattr(signal, name) for name in ("pthread_sigmask", "SIGKILL")
)
_PR_SET_CHILD_SUBREAPER = 36


def go_on_under_a_keeper(wait_for_caller: Callable[[], object]) -> None:
    """Returns in the worker. SIGTERM to the keeper ends the worker, and so does a return of `wait_for_caller`.

    The keeper ends as the worker did, once nothing is left of what that had started. Without `fork` there is no
    keeper, and the worker only follows its caller.
    """
    if not CAN_KEEP:
        _afterwards(wait_for_caller, lambda: os._exit(1))
        return
    os.setsid()  # What is sent to the caller's whole group must not take the keeper before its work is done.
    if sys.platform == "linux":  # Descendants that lose their parent become ours, even in a session of their own.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    if worker := os.fork():
        _keep(worker, wait_for_caller)
    os.setpgid(0, 0)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _afterwards(wait: Callable[[], object], action: Callable[[], object]) -> None:
    threading.Thread(target=lambda: (wait(), action()), daemon=True).start()


def _keep(worker: int, wait_for_caller: Callable[[], object]) -> NoReturn:
    signal.signal(signal.SIGTERM, lambda *_: _kill(worker))
    _afterwards(wait_for_caller, lambda: _kill(worker))  # The thread inherits the mask, so signals come to this one.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    while (ended := os.wait())[0] != worker:
        pass
    _kill(-worker)
    while adopted := [child for child in _children() if _kill(child)]:
        for child in adopted:
            os.waitpid(child, 0)
    _end_with(os.waitstatus_to_exitcode(ended[1]))


def _kill(process: int) -> bool:
    """A negative number is a group."""
    try:
        os.kill(process, signal.SIGKILL)
    except (ProcessLookupError, PermissionError):
        return False
    return True


def _children() -> list[int]:
    """As far as /proc tells. Not every kernel lists a process's children, but each names a process's parent."""
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        return []
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError):
            if int(Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _end_with(status: int) -> NoReturn:
    """A negative status is a signal."""
    if status < 0:
        faulthandler.disable()
        with contextlib.suppress(ImportError):  # A core file of the keeper would replace the worker's.
            import resource

            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)
