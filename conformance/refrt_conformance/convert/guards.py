"""The nodes that stay in float32 whatever the error is on the data at hand, since other data would break them."""

import enum
from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from refrt.model import graphs
from refrt.passes.costs import READS_ONLY_THE_SHAPE
from refrt.passes.precision import is_matrix
from refrt.values.arrays import Array
from refrt_conformance.convert.multiplications import PRODUCTS
from refrt_conformance.convert.survey import magnitude


class Reason(enum.StrEnum):
    """Why a node stays in float32."""

    ERROR = "error"
    RANGE = "range"
    MASK = "mask"
    EPSILON = "epsilon"
    UNTESTED = "untested"


LARGEST_HALF = float(np.finfo(np.float16).max)
_SMALLEST_EPSILON = 2.0**-20  # Below it, float16 has fewer than five bits.

_MOVES = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose"}
    | {"Unsqueeze"}
)
_CARRY_MASKS = _MOVES | {
    *("Add", "Cast", "CastLike", "Clip", "ConstantOfShape", "Div", "Max", "Min", "Mul", "Neg", "Pad", "ReduceMax"),
    *("ScatterND", "Sub", "Sum", "Trilu", "Where"),
}
_TAKE_MASKS = frozenset({"Attention", "Exp", "LogSoftmax", "MultiHeadAttention", "ReduceLogSumExp", "Softmax"})
_ADD_EPSILONS = frozenset({"Add", "Clip", "Max"})
_CARRY_EPSILONS = _MOVES | {"Cast", "Pow", "Reciprocal", "Sqrt"}
_TAKE_EPSILONS = frozenset({"Div", "Log", "Mul"})


def on_activations(graph: ir.Graph) -> set[ir.Node]:
    """The nodes whose floats stem from a float input or from a weight.

    The others compute with sizes, positions and masks. That costs little, and needs more digits as the sizes grow.
    """
    inputs = [value for inner in graphs.all_graphs(graph) for value in inner.inputs]
    flowing = {value for value in inputs if value.const_value is None and _holds_floats(value)}
    found = set()
    for node in graph.all_nodes():
        operands = [value for value in node.inputs[: 1 if node.op_type == "CastLike" else None] if value is not None]
        takes_weights = node.op_type in PRODUCTS or node.op_type in _MOVES or bool(node.domain)
        has_weight = takes_weights and any(is_matrix(value) and _holds_floats(value) for value in operands)
        if has_weight or graphs.subgraphs(node) or not flowing.isdisjoint(operands):
            found.add(node)
            flowing.update(filter(_holds_floats, node.outputs))
    return {node for node in found if node.op_type not in READS_ONLY_THE_SHAPE}


def masked(graph: ir.Graph, by_infinity: bool = False) -> set[ir.Node]:
    """The nodes from a constant beyond float16 to the Softmax that it masks.

    In float16 the constant is infinite, and a row that is masked throughout gives NaN. A mask that is infinite
    already counts only with `by_infinity`.
    """

    def is_mask(x: Array) -> bool:
        return magnitude(x) > LARGEST_HALF or (by_infinity and bool(np.isinf(x).any()))

    ends = {node for node in graph.all_nodes() if node.op_type in _TAKE_MASKS}
    before_softmax = _spread(ends, lambda node: (n for n in node.predecessors() if n.op_type in _CARRY_MASKS))
    starts = [node for node in before_softmax if any(map(is_mask, _constants(node)))]
    return _spread(starts, lambda node: () if node in ends else before_softmax.intersection(node.successors()))


def with_epsilon(graph: ir.Graph) -> set[ir.Node]:
    """The nodes from a constant that float16 takes for 0 to the division or the logarithm that it protects."""

    def onward(node: ir.Node) -> Iterable[ir.Node]:
        readers = () if node.op_type in _TAKE_EPSILONS else node.successors()
        return (reader for reader in readers if reader.op_type in _CARRY_EPSILONS | _TAKE_EPSILONS)

    adders = [node for node in graph.all_nodes() if node.op_type in _ADD_EPSILONS]
    starts = [
        node for node in adders if any(x.size == 1 and 0 < x.item() < _SMALLEST_EPSILON for x in _constants(node))
    ]
    return _spread(starts, onward)


def _spread(starts: Iterable[ir.Node], onward: Callable[[ir.Node], Iterable[ir.Node]]) -> set[ir.Node]:
    found = set(waiting := list(starts))
    while waiting:
        new = set(onward(waiting.pop())) - found
        found |= new
        waiting += new
    return found


def _constants(node: ir.Node) -> list[Array]:
    """The float constants that a node reads or holds."""
    arrays = [graphs.constant(value) for value in node.inputs if value is not None and _holds_floats(value)]
    arrays += [np.asarray(x) for name, x in graphs.attributes(node).items() if name in ("min", "value")]
    return [x for x in arrays if x is not None and x.dtype.kind == "f"]


def _holds_floats(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()
