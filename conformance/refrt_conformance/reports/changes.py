"""Holds a run against an earlier one, such as that of the last release."""

import dataclasses

from refrt.errors import InvalidInputError, listed, quoted
from refrt_conformance.flaws import worsening
from refrt_conformance.reports.report import Change, Report, Trend
from refrt_conformance.results import Result, Status, counted
from refrt_conformance.verdicts import Judged, Known, Verdict

# Another result of the same rank counts as worse, since it is a new fault.
_RANKS = {
    Status.PASS: 0,
    Status.DECLINED: 1,
    Status.UNSUPPORTED: 2,
    Status.WRONG: 3,
    Status.ERROR: 3,
    Status.TIMEOUT: 4,
    Status.CRASH: 4,
}


def since(earlier: Report, report: Report) -> Report:
    """What got worse becomes a regression. Other failures count only if an expectations file made them regressions."""
    names = _paired_backends(earlier, report)
    before = {(names[item.result.backend], item.result.case): item.result for item in earlier.judged}
    if not any((item.result.backend, item.result.case) in before for item in report.judged):
        both = f"it has {listed(earlier.versions)} on {quoted(earlier.scope.suite)}"
        raise InvalidInputError(
            f"the earlier run has no result to compare with: {both}.\nGive --since a run of the same backend and suite."
        )
    judged, changes, unmeasured = [], [], 0
    for item in report.judged:
        now = item.result
        old = before.pop((now.backend, now.case), None)
        if trend := _trend(old, now):
            changes.append(Change(trend, now.backend, now.case, old.status if old else None, now.status))
        keeps_its_verdict = report.gated and (trend != Trend.WORSE or item.verdict == Verdict.REGRESSION)
        judged.append(item if keeps_its_verdict else _judge(old, now, trend))
        unmeasured += old is not None and old.status == now.status and (old.flaws is None) != (now.flaws is None)
    skipped = {*report.scope.left_out, *report.scope.other_shards}
    gone = [(key, old) for key, old in before.items() if key[1] not in skipped]
    changes += [Change(Trend.GONE, *key, old.status, None) for key, old in gone]
    remarks = [*report.remarks, *(f"In the earlier run: {remark}" for remark in earlier.remarks)]
    if not_run := len(before) - len(gone):
        remarks.append(f"This run left out {counted(not_run, 'result')} of the earlier one.")
    if unmeasured:
        remarks.append(f"One run did not measure {counted(unmeasured, 'wrong result')}, which may have grown worse.")
    changes.sort(key=lambda change: list(Trend).index(change.trend))
    return dataclasses.replace(report, judged=judged, gated=True, changes=changes, remarks=remarks)


def _paired_backends(earlier: Report, report: Report) -> dict[str, str]:
    """Today's name for each earlier backend. A lone one may be renamed, as when its path holds its version."""
    is_lone = len(earlier.versions) == len(report.versions) == 1
    return dict(zip(earlier.versions, report.versions if is_lone else earlier.versions, strict=True))


def _trend(old: Result | None, now: Result) -> Trend | None:
    if old is None:
        return Trend.ADDED
    if old.status != now.status:
        return Trend.BETTER if _RANKS[now.status] < _RANKS[old.status] else Trend.WORSE
    return Trend.WORSE if worsening(old.flaws, now.flaws) else Trend.BETTER if worsening(now.flaws, old.flaws) else None


def _judge(old: Result | None, now: Result, trend: Trend | None) -> Judged:
    if old is None:
        if now.status == Status.PASS:
            return Judged(now, Verdict.FINE)
        return Judged(now, Verdict.KNOWN, Known(frozenset(), "The earlier run lacks this case."))
    known = None if old.status == Status.PASS else Known(frozenset([old.status]), "It failed in the earlier run.")
    if trend == Trend.WORSE:
        return Judged(now, Verdict.REGRESSION, known, worsening(old.flaws, now.flaws))
    return Judged(
        now, Verdict.KNOWN if now.status != Status.PASS else Verdict.NEW_PASS if known else Verdict.FINE, known
    )
