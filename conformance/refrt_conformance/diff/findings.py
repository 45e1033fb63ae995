"""What the examination of a backend comes to."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from refrt_conformance.arbiter.open_questions import Question
from refrt_conformance.arbiter.trial import Arbiter, Fault, Observation


class Verdict(enum.StrEnum):
    """From the mildest to the gravest."""

    ROUNDING = "rounding"
    OPEN = "open"
    FAULT = "fault"


class Evidence(NamedTuple):
    arbiter: Arbiter
    observation: Observation
    fault: Fault


@dataclass(frozen=True)
class Finding:
    """A fault, on the smallest model that was found to show it."""

    arbiter: Arbiter
    observation: Observation
    fault: Fault
    optimizers: Sequence[str] | None
    """The fault goes when these are off. Empty if it takes all optimization off, and None if not even that helps."""
    is_shrunk: bool = True
    """False if the time ran out, or the fault did not survive any cut."""


@dataclass(frozen=True)
class Diagnosis:
    backend: str
    verdict: Verdict
    fault: Fault | None = None
    """As it shows on the whole model."""
    questions: dict[ir.Node, Question] = field(default_factory=dict)
    """What the spec leaves open, where that explains a difference."""
    finding: Finding | None = None
    optimizers: Sequence[str] | None = None
    """As in a `Finding`, but for the whole model."""


@dataclass(frozen=True)
class Diff:
    """Several backends on one model."""

    arbiter: Arbiter
    observations: Sequence[Observation]
    diagnoses: Sequence[Diagnosis]

    @property
    def verdict(self) -> Verdict:
        return max((diagnosis.verdict for diagnosis in self.diagnoses), key=list(Verdict).index)
