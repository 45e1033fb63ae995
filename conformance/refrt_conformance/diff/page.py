"""Puts diagnoses on a page, with each node's error as a share of its bound."""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from refrt.errors import quoted
from refrt.model import graphs
from refrt_conformance.diff import summary
from refrt_conformance.diff.findings import Diff, Verdict
from refrt_conformance.diff.labels import node_labels
from refrt_conformance.reports.plot import Entry, Page, Plot, Point, Tone

_VERDICTS: dict[Verdict, tuple[Tone, str]] = {
    Verdict.ROUNDING: ("good", "The backends differ by rounding at most."),
    Verdict.OPEN: ("good", "The backends differ only where the spec leaves the result open."),
    Verdict.INCOMPLETE: ("doubtful", "Some nodes could not be judged."),
    Verdict.OVERFLOW: ("bad", "The model goes wrong by itself."),
    Verdict.FAULT: ("bad", "A backend does not compute what the model says."),
    Verdict.INVALID: ("bad", "The model breaks the spec."),
}
_EXPLANATION = (
    "Each node ran alone, on the inputs of the literal run. Rounding explains a share up to 1, and a correctly rounded "
    "result counts as 0. A node has no point if the backend did not run it alone, or if a fault had already been found."
)


def of_diff(diff: Diff, model: str) -> Page:
    entries = [
        entry
        for diagnosis in diff.diagnoses
        for entry in _entries(diagnosis.verdict, _VERDICTS[diagnosis.verdict][0], summary.explain(diagnosis))
    ]
    entries += _entries("model", "bad" if diff.is_invalid or diff.overflow else "doubtful", summary.explain_model(diff))
    entries.append(Entry("outputs", "neutral", "Relative L2 error against the float64 run:", list(_outputs(diff))))
    marks, backends = _marks(diff), [diagnosis.backend for diagnosis in diff.diagnoses]
    points = [
        Point(
            graphs.node_name(node),
            graphs.operator_name(node),
            [diagnosis.record.shares.get(node) for diagnosis in diff.diagnoses],
            marks.get(node, ""),
        )
        for node in diff.arbiter.program.graph.all_nodes()
    ]
    plot = Plot("Each node's error, as a share of its bound", _EXPLANATION, backends, points, {"bound": 1})
    tone, meaning = _VERDICTS[diff.verdict]
    return Page("diff", model, f"Verdict: {diff.verdict}. {meaning}", tone, entries, [plot])


def _entries(label: str, tone: Tone, lines: Iterable[str]) -> list[Entry]:
    """An indented line belongs to the one above."""
    groups: list[list[str]] = []
    for line in lines:
        if line.startswith(" "):
            groups[-1].append(line[2:])
        else:
            groups.append([line])
    return [Entry(label, tone, text, details) for text, *details in groups]


def _outputs(diff: Diff) -> Iterator[str]:
    for row in summary.output_errors(diff):
        errors = ", ".join(f"{name} {error:.1e}" for name, error in row["errors"].items() if error is not None)
        allowed = f"{row['allowed']:.1e}" if row["decisive"] else "too much to tell"
        yield f"{quoted(row['name'])}: {errors or 'no result'}; rounding allows {allowed}"


def _marks(diff: Diff) -> dict[ir.Node, str]:
    """A fault that takes several nodes, as in a fusion, marks them all."""
    marks = {} if diff.overflow is None else {diff.overflow.node: diff.overflow.kind}
    nodes = list(diff.arbiter.program.graph.all_nodes())
    for diagnosis in diff.diagnoses:
        if diagnosis.finding is not None:
            wrong = [node for node, share in diagnosis.record.shares.items() if share > 1]
            names = {label.name for label in node_labels(diagnosis.finding.arbiter)}
            marks |= dict.fromkeys(wrong[:1] or [node for node in nodes if graphs.node_name(node) in names], "guilty")
    return marks
