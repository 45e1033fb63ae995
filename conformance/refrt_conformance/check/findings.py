"""What a check comes to."""

import enum
from dataclasses import dataclass, field

import onnx_ir as ir

from refrt.model import graphs
from refrt_conformance.arbiter.literal import LiteralRun


class Severity(enum.StrEnum):
    """From the gravest to the mildest."""

    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


class Kind(enum.StrEnum):
    SPEC = "spec"
    DECLARATION = "declaration"
    RUN = "run"
    AXIS = "axis"
    NUMBERS = "numbers"
    FLOAT16 = "float16"
    OPEN = "open"
    UNUSED = "unused"
    OPERATOR = "operator"


@dataclass(frozen=True)
class Finding:
    severity: Severity
    kind: Kind
    message: str
    remedy: str
    node: str | None = None
    operator: str | None = None
    value: str | None = None

    @classmethod
    def at(
        cls, node: ir.Node, severity: Severity, kind: Kind, deed: str, remedy: str, value: str | None = None
    ) -> "Finding":
        """`deed` goes on from the node's description, as in "divides by zero"."""
        return cls.blaming(node, severity, kind, f"{graphs.describe_node(node)} {deed}.", remedy, value)

    @classmethod
    def blaming(
        cls, node: ir.Node | None, severity: Severity, kind: Kind, message: str, remedy: str, value: str | None = None
    ) -> "Finding":
        name, operator = (None, None) if node is None else (graphs.node_name(node), graphs.operator_name(node))
        return cls(severity, kind, message, remedy, name, operator, value)


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """What could not be checked, and why."""
    runs: list[LiteralRun] = field(default_factory=list)
    """One for each data set on which the model ran."""
    tried_sizes: dict[str, dict[int, bool]] = field(default_factory=dict)
    """For each dynamic axis, whether each size worked."""
    peaks: dict[ir.Node, float] = field(default_factory=dict)
    """The greatest finite magnitude in each node's float results."""

    def count(self, severity: Severity) -> int:
        return sum(finding.severity == severity for finding in self.findings)

    @property
    def verdict(self) -> str:
        return "errors" if self.count(Severity.ERROR) else "sound" if self.runs else "incomplete"
