"""Judges the outputs of a graph by how far disturbed runs move each element from its float64 value."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refrt.errors import RefrtError
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt_conformance.arbiter.bounds import EMPTY_BOUND
from refrt_conformance.arbiter.error_models import typical
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.noise import NoisyStep
from refrt_conformance.arbiter.precision import Standard, rounds, unit
from refrt_conformance.arbiter.ruling import Deviation, Ruling
from refrt_conformance.comparison import (
    StructureError,
    describe_wrong_elements,
    identical,
    kinds_in,
    paired_tensors,
    tensors_in,
    widened,
)
from refrt_conformance.distance import distances, l2_norm, usual

MAX_LANES = 24
"""Disturbed runs before a difference counts as a fault."""
_GENTLE_LANES = 16
"""Further ones for a graph that quantizes, which move few ties."""
_MARGIN = 4.0
_POLE_FACTOR, _CHAOTIC_SHARE = 16, 1 / 3
_VISIBLE_UNITS, _VISIBLE_NARROW_UNITS = 1024, 16
_MIN_FOR_A_MEDIAN = 64
_APART = 64
"""An element that moves so many times as far as is usual belongs to another part of its tensor."""


class Envelope:
    def __init__(self, run: LiteralRun, standard: Standard) -> None:
        self._run, self._standard, self._lanes = run, standard, 0
        units = [unit(standard.stored_as(dtype)) for dtype in set(run.types.values()) if rounds(dtype)]
        coarsest = max([*units, standard.arithmetic([dtypes.FLOAT64], multiplies=True).step])
        visible = coarsest * (_VISIBLE_NARROW_UNITS if coarsest > unit(dtypes.FLOAT32) else _VISIBLE_UNITS)
        parts = zip(run.program.output_names, run.outputs, run.exact, strict=True)
        self._outputs = [_Output(*part, visible) for part in parts]

    def rule(self, outputs: Sequence[Any], lanes: int = MAX_LANES) -> Ruling:
        """Disturbed runs are added only while something is wrong."""
        if lanes == MAX_LANES and any(node.op_type == "QuantizeLinear" for node in self._run.program.graph):
            lanes += _GENTLE_LANES
        with np.errstate(all="ignore"):
            while True:
                ruling = Ruling()
                for output, got in zip(self._outputs, outputs, strict=True):
                    output.rule(got, ruling)
                if not ruling.deviations or self._lanes >= lanes:
                    return ruling
                self.widen(min(lanes, self._lanes + max(self._lanes // 2, 1)))

    def widen(self, lanes: int) -> None:
        for lane in range(self._lanes, lanes):
            self._lanes += 1
            try:
                results = self._run.again(NoisyStep(self._run, self._standard, lane, gentle=lane >= MAX_LANES))
            except RefrtError:  # The disturbance has left an operator's domain, so this lane says nothing.
                continue
            with np.errstate(all="ignore"):
                for output, result in zip(self._outputs, results, strict=True):
                    output.include(result)

    def doubtful(self, outputs: Sequence[Any]) -> list[str]:
        """Of outputs without a deviation, those that rounding moves too far for their nearness to show anything."""
        undecided = self.rule(outputs).undecided
        while True:
            pairs = zip(self._outputs, outputs, strict=True)
            found = [output.name for output, got in pairs if output.name in undecided and not output.is_near(got)]
            if not found or self._lanes >= MAX_LANES:
                return found
            self.widen(min(2 * self._lanes + 2, MAX_LANES))

    def errors(self, outputs: Sequence[Any]) -> list[float | None]:
        """Each output's relative L2 distance from the float64 run, where the two can be compared."""
        return [output.error(got) for output, got in zip(self._outputs, outputs, strict=False)]

    def spreads(self) -> list[float]:
        """For each output, the relative L2 distance that is allowed. It is infinite if rounding decides the
        shape, or whether an element is finite.
        """
        return [output.spread() for output in self._outputs]

    def largest_allowance(self) -> float:
        self.widen(MAX_LANES)
        allowed = [band.allowed() for output in self._outputs for band in output.bands]
        return max((float(np.max(x, where=np.isfinite(x), initial=0)) for x in allowed), default=0.0)


class _Output:
    """One output: a tensor, or the tensors within a sequence or a map."""

    def __init__(self, name: str, literal: Value, exact: Value, visible: float) -> None:
        self.name, self._literal = name, literal
        self._shape_is_settled = _shapes(literal) == _shapes(exact)
        centers = tensors_in(exact if self._shape_is_settled else literal)
        self.bands = [_Band(*pair, visible) for pair in zip(tensors_in(literal), centers, strict=True)]

    def include(self, value: Value) -> None:
        if _shapes(value) != _shapes(self._literal):
            self._shape_is_settled = False
            return
        for band, tensor in zip(self.bands, tensors_in(value), strict=True):
            band.include(tensor)

    def _pairs(self, got: Any) -> list[tuple["_Band", tuple[str, Array, Array]]]:
        return list(zip(self.bands, list(paired_tensors([got], [self._literal], [self.name])), strict=True))

    def rule(self, got: Any, ruling: Ruling) -> None:
        is_undecided = False
        try:
            pairs = self._pairs(got)
        except StructureError as error:
            if self._shape_is_settled or kinds_in(got) - kinds_in(self._literal):
                ruling.deviations.append(Deviation(self.name, True, str(error)))
                return
            pairs, is_undecided = [], True  # Rounding decides how many elements there are, as after NonZero.
        for band, (place, tensor, literal) in pairs:
            wrong, is_visible = band.rule(tensor)
            if wrong.any() and self._shape_is_settled:
                detail = describe_wrong_elements(tensor, band.expected(literal), wrong)
                ruling.deviations.append(Deviation(self.name, False, f"{place}: {detail}"))
                return
            is_undecided |= is_visible or bool(wrong.any())
        if is_undecided:
            ruling.undecided.append(self.name)

    def is_near(self, got: Any) -> bool:
        """Whether it is about as near to the float64 run as disturbed runs are, and that is near."""
        error = self.error(got)
        if error is None or any(band.strays(tensor).any() for band, (_, tensor, _) in self._pairs(got)):
            return False
        return error <= min(2 * self._relative([band.largest_error for band in self.bands]), EMPTY_BOUND)

    def error(self, got: Any) -> float | None:
        try:
            return self._relative([l2_norm(band.distance(tensor)) for band, (_, tensor, _) in self._pairs(got)])
        except StructureError:
            return None

    def spread(self) -> float:
        return self._relative([l2_norm(band.allowed()) for band in self.bands]) if self._shape_is_settled else math.inf

    def _relative(self, norms: Sequence[float]) -> float:
        error, size = math.hypot(*norms), math.hypot(*(l2_norm(band.magnitude) for band in self.bands))
        return error / size if size else error


