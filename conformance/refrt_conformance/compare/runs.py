"""Runs an original so that only a conversion sets the other form apart from it."""

import numpy as np
import onnx_ir as ir

from refrt.errors import RefrtError
from refrt.values import dtypes
from refrt.values.arrays import Value
from refrt.values.dtypes import DType
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.program import Compute, Step, literally, trace


def exact_step(original: LiteralRun) -> Step:
    """For a run in float64. Values overflow where the original's own types do, since that is no conversion's doing."""

    def overflowing(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        if node in original.from_integers:
            return original.as_written(node, inputs)
        results = zip(node.outputs, original.exactly(node, compute, inputs), strict=True)
        return [_overflowed(result, original.types.get(value)) for value, result in results]

    return overflowing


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
