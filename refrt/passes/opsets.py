"""Chooses an opset for each domain that a model uses without importing it."""

from collections import defaultdict
from collections.abc import Sequence

import onnx_ir as ir

from refrt.errors import InvalidModelError, UnsupportedError, quoted
from refrt.model import graphs
from refrt.ops.registry import LATEST_OPSETS, versions_of
from refrt.ops.signature import newest_opset
from refrt.passes.nodes import Semantics

_CHANGED_IN = {"DFT": 20, "Hardmax": 13, "LogSoftmax": 13, "Resize": 11, "RoiAlign": 16, "Softmax": 13}
"""The opsets from which a node that is written the same way computes something else."""


def assume_opsets(model: ir.Model, semantics: Semantics) -> None:
    unversioned = defaultdict(list)
    for node in model.graph.all_nodes():
        if node.version is None:
            unversioned[node.domain].append(node)
    for domain, nodes in unversioned.items():
        if domain not in model.opset_imports:
            choose = _standard_opset if domain in LATEST_OPSETS else _own_opset
            model.opset_imports[domain] = choose(nodes, semantics)
        for node in nodes:
            node.version = model.opset_imports[domain]


def _standard_opset(nodes: Sequence[ir.Node], semantics: Semantics) -> int:
    """The newest versions that the nodes' attributes and inputs fit, in the oldest opset that has them."""
    newest = newest_opset(nodes[0].domain)
    opset = next((v for v in range(newest, 0, -1) if _fit(nodes, v, semantics)), None)
    if opset is None:
        return newest  # The check of the nodes names the one that is at fault.
    versions = [found[1].version for found in map(semantics.lookup, nodes) if found is not None]
    for change, node in {_CHANGED_IN[node.op_type]: node for node in nodes if _has_changed(node)}.items():
        if change <= opset and any(_fit(nodes, older, semantics) for older in range(1, change)):
            raise _ambiguous(node, f"means something else before opset {change} than after")
    return min(opset, max(versions, default=opset))


def _fit(nodes: Sequence[ir.Node], opset: int, semantics: Semantics) -> bool:
    """Give the nodes an opset, and tell whether its schemas allow them."""
    for node in nodes:
        node.version = opset
        try:
            semantics.kernel(node)
        except UnsupportedError:
            continue
        except InvalidModelError:
            return False
    return True


def _has_changed(node: ir.Node) -> bool:
    """Softmax and its kin have always meant the same along the last axis."""
    return node.op_type in _CHANGED_IN and not (
        node.op_type.endswith("max") and graphs.attributes(node) == {"axis": -1}
    )


def _own_opset(nodes: Sequence[ir.Node], semantics: Semantics) -> int:
    opset = 1
    for node in nodes:
        starts = {operator.since for operator in versions_of(node.domain, node.op_type, semantics.operators)}
        if len(starts) > 1:
            raise _ambiguous(node, "has several versions")
        opset = max([opset, *starts])
    return opset


def _ambiguous(node: ir.Node, reason: str) -> InvalidModelError:
    return InvalidModelError(
        f"the model declares no opset for the domain {quoted(node.domain or 'ai.onnx')}, and the operator "
        f"{quoted(node.op_type)} of node {quoted(graphs.node_name(node))} {reason}.\n"
        "Add the domain to the model's opset_import."
    )
