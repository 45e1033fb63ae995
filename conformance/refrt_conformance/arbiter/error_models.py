"""The kinds of error that a sound kernel makes. `error_table` gives each operator one of them.

A model speaks in units: a type's rounding error, times a magnitude that is computed in float64 for each element. It
may allow an error in the results (`slack`), in the inputs (`disturbed`), or both.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from refrt.ops.kernel import Kernel
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt_conformance.arbiter.precision import Arithmetic, rounds, unit
from refrt_conformance.comparison import widened

Draw: TypeAlias = Callable[[tuple[int, ...]], Array]
"""Gives numbers between -1 and 1, in a shape."""

_SAMPLE = 256


@dataclass(frozen=True)
class Call:
    """One run of a node, by its float64 kernel."""

    kernel: Kernel
    inputs: Sequence[Value]
    arithmetic: Arithmetic

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self.kernel.attributes

    @property
    def x(self) -> Array:
        return widened(self.inputs[0])

    def position(self, *names: str) -> int | None:
        """Where the first of the inputs with these names stands, if the node gives it."""
        given = zip(self.kernel.operator.inputs, self.inputs, strict=False)
        return next((at for at, (formal, x) in enumerate(given) if formal.name in names and x is not None), None)

    def on_magnitudes(self, inputs: Sequence[Value] | None = None) -> Array:
        """The operator on the absolute values of its float inputs and factors."""
        kernel, factors = self.kernel, {name: abs(v) for name, v in self.attributes.items() if isinstance(v, float)}
        if any(factor != self.attributes[name] for name, factor in factors.items()):
            place = kernel.operator.domain, kernel.operator.name, kernel.signature.version
            kernel = Kernel(*place, {**self.attributes, **factors}, kernel.output_count, double=True)
        return np.abs(kernel(*(np.abs(x) if is_inexact(x) else x for x in inputs or self.inputs))[0])


Magnitude: TypeAlias = Callable[[Call, Array], Array]
"""From a call and the absolute value of its result."""
Length: TypeAlias = Callable[[Call, Array], float]
"""From a call and its result: how many terms go into one element."""


def is_inexact(value: Value) -> bool:
    return isinstance(value, np.ndarray) and rounds(value.dtype)


def typical(x: Array, axis: int | None = None) -> Array:
    """The mean magnitude, with what is not finite counted as 0."""
    size = np.abs(x)
    size = size if np.isfinite(size).all() else np.where(np.isfinite(size), size, 0)
    return np.asarray(size.mean(axis if x.ndim else None, keepdims=True) if x.size else 0.0)


class ErrorModel:
    multiplies = False
    """Whether the operator is built on a matrix product, which TF32 makes coarser."""
    probes: ClassVar[int] = 0
    """How many runs on disturbed inputs show what those can do."""

    def slack(self, call: Call, y: Array) -> Array | float:
        """How far each element of the float result `y` may be off, before it is rounded to its type."""
        return 0.0

    def disturbed(self, call: Call, draw: Draw) -> list[Value]:
        """Inputs that a sound kernel might as well have had."""
        return list(call.inputs)


@dataclass(frozen=True)
class Exact(ErrorModel):
    """It moves, selects or counts, and so must give the same values."""


@dataclass(frozen=True)
class Rounded(ErrorModel):
    """So many units of the result, or of another magnitude."""

    units: float
    of: Magnitude = lambda call, size: size

    def slack(self, call: Call, y: Array) -> Array:
        return call.arithmetic.error(self.units) * self.of(call, np.abs(y))


@dataclass(frozen=True)
class Summed(ErrorModel):
    """Units of the sum of the terms' magnitudes. Their number grows with the length of the sum."""

    length: Length
    multiplies: bool = False

    def slack(self, call: Call, y: Array) -> Array:
        count = self.length(call, y)
        growth = call.arithmetic.of_total(count, 0.0 if self.multiplies else _repeats(call.inputs[0]))
        return call.arithmetic.of_terms(count) * self.terms(call, y) + growth * np.abs(y)

    def terms(self, call: Call, y: Array) -> Array:
        return call.on_magnitudes()


