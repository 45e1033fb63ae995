"""Moves a constant factor from a matrix product's second operand to its first."""

from typing import NamedTuple

import onnx_ir as ir

from refrt.model import graphs, tensors
from refrt.passes.nodes import Semantics
from refrt.values import dtypes
from refrt.values.arrays import Array

_MIN_FACTOR = 2.0**-8  # Factors from here to 1 cannot take a product out of range when they trade places.


class _Scaling(NamedTuple):
    """A Mul node, and the position and content of its constant factor."""

    node: ir.Node
    position: int
    factor: Array


def merge_scales(graph: ir.Graph, semantics: Semantics) -> None:
    """(q * s) @ (k * t) becomes (q * st) @ k.

    torch exports attention in the first form, which copies a whole key cache for each token.
    """
    scalings: dict[ir.Value | None, _Scaling] = {}
    for node in graph:
        if scaling := _scaling(node, semantics):
            scalings[node.outputs[0]] = scaling
        elif semantics.is_standard(node, "MatMul"):
            first, second = map(scalings.get, node.inputs)
            if first and second and first.factor.dtype == second.factor.dtype:
                merged = ir.Value(name=f"{first.node.outputs[0].name}/merged_scale")
                first.node.replace_input_with(first.position, merged)
                graphs.make_constant(merged, tensors.from_array((first.factor * second.factor)[...]), graph)
                node.replace_input_with(1, second.node.inputs[1 - second.position])


def _scaling(node: ir.Node, semantics: Semantics) -> _Scaling | None:
    """What the node is, if it multiplies by a modest scalar for a single reader."""
    if not semantics.is_standard(node, "Mul") or node.attributes:
        return None
    if len(node.outputs[0].uses()) > 1 or node.outputs[0].is_graph_output():
        return None
    for position, operand in enumerate(node.inputs):
        if operand is not None and operand.const_value is not None and operand.const_value.shape.rank() == 0:
            factor = tensors.to_array(operand.const_value)
            if factor.dtype in (dtypes.FLOAT32, dtypes.FLOAT64) and _MIN_FACTOR <= abs(factor) <= 1:
                return _Scaling(node, position, factor)
    return None
