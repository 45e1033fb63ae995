"""The list of passes and fusions, and the order in which they run."""

import enum
from collections.abc import Callable, Collection
from dataclasses import dataclass

import onnx_ir as ir

from refrt import _forks
from refrt.model import graphs
from refrt.passes import cleanup, constants, labels, scales
from refrt.passes.checks import check_nodes
from refrt.passes.inference import forget_shapes, infer_element_types
from refrt.passes.nodes import Semantics
from refrt.passes.opsets import assume_opsets


class OptimizationLevel(enum.StrEnum):
    """The values of the session option `optimization`: how far the graph is rewritten before it runs."""

    NONE = "none"
    """Run the graph literally."""
    BASIC = "basic"
    """Fold constants, and remove dead and duplicate nodes."""
    ALL = "all"
    """Also fuse nodes."""


@dataclass(frozen=True)
class Pass:
    """A rewrite of the graph or, without `rewrite`, a fusion that providers make while they compile."""

    name: str
    level: OptimizationLevel
    description: str
    rewrite: Callable[[ir.Graph, Semantics], None] | None = None
    recursive: bool = False
    """Whether `rewrite` visits subgraphs by itself. Otherwise it is called for each."""


_BASIC, _ALL = OptimizationLevel.BASIC, OptimizationLevel.ALL
PASSES = (
    Pass("remove_identities", _BASIC, "Removes Identity nodes.", cleanup.remove_identities),
    Pass(
        "fold_constants", _BASIC, "Computes nodes that read only constants.", constants.fold_constants, recursive=True
    ),
    Pass("share_duplicates", _BASIC, "Computes equal nodes once.", cleanup.share_duplicates),
    Pass("merge_transposes", _ALL, "Joins transposes that follow one another.", cleanup.merge_transposes),
    Pass("merge_scales", _ALL, "Scales one operand of a matrix product instead of both.", scales.merge_scales),
    Pass(
        "number_labels", _ALL, "Looks up the text of a classifier's labels in a node of its own.", labels.number_labels
    ),
    Pass("remove_dead_nodes", _BASIC, "Removes what no output depends on.", cleanup.remove_dead_nodes, recursive=True),
    Pass("fuse_elementwise", _ALL, "Runs a chain of elementwise nodes as one kernel."),
    Pass("fuse_rows", _ALL, "Runs reductions along rows, as in layer norm and softmax, within such a chain."),
    Pass("fuse_epilogue", _ALL, "Applies bias, activation and residual within a matrix product or convolution."),
    Pass("fuse_attention", _ALL, "Runs product, softmax and product as one tiled kernel."),
    Pass("fuse_quantized", _ALL, "Multiplies and convolves dequantized tensors as the integers that they come from."),
    Pass("winograd", _ALL, "Computes 3x3 convolutions with fewer multiplications."),
)


def enabled_passes(level: OptimizationLevel, disabled: Collection[str] = ()) -> frozenset[str]:
    levels = list(OptimizationLevel)
    return frozenset(p.name for p in PASSES if levels.index(p.level) <= levels.index(level) and p.name not in disabled)


def normalize(model: ir.Model, semantics: Semantics) -> None:
    """What every model gets, at any level: Constant and Gradient nodes are resolved, and the others are checked."""
    assume_opsets(model, semantics)
    for graph in list(graphs.all_graphs(model.graph)):
        constants.lift_constants(graph, semantics)
    check_nodes(model.graph, semantics)
    if any(map(graphs.is_gradient, model.graph.all_nodes())):
        with _forks.without_forks:  # Few models need it.
            from refrt.passes.gradient.expansion import expand_gradients

        expand_gradients(model)
        check_nodes(model.graph, semantics)


def optimize(model: ir.Model, semantics: Semantics, enabled: Collection[str]) -> None:
    for item in PASSES:
        if item.rewrite is not None and item.name in enabled:
            for graph in [model.graph] if item.recursive else graphs.all_graphs(model.graph):
                item.rewrite(graph, semantics)
    forget_shapes(model.graph)
    infer_element_types(model.graph, semantics)
