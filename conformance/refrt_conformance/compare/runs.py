"""Runs the two forms of a model so that only the conversion sets them apart."""

import collections
import functools
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.errors import InvalidInputError, listed
from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt.values.dtypes import DType
from refrt_conformance.arbiter.noise import ExactStep, Precision, tensor_types
from refrt_conformance.arbiter.program import Compute, Program, Step, trace, varying_values
from refrt_conformance.case import Feeds
from refrt_conformance.randomness import RANDOM_OPERATORS

_KINDS = (dtypes.FLOATS, dtypes.INTEGERS)


class Draws:
    """Gives all runs the same random values: the nth draw of an operator and a shape is that of the first run."""

    def __init__(self) -> None:
        self._drawn: dict[tuple[object, ...], Array] = {}

    def shared(self, step: Step) -> Step:
        """`step` for one run."""
        counts = collections.Counter[tuple[object, ...]]()

        def draw(operator: str, compute: Compute, *inputs: Value) -> list[Value]:
            (own,) = compute(*inputs)
            counts[operator, own.shape] += 1
            return [self._drawn.setdefault((operator, own.shape, counts[operator, own.shape]), own).astype(own.dtype)]

        def sharing(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
            is_random = not node.domain and node.op_type in RANDOM_OPERATORS
            return step(node, functools.partial(draw, node.op_type, compute) if is_random else compute, inputs)

        return sharing


def exact_values(original: Program, feeds: Feeds, draws: Draws) -> dict[ir.Value, Value]:
    """The original's values in float64. They overflow where its own types do, since that is no conversion's doing."""
    types: dict[ir.Value, DType] = {}

    def note_types(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results = compute(*inputs)
        types.update(tensor_types(node, inputs, results))
        return results

    original.run(feeds, draws.shared(note_types))
    exact = ExactStep(Precision(types, varying_values(original, through_shapes=False), coarse=False))

    def overflowing(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results = zip(node.outputs, exact(node, compute, inputs), strict=True)
        return [_overflowed(result, types.get(value)) for value, result in results]

    return trace(original, feeds, draws.shared(overflowing), double=True)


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
