"""The errors that refrt raises. A message gives the failure, its cause and a remedy, in a few lines."""

import difflib
from collections.abc import Iterable

__all__ = ["InvalidInputError", "InvalidModelError", "LimitError", "ProviderError", "RefrtError", "UnsupportedError"]

_MAX_QUOTED_LENGTH = 120
_MAX_COMPARED_LENGTH = 300  # Comparing two names takes quadratic time.


class RefrtError(Exception):
    """The base of every failure that refrt reports."""


class InvalidModelError(RefrtError):
    """The model cannot be read, or breaks a rule of its format."""


class InvalidInputError(RefrtError):
    """A feed, argument or option does not fit."""


class UnsupportedError(RefrtError):
    """The request is well formed, but nothing here implements it."""


class ProviderError(RefrtError):
    """An execution provider is missing or has failed."""


class LimitError(RefrtError):
    """A limit of size, memory, nesting or time was reached."""


def printable(text: object) -> str:
    """A user's name or text, made safe and short enough for one line of a message."""
    whole = str(text)
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in whole[:_MAX_QUOTED_LENGTH])
    return f"{shown}..." if len(whole) > _MAX_QUOTED_LENGTH else shown


def quoted(text: object) -> str:
    return f'"{printable(text)}"'


def listed(names: Iterable[object], most: int = 8) -> str:
    """The first few `names`, quoted."""
    items = list(names)
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(map(quoted, items[:most])) + rest if items else "none"


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to `name`, or nothing."""
    near = difflib.get_close_matches(str(name)[:_MAX_COMPARED_LENGTH], list(known), n=1)
    return f" Did you mean {quoted(near[0])}?" if near else ""
