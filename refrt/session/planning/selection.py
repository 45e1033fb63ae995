"""Gives a freshly built graph the inputs and outputs that one plan is for."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
    inner_names = [name for name in names if name not in values]
    within = _values_within_bodies(graph) if inner_names else {}
    inner = []
    for name in inner_names:
        if name not in within:
            raise InvalidInputError(
                f"the model has no value {quoted(name)}.{suggestion(name, [*values, *within])}\n"
                f"Its outputs are {listed(declared)}."
            )
        for value, body, enclosing in within[name]:
            _add_output(body, value, name)
            for node in enclosing:
                assert node.graph is not None
                _add_output(node.graph, next((output for output in node.outputs if output.name), None), None)
        repeated = any(node.op_type != "If" for _, _, enclosing in within[name] for node in enclosing)
        inner.append(InnerValue(name, repeated))
    return inner


def extra_outputs(body: ir.Graph) -> Sequence[str | None]:
    """For each output that was added after a body's own: the name to fetch it under, if any."""
    extras: Sequence[str | None] = body.meta.get(_EXTRA_OUTPUTS, ())
    return extras


def _add_output(graph: ir.Graph, value: ir.Value | None, name: str | None) -> None:
    if value is not None and (name is not None or not value.is_graph_output()):
        graph.outputs.append(value)
        graph.meta.setdefault(_EXTRA_OUTPUTS, []).append(name)


def _values(graph: ir.Graph) -> dict[str, ir.Value]:
    produced = (value for node in graph for value in node.outputs)
    return {str(v.name): v for v in (*graph.inputs, *graph.initializers.values(), *produced) if v.name}


class _Found(NamedTuple):
    value: ir.Value
    body: ir.Graph
    enclosing: tuple[ir.Node, ...]
    """The control-flow nodes around the body, the outermost first."""


def _values_within_bodies(graph: ir.Graph) -> dict[str, list[_Found]]:
    """Several bodies may use one name, as the two branches of an If do."""
    found = defaultdict(list)
    for body, enclosing in _bodies(graph):
        for name, value in _values(body).items():
            found[name].append(_Found(value, body, enclosing))
    return found


def _bodies(graph: ir.Graph, enclosing: tuple[ir.Node, ...] = ()) -> Iterator[tuple[ir.Graph, tuple[ir.Node, ...]]]:
    for node in graph:
        for body in graphs.subgraphs(node).values():
            yield body, (*enclosing, node)
            yield from _bodies(body, (*enclosing, node))
