"""Runs the two forms of a model so that only the conversion sets them apart."""

from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.errors import InvalidInputError, listed
from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.arrays import Value
from refrt.values.dtypes import DType
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.program import Compute, Program, trace
from refrt_conformance.case import Feeds

_KINDS = (dtypes.FLOATS, dtypes.INTEGERS)


def exact_values(original: LiteralRun) -> dict[ir.Value, Value]:
    """The original's values in float64. They overflow where its own types do, since that is no conversion's doing."""

    def overflowing(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results = zip(node.outputs, original.exactly(node, compute, inputs), strict=True)
        return [_overflowed(result, original.types.get(value)) for value, result in results]

    return trace(original.program, original.feeds, original.draws.shared(overflowing), double=True)


def _overflowed(exact: Value, dtype: DType | None) -> Value:
    if dtype not in dtypes.FLOATS or exact.dtype == dtype:
        return exact
    narrow = exact.astype(dtype)
    return np.where(np.isinf(narrow), narrow.astype(exact.dtype), exact)


def fitted_feeds(feeds: Feeds, converted: Program) -> Feeds:
    """The original's feeds under the other model's names and in its types."""
    inputs = [value for value in converted.graph.inputs if value.const_value is None]
    if all(value.name in feeds for value in inputs):
        pairs = [(value, feeds[name]) for value in converted.graph.inputs if (name := str(value.name)) in feeds]
    elif len(inputs) == len(feeds):
        pairs = list(zip(inputs, feeds.values(), strict=True))
    else:
        raise InvalidInputError(
            f"the original has the inputs {listed(feeds)}, but the other {listed(v.name for v in inputs)}.\n"
            "Give two forms of one model, the original first."
        )
    with np.errstate(all="ignore"):
        return {str(value.name): _fitted(feed, graphs.dtype_of(value)) for value, feed in pairs}


def _fitted(feed: Any, dtype: DType | None) -> Any:
    is_alike = isinstance(feed, np.ndarray) and any({feed.dtype, dtype} <= kind for kind in _KINDS)
    return feed.astype(dtype) if is_alike else feed
