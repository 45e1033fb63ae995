"""Leads a conversion: searches on few checks, verifies on all, and searches again with any that the result misses."""

import functools
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import onnx_ir as ir

from refrt.errors import InvalidInputError, UnsupportedError
from refrt.model.source import ModelLike
from refrt.passes.precision import is_matrix
from refrt_conformance.case import Feeds
from refrt_conformance.compare.findings import LOSS
from refrt_conformance.convert import search
from refrt_conformance.convert.checks import Candidate, DataSet, Measurement, Way
from refrt_conformance.convert.float16 import Float16
from refrt_conformance.convert.guards import Reason
from refrt_conformance.convert.int8 import Int8
from refrt_conformance.convert.original import Original
from refrt_conformance.convert.sensitivity import sensitivities
from refrt_conformance.convert.survey import Survey
from refrt_conformance.convert.target import Target

NarrowType: TypeAlias = Literal["float16", "int8"]
Progress: TypeAlias = Callable[[str, int, int], None]

_MARGIN = 0.9
"""A search stops where its data just allows, so it aims lower, for the sake of other data."""
_HELD_OUT = 4  # One data set in so many.
_COST_OF_ALL_NODES = 0.05
"""Keeping a node costs its share of the multiplications, and an equal part of this."""
# Ranking and pruning each get a budget of work, not of time, so that a slow machine searches as well as a fast one.
_RANKING_WORK, _MIN_RANKING_RUNS = 1e10, 12
_PRUNING_WORK, _MIN_PRUNING_TRIALS = 6e9, 8
_MAX_RUNS = 400


class KeptNode(NamedTuple):
    name: str
    operator: str
    reason: Reason


@dataclass(frozen=True)
class Conversion:
    """The model that meets the tolerance, or else the one that came nearest. Errors are relative L2 distances."""

    model: ir.Model
    tolerance: float
    is_met: bool
    outputs: dict[str, float]
    """The largest error of each in a literal run, over all data sets."""
    errors: list[float]
    """Of each data set."""
    original_error: float
    """That of the original itself in float32, which no conversion undoes."""
    held_out: list[int]
    """The data sets that had no part in the search."""
    joined: list[int]
    """Those that were held out until a result missed the tolerance on them."""
    onnxruntime_error: float | None
    """None if it is not installed, or does not get the original right."""
    kept: list[KeptNode]
    candidates: int
    """How many nodes could have been narrow."""
    narrow_share: float | None
    """Of the multiplications in matrix products and convolutions, if there are any."""
    defaults: list[str]
    """The weights that stay in float32 because they are also inputs."""
    trials: int

    @property
    def error(self) -> float:
        return max(self.errors)

    @property
    def held_out_error(self) -> float | None:
        return max((self.errors[number] for number in self.held_out), default=None)


class Advice(NamedTuple):
    nodes: list[str]
    error: float
    """What is left with those nodes in float32. It exceeds the tolerance if no choice of nodes helps."""


def convert(
    model: ModelLike,
    data_sets: Sequence[Feeds],
    to: NarrowType,
    tolerance: float | None,
    progress: Progress | None = None,
) -> Conversion:
    """The last quarter of several data sets is held out of the search. `tolerance` is as for `compare`."""
    original = Original(model, {name for feeds in data_sets for name in feeds})
    with tempfile.TemporaryDirectory(prefix="refrt-convert-") as folder:
        target = Float16(original) if to == "float16" else Int8(original, Path(folder), tuned=True)
        if not target.candidates:
            raise UnsupportedError(
                f"no node of the model can be changed from float32 to {to}.\n"
                "It is narrow already, or its operators have no such form."
            )
        held_out = math.ceil(len(data_sets) / _HELD_OUT) if len(data_sets) > 1 else 0
        job = _Job(original, target, data_sets, held_out, tolerance, Path(folder), progress)
        return job.report(job.solve())


def nodes_to_keep(model: ModelLike, data_sets: Sequence[Feeds], to: NarrowType, tolerance: float | None) -> Advice:
    """For `node_block_list` of onnxruntime's float16 converter, or `nodes_to_exclude` of `quantize_static` as it comes.

    For int8, it raises a ProviderError if onnxruntime is missing or cannot quantize the model.
    """
    original = Original(model, {name for feeds in data_sets for name in feeds})
    with tempfile.TemporaryDirectory(prefix="refrt-convert-") as folder:
        target = Float16(original) if to == "float16" else Int8(original, Path(folder), tuned=False)
        job = _Job(original, target, data_sets, 0, tolerance, Path(folder), None)
        kept = job.solve()
        nodes = target.block_list(kept)
        return Advice(nodes, job.error(frozenset(nodes).intersection(target.candidates), job.literal_checks))


