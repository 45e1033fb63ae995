"""Tries two backends on random graphs for a time, and shrinks, groups and saves what it finds."""

import collections
import contextlib
import enum
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from refrt.errors import RefrtError
from refrt_conformance.arbiter.precision import STRICT, Standard
from refrt_conformance.arbiter.trial import Arbiter, FaultKind
from refrt_conformance.backends import opener
from refrt_conformance.diff.examine import diagnose, hear
from refrt_conformance.diff.findings import Diagnosis, Finding, Verdict
from refrt_conformance.diff.hearing import Hearing
from refrt_conformance.diff.repro import write_repro
from refrt_conformance.diff.summary import diagnosis_as_json
from refrt_conformance.diff.witness import Witness
from refrt_conformance.fuzz.generate import generate
from refrt_conformance.results import gist
from refrt_conformance.workers import Crashed, TimedOut, Worker, spread

_SHRINK_SECONDS, _GRACE_SECONDS = 30.0, 5.0
_MAX_OPERATORS_IN_NAME, _MAX_BACKEND_NAME_LENGTH = 4, 24


class Outcome(enum.StrEnum):
    """What became of one graph."""

    AGREED = "agreed"
    OPEN = "open"
    INCOMPLETE = "incomplete"
    REFUSED = "refused"
    UNREPEATABLE = "unrepeatable"
    FAULTY = "faulty"


@dataclass(frozen=True)
class Series:
    """Which graphs to try, and on what."""

    backends: Sequence[str]
    seed: int
    numbers: range
    max_nodes: int
    standard: Standard = STRICT


@dataclass
class FindingGroup:
    """Findings on one backend with the same kind of fault, operators and optimizers. The first is saved."""

    diagnosis: Diagnosis
    folder: Path
    numbers: list[int] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        return {**diagnosis_as_json(self.diagnosis), "folder": str(self.folder), "graphs": sorted(self.numbers)}


class Campaign:
    def __init__(self, series: Series, folder: Path, announce: Callable[[FindingGroup], None]) -> None:
        self._series, self._folder, self._announce = series, folder, announce
        self._numbers = iter(series.numbers)
        self._lock = threading.Lock()
        self.groups: dict[tuple[object, ...], FindingGroup] = {}
        self.counts = collections.Counter(dict.fromkeys(Outcome, 0))
        self.unrepeatable: list[int] = []
        """The graphs that crashed or went wrong once, but not again."""
        self.fell_back: list[int] = []
        """Those of which a provider took nodes, and then left their run to the reference kernels."""

    def run(self, seconds: float, jobs: int, timeout: float) -> None:
        deadline, setup = time.monotonic() + seconds, opener(*self._series.backends)
        list(spread(lambda worker, _: self._work(worker, deadline), range(jobs), jobs, timeout, setup))

    def _work(self, worker: Worker, deadline: float) -> None:
        for number in self._until(deadline):
            outcome, fell_back, second_tries = None, False, worker.second_tries
            with contextlib.suppress(Crashed, TimedOut):
                outcome, fell_back = worker.call(_screen, self._series, number)
            if outcome is None or worker.second_tries > second_tries:
                outcome = self._investigate(worker, number, deadline)
            with self._lock:
                self.counts[outcome] += 1
                if outcome == Outcome.UNREPEATABLE:
                    self.unrepeatable.append(number)
                if fell_back:
                    self.fell_back.append(number)

    def _until(self, deadline: float) -> Iterator[int]:
        while time.monotonic() < deadline:
            with self._lock:
                number = next(self._numbers, None)
            if number is None:
                return
            yield number

    def _investigate(self, worker: Worker, number: int, deadline: float) -> Outcome:
        arbiter = _arbiter(self._series, number)
        seconds = min(_SHRINK_SECONDS, max(deadline - time.monotonic(), 0) + _GRACE_SECONDS)
        verdicts = set()
        for hearing in _hearings(self._series, arbiter, worker):
            diagnosis = diagnose(arbiter, hearing, seconds)
            verdicts.add(diagnosis.verdict)
            if diagnosis.finding is not None:
                with self._lock:
                    self._record(diagnosis, diagnosis.finding, number, worker.timeout)
        return Outcome.FAULTY if Verdict.FAULT in verdicts else Outcome.UNREPEATABLE

    def _record(self, diagnosis: Diagnosis, finding: Finding, number: int, timeout: float) -> None:
        operators = sorted({node.op_type for node in finding.arbiter.program.graph})
        # One message from many operators is mostly one fault.
        place = gist(finding.fault.detail) if finding.fault.kind == FaultKind.ERROR else tuple(operators)
        key = diagnosis.backend, finding.fault.kind, tuple(finding.optimizers or ()), place
        if key in self.groups:
            self.groups[key].numbers.append(number)
            return
        backend = re.sub(r"\W+", "_", diagnosis.backend)[-_MAX_BACKEND_NAME_LENGTH:]
        name = "-".join([backend, *operators[:_MAX_OPERATORS_IN_NAME], str(self._series.seed), str(number)])
        group = self.groups[key] = FindingGroup(diagnosis, self._folder / name, [number])
        write_repro(group.folder, diagnosis.backend, finding, timeout)
        self._announce(group)


def _arbiter(series: Series, number: int) -> Arbiter:
    try:
        return Arbiter(generate(series.seed, number, series.max_nodes))
    except RefrtError as error:
        raise RefrtError(f"graph {number} of seed {series.seed} cannot be judged: {error}") from error


def _hearings(series: Series, arbiter: Arbiter, worker: Worker | None) -> list[Hearing]:
    witnesses = [Witness(worker, backend, series.standard) for backend in series.backends]
    hearings = [Hearing(witness, witness.observe(arbiter.trial)) for witness in witnesses]
    hear(arbiter, [hearing for hearing in hearings if not hearing.observation.refused])
    return hearings


def _screen(series: Series, number: int) -> tuple[Outcome | None, bool]:
    """One graph, wholly within a worker: its outcome or None for a closer look, and whether a provider fell back."""
    hearings = _hearings(series, _arbiter(series, number), None)
    fell_back = any(hearing.observation.fell_back for hearing in hearings)
    if any(hearing.evidence for hearing in hearings):
        return None, fell_back
    if any(hearing.observation.refused for hearing in hearings):
        return Outcome.REFUSED, fell_back
    if any(hearing.answered and hearing.record.unjudged for hearing in hearings):
        return Outcome.INCOMPLETE, fell_back
    return Outcome.OPEN if any(hearing.questions for hearing in hearings) else Outcome.AGREED, fell_back
