"""A model's run on one set of feeds, in its own types and in float64."""

import collections
import functools

import numpy as np
import onnx_ir as ir

from refrt.errors import RefrtError
from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt.values.dtypes import DType
from refrt_conformance.arbiter.open_questions import Question, question
from refrt_conformance.arbiter.program import Compute, Program, Step, varying_values
from refrt_conformance.case import Feeds
from refrt_conformance.randomness import RANDOM_OPERATORS

BASIC_OPERATORS = frozenset({"Add", "Div", "Mul", "Range", "Reciprocal", "Sqrt", "Sub"})
"""IEEE 754 leaves these no choice when the result can be represented."""
_MAX_SHAPE_LENGTH = 8
_INDEX_TYPES = frozenset({dtypes.INT32, dtypes.INT64})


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


class LiteralRun:
    """Raises a RefrtError if the reference kernels cannot run the model on these feeds."""

    def __init__(self, program: Program, feeds: Feeds, draws: Draws | None = None) -> None:
        self.program, self.feeds, self.draws = program, feeds, draws or Draws()
        self.questions: dict[ir.Node, Question] = {}
        """The nodes of the main graph in which the spec leaves something open."""
        self.types: dict[ir.Value, DType] = {}
        """The element type of each tensor that the run read or wrote."""
        self.outputs = self.again(self._observe, double=False)

    def _observe(self, node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results = compute(*inputs)
        pairs = zip((*node.inputs, *node.outputs), (*inputs, *results), strict=True)
        self.types.update({value: x.dtype for value, x in pairs if value is not None and isinstance(x, np.ndarray)})
        if found := question(node, self.program.kernel(node, False), inputs, results):
            self.questions.setdefault(self.program.owners[node], found)
        return results

    def again(self, step: Step, double: bool = True) -> list[Value]:
        """The outputs of another run, with the same random draws."""
        return self.program.run(self.feeds, self.draws.shared(step), double)

    @functools.cached_property
    def exact(self) -> list[Value]:
        try:
            return self.again(self.exactly)
        except RefrtError:  # An index or a size that was computed in floats has come out otherwise.
            return self.outputs

    def exactly(self, node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        """The step that computes in float64, except where the model's own precision is part of the meaning."""
        if node.op_type == "BitCast":
            source, target = (self.types[v] for v in (node.inputs[0], node.outputs[0]) if v is not None)
            return [inputs[0].astype(source).view(target)] if source in dtypes.FLOATS else compute(*inputs)
        if node in self._making_indices:
            return self.as_written(node, inputs)
        results = compute(*inputs)
        if node.op_type == "CastLike" or self.computes_sizes(node, results):
            return [results[0].astype(self.types.get(node.outputs[0], results[0].dtype))]
        return results

    def as_written(self, node: ir.Node, inputs: list[Value]) -> list[Value]:
        """A node on tensors in the model's own types, amid a run in float64."""
        operands = [x if v is None else x.astype(self.types[v]) for v, x in zip(node.inputs, inputs, strict=True)]
        return self.program.kernel(node, False)(*operands)

    @functools.cached_property
    def from_integers(self) -> set[ir.Node]:
        """The nodes that compute floats from integers and single constants alone."""
        found = set[ir.Node]()
        for node in self.program.graph.all_nodes():
            tensors = [value for value in (*node.inputs, *node.outputs) if value is not None]
            if node.op_type in RANDOM_OPERATORS or graphs.subgraphs(node) or not all(v in self.types for v in tensors):
                continue
            floats = [value for value in node.inputs if value is not None and self.types[value] in dtypes.FLOATS]
            is_counted = all(
                v.producer() in found or (v.const_value is not None and v.const_value.size == 1) for v in floats
            )
            if is_counted and any(self.types[value] in dtypes.FLOATS for value in node.outputs):
                found.add(node)
        return found

    @functools.cached_property
    def _making_indices(self) -> set[ir.Node]:
        """Those of them whose result is cast to int64 or int32, as T5 does with the logarithm of a distance.

        In float64, that can be another index. The others stay exact: a whole network may follow from uint8 pixels.
        """
        casts = [node for node in self.program.graph.all_nodes() if node.op_type in ("Cast", "CastLike")]
        sources = [node.inputs[0] for node in casts if self.types.get(node.outputs[0]) in _INDEX_TYPES]
        counted = self.from_integers
        return counted & graphs.ancestors(filter(None, sources), lambda node, _: node in counted)

    def computes_sizes(self, node: ir.Node, results: list[Value]) -> bool:
        """Float arithmetic on shapes must come out as written, since it decides other shapes."""
        is_fixed = node.op_type in BASIC_OPERATORS and node.outputs[0] not in self._varying
        return is_fixed and results[0].size <= _MAX_SHAPE_LENGTH

    @functools.cached_property
    def _varying(self) -> set[ir.Value]:
        return varying_values(self.program, through_shapes=False)
