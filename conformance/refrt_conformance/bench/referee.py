"""Decides whether the engines' outputs for one model are right. A time means nothing if the answer is wrong."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from refrt.errors import RefrtError
from refrt_conformance.arbiter.agreement import Agreement, judged
from refrt_conformance.arbiter.open_questions import Openness
from refrt_conformance.arbiter.precision import Standard
from refrt_conformance.arbiter.program import Program
from refrt_conformance.arbiter.trial import AS_USED, Arbiter, Trial
from refrt_conformance.backends import opener, reads_tflite
from refrt_conformance.bench.agreement import renamed, worst_distances
from refrt_conformance.bench.engines import Engine
from refrt_conformance.bench.subjects import Subject
from refrt_conformance.bench.timing import Outputs, Timing
from refrt_conformance.case import EXACT, Tolerance
from refrt_conformance.comparison import StructureError, mismatch, paired_tensors
from refrt_conformance.diff.examine import hear
from refrt_conformance.diff.hearing import Hearing, Progress
from refrt_conformance.diff.witness import Witness
from refrt_conformance.results import one_line
from refrt_conformance.workers import Worker

_TIMEOUT = 600.0


class Referee:
    """It builds the judge's float64 program at most once, for all engines and data sets."""

    def __init__(self, subject: Subject, standard: Standard, tolerance: float | None, progress: Progress) -> None:
        """`tolerance` is a relative L2 error that replaces the judge."""
        self._subject, self._standard, self._tolerance, self._progress = subject, standard, tolerance, progress
        self._trial = Trial(subject.model.absolute(), subject.workload, subject.signature)
        self._arbiters: dict[int, Arbiter | str] = {}

    @functools.cached_property
    def _program(self) -> Program:
        return Program(self._trial.model, self._trial.signature)

    def _arbiter(self, number: int) -> Arbiter | str:
        """That of one data set, or why there is none."""
        if number not in self._arbiters:
            trial = dataclasses.replace(self._trial, feeds=[self._trial.feeds[number]])
            try:
                self._arbiters[number] = Arbiter(trial, self._program)
            except RefrtError as error:
                self._arbiters[number] = one_line(str(error))
        return self._arbiters[number]

    def rule(self, engines: Sequence[Engine], timings: Sequence[Timing]) -> list[Agreement]:
        """On the first engine and each other one. An engine without a peer is held to the stored outputs alone."""
        stored = [self._against_stored(timing) for timing in timings]
        if len(engines) == 1:
            return stored
        ours, rulings, unclear = timings[0], [], []
        for peer, theirs in enumerate(timings[1:], 1):
            found = max(stored[0], stored[peer], key=_gravity)
            if (found.problem and found.is_decided) or (self._subject.tolerance and self._tolerance is None):
                rulings.append(found)
                continue
            rulings.append(found := self._compare(ours.outputs, theirs.outputs, (ours.engine, theirs.engine)))
            if (found.is_coarse or not found.is_decided) and all(map(self._can_examine, (engines[0], engines[peer]))):
                unclear.append(peer)
        for peer, found in zip(unclear, self._examined([engines[0], *(engines[n] for n in unclear)]), strict=False):
            rulings[peer - 1] = found
        return rulings

    def rule_later(self, timing: Timing, later: Outputs) -> Agreement:
        """Whether an engine still gives its first answers, in another process or after its timed runs."""
        found = self._compare(later, timing.outputs, (f"a later run of {timing.engine}", timing.engine))
        if found.problem is None or self._may_vary() or (found.is_coarse and not found.is_decided):
            return Agreement()
        return dataclasses.replace(found, problem=f"{timing.engine} does not repeat its outputs: {found.problem}")

    def _may_vary(self) -> bool:
        if isinstance(arbiter := self._arbiter(0), str):
            return False
        draws = any(question.openness == Openness.RANDOM for question in arbiter.questions.values())
        return draws or arbiter.program.has_state

    def _against_stored(self, timing: Timing) -> Agreement:
        """As in `run --check`, a tolerance decides if the case states one, or if the judge cannot bear the case out."""
        stored, stated = self._subject.stored, self._subject.tolerance
        if stored is None:
            return Agreement()
        found = None
        if stated is None or self._tolerance is not None:
            found = self._compare(timing.outputs, stored, (timing.engine, "the stored output"))
            if found.problem is None or found.guilty == 0 or self._tolerance is not None:
                return found
        for got, wanted in zip(timing.outputs, stored, strict=True):
            values = list(renamed(got, wanted).values())
            if problem := mismatch(values, list(wanted.values()), stated or Tolerance(), list(wanted)):
                if self._may_vary():
                    return Agreement("the model draws random values or carries state", is_decided=False)
                return found or Agreement(f"{timing.engine} does not match the case in {problem}")
        return Agreement()

    def _compare(self, first: Outputs, second: Outputs, names: tuple[str, str]) -> Agreement:
        """The gravest finding on any data set. `names` are those of the two sides."""
        if self._tolerance is not None:
            error = max(worst_distances(first, second).values(), default=0.0)
            problem = f"{names[0]} and {names[1]} differ by {error:.1e}, which is more than --tolerance"
            return Agreement(None if error <= self._tolerance else problem)
        return _blaming(max(self._judge_each(first, second), key=_gravity), names)

    def _judge_each(self, first: Outputs, second: Outputs) -> Iterator[Agreement]:
        for number, (ours, theirs) in enumerate(zip(first, second, strict=True)):
            theirs = renamed(theirs, ours)
            if ours.keys() != theirs.keys():
                yield Agreement("they give other outputs")
                continue
            sides = list(ours.values()), [theirs[name] for name in ours]
            try:
                list(paired_tensors(*sides, list(ours)))
            except StructureError as error:
                yield Agreement(str(error))
                continue
            if mismatch(*sides, EXACT) is None:
                yield Agreement()
            elif isinstance(arbiter := self._arbiter(number), str):
                yield Agreement(arbiter, is_decided=False)
            elif arbiter.program.has_state:
                yield Agreement("the model carries state from its earlier runs", is_decided=False)
            else:
                named = dict.fromkeys(arbiter.program.output_names)
                yield judged(arbiter, [renamed(side, named) for side in (ours, theirs)], self._standard)

    def _can_examine(self, engine: Engine) -> bool:
        """The examination opens a backend in this environment, on a TFLite file's main subgraph."""
        can_read = not self._trial.is_tflite or reads_tflite(engine.kind)
        return can_read and engine.python is None and self._trial.signature is None

    def _examined(self, engines: Sequence[Engine]) -> list[Agreement]:
        """Where the model amplifies rounding, its outputs say little, so engines are examined as in `refrt diff`."""
        if len(engines) == 1:
            return []
        hearings = []
        try:
            arbiter = Arbiter(self._trial, self._program)
            with ExitStack() as stack:
                for engine in engines:
                    worker = stack.enter_context(Worker(_TIMEOUT, setup=opener(engine.kind)))
                    settings = dataclasses.replace(AS_USED, options=engine.options)
                    witness = Witness(worker, engine.kind, self._standard, settings)
                    hearings.append(Hearing(witness, witness.observe(arbiter.trial)))
                hear(arbiter, hearings, self._progress)
        except RefrtError:
            return []
        return [
            _blaming(_after_hearing([hearings[0], hearing]), (engines[0].name, engine.name))
            for engine, hearing in zip(engines[1:], hearings[1:], strict=True)
        ]


def _gravity(found: Agreement) -> tuple[bool, ...]:
    return found.problem is not None and found.is_decided, found.problem is not None, found.is_coarse


def _after_hearing(hearings: Sequence[Hearing]) -> Agreement:
    for side, hearing in enumerate(hearings):
        if hearing.evidence is not None:
            return Agreement(hearing.evidence.fault.detail, side, precision=hearing.explained_by)
    for hearing in hearings:
        if hearing.record.unjudged or not hearing.answered:
            return Agreement(f"{hearing.witness.backend} could not be judged on every node", is_decided=False)
    return Agreement(is_coarse=True)


def _blaming(found: Agreement, names: tuple[str, str]) -> Agreement:
    if found.guilty is None:
        return found
    remedy = f"; computing in {found.precision} would explain that" if found.precision else ""
    problem = f"{names[found.guilty]} is off by more than rounding in {found.problem}{remedy}"
    return dataclasses.replace(found, problem=problem)
