"""Builds a validated IR graph from protobuf.

The IR's own reader drops sparse initializers and refuses maps and linked external data, so this one stands in for it.
In the result, nodes are sorted, functions are inlined, sparse tensors are dense, every node of an imported domain
has its opset as `version`, and no subgraph returns a value of an enclosing graph directly.
"""

import contextlib
import functools
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx
import onnx_ir as ir
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from refrt.errors import InvalidModelError, RefrtError, UnsupportedError, printable, quoted, suggestion
from refrt.model import graphs, repeats, structure, wide_node
from refrt.model.attributes import read_attribute
from refrt.model.tensors import TensorReader
from refrt.model.types import read_metadata, read_type, text

IR_VERSIONS_WITHOUT_OPSETS = (1, 2)
_GENERAL_IDENTITY_OPSET = 16  # From this one on, Identity takes every kind of value.
_MAX_SUGGESTION_CANDIDATES = 2000


def build_model(proto: ModelProto, tensors: TensorReader) -> ir.Model:
    opsets = _opsets(proto.opset_import) or ({"": 1} if proto.ir_version in IR_VERSIONS_WITHOUT_OPSETS else {})
    builder = _Builder(proto, tensors, dict(opsets))
    graph = builder.graph(proto.graph, _Scope(ChainMap(), opsets))
    graph.opset_imports.update(builder.opsets)
    for value in graph.inputs:
        if value.type is None:
            raise InvalidModelError(f"the input {quoted(value.name)} has no type.\nDeclare one, or export it again.")
    return ir.Model(
        graph,
        ir_version=proto.ir_version,
        producer_name=text(proto.producer_name),
        producer_version=text(proto.producer_version),
        domain=text(proto.domain),
        model_version=proto.model_version,
        doc_string=text(proto.doc_string),
        metadata_props=read_metadata(proto),
    )


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Of several imports of one domain, the highest counts."""
    entries = sorted(imports, key=lambda entry: entry.version)
    return {text(structure.canonical_domain(entry.domain)): entry.version for entry in entries}


@dataclass(frozen=True)
class _Scope:
    """What the names in one graph or function body mean."""

    values: ChainMap[str, ir.Value | None]
    opsets: Mapping[str, int]
    within: str = ""
    declared: Mapping[str, ValueInfoProto] = field(default_factory=dict)
    # Within a function: what goes before its names, what its results are called, and its caller's attributes.
    prefix: str = ""
    results: Mapping[str, str] = field(default_factory=dict)
    arguments: Mapping[str, tuple[AttributeProto, "_Scope"]] = field(default_factory=dict)

    def final_name(self, name: str) -> str:
        """What a value that is defined here is called once functions are inlined."""
        return self.results.get(name) or self.prefix + text(name)


class _Builder:
    def __init__(self, proto: ModelProto, tensors: TensorReader, opsets: dict[str, int]) -> None:
        self.opsets = opsets
        self._tensors = tensors
        self._functions: dict[structure.FunctionKey, FunctionProto] = {}
        for function in proto.functions:
            key = structure.function_key(function.domain, function.name, function.overload)
            if self._functions.setdefault(key, function) != function:
                raise InvalidModelError(f"the function {quoted(function.name)} has two different definitions.")
        self._calls = self._nodes = self._depth = 0
        structure.check_expansion(proto.graph, self._functions)

    def graph(self, proto: GraphProto, outer: _Scope) -> ir.Graph:
        declared = {info.name: info for info in (*proto.value_info, *proto.output)}
        scope = replace(outer, values=outer.values.new_child(), declared=declared, results={})
        listed = proto.input if self._depth else repeats.distinct_inputs(proto.input)
        inputs = [self._define(info.name, scope, info) for info in listed]
        weights, protos = repeats.weights_and_nodes(proto, self._tensors, scope.within)
        initializers = [self._initializer(name, tensor, scope) for name, tensor in weights.items()]
        nodes: list[ir.Node] = []
        self._add_nodes(protos, scope, nodes)
        outputs = [self._output(info, scope, nodes) for info in proto.output]
        graph = ir.Graph(
            inputs,
            outputs,
            nodes=nodes,
            initializers=initializers,
            name=text(proto.name),
            doc_string=text(proto.doc_string),
            metadata_props=read_metadata(proto),
        )
        graph.meta["within"] = outer.within
        return graph

    def _define(self, name: str, scope: _Scope, info: ValueInfoProto | None = None) -> ir.Value:
        if not name:
            raise InvalidModelError(f"a value has no name{scope.within}.")
        if name in scope.values.maps[0]:
            raise InvalidModelError(
                f"the value {quoted(name)} is defined twice{scope.within}.\nEvery value needs a name of its own."
            )
        value = scope.values[name] = ir.Value(name=scope.final_name(name))
        if info is not None:
            value.type, value.shape = read_type(info.type)
        elif name in scope.declared:
            with contextlib.suppress(RefrtError):  # It is only a hint, and may be stale.
                value.type, value.shape = read_type(scope.declared[name].type)
        return value

    def _initializer(self, name: str, tensor: ir.TensorProtocol, scope: _Scope) -> ir.Value:
        """A value of its own, or the default of the input that has its name."""
        value = scope.values.maps[0].get(name)
        if value is None:
            value = self._define(name, scope)
            value.shape = ir.Shape(tensor.shape.numpy())
        value.type, value.const_value = ir.TensorType(tensor.dtype), tensor
        return value

    def _output(self, info: ValueInfoProto, scope: _Scope, nodes: list[ir.Node]) -> ir.Value:
        value = scope.values.get(info.name)
        if value is None:
            raise InvalidModelError(f"nothing produces the output {quoted(info.name)}{scope.within}.")
        if info.name not in scope.values.maps[0]:
            value = self._copy(value, f"{value.name}/passed_{self._nodes}", nodes)
        if value.producer() is not None:
            value.type, value.shape = read_type(info.type)
        return value

    def _copy(self, value: ir.Value, name: str, nodes: list[ir.Node]) -> ir.Value:
        self._nodes += 1
        copy = ir.Value(name=name)
        opset = max(self.opsets[""], _GENERAL_IDENTITY_OPSET) if "" in self.opsets else None
        nodes.append(ir.Node("", "Identity", [value], outputs=[copy], version=opset, name=name))
        return copy

    def _add_nodes(self, protos: Sequence[NodeProto], scope: _Scope, nodes: list[ir.Node]) -> None:
        # A graph that is passed to a function can be used many times, and deep within, which only building reveals.
        self._nodes += len(protos)
        structure.check_node_count(self._nodes)
        structure.check_depth(self._depth)
        self._depth += 1
        for proto in structure.sorted_nodes(protos):
            inputs = [self._operand(name, proto, scope) for name in _without_trailing_gaps(proto.input)]
            key = structure.function_key(proto.domain, proto.op_type, proto.overload)
            if key in self._functions:
                self._inline(self._functions[key], proto, inputs, scope, nodes)
            else:
                nodes.append(self._node(proto, text(key[0]), inputs, scope))
        self._depth -= 1

    def _operand(self, name: str, node: NodeProto, scope: _Scope) -> ir.Value | None:
        if name and name not in scope.values:
            near = suggestion(text(name), map(text, list(scope.values)[-_MAX_SUGGESTION_CANDIDATES:]))
            raise InvalidModelError(f"{_place(node, scope)} reads {quoted(name)}, which nothing produces.{near}")
        return scope.values[name] if name else None

    def _opset(self, proto: NodeProto, domain: str, scope: _Scope) -> int | None:
        """None for a domain that is not imported. A model that imports nothing may be a file that was cut short."""
        if not scope.opsets:
            raise UnsupportedError(
                f"{_place(proto, scope)} is in the domain {quoted(domain or 'ai.onnx')}, for which the model declares "
                "no opset.\nAdd the domain to the model's opset_import."
            )
        if domain not in scope.opsets:
            return None
        if (domain or "ai.onnx").startswith("ai.onnx") and scope.opsets[domain] < 1:
            raise InvalidModelError(f"the model imports opset {scope.opsets[domain]}, but opsets start at 1.")
        return scope.opsets[domain]

    def _node(self, proto: NodeProto, domain: str, inputs: list[ir.Value | None], scope: _Scope) -> ir.Node:
        while inputs and inputs[-1] is None:
            inputs.pop()
        inner = scope
        if any(attribute.type == AttributeProto.GRAPH for attribute in proto.attribute):
            inner = replace(scope, within=f" within {quoted(_label(proto))}{scope.within}")
        attributes = [
            read_attribute(name, attribute, self._tensors, functools.partial(self.graph, outer=origin))
            for name, (attribute, origin) in self._attributes(proto, inner).items()
        ]
        if scope.prefix and (domain, proto.op_type) == graphs.GRADIENT:
            attributes = [_with_inlined_names(attribute, scope) for attribute in attributes]
        names = _without_trailing_gaps(proto.output)
        outputs = [self._define(name, scope) if name else ir.Value(name="") for name in names]
        kind = ir.Node if len(inputs) < wide_node.MIN_INPUTS else wide_node.WideNode
        return kind(
            domain,
            text(proto.op_type),
            inputs,
            attributes,
            outputs=outputs,
            version=self._opset(proto, domain, scope),
            name=proto.name and scope.prefix + text(proto.name),
        )

    def _attributes(self, node: NodeProto, scope: _Scope) -> dict[str, tuple[AttributeProto, _Scope]]:
        """Each attribute with the scope it was written in. A reference to one that the caller omits is omitted."""
        found = {}
        written: dict[str, AttributeProto] = {}
        for attribute in node.attribute:
            if text(attribute.name).startswith("__"):  # ONNX keeps such names for the notes of tools.
                continue
            if attribute.name in written and written[attribute.name] != attribute:
                raise InvalidModelError(
                    f"{_place(node, scope)} has the attribute {quoted(attribute.name)} twice, with different values."
                )
            written[attribute.name] = attribute
            if not attribute.ref_attr_name:
                found[attribute.name] = attribute, scope
            elif attribute.ref_attr_name in scope.arguments:
                found[attribute.name] = scope.arguments[attribute.ref_attr_name]
            elif not scope.prefix:
                raise InvalidModelError(
                    f"{_place(node, scope)} refers to the attribute {quoted(attribute.ref_attr_name)}, but is in no "
                    "function."
                )
        return found

    def _inline(
        self,
        function: FunctionProto,
        call: NodeProto,
        inputs: list[ir.Value | None],
        caller: _Scope,
        nodes: list[ir.Node],
    ) -> None:
        given = self._attributes(call, caller)
        defaults = {attribute.name: attribute for attribute in function.attribute_proto}
        if len(inputs) > len(function.input) or len(_without_trailing_gaps(call.output)) > len(function.output):
            raise InvalidModelError(f"{_place(call, caller)} has more inputs or outputs than its function.")
        self._calls += 1
        wanted = [(formal, name) for formal, name in zip(function.output, call.output, strict=False) if name]
        final = {name: caller.final_name(name) for _, name in wanted}
        own_opsets = _opsets(function.opset_import)
        self.opsets = own_opsets | self.opsets
        scope = _Scope(
            ChainMap(dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))),
            {**caller.opsets, **own_opsets},
            caller.within,
            prefix=f"{text(call.name or function.name)}#{self._calls}/",
            results={formal: final[name] for formal, name in wanted},
        )
        scope = replace(scope, arguments={name: (default, scope) for name, default in defaults.items()} | given)
        self._add_nodes(function.node, scope, nodes)
        for formal, name in wanted:
            value = scope.values.get(formal)
            if value is None:
                raise InvalidModelError(f"the function {quoted(function.name)} never sets its output {quoted(formal)}.")
            if name in caller.values.maps[0]:
                raise InvalidModelError(f"the value {quoted(name)} is defined twice{caller.within}.")
            caller.values[name] = value if value.name == final[name] else self._copy(value, final[name], nodes)


def _with_inlined_names(attribute: ir.Attr, scope: _Scope) -> ir.Attr:
    """Gradient's attributes name values, which are renamed as their function is inlined."""

    def renamed(name: str) -> str:
        known = scope.values.get(name)
        return scope.final_name(name) if known is None else str(known.name)

    if attribute.type == ir.AttributeType.STRINGS:
        return ir.AttrStrings(attribute.name, list(map(renamed, attribute.value)))
    if attribute.type == ir.AttributeType.STRING:
        return ir.AttrString(attribute.name, renamed(attribute.value))
    return attribute


def _without_trailing_gaps(names: Iterable[str]) -> list[str]:
    kept = list(names)
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _label(node: NodeProto) -> str:
    return text(node.name or next(filter(None, node.output), ""))


def _place(node: NodeProto, scope: _Scope) -> str:
    return f"node {quoted(_label(node))} ({printable(node.op_type)}){scope.within}"
