"""Puts a report into words and JSON."""

import collections
from collections.abc import Iterator
from typing import Any

from refrt_conformance.check.findings import Finding, Report, Severity


def as_json(report: Report) -> dict[str, Any]:
    return {
        "verdict": report.verdict,
        "data_sets": len(report.runs),
        "findings": [vars(finding) for finding in report.findings],
        "unchecked": report.unchecked,
        "axes": [
            {"axis": axis, "works": _sizes(tried, True), "fails": _sizes(tried, False)}
            for axis, tried in report.tried_sizes.items()
        ],
    }


def _sizes(tried: dict[int, bool], works: bool) -> list[int]:
    return [size for size in tried if tried[size] == works]


def groups(report: Report) -> list[list[Finding]]:
    """The findings that share a remedy, the gravest first."""
    found = collections.defaultdict(list)
    for finding in report.findings:
        found[finding.severity, finding.kind, finding.remedy].append(finding)
    return list(found.values())


def free_axes(report: Report) -> Iterator[str]:
    for axis, tried in report.tried_sizes.items():
        if all(tried.values()):
            yield f"{axis} works at each size that was tried: {', '.join(map(str, tried))}."


def headline(report: Report) -> str:
    if report.verdict == "incomplete":
        return "The check is incomplete, since the model did not run."
    counts = {severity: report.count(severity) for severity in Severity}
    parts = [f"{n or 'No':} {name}{'s' * (n != 1)}" for name, n in counts.items() if n or name == Severity.ERROR]
    where = f" on {len(report.runs)} data sets" if len(report.runs) > 1 else ""
    return f"{', '.join(parts)}{where}.{' Not everything could be checked.' if report.unchecked else ''}"