class _Check(NamedTuple):
    data_set: int
    way: Way


class _Job:
    def __init__(
        self,
        original: Original,
        target: Target,
        data_sets: Sequence[Feeds],
        held_out: int,
        tolerance: float | None,
        folder: Path,
        progress: Progress | None,
    ) -> None:
        if not data_sets:
            raise InvalidInputError("a conversion cannot be verified without a data set.")
        self._original, self._target, self._folder = original, target, folder
        self._tolerance = LOSS if tolerance is None else tolerance
        self._progress = progress or (lambda stage, done, total: None)
        self._progress("Running the original", 0, 1)
        self._data = [DataSet(original.program, feeds, tolerance is None) for feeds in data_sets]
        self.literal_checks = [_Check(number, Way.LITERAL) for number in range(len(data_sets))]
        self._held_out, self._joined = list(range(len(data_sets) - held_out, len(data_sets))), list[int]()
        self._survey, self._forced = Survey(), dict[str, Reason]()
        self._measured: dict[frozenset[str], dict[_Check, Measurement]] = {}
        self._latest: tuple[frozenset[str], Candidate] | None = None
        self._harm: dict[int, dict[str, float]] = {}
        self._trials = 0

    def solve(self) -> frozenset[str]:
        """The nodes to keep. They pass every check, unless even keeping all does not."""
        active: list[_Check] = []
        kept = self._prepare()
        while missed := self._worst_miss(kept):
            if missed.data_set in self._held_out:
                self._held_out.remove(missed.data_set)
                self._joined.append(missed.data_set)
                kept = self._prepare()
            elif missed in active and len(kept) == len(self._target.candidates):
                break
            else:
                active = [*dict.fromkeys([missed, *active])]
                kept = self._search(active, kept)
        return kept

    def _prepare(self) -> frozenset[str]:
        for number, data in enumerate(self._data):
            if number not in self._held_out:
                self._survey.add(data.run)
        reasons = self._target.prepare(self._survey)
        reasons |= {name: Reason.UNTESTED for name in self._original.nodes if name not in self._survey.largest}
        self._forced = {name: reasons[name] for name in self._target.candidates if name in reasons}
        self._measured, self._harm, self._latest = (
            {},
            {},
            None,
        )  # A new calibration gives other models.
        return frozenset(self._forced)

    def _worst_miss(self, kept: frozenset[str]) -> _Check | None:
        """Held-out data sets are asked last, so that they stay out of all that the others can teach."""
        searched = [number for number in range(len(self._data)) if number not in self._held_out]
        for numbers in (searched, self._held_out):
            for way in self._ways:
                errors = {}
                for done, number in enumerate(numbers):
                    self._progress("Verifying", done, len(numbers))
                    errors[_Check(number, way)] = self._measure(kept, _Check(number, way)).rating
                if max(errors.values(), default=0.0) > self._tolerance:
                    return max(errors, key=errors.__getitem__)
        return None

    @functools.cached_property
    def _ways(self) -> list[Way]:
        """onnxruntime has a say if it is there and gets the original right."""
        unchanged = Candidate(self._original.copy(), self._target.is_narrow, self._folder / "original.onnx")
        is_able = all(unchanged.measure(data, Way.ONNXRUNTIME).error <= self._tolerance for data in self._data)
        return [way for way in Way if is_able or way is not Way.ONNXRUNTIME]

    def _search(self, checks: Sequence[_Check], start: frozenset[str]) -> frozenset[str]:
        """Adds to what earlier checks have needed. If that leaves nothing narrow, it starts anew without a margin."""
        kept = self._extended(start, checks, _MARGIN * self._tolerance)
        return kept if self._is_worthwhile(kept) else self._extended(frozenset(self._forced), checks, self._tolerance)

    def _extended(self, start: frozenset[str], checks: Sequence[_Check], goal: float) -> frozenset[str]:
        free = [name for name in self._target.candidates if name not in start]
        total = self._survey.multiplications.total() or 1
        costs = {name: self._survey.multiplications[name] / total + _COST_OF_ALL_NODES / len(free) for name in free}
        harm = [self._sensitivities(number) for number in dict.fromkeys(check.data_set for check in checks)]
        ranked = sorted(free, key=lambda name: -(max(h[name] for h in harm) ** 2) / costs[name])  # Squares add up.
        trials = self._affordable(_PRUNING_WORK / self._target.overhead / len(checks), _MIN_PRUNING_TRIALS)
        expected = self._trials + 2 * len(free).bit_length() + trials

        def suffices(added: frozenset[str]) -> bool:
            self._progress("Searching", min(self._trials, expected), expected)
            return all(self._measure(start | added, check).rating <= goal for check in checks)

        added = search.shortest_prefix(ranked, suffices)
        if suffices(added):
            added = search.pruned([name for name in free if name in added], costs, suffices, trials)
        return start | added

    def _sensitivities(self, data_set: int) -> dict[str, float]:
        if data_set not in self._harm:
            self._progress("Ranking the nodes", 0, 1)
            nodes = [self._original.nodes[name] for name in self._target.candidates if name not in self._forced]
            runs = self._affordable(_RANKING_WORK / (1 + len(self._harm)), _MIN_RANKING_RUNS)
            self._harm[data_set] = sensitivities(self._data[data_set], nodes, self._target.rounded, runs)
        return self._harm[data_set]

    def _affordable(self, work: float, least: int) -> int:
        return min(max(int(work / self._survey.work), least), _MAX_RUNS)

    def _is_worthwhile(self, kept: frozenset[str]) -> bool:
        """Something must be narrow; in int8 a product, since other nodes only get slower between float ones."""
        narrow = [name for name in self._target.candidates if name not in kept]
        work = self._survey.multiplications
        return any(work[name] for name in narrow) if isinstance(self._target, Int8) and work.total() else bool(narrow)

    def _candidate(self, kept: frozenset[str]) -> Candidate:
        if self._latest is None or self._latest[0] != kept:
            self._latest = None  # Two models may not fit in memory.
            model = self._target.convert(kept)
            self._latest = kept, Candidate(model, self._target.is_narrow, self._folder / "candidate.onnx")
        return self._latest[1]

    def _measure(self, kept: frozenset[str], check: _Check) -> Measurement:
        self._trials += kept not in self._measured
        known = self._measured.setdefault(kept, {})
        if check not in known:
            known[check] = self._candidate(kept).measure(self._data[check.data_set], check.way)
        return known[check]

    def error(self, kept: frozenset[str], checks: Sequence[_Check]) -> float:
        return max(self._measure(kept, check).error for check in checks)

    def _nearest(self, kept: frozenset[str]) -> frozenset[str]:
        """Of the models that were tried and are worth having, the one with the least error."""
        tried = {
            other: max((m.rating, m.error) for m in known.values()) for other, known in self._measured.items() if known
        }
        return min(filter(self._is_worthwhile, tried), key=tried.__getitem__, default=kept)

    def _is_success(self, kept: frozenset[str]) -> bool:
        return self._is_worthwhile(kept) and self._worst_miss(kept) is None

    def report(self, kept: frozenset[str]) -> Conversion:
        kept = kept if self._is_success(kept) else self._nearest(kept)
        is_met = self._is_success(kept)
        measured = [self._measure(kept, check) for check in self.literal_checks]
        in_peer = [_Check(number, Way.ONNXRUNTIME) for number in range(len(self._data))]
        total, nodes = sum(m.multiplications for m in measured), self._original.nodes
        return Conversion(
            model=self._candidate(kept).model,
            tolerance=self._tolerance,
            is_met=is_met,
            outputs={name: max(m.errors[name] for m in measured) for name in measured[0].errors},
            errors=[m.error for m in measured],
            original_error=max(max(data.errors(data.run.outputs).values()) for data in self._data),
            held_out=self._held_out,
            joined=self._joined,
            onnxruntime_error=self.error(kept, in_peer) if Way.ONNXRUNTIME in self._ways else None,
            kept=[
                KeptNode(name, node.op_type, self._forced.get(name, Reason.ERROR))
                for name, node in nodes.items()
                if name in kept
            ],
            candidates=len(self._target.candidates),
            narrow_share=sum(m.narrow_multiplications for m in measured) / total if total else None,
            defaults=[str(value.name) for value in self._original.program.graph.inputs if is_matrix(value)],
            trials=self._trials,
        )
