"""Finds the processes that `refrt exec` does not reach, whose results would pass for refrt's.

Python's options -I, -E and -S switch off the import hook, and so does an environment without our variables. Reaching
such a process anyway would defeat the isolation that it asks for. Native code may also have onnxruntime linked into it,
or load it under another name. So we refuse the command, or report the process.
"""

import contextlib
import functools
import mmap
import os
import re
import shutil
import threading
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from refrt.errors import InvalidInputError

_OTHER_FLAGS = "-[bBdiOPqRsuvx]*"  # Python's options without a value, which may come first in one word.
_PYTHON_MODULE = b"/onnxruntime_pybind11_state."
_FINGERPRINT = b"/inference_session.cc"  # A source file of onnxruntime's, which its error messages name.
_RUNTIME_SIZES = range(2**20, 2**28)  # Of a file that is searched for it. Some libraries for GPUs take gigabytes.
_MAPPED_CODE = re.compile(rb"^\S+ r.xp \S+ \S+ \d+ +(/.*)$", re.MULTILINE)
_SECONDS_BETWEEN_LOOKS = 0.05
_FIRST_PAUSE, _SLOWING = 0.002, 1.1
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
def watching(root: int, oracle_users: Callable[[], Collection[int]]) -> Iterator[dict[int, list[str]]]:
    """Gathers the command line of each process from `root` down that loads the real onnxruntime.

    It looks in /proc now and then. The `oracle_users` have loaded its Python module on purpose.
    """
    found: dict[int, list[str]] = {}
    ended = threading.Event()
    is_runtime = functools.cache(_is_runtime)

    def watch() -> None:
        pause = _FIRST_PAUSE  # Native programs can be over in a moment.
        while not ended.wait(pause):
            pause = min(pause * _SLOWING, _SECONDS_BETWEEN_LOOKS)
            for process in _family(root):
                command, files = ([], []) if process in found else _command_and_code(process)
                if any(
                    is_runtime(file) and not (_PYTHON_MODULE in file and process in oracle_users()) for file in files
                ):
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


def _command_and_code(process: int) -> tuple[list[str], list[bytes]]:
    """The process's command line, and the files whose code it has loaded."""
    with contextlib.suppress(OSError):
        files = _MAPPED_CODE.findall(Path(f"/proc/{process}/maps").read_bytes())
        return os.fsdecode(Path(f"/proc/{process}/cmdline").read_bytes()).split("\0")[:-1], files
    return [], []


def _is_runtime(path: bytes) -> bool:
    """Whether the file holds the real onnxruntime. Its name must do where it has been deleted, as Java's is."""
    if _PYTHON_MODULE in path:
        return True
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size not in _RUNTIME_SIZES:
                return False
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return content.find(_FINGERPRINT) >= 0
    except OSError:
        return b"/libonnxruntime.so" in path
