"""The operands of products in integers, and the dequantized tensors whose products can be taken that way."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refrt.providers.jit.kernels.micro import Arithmetic
from refrt.providers.jit.lowering.table import Site
from refrt.providers.jit.tracing.tensors import Apply, Constant, Number, Tensor
from refrt.values.arrays import Array
from refrt.values.dtypes import FLOAT32, INT8, INT16, INT32, UINT8

_MAX_TERMS = 2**31 // (255 * 128)  # So many products of bytes cannot overflow their sum.
_SCALES = 2.0**-40, 2.0**40  # Within these, no order of multiplying leaves the range of float32.


def centred(levels: Constant, zero_points: Array) -> Constant:
    zeros = zero_points.astype(np.int16)
    return levels.derived(levels.sizes, INT16, lambda a: a.astype(np.int16) - zeros, (zeros.shape, zeros.tobytes()))


def _runs_in_bytes(weights: Constant, site: Site) -> bool:
    return site.target.byte_dot and bool(
        site.weights.fact(weights, "fits", lambda a: (a.min() >= -128) & (a.max() < 128))
    )


class IntegerOperands:
    """The two sides of an integer product in the form that the kernels take, and how to correct their sums.

    The weights are `centred`. If they still fit a byte and the CPU has a byte dot product, the left side stays
    in bytes and its zero point is taken off the sums. Otherwise both sides are centred 16-bit integers.
    """

    def __init__(self, x: Tensor, x_zero: Tensor | None, weights: Constant, site: Site) -> None:
        self._site, self.weights = site, weights
        zero = x_zero or Number(0, x.dtype)
        if _runs_in_bytes(weights, site):
            self.arithmetic = Arithmetic.BYTES
            self.left, self.fill = (t.cast(UINT8).apply("xor", 128) if x.dtype == INT8 else t for t in (x, zero))
        else:
            self.arithmetic = Arithmetic.WORDS
            self.left, self.fill = x.cast(INT16) - zero.cast(INT16), Number(0, INT16)

    def corrected(self, sums: Tensor, inner_axes: tuple[int, ...], shape: list[int]) -> Tensor:
        """`shape` is that in which the totals of the weights over `inner_axes` broadcast to the sums."""
        if self.arithmetic is Arithmetic.WORDS:
            return sums
        totals = self._site.weights.fact(self.weights, inner_axes, lambda array: array.sum(inner_axes, np.int32))
        return sums - self.fill.cast(INT32) * Constant.of(totals.reshape(shape))


def shifted(levels: Tensor, zero_point: Tensor | None) -> Tensor:
    """Levels less their zero point, as float32."""
    return levels.cast(FLOAT32) if zero_point is None else levels.cast(FLOAT32) - zero_point.cast(FLOAT32)


class Dequantized(Apply):
    """Floats that remember the bytes, the one zero point and the one scale that they come from."""

    def __init__(self, levels: Tensor, zero_point: Tensor | None, scale: Constant) -> None:
        super().__init__("mul", [shifted(levels, zero_point), scale], FLOAT32)
        self.scale, self.levels, self.zero_point = scale, levels, zero_point


class DequantizedWeights(Constant):
    """Floats that are also known as `levels * scales`: centred levels, and scales of their rank that broadcast."""

    def __init__(self, floats: Constant, levels: Constant, scales: Array) -> None:
        super().__init__(floats.sizes, floats.dtype, floats.load, floats.key)
        self.levels, self.scales = levels, scales

    def transpose(self, axes: Sequence[int]) -> Constant:
        return DequantizedWeights(super().transpose(axes), self.levels.transpose(axes), self.scales.transpose(axes))


class InIntegers(NamedTuple):
    """The product of two dequantized tensors is that of their levels, times one scale for each output channel."""

    levels: Tensor
    zero_point: Tensor | None
    weights: Constant
    scales: Array

    @classmethod
    def find(cls, x: Tensor, w: Constant, channel_axis: int, site: Site) -> "InIntegers | None":
        """None unless the product can be taken in bytes. In wider integers it is no quicker than in floats."""
        if (
            "fuse_quantized" not in site.fusions
            or not isinstance(x, Dequantized)
            or not isinstance(w, DequantizedWeights)
        ):
            return None
        if w.is_empty or w.scales.size != w.scales.shape[channel_axis]:
            return None
        sizes = abs(np.append(w.scales, x.scale.load()))
        tame = (sizes >= _SCALES[0]).all() and (sizes <= _SCALES[1]).all()
        if not (tame and math.prod(w.sizes) // w.sizes[channel_axis] <= _MAX_TERMS and _runs_in_bytes(w.levels, site)):
            return None
        return cls(x.levels, x.zero_point, w.levels, w.scales.reshape(-1) * x.scale.load())
