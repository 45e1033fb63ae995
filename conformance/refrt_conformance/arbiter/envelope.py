"""The float64 result of a model on one set of feeds, and how far rounding can move each element from it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.errors import RefrtError
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt.values.dtypes import DType
from refrt_conformance.arbiter.noise import ExactStep, NoisyStep, Precision, tensor_types
from refrt_conformance.arbiter.open_questions import Question, question
from refrt_conformance.arbiter.program import Compute, Program, varying_values
from refrt_conformance.case import Feeds
from refrt_conformance.comparison import (
    StructureError,
    as_tensor,
    describe_wrong_elements,
    integer_distance,
    paired_tensors,
    widened,
)
from refrt_conformance.distance import gaps, l2_norm

MAX_LANES = 24
"""Disturbed runs before a difference counts as a fault. Each has even odds to cross a threshold that rounding can."""
_MARGIN = 4.0
_MAX_STRAY_SHARE, _POLE_FACTOR = 0.01, 16


@dataclass(frozen=True)
class _Deviation:
    """An output that rounding does not explain."""

    output: str
    structural: bool
    detail: str


class Envelope:
    def __init__(self, program: Program, feeds: Feeds, coarse: bool = False) -> None:
        self._program, self._feeds = program, feeds
        self.questions: dict[ir.Node, Question] = {}
        """The nodes of the main graph in which the spec leaves something open, on these feeds."""
        self._types: dict[ir.Value, DType] = {}
        self.literal = program.run(feeds, self._observe)
        self._precision = Precision(self._types, varying_values(program, through_shapes=False), coarse)
        try:
            exact = program.run(feeds, ExactStep(self._precision), double=True)
        except RefrtError:  # An index or a size that was computed in floats has come out otherwise.
            exact = self.literal
        self._outputs = [_Output(*parts) for parts in zip(program.output_names, self.literal, exact, strict=True)]
        self._lanes = 0

    def _observe(self, node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
        results = compute(*inputs)
        self._types.update(tensor_types(node, inputs, results))
        if found := question(node, self._program.kernel(node, False), inputs, results):
            self.questions.setdefault(self._program.owners[node], found)
        return results

    def deviations(self, outputs: Sequence[Any], lanes: int = MAX_LANES) -> list[_Deviation]:
        """What is wrong with a backend's outputs. Disturbed runs are added only while something is."""
        if len(outputs) != len(self._outputs):
            return [_Deviation("", True, f"there are {len(outputs)} outputs, expected {len(self._outputs)}")]
        while True:
            found = [d for output, got in zip(self._outputs, outputs, strict=True) if (d := output.deviation(got))]
            if not found or self._lanes >= lanes:
                return found
            self.widen(min(lanes, 2 * self._lanes + 1))

    def widen(self, lanes: int) -> None:
        for lane in range(self._lanes, lanes):
            self._lanes += 1
            try:
                results = self._program.run(self._feeds, NoisyStep(self._precision, lane), double=True)
            except RefrtError:  # The disturbance has left an operator's domain, so this lane says nothing.
                continue
            for output, result in zip(self._outputs, results, strict=True):
                output.include(result)

    def errors(self, outputs: Sequence[Any]) -> list[float | None]:
        """Each output's relative L2 distance from the float64 run, where the two can be compared."""
        return [output.error(got) for output, got in zip(self._outputs, outputs, strict=False)]

    def spreads(self) -> list[float]:
        """For each output, the relative L2 distance that is allowed. It is infinite if rounding decides the
        shape, or whether an element is finite.
        """
        return [output.spread() for output in self._outputs]

    def largest_allowance(self) -> float:
        allowed = [band.allowed() for output in self._outputs for band in output.bands]
        return max((float(np.max(x, where=np.isfinite(x), initial=0)) for x in allowed), default=0.0)


