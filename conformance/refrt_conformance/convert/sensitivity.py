"""Estimates how much error each node would add to the outputs if it were narrow. No model is converted for that.

The original runs with one stretch of nodes rounded at a time. The error of the outputs is then shared among the
stretch's nodes by the error that each has in its own results.
"""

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
    own, found = _own_errors(data, nodes, rounded), dict[str, float]()
    for stretch in (*_stretches(products, for_products), *_stretches(others, runs - for_products)):
        error = _error_of_outputs(data, set(stretch), rounded)
        share = error / (math.hypot(*(own[node] for node in stretch)) or 1)
        found |= {str(node.name): max(share, _UNSEEN) * own[node] for node in stretch}
    return found


def _stretches(nodes: Sequence[ir.Node], most: int) -> Iterator[Sequence[ir.Node]]:
    count = min(most, len(nodes))
    return (nodes[n * len(nodes) // count : (n + 1) * len(nodes) // count] for n in range(count))


def _own_errors(data: DataSet, nodes: Sequence[ir.Node], rounded: Rounded) -> dict[ir.Node, float]:
    """A node that magnifies the error of its inputs needs their makers too, so those inherit most of its own."""
    own = dict.fromkeys(nodes, 0.0)

    def step(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results = compute(*inputs)
        if node in own:
            try:
                error = value_error(_rounding(node, compute, inputs, rounded), results)
            except Exception:  # A kernel that is called directly raises what NumPy does.
                error = 1.0
            own[node] = max(own[node], min(error, 1.0))
        return results

    data.run.again(step, double=False)
    for node in reversed(nodes):
        for maker in own.keys() & set(node.predecessors()):
            own[maker] = max(own[maker], _INHERITED * own[node])
    return own


def _error_of_outputs(data: DataSet, nodes: Collection[ir.Node], rounded: Rounded) -> float:
    def step(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        return _rounding(node, compute, inputs, rounded) if node in nodes else compute(*inputs)

    try:
        return min(max(data.errors(data.run.again(step, double=False)).values()), 1.0)
    except RefrtError:  # Rounding has spoiled a size or an index.
        return 1.0


def _rounding(node: ir.Node, compute: Compute, inputs: list[Value], rounded: Rounded) -> list[Value]:
    def narrowed(values: Sequence[ir.Value | None], contents: Sequence[Value]) -> list[Value]:
        pairs = zip(values, contents, strict=True)
        return [rounded(x, value, node) if value is not None and is_float32(x) else x for value, x in pairs]

    return narrowed(node.outputs, compute(*narrowed(node.inputs, inputs)))
