"""Removes nodes that change nothing, repeat another, or feed nothing."""

from collections import Counter
from collections.abc import Hashable

import onnx_ir as ir

from refrt.model import graphs
from refrt.passes.nodes import Semantics

_MAX_COMPARED_ELEMENTS = 64  # Constants up to this size count as one when their contents are equal.


def remove_identities(graph: ir.Graph, semantics: Semantics) -> None:
    bypassed = []
    for node in graph:
        if semantics.is_standard(node, "Identity") and (source := node.inputs[0]) is not None:
            graphs.redirect(node.outputs[0], source)
            bypassed.append(node)
    _remove_unless_output(graph, bypassed)


def share_duplicates(graph: ir.Graph, semantics: Semantics) -> None:
    seen: dict[Hashable, ir.Node] = {}
    duplicates, counts = [], Counter(node.op_type for node in graph)
    for node in graph:
        if (
            counts[node.op_type] == 1
            or not semantics.is_pure(node)
            or not all(map(_is_plain, node.attributes.values()))
        ):
            continue
        first = seen.setdefault(_node_key(node), node)
        if first is not node:
            for duplicate, original in zip(node.outputs, first.outputs, strict=True):
                graphs.redirect(duplicate, original)
            duplicates.append(node)
    _remove_unless_output(graph, duplicates)


def _remove_unless_output(graph: ir.Graph, nodes: list[ir.Node]) -> None:
    graphs.remove_nodes(graph, [node for node in nodes if not any(value.is_graph_output() for value in node.outputs)])


def _is_plain(attribute: ir.Attr) -> bool:
    return attribute.type.name.removesuffix("S") in ("INT", "FLOAT", "STRING")


def _node_key(node: ir.Node) -> Hashable:
    attributes = tuple(sorted((name, repr(attribute.value)) for name, attribute in node.attributes.items()))
    named = tuple(bool(value.name) for value in node.outputs)
    return node.domain, node.op_type, node.version, attributes, named, *map(_value_key, node.inputs)


def _value_key(value: ir.Value | None) -> Hashable:
    tensor = None if value is None else value.const_value
    if tensor is None or tensor.size > _MAX_COMPARED_ELEMENTS or tensor.dtype == ir.DataType.STRING:
        return value
    return tensor.dtype, tensor.shape.numpy(), tensor.numpy().tobytes()


def remove_dead_nodes(graph: ir.Graph, semantics: Semantics) -> None:
    dead = []
    for node in reversed(graph):
        if all(map(graphs.is_unused, node.outputs)):
            graphs.detach(node)
            dead.append(node)
        else:
            for body in graphs.subgraphs(node).values():
                remove_dead_nodes(body, semantics)
    graphs.remove_nodes(graph, dead)
    for name, value in list(graph.initializers.items()):
        if graphs.is_unused(value):
            del graph.initializers[name]


def merge_transposes(graph: ir.Graph, semantics: Semantics) -> None:
    """Two transposes in a row become one, or none."""
    for node in graph:
        source = node.inputs[0] if semantics.is_standard(node, "Transpose") else None
        first = None if source is None else source.producer()
        if first is None or not semantics.is_standard(first, "Transpose") or (origin := first.inputs[0]) is None:
            continue
        inner, outer = (list(n.attributes.get_ints("perm", ())) for n in (first, node))
        axes = list(range(len(inner)))
        if not inner or sorted(inner) != axes or sorted(outer) != axes:
            continue
        merged = [inner[axis] for axis in outer]
        node.replace_input_with(0, origin)
        node.attributes["perm"] = ir.AttrInt64s("perm", merged)
        if merged == axes:
            graphs.redirect(node.outputs[0], origin)
