"""Makes float16 models, with the pass that also serves `decode_precision`."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from refrt.model import graphs
from refrt.passes.costs import READS_ONLY_THE_SHAPE
from refrt.passes.nodes import Semantics
from refrt.passes.precision import half_places, halve_nodes
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt_conformance.convert import guards
from refrt_conformance.convert.guards import LARGEST_HALF, Reason
from refrt_conformance.convert.original import Original, name_nodes
from refrt_conformance.convert.survey import Survey
from refrt_conformance.convert.target import Target

_HEADROOM = 4
"""Other data has other peaks. A node that does little work is not worth the risk of coming nearer to the limit."""
_FIRST_OPSET_WITH_NUMBERED_TYPES = 6


class Float16(Target):
    overhead = 2

    def __init__(self, original: Original) -> None:
        self._original, self._graph = original, original.program.graph
        worthwhile = guards.on_activations(self._graph)
        self.candidates = [
            name
            for name, node in original.nodes.items()
            if node in worthwhile and node.op_type != "CastLike" and half_places(node, Semantics())
        ]

    def prepare(self, survey: Survey) -> dict[str, Reason]:
        limits = {name: LARGEST_HALF / (1 if survey.multiplications[name] else _HEADROOM) for name in survey.largest}
        return {
            **{str(node.name): Reason.EPSILON for node in guards.with_epsilon(self._graph)},
            **{name: Reason.RANGE for name, largest in survey.largest.items() if largest > limits[name]},
            **{str(node.name): Reason.MASK for node in guards.masked(self._graph)},
        }

    def convert(self, kept: Collection[str]) -> ir.Model:
        model, narrow = self._original.copy(), set(self.candidates).difference(kept)
        nodes = dict.fromkeys(model.graph.all_nodes())
        halve_nodes(model, Semantics(), {node for node in nodes if node.name in narrow})
        casts = [node for node in model.graph.all_nodes() if node not in nodes]
        for cast in casts:
            to = ir.DataType(cast.attributes["to"].as_int())
            cast.name = f"{graphs.operands(cast)[0].name}/to_{dtypes.display_name(dtypes.from_code(to))}"
            if model.opset_imports[""] < _FIRST_OPSET_WITH_NUMBERED_TYPES:
                cast.attributes["to"] = ir.AttrString("to", to.name)
        name_nodes([*nodes, *casts])
        return model

    def rounded(self, x: Array, value: ir.Value, node: ir.Node) -> Array:
        return x.astype(np.float16).astype(np.float32)

    def is_narrow(self, product: ir.Node, inputs: list[Value]) -> bool:
        return bool(inputs[0].dtype == np.float16)

    def block_list(self, kept: Collection[str]) -> list[str]:
        """onnxruntime's converter narrows every node that is not listed, and each constant that such a node reads."""
        nodes, narrow = self._original.nodes, set(self.candidates).difference(kept)
        wide = {node for name, node in nodes.items() if name not in narrow and _needs_listing(node)}
        constants = {value for node in wide for value in node.inputs if value is not None and _is_inexact(value)}
        wide |= {use.node for value in constants for use in value.uses() if not graphs.subgraphs(use.node)}
        makers = self._original.constant_nodes
        listed = sorted(makers[value.name] for value in constants if value.name in makers)
        return [name for name, node in nodes.items() if node in wide] + listed


def _is_inexact(value: ir.Value) -> bool:
    x = graphs.constant(value) if value.dtype == ir.DataType.FLOAT else None
    with np.errstate(over="ignore"):
        return x is not None and not np.array_equal(x.astype(np.float16), x, equal_nan=True)


def _needs_listing(node: ir.Node) -> bool:
    has_floats = any(value is not None and value.dtype == ir.DataType.FLOAT for value in (*node.inputs, *node.outputs))
    return has_floats and node.op_type not in READS_ONLY_THE_SHAPE and not graphs.subgraphs(node)
