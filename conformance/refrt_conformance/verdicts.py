"""What a result means for the gate, given what was known of its case."""

import enum
from dataclasses import dataclass

from refrt_conformance.results import Result, Status


class Verdict(enum.StrEnum):
    FINE = "fine"
    KNOWN = "known"
    NEW_PASS = "new pass"
    REGRESSION = "regression"


@dataclass(frozen=True)
class Known:
    results: frozenset[Status]
    """With `pass` among them, the case may go either way."""
    reason: str


@dataclass(frozen=True)
class Judged:
    result: Result
    verdict: Verdict
    known: Known | None = None
    worsening: str = ""
    """How a case that was known as wrong has become much more so."""

    @property
    def summary(self) -> str:
        """The result beside the one that was expected, where that was not a pass."""
        if self.worsening:
            return "more wrong"
        expected = " or ".join(sorted(self.known.results)) if self.known else ""
        return f"{self.result.status} (was {expected})" if expected else str(self.result.status)

    @property
    def detail(self) -> str:
        return "; ".join(filter(None, (self.worsening, self.result.detail)))


def judge_alone(result: Result) -> Judged:
    """Without expectations, anything but a pass or a decline is a finding."""
    return Judged(result, Verdict.FINE if result.status in (Status.PASS, Status.DECLINED) else Verdict.REGRESSION)
