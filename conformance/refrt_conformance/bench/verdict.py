"""Asks the judge whether two engines agree. The workers import none of this, so that their memory is their own."""

import dataclasses
from contextlib import ExitStack

from refrt.errors import RefrtError
from refrt_conformance.arbiter.agreement import Agreement, NoArbiterError, agreement
from refrt_conformance.arbiter.precision import Standard
from refrt_conformance.arbiter.trial import AS_USED, Arbiter, Trial
from refrt_conformance.backends import opener, reads_tflite
from refrt_conformance.bench.agreement import renamed
from refrt_conformance.bench.engines import Engine
from refrt_conformance.bench.timing import Timing
from refrt_conformance.diff.examine import hear
from refrt_conformance.diff.hearing import Hearing, Progress
from refrt_conformance.diff.witness import Witness
from refrt_conformance.workers import Worker

_TIMEOUT = 600.0


def engines_agree(
    trial: Trial, engines: tuple[Engine, Engine], timings: tuple[Timing, Timing], standard: Standard, progress: Progress
) -> Agreement:
    """Where the model amplifies rounding, the outputs say little, so both engines are examined as in `refrt diff`."""
    ours, theirs = timings[0].outputs[0], renamed(timings[1].outputs[0], timings[0].outputs[0])
    if ours.keys() != theirs.keys():
        return Agreement("they give other outputs")
    try:
        found = agreement(trial, ours, theirs, standard, is_first_run=False)
    except NoArbiterError as error:
        found = Agreement(str(error), is_decided=False)
    can_be_examined = trial.signature is None and (not trial.is_tflite or reads_tflite(engines[1].kind))
    if (found.is_coarse or not found.is_decided) and can_be_examined:
        try:
            return _examined(Arbiter(trial), engines, standard, progress)
        except RefrtError:
            return found
    return found


def _examined(arbiter: Arbiter, engines: tuple[Engine, Engine], standard: Standard, progress: Progress) -> Agreement:
    with ExitStack() as stack:
        hearings = []
        for engine in engines:
            worker = stack.enter_context(Worker(_TIMEOUT, setup=opener(engine.kind)))
            witness = Witness(worker, engine.kind, standard, dataclasses.replace(AS_USED, options=engine.options))
            hearings.append(Hearing(witness, witness.observe(arbiter.trial)))
        hear(arbiter, hearings, progress)
    for side, hearing in enumerate(hearings):
        if hearing.evidence is not None:
            return Agreement(hearing.evidence.fault.detail, side, precision=hearing.explained_by)
    for hearing in hearings:
        if hearing.record.unjudged or not hearing.answered:
            return Agreement(f"{hearing.witness.backend} could not be judged on every node", is_decided=False)
    return Agreement(is_coarse=True)
