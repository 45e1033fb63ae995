"""What was measured of one engine."""

import statistics
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

Outputs: TypeAlias = list[dict[str, Any]]
"""For each feed of the workload, the outputs by name."""


@dataclass
class Timing:
    """What `measure` has found for one engine, in seconds.

    A pass runs each feed of the workload once. `load`, `first_run` and `first_pass` are those of the first process.
    """

    engine: str
    version: str
    load: float
    first_run: float
    first_pass: float
    """After warm-up on the first feeds alone, so all other shapes are new to the engine."""
    outputs: Outputs = field(repr=False)
    """Of the first pass."""
    origin: str = ""
    """The file that the engine was imported from."""
    rounds: list[list[float]] = field(default_factory=list, repr=False)
    """For each round, the time of each pass."""
    peaks: list[int] = field(default_factory=list, repr=False)
    """For each round, the most bytes that the whole process held, where the system tells."""

    @property
    def passes(self) -> list[float]:
        """The time of each pass, over all rounds."""
        return [time for times in self.rounds for time in times]

    @property
    def median(self) -> float:
        """The median time of a pass."""
        return statistics.median(self.passes)

    @property
    def peak_memory(self) -> int | None:
        """The median of `peaks`, or None where the system does not tell."""
        return statistics.median_high(self.peaks) if self.peaks else None

    def percentile(self, percent: float) -> float:
        """The time within which this share of the passes ended."""
        return float(np.percentile(self.passes, percent))

    def ratios(self, other: "Timing") -> list[float]:
        """This engine's median over the other's, in each round. Their spread shows how noisy the machine was."""
        pairs = zip(self.rounds, other.rounds, strict=True)
        return [statistics.median(ours) / statistics.median(theirs) for ours, theirs in pairs]
