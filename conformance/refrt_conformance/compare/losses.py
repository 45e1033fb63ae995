"""Measures what each node of a converted model loses against the original in float64, and which loss does harm.

The converted model runs twice. Left alone, it shows each node's accumulated error. With each result then replaced by
the original's, so that every node starts from the truth, it shows each node's own. Own errors are then put into the
original, a group of nodes at a time, to see which of them reach the outputs.
"""

import contextlib
import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from refrt.errors import RefrtError
from refrt.model import graphs
from refrt.values.arrays import Array, Value
from refrt_conformance.arbiter.program import Compute
from refrt_conformance.compare.matching import Twin, find_twins
from refrt_conformance.compare.outcomes import Outcome, Pair
from refrt_conformance.compare.runs import exact_step, exact_values, literal_values
from refrt_conformance.distance import relative_error, value_error

_MAX_TRIALS = 24
_SLIGHT = 1 / 10
"""Of the error that is to be explained. What causes less is harmless."""
_MAX_AMPLIFICATION = 1e4


@dataclass(frozen=True)
class NodeError:
    """Errors are relative L2 distances."""

    name: str
    operator: str
    original: str
    """The node of the original that computes the same value."""
    own: float
    accumulated: float
    harm: float | None = None
    """The most that its own error was seen to cost an output, alone or in a group. None if that was not tried."""


@dataclass(frozen=True)
class NonFinite:
    name: str
    operator: str
    kind: str
    """Either "overflow" or "NaN"."""


