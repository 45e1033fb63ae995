"""What a comparison may find, and which findings a user may declare as meant."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass

from refrt.errors import InvalidInputError, listed, quoted, suggestion

LOSS = 0.01
"""The relative L2 error that narrower types may cost, unless the user says otherwise."""


class Kind(enum.StrEnum):
    VALUES = "values"
    """Wrong results, or none. It is the one kind that cannot be allowed."""
    NAMES = "names"
    ORDER = "order"
    TYPES = "types"
    SHAPES = "shapes"
    SIZES = "sizes"
    """An axis is no longer dynamic."""
    ADDED = "added"
    MISSING = "missing"


@dataclass(frozen=True)
class Finding:
    kind: Kind
    message: str
    """Whole sentences."""


def allowed_kinds(words: Iterable[str]) -> frozenset[Kind]:
    """From words such as "names,types" and "all"."""
    known: dict[str, list[Kind]] = {kind.value: [kind] for kind in Kind if kind != Kind.VALUES}
    known["all"] = [kinds[0] for kinds in known.values()]
    asked = [word.strip().lower() for text in words for word in text.split(",")]
    if strangers := [word for word in asked if word not in known]:
        raise InvalidInputError(
            f"{quoted(strangers[0])} cannot be allowed.{suggestion(strangers[0], known)}\nGive one of {listed(known)}."
        )
    return frozenset(kind for word in asked for kind in known[word])


def check_tolerance(tolerance: float | None) -> None:
    if tolerance is not None and not 0 <= tolerance < float("inf"):
        raise InvalidInputError(f"the tolerance must be a number that is 0 or more, not {tolerance}.")
