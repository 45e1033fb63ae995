"""Gives values and nodes names that no other has."""

from collections import Counter
from collections.abc import Iterable


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._suffixes: Counter[str] = Counter()

    def fresh(self, wanted: str) -> str:
        """`wanted` if it is free, and else `wanted_1`, `wanted_2` and so on. The result is taken from then on."""
        name = wanted
        while name in self._taken:
            self._suffixes[wanted] += 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name
