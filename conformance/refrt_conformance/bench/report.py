"""The result of a run of the gate, in a sentence and as JSON."""

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from refrt_conformance.bench.checks import Check, Measure, Verdict, gravest
from refrt_conformance.bench.engines import Engine
from refrt_conformance.bench.gate import Outcome, Rules
from refrt_conformance.bench.timing import Timing

FORMAT, VERSION = "bench", 1
PERCENTILES = (10, 90, 99)
_WORDS = {
    Verdict.FAIL: "failed",
    Verdict.ERROR: "could not be measured or judged",
    Verdict.UNDECIDED: "stayed undecided at the time limit",
    Verdict.PASS: "passed",
    Verdict.UNGATED: "had no threshold to meet",
}


@dataclass(frozen=True)
class Report:
    engines: Sequence[Engine]
    threads: int
    rules: Rules
    outcomes: Sequence[Outcome]
    seconds: float

    @property
    def verdict(self) -> Verdict:
        return gravest(outcome.verdict for outcome in self.outcomes)

    def headline(self) -> str:
        counts, total = collections.Counter(outcome.verdict for outcome in self.outcomes), len(self.outcomes)
        if total == 1:
            text = f"The model {_WORDS[self.verdict]}."
        else:
            parts = [f"{counts[verdict]:,} {words}" for verdict, words in _WORDS.items() if counts[verdict]]
            text = f"Of {total:,} models, {', '.join(parts)}."
        return text + " Undecided is not a pass: a regression has not been ruled out." * bool(counts[Verdict.UNDECIDED])

    def setting(self) -> str:
        own, *peers = (engine.name for engine in self.engines)
        who = f"{own} against {', '.join(peers)}" if peers else own
        return f"{who}, threads: {self.threads}, confidence: {self.rules.confidence * 100:g}%, {self.seconds:,.0f} s"

    def notes(self) -> list[str]:
        """Two environments may import one copy of a package, through PYTHONPATH or an editable install."""
        timings = next((outcome.timings for outcome in self.outcomes if outcome.timings), ())
        return [
            f"{timings[0].engine} and {timing.engine} were both imported from {timing.origin}."
            for engine, timing in zip(self.engines[1:], timings[1:], strict=False)
            if engine.python != self.engines[0].python and timing.origin == timings[0].origin != ""
        ]

    def rows(self) -> Iterator[tuple[Outcome, Check]]:
        return ((outcome, check) for outcome in self.outcomes for check in outcome.checks)

    def as_json(self) -> dict[str, Any]:
        only = self.outcomes[0] if len(self.outcomes) == 1 else None
        return {
            "model": only and only.name,
            "threads": self.threads,
            "inputs": only and only.inputs,
            "verdict": self.verdict,
            "confidence": self.rules.confidence,
            "seconds": self.seconds,
            "notes": self.notes(),
            "models": [{"name": each.name, "inputs": each.inputs, "verdict": each.verdict} for each in self.outcomes],
            "engines": [{"model": each.name, **describe(timing)} for each in self.outcomes for timing in each.timings],
            "comparisons": [entry for outcome in self.outcomes for entry in _comparisons(outcome)],
            "checks": [{"model": outcome.name, **_of_check(check)} for outcome, check in self.rows()],
        }


def describe(timing: Timing) -> dict[str, Any]:
    return {
        "name": timing.engine,
        "version": timing.version,
        "origin": timing.origin,
        "rounds": len(timing.rounds),
        "runs": len(timing.passes),
        "median": timing.median,
        **{f"p{percent}": timing.percentile(percent) for percent in PERCENTILES},
        "min": min(timing.passes),
        "load": timing.load,
        "first_run": timing.first_run,
        "peak_memory": timing.peak_memory,
    }


def _comparisons(outcome: Outcome) -> Iterator[dict[str, Any]]:
    for peer, agreement, errors in zip(outcome.timings[1:], outcome.agreements, outcome.errors, strict=False):
        speed = gravest(
            check.verdict
            for check in outcome.checks
            if check.measure in (Measure.TIME, Measure.MEAN_TIME, Measure.RUN) and check.against in (peer.engine, None)
        )
        yield {
            "model": outcome.name,
            "against": peer.engine,
            "ratio": outcome.timings[0].median / peer.median,
            "ratio_by_round": outcome.timings[0].ratios(peer),
            "fast_enough": None if speed in (Verdict.UNDECIDED, Verdict.ERROR) else speed != Verdict.FAIL,
            "errors": errors,
            "agrees": agreement.problem is None,
            "amplifies": agreement.is_coarse,
            "decided": agreement.is_decided,
            "problem": agreement.problem,
        }


def _of_check(check: Check) -> dict[str, Any]:
    return {**vars(check), "interval": check.interval and vars(check.interval)}
