"""The report for a terminal."""

import collections
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from refrt_conformance.reports.report import Report, Trend
from refrt_conformance.results import one_line
from refrt_conformance.verdicts import Judged, Verdict

_MAX_LINES = 20


def show(report: Report, console: Console, verbose: bool) -> None:
    most = None if verbose else _MAX_LINES
    _show_cases(f"{report.finding.capitalize()}s", report.with_verdict(Verdict.REGRESSION), "red", console, most)
    advice = " (record them with --update)" if report.changes is None else ""
    _show_cases(f"New passes{advice}", report.with_verdict(Verdict.NEW_PASS), "green", console, most)
    _show_changes(report, console, most)
    _show_omitted(report, console, verbose)
    header, *rows = report.table()
    table = Table(box=box.SIMPLE_HEAD)
    for position, title in enumerate(header):
        table.add_column(Text(title), justify="right" if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)
    for note in report.notes():
        console.print(Text(one_line(note, 400), "yellow"), soft_wrap=True)
    color = "red" if report.failed or report.untested else "green"
    console.print(Text(f"{one_line(report.headline(), 400)} ({report.seconds:.0f} s)", color), soft_wrap=True)


def _show_cases(title: str, items: Sequence[Judged], color: str, console: Console, most: int | None) -> None:
    for backend in dict.fromkeys(item.result.backend for item in items):
        own = [item for item in items if item.result.backend == backend]
        lines = []
        for item in own:
            detail = one_line(item.detail, 2000 if most is None else 200)
            lines.append(Text.assemble((item.summary, color), f"  {one_line(item.result.case)}  ", (detail, "dim")))
        _show_list(f"{title} on {one_line(backend)}", lines, console, most)


def _show_changes(report: Report, console: Console, most: int | None) -> None:
    lists = collections.defaultdict(list)
    for change in report.changes or ():
        color = "red" if change.trend in (Trend.WORSE, Trend.GONE) else "green"
        title = f"{change.trend.capitalize()} on {one_line(change.backend)}"
        lists[title].append(Text.assemble((change.summary, color), f"  {one_line(change.case)}"))
    for title, lines in lists.items():
        _show_list(title, lines, console, most)


def _show_list(title: str, lines: Sequence[Text], console: Console, most: int | None) -> None:
    console.print(Text(f"{title}:", "bold"), soft_wrap=True)
    for line in lines[:most]:
        line.rstrip()
        console.print(Text("  ") + line, soft_wrap=True)
    if most is not None and len(lines) > most:
        console.print(f"  and {len(lines) - most:,} more; --verbose lists them all")


def _show_omitted(report: Report, console: Console, verbose: bool) -> None:
    by_reason = collections.defaultdict(list)
    for name, reason in report.scope.omitted.items():
        by_reason[reason].append(name)
    if by_reason:
        console.print(Text(f"Without a case: {len(report.scope.omitted):,}", "bold"))
    for reason, names in sorted(by_reason.items(), key=lambda pair: -len(pair[1])):
        console.print(f"  {len(names):5,}  {one_line(reason, 400)}", soft_wrap=True)
        for name in names if verbose else ():
            console.print(f"           {one_line(name)}", soft_wrap=True)
