"""Measures what each node of an optimized, float16 or quantized model loses against the original in float64.

The converted model runs twice. Left alone, it shows each node's accumulated error. With each result then replaced by
the original's, so that every node starts from the truth, it shows each node's own.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.errors import InvalidInputError, listed
from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt_conformance.arbiter.agreement import judged
from refrt_conformance.arbiter.literal import Draws, LiteralRun
from refrt_conformance.arbiter.overflow import find_overflow
from refrt_conformance.arbiter.precision import STRICT, rounds, unit
from refrt_conformance.arbiter.program import Compute, Program, as_lists, literally, trace
from refrt_conformance.arbiter.trial import Arbiter, Trial
from refrt_conformance.backends.base import Model
from refrt_conformance.case import Feeds
from refrt_conformance.compare.matching import Twin, find_twins, paired_outputs
from refrt_conformance.compare.runs import exact_values, fitted_feeds
from refrt_conformance.distance import relative_error

_LOSS = 0.01
"""The relative error that a conversion may cost, unless the user says otherwise."""


@dataclass(frozen=True)
class _NodeError:
    """Errors are relative L2 distances."""

    name: str
    operator: str
    original: str
    """The node of the original that computes the same value."""
    own: float
    accumulated: float


@dataclass(frozen=True)
class _NonFinite:
    name: str
    operator: str
    kind: str


@dataclass(frozen=True)
class Comparison:
    outputs: Mapping[str, float]
    nodes: list[_NodeError]
    unmatched: int
    """Nodes that compute no float value of the original. Their error counts for the next node that does."""
    first_non_finite: _NonFinite | None
    keep_float32: list[str]
    """Nodes of the original, the worst first."""
    tolerance: float
    beyond_rounding: str | None
    """Where a conversion that keeps the precision differs by more than rounding, if no tolerance is given."""

    @property
    def agrees(self) -> bool:
        is_near = all(error <= self.tolerance for error in self.outputs.values())
        return is_near and self.first_non_finite is None and self.beyond_rounding is None

    def as_json(self) -> dict[str, Any]:
        return {"agrees": self.agrees, **dataclasses.asdict(self)}


def compare(original_model: Model, converted_model: Model, feeds: Feeds, given: float | None) -> Comparison:
    """`given` is the user's tolerance."""
    arbiter, converted = Arbiter(Trial(original_model, [feeds])), Program(converted_model)
    original, before, tolerance = arbiter.program, arbiter.runs[0], _LOSS if given is None else given
    if len(converted.outputs) < len(original.outputs):
        raise InvalidInputError(
            f"the original has the outputs {listed(original.output_names)}, but the other only "
            f"{listed(converted.output_names)}.\nGive two forms of one model, the original first."
        )
    fitted = fitted_feeds(feeds, converted)
    draws = before.draws
    after = LiteralRun(converted, fitted, draws)
    exact, values = exact_values(before), trace(converted, fitted, draws.shared(literally))
    twins = find_twins(original, exact, converted, values)
    own = _own_errors(converted, fitted, twins, draws)
    nodes, keep = [], {}
    for node in converted.graph:
        if paired := [value for value in node.outputs if value in twins]:
            source = _source(node, twins[paired[0]])
            accumulated = max(relative_error(twins[v].coding.decode(values[v]), twins[v].exact) for v in paired)
            error = max(own.get(value, math.inf) for value in paired)
            nodes.append(_NodeError(*_names(node), graphs.node_name(source), error, accumulated))
            if error > tolerance and _is_narrowed(node, values, twins):
                keep[graphs.node_name(source)] = error
    outputs = {
        str(a.name): _output_error(_value(b, values), _value(a, exact)) for a, b in paired_outputs(original, converted)
    }
    trouble = None
    if (overflow := find_overflow(after, STRICT)) and not find_overflow(before, STRICT):
        trouble = _NonFinite(*_names(overflow.node), overflow.kind)
    elif any(error > tolerance for error in outputs.values()):  # A weight may have overflowed as it was converted.
        trouble = _first_non_finite(converted, values, twins, exact)
    beyond = None
    if given is None and not _is_narrower(after, before):
        results = dict(zip(converted.outputs, after.outputs, strict=True))
        found = judged(arbiter, [{str(a.name): results[b] for a, b in paired_outputs(original, converted)}], STRICT)
        beyond = found.problem if found.is_decided else None
    worst_first = sorted(keep, key=lambda name: -keep[name])
    return Comparison(outputs, nodes, len(converted.graph) - len(nodes), trouble, worst_first, tolerance, beyond)