class _Output:
    """One output: a tensor, or the tensors within a sequence or a map."""

    def __init__(self, name: str, literal: Value, exact: Value) -> None:
        self._name, self._literal = name, literal
        self._shape_is_settled = _shapes(literal) == _shapes(exact)
        centers = _tensors(exact if self._shape_is_settled else literal)
        self.bands = [_Band(*pair) for pair in zip(_tensors(literal), centers, strict=True)]

    def include(self, value: Value) -> None:
        self._shape_is_settled &= _shapes(value) == _shapes(self._literal)
        if self._shape_is_settled:
            for band, tensor in zip(self.bands, _tensors(value), strict=True):
                band.include(tensor)

    def _pairs(self, got: Any) -> list[tuple["_Band", tuple[str, Array, Array]]]:
        return list(zip(self.bands, list(paired_tensors([got], [self._literal], [self._name])), strict=True))

    def deviation(self, got: Any) -> _Deviation | None:
        if not self._shape_is_settled:  # Rounding decides how many elements there are, as after NonZero.
            return None
        try:
            pairs = self._pairs(got)
        except StructureError as error:
            return _Deviation(self._name, True, str(error))
        for band, (place, tensor, literal) in pairs:
            if (wrong := band.outside(tensor)).any() and not band.may_stray(wrong):
                return _Deviation(self._name, False, f"{place}: {describe_wrong_elements(tensor, literal, wrong)}")
        return None

    def error(self, got: Any) -> float | None:
        try:
            return self._relative([band.distance(tensor) for band, (_, tensor, _) in self._pairs(got)])
        except StructureError:
            return None

    def spread(self) -> float:
        allowed = [band.allowed() for band in self.bands]
        return self._relative(allowed) if self._shape_is_settled else math.inf

    def _relative(self, distances: Sequence[Array]) -> float:
        error = math.hypot(*(l2_norm(x) for x in distances))
        size = math.hypot(*(l2_norm(band.magnitude) for band in self.bands))
        return error / size if size else error


class _Band:
    """One tensor: its float64 value, and the farthest that a sound run has strayed from each element."""

    def __init__(self, literal: Array, exact: Array) -> None:
        self._literal = literal
        self._is_float = literal.dtype in dtypes.FLOATS or literal.dtype.kind == "c"
        self._center = widened(exact) if self._is_float else exact
        numbers = np.ones(literal.shape) if literal.dtype == dtypes.STRING else widened(exact)
        self.magnitude = np.where(np.isfinite(numbers), np.abs(numbers), 0.0)
        self._reach = self.distance(literal)

    def distance(self, tensor: Array) -> Array:
        if self._literal.dtype in dtypes.INTEGERS:
            return integer_distance(tensor, self._center).astype(np.float64)
        return gaps(tensor, self._center) if self._is_float else np.asarray(tensor != self._center, np.float64)

    def include(self, tensor: Array) -> None:
        self._reach = np.maximum(self._reach, self.distance(tensor))

    def allowed(self) -> Array:
        reach = self._reach
        if self._is_float:
            # A few runs may happen to leave one element alone, so each also gets what is usual in its tensor.
            finite = reach[np.isfinite(reach)]
            reach = reach + (np.median(finite) if finite.size else 0.0)
            if self._literal.dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
                reach = reach + np.finfo(self._literal.dtype).eps * self.magnitude
        with np.errstate(over="ignore"):
            return np.asarray(_MARGIN * reach)

    def outside(self, tensor: Array) -> Array:
        return np.asarray(self.distance(tensor) > self.allowed())

    def may_stray(self, wrong: Array) -> bool:
        """Whether these few elements are ones for which a few runs cannot tell how far rounding may take them.

        That is so where rounding decides most of the tensor altogether, and next to a pole, as of a division.
        """
        if not self._is_float or wrong.mean() > _MAX_STRAY_SHARE:
            return False
        allowed = self.allowed()
        usual = np.median(allowed)
        near_pole = allowed > np.maximum(self.magnitude, _POLE_FACTOR * usual)
        return bool(usual > np.median(self.magnitude) > 0 or near_pole[wrong].all())


def _tensors(value: Value) -> Iterator[Array]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors(item)
    elif value is not None:
        yield as_tensor(np.float32(value) if type(value) is float else value)


def _shapes(value: Value) -> list[tuple[int, ...]]:
    return [tensor.shape for tensor in _tensors(value)]
