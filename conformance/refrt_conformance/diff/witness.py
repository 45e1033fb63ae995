"""The questions that can be put to one backend."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from refrt.errors import RefrtError
from refrt_conformance.arbiter.envelope import MAX_LANES
from refrt_conformance.arbiter.precision import STRICT, Standard
from refrt_conformance.arbiter.trial import AS_USED, Arbiter, Observation, Trial, observe_here
from refrt_conformance.backends import open_backend
from refrt_conformance.backends.base import Model, Settings
from refrt_conformance.diff.findings import Evidence
from refrt_conformance.diff.labels import Label
from refrt_conformance.runner import status_of
from refrt_conformance.workers import Crashed, TimedOut, Worker

Node = TypeVar("Node")
R = TypeVar("R")


class Cuttable(Protocol[Node]):
    """A model whose nodes can be run apart from the others."""

    nodes: list[Node]

    @property
    def members(self) -> list[Node]:
        """The nodes that stretches consist of."""

    def name_of(self, node: Node) -> Label: ...

    def ancestors(self, outputs: Sequence[str]) -> list[Node]:
        """The nodes that the named outputs depend on, in graph order."""

    def cut(self, nodes: Sequence[Node]) -> Trial:
        """A model of `nodes`, fed with the values that the whole model gives them."""

    def stretch(self, nodes: Sequence[Node]) -> Trial:
        """The same, with what prepares their weights."""


@dataclass(frozen=True)
class Witness:
    worker: Worker | None
    """None runs the backend in this process."""
    backend: str
    standard: Standard = STRICT
    settings: Settings = AS_USED

    @property
    def timeout(self) -> float:
        return math.inf if self.worker is None else self.worker.timeout

    @property
    def needs_tflite(self) -> bool:
        """refrt runs a TFLite file as the graph that it is lowered to, so only LiteRT needs TFLite's own operators."""
        return self.backend == "litert"

    def call(self, function: Callable[..., R], *arguments: Any) -> R:
        return function(*arguments) if self.worker is None else self.worker.call(function, *arguments)

    def observe(self, trial: Trial) -> Observation:
        try:
            return self.call(observe_here, self.backend, trial, self.settings)
        except (Crashed, TimedOut) as error:
            return Observation(*status_of(error))

    def test(self, trial: Trial, lanes: int = MAX_LANES) -> Evidence | None:
        """The fault on a trial, if there is one. A trial that the reference kernels refuse shows none."""
        try:
            arbiter = Arbiter(trial)
        except RefrtError:
            return None
        observation = self.observe(trial)
        fault = arbiter.fault(observation, self.standard, lanes)
        return None if fault is None else Evidence(arbiter, observation, fault)

    def test_alone(self, pieces: Cuttable[Node], nodes: Sequence[Node], lanes: int = MAX_LANES) -> Evidence | None:
        """The fault of these nodes on their own, if they have one."""
        try:
            return self.test(pieces.cut(nodes), lanes) if nodes else None
        except RefrtError:  # A value at the cut has no type that could be declared.
            return None

    def is_cured(self, arbiter: Arbiter, disabled: Sequence[str], lanes: int = MAX_LANES) -> bool:
        """Whether the backend is right without these optimizers. No names stand for all optimization."""
        settings = dataclasses.replace(self.settings, optimize=bool(disabled), disabled=frozenset(disabled))
        observation = dataclasses.replace(self, settings=settings).observe(arbiter.trial)
        return not observation.refused and arbiter.fault(observation, self.standard, lanes) is None

    def optimizers(self, model: Model) -> list[str]:
        return self.call(_optimizers_of, self.backend, model)


def _optimizers_of(backend: str, model: Model) -> list[str]:
    return open_backend(backend).optimizers(model)
