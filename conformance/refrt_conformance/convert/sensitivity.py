"""Estimates how much error each node would add to the outputs if it were narrow. No model is converted for that.

The original runs with one stretch of nodes rounded at a time. The error of the outputs is then shared among the
stretch's nodes by the error that each has in its own results.
"""

import collections
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

import onnx_ir as ir

from refrt.errors import RefrtError
from refrt.values.arrays import Array, Value
from refrt_conformance.arbiter.program import Compute
from refrt_conformance.convert.checks import DataSet
from refrt_conformance.convert.multiplications import PRODUCTS
from refrt_conformance.convert.survey import is_float32
from refrt_conformance.distance import value_error

Rounded: TypeAlias = Callable[[Array, ir.Value, ir.Node], Array]

_INHERITED = 0.7
_UNSEEN = 0.01
"""So much of a node's own error counts even if the outputs did not show it, as those behind a threshold may not."""


def sensitivities(data: DataSet, nodes: Sequence[ir.Node], rounded: Rounded, runs: int) -> dict[str, float]:
    """A relative error of up to 1 for each of the nodes, by name, from about so many runs."""
    products = [node for node in nodes if node.op_type in PRODUCTS]
    others = [node for node in nodes if node.op_type not in PRODUCTS]
    for_products = min(len(products), runs * 2 // 3)  # Keeping a product costs most, so they are told apart best.
    found = {}
    for stretch in (*_stretches(products, for_products), *_stretches(others, runs - for_products)):
        error, own = _rounding(data, set(stretch), rounded)
        for node in reversed(stretch):  # A node that magnifies the error of its inputs needs their makers too.
            for maker in own.keys() & set(node.predecessors()):
                own[maker] = max(own[maker], _INHERITED * own[node])
        share = error / (math.hypot(*(own[node] for node in stretch)) or 1)
        found |= {str(node.name): max(share, _UNSEEN) * own[node] for node in stretch}
    return found


def _stretches(nodes: Sequence[ir.Node], most: int) -> Iterator[Sequence[ir.Node]]:
    count = min(most, len(nodes))
    return (nodes[n * len(nodes) // count : (n + 1) * len(nodes) // count] for n in range(count))


def _rounding(data: DataSet, nodes: Collection[ir.Node], rounded: Rounded) -> tuple[float, dict[ir.Node, float]]:
    """The error of the outputs when these nodes round, and each node's own."""
    own = collections.defaultdict[ir.Node, float](float)

    def step(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        def narrowed(values: Sequence[ir.Value | None], contents: Sequence[Value]) -> list[Value]:
            pairs = zip(values, contents, strict=True)
            return [rounded(x, value, node) if value is not None and is_float32(x) else x for value, x in pairs]

        if node not in nodes:
            return compute(*inputs)
        results = narrowed(node.outputs, compute(*narrowed(node.inputs, inputs)))
        own[node] = max(own[node], min(value_error(results, compute(*inputs)), 1.0))
        return results

    try:
        error = max(data.errors(data.run.again(step, double=False)).values())
    except RefrtError:  # Rounding has spoiled a size or an index.
        error = 1.0
    return min(error, 1.0), own
