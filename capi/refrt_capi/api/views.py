"""Read-only views of a graph, its nodes and its values: what an `OrtGraph`, `OrtNode` or `OrtValueInfo` stands for."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx_ir as ir

from refrt import _forks
from refrt.model import graphs
from refrt_capi.abi import c, handles
from refrt_capi.abi.handles import Handle
from refrt_capi.api import types, values
from refrt_capi.api.attributes import OpAttr, with_defaults
from refrt_capi.api.metadata import external_tensors
from refrt_capi.api.schemas import find_schema


class ModelView:
    """What all views of one model share. Plugins keep pointers to constants, so those last as long as it does."""

    def __init__(self, model: ir.Model, path: Path | None) -> None:
        self.model, self.path = model, path
        self.assigned: dict[ir.Node, str] = {}
        """The name of the provider that has taken a node."""
        self._constants: dict[ir.Value, values.Value] = {}
        self._ids: dict[ir.Graph | None, dict[ir.Node, int]] = {}

    def constant(self, value: ir.Value) -> values.Value | None:
        if value not in self._constants and (array := graphs.constant(value)) is not None:
            self._constants[value] = values.from_array(array)
        return self._constants.get(value)

    def node_id(self, node: ir.Node) -> int:
        """A node keeps its number, and those that a rewrite adds get the next ones."""
        ids = self._ids.setdefault(node.graph, {})
        if node not in ids:
            for other in node.graph or ():
                ids.setdefault(other, len(ids))
        return ids.get(node, 0)

    @_forks.cached_property
    def fingerprint(self) -> int:
        """It tells models apart in the names of fused nodes, which plugins give to files and to shared graphs."""
        names = (value.name for value in graphs.own_values(self.model.graph))
        return zlib.crc32(c.encode(" ".join(map(str, (self.path, *names)))))

    @_forks.cached_property
    def external(self) -> Mapping[str, tuple[str, int]]:
        return external_tensors(self.path)

    @_forks.cached_property
    def owners(self) -> dict[ir.Graph, ir.Node]:
        return {body: node for node in self.model.graph.all_nodes() for body in graphs.subgraphs(node).values()}


class Graph(Handle):
    """A whole graph, or some of its nodes with the values that cross their border as its inputs and outputs."""

    def __init__(
        self,
        model: ModelView,
        graph: ir.Graph,
        nodes: Iterable[ir.Node],
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        name: str = "",
    ) -> None:
        self.model, self.graph, self.name = model, graph, name or graph.name or "graph"
        self.input_set, self.output_set = set(inputs), set(outputs)
        self._infos: dict[ir.Value, ValueInfo] = {}
        self.by_node = {node: Node(node, self) for node in nodes}
        self.nodes = list(self.by_node.values())
        self.inputs, self.outputs = self.infos(inputs), self.infos(outputs)

    def infos(self, items: Iterable[ir.Value | None]) -> list["ValueInfo | None"]:
        """An omitted input or output is None."""
        return [self.info(value) if value is not None and value.name else None for value in items]

    def info(self, value: ir.Value) -> "ValueInfo":
        if value not in self._infos:
            self._infos[value] = ValueInfo(value, self)
        return self._infos[value]

    @_forks.cached_property
    def initializers(self) -> list["ValueInfo"]:
        return [self.info(value) for value in constants_read(self.by_node, self.output_set)]

    @_forks.cached_property
    def consumers(self) -> Mapping["ValueInfo | None", list[tuple["Node", int]]]:
        """The position is -1 where a subgraph reads the value."""
        found = defaultdict(list)
        for node in self.nodes:
            for position, info in (*enumerate(node.inputs), *((-1, info) for info in node.implicit_inputs)):
                found[info].append((node, position))
        return found

    @_forks.cached_property
    def parent(self) -> "Node | None":
        owner = self.model.owners.get(self.graph)
        return None if owner is None or owner.graph is None else whole_graph(self.model, owner.graph).by_node[owner]


def whole_graph(model: ModelView, graph: ir.Graph) -> Graph:
    return Graph(model, graph, graph, graph.inputs, graph.outputs)


def _outer_values(node: ir.Node) -> list[ir.Value]:
    """What the node's subgraphs read from around it, constants included."""
    found: list[ir.Value] = []
    for body in graphs.subgraphs(node).values():
        own = {*body.inputs, *body.initializers.values(), *(value for inner in body for value in inner.outputs)}
        read = (value for inner in body for value in (*inner.inputs, *_outer_values(inner)))
        found += [value for value in read if value is not None and value not in own]
    return list(dict.fromkeys(found))


