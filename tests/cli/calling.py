"""Calls the command line within the test's own process, and watches other processes."""

import contextlib
import io
import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from refrt.cli import main

REFRT = [sys.executable, "-m", "refrt"]


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def report(self):
        return json.loads(self.out)


def call(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(SystemExit) as ending:
        main([str(argument) for argument in arguments])
    assert "Traceback" not in err.getvalue(), err.getvalue()
    return Result(ending.value.code, out.getvalue(), err.getvalue())


def contents(folder="."):
    """Every file and folder below, hidden ones too."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def eventually(condition):
    """Waits for what another process does. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 60
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return met


def state_of(pid):
    """The letter that `ps` gives a process, such as T if it is stopped; nothing once it has ended."""
    try:
        status = Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return ""
    return status.rpartition(")")[2].split()[0].strip("ZX")
