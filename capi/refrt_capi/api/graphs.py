"""The slots through which a plugin reads a graph, its nodes and its values."""

from refrt.model import graphs
from refrt.session.meta import metadata_of
from refrt_capi.abi import c
from refrt_capi.abi.handles import SlotError
from refrt_capi.abi.slots import fill, getters, lists, releases, slot
from refrt_capi.api import values
from refrt_capi.api.attributes import OpAttr
from refrt_capi.api.metadata import ExternalInitializerInfo, ModelMetadata
from refrt_capi.api.views import Graph, Node, ValueInfo, nodes_at, values_read


@slot
def Graph_GetNumOperatorSets(graph: Graph) -> int:
    return len(graph.model.model.opset_imports)


@slot
def Graph_GetOperatorSets(graph: Graph, domains: c.Pointer, versions: c.Pointer, room: int) -> None:
    opsets = graph.model.model.opset_imports
    fill(domains, room, [graph.text(domain) for domain in opsets])
    fill(versions, room, list(opsets.values()))


@slot
def Graph_GetModelPath(graph: Graph) -> int:
    return graph.path_text(str(graph.model.path or ""))


@slot
def Graph_GetModelMetadata(graph: Graph) -> ModelMetadata:
    return ModelMetadata(metadata_of(graph.model.model)).give()


@slot
def Graph_GetGraphView(graph: Graph, array: c.Pointer, count: int) -> Graph:
    given = nodes_at(array, count, "Graph_GetGraphView")
    chosen = {node.node for node in given}
    nodes = [node for node in graph.by_node if node in chosen]
    inputs = [v for v in values_read(nodes) if v.producer() not in chosen and v.const_value is None]
    order = {info.value: position for position, info in enumerate(graph.inputs) if info}
    inputs.sort(key=lambda value: order.get(value, len(order)))

    def escapes(info: ValueInfo) -> bool:
        return info.is_output or any(node.node not in chosen for node, _ in graph.consumers.get(info, ()))

    outputs = [info.value for node in given for info in node.outputs if info and escapes(info)]
    return Graph(graph.model, graph.graph, nodes, inputs, outputs, graph.name).give()


@slot
def Node_GetAttributeByName(node: Node, name: str) -> OpAttr | None:
    """Without a schema, any name may be that of an optional attribute."""
    if name not in node.by_name and node.schema is not None and name not in node.schema.attributes:
        raise SlotError(f"{node.node.op_type} has no attribute {name!r}", "ORT_NOT_FOUND")
    return node.by_name.get(name)


@slot
def Node_GetNumSubgraphs(node: Node) -> int:
    return len(graphs.subgraphs(node.node))


@slot
def Node_GetSubgraphs(node: Node, target: c.Pointer, room: int, names: c.Pointer) -> None:
    fill(target, room, [body.handle for body in node.subgraphs.values()])
    if names:
        fill(names, room, [node.text(name) for name in node.subgraphs])


@slot
def ValueInfo_GetValueProducer(info: ValueInfo) -> tuple[Node | None, int]:
    producer = info.value.producer()
    return None if producer is None else info.graph.by_node.get(producer), info.value.index() or 0


@slot
def ValueInfo_GetValueNumConsumers(info: ValueInfo) -> int:
    return len(info.graph.consumers.get(info, ()))


@slot
def ValueInfo_GetValueConsumers(info: ValueInfo, nodes: c.Pointer, positions: c.Pointer, room: int) -> None:
    consumers = info.graph.consumers.get(info, [])
    fill(nodes, room, [node.handle for node, _ in consumers])
    fill(positions, room, [position for _, position in consumers])


@slot
def ValueInfo_GetInitializerValue(info: ValueInfo) -> values.Value | None:
    return info.graph.model.constant(info.value)


@slot
def ValueInfo_GetExternalInitializerInfo(info: ValueInfo) -> ExternalInitializerInfo | None:
    model, tensor = info.graph.model, info.value.const_value
    if tensor is None or info.value.graph is not model.model.graph or info.name not in model.external:
        return None
    return ExternalInitializerInfo(*model.external[info.name], tensor.nbytes).give()


getters(
    Graph,
    Graph_GetName="name",
    Graph_GetOnnxIRVersion="model.model.ir_version",
    Graph_GetParentNode="parent",
)
lists(Graph, "Graph", Inputs="inputs", Outputs="outputs", Initializers="initializers", Nodes="nodes")
getters(
    Node,
    Node_GetId="id",
    Node_GetName="name",
    Node_GetOperatorType="node.op_type",
    Node_GetDomain="node.domain",
    Node_GetSinceVersion="since_version",
    Node_GetGraph="graph",
    Node_GetEpName="ep_name",
)
lists(Node, "Node", Inputs="inputs", Outputs="outputs", ImplicitInputs="implicit_inputs", Attributes="attributes")
getters(
    ValueInfo,
    GetValueInfoName="name",
    GetValueInfoTypeInfo="type_info",
    ValueInfo_IsRequiredGraphInput="is_required_input",
    ValueInfo_IsOptionalGraphInput="is_optional_input",
    ValueInfo_IsGraphOutput="is_output",
    ValueInfo_IsConstantInitializer="is_constant",
    ValueInfo_IsFromOuterScope="is_outer",
)
releases(Graph, Node)
