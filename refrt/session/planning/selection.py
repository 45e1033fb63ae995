"""Gives a freshly built graph the inputs and outputs that one plan is for."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from refrt.errors import InvalidInputError, listed, quoted, suggestion
from refrt.model import graphs

_EXTRA_OUTPUTS = "extra_outputs"


@dataclass(frozen=True)
class InnerValue:
    """A value that is fetched from within the body of a control-flow node."""

    name: str
    repeated: bool
    """Whether a loop encloses it, so that one run may compute it many times."""


def settle_inputs(graph: ir.Graph, overridden: Collection[str]) -> None:
    """An input with an initializer becomes either a plain input or a plain constant."""
    for value in graph.inputs:
        if value.const_value is not None and value.name in overridden:
            del graph.initializers[str(value.name)]
            value.const_value = None
    for inner in graphs.all_graphs(graph):
        if any(value.const_value is not None for value in inner.inputs):
            inner.inputs[:] = [value for value in inner.inputs if value.const_value is None]


def select_outputs(graph: ir.Graph, names: Sequence[str]) -> list[InnerValue]:
    """Make the named values outputs of the graphs that hold them, and return those that lie within bodies.

    A name of the main graph hides the same name in a body. The outputs of the nodes around such a body become outputs
    too, so that no pass removes those nodes.
    """
    values, declared = _values(graph), [value.name for value in graph.outputs]
    graph.outputs[:] = [values[name] for name in names if name in values]
    inner = []
    for name in (name for name in names if name not in values):
        found = [(path, _values(path[-1][1])[name]) for path in _bodies(graph) if name in _values(path[-1][1])]
        if not found:
            known = [known for within in graphs.all_graphs(graph) for known in _values(within)]
            raise InvalidInputError(
                f"the model has no value {quoted(name)}.{suggestion(name, known)}\nIts outputs are {listed(declared)}."
            )
        for path, value in found:
            _add_output(path[-1][1], value, name)
            for holder, (node, _) in zip((graph, *(body for _, body in path)), path, strict=False):
                _add_output(holder, next((output for output in node.outputs if output.name), None), None)
        inner.append(InnerValue(name, any(node.op_type != "If" for path, _ in found for node, _ in path)))
    return inner


def extra_outputs(body: ir.Graph) -> Sequence[str | None]:
    """For each output that was added after a body's own: the name to fetch it under, if any."""
    extras: Sequence[str | None] = body.meta.get(_EXTRA_OUTPUTS, ())
    return extras


def _add_output(graph: ir.Graph, value: ir.Value | None, name: str | None) -> None:
    if value is not None and (name is not None or not value.is_graph_output()):
        graph.outputs.append(value)
        graph.meta[_EXTRA_OUTPUTS] = (*extra_outputs(graph), name)


def _values(graph: ir.Graph) -> dict[str, ir.Value]:
    produced = (value for node in graph for value in node.outputs)
    return {str(v.name): v for v in (*graph.inputs, *graph.initializers.values(), *produced) if v.name}


def _bodies(graph: ir.Graph) -> Iterator[list[tuple[ir.Node, ir.Graph]]]:
    """For each body within `graph`, the nodes and bodies that lead to it, itself last."""
    for node in graph:
        for body in graphs.subgraphs(node).values():
            yield [(node, body)]
            yield from ([(node, body), *path] for path in _bodies(body))
