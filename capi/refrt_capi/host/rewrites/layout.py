"""Rewrites a plugin's share of a graph to images with the channels last.

An operator to which the layout matters moves to onnxruntime's NHWC domain, where its first input and output have the
channels last and its weights stay as they are. The nodes after it follow suit where they can, so that Transposes remain
only at the borders. A value is *turned* once its producer gives it with the channels last.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from refrt.model import graphs
from refrt_capi.api.schemas import CONTRIB_DOMAIN, NHWC_DOMAIN
from refrt_capi.host.rewrites.editor import GraphEditor
from refrt_capi.host.rewrites.quantized import DEQUANTIZE, QUANTIZE, is_per_tensor, requantized

DOMAINS = ("", CONTRIB_DOMAIN)
SENSITIVE = frozenset(
    {"Conv", "ConvTranspose", "FusedConv", "QLinearConv", "BatchNormalization", "InstanceNormalization", "LRN"}
    | {"AveragePool", "LpPool", "MaxPool", "MaxUnpool", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"}
    | {"QLinearAveragePool", "QLinearGlobalAveragePool", "DepthToSpace", "SpaceToDepth", "GridSample", "Resize"}
)
"""The operators that are converted unless the plugin says otherwise."""

_UNARY = frozenset(
    {"Abs", "Cast", "Ceil", "Celu", "Clip", "Cos", "Elu", "Erf", "Exp", "Floor", "Gelu", "HardSigmoid", "HardSwish"}
    | {"Identity", "LeakyRelu", "Log", "Mish", "Neg", "Not", "Reciprocal", "Relu", "Round", "Selu", "Sigmoid", "Sign"}
    | {"Sin", "Softplus", "Softsign", "Sqrt", "Tanh", "ThresholdedRelu"}
)
_BROADCASTING = frozenset(
    {"Add", "And", "Div", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mod"}
    | {"Mul", "Or", "Pow", "PRelu", "Sub", "Sum", "Where", "Xor"}
)
_NUMPY_BROADCASTING = 8
"""From this opset on, all of those broadcast as NumPy does."""


def rank_of(node: ir.Node) -> int | None:
    """That of its first input."""
    image = node.inputs[0] if node.inputs else None
    return None if image is None or image.shape is None else len(image.shape)


def obstacle(node: ir.Node) -> str | None:
    """Why a node cannot be converted. onnxruntime converts these too, and leaves operands in the wrong order."""
    if node.op_type != "Resize":
        return None
    if "axes" in node.attributes:
        return "the plugin wants Resize with the channels last, which is not defined for the attribute axes"
    if any(value is not None and value.const_value is None for value in node.inputs[1:]):
        return "the plugin wants Resize with the channels last, which needs constant scales and sizes"
    return None


def _to_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1][:rank]


def _to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)][:rank]


def _permuted(shape: ir.Shape | None, order: Sequence[int]) -> ir.Shape:
    return ir.Shape([shape[axis] if shape is not None and len(shape) == len(order) else None for axis in order])


def _order_of(node: ir.Node | None) -> list[int] | None:
    """The `perm` of a Transpose."""
    if node is None or (node.domain, node.op_type) != ("", "Transpose"):
        return None
    return list(node.attributes.get_ints("perm", ())) or None


class _Original(NamedTuple):
    domain: str
    operator: str
    version: int | None
    attributes: list[ir.Attr]
    inputs: Sequence[ir.Value | None]
    rank: int | None
    """None if its images had the channels last already."""


class ChannelsLast:
    def __init__(self, editor: GraphEditor, claimed: Collection[ir.Node], sensitive: Collection[ir.Node]) -> None:
        """Convert the `sensitive` nodes. Of the others, only `claimed` ones change."""
        self._editor, self._graph, self._claimed = editor, editor.graph, claimed
        self.converted: dict[ir.Node, _Original] = {}
        self._turned: dict[ir.Value, int] = {}
        """Each with its rank."""
        self._aware: set[tuple[ir.Node, int]] = set()
        """The uses of turned values that expect them so."""
        self._twins: dict[tuple[ir.Value, int], ir.Value] = {}
        self._idle: list[ir.Node] = []
        """Transposes of the model that may have lost their purpose."""
        for node in list(self._graph):
            if node in sensitive:
                self._convert(node)
            elif node in claimed and any(value in self._turned for value in node.inputs):
                self._follow(node)
        for value, rank in self._turned.items():
            self._turn_back(value, rank)
        for node in dict.fromkeys(self._idle):
            self._drop_if_idle(node)

    def restore(self, node: ir.Node) -> None:
        """Make a converted node standard again, for another provider. Its neighbours stay as they are."""
        original, image, result = self.converted.pop(node), node.inputs[0], node.outputs[0]
        node.domain, node.op_type, node.version = original.domain, original.operator, original.version
        node.attributes.update({attribute.name: attribute for attribute in original.attributes})
        if image is None or original.rank is None:
            return
        before = self._transposed(image, _to_first(original.rank), "nchw")
        self._graph.insert_before(node, before)
        node.replace_input_with(0, before[-1].outputs[0])
        for position, value in enumerate(node.inputs[1:], 1):
            if value is not None and value.const_value is not None:
                node.replace_input_with(position, original.inputs[position])
        result.shape = _permuted(result.shape, _to_first(original.rank))
        self._put_between(result, _to_last(original.rank), list(result.uses()), "nchw")

    def _convert(self, node: ir.Node) -> None:
        rank = None if node.attributes.get_int("channels_last", 0) else rank_of(node)
        rank = rank if rank and rank > 2 else None
        attributes = list(node.attributes.values())
        self.converted[node] = _Original(node.domain, node.op_type, node.version, attributes, node.inputs, rank)
        if rank is not None:
            self._turn(node, [0], node.outputs[:1], rank)
            if node.op_type == "Resize":
                self._permute_constants(node, rank)
            if "channels_last" in node.attributes:
                node.attributes["channels_last"] = ir.AttrInt64("channels_last", 1)
        imports = self._editor.model.opset_imports
        node.version = imports.setdefault(NHWC_DOMAIN, imports.get("", 1)) if node.domain else node.version
        imports.setdefault(NHWC_DOMAIN, node.version or 1)
        node.domain, node.op_type = NHWC_DOMAIN, "Conv" if node.op_type == "FusedConv" else node.op_type

    def _follow(self, node: ir.Node) -> None:
        """Let a node that reads a turned value work on it as it is, if the operator allows."""
        rank = next(self._turned[value] for value in node.inputs if value in self._turned)
        first, operator = node.inputs[0] in self._turned, None if node.domain else node.op_type
        if first and (operator in _UNARY or is_per_tensor(node, QUANTIZE, DEQUANTIZE)):
            self._turn(node, [0], node.outputs, rank)
        elif operator in _BROADCASTING and (node.version or 0) >= _NUMPY_BROADCASTING:
            images = [at for at, value in enumerate(node.inputs) if not _is_one_element(value, rank)]
            if all(self._can_turn(node.inputs[at], rank) for at in images):
                turned = [at for at, value in enumerate(node.inputs) if value in self._turned]
                self._turn(node, sorted({*images, *turned}), node.outputs, rank)
        elif operator == "Concat" and all(value in self._turned for value in node.inputs):
            self._turn_along_axis(node, range(len(node.inputs)), rank)
        elif first and operator == "Split":
            self._turn_along_axis(node, [0], rank)
        elif first and operator == "Pad" and _has_constant_pads(node, rank):
            self._turn(node, [0], node.outputs, rank)
            self._permute_constants(node, rank, [1])
        elif (order := _order_of(node)) and sorted(order) == list(range(rank)):
            node.attributes["perm"] = ir.AttrInt64s("perm", [_to_first(rank)[axis] for axis in order])
            self._aware.add((node, 0))
            self._idle.append(node)

    def _can_turn(self, value: ir.Value | None, rank: int) -> bool:
        if value in self._turned:
            return self._turned[value] == rank
        if value is None:
            return False
        if (dequantizer := self._own_dequantizer(value)) is not None:
            return self._can_turn(dequantizer.inputs[0], rank)
        if value.const_value is not None:
            return len(value.const_value.shape) <= rank
        return value.shape is not None and len(value.shape) == rank

    def _own_dequantizer(self, value: ir.Value) -> ir.Node | None:
        """The one that gives this value to a single reader. It must stay next to that reader."""
        producer = value.producer()
        alone = len(value.uses()) == 1 and not value.is_graph_output()
        return producer if alone and producer in self._claimed and is_per_tensor(producer, DEQUANTIZE) else None

    def _turn(self, node: ir.Node, positions: Sequence[int], outputs: Sequence[ir.Value], rank: int) -> None:
        for position in positions:
            value = node.inputs[position]
            assert value is not None
            node.replace_input_with(position, self._with_channels_last(value, rank, node))
            self._aware.add((node, position))
        for value in outputs:
            self._turned[value] = rank
            shape = None if value.shape is None else ir.Shape([1] * (rank - len(value.shape)) + list(value.shape))
            value.shape = _permuted(shape, _to_last(rank))

    def _turn_along_axis(self, node: ir.Node, positions: Sequence[int], rank: int) -> None:
        axis = node.attributes.get_int("axis", int(node.op_type == "Concat"))
        if -rank <= axis < rank:
            node.attributes["axis"] = ir.AttrInt64("axis", _to_first(rank)[axis])
            self._turn(node, positions, node.outputs, rank)

    def _permute_constants(self, node: ir.Node, rank: int, positions: Sequence[int] | None = None) -> None:
        """They hold a number for each axis, or two such rows."""
        for position in positions or range(1, len(node.inputs)):
            value, numbers = node.inputs[position], graphs.constant(node.inputs[position])
            if value is not None and numbers is not None and numbers.size in (rank, 2 * rank):
                rows = numbers.reshape(-1, rank)[:, _to_last(rank)]
                node.replace_input_with(position, self._editor.constant(value, rows.reshape(-1)))

    def _with_channels_last(self, value: ir.Value, rank: int, reader: ir.Node) -> ir.Value:
        if value in self._turned:
            return value
        if (dequantizer := self._own_dequantizer(value)) is not None:
            self._turn(dequantizer, [0], [value], rank)
            return value
        producer = value.producer()
        if producer in self._claimed and _order_of(producer) == _to_first(rank):
            assert producer is not None and producer.inputs[0] is not None
            if producer.inputs[0] not in self._turned:
                self._idle.append(producer)
                return producer.inputs[0]
        if (value, rank) not in self._twins:
            self._twins[value, rank] = self._new_twin(value, rank, reader)
        return self._twins[value, rank]

    def _new_twin(self, value: ir.Value, rank: int, reader: ir.Node) -> ir.Value:
        if (content := graphs.constant(value)) is not None:
            image = content.reshape((1,) * (rank - content.ndim) + content.shape)
            return self._editor.constant(value, np.ascontiguousarray(image.transpose(_to_last(rank))))
        nodes = self._transposed(value, _to_last(rank), "nhwc", reader if reader.op_type == DEQUANTIZE else None)
        producer = value.producer()
        if producer is not None and producer.graph is self._graph:  # A dequantizer may come before any earlier reader.
            self._graph.insert_after(producer, nodes)
        else:
            self._graph.insert_before(self._graph[0], nodes)
        return nodes[-1].outputs[0]

    def _turn_back(self, value: ir.Value, rank: int) -> None:
        unaware = [use for use in value.uses() if tuple(use) not in self._aware]
        if unaware or value.is_graph_output():
            self._put_between(value, _to_first(rank), unaware, "nhwc")

    def _put_between(self, value: ir.Value, order: list[int], uses: Sequence[tuple[ir.Node, int]], suffix: str) -> None:
        """Transpose a node's output for these uses and for the graph's outputs. The result takes over its name."""
        producer, name = value.producer(), value.name
        assert producer is not None
        value.name = self._editor.fresh(f"{name}_{suffix}")
        nodes = self._transposed(value, order, "moved", producer if producer.op_type == QUANTIZE else None)
        result = nodes[-1].outputs[0]
        result.name = name
        self._graph.insert_after(producer, nodes)
        for node, position in uses:
            node.replace_input_with(position, result)
        graphs.replace_output(value, result)

    def _transposed(
        self, value: ir.Value, order: list[int], suffix: str, quantization: ir.Node | None = None
    ) -> list[ir.Node]:
        result = self._editor.twin(value, suffix)
        result.shape = _permuted(value.shape, order)
        mover = self._editor.add("Transpose", [value], result, [ir.AttrInt64s("perm", order)])
        return requantized(self._editor, mover, quantization)

    def _drop_if_idle(self, node: ir.Node) -> None:
        source, (result,), order = node.inputs[0], node.outputs, _order_of(node)
        assert source is not None and order is not None
        if order == sorted(order):
            graphs.redirect(result, source)
        if graphs.is_unused(result):
            self._editor.remove(node)


def _is_one_element(value: ir.Value | None, rank: int) -> bool:
    """Whether it broadcasts alike in any layout."""
    shape = None if value is None else value.shape if value.const_value is None else value.const_value.shape
    return shape is not None and len(shape) <= rank and all(size == 1 for size in shape)


def _has_constant_pads(node: ir.Node, rank: int) -> bool:
    pads = graphs.constant(node.inputs[1]) if len(node.inputs) > 1 else None
    return pads is not None and pads.size == 2 * rank and not any(node.inputs[3:])
