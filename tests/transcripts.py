"""Follows a page of the manual as a reader would, and compares what its commands print with what it shows.

A block with `title="NAME.EXT"` is saved under that name. The commands of all `console` blocks run in one shell.
Of their standard error, which holds progress and warnings, only the message of a job that could not be done counts.
In what a page shows, `...` stands for any text. Times, and digits that depend on the processor, may differ.
"""

import math
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

FENCE = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)
COMMAND = re.compile(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)")
TIME = re.compile(r"\b\d[\d,.]* (?:s|ms|µs)\b")
WORD = re.compile(r"\.\.\.|\d+\.\d+(?:e[-+]\d+)?|\w+|[^\s─]")
ERROR_SIZE, VALUE = re.compile(r"\d\.\de-\d+"), re.compile(r"\d+\.\d{4,}|\d\.\d{2,}e[-+]\d+")
COULD_NOT = 2


class Step(NamedTuple):
    command: str
    shown: str


def steps(text):
    for _, language, code in FENCE.findall(text):
        if file := re.search(r'title="(.+\.\w+)"', language):
            yield Step(f"printf %s {shlex.quote(code)} > {shlex.quote(file[1])}", "")
        elif language == "console":
            yield from map(Step._make, COMMAND.findall(code))


def words(text):
    return WORD.findall(TIME.sub("TIME", text))


def alike(shown, said):
    if ERROR_SIZE.fullmatch(shown) and ERROR_SIZE.fullmatch(said):
        return 1 / 3 < float(said) / float(shown) < 3
    if VALUE.fullmatch(shown) and VALUE.fullmatch(said):
        return math.isclose(float(shown), float(said), rel_tol=1e-3)
    return shown == said


def fits(shown, said):
    """Whether `said` is what `shown` describes."""
    said, reached = words(said), {0}
    for word in words(shown):
        if word == "..." and reached:
            reached = set(range(min(reached), len(said) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(said) and alike(word, said[at])}
    return len(said) in reached


def departures(text, folder):
    """A message for each command of the page that does not do in `folder` what the page shows."""
    planned, found = list(steps(text)), []
    with tempfile.TemporaryDirectory() as logs:
        script = "".join(
            f'{{ {step.command}\n}} > "$0/{n}.out" 2> "$0/{n}.err"\n_s=$?; echo $_s > "$0/{n}.status"; (exit $_s)\n'
            for n, step in enumerate(planned)
        )
        variables = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        subprocess.run(["bash", "-c", script, logs], cwd=folder, env=os.environ | variables, stdin=subprocess.DEVNULL)
        for n, (command, shown) in enumerate(planned):
            said, errors, status = (Path(logs, f"{n}.{kind}").read_text("utf-8") for kind in ("out", "err", "status"))
            failed = int(status) > COULD_NOT or "Traceback" in errors or (int(status) != 0 and not words(shown))
            if failed or not fits(shown, said + errors * (int(status) == COULD_NOT)):
                found.append(f"$ {command}\n{said}{errors}It ended with {status}The page shows:\n{shown}")
    return found
