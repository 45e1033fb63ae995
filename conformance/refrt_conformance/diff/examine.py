"""Reaches a diagnosis of a backend's run of a model: rounding, a point that the spec leaves open, or a fault."""

from collections.abc import Sequence
from contextlib import ExitStack

import onnx_ir as ir

from refrt.errors import UnsupportedError, quoted
from refrt_conformance import runner
from refrt_conformance.arbiter.envelope import MAX_LANES
from refrt_conformance.arbiter.open_questions import Openness, Question
from refrt_conformance.arbiter.trial import Arbiter, Fault, FaultKind, Observation, Trial
from refrt_conformance.backends import is_own, opener, reads_tflite
from refrt_conformance.case import Case
from refrt_conformance.diff.findings import Diagnosis, Diff, Evidence, Finding, Verdict
from refrt_conformance.diff.narrow import narrow
from refrt_conformance.diff.pieces import Pieces
from refrt_conformance.diff.witness import Witness
from refrt_conformance.results import Status, one_line
from refrt_conformance.workers import Worker

_VISIBLE_ERROR = 1e-4
_EMPTY_ALLOWANCE = 0.5  # A relative error so large that to stay within it shows nothing.
_LANES_TO_REPORT = 2  # So that the report has an allowance even if no verdict needed one.


def diff(trial: Trial, backends: Sequence[str], timeout: float, shrink_seconds: float) -> Diff:
    for name in backends:
        if trial.is_tflite and not reads_tflite(name):
            raise UnsupportedError(f"{quoted(name)} reads no TFLite files.\nUse litert, or `refrt convert` the model.")
    arbiter = Arbiter(trial)
    with ExitStack() as stack:
        witnesses = [Witness(stack.enter_context(Worker(timeout, setup=opener(name))), name) for name in backends]
        observations = [_answer(witness, trial) for witness in witnesses]
        diagnoses = [
            Examiner(witness, shrink_seconds).diagnose(arbiter, observation)
            for witness, observation in zip(witnesses, observations, strict=True)
        ]
    arbiter.envelopes[0].widen(_LANES_TO_REPORT)
    return Diff(arbiter, observations, diagnoses)


def _answer(witness: Witness, trial: Trial) -> Observation:
    observation = witness.observe(trial)
    if observation.refused:
        reason = one_line(observation.detail, 400)
        raise UnsupportedError(f"{quoted(witness.backend)} does not run this model: {reason}\nChoose another backend.")
    return observation


class Examiner:
    """Shrinking settles for what it has once `shrink_seconds` have passed."""

    def __init__(self, witness: Witness, shrink_seconds: float) -> None:
        self._witness, self._backend, self._shrink_seconds = witness, witness.backend, shrink_seconds

    def diagnose(self, arbiter: Arbiter, observation: Observation) -> Diagnosis:
        is_random = any(question.openness == Openness.RANDOM for question in arbiter.questions.values())
        fault = arbiter.fault(observation, 0 if is_random else MAX_LANES)
        if fault is None and not is_random:
            return self._diagnose_by_stage(arbiter, observation)
        return self._explain(arbiter, observation, fault, is_random)

    def _diagnose_by_stage(self, arbiter: Arbiter, observation: Observation) -> Diagnosis:
        """Each quantization amplifies the rounding before it, until a fault could hide in what that allows.

        So a visible difference is checked again between one quantization and the next, on identical inputs. A graph
        that is as sensitive for another reason, as a vocoder's phases are, is checked in short stretches.
        """
        runs = zip(arbiter.envelopes, observation.outputs, strict=False)
        errors = [error for envelope, outputs in runs for error in envelope.errors(outputs)]
        differs = any(error is None or error > _VISIBLE_ERROR for error in errors)  # None: the shapes differ.
        if not differs or arbiter.trial.is_tflite:
            return Diagnosis(self._backend, Verdict.ROUNDING)
        pieces = Pieces(arbiter)
        stages = pieces.stages()
        if len(stages) <= 1 and any(s > _EMPTY_ALLOWANCE for envelope in arbiter.envelopes for s in envelope.spreads()):
            stages = pieces.stretches()
        for stage in stages if len(stages) > 1 else ():
            found = self._witness.test_alone(pieces, stage)
            if found and (diagnosis := self._explain(*found, is_random=False)).finding is not None:
                return diagnosis
        return Diagnosis(self._backend, Verdict.ROUNDING)

    def _explain(self, arbiter: Arbiter, observation: Observation, fault: Fault | None, is_random: bool) -> Diagnosis:
        answered = observation.status == Status.PASS
        if (answered or not is_random) and not arbiter.trial.is_tflite:
            pieces = Pieces(arbiter)
            questions = self._excuses(arbiter, pieces, answered)
            if finding := self._misdrawn(pieces, questions):
                return Diagnosis(self._backend, Verdict.FAULT, finding.fault, finding=finding)
            if questions:
                # With those nodes replaced by refrt's results, the rest of the graph must still be right.
                rest = self._witness.test_alone(pieces, [node for node in pieces.nodes if node not in questions])
                if rest is None:
                    return Diagnosis(self._backend, Verdict.OPEN, None, self._most_telling(pieces, questions))
                arbiter, observation, fault = rest
        if fault is None:
            return Diagnosis(self._backend, Verdict.ROUNDING)
        finding, optimizers = narrow(self._witness, Evidence(arbiter, observation, fault), self._shrink_seconds)
        return Diagnosis(self._backend, Verdict.FAULT, fault, finding=finding, optimizers=optimizers)

    def _differs_alone(self, pieces: Pieces, node: ir.Node) -> bool:
        return self._witness.test_alone(pieces, [node]) is not None

    def _excuses(self, arbiter: Arbiter, pieces: Pieces, answered: bool) -> dict[ir.Node, Question]:
        def excuses(node: ir.Node, openness: Openness) -> bool:
            if openness in (Openness.RANDOM, Openness.UNDEFINED):
                return True
            if is_own(self._backend):  # Its providers are bound by the choices that refrt has made.
                return False
            return answered if openness == Openness.UNORDERED else self._differs_alone(pieces, node)

        return {node: question for node, question in arbiter.questions.items() if excuses(node, question.openness)}

    def _most_telling(self, pieces: Pieces, questions: dict[ir.Node, Question]) -> dict[ir.Node, Question]:
        """In graph order. One NaN meets many nodes, so those that treat it as refrt does are left out."""
        telling = {
            node: question
            for node, question in questions.items()
            if question.openness != Openness.UNORDERED or self._differs_alone(pieces, node)
        }
        return {node: question for node in pieces.nodes if (question := (telling or questions).get(node))}

    def _misdrawn(self, pieces: Pieces, questions: dict[ir.Node, Question]) -> Finding | None:
        """The first random node that, run alone, does not draw from its distribution."""
        for node in [node for node, question in questions.items() if question.openness == Openness.RANDOM]:
            alone = Arbiter(pieces.cut([node]))
            result = runner.run_case(self._witness.worker, self._backend, Case.of("", alone.as_content()))
            if result.status == Status.WRONG:
                fault = Fault(FaultKind.VALUES, result.detail, tuple(alone.program.output_names))
                return Finding(alone, self._witness.observe(alone.trial), fault, None)
        return None
