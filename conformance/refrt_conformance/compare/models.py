"""Compares two forms of a model: interfaces, outputs on each data set and at other sizes, and their nodes."""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from refrt.errors import InvalidInputError, LimitError, RefrtError, listed, printable, quoted
from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.dtypes import DType
from refrt_conformance import axes
from refrt_conformance.arbiter.precision import STRICT, Standard
from refrt_conformance.arbiter.program import Program
from refrt_conformance.backends.base import Model
from refrt_conformance.case import Feeds
from refrt_conformance.compare.findings import Finding, Kind, check_tolerance
from refrt_conformance.compare.losses import Losses, NodeError, NonFinite, straying_node
from refrt_conformance.compare.outcomes import Outcome, Pair, Refusal
from refrt_conformance.convert.conversion import nodes_to_keep
from refrt_conformance.results import one_line

_LEEWAY = 2
"""Feeds of other sizes are made up, and may show so many times the error of the given ones."""
_FAR, _SMALL_RUN = 8, 200_000
_MAX_DETAIL = 400


@dataclass
class Comparison:
    tolerance: float
    is_held_to_rounding: bool = False
    """Whether the judge has decided rather than the tolerance, since none was given and no type is narrower."""
    findings: list[Finding] = field(default_factory=list)
    """Wrong values come first, and those begin with the node that does the harm."""
    allowed: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    outputs: dict[str, float] = field(default_factory=dict)
    """The largest error of each over the data sets, and at a size at which it is wrong."""
    data_sets: list[float | None] = field(default_factory=list)
    """The largest error on each. None where the converted model does not run."""
    other_sizes: dict[str, list[int]] = field(default_factory=dict)
    """For each dynamic axis, the other sizes at which the models were compared."""
    nodes: list[NodeError] = field(default_factory=list)
    """On the feeds with the largest error, in the graph's order."""
    unmatched: int = 0
    """Nodes that compute no float value of the original. Their error counts for the next node that does."""
    culprit: str | None = None
    first_non_finite: NonFinite | None = None
    keep_float32: list[str] = field(default_factory=list)
    """Nodes of the original."""
    keep_float32_error: float | None = None
    """That of a conversion which keeps those nodes, if one was searched for."""

    @property
    def agrees(self) -> bool:
        return not self.findings

    def worst_first(self) -> list[NodeError]:
        """The culprit leads. An own error counts only as far as it was seen to reach the outputs."""

        def rank(node: NodeError) -> tuple[bool, float]:
            tried = 0.0 if self.culprit else node.own
            return node.name != self.culprit, -(tried if node.harm is None else min(node.harm, node.own, 1.0))

        return sorted(sorted(self.nodes, key=lambda node: -node.own), key=rank)

    def as_json(self) -> dict[str, Any]:
        return {"agrees": self.agrees, **dataclasses.asdict(self)}


def compare(
    original: Model,
    converted: Model,
    data_sets: Sequence[Feeds],
    tolerance: float | None = None,
    allowed: Collection[Kind] = (),
    standard: Standard = STRICT,
) -> Comparison:
    check_tolerance(tolerance)
    examination = _Examination(Pair(original, converted, tolerance, standard))
    examination.run(data_sets)
    result = examination.result
    for change in (*examination.pair.interface.changes, *examination.baked):
        (result.allowed if change.kind in allowed else result.findings).append(change)
    if examination.is_blank and result.agrees:
        raise InvalidInputError(
            "the original's outputs are empty or NaN throughout, so nothing can be compared.\nGive it real inputs."
        )
    examination.advise(original)
    return result


