"""Finds the chains of nodes that one fused kernel can compute."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from refrt.errors import RefrtError
from refrt.model import graphs
from refrt.ops.kernel import Kernel
from refrt.providers.cuda.sides import small_constant
from refrt.providers.cuda.source import working_dtype
from refrt.providers.cuda.support import is_standard
from refrt.providers.cuda.terms import ROW_OPERATORS, Term, Use, express, leaf
from refrt.values import dtypes

_MAX_NODES = 24
"""It bounds a kernel's arguments and registers, and what a row's passes compute again."""


@dataclass(frozen=True)
class Chain:
    """Sorted nodes of which only the last has an output that others read."""

    nodes: list[ir.Node]
    result: Term
    products: dict[ir.Node, ir.Value]
    """Each Conv or Gemm whose bias the kernel adds, with the value that stands for its result without the bias."""


def find_chains(kernels: Mapping[ir.Node, Kernel], fusions: Collection[str]) -> list[Chain]:
    """`kernels` are the sorted nodes of a partition that run on the GPU."""
    fusible = {node for node, kernel in kernels.items() if _is_fusible(node, kernel, fusions)}
    last_of: dict[ir.Node, ir.Node] = {}
    members: dict[ir.Node, list[ir.Node]] = {}
    for node, kernel in reversed(list(kernels.items())):
        output = node.outputs[0]
        ends = {last_of.get(use.node) if _is_inlined(use.node, use.idx) else None for use in output.uses()}
        last = ends.pop() if len(ends) == 1 and not output.is_graph_output() else None
        joins = last is not None and len(members[last]) < _MAX_NODES and "fuse_elementwise" in fusions
        if node in fusible:
            last_of[node] = last if joins and last is not None else node
            members.setdefault(last_of[node], []).append(node)
        elif joins and last is not None and "fuse_epilogue" in fusions and _has_bias(node, kernel):
            members[last].append(node)
    # A lone node is a chain too: CuPy's kernel for it would flush subnormals to zero.
    return [_chain(nodes[::-1], kernels) for nodes in members.values()]


def _is_inlined(reader: ir.Node, position: int) -> bool:
    """Whether a fused kernel can compute this input in place. Those for each channel it reads from memory."""
    return reader.op_type != "BatchNormalization" or position == 0


def _is_fusible(node: ir.Node, kernel: Kernel, fusions: Collection[str]) -> bool:
    if ("fuse_rows" if node.op_type in ROW_OPERATORS else "fuse_elementwise") not in fusions or not is_standard(kernel):
        return False
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:]):
        return False
    return _express(node, kernel, {}) is not None and _well_typed(node, kernel)


def _well_typed(node: ir.Node, kernel: Kernel) -> bool:
    try:
        kernel.check_types([graphs.dtype_of(value) for value in node.inputs])
    except RefrtError:
        return False
    return True


def _has_bias(node: ir.Node, kernel: Kernel) -> bool:
    if node.op_type not in ("Conv", "Gemm") or not is_standard(kernel) or len(node.inputs) < 3 or not node.inputs[2]:
        return False
    plain = kernel.attributes.get("beta", 1) == 1 and 2 in kernel.signature.input_counts
    return plain and graphs.dtype_of(node.outputs[0]) in dtypes.FLOATS and _well_typed(node, kernel)


def _chain(nodes: list[ir.Node], kernels: Mapping[ir.Node, Kernel]) -> Chain:
    terms: dict[ir.Value, Term] = {}
    products: dict[ir.Node, ir.Value] = {}
    for node in nodes:
        dtype = graphs.dtype_of(node.outputs[0])
        assert dtype is not None
        if node.op_type in ("Conv", "Gemm"):
            products[node] = ir.Value()
            plain = leaf(products[node], working_dtype(dtype))
            bias = leaf(node.inputs[2], dtype, plain if node.op_type == "Conv" else None)
            term: Term | None = Term("{0} + {1}", (plain, bias), dtype, within_first=True)
        else:
            term = _express(node, kernels[node], terms)
        assert term is not None
        terms[node.outputs[0]] = term
    return Chain(nodes, terms[nodes[-1].outputs[0]], products)


def _express(node: ir.Node, kernel: Kernel, terms: dict[ir.Value, Term]) -> Term | None:
    """Inputs that `terms` lacks are added to it as leaves."""
    for value in node.inputs:
        if value is not None and value not in terms and (dtype := graphs.dtype_of(value)) is not None:
            terms[value] = leaf(value, dtype)
    first, dtype = node.inputs[0] if node.inputs else None, graphs.dtype_of(node.outputs[0])
    if first is None or dtype is None:
        return None
    operands = [None if value is None else terms[value] for value in node.inputs]
    constants = [graphs.constant(value) if small_constant(value) else None for value in node.inputs]
    return express(Use(kernel, operands, constants, None if first.shape is None else len(first.shape), dtype))
