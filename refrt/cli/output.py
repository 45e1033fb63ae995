"""What all commands share in their output: exit statuses, the console, and `--json`."""

import contextlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Annotated, Any

import typer
from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from refrt._files import PathLike, descriptor_of, write_atomically
from refrt.errors import InvalidInputError

FINDING, FAILED = 1, 2
STANDARD_OUTPUT = "/dev/stdout"
_WIDTH_IN_FILES = 160

JsonOption = Annotated[
    str | None, typer.Option("--json", metavar="FILE", help="Write a JSON report to FILE, or to standard output for -.")
]
HtmlOption = Annotated[
    str | None, typer.Option("--html", metavar="FILE", help="Write one page that plots the error along the graph.")
]


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """The reader has seen enough, as `head` does. The job goes on, so that its files and its status are true."""
        discard(self.file)


def discard(stream: IO[str]) -> None:
    """Send all that is still written to `stream`, or waits in its buffer, to nowhere."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def takes_standard_output(path: PathLike | None) -> bool:
    return path is not None and (path == "-" or descriptor_of(path) == 1)


def console(*written: PathLike | None) -> Console:
    """For people. Names from models stay text, and it moves to standard error when a result takes standard output."""
    is_taken = any(map(takes_standard_output, written))
    stream = sys.stderr if is_taken else sys.stdout
    has_width = "COLUMNS" in os.environ or (stream is not None and stream.isatty())
    width = None if has_width else _WIDTH_IN_FILES
    return _Console(stderr=is_taken, markup=False, highlight=False, emoji=False, width=width)


def remark(text: str) -> None:
    """Tell the user something on standard error."""
    console("-").print(plain_lines(text), soft_wrap=True)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Shows a stage, how much of it is done and how much there is, on standard error. A log gets a line a stage."""
    from rich.progress import Progress

    terminal, stages = console("-"), set[str]()
    bar = Progress(console=terminal, transient=True)
    task = bar.add_task("")

    def show(stage: str, done: int, total: int) -> None:
        bar.update(task, description=stage, completed=done, total=total)
        if not terminal.is_terminal and stage not in stages:
            stages.add(stage)
            terminal.print(f"{stage}...")

    with bar if terminal.is_terminal else contextlib.nullcontext():
        yield show


def plain(text: object) -> str:
    """A user's text with its control characters spelled out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def plain_lines(text: object) -> str:
    """`plain`, for a message of several lines."""
    return "\n".join(map(plain, str(text).split("\n")))


def shortened(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[:max_length]}..."


def table(title: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> RenderableType:
    """A plain table whose cells stay text. A column whose name starts with ">" is set to the right."""
    result = Table(box=None, show_header=any(columns), header_style="dim", padding=(0, 0, 0, 2))
    for column in columns:
        heading = Text(plain(column.removeprefix(">")))
        result.add_column(heading, justify="right" if column.startswith(">") else "left", overflow="fold")
    for row in rows:
        result.add_row(*(Text(plain(cell)) for cell in row))
    return Group(Text(plain(title), "bold"), result) if title else result


def duration(seconds: float) -> str:
    """A time to three digits, in the unit that suits it."""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    value = seconds * scale
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def write_json(json_file: str | None, kind: str, version: int, report: Mapping[str, Any]) -> None:
    """Write a report if one was asked for. It starts with its format's name and version."""
    if json_file is None:
        return
    content = _jsonable({"format": f"refrt-{kind}", "version": version, **report})
    write_report(json_file, json.dumps(content, indent=2) + "\n")


def write_report(file: str, text: str) -> None:
    """To a file, or to standard output for "-". A report that does not arrive whole is a failure."""
    if file != "-":
        write_atomically(file, text)
        return
    if sys.stdout is None:
        raise InvalidInputError("cannot write the report: standard output is closed.\nGive it a file.")
    try:
        print(text, end="", flush=True)
    except OSError as error:
        raise InvalidInputError(f"cannot write the report to standard output: {error.strerror}.") from error


def _jsonable(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
