"""What all reports show: a run, and the verdict on each of its results."""

import collections
import enum
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx

import refrt
from refrt.errors import listed, quoted
from refrt_conformance.case import Suite
from refrt_conformance.results import AFTER_A_CRASH, Status, counted, printable
from refrt_conformance.suites import Selection
from refrt_conformance.verdicts import Judged, Verdict


class CaseLabel(NamedTuple):
    name: str
    operator: str
    dtype: str


@dataclass(frozen=True)
class Scope:
    """Which cases a run covers, and what became of the rest of its suite. Merging shards needs the rest too."""

    suite: str
    cases: Sequence[CaseLabel]
    other_shards: Collection[str] = ()
    left_out: Collection[str] = ()
    """The cases that fit no keyword."""
    unnamed: int = 0
    """How many cases did not run, in a report of an older refrt. It says neither which nor why."""
    keywords: Sequence[str] = ()
    shards: int = 1
    omitted: Mapping[str, str] = field(default_factory=dict)
    """What the suite should cover but has no case for, each with the reason."""
    made_with: Mapping[str, str] = field(default_factory=dict)
    """The versions of the packages that cases and results depend on."""

    @staticmethod
    def of(suite: Suite, selection: Selection) -> "Scope":
        cases = [CaseLabel(case.name, case.operator, case.dtype) for case in selection.apply(suite)]
        fitting = {case.name for case in Selection(selection.keywords).apply(suite)}
        return Scope(
            suite.name,
            cases,
            other_shards=fitting.difference(case.name for case in cases),
            left_out={case.name for case in suite.cases} - fitting,
            keywords=selection.keywords,
            shards=selection.shards,
            omitted=suite.omitted,
            made_with={"refrt": refrt.__version__, "onnx": onnx.__version__},
        )

    @property
    def corpus(self) -> set[str]:
        """The names of all of the suite's cases, but for the unnamed ones."""
        return {*(case.name for case in self.cases), *self.other_shards, *self.left_out}

    @property
    def size(self) -> int:
        return len(self.corpus) + self.unnamed


class Trend(enum.StrEnum):
    WORSE = "worse"
    GONE = "gone"
    BETTER = "better"
    ADDED = "added"


@dataclass(frozen=True)
class Change:
    """How a case differs from an earlier run. It has no result in a run that lacks it."""

    trend: Trend
    backend: str
    case: str
    before: Status | None
    after: Status | None

    @property
    def summary(self) -> str:
        return f"{self.before or 'absent'} -> {self.after or 'absent'}"


@dataclass(frozen=True)
class Report:
    scope: Scope
    versions: Mapping[str, str]
    """The backends, in the order given."""
    judged: Sequence[Judged]
    """One for each case and backend."""
    seconds: float
    gated: bool = False
    """Whether the verdicts come from an expectations file or an earlier run."""
    strict: bool = False
    """Whether a new pass fails the run."""
    changes: Sequence[Change] | None = None
    """Since an earlier run, if one was given."""
    remarks: Sequence[str] = ()

    def counts(self, backend: str) -> dict[Status, int]:
        counted = collections.Counter(item.result.status for item in self.judged if item.result.backend == backend)
        return {status: counted[status] for status in Status}

    def with_verdict(self, verdict: Verdict) -> list[Judged]:
        return [item for item in self.judged if item.verdict == verdict]

    def with_trend(self, trend: Trend) -> list[Change]:
        return [change for change in self.changes or () if change.trend == trend]

    def fails(self, item: Judged) -> bool:
        return item.verdict == Verdict.REGRESSION or (self.strict and item.verdict == Verdict.NEW_PASS)

    @property
    def failed(self) -> bool:
        return any(map(self.fails, self.judged)) or bool(self.with_trend(Trend.GONE))

    @property
    def untested(self) -> list[str]:
        """The backends that declined every case, though nothing said that they would. One shard cannot tell."""
        if self.gated or self.scope.other_shards:
            return []
        return [name for name in self.versions if self.counts(name)[Status.DECLINED] == len(self.scope.cases)]

    @property
    def unguarded(self) -> list[str]:
        """The backends that gave no output in a whole gated run, so that nothing of theirs could get worse."""
        if not self.gated or self.strict or self.scope.size > len(self.scope.cases):
            return []
        return [name for name in self.versions if not any(map(self.counts(name).get, (Status.PASS, Status.WRONG)))]

    @property
    def finding(self) -> str:
        """What to call a result that fails the run."""
        return "regression" if self.gated else "failure"

    def table(self) -> list[list[str]]:
        """The backends side by side, with a header row."""
        counts = [self.counts(name) for name in self.versions]
        rows = [["", *(printable(f"{name} {version}".strip()) for name, version in self.versions.items())]]
        rows += [[str(status), *(f"{counted[status]:,}" for counted in counts)] for status in Status]
        return [*rows, ["score", *(_percent(counted[Status.PASS], len(self.scope.cases)) for counted in counts)]]

    def headline(self) -> str:
        parts = [counted(len(self.with_verdict(Verdict.REGRESSION)), self.finding)]
        if self.gated:
            parts.append(counted(len(self.with_verdict(Verdict.NEW_PASS)), "new pass", "new passes"))
            parts.append(f"{len(self.with_verdict(Verdict.KNOWN)):,} known")
        ran, size = len(self.scope.cases), self.scope.size
        share = f"{ran:,} of " if ran < size else ""
        headline = f"{share}{counted(size, 'case')} of {self.scope.suite}: {', '.join(parts)}."
        if self.changes is None:
            return headline
        return f"{headline} Changes: {', '.join(f'{len(self.with_trend(trend)):,} {trend}' for trend in Trend)}."

    def notes(self) -> Iterator[str]:
        """What the counts do not show, and a reader should know before trusting them."""
        yield from self.remarks
        if self.strict and self.with_verdict(Verdict.NEW_PASS):
            yield "With --strict, a new pass fails the run until --update records it."
        for name in self.versions if self.gated and not self.scope.left_out else ():
            if not self.counts(name)[Status.PASS]:
                yield f"No case passes on {quoted(name)}. Check that it starts, and reads its inputs."
        if shaky := [item.result.case for item in self.judged if item.result.detail == AFTER_A_CRASH]:
            yield f"These passed in a new process, after they had crashed a used one: {listed(shaky)}."


def _percent(part: int, whole: int) -> str:
    """Rounded down, so that only a full score reads as 100%."""
    return f"{part * 1000 // whole / 10:.1f}%"
