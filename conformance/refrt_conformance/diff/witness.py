"""The questions that can be put to one backend, in a worker."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from refrt.errors import RefrtError
from refrt_conformance.arbiter.envelope import MAX_LANES
from refrt_conformance.arbiter.trial import AS_USED, Arbiter, Observation, Trial, observe
from refrt_conformance.backends import open_backend
from refrt_conformance.backends.base import Model
from refrt_conformance.diff.findings import Evidence
from refrt_conformance.workers import Worker

Node = TypeVar("Node")


class Cuttable(Protocol[Node]):
    """A model whose nodes can be run apart from the others."""

    nodes: list[Node]

    def ancestors(self, outputs: Sequence[str]) -> list[Node]:
        """The nodes that the named outputs depend on, in graph order."""

    def cut(self, nodes: Sequence[Node]) -> Trial:
        """A model of `nodes`, fed with the values that the whole model gives them."""


@dataclass(frozen=True)
class Witness:
    worker: Worker
    backend: str

    def observe(self, trial: Trial) -> Observation:
        return observe(self.worker, self.backend, trial)

    def test(self, trial: Trial, lanes: int = MAX_LANES) -> Evidence | None:
        """The fault on a trial, if there is one. A trial that the reference kernels refuse shows none."""
        try:
            arbiter = Arbiter(trial)
        except RefrtError:
            return None
        observation = self.observe(trial)
        fault = arbiter.fault(observation, lanes)
        return None if fault is None else Evidence(arbiter, observation, fault)

    def test_alone(self, pieces: Cuttable[Node], nodes: Sequence[Node], lanes: int = MAX_LANES) -> Evidence | None:
        """The fault of these nodes on their own, if they have one."""
        try:
            return self.test(pieces.cut(nodes), lanes) if nodes else None
        except RefrtError:  # A value at the cut has no type that could be declared.
            return None

    def is_cured(self, arbiter: Arbiter, disabled: Sequence[str], lanes: int = MAX_LANES) -> bool:
        """Whether the backend is right without these optimizers. No names stand for all optimization."""
        settings = dataclasses.replace(AS_USED, optimize=bool(disabled), disabled=frozenset(disabled))
        observation = observe(self.worker, self.backend, arbiter.trial, settings)
        return not observation.refused and arbiter.fault(observation, lanes) is None

    def optimizers(self, model: Model) -> list[str]:
        return self.worker.call(_optimizers_of, self.backend, model)


def _optimizers_of(backend: str, model: Model) -> list[str]:
    return open_backend(backend).optimizers(model)
