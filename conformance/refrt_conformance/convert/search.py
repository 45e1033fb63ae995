"""Finds a small set of nodes that suffices, in few trials. It knows nothing of models."""

import bisect
import heapq
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

Suffices: TypeAlias = Callable[[frozenset[str]], bool]
"""Whether the error is small enough if these nodes are kept. Each call is a trial."""


def shortest_prefix(ranked: Sequence[str], suffices: Suffices) -> frozenset[str]:
    """The first so many nodes, or all. The error need not fall steadily: a shorter prefix is one that was tried."""
    low, high = 0, 0
    while high < len(ranked) and not suffices(frozenset(ranked[:high])):
        low, high = high + 1, min(4 * high or 4, len(ranked))
    return frozenset(
        ranked[: bisect.bisect_left(range(high), True, low, key=lambda n: suffices(frozenset(ranked[:n])))]
    )


def pruned(kept: Sequence[str], costs: Mapping[str, float], suffices: Suffices, trials: int) -> frozenset[str]:
    """Without the nodes that prove needless in so many trials.

    `kept` is in the graph's order, since the nodes that need each other are neighbours. A stretch that cannot go
    is halved, and the costliest stretch is tried first.
    """
    result = frozenset(kept)
    waiting: list[tuple[float, Sequence[str]]] = []

    def halve(stretch: Sequence[str]) -> None:
        middle = len(stretch) // 2
        for half in (stretch[:middle], stretch[middle:]) if middle else ():
            heapq.heappush(waiting, (-sum(costs[name] for name in half), half))

    halve(kept)
    for _ in range(trials):
        if not waiting:
            break
        _, stretch = heapq.heappop(waiting)
        if suffices(fewer := result.difference(stretch)):
            result = fewer
        else:
            halve(stretch)
    return result
