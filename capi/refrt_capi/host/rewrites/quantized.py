"""Keeps a quantized graph in the form that plugins look for: each node between its own dequantizers and quantizers."""

from collections.abc import Sequence

import onnx_ir as ir

from refrt.model import graphs
from refrt.values import dtypes
from refrt_capi.api.schemas import CONTRIB_DOMAIN
from refrt_capi.host.rewrites.editor import GraphEditor

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"


def is_per_tensor(node: ir.Node | None, *operators: str) -> bool:
    """Whether it is one of these two operators, with one scale for the whole tensor."""
    if node is None or node.op_type not in operators or node.domain not in ("", CONTRIB_DOMAIN):
        return False
    scale = node.inputs[1]
    return scale is not None and scale.const_value is not None and scale.const_value.size == 1


def separate_dequantizers(editor: GraphEditor, offered: Sequence[ir.Node]) -> None:
    """Give each reader of a DequantizeLinear one of its own, so that a plugin can take the two together."""
    free = set(offered)
    for node in offered:
        if node.op_type != DEQUANTIZE or node.domain not in ("", CONTRIB_DOMAIN):
            continue
        (value,) = node.outputs
        uses = [use for use in value.uses() if use.node in free]
        has_other_readers = value.is_graph_output() or len(uses) < len(value.uses())
        for reader, position in uses[not has_other_readers :]:
            copy = _like(editor, node, DEQUANTIZE, node.inputs[0], editor.twin(value, "copy"))
            copy.attributes.update(node.attributes)
            editor.graph.insert_after(node, copy)
            reader.replace_input_with(position, copy.outputs[0])


def requantized(editor: GraphEditor, mover: ir.Node, model: ir.Node | None) -> list[ir.Node]:
    """`mover`, which moves quantized elements, between a dequantizer and a quantizer like `model` if that is exact."""
    if model is None or not is_per_tensor(model, QUANTIZE, DEQUANTIZE) or len(model.inputs) < 3:
        return [mover]
    scale, zero = graphs.constant(model.inputs[1]), graphs.constant(model.inputs[2])
    assert scale is not None
    narrow = zero is not None and zero.dtype.kind in "iu" and zero.dtype.itemsize <= 2
    if not (narrow and scale.dtype == dtypes.FLOAT32 and 1e-30 < scale.item() < 1e30):
        return [mover]
    source, (result,) = mover.inputs[0], mover.outputs
    assert source is not None
    real, requantized = editor.twin(source, "real"), editor.twin(result, "quantized")
    real.type = result.type = ir.TensorType(ir.DataType.FLOAT)
    mover.replace_input_with(0, real)
    return [_like(editor, model, DEQUANTIZE, source, real), mover, _like(editor, model, QUANTIZE, result, requantized)]


def _like(editor: GraphEditor, model: ir.Node, operator: str, source: ir.Value | None, output: ir.Value) -> ir.Node:
    """A node with the scale and the zero point of `model`."""
    node = editor.add(operator, [source, *model.inputs[1:]], output)
    node.domain, node.version = model.domain, model.version
    return node
