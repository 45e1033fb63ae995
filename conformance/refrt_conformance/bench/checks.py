"""Turns two engines' timings into verdicts on time and memory."""

import enum
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from refrt_conformance.bench.intervals import Interval, looks
from refrt_conformance.bench.timing import Timing

_QUICK_PERCENT = 10


class Verdict(enum.StrEnum):
    """The gravest comes first."""

    FAIL = "fail"
    ERROR = "error"
    UNDECIDED = "undecided"
    PASS = "pass"
    UNGATED = "not gated"


def gravest(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=list(Verdict).index, default=Verdict.UNGATED)


class Measure(enum.StrEnum):
    TIME = "time"
    """A low percentile. Noise only adds time, and it throws a median about by whole slices of the scheduler."""
    MEAN_TIME = "mean time"
    """It sees what slows only some of the runs. It is too noisy to prove a pass by."""
    MEMORY = "memory"
    OUTPUTS = "outputs"
    RUN = "run"
    """Whether the model could be read and run at all."""


@dataclass(frozen=True)
class Check:
    measure: Measure
    against: str | None
    verdict: Verdict
    detail: str
    threshold: float | None = None
    interval: Interval | None = None
    ratios: Sequence[float] = ()
    """One for each round."""


@dataclass(frozen=True)
class Thresholds:
    """The greatest ratios that are allowed. None leaves a measure ungated."""

    time: float | None = None
    memory: float | None = None

    def by_measure(self) -> dict[Measure, float | None]:
        guard = {} if self.time is None else {Measure.MEAN_TIME: self.time}
        return {Measure.TIME: self.time, **guard, Measure.MEMORY: self.memory}

    def risk_of_each(self, confidence: float, comparisons: int) -> float:
        """All gated intervals of a run share its risk, so that more models bring no more false alarms."""
        gated = sum(threshold is not None for threshold in self.by_measure().values())
        return (1 - confidence) / max(comparisons * gated, 1)


def compare(ours: Timing, theirs: Timing, thresholds: Thresholds, risk: float, first_look: int) -> list[Check]:
    return [
        decide(measure, theirs.engine, _ratios(measure, ours, theirs), threshold, risk, first_look)
        for measure, threshold in thresholds.by_measure().items()
    ]


def _ratios(measure: Measure, ours: Timing, theirs: Timing) -> list[float]:
    def by_round(timing: Timing) -> Sequence[float]:
        if measure == Measure.MEMORY:
            return timing.peaks if len(timing.peaks) == len(timing.rounds) else []
        if measure == Measure.MEAN_TIME:
            return [statistics.fmean(times) for times in timing.rounds]
        return [float(np.percentile(times, _QUICK_PERCENT)) for times in timing.rounds]

    return [a / b for a, b in zip(by_round(ours), by_round(theirs), strict=False)]


def decide(
    measure: Measure, against: str, ratios: Sequence[float], threshold: float | None, risk: float, first_look: int
) -> Check:
    """The first interval that lies on one side of the threshold decides, whatever rounds other checks need after it."""
    if not ratios:
        verdict = Verdict.UNGATED if threshold is None else Verdict.ERROR
        return Check(measure, against, verdict, "It cannot be measured for these engines on this system.", threshold)
    interval = None
    for interval in looks(ratios, risk, first_look):
        if threshold is not None and not interval.low <= threshold < interval.high:
            break
    verdict, reason = _verdict(measure, interval, threshold)
    if interval is None:
        figures = f"{statistics.geometric_mean(ratios):.3f}, in too few rounds for an interval"
    else:
        figures = f"{interval.ratio:.3f} ({interval.low:#.4g} to {interval.high:#.4g} after {interval.rounds} rounds)"
    return Check(measure, against, verdict, f"The ratio is {figures}{reason}.", threshold, interval, ratios)


def _verdict(measure: Measure, interval: Interval | None, threshold: float | None) -> tuple[Verdict, str]:
    if threshold is None:
        return Verdict.UNGATED, ""
    if interval is None:
        return Verdict.ERROR, ""
    if interval.low > threshold:
        return Verdict.FAIL, f", which is more than {threshold:g}"
    if interval.high <= threshold:
        return Verdict.PASS, f", which is within {threshold:g}"
    if measure == Measure.MEAN_TIME and interval.ratio <= threshold:
        return Verdict.PASS, f", which gives no sign of more than {threshold:g}"
    return Verdict.UNDECIDED, f", which may or may not be within {threshold:g}"
