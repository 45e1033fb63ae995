"""The reports for CI systems: JUnit XML, and Markdown for a job's summary."""

from collections.abc import Sequence
from xml.etree import ElementTree

from refrt_conformance.reports.markup import code, escaped, junit_document, row
from refrt_conformance.reports.report import Report, Trend
from refrt_conformance.results import Status, one_line, printable
from refrt_conformance.verdicts import Judged, Verdict

_MAX_ROWS = 100  # A summary on GitHub may not exceed 1 MiB.


def junit(report: Report) -> str:
    """A regression is a failure, or an error if there was no answer; known and declined cases are skipped."""
    root = ElementTree.Element("testsuites", name=printable(report.scope.suite), time=f"{report.seconds:.3f}")
    gone = report.with_trend(Trend.GONE)
    for backend in dict.fromkeys([*report.versions, *(change.backend for change in gone)]):
        suite = ElementTree.SubElement(root, "testsuite", name=printable(backend))
        suite.extend(_test_case(item, report.fails(item)) for item in report.judged if item.result.backend == backend)
        for name in (change.case for change in gone if change.backend == backend):
            lost = ElementTree.SubElement(suite, "testcase", classname=printable(backend), name=printable(name))
            ElementTree.SubElement(lost, "failure", type=str(Trend.GONE), message="only the earlier run has it")
    return junit_document(root)


def _test_case(item: Judged, fails: bool) -> ElementTree.Element:
    result = item.result
    element = ElementTree.Element(
        "testcase", classname=printable(result.backend), name=printable(result.case), time=f"{result.seconds:.3f}"
    )
    if fails:
        tag = "error" if result.status in (Status.ERROR, Status.CRASH, Status.TIMEOUT) else "failure"
        message = f"{item.summary}: {one_line(item.detail) or item.verdict}"
        ElementTree.SubElement(element, tag, type=str(result.status), message=message).text = item.detail
    elif result.status != Status.PASS:
        reason = item.known.reason if item.known else result.detail
        ElementTree.SubElement(element, "skipped", message=f"{result.status}: {one_line(reason, 400)}")
    return element


def markdown(report: Report) -> str:
    header, *rows = report.table()
    lines = ["## Conformance", "", escaped(report.headline()), ""]
    lines += [row(["", *map(code, header[1:])]), row(["---", *["--:"] * (len(header) - 1)]), *map(row, rows)]
    lines += [line for note in report.notes() for line in ("", code(note))]
    for title, verdict in (f"{report.finding.capitalize()}s", Verdict.REGRESSION), ("New passes", Verdict.NEW_PASS):
        items = report.with_verdict(verdict)
        cases = [(item.result.backend, item.result.case, item.summary, item.detail) for item in items]
        lines += _section(title, "Result", cases)
    changes = [(change.backend, change.case, change.trend, change.summary) for change in report.changes or ()]
    return "\n".join(lines + _section("Changes", "Change", changes)) + "\n"


def _section(title: str, heading: str, rows: Sequence[tuple[str, str, str, str]]) -> list[str]:
    """A row is a backend, a case, some words of ours under `heading`, and a detail."""
    if not rows:
        return []
    lines = ["", f"### {title}", "", row(["Backend", "Case", heading, "Detail"]), row(["---"] * 4)]
    lines += [row([code(name), code(case), words, code(detail)]) for name, case, words, detail in rows[:_MAX_ROWS]]
    return lines + (["", f"And {len(rows) - _MAX_ROWS:,} more."] if len(rows) > _MAX_ROWS else [])
