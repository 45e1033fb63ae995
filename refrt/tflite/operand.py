"""A TFLite tensor during lowering: a term, the order in which it holds the axes, and its quantization.

ONNX convolves channels first and TFLite channels last. An operator that does not care keeps the order that it
finds, so a Transpose is written only where one order meets an operator that needs another.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from refrt.errors import InvalidModelError, UnsupportedError
from refrt.tflite.graph import Term
from refrt.tflite.inference import Shape
from refrt.tflite.reader import Quantization
from refrt.values.arrays import Array
from refrt.values.dtypes import DType

_Layout: TypeAlias = tuple[int, ...]
"""For each axis of the term, the tensor's axis that it holds."""

_Item = TypeVar("_Item")


def channels_first(rank: int) -> _Layout:
    return (0, rank - 1, *range(1, rank - 1))


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidModelError(problem)


def checked_axis(axis: int, rank: int) -> int:
    expect(-rank <= axis < rank, f"it names axis {axis} of a tensor of rank {rank}.")
    return axis % rank


@dataclass(frozen=True, eq=False)
class Operand:
    stored: Term
    order: _Layout | None = None
    """None for the tensor's own order."""
    quantization: Quantization | None = None
    imaginary: Term | None = None
    """ONNX does not compute on complex numbers, so such a tensor is two terms, in its own order."""
    resource: str | None = None
    """For a handle, the variable that it stands for."""
    packed_bits: int = 0
    """The width of an element in the file, where it is less than a byte."""
    source: "Operand | None" = None
    """For dequantized weights, their integers. Moving these instead keeps DequantizeLinear next to its reader."""

    @property
    def dtype(self) -> DType:
        return self.stored.dtype

    @property
    def rank(self) -> int:
        return self.stored.rank

    @property
    def layout(self) -> _Layout:
        return self.order or tuple(range(self.rank))

    @property
    def shape(self) -> Shape:
        return tuple(self.stored.shape[self.axis(axis)] for axis in range(self.rank))

    @property
    def term(self) -> Term:
        """The tensor in its own order."""
        return self.stored if self.order is None else self.arranged(range(self.rank))

    @property
    def is_quantized(self) -> bool:
        """Wide integers often carry a scale, as biases do, but operators treat them as plain integers."""
        return self.quantization is not None and self.dtype.itemsize <= 2

    @property
    def scale(self) -> float:
        return float(self._per_tensor().scale)

    @property
    def zero_point(self) -> int:
        return int(self._per_tensor().zero_point)

    def _per_tensor(self) -> Quantization:
        if self.quantization is None or self.quantization.axis is not None:
            raise InvalidModelError(f"one of its {self.dtype} tensors must have one scale and one zero point.")
        return self.quantization

    def axis(self, axis: int) -> int:
        """Where the term holds one of the tensor's axes."""
        return self.layout.index(checked_axis(axis, self.rank))

    def size(self, axis: int) -> Term:
        return self.stored.size(self.axis(axis))

    def sizes(self) -> list[Term]:
        return [self.size(axis) for axis in range(self.rank)]

    def by_axis(self, items: Sequence[_Item]) -> list[_Item]:
        """One item for each of the tensor's axes, in the term's order."""
        expect(len(items) == self.rank, f"it gives {len(items)} entries for a tensor of rank {self.rank}.")
        return [items[axis] for axis in self.layout]

    def arranged(self, layout: Sequence[int]) -> Term:
        """The term in a given order. Leading axes of size 1 are added if that order has more."""
        extra = len(layout) - self.rank
        expect(extra >= 0, f"it needs a tensor of rank {len(layout)}, not {self.rank}.")
        held = (*range(extra), *(axis + extra for axis in self.layout))
        return self.stored.unsqueeze(*range(extra)).transpose([held.index(axis) for axis in layout])

    def holding(self, term: Term) -> "Operand":
        """A term in the same order, with the same quantization."""
        return Operand(term, self.order, self.quantization)

    def without(self, term: Term, axes: Sequence[int]) -> "Operand":
        """A term in the same order, but for some of the tensor's axes, which are gone."""
        kept = [axis for axis in range(self.rank) if axis not in axes]
        return laid_out(term, [kept.index(axis) for axis in self.layout if axis in kept])

    def permuted(self, permutation: Sequence[int]) -> "Operand":
        """The transposed tensor. No node is written."""
        result = laid_out(self.stored, [list(permutation).index(axis) for axis in self.layout])
        quantization = self.quantization
        if quantization is not None and quantization.axis is not None:
            scale, zero_point = quantization.scale, quantization.zero_point
            if quantization.block:
                scale, zero_point = scale.transpose(permutation), zero_point.transpose(permutation)
            quantization = Quantization(scale, zero_point, permutation.index(quantization.axis), quantization.block)
        source = None if self.source is None else self.source.permuted(permutation)
        return dataclasses.replace(result, quantization=quantization, packed_bits=self.packed_bits, source=source)

    def content(self, role: str) -> Array:
        """The value of an operand that ONNX needs to know before the graph runs."""
        if (constant := self.term.constant) is None:
            raise UnsupportedError(f"its {role} must be constant.")
        return constant

    def integers(self, role: str) -> list[int]:
        return [int(value) for value in self.content(role).flat]

    def integer(self, role: str) -> int:
        values = self.integers(role)
        expect(len(values) == 1, f"its {role} must be one number, not {len(values)}.")
        return values[0]


def laid_out(term: Term, layout: Sequence[int] | None) -> Operand:
    return Operand(term, None if layout is None or list(layout) == sorted(layout) else tuple(layout))


def aligned(*operands: Operand) -> tuple[_Layout | None, list[Term]]:
    """Terms that broadcast against one another, in the order of the largest that has been rearranged."""
    if all(x.order is None for x in operands):
        return None, [x.stored for x in operands]
    rank = max(x.rank for x in operands)
    moved = [x for x in operands if x.order and x.rank == rank and x.stored.constant is None]
    if not moved:
        return None, [x.term for x in operands]
    layout = max(moved, key=lambda x: math.prod(size or 2 for size in x.stored.shape)).layout
    return layout, [x.stored if set(x.stored.shape) <= {1} else x.arranged(layout) for x in operands]


def common_shape(first: Term, second: Term) -> Shape | None:
    """What is known of a value that is sometimes one term and sometimes another."""
    expect(first.dtype == second.dtype, f"a value is {first.dtype} on one path and {second.dtype} on another.")
    if first.known_shape is None or second.known_shape is None or first.rank != second.rank:
        return None
    return tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))
