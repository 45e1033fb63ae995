"""Finds out whether tensors share memory."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from refrt.values.memory import has_views, owner


def overlap(a: Any, b: Any) -> bool:
    """Whether two tensors may share memory."""
    if type(a) is not type(b) or not has_views(a):
        return a is b
    return bool(np.may_share_memory(a, b))  # NumPy hands CuPy's arrays on to CuPy.


class Footprint:
    """The memory of many tensors. Arrays from different allocations are told apart without comparing each pair."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._by_allocation: dict[int | None, list[Any]] = defaultdict(list)
        for value in values:
            if hasattr(value, "shape"):
                self._by_allocation[_allocation(value)].append(value)

    def overlaps(self, tensor: Any) -> bool:
        groups, key = self._by_allocation, _allocation(tensor)
        suspects = groups.values() if key is None else (groups.get(key, []), groups.get(None, []))
        return any(overlap(tensor, other) for group in suspects for other in group)


def _allocation(tensor: Any) -> int | None:
    """What identifies the memory that NumPy allocated for a tensor; None if it is someone else's."""
    if isinstance(tensor, np.ndarray) and (base := owner(tensor)).flags.owndata:
        return id(base)
    return None
