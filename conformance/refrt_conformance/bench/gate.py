"""Measures each model for the rounds that were asked for, and then those that are undecided, while time is left."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic

from refrt.errors import RefrtError
from refrt.values.arrays import describe
from refrt_conformance.arbiter.agreement import Agreement
from refrt_conformance.arbiter.precision import STRICT, Standard
from refrt_conformance.bench import checks
from refrt_conformance.bench.agreement import distances
from refrt_conformance.bench.checks import Check, Measure, Thresholds, Verdict
from refrt_conformance.bench.engines import Engine
from refrt_conformance.bench.intervals import FEWEST_ROUNDS
from refrt_conformance.bench.processes import NoEngineError
from refrt_conformance.bench.referee import Referee
from refrt_conformance.bench.subjects import Source
from refrt_conformance.bench.timing import Outputs, Timing
from refrt_conformance.bench.turns import Match, Schedule
from refrt_conformance.diff.hearing import Progress, quietly
from refrt_conformance.results import printable


@dataclass(frozen=True)
class Rules:
    thresholds: Thresholds = field(default_factory=Thresholds)
    confidence: float = 0.95
    time_limit: float = 120.0
    """The seconds for further rounds, of all models together."""
    standard: Standard = STRICT
    tolerance: float | None = None


@dataclass
class Outcome:
    """What became of one model."""

    name: str
    inputs: Mapping[str, str] = field(default_factory=dict)
    """The type of each of the first feeds."""
    timings: Sequence[Timing] = ()
    agreements: list[Agreement] = field(default_factory=list)
    """For each peer, or for the stored outputs if there is no peer."""
    errors: Sequence[Mapping[str, float]] = ()
    """For each peer, the relative L2 error of each output."""
    checks: Sequence[Check] = ()

    @property
    def verdict(self) -> Verdict:
        """Right outputs alone are no pass."""
        verdict = checks.gravest(check.verdict for check in self.checks)
        is_gated = any(check.threshold is not None for check in self.checks)
        return Verdict.UNGATED if verdict == Verdict.PASS and not is_gated else verdict


def run_gate(
    sources: Mapping[str, Source],
    engines: Sequence[Engine],
    schedule: Schedule,
    rules: Rules,
    progress: Progress = quietly,
) -> list[Outcome]:
    """The first engine is on trial against each of the others. Raises only if an engine cannot start at all."""
    risk = rules.thresholds.risk_of_each(rules.confidence, len(sources) * (len(engines) - 1))
    outcomes, undecided = [], collections.deque[_Contest]()
    for done, (name, source) in enumerate(sources.items()):
        progress("Timing", done, len(sources))
        contest = _Contest(name, source, engines, schedule, rules, risk, progress)
        outcomes.append(contest.outcome)
        if contest.advance():
            undecided.append(contest)
    started = monotonic()
    while undecided and (spent := monotonic() - started) < rules.time_limit:
        progress("Timing what is undecided", int(spent), int(rules.time_limit) + 1)
        if (contest := undecided.popleft()).advance():
            undecided.append(contest)
    return outcomes


@dataclass
class _Contest:
    """One model while it is measured. Its feeds, outputs and judge go with it."""

    name: str
    source: Source
    engines: Sequence[Engine]
    schedule: Schedule
    rules: Rules
    risk: float
    progress: Progress

    def __post_init__(self) -> None:
        self.outcome = Outcome(self.name)
        self._match: Match | None = None

    def advance(self) -> bool:
        """Play the first rounds, or one more. Gives whether another could change the model's verdict."""
        outcome, failure = self.outcome, []
        try:
            self._match = match = self._match or self._begin()
            self._play(match)
            while match.rounds < self._first_look:
                self._play(match)
        except NoEngineError:
            raise
        except RefrtError as error:
            failure = [Check(Measure.RUN, None, Verdict.ERROR, printable(str(error)))]
        outcome.checks = [*failure, *self._checks(is_whole=not failure)]
        if failure or outcome.verdict == Verdict.FAIL:
            return False
        return any(check.verdict == Verdict.UNDECIDED for check in outcome.checks)

    @property
    def _first_look(self) -> int:
        is_gated = self.rules.thresholds != Thresholds()
        return max(self.schedule.rounds, FEWEST_ROUNDS) if is_gated else self.schedule.rounds

    def _begin(self) -> Match:
        subject = self.source()
        self.outcome.inputs = {name: describe(value) for name, value in subject.workload[0].items()}
        self._has_reference = len(self.engines) > 1 or subject.stored is not None
        self._referee = Referee(subject, self.rules.standard, self.rules.tolerance, self.progress)
        match = Match(subject.model, subject.workload, self.engines, self.schedule)
        if self.rules.thresholds.memory is not None:
            match.rehearse()
        return match

    def _play(self, match: Match) -> None:
        answers, outcome = match.play_round(), self.outcome
        if match.rounds == 1 and self._has_reference:
            outcome.agreements = self._referee.rule(self.engines, match.timings)
            outcome.errors = [distances(match.timings[0], peer) for peer in match.timings[1:]]
        outcome.timings = [dataclasses.replace(timing, outputs=[]) for timing in match.timings]
        for number, (timing, outputs) in enumerate(zip(match.timings, answers, strict=True)):
            self._hold_to_first_answers(number, timing, outputs)

    def _hold_to_first_answers(self, number: int, timing: Timing, answers: Sequence[Outputs]) -> None:
        agreements = self.outcome.agreements
        sound = [at for at, found in enumerate(agreements) if found.problem is None and number in (0, at + 1)]
        for later in answers if sound else ():
            if (found := self._referee.rule_later(timing, later)).problem:
                for at in sound:
                    agreements[at] = found
                return

    def _checks(self, is_whole: bool) -> list[Check]:
        """After an engine has failed, only what was found against it still counts."""
        outcome, found = self.outcome, []
        for number, agreement in enumerate(outcome.agreements):
            if len(self.engines) == 1:
                found.append(_of_outputs(None, agreement, {}))
                continue
            ours, theirs = outcome.timings[0], outcome.timings[number + 1]
            found += checks.compare(ours, theirs, self.rules.thresholds, self.risk, self._first_look)
            found.append(_of_outputs(theirs.engine, agreement, outcome.errors[number]))
        return [check for check in found if is_whole or check.verdict == Verdict.FAIL]


def _of_outputs(against: str | None, found: Agreement, errors: Mapping[str, float]) -> Check:
    name, error = max(errors.items(), key=lambda item: item[1], default=("", 0.0))
    how = "in type, shape or special values" if error == float("inf") else f"by a relative L2 error of {error:.1e}"
    where = f'"{name}" {how}, and ' if error else ""
    if found.problem is None and found.is_coarse:
        verdict, detail = Verdict.PASS, "The outputs agree as far as this model's rounding allows."
        detail += f" They differ {how}." * bool(error)
    elif found.problem is None:
        extent = f", to a relative L2 error of {error:.1e}" if against else " with the stored ones"
        verdict, detail = Verdict.PASS, f"The outputs agree{extent}."
    elif found.is_decided:
        verdict, detail = Verdict.FAIL, f"The outputs differ: {where}{found.problem}. `refrt diff` finds the node."
    else:
        verdict, detail = Verdict.ERROR, f"The outputs cannot be judged: {where}{found.problem}. Give --tolerance."
    return Check(Measure.OUTPUTS, against, verdict, printable(detail))
