"""`refrt exec`: runs an unmodified program with refrt in place of onnxruntime."""

import contextlib
import functools
import json
import os
import secrets
import shlex
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

import refrt
from refrt import _stub
from refrt.cli import bypass, files, launching
from refrt.cli.output import FAILED, JsonOption, remark, shortened, takes_standard_output, write_json
from refrt.errors import InvalidInputError, UnsupportedError, quoted

_RECORD_LIMIT = 20
_MAX_COMMAND_LENGTH = 200
_STARTUP = Path(refrt.__file__).parent / "compat" / "_exec" / "startup"


def register(app: typer.Typer) -> None:
    app.command("exec", context_settings={"allow_interspersed_args": False})(execute)


def execute(
    command: Annotated[
        list[str], typer.Argument(metavar="COMMAND", help="A program and its arguments, as in: -- python app.py")
    ],
    record: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save the program's calls in DIR, as one case folder a model.")
    ] = None,
    record_limit: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most calls to keep of one model.")
    ] = _RECORD_LIMIT,
    json_file: JsonOption = None,
) -> None:
    """Run a program with refrt in place of onnxruntime.

    This holds for every process that it starts, be it Python or native. The exit status is the program's.
    """
    if record is None and record_limit != _RECORD_LIMIT:
        raise InvalidInputError("--record-limit needs a folder to record in.\nAdd --record DIR.")
    files.refuse_overwriting(json_file, models=command, arguments=command)
    bypass.refuse_isolation(command)
    with contextlib.ExitStack() as stack:
        drafts = record and stack.enter_context(_place_for_drafts(record))
        files.refuse_overwriting(json_file, others=record.glob("*/**/*") if record else ())
        journal = Path(stack.enter_context(tempfile.NamedTemporaryFile(prefix="refrt-exec-")).name)
        native = _Native()
        environment = _environment(journal, drafts, record_limit, native)
        # With the report on standard output, the program's own output moves to standard error.
        with (
            launching.Program(command, environment, to_stderr=takes_standard_output(json_file)) as program,
            bypass.watching(program.pid, _oracle_users(journal)) as bypassed,
        ):
            status = program.wait()
        events = _events(journal)
        report = {"command": command, "status": status, **_tally(events), "bypassed": [*bypassed.values()]}
    for text in (
        *dict.fromkeys(_noted(events, "outdated", "message")),
        *_remarks(report, record, record_limit, native),
    ):
        remark(f"refrt: {text}")
    files.refuse_overwriting(json_file, models=filter(None, _noted(events, "session", "file")))
    write_json(json_file, "exec", 1, report)
    raise typer.Exit(status or (FAILED if report["failures"] else 0))


class _Native:
    """What leads native code to refrt. If that cannot be built, Python's imports are still served."""

    def __init__(self) -> None:
        self.library = self.obstacle = None
        self.variables: dict[str, str] = {}
        try:
            self.variables, self.library = _stub.redirecting_variables(os.environ), str(_stub.library_path())
        except UnsupportedError as error:
            self.obstacle = str(error)


def _environment(journal: Path, drafts: Path | None, record_limit: int, native: _Native) -> dict[str, str]:
    """What makes each Python process install the import hook, and tells it what to do."""
    settings = {
        "journal": str(journal),
        "record": drafts and str(drafts.parent),
        "drafts": drafts and drafts.name,
        "record_limit": record_limit,
        "library": native.library,
        "python": sys.implementation.cache_tag,
        # For a program whose environment lacks refrt. The first entry is the folder of our own script, if there is one.
        "path": [os.path.abspath(path) for path in sys.path[0 if sys.flags.safe_path else 1 :]],
    }
    search = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
    return os.environ | native.variables | {"REFRT_EXEC": json.dumps(settings), "PYTHONPATH": search}


def _events(journal: Path) -> list[dict[str, Any]]:
    """What the program's processes have noted, but for a last line that is still being written."""
    return [json.loads(line) for line in journal.read_text().split("\n")[:-1]]


def _oracle_users(journal: Path) -> Callable[[], set[int]]:
    """A function that says who has asked for the oracle so far. It reads the journal only when that has grown."""

    @functools.lru_cache(maxsize=1)
    def up_to(size: int) -> set[int]:
        return set(_noted(_events(journal), "oracle", "process"))

    return lambda: up_to(journal.stat().st_size)


def _noted(events: list[dict[str, Any]], kind: str, key: str) -> list[Any]:
    return [event[key] for event in events if event["event"] == kind]


def _tally(events: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "processes": len(set(_noted(events, "import", "process"))),
        "sessions": _noted(events, "session", "model"),
        "recorded": Counter(_noted(events, "recorded", "case")),
        "failures": _noted(events, "failure", "message"),
    }


@contextlib.contextmanager
def _place_for_drafts(folder: Path) -> Iterator[Path]:
    """What the names of the program's drafts begin with. Those of a process that was killed are removed at the end."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InvalidInputError(
            f"cannot record in {quoted(folder)}: {error.strerror}.\nName another folder."
        ) from error
    prefix = folder.resolve() / f".{secrets.token_hex(8)}"
    try:
        yield prefix
    finally:
        for draft in prefix.parent.glob(f"{prefix.name}*.part"):
            shutil.rmtree(draft, ignore_errors=True)


def _remarks(report: dict[str, Any], record: Path | None, limit: int, native: _Native) -> Iterator[str]:
    if not report["processes"]:
        yield "no process of the program got onnxruntime from refrt, so refrt ran nothing."
    for command in dict.fromkeys(map(shlex.join, report["bypassed"])):
        yield f"this process loaded the real onnxruntime: {shortened(command, _MAX_COMMAND_LENGTH)}"
    if native.obstacle and (report["bypassed"] or not report["processes"]):
        yield f"native code could not be served, because {native.obstacle}"
    if report["bypassed"]:
        yield (
            "to be served, a process must keep PYTHONPATH, LD_AUDIT and REFRT_EXEC. Python must start without -I, -E "
            "and -S, and native code must load onnxruntime as a shared library of that name."
        )
    for case, count in report["recorded"].items():
        yield f"recorded {count} {'call' if count == 1 else 'calls'} in {case}"
    for message in report["failures"]:
        yield f"recording stopped: {message}"
    if record is not None and report["processes"] and not report["recorded"] and not report["failures"]:
        yield f"recorded nothing: the program ran no model, or its cases already hold {limit} calls each."
