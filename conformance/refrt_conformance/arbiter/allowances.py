"""What one result of a node may be: floats within an interval, and anything else among some values."""

import functools

import numpy as np

from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt.values.dtypes import DType
from refrt_conformance.arbiter.precision import limits, unit
from refrt_conformance.comparison import identical, tensors_in, widened
from refrt_conformance.distance import distances, usual


class Levels:
    """Integers, truth values, text and containers: each element must be what one of the sound runs gives."""

    def __init__(self, literal: Value, exact: Value) -> None:
        self._sound = [[tensor] for tensor in tensors_in(literal)]
        if exact is not literal:
            self.include(exact)

    def include(self, result: Value) -> None:
        for sound, tensor in zip(self._sound, tensors_in(result), strict=False):
            sound += [tensor.astype(sound[0].dtype)] * (tensor.shape == sound[0].shape)

    accept = include

    def outside(self, got: Array, index: int) -> Array:
        """The wrong elements of the result's tensor of that index."""
        sound = self._sound[index]
        if len(sound) > 1 and got.dtype in dtypes.INTEGERS and got.itemsize <= 2:  # A fine scale has levels between.
            levels, own = np.stack(sound).astype(np.int32), got.astype(np.int32)
            return np.asarray((own < levels.min(0)) | (own > levels.max(0)))
        return np.asarray(~np.logical_or.reduce([identical(got, tensor) for tensor in sound]))

    def largest_allowance(self) -> float:
        integers = (sound for sound in self._sound if sound[0].dtype in dtypes.INTEGERS)
        return max((float(distances(x, sound[0]).max(initial=0)) for sound in integers for x in sound), default=0.0)


class Interval:
    """Floats: each element must lie within its radius of the float64 result."""

    def __init__(self, literal: Array, center: Array, slack: Array | float, stored: DType, mixes: bool) -> None:
        self.literal, self.center, self._stored, self._mixes = literal, center, stored, mixes
        self._slack = slack
        self._reach: Array | None = None

    @functools.cached_property
    def _last_rounding(self) -> Array | float:
        info = limits(self._stored)
        # Kernels flush what lies near the least normal number, but for float16, where such values are common.
        least = float(info.smallest_subnormal if self._stored == dtypes.FLOAT16 else 4 * info.smallest_normal)
        if self.center is self.literal and self._stored == self.literal.dtype:
            return least
        return np.asarray(least + (1 + 2**-10) * unit(self._stored) * np.abs(self.center))  # It may round twice.

    def include(self, result: Value) -> None:
        """Take in a result from disturbed inputs."""
        moved = distances(result, self.center)
        self._reach = moved if self._reach is None else np.maximum(self._reach, moved)
        self.__dict__.pop("allowed", None)

    def accept(self, result: Value) -> None:
        """Take in another sound result."""
        self._slack = self._slack + distances(result, self.center) * (1 + 4 * unit(self._stored))
        self.__dict__.pop("allowed", None)

    @functools.cached_property
    def allowed(self) -> Array:
        # A few probes may happen to leave one element alone, so each also gets what is usual in its tensor.
        probed = 0.0 if self._reach is None else 2 * self._reach + usual(self._reach)
        radius = np.nan_to_num(self._slack + probed + self._last_rounding, nan=np.inf, posinf=np.inf)
        return np.where(np.isfinite(self.center), radius, 0.0)

    def outside(self, got: Array) -> tuple[Array, float]:
        """The wrong elements, and the largest share of its bound that a right one has used."""
        if self.center is self.literal and np.array_equal(got, self.literal):
            return np.asarray(False), 0.0
        distance, rounding = distances(got, self.center), self._last_rounding
        wrong = np.asarray(distance > self.allowed)
        if wrong.any():
            wrong = wrong & ~self._beyond_the_range(widened(got), self.allowed)
        shares = np.asarray((distance - rounding) / (self.allowed - rounding))
        return wrong, float(np.max(shares, where=(distance > rounding) & (shares <= 1), initial=0))

    def excess(self, got: Array, wrong: Array) -> float:
        """How many times its bound the worst of the wrong elements is off."""
        return float(np.max(distances(got, self.center) / self.allowed, where=wrong, initial=1))

    def _beyond_the_range(self, got: Array, allowed: Array) -> Array:
        """Where the result overflows, or a sum has a term that is not finite, more than one answer is right."""
        largest, is_finite = float(limits(self._stored).max), np.isfinite(got)
        is_mixed_up = self._mixes & ~np.isfinite(self.center) & (np.isnan(got) | np.isnan(self.center))
        excused = ~is_finite & (identical(got, widened(self.literal)) | is_mixed_up)
        if got.dtype.kind == "c":
            return np.asarray(excused)
        saturates = (np.abs(got) == largest) & (self._stored != self.literal.dtype)
        overflows = (np.abs(self.center) + allowed > largest) & (np.sign(got) == np.sign(self.center))
        return np.asarray(excused | (overflows & (np.isinf(got) | saturates)))

    def largest_allowance(self) -> float:
        return float(np.max(self.allowed, where=np.isfinite(self.allowed), initial=0))
