"""Adds nodes and constants to a graph, under names that the model does not use."""

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from refrt import _forks
from refrt.model import graphs, tensors
from refrt.model.names import Names
from refrt.values.arrays import Array


class GraphEditor:
    def __init__(self, model: ir.Model, graph: ir.Graph) -> None:
        self.model, self.graph = model, graph

    @_forks.cached_property
    def _names(self) -> Names:
        every = list(graphs.all_graphs(self.model.graph))
        named = [item for graph in every for item in (*graph, *graphs.own_values(graph))]
        return Names(str(item.name) for item in named)

    def fresh(self, wanted: str) -> str:
        return self._names.fresh(wanted)

    def add(
        self, operator: str, inputs: Sequence[ir.Value | None], output: ir.Value, attributes: Iterable[ir.Attr] = ()
    ) -> ir.Node:
        """A new standard node that is in no graph yet."""
        name, version = self.fresh(f"{operator}_{output.name}"), self.model.opset_imports.setdefault("", 13)
        return ir.Node("", operator, inputs, list(attributes), outputs=[output], name=name, version=version)

    def twin(self, value: ir.Value, suffix: str) -> ir.Value:
        """A new value of the same type and shape."""
        return ir.Value(name=self.fresh(f"{value.name}_{suffix}"), type=value.type, shape=value.shape)

    def constant(self, like: ir.Value, content: Array) -> ir.Value:
        """An initializer that holds other content than `like`, in the same type."""
        value = self.twin(like, "nhwc")
        value.const_value, value.shape = tensors.from_array(content, value.name), ir.Shape(content.shape)
        self.graph.register_initializer(value)
        return value

    def remove(self, node: ir.Node) -> None:
        graphs.remove_nodes(self.graph, [node])