class Losses:
    def __init__(self, pair: Pair, outcome: Outcome) -> None:
        self._pair, self._outcome = pair, outcome
        values = literal_values(outcome.after)
        renamed = {b.name: a.name for a, b in pair.interface.outputs}
        self.twins = find_twins(pair.original, exact_values(outcome.before), pair.converted, values, renamed)
        self._accumulated = {v: relative_error(t.coding.decode(values[v]), t.exact) for v, t in self.twins.items()}
        del values
        self._alone = self._results_alone()
        self._own = {
            node: max(self._own_error(value) for value in paired)
            for node in pair.converted.graph
            if (paired := self._paired(node))
        }
        self._harm: dict[ir.Node, float] = {}
        self.culprit = None if outcome.agrees else self._find_culprit()
        """The node whose own error costs the outputs most, if they do not agree."""

    def _paired(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in node.outputs if value in self._alone]

    def _results_alone(self) -> dict[ir.Value, Array]:
        alone = {}

        def corrected(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
            results = compute(*inputs)
            for position, (value, result) in enumerate(zip(node.outputs, results, strict=True)):
                if (twin := self.twins.get(value)) is not None and result.shape == twin.exact.shape:
                    alone[value], results[position] = result, twin.coding.encode(twin.exact, result)
            return results

        with contextlib.suppress(RefrtError):  # The truth may change a size or an index.
            self._outcome.after.again(corrected, double=False)
        return alone

    def _own_error(self, value: ir.Value) -> float:
        twin = self.twins[value]
        return relative_error(twin.coding.decode(self._alone[value]), twin.exact)

    def _find_culprit(self) -> ir.Node | None:
        """Splits the most harmful group of suspects until it is one node, and goes on while trials are left."""
        outputs = [problem.output for problem in self._outcome.problems] or list(self._outcome.errors)
        slight = _SLIGHT * min(max((self._outcome.errors[name] for name in outputs), default=0.0), 1.0)
        suspects = [node for node, own in self._own.items() if own * _MAX_AMPLIFICATION > slight]
        suspects.sort(key=lambda node: -self._own[node])
        waiting, found, trials = [(-math.inf, 0, len(suspects))] if suspects else [], list[ir.Node](), 0
        while waiting and (trials < _MAX_TRIALS or not found) and trials < 3 * _MAX_TRIALS:
            _, start, end = heapq.heappop(waiting)
            if end - start == 1 and suspects[start] in self._harm:
                found.append(suspects[start])
                continue
            middle = (start + end + 1) // 2
            for low, high in ((start, middle), (middle, end)):
                if low < high:
                    harm = self._harm_of(suspects[low:high], outputs)
                    self._harm |= dict.fromkeys(suspects[low:high], harm)
                    trials += 1
                    if harm > slight:
                        heapq.heappush(waiting, (-harm, low, high))
        # Where an error has ruined an output, later nodes may have one as large.
        return max((node for node in self._own if node in found), key=lambda n: min(self._harm[n], 1), default=None)

    def _harm_of(self, nodes: Iterable[ir.Node], outputs: Sequence[str]) -> float:
        """The error of the original's outputs if these nodes alone err."""
        chosen = {self.twins[v].original: v for node in nodes for v in self._paired(node)}
        before = self._outcome.before
        exactly = exact_step(before)

        def erring(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
            results = exactly(node, compute, inputs)
            for position, value in enumerate(node.outputs):
                if value in chosen and results[position].shape == (twin := self.twins[chosen[value]]).exact.shape:
                    own = twin.coding.decode(self._alone[chosen[value]])
                    moved = np.where(np.isfinite(twin.exact), results[position] + (own - twin.exact), own)
                    results[position] = moved.astype(results[position].dtype)
            return results

        try:
            results = dict(zip(before.program.output_names, before.again(erring), strict=True))
        except RefrtError:
            return math.inf
        return max(value_error(results[name], self._outcome.exact[name]) for name in outputs)

    def first_non_finite(self) -> NonFinite | None:
        """The judge finds it, unless a weight has overflowed as it was converted. Then the culprit reads that."""
        kinds = {} if (overflow := self._outcome.overflow) is None else {overflow.node: overflow.kind}
        if self.culprit is not None:
            pairs = [(self._alone[value], self.twins[value].exact) for value in self._paired(self.culprit)]
            for kind, test in (("NaN", np.isnan), ("overflow", np.isinf)):
                if any((test(own) & ~test(exact)).any() for own, exact in pairs):
                    kinds.setdefault(self.culprit, kind)
        first = next((node for node in self._pair.converted.graph.all_nodes() if node in kinds), None)
        return None if first is None else NonFinite(*_names(first), kinds[first])

    def error_of(self, node: ir.Node) -> NodeError:
        paired = self._paired(node)
        source = graphs.node_name(_source(node, self.twins[paired[0]]))
        accumulated = max(self._accumulated[value] for value in paired)
        return NodeError(*_names(node), source, self._own[node], accumulated, self._harm.get(node))

    def errors(self) -> list[NodeError]:
        """In the graph's order."""
        return list(map(self.error_of, self._own))


def straying_node(
    start: ir.Node | None,
    twins: Mapping[ir.Value, Twin],
    before: Mapping[ir.Value, tuple[int, ...]],
    after: Mapping[ir.Value, tuple[int, ...]],
) -> ir.Node | None:
    """Going back from `start`, the node at which shapes have stopped following the original's, in a run of each."""
    found, waiting = None, [] if start is None else [start]
    for node in waiting:
        known = [(after[v], before.get(twins[v].original)) for v in node.outputs if v in twins and v in after]
        if any(old is not None and old != new for new, old in known):
            found = node
        elif known and node is not start:
            continue
        waiting += [p for p in dict.fromkeys(v.producer() for v in graphs.operands(node)) if p and p not in waiting]
    return found


def _source(node: ir.Node, twin: Twin) -> ir.Node:
    """The original of a node. If the node has absorbed an activation, it is the one before that."""
    source = twin.original.producer() or node
    if source.op_type in ("Clip", "Relu") and node.op_type not in ("Clip", "Relu") and source.inputs[0] is not None:
        return source.inputs[0].producer() or source
    return source


def _names(node: ir.Node) -> tuple[str, str]:
    return graphs.node_name(node), graphs.operator_name(node)
