"""What a suite is made of. Cases travel to worker processes, so everything here can be pickled."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from refrt.values import dtypes
from refrt_conformance.results import one_line

Feeds: TypeAlias = Mapping[str, Any]
"""Values by input name, as `session.run` takes them: arrays, lists for sequences, dicts for maps, or None."""

_SEVERAL_OPERATORS = "(model)"
_NO_TYPE = "none"


@dataclass(frozen=True)
class Tolerance:
    """How far an element may lie from the expected one. The defaults are those of onnx's own runner.

    A float passes within `atol + rtol * |expected|`, or within `ulps` representable values.
    An integer passes within `ulps`, or within `atol`; `rtol` never applies to it.
    """

    rtol: float = 1e-3
    atol: float = 1e-7
    ulps: int = 0


EXACT = Tolerance(rtol=0, atol=0)


@dataclass(frozen=True)
class DataSet:
    feeds: Feeds
    expected: Sequence[Any]
    """One value for each of the graph's outputs, in order."""


@dataclass(frozen=True)
class Content:
    """A model and what it must compute. One prepared model runs all of the data sets in turn."""

    model: onnx.ModelProto
    data_sets: Sequence[DataSet]
    tolerance: Tolerance = Tolerance()
    path: Path | None = None
    """The model's file, if it has one: backends read that, so that they find its external data."""
    states_tolerance: bool = True
    """False if the tolerance is only the default of a folder that gives none."""


@dataclass(frozen=True)
class Case:
    name: str
    """Unique within its suite. It names the case in expectation files, and its folder in an export."""
    load: Callable[[], Content]
    """Called in a worker, and only if the case is selected. Use `functools.partial` on a module's function."""
    operator: str = _SEVERAL_OPERATORS
    """The row of the heat map."""
    dtype: str = _NO_TYPE
    """The column of the heat map: the element type of the first input."""

    @staticmethod
    def of(name: str, content: Content) -> "Case":
        """A case whose content is at hand, labelled by its model."""
        return Case(name, functools.partial(_at_hand, content), *labels(content.model))


@dataclass(frozen=True)
class Suite:
    name: str
    cases: Sequence[Case]
    omitted: Mapping[str, str] = field(default_factory=dict)
    """What the suite should cover but has no case for, each with the reason."""


def labels(model: onnx.ModelProto) -> tuple[str, str]:
    """The operator that a model tests, and the type of its first input."""
    operators = {_operator_label(node) for node in model.graph.node}
    if len(operators) > 1:
        operators.discard("Constant")
    operator = operators.pop() if len(operators) == 1 else _SEVERAL_OPERATORS
    return operator, _type_label(model.graph.input[0].type) if model.graph.input else _NO_TYPE


def _operator_label(node: onnx.NodeProto) -> str:
    label = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}::{node.op_type}"
    return one_line(str(label))  # protobuf gives bytes for a name that is not UTF-8.


def _type_label(kind: onnx.TypeProto) -> str:
    if 0 < kind.tensor_type.elem_type <= len(dtypes.ALL):
        return dtypes.display_name(dtypes.from_code(kind.tensor_type.elem_type))
    return (kind.WhichOneof("value") or _NO_TYPE).removesuffix("_type")


def _at_hand(content: Content) -> Content:
    return content
