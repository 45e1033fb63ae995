"""Rewrites a graph to hold its floats in float16: by fixed rules for decoding, or in chosen nodes."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from refrt.model import graphs
from refrt.ops.registry import is_builtin
from refrt.passes.costs import READS_ONLY_THE_SHAPE
from refrt.passes.nodes import Semantics
from refrt.passes.precision.casts import Editor, converted, element_type_of

_Type = ir.DataType
# The results of these leave the range of float16 easily; they are the makings of a normalization that is spelled out.
_ALWAYS_WIDE = frozenset(
    {"CumSum", "Exp", "Pow", "Reciprocal", "Sqrt"}
    | {f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Mean", "Prod", "Sum", "SumSquare")}
)
_STAY_WIDE = frozenset({"Add", "Clip", "Div", "Log", "Max", "Min", "Mul", "Neg", "Sub", "Sum", "Where"})
_TAKE_WEIGHTS = frozenset({"Conv", "ConvTranspose", "Einsum", "Gather", "Gemm", "MatMul"})
_HALF = np.finfo(np.float16)
# Any float type will do for the later inputs of these, which only describe the first, and runtimes expect float32.
_DESCRIBED_BY_FLOATS = frozenset({"Dropout", "Resize"})


class HalfPlaces(NamedTuple):
    """The positions of the inputs and the outputs that become float16 when a node does."""

    inputs: list[int]
    outputs: list[int]


def compute_in_half(model: ir.Model, semantics: Semantics) -> None:
    """Hold the float32 inputs, outputs, weights and activations of a graph in float16.

    Kernels accumulate in float32 by themselves. Nodes that need its range, or that take no float16, keep float32.
    """
    _Halver(model, semantics).run()


def halve_nodes(model: ir.Model, semantics: Semantics, nodes: Collection[ir.Node]) -> None:
    """Compute these nodes in float16. The interface keeps its types, and no cast comes between two other nodes."""
    _Halver(model, semantics).run_on(nodes)


def half_places(node: ir.Node, semantics: Semantics) -> HalfPlaces | None:
    """None if the node has no float16 form. Element types must have been inferred."""
    found = semantics.lookup(node)
    if found is None or not is_builtin(found[0]) or graphs.subgraphs(node):
        return None
    if any(value is not None and value.type is None for value in node.inputs):
        return None
    signature = found[1]
    operands = node.inputs[:1] if node.op_type in _DESCRIBED_BY_FLOATS else node.inputs
    inputs = [i for i, value in enumerate(operands) if element_type_of(value) == _Type.FLOAT]
    if signature.standard:
        inputs = [i for i in inputs if "tensor(float16)" in (signature.input(i).allowed or ())]
    variables = {signature.input(position).variable for position in inputs}
    outputs = [i for i, value in enumerate(node.outputs) if signature.output(i).variable in variables and value.name]
    if any(element_type_of(node.outputs[position]) != _Type.FLOAT for position in outputs):
        return None
    return HalfPlaces(inputs, outputs) if outputs or (inputs and node.op_type in READS_ONLY_THE_SHAPE) else None


class _Halver:
    """Gives float32 values float16 twins, joins each pair by a cast, and in the end drops what nobody reads."""

    def __init__(self, model: ir.Model, semantics: Semantics) -> None:
        self._graph, self._semantics, self._editor = model.graph, semantics, Editor(model)
        self._twins: dict[ir.Value, ir.Value] = {}
        self._computed_in_half: set[ir.Value] = set()
        self._casts: list[ir.Node] = []

    def run(self) -> None:
        nodes = list(self._graph.all_nodes())
        self._halve_inputs()
        for node in nodes:
            if (places := half_places(node, self._semantics)) and self._suits_half(node, places):
                self._convert(node, places)
        self._halve_outputs()
        self._drop_unread()

    def run_on(self, chosen: Collection[ir.Node]) -> None:
        for node in list(self._graph.all_nodes()):
            measures_half = node.op_type in READS_ONLY_THE_SHAPE and node.inputs[0] in self._computed_in_half
            if (node in chosen or measures_half) and (places := half_places(node, self._semantics)):
                self._convert(node, places)
        self._drop_unread()
        for wide, half in self._twins.items():
            if graphs.is_unused(wide) and not wide.is_graph_input() and wide in self._computed_in_half:
                half.name = wide.name

    def _halve_inputs(self) -> None:
        for value in self._graph.inputs:
            if element_type_of(value) == _Type.FLOAT:
                wide = self._editor.value(value, _Type.FLOAT)
                graphs.redirect(value, wide)
                value.type = ir.TensorType(_Type.FLOAT16)
                self._insert(self._editor.cast(value, wide), self._graph, None)
                self._pair(wide, value)

    def _halve_outputs(self) -> None:
        for value in self._graph.outputs:
            if element_type_of(value) == _Type.FLOAT:
                twin, name = self._twin(value), value.name
                value.name = self._editor.value(value, _Type.FLOAT).name
                twin.name = name
                graphs.replace_output(value, twin)

    def _drop_unread(self) -> None:
        unread: dict[Any, list[ir.Node]] = {}
        for cast in reversed(self._casts):
            if graphs.is_unused(cast.outputs[0]):
                graphs.detach(cast)
                unread.setdefault(cast.graph, []).append(cast)
        for graph, casts in unread.items():
            graphs.remove_nodes(graph, casts)
        for value in self._twins:
            if value.is_initializer() and value.graph is not None and graphs.is_unused(value):
                del value.graph.initializers[str(value.name)]

    def _pair(self, wide: ir.Value, half: ir.Value) -> None:
        self._twins[wide] = half
        self._computed_in_half.add(wide)

    def _insert(self, cast: ir.Node, graph: Any, after: ir.Node | None) -> None:
        if after is not None:
            after.append(cast)
        elif len(graph):
            graph.insert_before(graph[0], cast)
        else:
            graph.append(cast)
        self._casts.append(cast)

    def _twin(self, value: ir.Value) -> ir.Value:
        if value not in self._twins:
            twin = self._twins[value] = self._editor.value(value, _Type.FLOAT16)
            if value.const_value is not None and value.graph is not None and not value.is_graph_input():
                twin.const_value = converted(value.const_value, _Type.FLOAT16)
                value.graph.initializers[str(twin.name)] = twin
            else:
                self._insert(self._editor.cast(value, twin), value.graph, value.producer())
        return self._twins[value]

    def _convert(self, node: ir.Node, places: HalfPlaces) -> None:
        for position, value in zip(places.inputs, _operands(node, places), strict=True):
            node.replace_input_with(position, self._twin(value))
        for position in places.outputs:
            wide = self._editor.cast_after(node, position, _Type.FLOAT)
            node.outputs[position].type = ir.TensorType(_Type.FLOAT16)
            self._casts.append(wide.producer() or node)
            self._pair(wide, node.outputs[position])

    def _suits_half(self, node: ir.Node, places: HalfPlaces) -> bool:
        floats = _operands(node, places)
        constants = [value for value in floats if value.const_value is not None]
        halves = [value in self._computed_in_half for value in floats if value.const_value is None]
        is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
        if node.op_type in _ALWAYS_WIDE or is_square or (node.op_type in _STAY_WIDE and not all(halves)):
            return False
        has_weight = node.op_type in _TAKE_WEIGHTS and any(map(is_matrix, constants))
        return (has_weight or any(halves)) and all(map(_fits_half, constants))


def _operands(node: ir.Node, places: HalfPlaces) -> list[ir.Value]:
    return [value for position in places.inputs if (value := node.inputs[position]) is not None]


def is_matrix(value: ir.Value) -> bool:
    """A weight, unlike a vector such as the frequencies of a rotary embedding, whose products need float32."""
    return value.const_value is not None and sum(size > 1 for size in value.const_value.shape.numpy()) >= 2


def _fits_half(value: ir.Value) -> bool:
    array = graphs.constant(value)
    assert array is not None
    finite = np.isfinite(array)
    largest = max(array.max(initial=0, where=finite), -array.min(initial=0, where=finite))
    return bool(largest == 0 or _HALF.smallest_normal <= largest <= _HALF.max)
