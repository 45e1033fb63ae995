"""Decides how each of a GPU's nodes runs, and in which order. This needs no CuPy."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from refrt.compiler import shape_arithmetic
from refrt.compiler.claims import declined_nodes, is_dequantized_weight
from refrt.compiler.region import Region
from refrt.model import graphs
from refrt.ops.kernel import Kernel
from refrt.passes.nodes import Semantics
from refrt.providers.cuda import seams, sides, support
from refrt.providers.cuda.backend import CudaBackend
from refrt.providers.protocol import Claim, Partition

_ROLE = "refrt.cuda.role"
_RECURRENT = frozenset({"RNN", "GRU", "LSTM", "DynamicQuantizeLSTM"})


class Role(NamedTuple):
    on_host: bool
    """Whether its results belong on the host."""
    alone: str | None
    """Why it is not compiled, and so runs by itself on its function in `refrt.ops`."""


def claim(nodes: Sequence[ir.Node], semantics: Semantics) -> Claim:
    kernels, declined = support.offer(nodes, semantics)
    packed = {node: semantics.kernel(node) for node in declined if _only_weights_misfit(node, semantics)}
    kernels = {node: kernels.get(node) or packed[node] for node in nodes if node in kernels or node in packed}
    on_host = sides.host_nodes(kernels)
    refused = {node: reason for node, kernel in kernels.items() if (reason := _refusal(node, kernel))}
    alone = declined_nodes(list(kernels), semantics, CudaBackend.types, refused)
    if wanted := _computing_sizes(kernels, alone, on_host):
        refused |= dict.fromkeys(wanted, "it computes a size, which the host needs")
        alone = declined_nodes(list(kernels), semantics, CudaBackend.types, refused)
    for node in kernels:
        node.meta[_ROLE] = Role(node in on_host, alone.get(node))
    apart = seams.unrecorded_nodes(kernels, on_host, alone)
    groups = [node for node in kernels if node not in apart], [node for node in kernels if node in apart]
    return Claim([group for group in groups if group], {n: declined[n] for n in declined if n not in packed})


def role_of(node: ir.Node | None) -> Role | None:
    role: Role | None = None if node is None else node.meta.get(_ROLE)
    return role


def _only_weights_misfit(node: ir.Node, semantics: Semantics) -> bool:
    """Whether it can be compiled although CuPy lacks the type of its weights, such as int4."""
    if declined_nodes([node], semantics, CudaBackend.types, {}):
        return False
    computed = [graphs.dtype_of(value) for value in node.inputs if value is not None and value.const_value is None]
    return support.refusal(semantics.kernel(node), computed, map(graphs.dtype_of, node.outputs)) is None


def _refusal(node: ir.Node, kernel: Kernel) -> str | None:
    if node.op_type in _RECURRENT:
        return "a GPU has no kernel for its cells"
    reduces = node.op_type in ("ScatterElements", "ScatterND") and kernel.attributes.get("reduction", "none") != "none"
    return "CuPy's atomics are quicker" if reduces else None


def _computing_sizes(
    kernels: Mapping[ir.Node, Kernel], alone: Mapping[ir.Node, str], on_host: set[ir.Node]
) -> list[ir.Node]:
    """Arithmetic toward a size that the tracer cannot follow, as on floats. A kernel would be waited for."""
    wanted: set[ir.Value | None] = set()
    found = []
    for node, kernel in reversed(list(kernels.items())):
        if node in on_host and not wanted.isdisjoint(node.outputs) and not sides.reads_shape_only(kernel):
            wanted.update(node.inputs)
            found += [node] * (not shape_arithmetic.covers(node))
        elif node in alone:
            wanted.update(value for position, value in enumerate(node.inputs) if kernel.operator.on_host(position))
    return found


def stages(partition: Partition, semantics: Semantics) -> list[Region | ir.Node]:
    """Regions to compile, as few as can be, and between them the nodes that run alone."""
    levels: dict[ir.Node | None, int] = {}  # Even for a region.
    for node in partition.nodes:
        level = max((levels.get(value.producer(), 0) for value in node.inputs if value is not None), default=0)
        role = role_of(node)
        levels[node] = level + (level % 2 != (role is not None and role.alone is not None))
    for node in filter(is_dequantized_weight, partition.nodes):  # It costs nothing in the region that reads it.
        first = min((levels.get(reader, 0) for reader in node.outputs[0].consumers()), default=0)
        levels[node] += (first - levels[node]) // 2 * 2 * (first > levels[node])
    by_level = defaultdict(list)
    for node in partition.nodes:
        by_level[levels[node]].append(node)
    result: list[Region | ir.Node] = []
    for level, nodes in sorted(by_level.items()):
        result += nodes if level % 2 else [_region(nodes, set(partition.outputs), semantics)]
    return result


def _region(nodes: Sequence[ir.Node], results: set[ir.Value], semantics: Semantics) -> Region:
    inside = set(nodes)
    read = dict.fromkeys(value for node in nodes for value in node.inputs if value is not None)
    inputs = [value for value in read if value.producer() not in inside and value.const_value is None]
    outputs = [v for node in nodes for v in node.outputs if v in results or not inside.issuperset(v.consumers())]
    return Region([(node, semantics.kernel(node)) for node in nodes], inputs, outputs)
