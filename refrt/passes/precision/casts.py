"""The edits that both changes of precision make: new values, casts between them, and converted weights."""

import itertools

import onnx_ir as ir

from refrt.model import graphs, tensors
from refrt.values import dtypes

_FIRST_OPSET_WITH_NUMBERED_TYPES = 6
_FIRST_OPSET_WITH_BFLOAT16 = 13


class Editor:
    """Adds values and casts to a model, under names that it does not have yet."""

    def __init__(self, model: ir.Model) -> None:
        self._names = {value.name for graph in graphs.all_graphs(model.graph) for value in graphs.own_values(graph)}
        opset = model.graph.opset_imports.setdefault("", _FIRST_OPSET_WITH_BFLOAT16)
        self._opset = max(opset, _FIRST_OPSET_WITH_NUMBERED_TYPES)

    def value(self, like: ir.Value, element_type: ir.DataType) -> ir.Value:
        candidates = (f"{like.name}/{element_type.name.lower()}{number or ''}" for number in itertools.count())
        name = next(name for name in candidates if name not in self._names)
        self._names.add(name)
        return ir.Value(name=name, type=ir.TensorType(element_type), shape=like.shape and like.shape.copy())

    def cast(self, source: ir.Value, target: ir.Value) -> ir.Node:
        assert target.dtype is not None
        attributes = [ir.AttrInt64("to", target.dtype)]
        has_bfloat16 = ir.DataType.BFLOAT16 in (source.dtype, target.dtype)
        opset = max(self._opset, _FIRST_OPSET_WITH_BFLOAT16) if has_bfloat16 else self._opset
        return ir.Node("", "Cast", [source], attributes, outputs=[target], version=opset, name=target.name)

    def cast_after(self, node: ir.Node, position: int, element_type: ir.DataType) -> ir.Value:
        """Let readers of a node's output read it as `element_type`, under its old name. Returns that new value."""
        old = node.outputs[position]
        new = self.value(old, element_type)
        old.name, new.name = new.name, old.name
        graphs.redirect(old, new)
        graphs.replace_output(old, new)
        node.append(self.cast(old, new))
        return new


def element_type_of(value: ir.Value | None) -> ir.DataType | None:
    return value.dtype if value is not None and isinstance(value.type, ir.TensorType) else None


def converted(tensor: ir.TensorProtocol, element_type: ir.DataType) -> ir.TensorProtocol:
    dtype = dtypes.from_code(element_type)
    return tensors.deferred(lambda: tensors.to_array(tensor).astype(dtype), dtype, tensor.shape.numpy(), None)
