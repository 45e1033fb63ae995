"""What runs of the original show about each node: its work, its largest values, and what rounding does to it."""

import collections
import math
from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from refrt.errors import RefrtError
from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.program import Compute
from refrt_conformance.convert.multiplications import multiplications
from refrt_conformance.distance import value_error
from refrt_conformance.randomness import RANDOM_OPERATORS

_INHERITED = 0.7


class Survey:
    """Nodes go by their names. One that is missing has never run."""

    def __init__(self) -> None:
        self.multiplications = collections.Counter[str]()
        self.largest: dict[str, float] = {}
        """The largest finite magnitude that a node has read or written in float32."""
        self.elements = 0
        """How many all nodes together have read and written."""
        self.runs: list[LiteralRun] = []

    def add(self, run: LiteralRun) -> None:
        if run not in self.runs:
            self.runs.append(run)
            run.again(self._observe, double=False)

    def _observe(self, node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results, name = compute(*inputs), str(node.name)
        floats = [x for x in (*inputs, *results) if _is_float32(x)]
        self.largest[name] = max([self.largest.get(name, 0.0), *map(magnitude, floats)])
        self.multiplications[name] += multiplications(node, inputs, results)
        self.elements += sum(x.size for x in floats)
        return results


def magnitude(x: Array) -> float:
    """The largest among the finite elements."""
    largest = max(float(x.max(initial=0)), -float(x.min(initial=0)))
    return largest if math.isfinite(largest) else magnitude(x[np.isfinite(x)])


def sensitivities(runs: Sequence[LiteralRun], rounded: Callable[[Array, ir.Value], Array]) -> dict[str, float]:
    """For each node, the relative error that rounding its inputs and results causes, up to 1.

    A node that magnifies the error of its inputs magnifies that of their makers too, so those inherit most of it.
    """
    errors = collections.defaultdict[ir.Node, float](float)

    def narrowed(values: Sequence[ir.Value | None], contents: Sequence[Value]) -> list[Value]:
        return [rounded(x, v) if v is not None and _is_float32(x) else x for v, x in zip(values, contents, strict=True)]

    def step(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results = compute(*inputs)
        if any(map(_is_float32, inputs)) and not graphs.subgraphs(node) and node.op_type not in RANDOM_OPERATORS:
            try:
                error = value_error(narrowed(node.outputs, compute(*narrowed(node.inputs, inputs))), results)
            except (RefrtError, ValueError, IndexError):  # Rounding has spoiled a size or an index.
                error = 1.0
            errors[node] = max(errors[node], min(error, 1.0))
        return results

    for run in runs:
        run.again(step, double=False)
    for node in reversed(list(runs[0].program.graph.all_nodes())):
        for maker in node.predecessors():
            errors[maker] = max(errors[maker], _INHERITED * errors[node])
    return {str(node.name): error for node, error in errors.items()}


def _is_float32(x: Value) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == dtypes.FLOAT32
