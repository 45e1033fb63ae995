"""What `refrt bench` prints."""

from rich.console import Console

from refrt.cli.output import duration, plain, plain_lines, remark, table
from refrt_conformance.bench.checks import Check, Measure, Verdict
from refrt_conformance.bench.gate import Outcome
from refrt_conformance.bench.report import PERCENTILES, Report, describe

_STYLES = {Verdict.FAIL: "red", Verdict.ERROR: "red", Verdict.UNDECIDED: "yellow", Verdict.PASS: "green"}
_TIMES = ["median", *(f"p{percent}" for percent in PERCENTILES), "load", "first_run"]


def show(report: Report, out: Console) -> None:
    out.print(plain(report.setting()), soft_wrap=True)
    for outcome in report.outcomes:
        out.print(f"\n{plain(outcome.name)}", style="bold", soft_wrap=True)
        if len(report.outcomes) == 1 and outcome.inputs:
            out.print(table("Inputs", ["name", "type"], outcome.inputs.items()))
        if outcome.timings:
            _show_times(outcome, out)
        for check in outcome.checks:
            _show_check(outcome, check, out)
    for note in report.notes():
        out.print(plain(note), style="yellow", soft_wrap=True)
    if report.verdict != Verdict.UNGATED:
        out.print(f"\n{report.headline()}", style=f"bold {_STYLES[report.verdict]}", soft_wrap=True)


def _show_times(outcome: Outcome, out: Console) -> None:
    rows = [
        (
            f"{row['name']} {row['version']}",
            *(duration(row[key]) for key in _TIMES),
            f"{row['runs']:,}",
            "" if row["peak_memory"] is None else f"{row['peak_memory'] / 1e6:,.0f} MB",
        )
        for row in map(describe, outcome.timings)
    ]
    out.print(table("Times", ["engine", *(">" + key.replace("_", " ") for key in _TIMES), ">runs", ">memory"], rows))


def _show_check(outcome: Outcome, check: Check, out: Console) -> None:
    if check.measure == Measure.RUN:
        remark(f"{plain(outcome.name)} was not measured: {check.detail}")
        return
    verdict = "" if check.verdict == Verdict.UNGATED else f", {check.verdict}"
    label = f"{check.measure.capitalize()} against {plain(check.against or 'the case')}{verdict}"
    out.print(f"{label}: {plain_lines(check.detail)}", style=_STYLES.get(check.verdict), soft_wrap=True)