def _is_narrower(after: LiteralRun, before: LiteralRun) -> bool:
    """Whether the conversion has put more values into some coarse type, and so is meant to lose accuracy."""

    def count(run: LiteralRun, size: int) -> int:
        return sum(
            dtype.itemsize <= size and dtype != dtypes.BOOL
            for dtype in run.types.values()
            if size <= 2 or rounds(dtype)
        )

    finest = min((unit(dtype) for dtype in before.types.values() if rounds(dtype)), default=1)
    return any(
        count(after, size) > count(before, size) for size in ((1, 2, 4) if finest < unit(dtypes.FLOAT32) else (1, 2))
    )


def _source(node: ir.Node, twin: Twin) -> ir.Node:
    """The original of a node. If the node has absorbed an activation, it is the one before that."""
    source = twin.original.producer() or node
    if source.op_type in ("Clip", "Relu") and node.op_type not in ("Clip", "Relu") and source.inputs[0] is not None:
        return source.inputs[0].producer() or source
    return source


def _own_errors(
    converted: Program, feeds: Feeds, twins: Mapping[ir.Value, Twin], draws: Draws
) -> dict[ir.Value, float]:
    errors = {}

    def corrected(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results = compute(*inputs)
        for position, (value, result) in enumerate(zip(node.outputs, results, strict=True)):
            if (twin := twins.get(value)) is not None and result.shape == twin.exact.shape:
                errors[value] = relative_error(twin.coding.decode(result), twin.exact)
                results[position] = twin.coding.encode(twin.exact, result)
        return results

    converted.run(feeds, draws.shared(corrected))
    return errors


def _is_narrowed(node: ir.Node, values: Mapping[ir.Value, Value], twins: Mapping[ir.Value, Twin]) -> bool:
    """Whether a narrow or quantized type lies between a node's result and the nearest values of the original."""
    waiting, seen = [node], {node}
    while waiting:
        current = waiting.pop()
        for value in filter(None, (*current.inputs, *current.outputs)):
            dtype = getattr(_value(value, values), "dtype", None)
            if dtype in dtypes.NARROW_FLOATS or (dtype in dtypes.INTEGERS and dtype.itemsize <= 2):
                return True
            if value not in twins and (producer := value.producer()) is not None and producer not in seen:
                seen.add(producer)
                waiting.append(producer)
    return False


def _first_non_finite(
    converted: Program,
    values: Mapping[ir.Value, Value],
    twins: Mapping[ir.Value, Twin],
    exact: Mapping[ir.Value, Value],
) -> _NonFinite | None:
    """The first node to give a NaN or an infinity that the original does not have."""
    known = {kind for array in exact.values() for kind, where in _non_finite(array).items() if where.any()}
    for node in converted.graph:
        for value in node.outputs:
            due = _non_finite(twins[value].exact) if value in twins else {}
            for kind, where in _non_finite(values[value]).items():
                if (where & ~due[kind]).any() if due else where.any() and kind not in known:
                    return _NonFinite(*_names(node), kind)
    return None


def _non_finite(x: Value) -> dict[str, Array]:
    if not isinstance(x, np.ndarray) or x.dtype not in dtypes.FLOATS:
        return {}
    return {"overflow": np.isinf(x), "NaN": np.isnan(x)}


def _output_error(actual: Value, exact: Value) -> float:
    actual, exact = as_lists(actual), as_lists(exact)
    if isinstance(exact, dict) and isinstance(actual, dict) and actual.keys() == exact.keys():
        return relative_error(np.array([actual[key] for key in exact]), np.array(list(exact.values())))
    if isinstance(exact, list) and isinstance(actual, list) and len(actual) == len(exact):
        return max(map(_output_error, actual, exact), default=0.0)
    if isinstance(exact, np.ndarray) and isinstance(actual, np.ndarray) and actual.shape == exact.shape:
        is_alike = (actual.dtype == dtypes.STRING) == (exact.dtype == dtypes.STRING)
        return relative_error(actual, exact) if is_alike else math.inf
    return 0.0 if actual is None and exact is None else math.inf


def _value(value: ir.Value, values: Mapping[ir.Value, Value]) -> Value:
    return values[value] if value in values else graphs.constant(value)


def _names(node: ir.Node) -> tuple[str, str]:
    return graphs.node_name(node), graphs.operator_name(node)
