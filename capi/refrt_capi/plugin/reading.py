"""Reads an `OrtGraph` into the IR."""

import contextlib
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.errors import UnsupportedError, quoted
from refrt.model import structure
from refrt.model.owned import OwnedModel
from refrt.values import dtypes
from refrt_capi.abi import c
from refrt_capi.abi.host_api import HostApi, HostError
from refrt_capi.abi.table import ENUMS
from refrt_capi.api import types
from refrt_capi.api.schemas import find_schema
from refrt_capi.plugin.tensors import DTYPES, Constants, copy_of

_KINDS = {code: name.removeprefix("ORT_OP_ATTR_") for name, code in ENUMS["OrtOpAttrType"].items()}
_NUMBERS = {"INT": np.int64, "FLOAT": np.float32}


class HostGraph:
    """A graph of the host's as a model, whose large constants are those of `constants`.

    The host offers the bodies of control-flow nodes as graphs of their own. So here such a node has no body, but takes
    what that reads as further inputs, and within a body, the values from around it are inputs or constants.
    """

    def __init__(self, host: HostApi, graph: int, constants: Constants) -> None:
        self._host, self._constants = host, constants
        self._values: dict[int, ir.Value] = {}
        self._initializers: list[ir.Value] = []
        self.handles: dict[ir.Node, int] = {}
        self.unavailable: dict[ir.Node, str] = {}
        """The nodes that are not to be had, with the reason."""
        self.is_body = bool(host.Graph_GetParentNode(graph))
        listed = host.listed("Graph", "Inputs", graph)
        self._inputs = [self._new_value(info) for info in listed if not host.ValueInfo_IsConstantInitializer(info)]
        for handle in host.listed("Graph", "Nodes", graph):
            self.handles[self._node(handle)] = handle
        outputs = [self._value(info) for info in host.listed("Graph", "Outputs", graph)]
        body = ir.Graph(
            self._inputs,
            outputs,
            nodes=self.handles,
            initializers=self._initializers,
            opset_imports=self._opsets(graph),
        )
        self.owned = OwnedModel(ir.Model(body, ir_version=host.Graph_GetOnnxIRVersion(graph)))

    def _opsets(self, graph: int) -> dict[str, int]:
        count = self._host.Graph_GetNumOperatorSets(graph)
        domains, versions = c.addresses(count), c.ffi.new("int64_t[]", count)
        self._host.Graph_GetOperatorSets(graph, domains, versions, count)
        imported = {structure.canonical_domain(c.read_text(name)): n for name, n in zip(domains, versions, strict=True)}
        return {node.domain: imported.get(node.domain, node.version or 1) for node in self.handles}

    # Values

    def _value(self, info: int) -> ir.Value:
        if info in self._values:
            return self._values[info]
        value = self._new_value(info)
        if value.type is not None and self._host.ValueInfo_IsConstantInitializer(info):
            tensor = value.const_value = self._constants.tensor(self._host.ValueInfo_GetInitializerValue(info))
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            self._initializers.append(value)
        else:
            self._inputs.append(value)
        return value

    def _new_value(self, info: int) -> ir.Value:
        """What is no tensor gets no type, since no provider that is offered here takes it."""
        host = self._host
        value = self._values[info] = ir.Value(name=c.read_text(host.GetValueInfoName(info)))
        kind = host.GetValueInfoTypeInfo(info)
        if kind and host.GetOnnxTypeFromTypeInfo(kind) == types.TENSOR:
            tensor = host.CastTypeInfoToTensorInfo(kind)
            if (dtype := DTYPES.get(host.GetTensorElementType(tensor))) is not None:
                value.type = ir.TensorType(ir.DataType(dtypes.to_code(dtype)))
                value.shape = self._shape(tensor) if host.TensorTypeAndShape_HasShape(tensor) else None
        return value

    def _shape(self, tensor: int) -> ir.Shape:
        rank = self._host.GetDimensionsCount(tensor)
        sizes, symbols = c.ffi.new("int64_t[]", rank), c.addresses(rank)
        self._host.GetDimensions(tensor, sizes, rank)
        self._host.GetSymbolicDimensions(tensor, symbols, rank)
        return ir.Shape([n if n >= 0 else c.read_text(name) or None for n, name in zip(sizes, symbols, strict=True)])

    # Nodes

    def _node(self, handle: int) -> ir.Node:
        host = self._host
        read = [*self._operands("Inputs", handle), *self._operands("ImplicitInputs", handle)]
        node = ir.Node(
            structure.canonical_domain(c.read_text(host.Node_GetDomain(handle))),
            c.read_text(host.Node_GetOperatorType(handle)),
            [self._value(info) if info else None for info in read],
            outputs=[self._new_value(i) if i else ir.Value(name="") for i in self._operands("Outputs", handle)],
            version=max(host.Node_GetSinceVersion(handle), 1),
            name=c.read_text(host.Node_GetName(handle)),
        )
        if provider := c.read_text(host.Node_GetEpName(handle)):
            self.unavailable[node] = f"{provider} has taken it"
        try:
            self._add_attributes(node, handle)
        except UnsupportedError as error:
            self.unavailable.setdefault(node, str(error))
        return node

    def _operands(self, kind: str, node: int) -> list[int]:
        infos = self._host.listed("Node", kind, node)
        while infos and not infos[-1]:
            infos.pop()
        return infos

    def _add_attributes(self, node: ir.Node, handle: int) -> None:
        """The host has filled in the schema's defaults. They go again, as a kernel declines what it does not know."""
        schema = find_schema(node.domain, node.op_type, node.version or 1)
        for attribute in map(self._attribute, self._host.listed("Node", "Attributes", handle)):
            default = schema.attributes.get(attribute.name) if schema else None
            if default is None or repr(default.value) != repr(attribute.value):
                node.attributes[attribute.name] = attribute

    def _attribute(self, handle: int) -> ir.Attr:
        host = self._host
        name, code = c.read_text(host.OpAttr_GetName(handle)), host.OpAttr_GetType(handle)
        kind = _KINDS.get(code, "UNDEFINED")
        if kind == "GRAPH":
            raise UnsupportedError("the host runs control flow, and offers its bodies")
        if kind == "UNDEFINED":
            raise UnsupportedError(f"the host has no way to show its attribute {quoted(name)}")
        if kind != "TENSOR":
            return ir.Attr(name, ir.AttributeType[kind], _decoded(kind, self._content(handle, code)))
        tensor = host.OpAttr_GetTensorAttributeAsOrtValue(handle)
        try:
            return ir.AttrTensor(name, copy_of(host, tensor))
        finally:
            host.ReleaseValue(tensor)

    def _content(self, attribute: int, code: int) -> bytes:
        size = c.ffi.new("size_t*")
        with contextlib.suppress(HostError):  # Too small a buffer is how one asks for the size.
            self._host.ReadOpAttr(attribute, code, 0, 0, size)
        buffer = c.ffi.new("char[]", size[0])
        self._host.ReadOpAttr(attribute, code, c.address_of(buffer), len(buffer), size)
        return bytes(c.ffi.unpack(buffer, size[0]))


def _decoded(kind: str, content: bytes) -> Any:
    if kind.startswith("STRING"):
        text = content.decode(errors="surrogateescape")
        return text if kind == "STRING" else text.split("\0")[:-1]
    numbers = np.frombuffer(content, _NUMBERS[kind.removesuffix("S")]).tolist()
    return numbers if kind.endswith("S") else numbers[0]
