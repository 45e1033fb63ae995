"""The reports for CI systems: JUnit XML, and Markdown for a job's summary."""

import re
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree

from refrt_conformance.expectations import Judged, Verdict
from refrt_conformance.reports.report import Report, change
from refrt_conformance.results import Status, one_line, printable

_MAX_ROWS = 100  # A summary on GitHub may not exceed 1 MiB.


def junit(report: Report) -> str:
    """A regression is a failure, or an error if there was no answer; known and declined cases are skipped."""
    root = ElementTree.Element("testsuites", name=printable(report.suite.name), time=f"{report.seconds:.3f}")
    for backend in report.versions:
        suite = ElementTree.SubElement(root, "testsuite", name=printable(backend))
        suite.extend(_test_case(item) for item in report.judged if item.result.backend == backend)
        for attribute, tag in {"failures": "failure", "errors": "error", "skipped": "skipped"}.items():
            suite.set(attribute, str(len(suite.findall(f"testcase/{tag}"))))
        suite.set("tests", str(len(suite)))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True).decode() + "\n"  # type: ignore[no-any-return]


def _test_case(item: Judged) -> ElementTree.Element:
    result = item.result
    element = ElementTree.Element(
        "testcase", classname=printable(result.backend), name=printable(result.case), time=f"{result.seconds:.3f}"
    )
    if item.verdict == Verdict.REGRESSION:
        tag = "error" if result.status in (Status.ERROR, Status.CRASH, Status.TIMEOUT) else "failure"
        message = f"{change(item)}: {one_line(result.detail)}"
        ElementTree.SubElement(element, tag, type=str(result.status), message=message).text = result.detail
    elif result.status != Status.PASS:
        reason = item.known.reason if item.known else result.detail
        ElementTree.SubElement(element, "skipped", message=f"{result.status}: {one_line(reason, 400)}")
    return element


def markdown(report: Report) -> str:
    header, *rows = report.table()
    lines = ["## Conformance", "", _escaped(report.headline()), ""]
    lines += [_row(["", *map(_code, header[1:])]), _row(["---", *["--:"] * (len(header) - 1)]), *map(_row, rows)]
    lines += _section(f"{report.finding.capitalize()}s", report.with_verdict(Verdict.REGRESSION))
    lines += _section("New passes", report.with_verdict(Verdict.NEW_PASS))
    return "\n".join(lines) + "\n"


def _section(title: str, items: Sequence[Judged]) -> list[str]:
    if not items:
        return []
    lines = ["", f"### {title}", "", _row(["Backend", "Case", "Result", "Detail"]), _row(["---"] * 4)]
    for item in items[:_MAX_ROWS]:
        lines.append(
            _row([_code(item.result.backend), _code(item.result.case), change(item), _code(item.result.detail)])
        )
    return lines + (["", f"And {len(items) - _MAX_ROWS:,} more."] if len(items) > _MAX_ROWS else [])


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _code(text: str) -> str:
    """A code span, in which nothing becomes a link, a mention or a tag, and which cannot end its table cell."""
    line = one_line(text, 300).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if line else ""


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]()<>&!#|~@$]", r"\\\g<0>", one_line(text, 400))
