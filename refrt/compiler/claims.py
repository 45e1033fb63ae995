"""Which nodes the compiler takes, and why it declines the others."""

import math
from collections.abc import Collection, Mapping, Sequence

import onnx_ir as ir

from refrt.compiler import shape_arithmetic
from refrt.compiler.lowering.table import ANY, Lowering, lowering_of
from refrt.errors import RefrtError
from refrt.model import graphs
from refrt.ops.kernel import Kernel
from refrt.ops.registry import is_builtin
from refrt.passes.nodes import Semantics
from refrt.values.dtypes import DType, display_name

_SIZE_SOURCES = frozenset({"Shape", "Size"})


def declined_nodes(
    nodes: Sequence[ir.Node], semantics: Semantics, types: Collection[DType], refused: Mapping[ir.Node, str]
) -> dict[ir.Node, str]:
    """The nodes that it cannot compile for a back end with these types, each with its reason.

    `refused` has those that the back end does not want, for reasons of its own.
    """
    declined = {}
    from_data: set[ir.Value] = set()  # What only a kernel can compute, and so cannot decide a shape in its partition.
    for node in nodes:
        reason = refused.get(node) or _reason(node, semantics, types, from_data)
        if reason is not None:
            declined[node] = reason
            continue
        known = (shape_arithmetic.covers(node) or _fills_a_shape(node)) and from_data.isdisjoint(node.inputs)
        if (not known or _picks_from_a_feed(node)) and node.op_type not in _SIZE_SOURCES:
            from_data.update(node.outputs)
    return declined


def _fills_a_shape(node: ir.Node) -> bool:
    """Exporters fill up the shape of an Expand, and the widths of a Pad, with constant integers."""
    return node.op_type == "ConstantOfShape" and graphs.dtype_of(node.outputs[0]) in shape_arithmetic.TYPES


def _picks_from_a_feed(node: ir.Node) -> bool:
    """Whether it picks from an input that may be long, such as a batch's lengths, which is no shape to follow."""
    source = node.inputs[0] if node.op_type in ("Gather", "Slice") else None
    if source is None or not source.is_graph_input():
        return False
    shape = source.shape
    return shape is None or not shape.is_static() or math.prod(shape.numpy()) > shape_arithmetic.MAX_ELEMENTS


def is_dequantized_weight(node: ir.Node | None) -> bool:
    """Whether the node is evaluated while tracing, whatever its types, so that its result can be packed."""
    return (
        node is not None
        and node.op_type == "DequantizeLinear"
        and node.domain in ("", "com.microsoft")
        and all(value is None or value.const_value is not None for value in node.inputs)
        and graphs.dtype_of(node.outputs[0]) in ANY
    )


def _reason(node: ir.Node, semantics: Semantics, held: Collection[DType], from_data: set[ir.Value]) -> str | None:
    lowering = lowering_of(node)
    if lowering is None:
        return "it has no kernel for this operator"
    if semantics.double:
        return "it does not compute in float64"
    try:
        kernel = semantics.kernel(node)
        types = [graphs.dtype_of(value) for value in node.inputs]
        if any(value is not None and dtype is None for value, dtype in zip(node.inputs, types, strict=True)):
            return "an input is not known to be a tensor of a certain type"
        kernel.check_types(types)
    except RefrtError:
        return "the node is not valid"
    if not is_builtin(kernel.operator):
        return "the operator has been replaced by a custom one"
    if is_dequantized_weight(node):
        return None
    return _misfit(node, kernel, lowering, held) or _unknown_operand(node, lowering, from_data)


def _misfit(node: ir.Node, kernel: Kernel, lowering: Lowering, held: Collection[DType]) -> str | None:
    if kernel.signature.version < lowering.since:
        return f"it has no kernel for versions before {lowering.since}"
    for position, value in enumerate((*node.inputs, *node.outputs)):
        dtype = graphs.dtype_of(value)
        usable = dtype in held or (position < len(node.inputs) and lowering.input_name(position) in lowering.converts)
        if value is not None and value.name and (not usable or (position == 0 and dtype not in lowering.types)):
            return f"it has no kernel for {'an unknown type' if dtype is None else display_name(dtype)} here"
    for name in node.attributes:
        if not lowering.takes(name):
            return f"it has no kernel with the attribute {name}"
    return lowering.declines(node, kernel.attributes) if lowering.declines else None


def _unknown_operand(node: ir.Node, lowering: Lowering, from_data: set[ir.Value]) -> str | None:
    for position, value in enumerate(node.inputs):
        name = lowering.input_name(position)
        if value is None or value.const_value is not None:
            continue
        if name in lowering.sizes and value in from_data:
            return f"its input {name} decides a shape, and depends on data"
        producer = value.producer()
        if name in lowering.constants and not (is_dequantized_weight(producer) and value.graph is node.graph):
            return f"its input {name} is not a constant"
    return None