def values_read(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    read = (value for node in nodes for value in (*node.inputs, *_outer_values(node)))
    return [value for value in dict.fromkeys(read) if value is not None]


def constants_read(nodes: Iterable[ir.Node], outputs: Iterable[ir.Value] = ()) -> list[ir.Value]:
    return [value for value in dict.fromkeys((*values_read(nodes), *outputs)) if value.const_value is not None]


class ValueInfo(Handle):
    is_optional_input = False  # The session has settled each such input as a constant or as a plain input.

    def __init__(self, value: ir.Value, graph: Graph) -> None:
        self.value, self.graph, self.name = value, graph, str(value.name)
        self.is_constant = value.const_value is not None
        self.is_required_input = value in graph.input_set and not self.is_constant
        self.is_output = value in graph.output_set
        self.is_outer = value not in graph.input_set and value.graph not in (graph.graph, None)

    @_forks.cached_property
    def type_info(self) -> types.TypeInfo:
        return types.type_info(self.value)


class Node(Handle):
    def __init__(self, node: ir.Node, graph: Graph) -> None:
        self.node, self.graph = node, graph
        self.name, self.id = node.name or "", graph.model.node_id(node)
        self.schema = find_schema(node.domain, node.op_type, node.version or 1)
        self.since_version = self.schema.since_version if self.schema else node.version or 1

    @_forks.cached_property
    def inputs(self) -> list[ValueInfo | None]:
        return self.graph.infos(self.node.inputs)

    @_forks.cached_property
    def outputs(self) -> list[ValueInfo | None]:
        return self.graph.infos(self.node.outputs)

    @_forks.cached_property
    def implicit_inputs(self) -> list[ValueInfo | None]:
        return self.graph.infos(_outer_values(self.node))

    @_forks.cached_property
    def by_name(self) -> dict[str, OpAttr]:
        given = (OpAttr(name, item.type.name, item.value) for name, item in self.node.attributes.items())
        return with_defaults(given, self.schema)

    @property
    def attributes(self) -> list[OpAttr]:
        return list(self.by_name.values())

    @_forks.cached_property
    def subgraphs(self) -> dict[str, Graph]:
        bodies = {name: whole_graph(self.graph.model, body) for name, body in graphs.subgraphs(self.node).items()}
        for body in bodies.values():
            body.parent = self
        return bodies

    @property
    def ep_name(self) -> str:
        """The header has NULL for a node without a provider, but onnxruntime gives "", and plugins rely on it."""
        return self.graph.model.assigned.get(self.node, "")


class FusedNode(Node):
    """Stands for a partition. It is in no graph of the session's, so making it changes none."""

    def __init__(self, graph: Graph, domain: str, name: str, number: int) -> None:
        super().__init__(ir.Node(domain, graph.name, [], num_outputs=0, name=name), graph)
        self.id, self.outputs = number, graph.outputs
        self.inputs = [info and ValueInfo(info.value, graph) for info in graph.inputs]
        for info in filter(None, self.inputs):
            info.is_constant = False  # onnxruntime tells that only through the partition's graph.


def nodes_at(array: c.Pointer, count: int, place: str) -> list[Node]:
    return [handles.resolve(array[index], Node, place) for index in range(count)]
