"""Why a step of a plan cannot be recorded, and the report that says so node by node."""

import enum
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from refrt.errors import printable, quoted
from refrt.model import graphs
from refrt.session.execution.plan import Step

_DATA_DEPENDENT = frozenset({"Compress", "ImageDecoder", "NonMaxSuppression", "NonZero", "StringSplit", "Unique"})
# The positions of the inputs whose content decides the shape of a result.
_SHAPE_OPERANDS = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "OneHot": (1,),
    "Pad": (1, 3),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 3, 4),
    "Split": (1,),
    "Tile": (1,),
    "TopK": (1,),
}
_MAX_SHOWN = 6


class CapturePathKind(enum.StrEnum):
    """How a replay runs a part of the graph. A part that is not recorded is called a seam."""

    CAPTURE_REGION = "capture region"
    """Recorded once, and relaunched by each replay."""
    EAGER_DEVICE_SEAM = "eager device seam"
    """Run anew by its provider in each replay."""
    HOST_SEAM = "host seam"
    """Run anew on NumPy in each replay, or a copy between host and device."""


class SeamReason(enum.StrEnum):
    """Why a node is not recorded, and so runs normally in each replay."""

    CONTROL_FLOW_OR_SEQUENCE = "control flow or sequence"
    """It has a subgraph, or reads or writes a value that is not a tensor."""
    UNRESOLVED_INPUT_SHAPE = "unresolved input shape"
    """The shape of one of its inputs depends on data."""
    UNRESOLVED_OUTPUT_SHAPE = "unresolved output shape"
    """The shape of its result depends on data, as that of NonZero does."""
    NOT_WARMED = "not warmed"
    """Its input shapes have just changed. It is recorded again once they repeat."""
    KERNEL_OPTS_OUT = "kernel opts out"
    """Its provider cannot record it, or it is a copy between host and device."""
    GROWING_DIMENSION = "growing dimension"
    """It reads a bound input whose shape changes in each run."""
    RECORDING_FAILED = "recording failed"
    """Its provider tried to record it, and failed."""


class Seam(NamedTuple):
    reason: SeamReason
    detail: str


@dataclass(frozen=True)
class CaptureSegment:
    """Steps that follow one another on one provider, and are replayed in the same way."""

    kind: CapturePathKind
    provider: str
    nodes: tuple[str, ...]
    reason: SeamReason | None


@dataclass(frozen=True)
class CaptureDecline:
    """Why one node is not recorded. `detail` says what would help."""

    node: str
    operator: str
    provider: str
    reason: SeamReason
    detail: str


@dataclass(frozen=True)
class CaptureDeclineReport:
    """The nodes of a captured run that are not recorded. Printed, it groups them by their reason."""

    declines: tuple[CaptureDecline, ...]

    def __str__(self) -> str:
        groups = Counter((decline.reason, decline.detail) for decline in self.declines)
        examples = {(decline.reason, decline.detail): decline for decline in reversed(self.declines)}
        lines = [f"Nodes that are not recorded: {len(self.declines)}."]
        for key, count in groups.most_common(_MAX_SHOWN):
            first, more = examples[key], f" and {count - 1} more" * (count > 1)
            lines.append(f"  {quoted(first.node)} ({printable(first.operator)}){more}, {key[0]}: {key[1]}")
        if len(groups) > _MAX_SHOWN:
            lines.append(f"  and {len(groups) - _MAX_SHOWN} more kinds.")
        return "\n".join(lines)


def structural_seams(steps: Sequence[Step]) -> list[Seam | None]:
    """For each step, what in the graph itself keeps it from being recorded."""
    shapes = _ShapeSources()
    seams = []
    for step in steps:
        found = [shapes.visit(node) for node in step.nodes]
        seams.append(next(filter(None, found), None))
    return seams


class _ShapeSources:
    """Follows, node by node, which values follow from sizes alone, and whose shapes depend on data."""

    def __init__(self) -> None:
        self._from_sizes: set[ir.Value] = set()
        self._unresolved: dict[ir.Value, str] = {}

    def visit(self, node: ir.Node) -> Seam | None:
        inputs, name = [value for value in node.inputs if value is not None], quoted(graphs.node_name(node))
        if graphs.subgraphs(node) or any(_is_no_tensor(value) for value in (*inputs, *node.outputs)):
            detail = "branches, loops and sequences are decided on the host; export a graph without them"
            return Seam(SeamReason.CONTROL_FLOW_OR_SEQUENCE, detail)
        source = next((self._unresolved[value] for value in inputs if value in self._unresolved), None)
        if source is None and (node.op_type in ("Shape", "Size") or all(map(self._is_fixed, inputs))):
            self._from_sizes.update(node.outputs)
            return None
        positions = () if node.domain else _SHAPE_OPERANDS.get(node.op_type, ())
        operands = [value for position, value in enumerate(node.inputs) if position in positions and value is not None]
        if source is None and node.op_type not in _DATA_DEPENDENT and all(map(self._is_fixed, operands)):
            return None
        open_outputs = [value for value in node.outputs if value.shape is None or not value.shape.is_static()]
        self._unresolved |= dict.fromkeys(open_outputs, source or name)
        if source is not None:
            detail = f"a shape depends on the data at {source}; use a mask of fixed size there"
            return Seam(SeamReason.UNRESOLVED_INPUT_SHAPE, detail)
        detail = f"the shape that {name} gives depends on data; use a mask of fixed size, or constant sizes"
        return Seam(SeamReason.UNRESOLVED_OUTPUT_SHAPE, detail)

    def _is_fixed(self, value: ir.Value) -> bool:
        return value.const_value is not None or value in self._from_sizes


def _is_no_tensor(value: ir.Value) -> bool:
    return not isinstance(value.type, ir.TensorType | None)
