"""Puts a comparison on a page, with the errors along the graph."""

from collections.abc import Iterator

from refrt.errors import listed, quoted
from refrt_conformance.compare.models import Comparison
from refrt_conformance.compare.saved import SavedComparison
from refrt_conformance.reports.plot import Entry, Page, Plot, Point, Tone

_EXPLANATION = (
    "A node's own error is what it adds when it is given the original's values. The accumulated error includes all "
    "that came before. The tolerance applies to the outputs."
)


def of_models(result: Comparison, subject: str) -> Page:
    entries = list(_entries(result))
    if result.outputs:
        errors = [f"{quoted(name)}: {error:.1e}" for name, error in result.outputs.items()]
        entries.append(Entry("outputs", "neutral", "Relative L2 error against the original:", errors))
    if keep := result.keep_float32:
        tried = f"A conversion that keeps these was tried, and is off by {result.keep_float32_error:.1e}."
        entries.append(Entry("advice", "neutral", f"Keep in float32: {listed(keep)}.", [tried]))
    marks = {result.first_non_finite.name: result.first_non_finite.kind} if result.first_non_finite else {}
    marks |= {} if result.culprit is None else {result.culprit: "does the harm"}
    points = [Point(n.name, n.operator, [n.own, n.accumulated], marks.get(n.name, "")) for n in result.nodes]
    limits = {} if result.is_held_to_rounding else {f"tolerance {result.tolerance:g}": result.tolerance}
    plot = Plot("Each node's relative L2 error", _EXPLANATION, ["own", "accumulated"], points, limits)
    limit = "rounding" if result.is_held_to_rounding else f"{result.tolerance:g}"
    verdict = f"The models agree to within {limit}." if result.agrees else "The models do not agree."
    return Page("compare", subject, verdict, "good" if result.agrees else "bad", entries, [plot])


def of_saved(result: SavedComparison, subject: str, tolerance: float | None) -> Page:
    points = [
        Point(row.node or row.value, f"saved as {quoted(row.saved)}", [row.error], "departs" * row.departs)
        for row in result.values
    ]
    limits = {} if tolerance is None else {f"tolerance {tolerance:g}": tolerance}
    explanation = "There is a point for each saved value that stands for one of the model's, in the graph's order."
    plot = Plot("The relative L2 error against the saved values", explanation, ["error"], points, limits)
    tone: Tone
    if result.agrees:
        tone, verdict = "good", f"The model agrees with the values that were compared, to within {result.held_to}."
    elif result.first_departure is not None:
        tone, verdict = "bad", "The model does not agree with the saved values."
    else:
        tone, verdict = "doubtful", "Only a part was compared, so there is no verdict."
    return Page("compare", subject, verdict, tone, list(_entries(result)), [plot])


def _entries(result: Comparison | SavedComparison) -> Iterator[Entry]:
    yield from (Entry(finding.kind, "bad", finding.message) for finding in result.findings)
    yield from (Entry("allowed", "doubtful", finding.message) for finding in result.allowed)
    yield from (Entry("note", "neutral", note) for note in result.notes)
