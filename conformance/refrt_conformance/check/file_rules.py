"""The rules of the file format that refrt's reader forgives. They are read off the message, before it is mended."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from refrt.errors import printable, quoted
from refrt.model import native, structure
from refrt.model.build import IR_VERSIONS_WITHOUT_OPSETS
from refrt.model.types import text
from refrt_conformance.check.findings import Finding, Kind, Severity
from refrt_conformance.results import one_line

_MAX_COMPLAINT = 400
_Functions = Mapping[structure.FunctionKey, FunctionProto]


def breaches(model: ModelProto) -> Iterator[Finding]:
    functions = {structure.function_key(f.domain, f.name, f.overload): f for f in model.functions}
    owners: list[tuple[str, Sequence[onnx.OperatorSetIdProto], Sequence[NodeProto]]] = [
        ("the model", model.opset_import, model.graph.node),
        *((f"the function {quoted(f.name)}", f.opset_import, f.node) for f in model.functions),
    ]
    yield from _in_graph(model.graph)
    for owner, imports, nodes in owners:
        if imports or model.ir_version not in IR_VERSIONS_WITHOUT_OPSETS:
            yield from _in_imports(owner, imports, nodes)
        yield from _among_nodes(nodes)
        for node in _all_nodes(nodes):
            yield from _in_attributes(node, functions)
            for body in structure.bodies(node):
                yield from itertools.chain(_in_graph(body), _among_nodes(body.node))


def checker_complaint(model: ModelProto) -> Finding | None:
    """What onnx's checker holds against a model. Its shape inference is left out, since that refuses sound models.

    Raises:
        NativeError: The checker has crashed.
    """
    light = ModelProto()
    light.CopyFrom(model)
    for tensor in _tensors(light):
        if tensor.external_data:  # The reader has checked its size, and has kept its content out of the message.
            tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=[0]))
    for value in (*light.graph.input, *light.graph.output):  # Only the checker minds an unknown rank.
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.shape.SetInParent()
    if (complaint := native.checker_complaint(light)) is None:
        return None
    message = f"onnx's checker refuses the model: {one_line(complaint, _MAX_COMPLAINT)}"
    return Finding(Severity.ERROR, Kind.SPEC, message, "Mend that and check again: the checker names one flaw a time.")


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    nodes = list(_all_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)]))
    for graph in (model.graph, *(body for node in nodes for body in structure.bodies(node))):
        yield from graph.initializer
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from (attribute.t, *attribute.tensors)


def _all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for body in structure.bodies(node):
            yield from _all_nodes(body.node)


def _repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in collections.Counter(names).items() if name and count > 1]


def _at(node: NodeProto, deed: str, remedy: str, severity: Severity = Severity.ERROR) -> Finding:
    name, operator = text(node.name or next(filter(None, node.output), "")), text(node.op_type)
    return Finding(severity, Kind.SPEC, f"node {quoted(name)} ({printable(operator)}) {deed}.", remedy, name, operator)


def _of(value: str, message: str, remedy: str) -> Finding:
    return Finding(Severity.ERROR, Kind.SPEC, message, remedy, value=text(value))


def _in_graph(graph: GraphProto) -> Iterator[Finding]:
    weights = [tensor.name for tensor in graph.initializer] + [t.values.name for t in graph.sparse_initializer]
    constants = [name for node in graph.node if node.op_type == "Constant" for name in node.output]
    inputs = [value.name for value in graph.input]
    for name in dict.fromkeys([*_repeated(weights + constants), *_repeated([*dict.fromkeys(inputs), *constants])]):
        yield _of(name, f"the weight {quoted(name)} is defined more than once.", "Remove all copies but one.")
    for name in _repeated(inputs):
        yield _of(name, f"the input {quoted(name)} is listed more than once.", "List it once.")
    if "" in weights:
        yield _of(
            "", f"an initializer of the graph {quoted(graph.name)} has no name.", "Nothing can read it. Remove it."
        )
    for value in (*graph.input, *graph.output, *graph.value_info):
        if negative := [d.dim_value for d in value.type.tensor_type.shape.dim if d.dim_value < 0]:
            message = f"the value {quoted(value.name)} is declared with the size {negative[0]}."
            yield _of(value.name, message, "Give an unknown size a name, or leave it empty.")


def _in_imports(
    owner: str, imports: Sequence[onnx.OperatorSetIdProto], nodes: Sequence[NodeProto]
) -> Iterator[Finding]:
    versions = collections.defaultdict(list)
    for entry in imports:
        versions[structure.canonical_domain(entry.domain)].append(entry.version)
    for domain, opsets in versions.items():
        if len(opsets) > 1:
            shown = " and ".join(map(str, opsets))
            message = f"{owner} imports the domain {quoted(domain or 'ai.onnx')} more than once, as opset {shown}."
            severity = Severity.ERROR if len(set(opsets)) > 1 else Severity.WARNING
            yield Finding(severity, Kind.SPEC, message, f"Keep one entry in opset_import. refrt reads {max(opsets)}.")
    for node in _all_nodes(nodes):
        if (domain := structure.canonical_domain(node.domain)) not in versions:
            deed = f"is in the domain {quoted(domain or 'ai.onnx')}, which {owner} does not import"
            yield _at(node, deed, "Add the domain to opset_import.")


def _among_nodes(nodes: Sequence[NodeProto]) -> Iterator[Finding]:
    last_of = {node.name: node for node in nodes}
    for name in _repeated(node.name for node in nodes):
        yield _at(last_of[name], "has the name of another node", "Give each node a name of its own, or none.")
    for written, due in zip(nodes, structure.sorted_nodes(nodes), strict=True):
        if written != due:
            yield _at(written, "comes before a node whose result it reads", "Sort the nodes, with producers first.")
            break


def _in_attributes(node: NodeProto, functions: _Functions) -> Iterator[Finding]:
    names = [attribute.name for attribute in node.attribute]
    for name in _repeated(names):
        yield _at(node, f"has the attribute {quoted(name)} more than once", "Remove all copies but one.")
    function = functions.get(structure.function_key(node.domain, node.op_type, node.overload))
    for name in dict.fromkeys(names):
        remedy = "It has no effect. Remove it, or correct its name."
        if text(name).startswith("__"):
            yield _at(node, f"has the attribute {quoted(name)}, which its operator lacks", remedy)
        elif function is None:
            continue
        elif name not in (*function.attribute, *(default.name for default in function.attribute_proto)):
            yield _at(node, f"has the attribute {quoted(name)}, which its function lacks", remedy)
        elif all(a.ref_attr_name != name for inner in _all_nodes(function.node) for a in inner.attribute):
            yield _at(
                node, f"has the attribute {quoted(name)}, which its function never reads", remedy, Severity.WARNING
            )
