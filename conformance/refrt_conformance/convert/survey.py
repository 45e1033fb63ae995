"""What runs of the original show about each node: its work and its largest values."""

import collections
import math

import numpy as np
import onnx_ir as ir

from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.program import Compute
from refrt_conformance.convert.multiplications import multiplications

_WORK_OF_A_NODE, _MULTIPLICATIONS_AN_ELEMENT = 50_000, 100


class Survey:
    """Nodes go by their names. One that is missing has never run."""

    def __init__(self) -> None:
        self.multiplications = collections.Counter[str]()
        self.largest: dict[str, float] = {}
        """The largest finite magnitude that a node has read or written in float32."""
        self._work = 0.0
        self.runs: list[LiteralRun] = []

    def add(self, run: LiteralRun) -> None:
        if run not in self.runs:
            self.runs.append(run)
            run.again(self._observe, double=False)

    @property
    def work(self) -> float:
        """Of an average run, in elements that are read or written."""
        return self._work / len(self.runs)

    def _observe(self, node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results, name = compute(*inputs), str(node.name)
        floats = [x for x in (*inputs, *results) if is_float32(x)]
        self.largest[name] = max([self.largest.get(name, 0.0), *map(magnitude, floats)])
        self.multiplications[name] += (count := multiplications(node, inputs, results))
        self._work += _WORK_OF_A_NODE + sum(x.size for x in floats) + count / _MULTIPLICATIONS_AN_ELEMENT
        return results


def magnitude(x: Array) -> float:
    """The largest among the finite elements."""
    largest = max(float(x.max(initial=0)), -float(x.min(initial=0)))
    return largest if math.isfinite(largest) else magnitude(x[np.isfinite(x)])


def is_float32(x: Value) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == dtypes.FLOAT32
