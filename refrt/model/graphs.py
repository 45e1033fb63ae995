"""Questions about a built graph, and the few edits that passes make to one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import onnx_ir as ir

from refrt.errors import printable, quoted
from refrt.model import tensors
from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

GRADIENT = "ai.onnx.preview.training", "Gradient"
"""The one operator whose attributes name values."""

_Kind = ir.AttributeType
_OUTPUT_POSITIONS = "output_positions"


def constant(value: ir.Value | None) -> Array | None:
    """The content of a value that is the same in every run."""
    return None if value is None or value.const_value is None else tensors.to_array(value.const_value)


def is_read_once(value: ir.Value) -> bool:
    """Whether its content goes to one input of one node, or nowhere."""
    return not value.is_graph_output() and sum(use.node.op_type != "Shape" for use in value.uses()) <= 1


def dtype_of(value: ir.Value | None) -> DType | None:
    """The element type of a tensor, where it is known."""
    return dtypes.from_code(value.type.dtype) if value is not None and isinstance(value.type, ir.TensorType) else None


def subgraphs(node: ir.Node) -> dict[str, ir.Graph]:
    return {name: attribute.value for name, attribute in node.attributes.items() if attribute.type == _Kind.GRAPH}


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """`graph` and those within it, outermost first."""
    yield graph
    for node in graph:
        for body in subgraphs(node).values():
            yield from all_graphs(body)


def own_values(graph: ir.Graph) -> list[ir.Value]:
    """The values that `graph` itself defines. An input with an initializer comes twice."""
    return [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]


def captures(graph: ir.Graph) -> list[ir.Value]:
    """The values of enclosing graphs that `graph` reads, constants aside."""
    used = [value for node in graph for value in operands(node)]
    own = {*graph.inputs, *(value for node in graph for value in node.outputs)}
    return [value for value in dict.fromkeys(used) if value not in own and value.const_value is None]


def operands(node: ir.Node) -> list[ir.Value]:
    """All that a node depends on: its inputs, and what its subgraphs capture."""
    values = [value for value in node.inputs if value is not None]
    for body in subgraphs(node).values():
        values += captures(body)
    return values


def ancestors(
    values: Iterable[ir.Value], follows: Callable[[ir.Node, ir.Value], bool] = lambda node, operand: True
) -> set[ir.Node]:
    """The nodes that the values depend on, within bodies too. `follows` chooses the operands to go back through."""
    found: set[ir.Node] = set()
    waiting = list(values)
    while waiting:
        node = waiting.pop().producer()
        if node is not None and node not in found:
            found.add(node)
            waiting += [value for value in operands(node) if follows(node, value)]
            waiting += [value for body in subgraphs(node).values() for value in body.outputs]
    return found


def attributes(node: ir.Node) -> dict[str, Any]:
    """A node's attributes as the Python values that kernels take."""
    return {name: _python_value(attribute) for name, attribute in node.attributes.items()}


def _python_value(attribute: ir.Attr) -> Any:
    if attribute.type == _Kind.TENSOR:
        return tensors.to_array(attribute.value)
    if attribute.type == _Kind.TENSORS:
        return tuple(map(tensors.to_array, attribute.value))
    if isinstance(attribute.value, bytes):
        return attribute.value.decode(errors="surrogateescape")
    return tuple(attribute.value) if isinstance(attribute.value, list) else attribute.value


def node_name(node: ir.Node) -> str:
    """The node's name, or else that of its first output."""
    return node.name or next((value.name for value in node.outputs if value.name), "")


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain else node.op_type


def is_gradient(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == GRADIENT


def describe_node(node: ir.Node) -> str:
    """Where a node is, for a message."""
    within = node.graph.meta.get("within", "") if node.graph is not None else ""
    return f"node {quoted(node_name(node))} ({printable(operator_name(node))}, opset {node.version}){within}"


def make_constant(value: ir.Value, tensor: ir.TensorProtocol, graph: ir.Graph) -> ir.Value:
    """Put an initializer of the same name in the place of a node's output."""
    name = spare = str(value.name)
    while spare in graph.initializers:  # A name that inlining or a pass made up may be the model's own too.
        spare += "_"
    if spare != name:
        graph.initializers[name].name = spare
    new = ir.Value(
        name=name, type=ir.TensorType(tensor.dtype), shape=ir.Shape(tensor.shape.numpy()), const_value=tensor
    )
    graph.initializers[name] = new
    redirect(value, new)
    replace_output(value, new)
    return new


def redirect(old: ir.Value, new: ir.Value) -> None:
    """Make every node that reads `old` read `new`. A graph's outputs stay, since their names are its interface."""
    for node, position in old.uses():
        node.replace_input_with(position, new)


def replace_output(old: ir.Value, new: ir.Value) -> None:
    """Put `new` wherever `old` is an output of its graph."""
    while old.is_graph_output() and (graph := old.graph) is not None:
        # A search for each of many outputs would take quadratic time, so their positions are kept until they are stale.
        kept = graph.meta.get(_OUTPUT_POSITIONS, {}).pop(id(old), ())
        positions = [at for at in kept if at < len(graph.outputs) and graph.outputs[at] is old]
        for position in positions:
            graph.outputs[position] = new
        if not positions:
            table = graph.meta[_OUTPUT_POSITIONS] = defaultdict(list)
            for position, output in enumerate(graph.outputs):
                table[id(output)].append(position)


def is_unused(value: ir.Value) -> bool:
    return not (value.is_graph_output() or value.uses())


def detach(node: ir.Node) -> None:
    """End the uses that a node and its subgraphs make of other values."""
    inner = [user for body in subgraphs(node).values() for graph in all_graphs(body) for user in graph]
    for user in (node, *inner):
        for position, value in enumerate(user.inputs):
            if value is not None:
                user.replace_input_with(position, None)


def remove_nodes(graph: ir.Graph, nodes: Iterable[ir.Node]) -> None:
    """Detach nodes and take them out. Give all at once: the IR goes through the graph's outputs at each call."""
    removed = list(nodes)
    for node in removed:
        detach(node)
    graph.remove(removed)
