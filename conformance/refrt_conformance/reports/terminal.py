"""The report for a terminal."""

import collections
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from refrt_conformance.expectations import Judged, Verdict
from refrt_conformance.reports.report import Report, change
from refrt_conformance.results import one_line

_MAX_LINES = 20


def show(report: Report, console: Console, verbose: bool) -> None:
    most = None if verbose else _MAX_LINES
    _show_cases(f"{report.finding.capitalize()}s", report.with_verdict(Verdict.REGRESSION), "red", console, most)
    _show_cases("New passes (record them with --update)", report.with_verdict(Verdict.NEW_PASS), "green", console, most)
    _show_omitted(report, console, verbose)
    header, *rows = report.table()
    table = Table(box=box.SIMPLE_HEAD)
    for position, title in enumerate(header):
        table.add_column(Text(title), justify="right" if position else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console.print(table)
    failed = bool(report.with_verdict(Verdict.REGRESSION))
    console.print(Text(f"{one_line(report.headline(), 400)} ({report.seconds:.0f} s)", "red" if failed else "green"))


def _show_cases(title: str, items: Sequence[Judged], color: str, console: Console, most: int | None) -> None:
    for backend in dict.fromkeys(item.result.backend for item in items):
        own = [item for item in items if item.result.backend == backend]
        console.print(Text(f"{title} on {one_line(backend)}:", "bold"))
        for item in own[:most]:
            detail = one_line(item.result.detail, 2000 if most is None else 200)
            line = Text.assemble("  ", (change(item), color), f"  {one_line(item.result.case)}  ", (detail, "dim"))
            console.print(line, soft_wrap=True)
        if most is not None and len(own) > most:
            console.print(f"  and {len(own) - most:,} more; --verbose lists them all")


def _show_omitted(report: Report, console: Console, verbose: bool) -> None:
    by_reason = collections.defaultdict(list)
    for name, reason in report.suite.omitted.items():
        by_reason[reason].append(name)
    if by_reason:
        console.print(Text(f"Without a case: {len(report.suite.omitted):,}", "bold"))
    for reason, names in sorted(by_reason.items(), key=lambda pair: -len(pair[1])):
        console.print(f"  {len(names):5,}  {one_line(reason, 400)}", soft_wrap=True)
        for name in names if verbose else ():
            console.print(f"           {one_line(name)}", soft_wrap=True)
