"""Dequantized tensors, whose products can be taken in integers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refrt.compiler.ir.tensors import Constant, Tensor
from refrt.compiler.lowering.levels import Dequantized
from refrt.compiler.lowering.table import Site
from refrt.values.arrays import Array
from refrt.values.dtypes import INT16

EXACT_TERMS = 2**24 // 255**2
"""float32 holds the sum of so many products of bytes exactly."""
_MAX_TERMS = 2**31 // 255**2  # So many products of bytes cannot overflow their sum.
_SCALES = 2.0**-40, 2.0**40  # Within these, no order of multiplying leaves the range of float32.


def centred(levels: Constant, zero_points: Array) -> Constant:
    zeros = zero_points.astype(np.int16)
    return levels.derived(levels.sizes, INT16, lambda a: a.astype(np.int16) - zeros, (zeros.shape, zeros.tobytes()))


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
        """None unless the product is exact in integers, and quicker than in floats."""
        if (
            "fuse_quantized" not in site.backend.fusions
            or not isinstance(x, Dequantized)
            or not isinstance(w, DequantizedWeights)
        ):
            return None
        if w.is_empty or w.scales.size != w.scales.shape[channel_axis]:
            return None
        sizes = abs(np.append(w.scales, x.scale.load()))
        tame = (sizes >= _SCALES[0]).all() and (sizes <= _SCALES[1]).all()
        short = math.prod(w.sizes) // w.sizes[channel_axis] <= _MAX_TERMS
        if not (tame and short and site.backend.multiplies_bytes(w.levels)):
            return None
        return cls(x.levels, x.zero_point, w.levels, w.scales.reshape(-1) * x.scale.load())
