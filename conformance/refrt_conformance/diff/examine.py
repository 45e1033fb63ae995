"""Reaches a diagnosis of each backend's run of a model.

Each node is judged alone, then the whole model, and then its stretches. A backend's first fault ends its hearing.
"""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack

from refrt.errors import RefrtError, UnsupportedError, quoted
from refrt.model import graphs
from refrt_conformance.arbiter import validity
from refrt_conformance.arbiter.envelope import MAX_LANES
from refrt_conformance.arbiter.excuses import without_open_elements
from refrt_conformance.arbiter.open_questions import Openness
from refrt_conformance.arbiter.overflow import find_overflow
from refrt_conformance.arbiter.precision import STRICT, Standard
from refrt_conformance.arbiter.trial import Arbiter, FaultKind, Trial
from refrt_conformance.backends import opener, reads_tflite
from refrt_conformance.diff.findings import Diagnosis, Diff, Evidence, Finding, Verdict
from refrt_conformance.diff.hearing import Hearing, Progress, quietly
from refrt_conformance.diff.labels import node_labels
from refrt_conformance.diff.narrow import narrow
from refrt_conformance.diff.nodes import judge_nodes
from refrt_conformance.diff.pieces import Pieces, pieces_of
from refrt_conformance.diff.stretches import Stretches
from refrt_conformance.diff.tflite_pieces import TflitePieces
from refrt_conformance.diff.witness import Witness
from refrt_conformance.results import one_line
from refrt_conformance.workers import Crashed, TimedOut, Worker


def diff(
    trial: Trial,
    backends: Sequence[str],
    timeout: float,
    shrink_seconds: float,
    standard: Standard = STRICT,
    progress: Progress = quietly,
) -> Diff:
    for name in backends:
        if trial.is_tflite and not reads_tflite(name):
            raise UnsupportedError(f"{quoted(name)} reads no TFLite files.\nUse litert, or `refrt convert` the model.")
    progress("Running the model", 0, 1)
    arbiter = Arbiter(trial)
    contradictions = [] if trial.is_tflite else [flaw for run in arbiter.runs for flaw in validity.contradictions(run)]
    with ExitStack() as stack:
        witnesses = [Witness(stack.enter_context(Worker(timeout, setup=opener(b))), b, standard) for b in backends]
        flaws = contradictions or list(filter(None, [_complaint(witnesses[0], trial)]))
        hearings = [Hearing(witness, witness.observe(trial)) for witness in witnesses]
        for hearing in hearings:
            if hearing.observation.refused and not flaws:
                name, reason = quoted(hearing.witness.backend), one_line(hearing.observation.detail, 400)
                raise UnsupportedError(f"{name} does not run this model: {reason}\nChoose another backend.")
        hear(arbiter, [hearing for hearing in hearings if hearing.answered or not flaws], progress)
        diagnoses = []
        for done, hearing in enumerate(hearings):
            if hearing.evidence is not None:
                progress("Narrowing the fault down", done, len(hearings))
            diagnoses.append((_diagnose_on_flawed if flaws else diagnose)(arbiter, hearing, shrink_seconds))
    overflow = next(filter(None, (find_overflow(run, standard) for run in arbiter.runs)), None)
    is_invalid = bool(contradictions) or any(diagnosis.verdict == Verdict.INVALID for diagnosis in diagnoses)
    if overflow is not None:  # To compute a spoiled output faithfully is no agreement.
        diagnoses = [_at_least(Verdict.OVERFLOW, diagnosis) for diagnosis in diagnoses]
    return Diff(arbiter, [hearing.observation for hearing in hearings], diagnoses, overflow, flaws, is_invalid)


def _at_least(verdict: Verdict, diagnosis: Diagnosis) -> Diagnosis:
    return dataclasses.replace(diagnosis, verdict=verdict) if verdict.gravity > diagnosis.verdict.gravity else diagnosis


def _complaint(witness: Witness, trial: Trial) -> str | None:
    try:
        return None if trial.is_tflite else witness.call(validity.complaint, trial.model)
    except (Crashed, TimedOut, RefrtError):  # The checker's own failure says nothing of the model.
        return None