class _Band:
    """One tensor: its float64 value, and the farthest that a sound run has strayed from each element."""

    def __init__(self, literal: Array, exact: Array, visible: float) -> None:
        self._literal, self._is_float = literal, literal.dtype in dtypes.FLOATS or literal.dtype.kind == "c"
        self._center = widened(exact) if self._is_float else exact
        numbers = np.ones(literal.shape) if literal.dtype == dtypes.STRING else widened(exact)
        self.magnitude = np.where(np.isfinite(numbers), np.abs(numbers), 0.0)
        self._visible, self._is_quantized = visible, literal.dtype in dtypes.INTEGERS and literal.itemsize <= 2
        self._reach, self.largest_error, self._usual_error = np.zeros(literal.shape), 0.0, 0.0
        self._labels = [] if self._is_float or self._is_quantized else [exact]
        """What sound runs give, if the elements may be labels. One between two of those is not near to them."""
        self.include(literal)

    def distance(self, tensor: Array) -> Array:
        return distances(tensor, self._center)

    def expected(self, literal: Array) -> Array:
        return self._center.astype(literal.dtype)

    def include(self, tensor: Array) -> None:
        self._labels += [tensor] * bool(self._labels)
        distance = self.distance(tensor)
        self._reach = np.maximum(self._reach, distance)
        self.largest_error = max(self.largest_error, l2_norm(distance))
        self._usual_error = max(self._usual_error, usual(distance))

    def allowed(self) -> Array:
        with np.errstate(over="ignore"):
            reach = self._reach + (self._usual_reach() if self._is_float or self._is_quantized else 0.0)
            if self._literal.dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
                reach = reach + unit(self._literal.dtype) * self.magnitude
            return np.asarray(_MARGIN * reach)

    def _usual_reach(self) -> Array | float:
        """A few runs may happen to leave one element alone, so each also gets what is usual in its tensor.

        Most of a cache is only copied, which says nothing of its new rows. Those get what is usual among themselves,
        up to a few times their own reach.
        """
        overall = usual(self._reach)
        apart = self._reach > _APART * overall
        if not self._is_float or np.count_nonzero(apart) < _MIN_FOR_A_MEDIAN:
            return overall
        return np.where(apart, np.minimum(usual(self._reach[apart]), _MARGIN * self._reach), overall)

    def strays(self, tensor: Array) -> Array:
        if self._labels:
            return np.asarray(~np.logical_or.reduce([identical(tensor, labels) for labels in self._labels]))
        return np.asarray(self.distance(tensor) > self.allowed())

    def rule(self, tensor: Array) -> tuple[Array, bool]:
        """The wrong elements, and whether any other differs visibly."""
        distance, allowed = self.distance(tensor), self.allowed()
        outside = np.asarray(distance > allowed)
        # A level that is off by one is a tie, which the disturbed runs have settled.
        limit = (
            self._visible * (self.magnitude + typical(self.magnitude)) if self._is_float else int(self._is_quantized)
        )
        visible = distance > limit
        if visible.any():
            visible = visible & (distances(tensor, self._literal) > limit)
        if visible.size >= _MIN_FOR_A_MEDIAN and visible.mean() > 0.5 and usual(distance) > _MARGIN * self._usual_error:
            return np.asarray(visible), True  # Each element may be that far off, but not most of them.
        if outside.any() and (wrong := outside & ~self._unbounded(distance, allowed)).any():
            return np.asarray(wrong), True
        return np.asarray(False), bool(visible.any() or outside.any())

    def _unbounded(self, distance: Array, allowed: Array) -> Array:
        """The elements for which a few runs cannot tell how far rounding may take them.

        That is so next to a pole, as of a division. Where rounding decides most of a tensor, as it does a vocoder's
        waveform, any element may be as far off as another.
        """
        mean = typical(self.magnitude).item()
        ordinary = max(_POLE_FACTOR * usual(allowed), mean)
        near_pole = self._is_float & (allowed > np.maximum(self.magnitude, ordinary))
        is_numeric = self._is_float or self._is_quantized
        is_chaotic = is_numeric and (allowed > EMPTY_BOUND * np.maximum(self.magnitude, mean)).mean() > _CHAOTIC_SHARE
        return np.asarray(near_pole | (is_chaotic & (distance <= np.max(allowed, where=allowed < np.inf, initial=0))))


def _shapes(value: Value) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in tensors_in(value)]
