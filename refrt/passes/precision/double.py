"""Rewrites a graph to compute in double, so that its results can arbitrate between runtimes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.model import graphs, tensors
from refrt.ops.kernel import Kernel
from refrt.passes.nodes import Semantics
from refrt.passes.precision.casts import Editor, converted, element_type_of

_Type = ir.DataType
_WIDENED = (_Type.FLOAT16, _Type.BFLOAT16, _Type.FLOAT)
_LITERAL = "computes_in_declared_types"
_TYPE_ATTRIBUTES = {"DequantizeLinear": "output_dtype", "EyeLike": "dtype", "SequenceEmpty": "dtype"}


@dataclass(frozen=True)
class DoubleSemantics(Semantics):
    """Floats compute in double, except in the nodes whose meaning lies in the bits of a narrower type."""

    double: bool = True

    def kernel(self, node: ir.Node) -> Kernel:
        return Semantics(self.operators).kernel(node) if _LITERAL in node.meta else super().kernel(node)


def compute_in_double(model: ir.Model, semantics: Semantics) -> None:
    """Make every float16, bfloat16 and float32 value a double, but keep the rounding of explicit casts."""
    editor = Editor(model)
    narrow: set[ir.Value] = set()
    for node in list(model.graph.all_nodes()):
        if semantics.is_standard(node, "Cast", "CastLike", "BitCast"):
            narrow.update(_keep_meaning(node, editor))
        elif (node.domain, node.op_type) == ("com.microsoft", "MurmurHash3"):
            narrow.update(_read_as_declared(node, editor))
        elif semantics.is_standard(node, *_TYPE_ATTRIBUTES):
            name = _TYPE_ATTRIBUTES[node.op_type]
            if node.attributes.get_int(name) in _WIDENED:
                node.attributes[name] = ir.AttrInt64(name, _Type.DOUBLE)
        elif semantics.is_standard(node, "ConstantOfShape") and node.outputs[0].dtype in _WIDENED:
            fill = graphs.attributes(node).get("value", np.zeros(1))
            node.attributes["value"] = ir.AttrTensor("value", tensors.from_array(fill.astype(np.float64)))
    for graph in graphs.all_graphs(model.graph):
        for value in graphs.own_values(graph):
            if value.const_value is not None and value.const_value.dtype in _WIDENED:
                value.const_value = converted(value.const_value, _Type.DOUBLE)
            if value not in narrow:
                value.type = _doubled(value.type)


def _doubled(kind: Any) -> Any:
    if isinstance(kind, ir.TensorType):
        return ir.TensorType(_Type.DOUBLE) if kind.dtype in _WIDENED else kind
    return type(kind)(_doubled(kind.elem_type)) if isinstance(kind, ir.SequenceType | ir.OptionalType) else kind


def _read_as_declared(node: ir.Node, editor: Editor) -> list[ir.Value]:
    """Give a node that reads the bits of a narrow float that float. Returns the value that holds it, if any."""
    operand, source = node.inputs[0], element_type_of(node.inputs[0])
    if operand is None or source is None or source not in _WIDENED:
        return []
    narrow = editor.value(operand, source)
    node.prepend(editor.cast(operand, narrow))
    node.replace_input_with(0, narrow)
    node.meta[_LITERAL] = True
    return [narrow]


def _keep_meaning(node: ir.Node, editor: Editor) -> list[ir.Value]:
    """Fit one conversion to a graph of doubles. Returns the values that keep their narrow type."""
    source = element_type_of(node.inputs[0])
    if node.op_type == "CastLike":
        if (like := element_type_of(node.inputs[1])) is None:
            return []
        node.op_type = "Cast"
        node.resize_inputs(1)
        node.attributes["to"] = ir.AttrInt64("to", like)
    to = node.attributes["to"].value
    target = _Type.__members__.get(to.upper()) if isinstance(to, str) else to
    kept = _read_as_declared(node, editor) if node.op_type == "BitCast" or target == _Type.STRING else []
    if target not in _WIDENED:
        return kept
    narrows = source == _Type.DOUBLE if target == _Type.FLOAT else source != target
    if node.op_type == "BitCast" or narrows:
        node.outputs[0].type = ir.TensorType(_Type(target))
        editor.cast_after(node, 0, _Type.DOUBLE)
        return [*kept, node.outputs[0]]
    node.attributes["to"] = ir.AttrString("to", "DOUBLE") if isinstance(to, str) else ir.AttrInt64("to", _Type.DOUBLE)
    return kept