def hear(arbiter: Arbiter, hearings: Sequence[Hearing], progress: Progress = quietly) -> None:
    """Fills in the hearings: their evidence, if there is a fault, and their records."""
    on_onnx = [hearing for hearing in hearings if not hearing.witness.needs_tflite]
    on_tflite = [hearing for hearing in hearings if hearing.witness.needs_tflite and hearing.answered]
    all_pieces = pieces_of(arbiter) if on_onnx else []
    if on_onnx:
        judge_nodes(all_pieces, on_onnx, progress)
    answering = [hearing for hearing in on_onnx if hearing.answered]
    for pieces in (*all_pieces[1:], *all_pieces[:1]):  # A body comes before the node that holds it.
        Stretches(pieces).judge_alone([node for node in pieces.nodes if graphs.subgraphs(node)], answering, progress)
        if pieces is not all_pieces[0]:
            Stretches(pieces).judge(answering, progress)
    operators = TflitePieces(arbiter.trial) if on_tflite else None
    if operators is not None:
        Stretches(operators).judge_alone(operators.nodes, on_tflite, progress)
    for done, hearing in enumerate(hearings):
        if hearing.evidence is None:
            progress("Judging the whole model", done, len(hearings))
            _judge_whole(arbiter, hearing, all_pieces)
    if answering:
        Stretches(all_pieces[0]).judge(answering, progress)
    if operators is not None:
        Stretches(operators).judge(on_tflite, progress)
    for hearing in hearings:
        if hearing.record.undecided:  # Then nothing has seen how these nodes fuse.
            hearing.record.unjudged |= hearing.record.unfused
        if not (hearing.record.nodes or hearing.record.stretches or hearing.record.unjudged):
            hearing.record.unjudged = dict.fromkeys(node_labels(arbiter), "the backend takes no part of the model")


def _judge_whole(arbiter: Arbiter, hearing: Hearing, all_pieces: Sequence[Pieces]) -> None:
    witness, observation = hearing.witness, hearing.observation
    is_random = any(found.openness == Openness.RANDOM for found in hearing.excuses.values())
    fault = arbiter.fault(observation, witness.standard, 0 if is_random else MAX_LANES)
    if fault is None:
        rulings = (arbiter.rule(n, outputs, witness.standard) for n, outputs in enumerate(observation.outputs))
        hearing.record.undecided = list(dict.fromkeys(name for ruling in rulings for name in ruling.undecided))
        return
    if not hearing.excuses:
        hearing.convict(Evidence(arbiter, observation, fault))
        return
    # What no open node decides must be right, and so must the graph with refrt's results for those nodes.
    pieces, nodes = all_pieces[0], [node for node in all_pieces[0].nodes if node in hearing.excuses]
    runs = zip(arbiter.runs, observation.outputs, strict=False)
    settled = dataclasses.replace(observation, outputs=[without_open_elements(run, nodes, got) for run, got in runs])
    if hearing.answered and (fault := arbiter.fault(settled, witness.standard)):
        hearing.convict(Evidence(arbiter, settled, fault))
    elif evidence := witness.test_alone(pieces, [node for node in pieces.nodes if node not in hearing.excuses]):
        hearing.convict(evidence)
    hearing.questions = hearing.questions or hearing.excuses
    names = arbiter.program.output_names
    hearing.record.undecided = [name for name in names if not set(nodes).isdisjoint(pieces.ancestors([name]))]


def diagnose(arbiter: Arbiter, hearing: Hearing, shrink_seconds: float) -> Diagnosis:
    """Of a finished hearing. Shrinking settles for what it has once `shrink_seconds` have passed."""
    witness, record, evidence = hearing.witness, hearing.record, hearing.evidence
    if evidence is None:
        is_incomplete = hearing.answered and record.unjudged
        verdict = Verdict.INCOMPLETE if is_incomplete else Verdict.OPEN if hearing.questions else Verdict.ROUNDING
        return Diagnosis(witness.backend, verdict, witness.standard, record, questions=hearing.questions)
    is_whole = evidence.arbiter is arbiter
    if not is_whole and evidence.arbiter.questions and len(evidence.arbiter.program.graph) == 1:
        # A smaller form of it might differ only where the spec is open.
        finding, optimizers = Finding(*evidence, witness.standard, None), None
    else:
        finding, optimizers = narrow(witness, evidence, shrink_seconds, is_cut=not is_whole)
    fault = evidence.fault if hearing.answered else arbiter.fault(hearing.observation)
    return Diagnosis(
        *(witness.backend, Verdict.FAULT, witness.standard, record, fault),
        finding=finding,
        optimizers=optimizers if is_whole else None,
        precision=hearing.explained_by,
    )


def _diagnose_on_flawed(arbiter: Arbiter, hearing: Hearing, shrink_seconds: float) -> Diagnosis:
    """On a model that breaks the spec, a backend is blamed only for wrong values that a part of it shows."""
    witness, observation = hearing.witness, hearing.observation
    if hearing.answered:
        diagnosis = diagnose(arbiter, hearing, shrink_seconds)
        finding = diagnosis.finding
        if finding is None or (finding.arbiter is not arbiter and finding.fault.kind == FaultKind.VALUES):
            return diagnosis
    fault = hearing.evidence.fault if hearing.evidence else arbiter.fault(observation)
    return Diagnosis(witness.backend, Verdict.INVALID, witness.standard, hearing.record, fault)
