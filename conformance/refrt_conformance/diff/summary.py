"""Puts diagnoses into words and JSON."""

from collections.abc import Iterator, Sequence
from typing import Any

from refrt.errors import listed
from refrt.model import graphs
from refrt_conformance.arbiter.bounds import EMPTY_BOUND
from refrt_conformance.diff.findings import Diagnosis, Diff, Finding, Record, Verdict
from refrt_conformance.diff.labels import label, node_labels
from refrt_conformance.results import one_line

_MAX_NODES = 12
_MAX_DETAIL_LENGTH = 400
_LANES_TO_REPORT = 1  # So that the report has an allowance even if no verdict needed one.


def output_errors(diff: Diff) -> list[dict[str, Any]]:
    """For each output, each backend's relative L2 error against the float64 run, and what rounding can do."""
    envelope = diff.arbiter.envelopes(diff.diagnoses[-1].standard)[0]
    envelope.widen(_LANES_TO_REPORT)
    errors = {
        diagnosis.backend: dict(enumerate(envelope.errors(observation.outputs[0]) if observation.outputs else ()))
        for diagnosis, observation in zip(diff.diagnoses, diff.observations, strict=True)
    }
    undecided = {name for diagnosis in diff.diagnoses for name in diagnosis.record.undecided}
    return [
        {
            "name": name,
            "errors": {backend: own.get(i) for backend, own in errors.items()},
            "allowed": spread,
            "decisive": name not in undecided and spread < EMPTY_BOUND,
        }
        for i, (name, spread) in enumerate(zip(diff.arbiter.program.output_names, envelope.spreads(), strict=True))
    ]


def diff_as_json(diff: Diff) -> dict[str, Any]:
    overflow = diff.overflow
    return {
        "verdict": str(diff.verdict),
        "guilty": [diagnosis.backend for diagnosis in diff.diagnoses if diagnosis.verdict == Verdict.FAULT],
        "precision": str(diff.diagnoses[0].standard.precision),
        "flaws": list(diff.flaws),
        "overflow": overflow and {**label(overflow.node).as_json(), "kind": overflow.kind, "outputs": overflow.outputs},
        "outputs": output_errors(diff),
        "backends": [diagnosis_as_json(diagnosis) for diagnosis in diff.diagnoses],
    }


def diagnosis_as_json(diagnosis: Diagnosis) -> dict[str, Any]:
    record = diagnosis.record
    report: dict[str, Any] = {
        "name": diagnosis.backend,
        "verdict": str(diagnosis.verdict),
        "open": [{**label(node).as_json(), "question": q.text} for node, q in diagnosis.questions.items()],
        "judged": {"nodes": record.nodes, "stretches": record.stretches},
        "unjudged": [{**node.as_json(), "reason": reason} for node, reason in record.unjudged.items()],
        "unfused": [node.as_json() for node in record.unfused],
        "closest": record.closest and {**record.closest[1].as_json(), "share": record.closest[0]},
        "accumulates_in": (16 if record.narrow_sums else 32) if record.half_sums else None,
    }
    if diagnosis.fault is not None and diagnosis.finding is not None:
        report |= {
            "fault": str(diagnosis.fault.kind),
            "detail": diagnosis.fault.detail,
            "nodes": [node.as_json() for node in node_labels(diagnosis.finding.arbiter)],
            "shrunk": diagnosis.finding.is_shrunk,
            "optimizers": diagnosis.optimizers or diagnosis.finding.optimizers,
            "explained_by": diagnosis.precision and str(diagnosis.precision),
        }
    return report


def explain_model(diff: Diff) -> Iterator[str]:
    """What is wrong with the model itself, as lines for people."""
    if diff.flaws:
        yield "The model is invalid:" if diff.is_invalid else "The model breaks the spec, though both backends run it:"
        yield from _first([f"{flaw.rstrip('.')}." for flaw in diff.flaws])
    if diff.overflow is not None:
        yield f"The model goes wrong by itself: {diff.overflow}."
        is_range = diff.overflow.kind == "overflow"
        yield "  Keep that node in a wider type." if is_range else "  Check that the inputs lie in its domain."


def explain(diagnosis: Diagnosis) -> Iterator[str]:
    """A diagnosis as lines for people."""
    name = one_line(diagnosis.backend)
    if diagnosis.verdict == Verdict.INVALID:
        yield f"{name} is not judged, since it owes no answer to an invalid model."
        yield from [f"  {one_line(diagnosis.fault.detail, _MAX_DETAIL_LENGTH)}"] if diagnosis.fault else ()
        return
    if diagnosis.fault is not None and diagnosis.finding is not None:
        yield f"{name} is at fault: {diagnosis.fault.kind}."
        yield f"  {one_line(diagnosis.fault.detail, _MAX_DETAIL_LENGTH)}"
        yield from (f"  {line}" for line in _explain_finding(diagnosis, diagnosis.finding))
        return
    unjudged = diagnosis.record.unjudged if diagnosis.verdict.gravity >= Verdict.INCOMPLETE.gravity else {}
    if unjudged:
        yield f"{name} could not be judged on {_counted(len(unjudged), 'node')}, and shows no fault elsewhere:"
        yield from _first([f"{node.description}: {reason}" for node, reason in unjudged.items()])
    if diagnosis.questions:
        yield f"{name} differs {'also' if unjudged else 'only'} where the spec leaves the result open:"
        yield from _first([f"{graphs.describe_node(node)}: {q.text}" for node, q in diagnosis.questions.items()])
    if not (unjudged or diagnosis.questions):
        is_spoiled = diagnosis.verdict == Verdict.OVERFLOW
        yield f"{name} is not the cause." if is_spoiled else f"{name} is right, to within rounding."
    yield from (f"  {line}" for line in _explain_record(diagnosis.record, bool(diagnosis.questions)))


def _explain_record(record: Record, is_open: bool) -> Iterator[str]:
    line = f"{_counted(record.nodes, 'node')} alone and {_counted(record.stretches, 'stretch')} were judged."
    if record.closest and record.closest[0]:
        line += f" No node used more than {record.closest[0]:.0%} of its bound."
    yield line
    if record.undecided and not is_open:
        yield f"The verdict rests on those, since rounding decides much of {listed(record.undecided)} in a whole run."
    if record.unfused:
        pairs = _counted(len(record.unfused), "pair")
        yield f"It would not run {pairs} of neighbours, so only the whole run saw how those fuse."
    if record.narrow_sums:
        first, share = record.narrow_sums[0].description, f"{len(record.narrow_sums):,} of {record.half_sums:,}"
        yield f"It accumulates 16-bit sums in 16 bits, in {share} nodes. The first is {first}."
    elif record.half_sums:
        yield "It accumulates 16-bit sums in 32 bits."


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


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
    if precision := diagnosis.precision:
        count = diagnosis.record.wrong_nodes
        errors = f"the errors of all {count:,} wrong nodes" if count > 1 else "this error"
        yield f"Computing in {precision} would explain {errors}. If that is meant, add --precision {precision}."


def _first(lines: Sequence[str]) -> Iterator[str]:
    yield from (f"  {line}" for line in lines[:_MAX_NODES])
    if len(lines) > _MAX_NODES:
        yield f"  and {len(lines) - _MAX_NODES:,} more"


def _switched_off(optimizers: Sequence[str]) -> str:
    return f"these optimizers off: {', '.join(optimizers)}" if optimizers else "all optimization off"
