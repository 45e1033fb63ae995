"""Turns Constant nodes, and nodes that read only constants, into initializers."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from refrt import limits
from refrt.model import graphs, tensors, wire
from refrt.ops.failures import located
from refrt.ops.kernel import Kernel
from refrt.passes.nodes import Semantics
from refrt.values import dtypes
from refrt.values.arrays import Array

# Folding the first two would hide from providers that a weight is quantized, and would multiply its size.
# An initializer cannot have the type of the third.
_KEPT = frozenset({"DequantizeLinear", "DequantizePacked", "Optional"})
# A large result of these is a recipe, not a second copy of its weight.
_DEFERRED = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_LONGEST_RECIPE = 8


def lift_constants(graph: ir.Graph, semantics: Semantics) -> None:
    lifted = [node for node in graph if semantics.is_standard(node, "Constant")]
    for node in lifted:
        value = node.attributes.get("value")
        counts = len(node.inputs), len(node.attributes), len(node.outputs)
        if value is not None and value.type == ir.AttributeType.TENSOR and counts == (0, 1, 1):
            tensor = value.as_tensor()  # As it stands, so that a large one is not read yet.
        else:
            try:
                tensor = tensors.from_array(semantics.kernel(node)()[0])
            except Exception as error:
                raise located(error, graphs.describe_node(node)) from error
        graphs.make_constant(node.outputs[0], tensor, graph)
    graphs.remove_nodes(graph, lifted)


def fold_constants(graph: ir.Graph, semantics: Semantics) -> None:
    """Fold within `graph` and its subgraphs, which share one budget."""
    folder = _Folder(semantics)
    for inner in graphs.all_graphs(graph):
        for node in inner:
            if all(value is None or value.const_value is not None for value in node.inputs):
                folder.fold(node, inner)


class _Folder:
    def __init__(self, semantics: Semantics) -> None:
        self._semantics = semantics
        self._room = limits.MAX_FOLDED_TOTAL_BYTES
        self._held: dict[ir.Value, int] = {}
        self._steps: dict[ir.Value, int] = {}  # For a deferred value, the length of its recipe.

    def fold(self, node: ir.Node, graph: ir.Graph) -> None:
        if node.op_type in _KEPT or not self._semantics.is_pure(node):
            return
        defers = self._defers(node)
        try:
            kernel = self._semantics.kernel(node)
            results = [_deferred(node, kernel)] if defers else self._computed(node, kernel)
        except Exception:  # The node may lie in a branch that never runs; if it does run, it reports the failure.
            return
        if results is None:
            return
        operands = _operands(node)
        for value, result in zip(node.outputs, results, strict=True):
            if value.name:
                new = graphs.make_constant(value, result, graph)
                if defers:
                    self._steps[new] = self._steps.get(operands[0], 0) + 1
                    self._held.pop(operands[0], None)  # The recipe keeps it alive, so its room never comes back.
                elif (size := _size(result)) >= wire.LARGE:
                    self._held[new] = size
                    self._room -= size
        graphs.remove_nodes(graph, [node])
        if not defers:
            self._release(operands)

    def _defers(self, node: ir.Node) -> bool:
        source = node.inputs[0] if self._semantics.is_standard(node, *_DEFERRED) else None
        if source is None or source.const_value is None or self._steps.get(source, 0) >= _LONGEST_RECIPE:
            return False
        types = source.const_value.dtype, node.outputs[0].dtype
        return _size(source.const_value) >= wire.LARGE and ir.DataType.STRING not in types

    def _computed(self, node: ir.Node, kernel: Kernel) -> Sequence[ir.TensorProtocol] | None:
        read = sum(_size(value.const_value) for value in _operands(node) if value.const_value is not None)
        allowance = min(read + limits.MAX_FOLDED_BYTES, max(self._room, wire.LARGE))
        if read > allowance and node.op_type not in ("Shape", "Size"):
            return None
        with np.errstate(all="ignore"), limits.tensor_size_cap(allowance):
            results = kernel(*map(graphs.constant, node.inputs))
        if all(isinstance(result, np.ndarray) for result in results) and sum(y.nbytes for y in results) <= allowance:
            return [tensors.from_array(result) for result in results]
        return None

    def _release(self, operands: list[ir.Value]) -> None:
        """Drop the large steps of a chain as it is folded, rather than at its end."""
        for value in operands:
            if value in self._held and value.graph is not None and not (value.uses() or value.is_graph_output()):
                del value.graph.initializers[str(value.name)]
                value.const_value = None
                self._room += self._held.pop(value)


def _operands(node: ir.Node) -> list[ir.Value]:
    return list(dict.fromkeys(graphs.operands(node)))


def _size(tensor: ir.TensorProtocol) -> int:
    """In memory, where a narrow type takes a whole byte."""
    return math.prod(tensor.shape.numpy()) * dtypes.from_code(tensor.dtype).itemsize


def _deferred(node: ir.Node, kernel: Kernel) -> ir.TensorProtocol:
    source, others = node.inputs[0], [graphs.constant(value) for value in node.inputs[1:]]
    assert source is not None and source.const_value is not None
    weight = source.const_value
    dtype, shape = dtypes.from_code(weight.dtype), weight.shape.numpy()

    def compute() -> Array:
        with np.errstate(all="ignore"):
            result: Array = kernel(tensors.to_array(weight), *others)[0]
        return result

    # A stand-in without memory tells the result's form, and raises what the weight would.
    if node.op_type == "Cast":
        return tensors.deferred(compute, kernel(np.empty(0, dtype))[0].dtype, shape, None)
    return tensors.deferred(compute, dtype, kernel(np.broadcast_to(np.zeros((), dtype), shape), *others)[0].shape, None)
