"""Chooses the nodes to take from the host: those that a provider runs, in pieces that are worth a call."""

import math
from collections.abc import Iterator
from typing import NoReturn

import onnx_ir as ir

from refrt.model import graphs
from refrt.providers.protocol import Claim, GraphContext, Provider
from refrt.session.planning.placement import cut
from refrt.values import dtypes
from refrt_capi.api import values
from refrt_capi.plugin.reading import HostGraph

_LEAST_WORK = 1 << 17
"""The elements that a piece must read and write. The host gets through fewer in the time of a call to Python."""
_UNKNOWN_SIZE, _UNKNOWN_RANK = 32, 3
_COST_NOTHING = frozenset({"Flatten", "Identity", "Reshape", "Shape", "Size", "Squeeze", "Unsqueeze"})
_READ_A_PART = frozenset({"Gather", "GatherElements", "GatherND", "Slice"})


def choose(shown: HostGraph, provider: Provider, take_all: bool) -> Claim:
    """Each group can be fused as it is. Unless `take_all`, the host keeps what it would run better."""
    model = shown.owned.model
    graph = model.graph
    declined = {node: reason for node in graph if (reason := shown.unavailable.get(node) or _obstacle(node))}
    offered = [node for node in graph if node not in declined]
    claim = provider.claim(offered, GraphContext(model, graph, None, _has_no_bodies))
    declined |= claim.declined
    while True:
        taken = [node for node in graph if node not in declined]
        pieces = [nodes for group, nodes in cut(graph, [taken, *([node] for node in declined)]) if group == 0]
        better_left = {node: "nothing reads its results" for piece in pieces if _is_dead(piece) for node in piece}
        if not take_all and (declined or shown.is_body):
            better_left |= dict(_around_quantized_nodes(taken)) or dict(_too_small(pieces))
        if not better_left:
            return Claim(pieces, declined)
        declined |= better_left


def _has_no_bodies(graph: ir.Graph) -> NoReturn:
    raise AssertionError("a graph that is read from the host has no bodies")


def _obstacle(node: ir.Node) -> str | None:
    """Any of its values may come to lie on a border, where the host's memory is used as an array."""
    for value in (*node.inputs, *node.outputs):
        if value is not None and value.name and value.const_value is None:
            if (dtype := graphs.dtype_of(value)) is None:
                return "it has a value that is not known to be a tensor"
            if dtype == dtypes.STRING or values.is_packed(dtype):
                return f"the host lays out tensors of {dtypes.display_name(dtype)} in another way"
    return None


def _is_dead(piece: list[ir.Node]) -> bool:
    """A fused node needs an output."""
    inside = set(piece)
    return not any(v.is_graph_output() or not inside.issuperset(v.consumers()) for n in piece for v in n.outputs)


def _around_quantized_nodes(taken: list[ir.Node]) -> Iterator[tuple[ir.Node, str]]:
    """The host later fuses a node with the DequantizeLinear before it and the QuantizeLinear after, if it has them."""
    ours, reason = set(taken), "it belongs to a quantized node that the host runs"
    for node in taken:
        if node.op_type == "DequantizeLinear":
            readers = node.outputs[0].consumers()
            if readers and ours.isdisjoint(readers):
                yield node, reason
        elif node.op_type == "QuantizeLinear":
            source = node.inputs[0] and node.inputs[0].producer()
            if source and source not in ours and any(n.op_type == "DequantizeLinear" for n in source.predecessors()):
                yield node, reason


def _too_small(pieces: list[list[ir.Node]]) -> Iterator[tuple[ir.Node, str]]:
    for piece in pieces:
        if sum(map(_work, piece)) < _LEAST_WORK:
            yield from ((node, "it would be in a partition that is too small to gain time") for node in piece)


def _work(node: ir.Node) -> int:
    """An estimate, in elements. Trees and linear models keep their weights in attributes."""
    if node.op_type in _COST_NOTHING:
        return 0
    touched = node.outputs if node.op_type in _READ_A_PART else (*node.inputs, *node.outputs)
    tables = (attribute.value for attribute in node.attributes.values() if attribute.type.name.endswith("S"))
    return sum(_elements(value) for value in touched if value is not None and value.name) + sum(map(len, tables))


def _elements(value: ir.Value) -> int:
    if value.shape is None:  # Such integers are mostly shapes.
        return int(_UNKNOWN_SIZE ** (_UNKNOWN_RANK if graphs.dtype_of(value) in dtypes.FLOATS else 1))
    return math.prod(size if isinstance(size, int) else _UNKNOWN_SIZE for size in value.shape)
