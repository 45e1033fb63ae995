"""Puts a report on a page, with each node's rounding error and its room in float16."""

import contextlib
import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from refrt.errors import RefrtError
from refrt.model import graphs
from refrt.values.arrays import Value
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.program import Compute
from refrt_conformance.check import float16, summary
from refrt_conformance.check.findings import Kind, Report, Severity
from refrt_conformance.comparison import is_float
from refrt_conformance.distance import relative_error
from refrt_conformance.reports.plot import Entry, Page, Plot, Point, Tone

_TONES: dict[str, Tone] = {
    Severity.ERROR: "bad",
    Severity.WARNING: "doubtful",
    Severity.NOTE: "neutral",
    "errors": "bad",
    "incomplete": "doubtful",
    "sound": "good",
}
_MAX_ALIKE = 200


def of_check(report: Report, model: str) -> Page:
    entries = []
    for group in summary.groups(report):
        first, rest = group[0], [f"and {len(group) - _MAX_ALIKE:,} more"] * (len(group) > _MAX_ALIKE)
        text = "\n".join([*(finding.message for finding in group[:_MAX_ALIKE]), *rest])
        entries.append(Entry(first.severity, _TONES[first.severity], text, [first.remedy]))
    entries += [Entry("not checked", "doubtful", text) for text in report.unchecked]
    entries += [Entry("checked", "good", text) for text in summary.free_axes(report)]
    plots = list(_plots(report)) if report.runs else []
    return Page("check", model, summary.headline(report), _TONES[report.verdict], entries, plots)


def _plots(report: Report) -> Iterator[Plot]:
    nodes = list(report.runs[0].program.graph.all_nodes())
    grave = [finding for finding in reversed(report.findings) if finding.severity != Severity.NOTE]

    def points(values: Mapping[ir.Node, float], marks: Mapping[str | None, str]) -> list[Point]:
        named = ((node, graphs.node_name(node)) for node in nodes)
        return [Point(name, graphs.operator_name(n), [values.get(n)], marks.get(name, "")) for n, name in named]

    errors: dict[ir.Node, float] = {}
    for node, error in (pair for run in report.runs for pair in _errors(run)):
        errors[node] = float(np.maximum(errors.get(node, 0), error))
    yield Plot(
        "Error against float64",
        "The relative L2 error of each node's float results, with all that came before, in its worst data set.",
        ["error"],
        points(
            errors,
            {finding.node: f"{finding.kind} {finding.severity}" for finding in grave if finding.kind != Kind.FLOAT16},
        ),
    )
    yield Plot(
        "Room in float16",
        "The greatest finite magnitude in each node's float results. A node above the line would overflow.",
        ["magnitude"],
        points(report.peaks, {finding.node: "overflows" for finding in grave if finding.kind == Kind.FLOAT16}),
        {f"float16 ends at {float16.LARGEST:,.0f}": float16.LARGEST},
    )


def _errors(run: LiteralRun) -> list[tuple[ir.Node, float]]:
    """Of a node in a loop, the first iteration counts."""
    literal: dict[ir.Node, list[Value]] = {}
    errors = []

    def keep(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results = compute(*inputs)
        literal.setdefault(node, results)
        return results

    def measure(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results = run.exactly(node, compute, inputs)
        for got, exact in zip(literal.pop(node, ()), results, strict=False):
            if is_float(got) and got.shape == exact.shape:
                errors.append((node, math.nan if np.isnan(got).any() else relative_error(got, exact)))
        return results

    run.again(keep, double=False)
    with contextlib.suppress(RefrtError):  # A size has come out otherwise in float64. Later nodes get no point.
        run.again(measure)
    return errors