def _repeats(x: Array) -> float:
    """The share of elements that equal the one before, zeros aside."""
    flat = x.reshape(-1)
    return np.count_nonzero((flat[1:] == flat[:-1]) & (flat[1:] != 0)) / max(flat.size, 1)


@dataclass(frozen=True)
class Convolved(Summed):
    """A sum that may be taken through a transform, as Winograd's is, and then errs relative to its neighbours.

    The neighbours count only with the magnitude of their channel's small elements. So a kernel may not let a no-data
    value spoil the pixels around it.
    """

    multiplies: bool = True

    def terms(self, call: Call, y: Array) -> Array:
        terms = call.on_magnitudes()
        if math.prod(call.inputs[1].shape[2:]) == 1 or call.arithmetic.is_narrow or not terms.size:
            return terms
        pixels = terms.reshape(*terms.shape[:2], -1)
        sample = pixels[..., :: (pixels.shape[-1] // _SAMPLE) | 1]
        sample = np.sort(np.where((sample > 0) & np.isfinite(sample), sample, np.inf))
        small = np.take_along_axis(sample, np.isfinite(sample).sum(-1, keepdims=True) // 10, -1)
        return np.asarray(2 * (pixels + np.where(np.isfinite(small), small, 0))).reshape(terms.shape)


@dataclass(frozen=True)
class Totalled(ErrorModel):
    """A function of a sum or a product that cannot cancel: units of a magnitude, and more for a long one."""

    length: Length
    of: Magnitude = lambda call, size: size

    def slack(self, call: Call, y: Array) -> Array:
        count, arithmetic = self.length(call, y), call.arithmetic
        size = np.abs(y)
        return arithmetic.error(16) * self.of(call, size) + arithmetic.of_total(count) * self.sensitivity(size)

    def sensitivity(self, size: Array) -> Array | float:
        """What a relative error of the total does to the result."""
        return size


@dataclass(frozen=True)
class Logarithmic(Totalled):
    """The logarithm of such a total."""

    def sensitivity(self, size: Array) -> float:
        return 1.0


@dataclass(frozen=True)
class Composite(ErrorModel):
    """A formula of many steps. It must give nearly the exact result for nearly its inputs.

    Each float input may be off by a quarter of the units, and the result by all of them, of itself and of `floor`
    times what is typical of its row.
    """

    units: float
    floor: float = 1 / 4
    multiplies: bool = False
    absolute: float = 0.0
    """A magnitude that every element has besides, as the result of a saturating function does."""
    coordinates: tuple[str, ...] = ()
    """Inputs that are added to numbers of the order of 1, and so err by units of that too."""
    probes: ClassVar[int] = 16

    def slack(self, call: Call, y: Array) -> Array:
        magnitude = np.abs(y) + self.floor * typical(y, -1) + self.absolute
        return np.asarray(call.arithmetic.error(self.units) * magnitude)

    def disturbed(self, call: Call, draw: Draw) -> list[Value]:
        error, shifted = call.arithmetic.error(self.units) / 4, call.position(*self.coordinates)
        inputs = [widened(x) * (1 + error * draw(x.shape)) if is_inexact(x) else x for x in call.inputs]
        if shifted is not None:
            inputs[shifted] = inputs[shifted] + error * draw(inputs[shifted].shape)
        if level := call.attributes.get("accuracy_level"):
            granted = _granted(call, level)
            if level == 4 and draw(()) > 1 / 2:  # Real rounding is not random: small activations all fall toward 0.
                levels = np.divide(inputs[0], 2 * granted, out=np.zeros(granted.shape), where=granted > 0)
                inputs[0], granted = 2 * granted * np.rint(levels), granted / 2
            inputs[0] = inputs[0] + granted * draw(inputs[0].shape)
        return [np.asarray(x) if isinstance(x, np.generic) else x for x in inputs]


def _granted(call: Call, level: int) -> Array:
    """How far `accuracy_level` lets a kernel move each activation: to float32, float16, bfloat16, or 8 bits a block."""
    size = np.abs(call.x)
    if level < 4 or not size.size:
        # The weights and the sum may be as narrow.
        return 4 * unit((dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16)[min(level, 3) - 1]) * size
    depth = size.shape[-1]
    block = call.attributes.get("block_size") or depth
    return np.asarray(np.maximum.reduceat(size, range(0, depth, block), -1).repeat(block, -1)[..., :depth] / 254)


@dataclass(frozen=True)
class Quantizing(ErrorModel):
    """It rounds a quotient to a level, and may fall either way where that lies within its error of a tie."""

    probes: ClassVar[int] = 2

    def slack(self, call: Call, y: Array) -> Array:
        return call.arithmetic.error(4) * np.abs(y)

    def disturbed(self, call: Call, draw: Draw) -> list[Value]:
        x, *rest = call.inputs
        if not (is_inexact(x) and x.size):
            return list(call.inputs)
        x = widened(x)
        steps = np.abs(widened(rest[0])) if rest else np.ptp(np.append(x, 0), keepdims=True) / 255
        if rest and (np.frexp(steps)[0] == 0.5).all():  # The quotient is exact, so the spec decides each tie.
            return list(call.inputs)
        # A kernel may add the zero point before it rounds.
        levels = 256.0 ** rest[1].itemsize if rest[1:] and rest[1] is not None else 256.0
        error = call.arithmetic.error(4) * np.abs(x) + 2 * levels * unit(dtypes.FLOAT32) * steps.min()
        return [np.asarray(x + error * draw(x.shape)), *rest]


@dataclass(frozen=True)
class Requantizing(ErrorModel):
    """It scales exact integers to new levels, and may fall either way within so many units of a tie."""

    units: float
    probes: ClassVar[int] = 2

    def slack(self, call: Call, y: Array) -> Array:
        return call.arithmetic.error(8) * np.abs(y)

    def disturbed(self, call: Call, draw: Draw) -> list[Value]:
        inputs, at = list(call.inputs), call.position("y_scale", "c_scale", "z_scale")
        if at is not None and is_inexact(inputs[at]):
            error = max(self.units * unit(dtypes.FLOAT32), 4 * call.arithmetic.total)
            inputs[at] = np.asarray(widened(inputs[at]) * (1 + error * draw(())))
        return inputs


@dataclass(frozen=True)
class Voting(ErrorModel):
    """Comparisons, which are exact, choose weights, which are summed."""

    units: float

    def slack(self, call: Call, y: Array) -> Array:
        named = (v for name, v in call.attributes.items() if "weights" in name or "base_values" in name)
        largest = max((float(np.abs(weights).max(initial=0)) for weights in named if weights is not None), default=0.0)
        is_transformed = call.attributes.get("post_transform") not in (0, "NONE")
        return call.arithmetic.error(self.units) * (np.abs(y) + max(largest, is_transformed))


@dataclass(frozen=True)
class Interpolated(ErrorModel):
    """A short sum, whose weights come from coordinates that are as inexact as they are large."""

    def slack(self, call: Call, y: Array) -> Array | float:
        x = call.x
        if call.attributes.get("mode") == "nearest" or not (x.size and y.size):
            return 0.0
        from scipy import ndimage

        reach = 5 if call.attributes.get("mode") == "cubic" else 3
        cropped = "crop" in call.attributes.get("coordinate_transformation_mode", "")
        window = [reach if cropped or old != new else 1 for old, new in zip(x.shape, y.shape, strict=True)]
        near = functools.partial(ndimage.maximum_filter, size=window, mode="nearest")
        longest = max((size for size, side in zip(x.shape, window, strict=True) if side > 1), default=max(x.shape))
        error = call.arithmetic.error(32) * near(np.where(np.isnan(x), np.inf, np.abs(x)))  # A weight of 0 spreads NaN.
        error += 2 * longest * call.arithmetic.wide_total * (near(x) + near(-x))
        spread = call.kernel(error, *call.inputs[1:])[0]
        return np.asarray(np.abs(spread) if spread.shape == y.shape and not cropped else error.max())
