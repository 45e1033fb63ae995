"""Finds what a graph demands of an input, by following it to the nodes that use it.

The nodes have not been checked against their schemas. A damaged one demands nothing; a session will say what is wrong.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from refrt.model import graphs
from refrt.values import dtypes

# Operators whose first output holds only elements of their first input (of any input, for Concat).
_CARRIERS = frozenset(
    {"Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
    | {"Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
_SHAPE_KEEPERS = frozenset({"Cast", "DequantizeLinear", "Identity", "QuantizeLinear"})
# For an operator's input of indices: the input that they index, and the attribute that gives the axis, or the axis.
_INDEXED: dict[tuple[str, int], tuple[int, str | int]] = {
    ("ArrayFeatureExtractor", 1): (0, -1),
    ("EmbedLayerNormalization", 0): (2, 0),
    ("EmbedLayerNormalization", 1): (4, 0),
    ("EmbedLayerNormalization", 8): (3, 0),
    ("Gather", 1): (0, "axis"),
    ("GatherBlockQuantized", 1): (0, "gather_axis"),
    ("GatherElements", 1): (0, "axis"),
    ("NegativeLogLikelihoodLoss", 1): (0, 1),
    ("Scatter", 1): (0, "axis"),
    ("ScatterElements", 1): (0, "axis"),
    ("SoftmaxCrossEntropyLoss", 1): (0, 1),
}
# Each of the following names an operator, and the position of its input.
_POSITIVE = frozenset(
    {("BatchNormalization", 4), ("DequantizeLinear", 1), ("Div", 1), ("Log", 0), ("Mod", 1), ("Pow", 0)}
    | {("QuantizeLinear", 1), ("Reciprocal", 0), ("Sqrt", 0)}
)
_COUNTS = frozenset({("ConstantOfShape", 0), ("Loop", 0), ("Range", 1), ("Range", 2), ("Tile", 1), ("TopK", 1)})
_LENGTHS = frozenset({("GRU", 4), ("LSTM", 4), ("RNN", 4), ("ReverseSequence", 1)})
_COORDINATES = frozenset({("GatherND", 1), ("ScatterND", 1)})
_MAX_PRODUCERS = 8
_Kind = ir.AttributeType


@dataclass(frozen=True)
class _Demands:
    bound: int | None
    """The rows of the smallest table that the input indexes."""
    positive: bool
    counts: bool
    """Whether it gives a size, or a number of steps."""
    lengths_of: tuple[str, int] | None
    """The value, and its axis, whose sequences' lengths it gives."""


def demands_on(value: ir.Value) -> _Demands:
    uses = list(_uses(value))
    places = {(node.op_type, position) for node, position in uses}
    bounds = [bound for node, position in uses if (bound := _bound(node, position)) is not None]
    measured = [
        (str(node.inputs[0].name), _integer(node, "layout", _integer(node, "time_axis", 0)))
        for node, position in uses
        if (node.op_type, position) in _LENGTHS and node.inputs[0] is not None
    ]
    positive, counts = bool(places & _POSITIVE), bool(places & _COUNTS)
    return _Demands(min(bounds, default=None), positive, counts, next(iter(measured), None))


def sizes_from_weights(value: ir.Value) -> tuple[int | None, dict[int, int]]:
    """The rank and the sizes, by axis, that the weights which meet `value` ask for."""
    for node, position in _uses(value, _SHAPE_KEEPERS):
        weights = _shape(node.inputs[1]) if position == 0 and len(node.inputs) > 1 else ()
        if len(weights) < 2 or weights[0] is None or weights[1] is None:
            continue
        if node.op_type in ("Conv", "ConvInteger", "FusedConv"):
            return len(weights), {1: weights[1] * max(_integer(node, "group", 1), 1)}
        if node.op_type == "ConvTranspose":
            return len(weights), {1: weights[0]}
        if node.op_type == "MatMul" and len(weights) == 2:
            return 2, {-1: weights[0]}
        if node.op_type == "Gemm":
            axis = 0 if _integer(node, "transA", 0) else 1
            return 2, {axis: weights[1] if _integer(node, "transB", 0) else weights[0]}
    return None, {}


def known_keys(value: ir.Value, key_type: ir.DataType) -> list[Any]:
    """The vocabulary of a DictVectorizer that reads a map."""
    is_text = key_type == ir.DataType.STRING
    name, kind = ("string_vocabulary", _Kind.STRINGS) if is_text else ("int64_vocabulary", _Kind.INTS)
    for node, _ in value.uses():
        if node.op_type == "DictVectorizer" and (keys := _attribute(node, name, kind)):
            return list(dict.fromkeys(keys))
    return []


def _uses(value: ir.Value, through: frozenset[str] = _CARRIERS) -> Iterator[tuple[ir.Node, int]]:
    waiting, seen = [value], {value}
    while waiting:
        for node, position in waiting.pop().uses():
            yield node, position
            if node.op_type in through and (position == 0 or node.op_type == "Concat"):
                waiting += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)


def _bound(node: ir.Node, position: int) -> int | None:
    """A table whose size is not known has at least its first row."""
    if (node.op_type, position) in _COORDINATES:
        return min((size or 1 for size in _shape(node.inputs[0])), default=1)
    if (node.op_type, position) == ("OneHot", 0) and len(node.inputs) > 1:
        return _positive_count(node.inputs[1])
    if (node.op_type, position) not in _INDEXED:
        return None
    table, axis = _INDEXED[node.op_type, position]
    shape = _shape(node.inputs[table]) if table < len(node.inputs) else ()
    axis = _integer(node, axis, 0) if isinstance(axis, str) else axis
    return (shape[axis] or 1) if -len(shape) <= axis < len(shape) else 1


def _positive_count(value: ir.Value | None) -> int | None:
    count = graphs.constant(value)
    if count is None or count.size != 1 or count.dtype not in dtypes.INTEGERS | dtypes.FLOATS:
        return None
    return int(count.item()) if 1 <= count.item() < math.inf else None


def _shape(value: ir.Value | None) -> tuple[int | None, ...]:
    """The shape of a weight or an input, seen through the nodes that exporters put after one; () if it is unknown."""
    for _ in range(_MAX_PRODUCERS):
        if value is None:
            break
        node = value.producer()
        if value.const_value is not None:
            return tuple(value.const_value.shape.numpy())
        if node is not None and node.op_type == "Constant" and "value" in node.attributes:
            tensor = _attribute(node, "value", _Kind.TENSOR)
            return () if tensor is None else tuple(tensor.shape.numpy())
        if node is None or node.op_type not in _SHAPE_KEEPERS or not node.inputs:
            return tuple(size if isinstance(size, int) else None for size in value.shape or ())
        value = node.inputs[0]
    return ()


def _attribute(node: ir.Node, name: str, kind: ir.AttributeType) -> Any:
    attribute = node.attributes.get(name)
    return attribute.value if attribute is not None and attribute.type == kind else None


def _integer(node: ir.Node, name: str, default: int) -> int:
    value = _attribute(node, name, _Kind.INT)
    return default if value is None else int(value)
