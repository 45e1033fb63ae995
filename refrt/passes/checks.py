"""Holds each node against its schema while the model loads, rather than when the node first runs."""

import contextlib

import onnx_ir as ir

from refrt.errors import InvalidInputError, InvalidModelError, UnsupportedError
from refrt.model import graphs
from refrt.ops.kernel import Kernel
from refrt.passes.inference import infer_element_types
from refrt.passes.nodes import Semantics


def check_nodes(graph: ir.Graph, semantics: Semantics) -> None:
    """Refuse a node that breaks its schema, and infer element types. A type that is merely declared refuses nothing."""
    kernels: dict[ir.Node, Kernel] = {}
    for node in graph.all_nodes():
        with contextlib.suppress(UnsupportedError):  # A plugin may still claim it; placement reports it if none does.
            kernels[node] = semantics.kernel(node)
            _retype_attributes(node, kernels[node])
    certain = set(graph.inputs)
    infer_element_types(graph, semantics, certain)
    passed = set()
    for node, kernel in kernels.items():
        types = tuple(graphs.dtype_of(value) if value in certain else None for value in node.inputs)
        unknown = any(dtype is None and value is not None for dtype, value in zip(types, node.inputs, strict=True))
        if unknown or (kernel.signature, types) in passed:
            continue
        try:
            kernel.check_types(types)
        except InvalidInputError as error:
            raise InvalidModelError(f"{graphs.describe_node(node)}: {error}") from error
        passed.add((kernel.signature, types))


def _retype_attributes(node: ir.Node, kernel: Kernel) -> None:
    """Kernels take an integer for a float, and an empty list of any type. Passes and files need the schema's type."""
    for name, attribute in list(node.attributes.items()):
        kind = (kernel.signature.attributes[name].kind or "").upper()
        if kind in ("FLOAT", "FLOATS", "INTS", "STRINGS") and kind != attribute.type.name and name in kernel.attributes:
            node.attributes[name] = ir.Attr(name, ir.AttributeType[kind], kernel.attributes[name])
