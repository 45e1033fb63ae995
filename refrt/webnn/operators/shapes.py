"""Operators that move elements without computing."""

import math
from collections.abc import Sequence

import numpy as np

from refrt.webnn.call import Operators, replaced
from refrt.webnn.descriptors import MAX_DIMENSION
from refrt.webnn.recording import MLOperand, value_of
from refrt.webnn.signatures import SIGNATURES, Rule

_PAD_MODES = {"constant": "constant", "edge": "edge", "reflection": "reflect"}
_MAX_PARTS = 8192
"""The spec's bound on the inputs of `concat` and the outputs of `split`."""


class Shapes(Operators):
    def reshape(self, input: MLOperand, new_shape: Sequence[int], *, label: str = "") -> MLOperand:
        """The same elements in the same order, in `new_shape`."""
        call = self._begin("reshape", label, input)
        shape = call.integers("new_shape", new_shape, None, least=1)
        have, want = math.prod(input.shape), math.prod(shape)
        call.require(
            have == want, f"input is {input.descriptor}, of {have:,} elements, but {list(shape)} holds {want:,}."
        )
        return call.result(call.node("Reshape", input, shape), shape)

    def expand(self, input: MLOperand, new_shape: Sequence[int], *, label: str = "") -> MLOperand:
        """The input broadcast to `new_shape`."""
        call = self._begin("expand", label, input)
        shape = call.integers("new_shape", new_shape, None, least=1)
        call.require_broadcasts_to("input", shape)
        return call.result(call.node("Expand", input, shape), shape)

    def transpose(self, input: MLOperand, *, permutation: Sequence[int] | None = None, label: str = "") -> MLOperand:
        """The axes in the order of `permutation`. By default they are reversed."""
        call = self._begin("transpose", label, input)
        rank = len(input.shape)
        order = call.axes("permutation", permutation, rank, reversed(range(rank)))
        call.require(len(order) == rank, f"permutation is {list(order)}, but must name all {rank} axes.")
        return call.result(call.transpose(input, order), [input.shape[axis] for axis in order])

    def concat(self, inputs: Sequence[MLOperand], axis: int, *, label: str = "") -> MLOperand:
        """The inputs joined along `axis`."""
        call = self._begin("concat", label)
        call.require(isinstance(inputs, Sequence) and inputs, "inputs must be a list of one or more operands.")
        call.integer("the number of inputs", len(inputs), 1, _MAX_PARTS)
        first = inputs[0]
        call.admit("inputs[0]", first, SIGNATURES["concat"]["inputs"])
        rank = len(first.shape)
        axis = call.axis(axis, rank)
        for index, operand in enumerate(inputs):
            call.admit(f"inputs[{index}]", operand, Rule("inputs[0]", rank, rank))
            call.require_shape(f"inputs[{index}]", replaced(first.shape, axis, operand.shape[axis]))
        shape = replaced(first.shape, axis, sum(operand.shape[axis] for operand in inputs))
        return call.result(call.node("Concat", *inputs, axis=axis), shape)

    def split(
        self, input: MLOperand, splits: int | Sequence[int], *, axis: int = 0, label: str = ""
    ) -> list[MLOperand]:
        """`splits` is a number of equal parts, or the size of each."""
        call = self._begin("split", label, input)
        axis = call.axis(axis, len(input.shape))
        length = input.shape[axis]
        if isinstance(splits, int | np.integer):
            count = call.integer("splits", splits, 1, _MAX_PARTS)
            call.require(length % count == 0, f"axis {axis} has size {length}, which has no {count} equal parts.")
            sizes = (length // count,) * count
        else:
            sizes = call.integers("splits", splits, None, least=1)
            call.integer("the number of splits", len(sizes), 1, _MAX_PARTS)
            call.require(sum(sizes) == length, f"splits add up to {sum(sizes)}, but axis {axis} has size {length}.")
        parts = call.nodes(len(sizes), "Split", input, sizes, axis=axis)
        return [call.result(part, replaced(input.shape, axis, size)) for part, size in zip(parts, sizes, strict=True)]

    def slice(
        self,
        input: MLOperand,
        starts: Sequence[int],
        sizes: Sequence[int],
        *,
        strides: Sequence[int] | None = None,
        label: str = "",
    ) -> MLOperand:
        """`sizes` measure the region in the input, before `strides` thin it out."""
        call = self._begin("slice", label, input)
        rank = len(input.shape)
        starts = call.integers("starts", starts, rank)
        sizes = call.integers("sizes", sizes, rank, least=1)
        strides = call.integers("strides", strides, rank, least=1, default=(1,) * rank)
        ends = [start + size for start, size in zip(starts, sizes, strict=True)]
        inside = all(end <= length for end, length in zip(ends, input.shape, strict=True))
        call.require(inside, f"the region from {list(starts)} to {ends} leaves input, which is {input.descriptor}.")
        value = call.node("Slice", input, starts, ends, range(rank), strides) if rank else value_of(input)
        return call.result(value, [-(-size // stride) for size, stride in zip(sizes, strides, strict=True)])

    def reverse(self, input: MLOperand, *, axes: Sequence[int] | None = None, label: str = "") -> MLOperand:
        """The elements in reverse order along `axes`, by default all."""
        call = self._begin("reverse", label, input)
        chosen = call.axes("axes", axes, len(input.shape), range(len(input.shape)))
        if not chosen:
            return call.result(value_of(input))
        backwards, ends = [-1] * len(chosen), [-input.shape[axis] - 1 for axis in chosen]
        return call.result(call.node("Slice", input, backwards, ends, chosen, backwards))

    def tile(self, input: MLOperand, repetitions: Sequence[int], *, label: str = "") -> MLOperand:
        """The input repeated along each axis as often as `repetitions` says."""
        call = self._begin("tile", label, input)
        counts = call.integers("repetitions", repetitions, len(input.shape), least=1)
        shape = [size * count for size, count in zip(input.shape, counts, strict=True)]
        return call.result(call.node("Tile", input, counts) if counts else value_of(input), shape)

    def pad(
        self,
        input: MLOperand,
        beginning_padding: Sequence[int],
        ending_padding: Sequence[int],
        *,
        mode: str = "constant",
        value: float = 0,
        label: str = "",
    ) -> MLOperand:
        """The input with elements added at both ends of each axis: `value`, its edge or its reflection."""
        call = self._begin("pad", label, input)
        before = call.integers("beginning_padding", beginning_padding, len(input.shape))
        after = call.integers("ending_padding", ending_padding, len(input.shape))
        mode = call.choice("mode", mode, _PAD_MODES)
        filler = call.number("value", value, input.data_type)
        sides = list(zip(before, input.shape, after, strict=True))
        fits = mode != "reflection" or all(max(low, high) < size for low, size, high in sides)
        call.require(fits, f"a reflection must be shorter than its axis, and input is {input.descriptor}.")
        if not sides:
            return call.result(value_of(input))
        padded = call.node("Pad", input, before + after, filler if mode == "constant" else None, mode=_PAD_MODES[mode])
        return call.result(padded, map(sum, sides))

    def triangular(self, input: MLOperand, *, upper: bool = True, diagonal: int = 0, label: str = "") -> MLOperand:
        """The upper or lower triangle of the last two axes, with zeros elsewhere."""
        call = self._begin("triangular", label, input)
        offset = np.array(call.integer("diagonal", diagonal, -MAX_DIMENSION - 1), np.int64)
        return call.result(call.node("Trilu", input, offset, upper=int(bool(upper))))
