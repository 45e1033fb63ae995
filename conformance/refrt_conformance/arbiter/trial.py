"""A model with feeds, what a backend makes of it, and whether that is a fault."""

import copy
import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from refrt.model.write import to_proto
from refrt_conformance.arbiter.envelope import MAX_LANES, Envelope
from refrt_conformance.arbiter.open_questions import Question
from refrt_conformance.arbiter.program import Program
from refrt_conformance.backends import open_backend
from refrt_conformance.backends.base import Model, Settings, as_proto, is_tflite
from refrt_conformance.case import Content, DataSet, Feeds
from refrt_conformance.results import Status, gist, printable
from refrt_conformance.runner import status_of
from refrt_conformance.workers import Crashed, TimedOut, Worker

AS_USED = Settings(fallback=True)
"""A backend as its users run it."""


@dataclass(frozen=True)
class Trial:
    model: Model
    feeds: Sequence[Feeds]
    """One prepared model runs each of these in turn."""

    @property
    def is_tflite(self) -> bool:
        return is_tflite(self.model)


def is_valid(model: onnx.ModelProto) -> bool:
    """refrt's kernels accept some graphs that onnx's checker does not, and no backend owes an answer to those."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
        return False
    return True


@dataclass(frozen=True)
class Observation:
    status: Status
    """PASS means only that the backend has answered."""
    detail: str = ""
    outputs: Sequence[Sequence[Any]] = ()
    fell_back: bool = False
    """Whether a provider of refrt took nodes, and then left a run of them to the reference kernels."""

    @property
    def refused(self) -> bool:
        return self.status in (Status.UNSUPPORTED, Status.DECLINED)


def observe_here(backend: str, trial: Trial, settings: Settings = AS_USED) -> Observation:
    opened = open_backend(backend)
    fallbacks = opened.fallbacks
    try:
        with np.errstate(all="ignore"):
            run = opened.prepare(trial.model, settings)
            # All runs come before any result is read, so that one which overwrites an earlier result shows.
            outputs = [run(copy.deepcopy(feeds)) for feeds in trial.feeds]
    except Exception as error:
        return Observation(*status_of(error))
    return Observation(Status.PASS, outputs=outputs, fell_back=opened.fallbacks > fallbacks)


def observe(worker: Worker, backend: str, trial: Trial, settings: Settings = AS_USED) -> Observation:
    try:
        return worker.call(observe_here, backend, trial, settings)
    except (Crashed, TimedOut) as error:
        return Observation(*status_of(error))


class FaultKind(enum.StrEnum):
    VALUES = "wrong values"
    SHAPE = "wrong type or shape"
    ERROR = "error"
    CRASH = "crash"
    TIMEOUT = "timeout"


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    detail: str
    outputs: tuple[str, ...] = ()
    """The wrong ones, if the backend gave any."""

    def resembles(self, other: "Fault") -> bool:
        if self.outputs and other.outputs:  # A wrong shape within a graph may end as wrong values.
            return True
        return self.kind == other.kind and (self.kind != FaultKind.ERROR or gist(self.detail) == gist(other.detail))


class Arbiter:
    """Judges observations of one trial. Raises a RefrtError if the reference kernels cannot run it."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.program = Program(trial.model)
        self.envelopes = [Envelope(self.program, feeds, coarse=trial.is_tflite) for feeds in trial.feeds]

    @property
    def questions(self) -> dict[ir.Node, Question]:
        found = [pair for envelope in self.envelopes for pair in envelope.questions.items()]
        return dict(sorted(found, key=lambda pair: -pair[1].openness.value))  # The most open one of a node stays.

    def fault(self, observation: Observation, lanes: int = MAX_LANES) -> Fault | None:
        if observation.refused:
            return None
        if observation.status != Status.PASS:
            return Fault(FaultKind(observation.status), printable(observation.detail))
        for number, (envelope, outputs) in enumerate(zip(self.envelopes, observation.outputs, strict=True)):
            if found := envelope.deviations(outputs, lanes):
                kind = FaultKind.SHAPE if found[0].structural else FaultKind.VALUES
                where = f"data set {number}: " if len(self.envelopes) > 1 else ""
                return Fault(kind, where + found[0].detail, tuple(deviation.output for deviation in found))
        return None

    def as_content(self) -> Content:
        """The trial as a case, with the literal run's outputs as the expected ones. TFLite becomes ONNX."""
        if self.trial.is_tflite:
            model = to_proto(self.program.model)
            del model.graph.output[len(self.program.outputs) :]  # Those that carry state come last.
        else:
            model = as_proto(self.trial.model)
        pairs = zip(self.trial.feeds, self.envelopes, strict=True)
        return Content(model, [DataSet(feeds, envelope.literal) for feeds, envelope in pairs])
