"""Reductions along axes, the positions of extremes, and running sums."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from refrt.webnn.call import Operators
from refrt.webnn.descriptors import Shape, data_type_name
from refrt.webnn.recording import MLOperand

_Axes = Sequence[int] | None


def _reduced(shape: Shape, axes: Shape, keep: bool) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(shape) if keep or axis not in axes]


class Reductions(Operators):
    """Without `axes`, all axes are reduced. With an empty list, each element is reduced alone."""

    def _reduce(self, name: str, op_type: str, input: MLOperand, axes: _Axes, keep: bool, label: str) -> MLOperand:
        call = self._begin(name, label, input)
        rank = len(input.shape)
        chosen = call.axes("axes", axes, rank, range(rank))
        if not chosen:  # Runtimes disagree on ONNX's empty axes, and agree on an axis of size 1.
            return call.result(call.node(op_type, call.node("Unsqueeze", input, [rank]), [rank], keepdims=0))
        value = call.node(op_type, input, chosen, keepdims=int(bool(keep)))
        return call.result(value, _reduced(input.shape, chosen, keep))

    def reduce_l1(
        self, input: MLOperand, *, axes: _Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The sum of the magnitudes over `axes`, by default all."""
        return self._reduce("reduce_l1", "ReduceL1", input, axes, keep_dimensions, label)

    def reduce_l2(
        self, input: MLOperand, *, axes: _Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The root of the sum of the squares over `axes`, by default all."""
        return self._reduce("reduce_l2", "ReduceL2", input, axes, keep_dimensions, label)

    def reduce_log_sum(
        self, input: MLOperand, *, axes: _Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The logarithm of the sum over `axes`, by default all."""
        return self._reduce("reduce_log_sum", "ReduceLogSum", input, axes, keep_dimensions, label)

    def reduce_log_sum_exp(
        self, input: MLOperand, *, axes: _Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The logarithm of the sum of exp(x) over `axes`, by default all."""
        return self._reduce("reduce_log_sum_exp", "ReduceLogSumExp", input, axes, keep_dimensions, label)

    def reduce_max(
        self, input: MLOperand, *, axes: _Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The greatest element over `axes`, by default all."""
        return self._reduce("reduce_max", "ReduceMax", input, axes, keep_dimensions, label)

    def reduce_mean(
        self, input: MLOperand, *, axes: _Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The mean over `axes`, by default all."""
        return self._reduce("reduce_mean", "ReduceMean", input, axes, keep_dimensions, label)

    def reduce_min(
        self, input: MLOperand, *, axes: _Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The least element over `axes`, by default all."""
        return self._reduce("reduce_min", "ReduceMin", input, axes, keep_dimensions, label)

    def reduce_product(
        self, input: MLOperand, *, axes: _Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The product over `axes`, by default all."""
        return self._reduce("reduce_product", "ReduceProd", input, axes, keep_dimensions, label)

    def reduce_sum(
        self, input: MLOperand, *, axes: _Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The sum over `axes`, by default all."""
        return self._reduce("reduce_sum", "ReduceSum", input, axes, keep_dimensions, label)

    def reduce_sum_square(
        self, input: MLOperand, *, axes: _Axes = None, keep_dimensions: bool = False, label: str = ""
    ) -> MLOperand:
        """The sum of the squares over `axes`, by default all."""
        return self._reduce("reduce_sum_square", "ReduceSumSquare", input, axes, keep_dimensions, label)

    def _locate(
        self, name: str, op_type: str, input: MLOperand, axis: int, keep: bool, data_type: DTypeLike, label: str
    ) -> MLOperand:
        call = self._begin(name, label, input)
        axis = call.axis(axis, len(input.shape))
        wanted = call.choice("output_data_type", data_type_name(data_type), ("int32", "int64"))
        value = call.node(op_type, input, axis=axis, keepdims=int(bool(keep)))
        shape = _reduced(input.shape, (axis,), keep)
        return call.result(value if wanted == "int64" else call.cast(value, wanted), shape, wanted)

    def arg_max(
        self,
        input: MLOperand,
        axis: int,
        *,
        keep_dimensions: bool = False,
        output_data_type: DTypeLike = "int32",
        label: str = "",
    ) -> MLOperand:
        """The index of the greatest element along `axis`."""
        return self._locate("arg_max", "ArgMax", input, axis, keep_dimensions, output_data_type, label)

    def arg_min(
        self,
        input: MLOperand,
        axis: int,
        *,
        keep_dimensions: bool = False,
        output_data_type: DTypeLike = "int32",
        label: str = "",
    ) -> MLOperand:
        """The index of the least element along `axis`."""
        return self._locate("arg_min", "ArgMin", input, axis, keep_dimensions, output_data_type, label)

    def cumulative_sum(
        self, input: MLOperand, axis: int, *, exclusive: bool = False, reversed: bool = False, label: str = ""
    ) -> MLOperand:
        """Running totals along `axis`. `exclusive` leaves each element out of its own total."""
        call = self._begin("cumulative_sum", label, input)
        along = np.array(call.axis(axis, len(input.shape)), np.int64)
        return call.result(
            call.node("CumSum", input, along, exclusive=int(bool(exclusive)), reverse=int(bool(reversed)))
        )
