"""Tensors that remember how they were quantized or dequantized, so that a later operator can skip a step."""

from collections.abc import Callable

import numpy as np

from refrt.compiler.ir.sizes import Shape
from refrt.compiler.ir.tensors import Apply, Constant, Number, Tensor
from refrt.compiler.ir.views import View
from refrt.values.dtypes import FLOAT32, INT8, INT32, UINT8, DType

Move = Callable[[View], View | None]


class Signed(Apply):
    """Levels in int8, which are computed as `unsigned` ones that lie 128 higher. Byte products read those."""

    def __init__(self, unsigned: Tensor) -> None:
        super().__init__("cast", [unsigned.apply("xor", 128)], INT8)
        self.unsigned = unsigned

    def moved(self, shape: Shape, move: Move) -> Tensor:
        return Signed(self.unsigned.moved(shape, move))


def raised(zero_point: Tensor | None) -> Tensor:
    """The zero point of the unsigned levels, from that of the signed ones."""
    return Number(128, UINT8) if zero_point is None else zero_point.cast(UINT8).apply("xor", 128)


def known(zero_point: Tensor | None) -> int | None:
    """Its value, if it is one constant."""
    if zero_point is None:
        return 0
    return int(zero_point.load()) if isinstance(zero_point, Constant) and not zero_point.rank else None


def as_stored(levels: Tensor, zero_point: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The same differences, from the levels that are computed anyway. A zero point that is known to be 0 is None."""
    if isinstance(levels, Signed):
        levels, zero_point = levels.unsigned, raised(zero_point)
    return levels, None if known(zero_point) == 0 else zero_point


def shifted(levels: Tensor, zero_point: Tensor | None) -> Tensor:
    """Levels less their zero point, as float32."""
    levels, zero_point = as_stored(levels, zero_point)
    return levels.cast(FLOAT32) if zero_point is None else levels.cast(FLOAT32) - zero_point.cast(FLOAT32)


class Rounded(Apply):
    """Levels that remember `centred`: themselves less their one zero point, as floats."""

    def __init__(self, centred: Tensor, zero_point: int, dtype: DType) -> None:
        levels = centred.apply("fit", dtype=INT32)
        super().__init__("cast", [levels + Constant.of(np.int32(zero_point)) if zero_point else levels], dtype)
        self.centred, self.zero_point = centred, zero_point


def to_levels(
    steps: Tensor, zero_point: Tensor | None, dtype: DType, within: tuple[float, float] = (-np.inf, np.inf)
) -> Tensor:
    """Round, shift and clamp values that are already divided by their scale. NaN becomes the lowest level.

    The values are first clamped `within` these bounds.
    """
    if dtype == INT8:
        return Signed(to_levels(steps, raised(zero_point), UINT8, within))
    limits = np.iinfo(dtype)
    if (zero := known(zero_point)) is not None:
        low, high = np.clip(within, limits.min - zero, limits.max - zero)
        return Rounded(_clamped(steps, low, high).apply("roundeven"), zero, dtype)
    assert zero_point is not None
    steps = _clamped(steps, *within) if np.isfinite(within).any() else steps
    levels = _clamped(steps.apply("roundeven") + zero_point.cast(steps.dtype), limits.min, limits.max)
    return levels.apply("fit", dtype=INT32).cast(dtype)


def _clamped(x: Tensor, low: float, high: float) -> Tensor:
    least, most = (Constant.of(np.asarray(bound, x.dtype)) for bound in (low, high))
    return least.apply("at_least", x).apply("at_most", most)  # This way round, a NaN gives the least.


class Scaled(Apply):
    """Whole numbers in float32, times constant scales."""

    def __init__(self, whole: Tensor, scale: Constant) -> None:
        super().__init__("mul", [whole, scale], FLOAT32)
        self.whole, self.scale = whole, scale


class Dequantized(Scaled):
    """Floats that remember the bytes, the one zero point and the one scale that they come from."""

    def __init__(self, levels: Tensor, zero_point: Tensor | None, scale: Constant) -> None:
        super().__init__(shifted(levels, zero_point), scale)
        self.levels, self.zero_point = as_stored(levels, zero_point)
        self._reads_alone = not levels.is_shared

    def moved(self, shape: Shape, move: Move) -> Tensor:
        return Dequantized(self.levels.moved(shape, move), self.zero_point, self.scale)

    @property
    def shortcut(self) -> Tensor | None:
        """`whole`, without going through bytes that nothing else needs."""
        levels = self.levels
        if self._reads_alone and not self.is_shared and isinstance(levels, Rounded):
            return levels.centred if levels.zero_point == known(self.zero_point) else None
        return None


def dequantize(levels: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    if levels.dtype.itemsize == 1 and isinstance(scale, Constant) and not scale.rank:
        return Dequantized(levels, zero_point, scale)
    return shifted(levels, zero_point) * scale
