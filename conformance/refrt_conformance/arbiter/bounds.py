"""Judges one node on known inputs, against the bound that its error model gives each element."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from refrt.errors import RefrtError
from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.arrays import Array, Value
from refrt.values.dtypes import DType
from refrt_conformance.arbiter.allowances import Interval, Levels
from refrt_conformance.arbiter.error_models import Call, Composite, Exact, Rounded, Summed, Totalled, Voting, is_inexact
from refrt_conformance.arbiter.error_table import WITH_FLOAT32_CONSTANTS, error_model
from refrt_conformance.arbiter.precision import HALF_TYPES, Arithmetic, Standard, rounds
from refrt_conformance.arbiter.program import Program, as_lists, read
from refrt_conformance.arbiter.ruling import Deviation, Ruling
from refrt_conformance.comparison import (
    StructureError,
    describe_wrong_elements,
    identical,
    kinds_in,
    paired_tensors,
    widened,
)
from refrt_conformance.distance import distances, relative_error

Results: TypeAlias = Sequence[tuple[ir.Value, Any]]
"""Some of a node's outputs, each with what a backend gave for it."""

EMPTY_BOUND = 0.25
"""A relative error so large that to be allowed it shows nothing."""
_ASKING = ("precision", "softmax_precision", "stash_type")
_MIN_TO_CORRELATE = 64


def arithmetic_of(node: ir.Node, attributes: Mapping[str, Any], types: Iterable[DType], held: Standard) -> Arithmetic:
    """A type that the node asks to be computed in counts as one of its own."""
    asked = [dtypes.from_code(code) for name in _ASKING if (code := attributes.get(name))]
    asked += [dtypes.FLOAT32] * (node.op_type in WITH_FLOAT32_CONSTANTS)
    held = held if HALF_TYPES.isdisjoint(asked) else held.lenient
    return held.arithmetic([*types, *asked], error_model(node).multiplies)


