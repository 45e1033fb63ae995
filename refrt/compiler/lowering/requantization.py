"""From levels to levels, with all the constants between them folded into one factor for each operand.

A convolution's scales, its bias, a Relu and the next scale then cost one multiply-add and one clamp.
"""

import math
from typing import NamedTuple

import numpy as np

from refrt.compiler.ir.assembly import Assembled
from refrt.compiler.ir.tensors import Apply, Constant, Tensor
from refrt.compiler.lowering.levels import Dequantized, Scaled, Signed, as_stored, known, raised, to_levels
from refrt.values.arrays import Array
from refrt.values.dtypes import FLOAT32, INT8, UINT8, DType

_LARGEST_CONSTANT = 1 << 16  # In elements.
_MOST_TERMS = 4
_LARGEST_FACTOR = 2.0**40  # No sum overflows.
_LARGEST_OFFSET = 2.0**14  # In steps. Its rounding moves a result by at most a thousandth of one.


class _Sum(NamedTuple):
    """The whole numbers of each term times its factors, plus offsets. The constants are float64, and broadcast."""

    terms: list[tuple[Scaled, Array]]
    offset: Array

    def times(self, factor: Array) -> "_Sum":
        return _Sum([(term, own * factor) for term, own in self.terms], self.offset * factor)


def _as_sum(x: Tensor, depth: int = 8) -> _Sum | None:
    if isinstance(x, Constant):
        return _Sum([], x.load().astype(np.float64)) if math.prod(x.sizes) <= _LARGEST_CONSTANT else None
    if x.is_shared and not isinstance(x, Dequantized):
        return None
    if isinstance(x, Scaled):
        return _Sum([(x, x.scale.load().astype(np.float64))], np.zeros(()))
    if not (isinstance(x, Apply) and x.op in ("add", "sub", "mul") and depth):
        return None
    a, b = (_as_sum(operand, depth - 1) for operand in x.inputs)
    if a is None or b is None:
        return None
    if x.op == "mul":
        return a.times(b.offset) if not b.terms else None if a.terms else b.times(a.offset)
    b = b.times(np.array(-1.0)) if x.op == "sub" else b
    return _Sum(a.terms + b.terms, a.offset + b.offset)


def _unclamped(x: Tensor) -> tuple[Tensor, Array]:
    """What `x` is a Relu or a Clip of, and the bounds."""
    bounds = np.array([-np.inf, np.inf])
    while isinstance(x, Apply) and x.op in ("at_least", "at_most") and not x.is_shared:
        bound = x.inputs[1]
        if not isinstance(bound, Constant) or bound.rank:
            break
        bounds[int(x.op == "at_most")] = np.clip(bound.load(), *bounds)
        x = x.inputs[0]
    return x, bounds


def quantize(x: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: DType) -> Tensor:
    """QuantizeLinear. A concatenation of dequantized parts is quantized part by part, and so put together in bytes."""
    is_uniform = not scale.rank and not (zero_point and zero_point.rank)
    if is_uniform and isinstance(x, Assembled) and not x.is_shared and any(isinstance(p, Scaled) for p in x.inputs):
        if dtype == INT8:
            return Signed(quantize(x, scale, raised(zero_point), UINT8))
        parts = [quantize(part, scale, zero_point, dtype) for part in x.inputs]
        return Assembled(x.shape, dtype, list(zip(parts, x.places, strict=True)), x.order)
    with np.errstate(all="ignore"):
        folded = _folded(x, scale, zero_point, dtype)
    return folded or to_levels(x / scale, zero_point, dtype)


def _folded(x: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: DType) -> Tensor | None:
    if not isinstance(scale, Constant) or scale.rank or not 0 < (step := float(scale.load())) < math.inf:
        return None
    if isinstance(x, Dequantized) and (same := _same_levels(x, step, zero_point, dtype)):
        return same
    inner, bounds = _unclamped(x)
    found = _as_sum(inner) if x.dtype == FLOAT32 else None
    if found is None or not 0 < len(found.terms) <= _MOST_TERMS:
        return None
    # Where the model's own floats might overflow, it decides what comes of that.
    is_tame = all((abs(factor) <= _LARGEST_FACTOR * min(step, 1)).all() for _, factor in found.terms)
    if not (is_tame and (abs(found.offset) <= _LARGEST_OFFSET * step).all()):
        return None
    shortcuts: dict[Scaled, Tensor] = {
        term: term.shortcut for term, _ in found.terms if isinstance(term, Dequantized) and term.shortcut
    }
    steps: Tensor = Constant.of((found.offset / step).astype(np.float32))
    for term, factor in found.terms:
        # A kernel computes at most one of the operands itself. The others are best stored as bytes.
        whole = (len(shortcuts) == 1 and shortcuts.get(term)) or term.whole
        steps = whole.cast(FLOAT32).apply("fma", Constant.of((factor / step).astype(np.float32)), steps)
    low, high = bounds / step
    return to_levels(steps, zero_point, dtype, (low, high))


def _same_levels(x: Dequantized, step: float, zero_point: Tensor | None, dtype: DType) -> Tensor | None:
    """The levels of `x`, if they have this scale, zero point and type, as after a MaxPool or a Reshape."""
    levels = Signed(x.levels) if (x.levels.dtype, dtype) == (UINT8, INT8) else x.levels
    zero = known(as_stored(levels, zero_point)[1])
    agrees = levels.dtype == dtype and zero is not None and zero == known(x.zero_point)
    return levels if agrees and x.scale.load() == step and step <= _LARGEST_FACTOR else None
