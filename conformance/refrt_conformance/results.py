"""What became of a case on a backend."""

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

AFTER_A_CRASH = "it passed in a new process, after it had crashed one that other cases had used"
_MAX_DETAIL_LENGTH = 2000


class Status(enum.StrEnum):
    PASS = "pass"
    WRONG = "wrong"
    ERROR = "error"
    UNSUPPORTED = "unsupported"
    DECLINED = "declined"
    CRASH = "crash"
    TIMEOUT = "timeout"


@dataclass(frozen=True)
class Flaw:
    """How wrong one output is."""

    wrong: int = 0
    """The number of elements that miss their tolerance."""
    error: float = 0.0
    """The L2 norm of their finite errors, relative to that of the expected output."""
    not_finite: int = 0
    """How many of them are, or should be, a NaN or an infinity."""
    form: bool = False
    """Whether the type, the shape or the structure is so wrong that elements cannot be compared."""
    mislabeled: bool = False
    """Whether the type or the shape is wrong, but not the number of elements. They are then compared in order."""


Flaws: TypeAlias = Mapping[str, Flaw]
"""By the name of the output, and after the first data set by its number too."""


@dataclass(frozen=True)
class Result:
    backend: str
    case: str
    status: Status
    detail: str = ""
    seconds: float = 0.0
    flaws: Flaws | None = None
    """Of a wrong result, unless its model draws random values."""


def printable(text: str) -> str:
    """Text from a model or a backend, bounded and without what a terminal, XML or UTF-8 cannot take as text."""
    shown = "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text[:_MAX_DETAIL_LENGTH])
    return shown + "..." * (len(text) > _MAX_DETAIL_LENGTH)


def one_line(text: str, most: int = 160) -> str:
    line = " ".join(printable(text).split())
    return line if len(line) <= most else line[: most - 3] + "..."


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def without_sources(message: str) -> str:
    """A native runtime's message without the file and the C++ signature that stand before its reason."""
    return re.sub(
        r"\S*[/\\]\S+\.(?:cc|cpp|h|hpp|cu):\d+ (?:[^()]*\(.*?\)(?: const)?(?: \[with .*?\])? )?", "", message
    ).strip()


def gist(detail: str) -> str:
    """A message without the names, numbers and paths that differ between cases of one fault."""
    line = detail.strip().partition("\n")[0]
    line = re.sub(r"(?<!\S)(?:[A-Z]:\\|/)\S+", "…", line)
    line = re.sub(r"\"[^\"]*\"|'[^']*'|\[[^\]]*\]|\{[^}]*\}|\([^()]*\)|(?<![A-Za-z0-9])-?\d[\d.,e+-]*", "…", line)
    return one_line(re.sub(r"(…[\s:]*)+", "… ", line))
