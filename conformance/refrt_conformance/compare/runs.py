"""Runs an original so that only a conversion sets the other form apart from it."""

import numpy as np
import onnx_ir as ir

from refrt.errors import RefrtError
from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.arrays import Value
from refrt.values.dtypes import DType
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.program import Compute, Step, literally, trace
from refrt_conformance.randomness import RANDOM_OPERATORS


def exact_step(original: LiteralRun) -> Step:
    """For a run in float64. Values overflow where the original's own types do, since that is no conversion's doing."""
    as_written = _on_integers(original)

    def overflowing(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        if node in as_written:
            operands = [
                x if v is None else x.astype(original.types[v]) for v, x in zip(node.inputs, inputs, strict=True)
            ]
            return original.program.kernel(node, False)(*operands)
        results = zip(node.outputs, original.exactly(node, compute, inputs), strict=True)
        return [_overflowed(result, original.types.get(value)) for value, result in results]

    return overflowing


def _on_integers(run: LiteralRun) -> set[ir.Node]:
    """The nodes that compute floats from integers and single constants alone.

    They often make an index, as T5 does from the logarithm of a distance. In float64 that can be another index.
    """
    found = set[ir.Node]()
    for node in run.program.graph.all_nodes():
        tensors = [value for value in (*node.inputs, *node.outputs) if value is not None]
        if node.op_type in RANDOM_OPERATORS or graphs.subgraphs(node) or not all(v in run.types for v in tensors):
            continue
        floats = [value for value in node.inputs if value is not None and run.types[value] in dtypes.FLOATS]
        is_counted = all(
            v.producer() in found or (v.const_value is not None and v.const_value.size == 1) for v in floats
        )
        if is_counted and any(run.types[value] in dtypes.FLOATS for value in node.outputs):
            found.add(node)
    return found


def exact_outputs(original: LiteralRun) -> list[Value]:
    try:
        return original.again(exact_step(original))
    except RefrtError:  # An index or a size that was computed in floats has come out otherwise.
        return original.outputs


def exact_values(original: LiteralRun) -> dict[ir.Value, Value]:
    try:
        return trace(original.program, original.feeds, original.draws.shared(exact_step(original)), double=True)
    except RefrtError:
        return literal_values(original)


def literal_values(run: LiteralRun) -> dict[ir.Value, Value]:
    return trace(run.program, run.feeds, run.draws.shared(literally))


def _overflowed(exact: Value, dtype: DType | None) -> Value:
    if dtype not in dtypes.FLOATS or exact.dtype == dtype:
        return exact
    narrow = exact.astype(dtype)
    return np.where(np.isinf(narrow), narrow.astype(exact.dtype), exact)