class NodeBounds:
    def __init__(self, program: Program, node: ir.Node, values: Mapping[ir.Value, Value], standard: Standard) -> None:
        """`values` holds the node's inputs and results from a literal run."""
        inputs, literal = ([read(value, values) for value in side] for side in (node.inputs, node.outputs))
        self._node, self._model, self._standard = node, error_model(node), standard
        self._literal = [self._in_order(as_lists(value)) for value in literal]
        self._other_shapes: list[list[Value]] = []
        """Sound results that have other shapes than the literal ones."""
        self._probes, self._random = 0, np.random.default_rng(0)
        kernel, types = program.kernel(node, True), [x.dtype for x in (*inputs, *literal) if isinstance(x, np.ndarray)]
        self._call = Call(kernel, inputs, arithmetic_of(node, kernel.attributes, types, standard))
        is_exact = isinstance(self._model, Exact) or not any(map(rounds, types))
        self._max_probes = 0 if is_exact else self._model.probes
        with np.errstate(all="ignore"):
            exact = None if is_exact else self._computed(inputs)
            pairs = zip(self._literal, exact or self._literal, strict=True)
            self._bounds = [self._bound(y, center, is_exact) for y, center in pairs]
            self._accept_coarser_inputs(inputs)

    def _in_order(self, result: Value) -> Value:
        """TopK may give its results in any order, if it is asked not to sort them."""
        given = graphs.attributes(self._node) if self._node.op_type == "TopK" else {}
        if given.get("sorted", 1) or not np.ndim(result):
            return result
        return np.sort(result, given.get("axis", -1) % np.ndim(result))

    def _accept_coarser_inputs(self, inputs: Sequence[Value]) -> None:
        stored = [self._standard.stored(x, getattr(x, "dtype", None), saturate=True) for x in inputs]
        if any(a is not b for a, b in zip(stored, inputs, strict=True)) and (results := self._computed(stored)):
            for bound, result in zip(self._bounds, results, strict=True):
                bound.accept(result)

    def _computed(self, inputs: Sequence[Value]) -> list[Value] | None:
        try:
            results = [as_lists(y) for y in self._call.kernel(*inputs)]
        except RefrtError:  # These inputs have left the operator's domain.
            return None
        if [getattr(y, "shape", 0) for y in results] == [getattr(y, "shape", 0) for y in self._literal]:
            return results
        pairs = zip(results, self._literal, strict=True)
        self._other_shapes.append([y.astype(like.dtype) if is_inexact(y) else y for y, like in pairs])
        return None

    def _bound(self, literal: Value, exact: Value, is_exact: bool) -> Interval | Levels:
        if not is_inexact(literal):
            return Levels(literal, exact)
        stored = self._standard.stored_as(literal.dtype)
        if is_exact and stored == literal.dtype:
            return Interval(literal, literal, 0.0, stored, mixes=False)
        center = widened(exact)
        slack = 0.0 if is_exact else self._model.slack(self._call, center)
        return Interval(
            literal, center, slack, stored, mixes=not (is_exact or isinstance(self._model, Rounded | Totalled))
        )

    def rule(self, results: Results, leeway: Array | None = None) -> Ruling:
        """Probes are added only while something is wrong."""
        with np.errstate(all="ignore"):
            while self._needs_a_probe(ruling := self._rule(results, leeway)):
                self._probe()
        if ruling.deviations and any(_is_among(results, other) for other in self._other_shapes):
            return Ruling()
        return ruling

    def rule_kinds(self, results: Results) -> Ruling:
        """For results whose values and sizes the spec leaves open. Their types and ranks it does not."""
        wrong = [(value, y) for value, y in results if kinds_in(y) != kinds_in(self._literal[value.index() or 0])]
        return self.rule(wrong)

    def _needs_a_probe(self, ruling: Ruling) -> bool:
        """A share near 1 would overstate how close the node came, while its bound is still growing."""
        is_close = ruling.share > 1 / 2 and self._probes < 2
        return bool(ruling.deviations or is_close) and self._probes < self._max_probes

    def _probe(self) -> None:
        def draw(shape: tuple[int, ...]) -> Array:
            if self._model.probes == 2:  # The result is monotonic, so the two ends suffice.
                return np.asarray(-1.0 if self._probes else 1.0)
            return np.asarray(self._random.integers(0, 2, shape, np.int8) * 2.0 - 1)

        results = self._computed(self._model.disturbed(self._call, draw)) or ()
        for bound, result in zip(self._bounds, results, strict=False):
            bound.include(result)
        self._probes += 1

    def _rule(self, results: Results, leeway: Array | None) -> Ruling:
        ruling = Ruling()
        for value, result in results:
            position = self._node.outputs.index(value)
            name, bound = str(value.name), self._bounds[position]
            try:
                tensors = list(paired_tensors([self._in_order(result)], [self._literal[position]], [name]))
            except StructureError as error:
                ruling.deviations.append(Deviation(name, True, str(error)))
                continue
            for index, (place, got, literal) in enumerate(tensors):
                wrong, share = bound.outside(got) if isinstance(bound, Interval) else (bound.outside(got, index), 0.0)
                if wrong.any():
                    wrong = wrong & ~self._excused(position, got, literal, leeway)
                if wrong.any():
                    ruling.deviations.append(_deviation(name, place, got, literal, wrong, bound))
                elif isinstance(bound, Interval) and share:
                    ruling.share = max(ruling.share, share)
                    self._weigh(ruling, name, place, got, bound)
        return ruling

    def _weigh(self, ruling: Ruling, name: str, place: str, got: Array, bound: Interval) -> None:
        """What a bound on each element cannot tell."""
        if isinstance(self._model, Composite) and self._probes:
            if min(relative_error(got, sound) for sound in (bound.center, bound.literal)) > EMPTY_BOUND:
                ruling.undecided.append(name)
        elif isinstance(self._model, Summed | Totalled) and self._call.arithmetic.is_narrow:
            # All elements of a Softmax's row share the error of its one sum.
            slope, units = _bias(got, bound.center), 4 if isinstance(self._model, Summed) else 16
            if abs(slope) > units * self._call.arithmetic.step:
                detail = f"{place}: it is {1 + slope:.4g} times what it should be"
                ruling.deviations.append(Deviation(name, False, detail))

    def _excused(self, position: int, got: Array, literal: Array, leeway: Array | None) -> Array:
        if position == 0 and leeway is not None:
            return np.asarray(distances(got, literal) <= leeway)
        return np.asarray(position == 0 and self._tied_rows(got.shape))

    def _tied_rows(self, shape: tuple[int, ...]) -> Array | bool:
        """A forest's label may be either of two classes whose scores lie within their bounds of each other."""
        scores = self._bounds[-1]
        if not isinstance(self._model, Voting) or len(self._bounds) != 2 or not isinstance(scores, Interval):
            return False
        if scores.center.shape[:-1] != shape or scores.center.shape[-1] < 2:
            return False
        second, best = np.moveaxis(np.sort(scores.center)[..., -2:], -1, 0)
        return np.asarray(best - second <= 2 * np.max(scores.allowed, -1))

    def largest_allowance(self) -> float:
        with np.errstate(all="ignore"):
            while self._probes < self._max_probes:
                self._probe()
        return max((bound.largest_allowance() for bound in self._bounds), default=0.0)


def _deviation(name: str, place: str, got: Array, literal: Array, wrong: Array, bound: Interval | Levels) -> Deviation:
    if isinstance(bound, Levels):
        return Deviation(name, False, f"{place}: {describe_wrong_elements(got, literal, wrong)}", np.inf)
    detail = describe_wrong_elements(got, bound.center.astype(literal.dtype), wrong)
    return Deviation(name, False, f"{place}: {detail}", bound.excess(got, wrong))


def _is_among(results: Results, sound: Sequence[Value]) -> bool:
    try:
        pairs = list(paired_tensors([y for _, y in results], [sound[value.index() or 0] for value, _ in results]))
    except StructureError:
        return False
    return all(identical(got, due).all() for _, got, due in pairs)


def _bias(got: Array, exact: Array) -> float:
    """The factor by which the errors follow the result, if that explains most of them. Rounding errors do not."""
    finite = np.isfinite(got) & np.isfinite(exact)
    y, errors = exact[finite], (widened(got) - exact)[finite]
    if y.size < _MIN_TO_CORRELATE or not np.corrcoef(y, errors)[0, 1] ** 2 > 0.5:
        return 0.0
    return float(y @ errors / (y @ y))
