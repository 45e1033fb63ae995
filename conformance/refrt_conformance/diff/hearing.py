"""The state of one backend's examination. Backends are heard side by side, so that the float64 work is done once."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx_ir as ir

from refrt_conformance.arbiter.open_questions import Question
from refrt_conformance.arbiter.precision import Precision, Standard
from refrt_conformance.arbiter.trial import Observation
from refrt_conformance.diff.findings import Evidence, Record
from refrt_conformance.diff.witness import Witness
from refrt_conformance.results import Status

Progress: TypeAlias = Callable[[str, int, int], None]
"""Takes the name of a stage, how much of it is done, and how much there is."""


def quietly(stage: str, done: int, total: int) -> None:
    """The progress that shows nothing."""


@dataclass(eq=False)
class Hearing:
    witness: Witness
    observation: Observation
    """Of the whole model."""
    record: Record = field(default_factory=Record)
    evidence: Evidence | None = None
    """The first fault."""
    excuses: dict[ir.Node, Question] = field(default_factory=dict)
    """The nodes in which this backend may differ from refrt, since the spec leaves something open."""
    questions: dict[ir.Node, Question] = field(default_factory=dict)
    """Those of them in which it does."""
    explanations: list[Standard] = field(init=False)
    """The coarser standards under which all that was wrong so far would be right."""

    def __post_init__(self) -> None:
        self.explanations = self.witness.standard.coarser() if self.answered else []

    @property
    def answered(self) -> bool:
        return self.observation.status == Status.PASS

    @property
    def explained_by(self) -> Precision | None:
        """The finest precision at which its fault would be rounding."""
        return self.explanations[0].precision if self.explanations else None

    def allow_narrow_steps(self) -> None:
        self.witness = dataclasses.replace(self.witness, standard=self.witness.standard.lenient)

    def convict(self, evidence: Evidence) -> None:
        """For a fault of several nodes, of which only this one is known."""
        self.evidence = evidence
        first = evidence.arbiter.explaining(evidence.observation, self.explanations)
        self.explanations = [] if first is None else [first]
