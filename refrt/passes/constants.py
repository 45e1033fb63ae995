"""Turns Constant nodes, and nodes that read only constants, into initializers."""

from collections import Counter

import numpy as np
import onnx_ir as ir

from refrt import limits
from refrt.model import graphs, tensors, wire
from refrt.ops.failures import located
from refrt.ops.kernel import Kernel
from refrt.passes.costs import READS_ONLY_THE_SHAPE, Cost, cost_of, size_in_memory
from refrt.passes.nodes import Semantics
from refrt.values import dtypes
from refrt.values.arrays import Array

# Folding the first two would hide from providers that a weight is quantized, and would multiply its size.
# An initializer cannot have the type of the third.
_KEPT = frozenset({"DequantizeLinear", "DequantizePacked", "Optional"})
# A large result of these is a recipe, not a second copy of its weight.
_DEFERRED = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_MAX_RECIPE_LENGTH = 8
_STEPS_FOR_EACH_WEIGHT_BYTE = 16  # A larger model rightly has more to fold.
_ALWAYS_ALLOWED = 2048  # Bytes and steps for a node once the budget is spent, so that shape arithmetic still folds.


def lift_constants(graph: ir.Graph, semantics: Semantics) -> None:
    lifted = [node for node in graph if semantics.is_standard(node, "Constant")]
    for node in lifted:
        content = _content(node, semantics)
        graphs.make_constant(node.outputs[0], content, graph)
    graphs.remove_nodes(graph, lifted)


def _content(node: ir.Node, semantics: Semantics) -> ir.TensorProtocol:
    value = node.attributes.get("value")
    counts = len(node.inputs), len(node.attributes), len(node.outputs)
    if value is not None and value.type == ir.AttributeType.TENSOR and counts == (0, 1, 1):
        return value.as_tensor()  # As it stands, so that a large one is not read yet.
    try:
        return tensors.from_array(semantics.kernel(node)()[0])
    except Exception as error:
        raise located(error, graphs.describe_node(node)) from error


def fold_constants(graph: ir.Graph, semantics: Semantics) -> None:
    """Fold within `graph` and its subgraphs, which share one budget of memory and one of work."""
    folder = _Folder(semantics, limits.MAX_FOLDING_STEPS + _STEPS_FOR_EACH_WEIGHT_BYTE * _weight_bytes(graph))
    for inner in graphs.all_graphs(graph):
        folder.fold(inner)


def _weight_bytes(graph: ir.Graph) -> int:
    """A weight that the calls of a function share counts once."""
    weights = [value.const_value for inner in graphs.all_graphs(graph) for value in inner.initializers.values()]
    return sum({id(weight): size_in_memory(weight) for weight in weights if weight is not None}.values())


