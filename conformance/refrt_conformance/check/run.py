"""Watches one literal run of a model, and keeps what the checks need of it."""

import collections
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from refrt.errors import InvalidInputError, InvalidModelError, RefrtError
from refrt.model import graphs
from refrt.values.arrays import Array, Value
from refrt.values.dtypes import DType
from refrt.values.sequence import TensorSequence
from refrt_conformance.arbiter.poles import at_pole
from refrt_conformance.arbiter.program import Compute, Program
from refrt_conformance.case import Feeds
from refrt_conformance.check import node_rules
from refrt_conformance.check.findings import Finding
from refrt_conformance.comparison import is_float, widened


class Form(NamedTuple):
    """What a value was, without its content."""

    kind: str
    """One of "tensor", "sequence", "map" and "nothing"."""
    dtype: DType | None = None
    shape: tuple[int, ...] | None = None

    @classmethod
    def of(cls, value: Value) -> "Form":
        if isinstance(value, np.ndarray):
            return cls("tensor", value.dtype, value.shape)
        if isinstance(value, TensorSequence):
            return cls("sequence", value.dtype)
        return cls("nothing" if value is None else "map" if isinstance(value, dict) else "sequence")


class Extent(NamedTuple):
    """The least and the greatest of some finite numbers and 0."""

    least: float = 0.0
    greatest: float = 0.0

    @property
    def peak(self) -> float:
        return max(-self.least, self.greatest)

    def joined(self, x: Array) -> "Extent":
        wide = widened(x) if x.itemsize < 4 else x
        finite = np.isfinite(wide)
        least, greatest = float(wide.min(initial=0, where=finite)), float(wide.max(initial=0, where=finite))
        return Extent(min(least, self.least), max(greatest, self.greatest))


class Failure(NamedTuple):
    node: ir.Node
    inputs: list[Value]
    error: RefrtError


class Run:
    """Raises for feeds that the inputs do not take, and for a limit. A node's failure is kept in `failure`."""

    def __init__(self, program: Program, feeds: Feeds) -> None:
        self.program, self.feeds = program, feeds
        self.forms: dict[ir.Value, dict[Form, None]] = collections.defaultdict(dict)
        """In a loop, a value may have several."""
        self.extents: dict[ir.Node, Extent] = {}
        self.sources: dict[ir.Value, Extent] = {}
        """The extents of the float weights and feeds that were read."""
        self.poles: dict[ir.Node, None] = {}
        """The nodes that met a pole, such as a divisor of zero."""
        self.not_finite: dict[ir.Node, bool] = {}
        """The nodes with a result that is not finite throughout, and whether it holds NaN."""
        self.breaches: dict[ir.Node, list[Finding]] = {}
        """For each node that has run, in order."""
        self.failure: Failure | None = None
        self._failed: tuple[ir.Node, list[Value]] | None = None
        self._fed = program.admit(feeds)
        for value, fed in self._fed.items():
            self.forms[value][Form.of(fed)] = None
        try:
            program.run(feeds, self._watch)
        except (InvalidInputError, InvalidModelError) as error:
            if self._failed is None:
                raise
            self.failure = Failure(*self._failed, error)

    @property
    def shapes(self) -> dict[ir.Value, tuple[int, ...]]:
        return {value: form.shape for value, forms in self.forms.items() for form in forms if form.shape is not None}

    def _watch(self, node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        try:
            results = compute(*inputs)
        except Exception:
            self._failed = self._failed or (node, inputs)
            raise
        if not self.breaches.get(node):
            self.breaches[node] = list(node_rules.breaches(node, self.program.kernel(node, False), inputs))
        for value, content in zip((*node.inputs, *node.outputs), (*inputs, *results), strict=True):
            if value is not None:
                self.forms[value][Form.of(content)] = None
                is_source = value.const_value is not None or value in self._fed
                if is_source and is_float(content) and value not in self.sources:
                    self.sources[value] = Extent().joined(content)
        for result in () if graphs.subgraphs(node) else filter(is_float, results):
            self.extents[node] = self.extents.get(node, Extent()).joined(result)
            if not np.isfinite(result).all():
                self.not_finite[node] = self.not_finite.get(node, False) or bool(np.isnan(result).any())
                if at_pole(node, inputs, result).any():
                    self.poles[node] = None
        return results
