"""Runs two forms of a model on one set of feeds, and decides whether their outputs agree."""

import dataclasses
import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from refrt.errors import InvalidInputError, InvalidModelError, quoted
from refrt.values import dtypes
from refrt.values.arrays import Array, Value, describe
from refrt_conformance.arbiter.envelope import Envelope
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.overflow import find_overflow
from refrt_conformance.arbiter.precision import STRICT, Precision, Standard
from refrt_conformance.arbiter.program import Program
from refrt_conformance.arbiter.ruling import Deviation
from refrt_conformance.backends.base import Model, is_tflite
from refrt_conformance.case import EXACT, Feeds
from refrt_conformance.compare.findings import LOSS
from refrt_conformance.compare.interface import Interface
from refrt_conformance.compare.narrowing import narrowed_to
from refrt_conformance.compare.runs import exact_outputs
from refrt_conformance.compare.spots import find_spot, flipped_choice, is_blank, is_discrete
from refrt_conformance.comparison import mismatch, tensors_in
from refrt_conformance.distance import value_error

_BEYOND = "more than rounding sets the models apart in"
_NARROW_PRECISIONS = {dtypes.FLOAT32: Precision.FLOAT32, dtypes.BFLOAT16: Precision.BFLOAT16}


class Refusal(Exception):
    """The converted model does not run on feeds that the original takes."""


class Pair:
    """`tolerance` is the user's, and `standard` says what counts as rounding without one."""

    def __init__(self, original: Model, converted: Model, tolerance: float | None, standard: Standard) -> None:
        self.original, self.converted = Program(original), Program(converted)
        self.interface = Interface(original, converted)
        self.given, self.tolerance = tolerance, LOSS if tolerance is None else tolerance
        self.standard = dataclasses.replace(standard, coarse=is_tflite(original) or is_tflite(converted))


@dataclass(frozen=True)
class Problem:
    output: str
    message: str
    """A clause."""


class Outcome:
    """Raises a Refusal, or the original's RefrtError.

    Args:
        leeway: For feeds that are made up: the error that they may show even if it exceeds the tolerance.
    """

    def __init__(self, pair: Pair, feeds: Feeds, leeway: float | None = None) -> None:
        self._pair, self._leeway = pair, leeway
        self.before = LiteralRun(pair.original, pair.interface.own_feeds(feeds))
        try:
            self.after = LiteralRun(pair.converted, pair.interface.converted_feeds(feeds), self.before.draws)
        except (InvalidInputError, InvalidModelError) as error:
            raise Refusal(str(error)) from error
        self.narrow_type = narrowed_to(self.before, self.after)
        self.is_held_to_rounding = pair.given is None and self.narrow_type is None
        self._got = pair.interface.original_outputs(self.before.outputs, self.after.outputs)
        self._literal = dict(zip(pair.original.output_names, self.before.outputs, strict=True))
        self.exact = dict(zip(pair.original.output_names, exact_outputs(self.before), strict=True))
        self.errors = {name: value_error(got, self.exact[name]) for name, got in self._got.items()}
        self.blank = [name for name in self._got if all(map(is_blank, tensors_in(self.exact[name])))]
        """The outputs that show nothing, since the original's are empty or NaN throughout."""
        self.notes: list[str] = []
        overflow = find_overflow(self.after, STRICT)
        self.overflow = overflow if overflow and not find_overflow(self.before, STRICT) else None
        self.problems = [problem for name in self._got for problem in self._examine(name)]

    @property
    def agrees(self) -> bool:
        return not self.problems and self.overflow is None

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0.0)

    def _examine(self, name: str) -> Iterator[Problem]:
        got, exact, error = self._got[name], self.exact[name], self.errors[name]
        subject, limit = f"the output {quoted(name)}", max(self._pair.tolerance, self._leeway or 0.0)
        if self._pair.given is None and mismatch([got], [self._literal[name]], EXACT) is None:
            return
        if self.is_held_to_rounding:
            deviations, doubtful = self._rounding
            if name in deviations:
                yield Problem(name, f"{'the' if deviations[name].structural else _BEYOND} {deviations[name].detail}")
                return
            if name not in doubtful:
                self._note_flips(name)
                return
            self.notes.append(f"rounding decides too much of {subject}, so it is only held to {limit:g}")
        tensors = list(zip(tensors_in(got), tensors_in(exact), strict=False))
        if error <= limit:
            yield from self._spots(name, tensors, limit)
        elif any(a.shape != b.shape for a, b in tensors):
            yield Problem(name, f"{subject} is {describe(got)}, expected {describe(self._literal[name])}")
        elif self._leeway is not None and all(is_discrete(b) for _, b in tensors) and self._is_narrow_rounding(name):
            yield from self._spots(name, tensors, limit)  # Made-up feeds have hit a tie.
        else:
            labels = [spot.detail for a, b in tensors if is_discrete(b) and (spot := find_spot(a, b, limit))]
            yield Problem(name, ": ".join([f"{subject} is off by {error:.1e}, beyond {limit:g}", *labels[:1]]))

    def _spots(self, name: str, tensors: list[tuple[Array, Array]], limit: float) -> Iterator[Problem]:
        """A tolerance that the user has given decides alone, so then they are only said."""
        for spot in filter(None, (find_spot(a, b, limit) for a, b in tensors)):
            message = f"the output {quoted(name)} is near as a whole, but {spot.detail}"
            if self._pair.given is None and (spot.is_glaring or not self._is_narrow_rounding(name)):
                yield Problem(name, message)
            else:
                self.notes.append(message)
            return
        self._note_flips(name)

    def _note_flips(self, name: str) -> None:
        got, exact = self._got[name], self.exact[name]
        if isinstance(got, np.ndarray) and isinstance(exact, np.ndarray) and got.shape == exact.shape:
            spot = find_spot(got, exact, self._pair.tolerance) if is_discrete(exact) else None
            if detail := spot.detail if spot else flipped_choice(name, got, exact):
                self.notes.append(f"in the output {quoted(name)}, {detail}")

    @property
    def _complete(self) -> list[Value]:
        return [self._got.get(name, self._literal[name]) for name in self._pair.original.output_names]

    @functools.cached_property
    def _rounding(self) -> tuple[dict[str, Deviation], list[str]]:
        """What rounding does not explain, by output, and the outputs of which that cannot be told."""
        envelope = Envelope(self.before, self._pair.standard)
        deviations = {each.output: each for each in envelope.rule(self._complete).deviations}
        return deviations, [] if deviations else envelope.doubtful(self._complete)

    @functools.cached_property
    def _beyond_narrow_rounding(self) -> list[str]:
        precision = _NARROW_PRECISIONS.get(self.narrow_type or dtypes.FLOAT32, Precision.FLOAT16)
        envelope = Envelope(self.before, dataclasses.replace(self._pair.standard, precision=precision))
        return [each.output for each in envelope.rule(self._complete).deviations]

    def _is_narrow_rounding(self, name: str) -> bool:
        """Whether rounding to the narrow type explains an output, as it does a label that flips at a tie."""
        return name not in self._beyond_narrow_rounding
