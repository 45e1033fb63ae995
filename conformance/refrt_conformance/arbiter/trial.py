"""A model with feeds, what a backend makes of it, and whether that is a fault."""

import copy
import dataclasses
import enum
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.model import graphs
from refrt.model.write import to_proto
from refrt_conformance.arbiter.bounds import NodeBounds
from refrt_conformance.arbiter.envelope import MAX_LANES, Envelope
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.open_questions import Question
from refrt_conformance.arbiter.precision import STRICT, Standard
from refrt_conformance.arbiter.program import Program, literally, trace
from refrt_conformance.arbiter.ruling import Deviation, Ruling
from refrt_conformance.backends import open_backend
from refrt_conformance.backends.base import Model, Settings, as_proto, is_tflite
from refrt_conformance.case import Content, DataSet, Feeds
from refrt_conformance.results import Status, gist, printable
from refrt_conformance.runner import status_of

AS_USED = Settings(fallback=True)
"""A backend as its users run it."""


@dataclass(frozen=True)
class Trial:
    model: Model
    feeds: Sequence[Feeds]
    """One prepared model runs each of these in turn."""
    signature: str | None = None
    """Of a TFLite file. Backends run only its main subgraph, so this serves to judge outputs from elsewhere."""

    @property
    def is_tflite(self) -> bool:
        return is_tflite(self.model)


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

    @staticmethod
    def of(deviations: Sequence[Deviation], where: str = "") -> "Fault":
        kind = FaultKind.SHAPE if deviations[0].structural else FaultKind.VALUES
        return Fault(kind, where + deviations[0].detail, tuple(deviation.output for deviation in deviations))

    def resembles(self, other: "Fault") -> bool:
        if self.outputs and other.outputs:  # A wrong shape within a graph may end as wrong values.
            return True
        return self.kind == other.kind and (self.kind != FaultKind.ERROR or gist(self.detail) == gist(other.detail))


class Arbiter:
    """Judges observations of one trial. Raises a RefrtError if the reference kernels cannot run it."""

    def __init__(self, trial: Trial, program: Program | None = None) -> None:
        """`program` is that of the trial's model, if the caller has it already."""
        self.trial = trial
        self.program = program or Program(trial.model, trial.signature)
        self.runs = [LiteralRun(self.program, feeds) for feeds in trial.feeds]
        self._envelopes: dict[Standard, list[Envelope]] = {}
        self._bounds: dict[Standard, list[NodeBounds]] = {}

    @property
    def questions(self) -> dict[ir.Node, Question]:
        found = [pair for run in self.runs for pair in run.questions.items()]
        return dict(sorted(found, key=lambda pair: -pair[1].openness.value))  # The most open one of a node stays.

    def envelopes(self, standard: Standard = STRICT) -> list[Envelope]:
        """One for each data set."""
        if standard not in self._envelopes:
            held = dataclasses.replace(standard, coarse=self.trial.is_tflite)
            self._envelopes[standard] = [Envelope(run, held) for run in self.runs]
        return self._envelopes[standard]

    @functools.cached_property
    def _lone_node(self) -> ir.Node | None:
        """A model of one node is judged by that node's bounds, which are known in advance."""
        graph = self.program.graph
        if len(graph) != 1 or graphs.subgraphs(graph[0]) or self.trial.is_tflite:
            return None
        return graph[0] if all(value.producer() is graph[0] for value in self.program.outputs) else None

    def _node_bounds(self, node: ir.Node, standard: Standard) -> list[NodeBounds]:
        if standard not in self._bounds:
            traces = [trace(self.program, run.feeds, run.draws.shared(literally)) for run in self.runs]
            self._bounds[standard] = [NodeBounds(self.program, node, values, standard.lenient) for values in traces]
        return self._bounds[standard]

    def rule(self, number: int, outputs: Sequence[Any], standard: Standard = STRICT, lanes: int = MAX_LANES) -> Ruling:
        """On the outputs for one data set."""
        if len(outputs) != len(self.program.outputs):
            detail = f"there are {len(outputs)} outputs, expected {len(self.program.outputs)}"
            return Ruling([Deviation("", True, detail)])
        if (node := self._lone_node) is None:
            return self.envelopes(standard)[number].rule(outputs, lanes)
        return self._node_bounds(node, standard)[number].rule(list(zip(self.program.outputs, outputs, strict=True)))

    def doubtful(self, number: int, outputs: Sequence[Any], standard: Standard = STRICT) -> list[str]:
        """Of outputs without a deviation, those of which the judge cannot say that they are right."""
        if self._lone_node is None:
            return self.envelopes(standard)[number].doubtful(outputs)
        return self.rule(number, outputs, standard).undecided

    def fault(self, observation: Observation, standard: Standard = STRICT, lanes: int = MAX_LANES) -> Fault | None:
        if observation.refused:
            return None
        if observation.status != Status.PASS:
            return Fault(FaultKind(observation.status), printable(observation.detail))
        for number, outputs in enumerate(observation.outputs):
            if found := self.rule(number, outputs, standard, lanes).deviations:
                return Fault.of(found, f"data set {number}: " if len(self.runs) > 1 else "")
        return None

    def explaining(self, observation: Observation, standards: Iterable[Standard]) -> Standard | None:
        """The first standard under which the outputs are right. One that merely leaves them undecided is none."""
        if any("uantize" in node.op_type for node in self.program.graph) and self._lone_node is None:
            return None  # A coarser precision makes nearly every level a tie, and so would explain anything.
        for standard in standards:
            doubts = (self.doubtful(number, outputs, standard) for number, outputs in enumerate(observation.outputs))
            if self.fault(observation, standard) is None and not any(doubts):
                return standard
        return None

    def largest_allowance(self, standard: Standard) -> float:
        node = self._lone_node
        judges = self.envelopes(standard) if node is None else self._node_bounds(node, standard)
        return max(judge.largest_allowance() for judge in judges)

    def as_content(self) -> Content:
        """The trial as a case, with the literal run's outputs as the expected ones. TFLite becomes ONNX."""
        if self.trial.is_tflite:
            model = to_proto(self.program.model)
            del model.graph.output[len(self.program.outputs) :]  # Those that carry state come last.
        else:
            model = as_proto(self.trial.model)
        return Content(model, [DataSet(run.feeds, run.outputs) for run in self.runs])
