"""Finds the processes that `refrt exec` does not reach, whose results would pass for refrt's.

Python's options -I, -E and -S switch off the import hook, and so does an environment without our variables. Reaching
such a process anyway would defeat the isolation that it asks for. So we refuse the command, or report the child.
"""

import contextlib
import os
import re
import shutil
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from refrt.errors import InvalidInputError

_OTHER_FLAGS = "-[bBdiOPqRsuvx]*"  # Python's options without a value, which may come first in one word.
_REAL_LIBRARY = b"/onnxruntime_pybind11_state."
_SECONDS_BETWEEN_LOOKS = 0.05
_MAX_SHEBANG_LENGTH = 512


def refuse_isolation(command: list[str]) -> None:
    words = _interpreter_of(command[0]) or command
    if not Path(words[0]).name.startswith("python"):
        return
    arguments = iter(words[1:])
    for word in arguments:
        if found := re.match(f"{_OTHER_FLAGS}([EIS])", word):
            raise InvalidInputError(
                f"Python's option -{found[1]} keeps refrt from serving onnxruntime.\n"
                "Run the program as `python FILE`, without that option."
            )
        if word in ("-W", "-X"):
            next(arguments, None)
        elif not word.startswith("-") or re.match(f"{_OTHER_FLAGS}[cm]|--?$", word):
            return  # The rest belongs to the script.


def _interpreter_of(program: str) -> list[str]:
    """The words of a script's #! line, without `env` and its -S; none for what is no script."""
    with contextlib.suppress(OSError), open(shutil.which(program) or "", "rb") as file:
        if file.read(2) == b"#!":
            words = os.fsdecode(file.readline(_MAX_SHEBANG_LENGTH)).split()
            if words and Path(words[0]).name == "env":
                return words[2:] if words[1:2] == ["-S"] else words[1:]
            return words
    return []


@contextlib.contextmanager
def watching(root: int, served: Callable[[], Collection[int]]) -> Iterator[dict[int, list[str]]]:
    """Gathers the command line of each process from `root` down that loads the real onnxruntime.

    It looks in /proc now and then. Those that are `served` may load it on purpose, as an oracle.
    """
    found: dict[int, list[str]] = {}
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(_SECONDS_BETWEEN_LOOKS):
            for process in _family(root):
                if process not in found and process not in served() and (command := _if_on_real_library(process)):
                    found[process] = command

    watcher = threading.Thread(target=watch, name="refrt-exec-watcher")
    watcher.start()
    try:
        yield found
    finally:
        ended.set()
        watcher.join()


def _family(root: int) -> list[int]:
    processes = [root]
    for process in processes:
        with contextlib.suppress(OSError):  # It has ended, or there is no /proc.
            for children in Path(f"/proc/{process}/task").glob("*/children"):
                processes += map(int, children.read_text().split())
    return processes


def _if_on_real_library(process: int) -> list[str]:
    """The process's command line, or nothing if it has not loaded the library."""
    with contextlib.suppress(OSError):
        if _REAL_LIBRARY in Path(f"/proc/{process}/maps").read_bytes():
            return os.fsdecode(Path(f"/proc/{process}/cmdline").read_bytes()).split("\0")[:-1]
    return []
