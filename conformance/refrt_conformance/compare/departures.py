"""Decides which values of a model's run depart from those that its source has computed."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt.values.dtypes import DType
from refrt_conformance.arbiter.envelope import Envelope
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.precision import Precision, Standard, rounds, unit
from refrt_conformance.compare.findings import LOSS
from refrt_conformance.compare.narrowing import coarseness, coarsest_type
from refrt_conformance.compare.nearness import Catalogue, Match, is_masked
from refrt_conformance.compare.spots import find_spot, flipped_choice, is_discrete
from refrt_conformance.comparison import identical, widened
from refrt_conformance.distance import distances, l2_norm, relative_error

_PRECISIONS = {
    dtypes.FLOAT32: Precision.FLOAT32,
    dtypes.FLOAT16: Precision.FLOAT16,
    dtypes.BFLOAT16: Precision.BFLOAT16,
}
_FAR, _VERY_FAR = 4, 1000


@dataclass(frozen=True)
class Verdict:
    error: float
    """The relative L2 distance of the model's value from the source's."""
    departure: str | None = None
    """A clause about the value that says how it departs, if it does."""
    remark: str | None = None
    """What the error hides of a value that does not depart."""


class Measure:
    """What the values of one run are held to.

    Args:
        source_types: The element types in which the source has given its inputs and results.
    """

    def __init__(
        self, run: LiteralRun, source_types: Iterable[DType], tolerance: float | None, standard: Standard
    ) -> None:
        self._run, self._given = run, tolerance
        source = max(filter(rounds, source_types), key=unit, default=dtypes.FLOAT32)
        model = coarsest_type(run) or source
        precisions = list(Precision)
        precision = max(standard.precision, _PRECISIONS.get(source, Precision.MODEL), key=precisions.index)
        self._standard = dataclasses.replace(standard, precision=precision).lenient
        self._is_narrower = coarseness(model) > max(unit(source), unit(dtypes.FLOAT32))
        self._is_coarse = precisions.index(precision) > precisions.index(Precision.FLOAT32)
        self.tolerance = LOSS if tolerance is None and self._is_narrower else tolerance
        """None if the judge decides."""

    def __str__(self) -> str:
        if self.tolerance is not None:
            return f"{self.tolerance:g}"
        return f"rounding to {self._standard.precision}" if self._is_coarse else "rounding"

    def verdicts(self, catalogue: Catalogue, matches: Mapping[str, Match]) -> dict[str, Verdict]:
        pairs = {name: self._pair(catalogue.tensors[match.value], match.array) for name, match in matches.items()}
        errors = {name: relative_error(*pair) for name, pair in pairs.items()}
        if self.tolerance is not None:
            wrong = {name for name, error in errors.items() if not error <= self.tolerance}
        else:
            wrong = self._beyond_rounding({n: m for n, m in matches.items() if errors[n]}, pairs, errors)
        return {name: self._verdict(name, *pairs[name], errors[name], name in wrong) for name in matches}

    def _pair(self, got: Array, expected: Array) -> tuple[Array, Array]:
        """The source's value takes the model's where only their types set them apart."""
        if got.dtype in dtypes.FLOATS and expected.dtype in dtypes.FLOATS:
            with np.errstate(all="ignore"):
                same = identical(got.astype(expected.dtype), expected) & (got.dtype != expected.dtype)
            expected = np.where(same, widened(got), widened(expected))
            if self._is_narrower:
                got, expected = (np.where(is_masked(got, expected), 0, side) for side in (got, expected))
        return got, expected

    def _beyond_rounding(
        self, matches: Mapping[str, Match], pairs: Mapping[str, tuple[Array, Array]], errors: Mapping[str, float]
    ) -> set[str]:
        if not matches:
            return set()
        program, feeds = self._run.program, self._run.feeds
        run = LiteralRun(
            program.showing({name: match.value for name, match in matches.items()}), feeds, self._run.draws
        )
        exact = dict(zip(matches, run.exact, strict=True))
        wrong = {name for name in matches if self._is_plainly_wrong(*pairs[name], exact[name], errors[name])}
        if rest := [name for name in matches if name not in wrong]:
            if wrong:
                run = LiteralRun(program.showing({name: matches[name].value for name in rest}), feeds, self._run.draws)
            with np.errstate(all="ignore"):
                expected = [pairs[name][1].astype(pairs[name][0].dtype) for name in rest]
            envelope = Envelope(run, self._standard)
            wrong |= {deviation.output for deviation in envelope.rule(expected).deviations}
            if far := {name for name in rest if name not in wrong and errors[name] > LOSS}:
                wrong |= far.intersection(envelope.doubtful(expected))
        return wrong

    def _is_plainly_wrong(self, got: Array, expected: Array, exact: Array, error: float) -> bool:
        """The judge would take long to say so, or would excuse it: rounding may have ruined the model's value."""
        if got.dtype == dtypes.STRING:
            return False
        if got.dtype not in dtypes.FLOATS:
            with np.errstate(all="ignore"):
                return bool((expected.astype(got.dtype) != expected).any())
        if error <= LOSS or exact.shape != got.shape:
            return False
        apart, ours, theirs = (l2_norm(distances(*pair)) for pair in ((got, expected), (got, exact), (expected, exact)))
        return self._is_coarse or apart == math.inf or apart > _FAR * theirs or apart > _VERY_FAR * ours

    def _verdict(self, name: str, got: Array, expected: Array, error: float, is_wrong: bool) -> Verdict:
        if is_wrong:
            return Verdict(error, f"is off by {error:.1e}, beyond {self}; {_worst_element(got, expected)}")
        if not error:
            return Verdict(error)
        is_judged = self.tolerance is None and not is_discrete(expected)
        if not is_judged and (spot := find_spot(got, expected, self.tolerance or LOSS)):
            clause = f"is near as a whole, but {spot.detail}"
            return Verdict(error, clause) if self._given is None and spot.is_glaring else Verdict(error, None, clause)
        flip = flipped_choice(name, got, expected)
        return Verdict(error, None, flip and f"is near, but {flip}")


def _worst_element(got: Array, expected: Array) -> str:
    index = np.unravel_index(int(np.argmax(distances(got, expected))), got.shape)
    shown = [f"{float(x[index]):.7g}" if x.dtype in dtypes.FLOATS else repr(x.item(index)) for x in (got, expected)]
    return f"at {[int(i) for i in index]} it is {shown[0]}, expected {shown[1]}"
