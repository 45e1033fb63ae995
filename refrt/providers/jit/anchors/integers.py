"""The operands of products in integers, in the form that the kernels take."""

import numpy as np

from refrt.compiler.ir.tensors import Constant, Number, Tensor
from refrt.compiler.weights import Weights
from refrt.providers.jit.codegen.target import Target
from refrt.providers.jit.kernels.byte_panels import estimate_costs
from refrt.values.arrays import Array
from refrt.values.dtypes import INT8, INT16, INT32, UINT8


def byte_costs(levels: Constant, target: Target, weights: Weights) -> Array:
    """`estimate_costs` for a matrix, or for the filters of a convolution."""
    return weights.fact(
        levels, "costs", lambda a: estimate_costs(a.T if a.ndim == 2 else np.moveaxis(a, 1, -1), target)
    )


class IntegerOperands:
    """The left side of a product with centred `levels`, what pads it, and how to correct the sums.

    Where that is quicker, the left side stays in bytes and its zero point is taken off the sums. Otherwise both sides
    are centred 16-bit integers.
    """

    def __init__(
        self, x: Tensor, zero_point: Tensor | None, levels: Constant, target: Target, weights: Weights
    ) -> None:
        self._levels, self._weights = levels, weights
        zero = zero_point or Number(0, x.dtype)
        if byte_costs(levels, target, weights).min() < 1:
            self.left, self.fill = (t.cast(UINT8).apply("xor", 128) if x.dtype == INT8 else t for t in (x, zero))
        else:
            self.left, self.fill = x.cast(INT16) - zero.cast(INT16), Number(0, INT16)

    def corrected(self, sums: Tensor, inner_axes: tuple[int, ...], shape: list[int]) -> Tensor:
        """`shape` is that in which the totals of the levels over `inner_axes` broadcast to the sums."""
        if isinstance(self.fill, Constant) and not self.fill.load().any():
            return sums
        totals = self._weights.fact(self._levels, inner_axes, lambda array: array.sum(inner_axes, np.int32))
        return sums - self.fill.cast(INT32) * Constant.of(totals.reshape(shape))
