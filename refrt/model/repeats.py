"""Definitions that a graph lists more than once, as tools that merge or edit models leave them.

Copies that are equal count once. Copies that differ are refused, because runtimes disagree on which one holds.
"""

from collections import Counter
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
from onnx import GraphProto, NodeProto, ValueInfoProto

from refrt.errors import InvalidModelError, quoted
from refrt.model.structure import canonical_domain
from refrt.model.tensors import TensorReader, to_array
from refrt.values import dtypes


def distinct_inputs(inputs: Iterable[ValueInfoProto]) -> list[ValueInfoProto]:
    """For the main graph alone: a subgraph's inputs go by position."""
    found: dict[str, ValueInfoProto] = {}
    for info in inputs:
        if found.setdefault(info.name, info).type != info.type:
            raise InvalidModelError(f"the input {quoted(info.name)} is listed twice, with different types or shapes.")
    return list(found.values())


def weights_and_nodes(
    graph: GraphProto, tensors: TensorReader, within: str
) -> tuple[dict[str, ir.TensorProtocol], list[NodeProto]]:
    """A Constant node whose name is defined elsewhere too counts as an initializer. Nameless weights are dropped."""
    named = [(tensor.name, tensors.initializer(tensor)) for tensor in graph.initializer]
    named += [(tensor.values.name, tensors.sparse(tensor)) for tensor in graph.sparse_initializer]
    counts = Counter(name for name, _ in named) + Counter(info.name for info in graph.input)
    counts.update(node.output[0] for node in graph.node if _holds_tensor(node))
    nodes = []
    for node in graph.node:
        if _holds_tensor(node) and counts[node.output[0]] > 1:
            named.append((node.output[0], tensors.dense(node.attribute[0].t)))
        else:
            nodes.append(node)
    weights: dict[str, ir.TensorProtocol] = {}
    for name, tensor in named:
        if name and not _equal(weights.setdefault(name, tensor), tensor):
            raise InvalidModelError(
                f"the weight {quoted(name)} is defined twice{within}, with different contents.\n"
                "Remove the copy that is not meant, or give it a name of its own."
            )
    return weights, nodes


def _holds_tensor(node: NodeProto) -> bool:
    if node.op_type != "Constant" or canonical_domain(node.domain) or node.input or len(node.output) != 1:
        return False
    return [(attribute.name, attribute.HasField("t")) for attribute in node.attribute] == [("value", True)]


def _equal(a: ir.TensorProtocol, b: ir.TensorProtocol) -> bool:
    """Numbers are compared by their bits, so that NaN equals itself."""
    if a is b:
        return True
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    x, y = to_array(a).ravel(), to_array(b).ravel()
    return np.array_equal(x, y) if x.dtype == dtypes.STRING else np.array_equal(x.view(np.uint8), y.view(np.uint8))
