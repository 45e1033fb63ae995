"""Puts diagnoses into words and JSON."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from refrt.errors import quoted
from refrt.model import graphs
from refrt.tflite.reader import read_model
from refrt_conformance.arbiter.trial import Arbiter
from refrt_conformance.backends.base import as_bytes
from refrt_conformance.diff.findings import Diagnosis, Diff, Finding, Verdict
from refrt_conformance.results import one_line

_MAX_NODES = 12
_MAX_DETAIL_LENGTH = 400


class _Label(NamedTuple):
    name: str
    operator: str
    description: str

    def as_json(self) -> dict[str, str]:
        return {"name": self.name, "operator": self.operator}


def node_labels(arbiter: Arbiter) -> list[_Label]:
    """The nodes of a trial's model. TFLite's operators have no names, so they go by that of their first output."""
    if not arbiter.trial.is_tflite:
        return [_label(node) for node in arbiter.program.graph]
    main, labels = read_model(as_bytes(arbiter.trial.model)).subgraphs[0], []
    for operator in main.operators:
        name = main.tensors[operator.outputs[0]].name if operator.outputs else ""
        labels.append(_Label(name, operator.name, f"node {quoted(name)} ({one_line(operator.name)})"))
    return labels


def _label(node: ir.Node) -> _Label:
    return _Label(graphs.node_name(node), graphs.operator_name(node), graphs.describe_node(node))


def output_errors(diff: Diff) -> list[dict[str, Any]]:
    """For each output, each backend's relative L2 error against the float64 run, and what rounding can do."""
    envelope = diff.arbiter.envelopes[0]
    errors = {
        diagnosis.backend: dict(enumerate(envelope.errors(observation.outputs[0]) if observation.outputs else ()))
        for diagnosis, observation in zip(diff.diagnoses, diff.observations, strict=True)
    }
    return [
        {"name": name, "errors": {backend: own.get(i) for backend, own in errors.items()}, "allowed": spread}
        for i, (name, spread) in enumerate(zip(diff.arbiter.program.output_names, envelope.spreads(), strict=True))
    ]


def diff_as_json(diff: Diff) -> dict[str, Any]:
    return {
        "verdict": str(diff.verdict),
        "guilty": [diagnosis.backend for diagnosis in diff.diagnoses if diagnosis.verdict == Verdict.FAULT],
        "outputs": output_errors(diff),
        "backends": [diagnosis_as_json(diagnosis) for diagnosis in diff.diagnoses],
    }


def diagnosis_as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    report: dict[str, Any] = {"name": diagnosis.backend, "verdict": str(diagnosis.verdict)}
    report["open"] = [{**_label(node).as_json(), "question": q.text} for node, q in diagnosis.questions.items()]
    if diagnosis.fault is not None and diagnosis.finding is not None:
        report |= {
            "fault": str(diagnosis.fault.kind),
            "detail": diagnosis.fault.detail,
            "nodes": [label.as_json() for label in node_labels(diagnosis.finding.arbiter)],
            "shrunk": diagnosis.finding.is_shrunk,
            "optimizers": diagnosis.optimizers or diagnosis.finding.optimizers,
        }
    return report


def explain(diagnosis: Diagnosis) -> Iterator[str]:
    """A diagnosis as lines for people."""
    name = one_line(diagnosis.backend)
    if diagnosis.fault is not None and diagnosis.finding is not None:
        yield f"{name} is at fault: {diagnosis.fault.kind}."
        yield f"  {one_line(diagnosis.fault.detail, _MAX_DETAIL_LENGTH)}"
        yield from (f"  {line}" for line in _explain_finding(diagnosis, diagnosis.finding))
    elif diagnosis.questions:
        yield f"{name} differs only where the spec leaves the result open:"
        yield from _first([f"{graphs.describe_node(node)}: {q.text}" for node, q in diagnosis.questions.items()])
    else:
        yield f"{name} is right, to within rounding."


def _explain_finding(diagnosis: Diagnosis, finding: Finding) -> Iterator[str]:
    nodes = node_labels(finding.arbiter)
    if len(nodes) == 1:
        yield "The first guilty node, run alone:"
    elif finding.is_shrunk:
        yield f"It takes these {len(nodes):,} nodes:"
    else:
        yield f"It lies among these {len(nodes):,} nodes. Time ran out, or no part of the model shows it:"
    yield from _first([node.description for node in nodes])
    if finding.fault != diagnosis.fault:
        yield f"There, {one_line(finding.fault.detail, _MAX_DETAIL_LENGTH)}"
    if finding.optimizers is not None and finding.optimizers != diagnosis.optimizers:
        yield f"These nodes are right with {_switched_off(finding.optimizers)}."
    if diagnosis.optimizers is not None:
        yield f"The model is right with {_switched_off(diagnosis.optimizers)}."


def _first(lines: Sequence[str]) -> Iterator[str]:
    yield from (f"  {line}" for line in lines[:_MAX_NODES])
    if len(lines) > _MAX_NODES:
        yield f"  and {len(lines) - _MAX_NODES:,} more"


def _switched_off(optimizers: Sequence[str]) -> str:
    return f"these optimizers off: {', '.join(optimizers)}" if optimizers else "all optimization off"