class _Folder:
    def __init__(self, semantics: Semantics, steps: int) -> None:
        self._semantics = semantics
        self._steps_left = steps
        self._bytes_left = limits.MAX_FOLDED_TOTAL_BYTES
        self._recipe_lengths: Counter[ir.Value | None] = Counter()
        # For a large result, how many readers must still be folded before its memory is free again.
        self._readers_left: dict[ir.Value, int] = {}

    def fold(self, graph: ir.Graph) -> None:
        folded = []
        for node in graph:
            if self._is_foldable(node) and self._fold_node(node, graph):
                folded.append(node)
        graphs.remove_nodes(graph, folded)

    def _is_foldable(self, node: ir.Node) -> bool:
        reads_constants = all(value is None or value.const_value is not None for value in node.inputs)
        return reads_constants and node.op_type not in _KEPT and self._semantics.is_pure(node)

    def _fold_node(self, node: ir.Node, graph: ir.Graph) -> bool:
        """Whether constants took the place of the node's outputs."""
        defers = self._defers(node)
        try:
            kernel = self._semantics.kernel(node)
            results = (self._deferred if defers else self._computed)(node, kernel, cost_of(node, kernel.operator))
        except Exception:  # The node may lie in a branch that never runs; if it does run, it reports the failure.
            return False
        if results is None:
            return False
        for old, result in zip(node.outputs, results, strict=True):
            if old.name and defers:
                new = graphs.make_constant(old, result, graph)
                self._recipe_lengths[new] = self._recipe_lengths[node.inputs[0]] + 1
            elif old.name:
                self._hold(graphs.make_constant(old, result, graph), size_in_memory(result))
        if not defers:  # A recipe keeps its weight alive.
            self._release_inputs(node)
        return True

    def _defers(self, node: ir.Node) -> bool:
        source = node.inputs[0] if self._semantics.is_standard(node, *_DEFERRED) else None
        if source is None or source.const_value is None or self._recipe_lengths[source] >= _MAX_RECIPE_LENGTH:
            return False
        element_types = source.const_value.dtype, node.outputs[0].dtype
        return ir.DataType.STRING not in element_types and size_in_memory(source.const_value) >= wire.LARGE

    def _affordable_bytes(self, cost: Cost) -> int:
        """How large the results may be, for the steps that are left. Negative if the node cannot even start."""
        return (max(self._steps_left, _ALWAYS_ALLOWED) - cost.fixed) // cost.per_result_byte

    def _deferred(self, node: ir.Node, kernel: Kernel, cost: Cost) -> list[ir.TensorProtocol] | None:
        """Its steps count too, because providers follow the recipe while the model loads."""
        recipe = _recipe(node, kernel)
        if size_in_memory(recipe) > self._affordable_bytes(cost):
            return None
        self._steps_left -= cost.fixed + size_in_memory(recipe)
        return [recipe]

    def _computed(self, node: ir.Node, kernel: Kernel, cost: Cost) -> list[ir.TensorProtocol] | None:
        measures = self._semantics.is_standard(node, *READS_ONLY_THE_SHAPE)
        operands = [value.const_value for value in set(graphs.operands(node)) if value.const_value is not None]
        read = 0 if measures else sum(map(size_in_memory, operands))
        room = min(read + limits.MAX_FOLDED_BYTES, max(self._bytes_left, _ALWAYS_ALLOWED))
        allowance = min(room, self._affordable_bytes(cost))
        if read > room or allowance < 0:
            return None
        self._steps_left -= cost.fixed
        with np.errstate(all="ignore"), limits.tensor_size_cap(allowance):
            results = kernel(_stand_in(operands[0])) if measures else kernel(*map(graphs.constant, node.inputs))
        if not all(isinstance(result, np.ndarray) for result in results):
            return None
        written = sum(result.nbytes for result in results)
        self._steps_left -= written * cost.per_result_byte
        return [tensors.from_array(result) for result in results] if written <= room else None

    def _hold(self, value: ir.Value, size: int) -> None:
        self._bytes_left -= size
        if size >= wire.LARGE and not value.is_graph_output():
            self._readers_left[value] = len(value.uses())

    def _release_inputs(self, node: ir.Node) -> None:
        """Drop the large links of a chain as it is folded, rather than at its end."""
        for value in graphs.operands(node):
            if value not in self._readers_left:
                continue
            self._readers_left[value] -= 1
            if not self._readers_left[value]:
                assert value.graph is not None and value.const_value is not None
                self._bytes_left += size_in_memory(value.const_value)
                del value.graph.initializers[str(value.name)]
                value.const_value = None


def _stand_in(tensor: ir.TensorProtocol) -> Array:
    """An array of the tensor's type and shape that takes no memory."""
    return np.broadcast_to(np.zeros((), dtypes.from_code(tensor.dtype)), tensor.shape.numpy())


def _recipe(node: ir.Node, kernel: Kernel) -> ir.TensorProtocol:
    source, others = node.inputs[0], [graphs.constant(value) for value in node.inputs[1:]]
    assert source is not None and source.const_value is not None
    weight = source.const_value

    def compute() -> Array:
        with np.errstate(all="ignore"):
            result: Array = kernel(tensors.to_array(weight), *others)[0]
        return result

    # A stand-in tells the result's form, and raises what the weight would.
    stand_in = _stand_in(weight)
    if node.op_type == "Cast":
        return tensors.deferred(compute, kernel(np.empty(0, stand_in.dtype))[0].dtype, stand_in.shape, None)
    return tensors.deferred(compute, stand_in.dtype, kernel(stand_in, *others)[0].shape, None)
