"""What the examination of a backend comes to."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from refrt_conformance.arbiter.open_questions import Question
from refrt_conformance.arbiter.overflow import Overflow
from refrt_conformance.arbiter.precision import Precision, Standard
from refrt_conformance.arbiter.trial import Arbiter, Fault, Observation
from refrt_conformance.diff.labels import Label, label


class Verdict(enum.StrEnum):
    """From the mildest to the gravest."""

    ROUNDING = "rounding"
    OPEN = "open"
    INCOMPLETE = "incomplete"
    OVERFLOW = "overflow"
    FAULT = "fault"
    INVALID = "invalid"

    @property
    def gravity(self) -> int:
        return list(Verdict).index(self)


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
    standard: Standard
    optimizers: Sequence[str] | None
    """The fault goes when these are off. Empty if it takes all optimization off, and None if not even that helps."""
    is_shrunk: bool = True
    """False if the time ran out, or the fault did not survive any cut."""


@dataclass
class Record:
    """How far a backend has been judged, and what was seen on the way."""

    nodes: int = 0
    """How many were judged alone."""
    stretches: int = 0
    unjudged: dict[Label, str] = field(default_factory=dict)
    """The nodes that were judged neither alone nor in a stretch, each with the reason."""
    unfused: dict[Label, str] = field(default_factory=dict)
    """The nodes that the backend would not run beside the one before, in any stretch."""
    undecided: list[str] = field(default_factory=list)
    """The outputs on which the run of the whole model says too little, since rounding decides them."""
    shares: dict[ir.Node, float] = field(default_factory=dict)
    """The share of its bound that each node used when it was judged alone. That of a wrong node is above 1."""
    half_sums: int = 0
    """How many sums are in a 16-bit type."""
    narrow_sums: list[Label] = field(default_factory=list)
    """Those of them that are too inexact to have been accumulated in 32 bits."""
    wrong_nodes: int = 0
    """How many nodes were found wrong. Counting ends once no coarser precision explains them all."""

    @property
    def closest(self) -> tuple[float, Label] | None:
        """The largest share of its bound that a right node used, and that node."""
        return max(((share, label(node)) for node, share in self.shares.items() if share <= 1), default=None)


@dataclass(frozen=True)
class Diagnosis:
    backend: str
    verdict: Verdict
    standard: Standard
    record: Record
    fault: Fault | None = None
    """As it first showed: on a node alone, on the whole model, or on a stretch."""
    questions: dict[ir.Node, Question] = field(default_factory=dict)
    """What the spec leaves open, where that explains a difference."""
    finding: Finding | None = None
    optimizers: Sequence[str] | None = None
    """As in a `Finding`, but for the whole model."""
    precision: Precision | None = None
    """The finest one at which the fault would be rounding."""


@dataclass(frozen=True)
class Diff:
    """Several backends on one model."""

    arbiter: Arbiter
    observations: Sequence[Observation]
    diagnoses: Sequence[Diagnosis]
    overflow: Overflow | None
    flaws: Sequence[str]
    """The ways in which the model breaks the spec."""
    is_invalid: bool
    """Whether one of them matters: an output contradicts its declaration, or a backend stumbles."""

    @property
    def verdict(self) -> Verdict:
        own = Verdict.INVALID if self.is_invalid else Verdict.OVERFLOW if self.overflow else Verdict.ROUNDING
        return max((own, *(diagnosis.verdict for diagnosis in self.diagnoses)), key=lambda verdict: verdict.gravity)
