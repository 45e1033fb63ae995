"""The page of `diff`, `compare` and `check`: a verdict, findings, and numbers plotted along the graph."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from refrt_conformance.reports.html import assemble

Tone: TypeAlias = Literal["good", "bad", "doubtful", "neutral"]


@dataclass(frozen=True)
class Entry:
    """One finding."""

    label: str
    tone: Tone
    text: str
    details: Sequence[str] = ()


@dataclass(frozen=True)
class Point:
    """One node."""

    name: str
    operator: str
    values: Sequence[float | None]
    """One for each series, or None where there is none."""
    mark: str = ""
    """A word or two that single the node out, such as "guilty"."""


@dataclass(frozen=True)
class Plot:
    """On a log scale. Zero, infinity and NaN have rows of their own."""

    title: str
    explanation: str
    series: Sequence[str]
    points: Sequence[Point]
    """In the order in which the nodes run."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """Horizontal lines, by their labels."""


@dataclass(frozen=True)
class Page:
    command: str
    subject: str
    verdict: str
    tone: Tone
    entries: Sequence[Entry]
    plots: Sequence[Plot]

    def html(self) -> str:
        entries, plots = [vars(entry) for entry in self.entries], [_as_json(plot) for plot in self.plots]
        return assemble("plot", {**vars(self), "entries": entries, "plots": plots})


def _as_json(plot: Plot) -> dict[str, Any]:
    points = [{**vars(point), "values": list(map(_number, point.values))} for point in plot.points]
    limits = [(label, value) for label, value in plot.limits.items() if 0 < value < math.inf]
    return {**vars(plot), "points": points, "limits": limits}


def _number(value: float | None) -> str | None:
    """As text, since JSON has no infinity and no NaN."""
    return None if value is None else f"{value:.4g}".replace("inf", "Infinity")
