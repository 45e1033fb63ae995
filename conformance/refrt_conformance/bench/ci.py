"""The gate's reports for CI systems and browsers: JUnit XML, Markdown, and a page that plots the intervals."""

from xml.etree import ElementTree

from refrt_conformance.bench.checks import Check, Measure, Verdict
from refrt_conformance.bench.report import Report
from refrt_conformance.reports import markup
from refrt_conformance.reports.html import assemble
from refrt_conformance.results import one_line, printable

_TAGS = {Verdict.FAIL: "failure", Verdict.ERROR: "error", Verdict.UNDECIDED: "skipped", Verdict.UNGATED: "skipped"}
_MAX_ROWS = 300  # A summary on GitHub may not exceed 1 MiB.


def junit(report: Report) -> str:
    """A suite for each model, and a test for each check. Only a pass reads as one."""
    root = ElementTree.Element("testsuites", name="refrt bench", time=f"{report.seconds:.3f}")
    for outcome in report.outcomes:
        suite = ElementTree.SubElement(root, "testsuite", name=printable(outcome.name))
        for check in outcome.checks or [Check(Measure.TIME, None, Verdict.UNGATED, "No engine was compared.")]:
            name = f"{check.measure} against {check.against}" if check.against else check.measure
            test = ElementTree.SubElement(suite, "testcase", classname=printable(outcome.name), name=printable(name))
            if check.verdict in _TAGS:
                ElementTree.SubElement(
                    test, _TAGS[check.verdict], message=f"{check.verdict}: {one_line(check.detail, 400)}"
                )
            ElementTree.SubElement(test, "system-out").text = check.detail
    return markup.junit_document(root)


def markdown(report: Report) -> str:
    """The gravest checks come first."""
    rows = sorted(report.rows(), key=lambda row: list(Verdict).index(row[1].verdict))
    lines = ["## Speed and memory", ""]
    for paragraph in (report.headline(), report.setting(), *report.notes()):
        lines += [markup.escaped(paragraph), ""]
    lines += [markup.row(["Verdict", "Model", "Against", "Measure", "Detail"]), markup.row(["---"] * 5)]
    for outcome, check in rows[:_MAX_ROWS]:
        verdict = check.verdict if check.verdict in (Verdict.PASS, Verdict.UNGATED) else f"**{check.verdict}**"
        detail = check.detail if check.ratios else markup.code(check.detail)
        lines.append(
            markup.row([verdict, markup.code(outcome.name), markup.code(check.against or ""), check.measure, detail])
        )
    lines += ["", f"And {len(rows) - _MAX_ROWS:,} more."] * (len(rows) > _MAX_ROWS)
    return "\n".join(lines) + "\n"


def page(report: Report) -> str:
    content = {key: value for key, value in report.as_json().items() if key != "comparisons"}  # It may hold NaN.
    return assemble("bench", {**content, "headline": report.headline(), "setting": report.setting()})