class _Examination:
    def __init__(self, pair: Pair) -> None:
        self.pair, self.result = pair, Comparison(pair.tolerance)
        self.baked: list[Finding] = []
        self.is_blank = True
        self._feeds: list[Feeds] = []
        """All on which the outputs were compared, but for other sizes at which they agree."""
        self._failed_type: DType | None = None

    def run(self, data_sets: Sequence[Feeds]) -> None:
        if not self.pair.interface.outputs:
            self._fail("", "the models have no output in common, so nothing was compared")
            return
        worst: tuple[str, Outcome] | None = None
        failed = []
        for number, given in enumerate(data_sets):
            where = f"on data set {number}, " if len(data_sets) > 1 else ""
            outcome = self._on_data_set(self._at_fixed_sizes(given), where)
            self.result.data_sets.append(None if outcome is None else outcome.error)
            if outcome is not None:
                failed += [] if outcome.agrees else [number]
                if worst is None or (not outcome.agrees, outcome.error) > (not worst[1].agrees, worst[1].error):
                    worst = where, outcome
        if worst is not None:
            losses = self._explain(*worst)
            if len(failed) > 1:
                self._fail("", f"the outputs are wrong on the data sets {', '.join(map(str, failed))}")
            if not failed:
                self._try_other_sizes(worst[1].before.feeds, losses)

    def _fail(self, where: str, clause: str) -> None:
        self.result.findings.append(Finding(Kind.VALUES, _sentence(where + clause)))

    def _note(self, clause: str) -> None:
        if (note := _sentence(clause)) not in self.result.notes:
            self.result.notes.append(note)

    def _at_fixed_sizes(self, feeds: Feeds) -> Feeds:
        """Where the converted model takes one size only, the values can still be compared at that size."""
        original, interface = self.pair.original, self.pair.interface
        fixed = {axis: interface.fixed_size(axis) for axis in axes.dynamic_axes(original, feeds)}
        sizes = {axis: size for axis, size in fixed.items() if size is not None and size != axis.size}
        for changed in axes.resized(interface.own_feeds(feeds), sizes) if sizes else ():
            probe = axes.attempt(original, axes.Probe(next(iter(sizes)), sizes, changed))
            if probe.error is None:
                for axis, size in sizes.items():
                    self._note(f"{axis} was brought from size {axis.size} to {size}, which the converted model wants")
                return {**feeds, **probe.feeds}
        return feeds

    def _on_data_set(self, feeds: Feeds, where: str) -> Outcome | None:
        try:
            outcome = Outcome(self.pair, feeds)
        except Refusal as refusal:
            self._fail(where, f"the converted model does not run: {_detail(refusal)}")
            return None
        except InvalidInputError as error:
            raise InvalidInputError(f"{where}the original does not run: {error}") from error
        self._record(outcome)
        self.is_blank &= len(outcome.blank) == len(outcome.errors)
        for note in outcome.notes:
            self._note(where + note)
        if outcome.blank:
            self._note(f"{where}nothing shows in {listed(outcome.blank)}, which the original leaves empty or NaN")
        return outcome

    def _record(self, outcome: Outcome) -> None:
        self._feeds.append(outcome.before.feeds)
        for name, error in outcome.errors.items():
            self.result.outputs[name] = max(error, self.result.outputs.get(name, 0.0))

    def _explain(self, where: str, outcome: Outcome) -> Losses:
        """Fills in the nodes, and for wrong outputs the findings."""
        result, losses = self.result, Losses(self.pair, outcome)
        result.is_held_to_rounding = outcome.is_held_to_rounding
        result.nodes, result.first_non_finite = losses.errors(), losses.first_non_finite()
        result.unmatched = len(self.pair.converted.graph) - len(result.nodes)
        if outcome.agrees:
            return losses
        self._failed_type, others, result.findings = outcome.narrow_type, result.findings, []
        if first := result.first_non_finite:
            result.culprit = first.name
            self._fail(where, f"the first {first.kind}: node {quoted(first.name)} ({printable(first.operator)})")
        elif losses.culprit is not None:
            node = losses.error_of(losses.culprit)
            result.culprit = node.name
            deed = f"its own error of {node.own:.1e} alone puts the outputs off by {node.harm:.1e}"
            self._fail(where, f"node {quoted(node.name)} ({printable(node.operator)}) does the most harm: {deed}")
        for problem in outcome.problems:
            self._fail(where, problem.message)
        if not outcome.problems and outcome.overflow:
            self._fail(where, f"it spoils elements of the output {quoted(outcome.overflow.outputs[0])}")
        result.findings += others
        return losses

    def _try_other_sizes(self, feeds: Feeds, losses: Losses) -> None:
        """Stops at the first wrong values, and gives up an axis at the first size that the converted model refuses."""
        leeway, refused = _LEEWAY * max(self.result.outputs.values()), set[axes.Axis]()
        for probe in self._probes(feeds):
            where = f"when {probe.axis} has size {probe.size}, "
            if not refused.isdisjoint(probe.sizes):
                continue
            try:
                outcome = Outcome(self.pair, probe.feeds, leeway)
            except LimitError as error:
                self._note(f"{where}nothing was compared: {_detail(error)}")
                continue
            except Refusal as refusal:
                lost = self._where_size_is_lost(probe, losses)
                self.baked.append(
                    Finding(Kind.SIZES, _sentence(f"{where}{lost}only the original runs: {_detail(refusal)}"))
                )
                refused.add(probe.axis)
                continue
            self.result.other_sizes.setdefault(str(probe.axis), []).append(probe.size)
            if not outcome.agrees:
                self._record(outcome)
                if outcome.problems and (lost := self._where_size_is_lost(probe, losses)):
                    self._fail(where, lost + outcome.problems[0].message)
                else:
                    self._explain(where, outcome)
                return

    def _probes(self, feeds: Feeds) -> Iterator[axes.Probe]:
        """The sizes at which the original runs, and that the converted model claims to take."""
        for probe in _other_sizes(self.pair.original, feeds, self.result.is_held_to_rounding):
            if probe.error is None and all(self.pair.interface.fixed_size(axis) is None for axis in probe.sizes):
                yield probe

    def _where_size_is_lost(self, probe: axes.Probe, losses: Losses) -> str:
        """A baked size may go unnoticed until a later node, or an output, meets the true one."""
        converted = self.pair.converted
        feeds = self.pair.interface.converted_feeds(probe.feeds)
        run = axes.attempt(converted, dataclasses.replace(probe, feeds=feeds))
        for start in [run.failed] if run.error else [value.producer() for value in converted.outputs]:
            if node := straying_node(start, losses.twins, probe.shapes, run.shapes):
                return f"{graphs.describe_node(node)} loses that size, and "
        return ""

    def advise(self, original: Model) -> None:
        """After a conversion to float16 or int8 has failed, searches for the nodes to keep in float32."""
        narrow = self._failed_type
        if narrow is None or not (narrow == dtypes.FLOAT16 or (narrow in dtypes.INTEGERS and narrow.itemsize == 1)):
            return
        try:
            advice = nodes_to_keep(
                original, self._feeds, "float16" if narrow == dtypes.FLOAT16 else "int8", self.pair.given
            )
        except RefrtError as error:
            self._note(f"no search for nodes to keep in float32 could be made: {_detail(error)}")
            return
        self.result.keep_float32_error = advice.error
        self.result.keep_float32 = advice.nodes if advice.error <= self.pair.tolerance else []


def _other_sizes(program: Program, feeds: Feeds, goes_far: bool) -> Iterator[axes.Probe]:
    """The usual few, and two more kinds. An axis that moves with others also moves alone, since a conversion may have
    tied them. With `goes_far`, a small model gets a size far beyond, which a baked limit may cut off.
    """
    dynamic, tried = axes.dynamic_axes(program, feeds), set[axes.Axis]()
    for probe in axes.other_sizes(program, feeds):
        yield probe
        if goes_far and probe.axis not in tried and sum(map(math.prod, probe.shapes.values())) <= _SMALL_RUN:
            yield axes.at_size(program, feeds, dynamic, probe.axis, _FAR * max(probe.axis.size, 2) + 1)
        for axis, size in probe.sizes.items():
            if axis not in tried and len(probe.sizes) > 1:
                yield axes.attempt(program, axes.Probe(axis, {axis: size}, next(axes.resized(feeds, {axis: size}))))
        tried.update(probe.sizes)


def _sentence(clause: str) -> str:
    return f"{clause[:1].upper()}{clause[1:]}."


def _detail(error: Exception) -> str:
    return one_line(str(error), _MAX_DETAIL).rstrip(".")
