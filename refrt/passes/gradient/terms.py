"""Writes the nodes of a gradient as arithmetic, for any opset from 11, without knowing shapes or ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from refrt.errors import UnsupportedError, quoted
from refrt.model import structure
from refrt.model.names import Names

_Operand: TypeAlias = "GradientTerm | float | Sequence[int] | None"

_END = 2**62  # A slice bound beyond any axis.
_MAX_RANK_BEFORE_OPSET_13 = 12
# The input whose type the result has, where that is not the first.
_TYPE_SOURCES = {"Where": 1, "CastLike": 1, "OneHot": 2}


class Builder:
    """Collects new nodes and initializers. `builder.Add(x, y)` writes one node.

    A Python int or list becomes an int64 constant. A float takes the type of the node's last term.
    """

    def __init__(self, opset: int, names: Names, counter: Iterator[int]) -> None:
        """`counter` counts all nodes of the model, since derivatives of derivatives grow exponentially."""
        self.opset = opset
        self.tape = ir.tape.Tape()
        self._names, self._counter = names, counter

    def __getattr__(self, op_type: str) -> Any:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attributes: self.node(op_type, inputs, attributes)[0]

    def fresh_name(self) -> str:
        return self._names.fresh("gradient")

    def node(
        self, op_type: str, inputs: Sequence[_Operand], attributes: dict[str, Any], outputs: int = 1, **identity: Any
    ) -> list["GradientTerm"]:
        """`identity` may give the node a `domain`, a `version` and an `overload`."""
        structure.check_node_count(next(self._counter))
        terms = [x for x in inputs if isinstance(x, GradientTerm)]
        values = [
            None if x is None else (self.like(x, terms[-1]) if isinstance(x, float) else self.term(x)).value
            for x in inputs
        ]
        made = [ir.Value(name=self.fresh_name()) for _ in range(outputs)]
        identity = {"version": self.opset, "name": self.fresh_name(), **identity}
        self.tape.op_multi_out(op_type, values, attributes, outputs=made, **identity)
        return [GradientTerm(self, value) for value in made]

    def repeat(self, node: ir.Node, inputs: Sequence[_Operand]) -> list["GradientTerm"]:
        """`node` again, on other inputs."""
        identity = {"domain": node.domain, "version": node.version, "overload": node.overload}
        return self.node(node.op_type, inputs, dict(node.attributes), len(node.outputs), **identity)

    def term(self, x: object, dtype: Any = np.int64) -> "GradientTerm":
        if isinstance(x, GradientTerm):
            return x
        return GradientTerm(self, self.tape.initializer(ir.tensor(np.array(x, dtype), name=self.fresh_name())))

    def like(self, x: "GradientTerm | float", other: "GradientTerm") -> "GradientTerm":
        """`x` in the element type of `other`."""
        x = self.term(x, np.float64)
        cast: GradientTerm = (
            self.CastLike(x, other) if self.opset >= 15 else self.Cast(x, to=_element_type(other.value))
        )
        return cast

    def filled(self, number: float, other: "GradientTerm") -> "GradientTerm":
        filled: GradientTerm = self.Expand(self.like(number, other), other.shape)
        return filled

    def ones(self, count: "GradientTerm") -> "GradientTerm":
        """A shape of `count` ones."""
        ones: GradientTerm = self.Expand([1], count)
        return ones

    def join(self, *shapes: _Operand) -> "GradientTerm":
        return self.node("Concat", shapes, {"axis": 0})[0]

    def with_axes(
        self, op_type: str, x: "GradientTerm", axes: "GradientTerm | Sequence[int]", **attributes: Any
    ) -> "GradientTerm":
        """ReduceSum or Unsqueeze, whose axes became an input in opset 13."""
        if self.opset >= 13:
            return self.node(op_type, [x, axes], attributes)[0]
        return self.node(op_type, [x], {"axes": axes, **attributes})[0]

    def sum_to(self, x: "GradientTerm", shape: "GradientTerm") -> "GradientTerm":
        """Undo broadcasting from `shape`."""
        if self.opset >= 13:
            aligned = self.join(self.ones(x.rank - self.Shape(shape)), shape)
            axes = self.NonZero(self.Equal(aligned, 1)).reshape([-1])
            return self.with_axes("ReduceSum", x, axes, noop_with_empty_axes=1).reshape(shape)
        # The axes must be constants here, so each axis is split into a part that goes and a part that stays.
        rank = _MAX_RANK_BEFORE_OPSET_13
        have, want = (self.join([1] * rank, s)[-rank:].reshape([-1, 1]) for s in (x.shape, shape))
        split = self.Concat(self.Where(self.Equal(want, 1), have, 1), want, axis=1).reshape([-1])
        return self.with_axes("ReduceSum", x.reshape(split), list(range(0, 2 * rank, 2))).reshape(shape)

    def scatter_sum(self, values: "GradientTerm", positions: "GradientTerm", size: "GradientTerm") -> "GradientTerm":
        """A vector of `size` elements, each the sum of the values at its position."""
        values, positions = values.reshape([-1]), positions.reshape([-1])
        zeros = self.Expand(self.like(0.0, values), size.reshape([1]))
        if self.opset >= 16:
            return self.node("ScatterElements", [zeros, positions, values], {"reduction": "add"})[0]
        # Scattering cannot add yet: sort by position, and take differences of a running sum in float64.
        order = self.node("TopK", [positions, positions.shape], {"largest": 0}, 2)[1]
        distinct, _, _, counts = self.node("Unique", [positions], {}, 4)
        ordered = self.Cast(self.Gather(values, order), to=ir.DataType.DOUBLE)
        running, ends = self.CumSum(self.join(self.term([0], np.float64), ordered), 0), self.CumSum(counts, 0)
        sums = self.Gather(running, ends) - self.Gather(running, ends - counts)
        return self.node("ScatterElements", [zeros, distinct, self.like(sums, values)], {})[0]


@dataclass(frozen=True)
class GradientTerm:
    """A value of the graph, on which Python's operators write nodes."""

    builder: Builder
    value: ir.Value

    def _apply(self, op_type: str, *inputs: _Operand) -> "GradientTerm":
        return self.builder.node(op_type, inputs, {})[0]

    def __add__(self, other: _Operand) -> "GradientTerm":
        return self._apply("Add", self, other)

    def __sub__(self, other: _Operand) -> "GradientTerm":
        return self._apply("Sub", self, other)

    def __rsub__(self, other: _Operand) -> "GradientTerm":
        return self._apply("Sub", other, self)

    def __mul__(self, other: _Operand) -> "GradientTerm":
        return self._apply("Mul", self, other)

    def __truediv__(self, other: _Operand) -> "GradientTerm":
        return self._apply("Div", self, other)

    def __neg__(self) -> "GradientTerm":
        return self._apply("Neg", self)

    def __matmul__(self, other: _Operand) -> "GradientTerm":
        return self._apply("MatMul", self, other)

    def __getitem__(self, span: slice) -> "GradientTerm":
        """A slice of a vector. A bound is an int or a term of shape [1]."""
        bounds = (0 if span.start is None else span.start, _END if span.stop is None else span.stop)
        return self._apply("Slice", self, *([b] if isinstance(b, int) else b for b in bounds))

    @property
    def shape(self) -> "GradientTerm":
        return self._apply("Shape", self)

    @property
    def rank(self) -> "GradientTerm":
        """Of shape [1]."""
        return self.shape.shape

    @property
    def size(self) -> "GradientTerm":
        return self._apply("Size", self)

    def reshape(self, shape: _Operand) -> "GradientTerm":
        return self.builder.node("Reshape", [self, shape], {"allowzero": 1} if self.builder.opset >= 14 else {})[0]


def _element_type(value: ir.Value) -> ir.DataType:
    """For opsets without CastLike, the type is traced back to a value that declares it."""
    source: ir.Value | None = value
    while source is not None:
        if source.dtype is not None:
            return source.dtype
        if source.const_value is not None:
            return source.const_value.dtype
        if (node := source.producer()) is None:
            break
        for name in ("to", "dtype"):
            if name in node.attributes:
                return ir.DataType(node.attributes[name].as_int())
        if node.op_type in ("Constant", "ConstantOfShape"):
            return node.attributes["value"].as_tensor().dtype if "value" in node.attributes else ir.DataType.FLOAT
        source = node.inputs[_TYPE_SOURCES.get(node.op_type, 0)] if node.inputs else None
    raise UnsupportedError(
        f"the element type of {quoted(value.name)} is not known.\nDeclare it in the model, or use opset 15 or later."
    )
