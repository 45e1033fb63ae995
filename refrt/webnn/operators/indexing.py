"""Gathers and scatters. A negative index counts from the end, and one that is out of range is clamped."""

import numpy as np
import onnx_ir as ir

from refrt.webnn.call import BuilderCall, Operators, replaced
from refrt.webnn.descriptors import Shape
from refrt.webnn.recording import MLOperand


def _clamped(call: BuilderCall, indices: MLOperand, sizes: int | Shape) -> ir.Value:
    """ONNX refuses an index beyond its axis. `sizes` is that of one axis, or one for each coordinate."""
    bounds = np.array(sizes, np.int64)
    raised = call.node("Max", call.cast(indices, "int64"), np.asarray(-bounds))
    return call.node("Min", raised, np.asarray(bounds - 1))


def _element_axis(call: BuilderCall, input: MLOperand, indices: MLOperand, axis: int) -> int:
    axis = call.axis(axis, len(input.shape))
    same_rank = len(indices.shape) == len(input.shape)
    call.require(same_rank, f"indices is {indices.descriptor}, but must have the rank of input, {len(input.shape)}.")
    call.require_shape("indices", replaced(input.shape, axis, indices.shape[axis]))
    return axis


def _slices(call: BuilderCall, input: MLOperand, indices: MLOperand) -> tuple[ir.Value, Shape]:
    """The coordinates, and the shape of all that they select."""
    depth = indices.shape[-1]
    call.require(depth <= len(input.shape), f"indices holds {depth} coordinates each, but input is {input.descriptor}.")
    return _clamped(call, indices, input.shape[:depth]), indices.shape[:-1] + input.shape[depth:]


class Indexing(Operators):
    def gather(self, input: MLOperand, indices: MLOperand, *, axis: int = 0, label: str = "") -> MLOperand:
        """The slices along `axis` that `indices` choose."""
        call = self._begin("gather", label, input, indices)
        axis = call.axis(axis, len(input.shape))
        value = call.node("Gather", input, _clamped(call, indices, input.shape[axis]), axis=axis)
        return call.result(value, replaced(input.shape, axis, *indices.shape))

    def gather_elements(self, input: MLOperand, indices: MLOperand, *, axis: int = 0, label: str = "") -> MLOperand:
        """One element for each of `indices`, which gives its position along `axis`."""
        call = self._begin("gather_elements", label, input, indices)
        axis = _element_axis(call, input, indices, axis)
        value = call.node("GatherElements", input, _clamped(call, indices, input.shape[axis]), axis=axis)
        return call.result(value, indices.shape)

    def gather_nd(self, input: MLOperand, indices: MLOperand, *, label: str = "") -> MLOperand:
        """The slices whose leading coordinates lie along the last axis of `indices`."""
        call = self._begin("gather_nd", label, input, indices)
        coordinates, shape = _slices(call, input, indices)
        return call.result(call.node("GatherND", input, coordinates), shape)

    def scatter_elements(
        self, input: MLOperand, indices: MLOperand, updates: MLOperand, *, axis: int = 0, label: str = ""
    ) -> MLOperand:
        """A copy of the input, with `updates` in the places that `gather_elements` would read."""
        call = self._begin("scatter_elements", label, input, indices, updates)
        axis = _element_axis(call, input, indices, axis)
        call.require_shape("updates", indices.shape)
        places = _clamped(call, indices, input.shape[axis])
        return call.result(call.node("ScatterElements", input, places, updates, axis=axis))

    def scatter_nd(self, input: MLOperand, indices: MLOperand, updates: MLOperand, *, label: str = "") -> MLOperand:
        """A copy of the input, with `updates` in the places that `gather_nd` would read."""
        call = self._begin("scatter_nd", label, input, indices, updates)
        coordinates, shape = _slices(call, input, indices)
        call.require_shape("updates", shape)
        return call.result(call.node("ScatterND", input, coordinates, updates))
