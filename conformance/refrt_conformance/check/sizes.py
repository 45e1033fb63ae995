"""Tells whether the axes that are declared dynamic are, and finds sizes that work when those at hand do not."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from refrt.errors import LimitError, quoted
from refrt.model import graphs
from refrt_conformance import axes
from refrt_conformance.axes import Axis, Probe, Sizes
from refrt_conformance.case import Feeds
from refrt_conformance.check.declarations import Contradiction, Declaration, contradictions
from refrt_conformance.check.findings import Finding, Kind, Report, Severity
from refrt_conformance.check.run import Form, Run
from refrt_conformance.results import one_line

_USUAL_SIZES = (1, 2, 4, 8, 32, 64, 128, 256, 512, 28, 224)
_MAX_ATTEMPTS = 120
_MAX_NUMBERS = 16
_MAX_GROWTH, _SMALL_FEEDS = 16, 1 << 16
_MAX_DETAIL = 400
_FREE_OR_FIX = (
    "Export the model again with the size taken from the input, not from a Python number. "
    "If one size is meant, declare the axis with that size."
)
_Shapes = Mapping[ir.Value, tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class _Outcome:
    probe: Probe
    contradiction: Contradiction | None
    """The first that the run at the original sizes did not have."""

    @property
    def works(self) -> bool:
        return self.probe.error is None and self.contradiction is None


def check_axes(runs: Sequence[Run], declared: Sequence[Declaration], report: Report) -> None:
    """The first run is the one that is varied. The others show sizes that work."""
    run, blamed = runs[0], set()
    contradicted = [{found.declaration.value for found in contradictions(declared, each.forms)} for each in runs]
    sound = [other for other, values in zip(runs, contradicted, strict=True) if values <= contradicted[0]]
    for axis, outcomes in _outcomes(run, declared, contradicted[0]).items():
        if not (tried := _telling(run, axis, outcomes, report)):
            continue
        name, position = axis.places[0]
        shown = {np.shape(other.feeds[name])[position] for other in sound if name in other.feeds} | {axis.size}
        works = {outcome.probe.size: outcome.works for outcome in tried} | dict.fromkeys(shown, True)
        report.tried_sizes[str(axis)] = dict(sorted(works.items()))
        if all(works.values()):
            report.findings += _outputs_left_behind(run, tried[0].probe)
        else:
            finding = _finding(run, axis, next(outcome for outcome in tried if not works[outcome.probe.size]), works)
            if (key := (finding.severity, finding.node, axis.size, axis.position)) not in blamed:
                report.findings.append(finding)
                blamed.add(key)  # Another name for the same dimension would only repeat it.


def _outcomes(run: Run, declared: Sequence[Declaration], known: set[ir.Value]) -> dict[Axis, list[_Outcome]]:
    """`known` holds the values that contradict their declarations at the original sizes too."""
    before, outcomes = run.shapes, collections.defaultdict(list)
    tensors = [value for value in run.program.graph.inputs if value.name in run.feeds and value in before]
    for probe in axes.other_sizes(run.program, run.feeds):
        shapes = {value: np.shape(probe.feeds[str(value.name)]) for value in tensors} | probe.shapes
        forms = {value: [Form("tensor", None, shape)] for value, shape in shapes.items()}
        new = (
            found
            for found in ([] if probe.error else contradictions(declared, forms))
            if found.declaration.value not in known
            and (not found.is_formula or found.form.shape == before.get(found.declaration.value))
        )
        probe.outputs = []  # They may be large, and only their shapes matter.
        outcomes[probe.axis].append(_Outcome(probe, next(new, None)))
    return outcomes


def _telling(run: Run, axis: Axis, outcomes: Sequence[_Outcome], report: Report) -> list[_Outcome]:
    """Without the failures that say nothing of the model. The report notes those."""
    if idle := [outcome for outcome in outcomes if isinstance(outcome.probe.error, LimitError)]:
        sizes = _joined(outcome.probe.size for outcome in idle)
        report.unchecked.append(f"{axis} at size {sizes}: {one_line(str(idle[0].probe.error))}")
    has_sequences = any(isinstance(value, list) for value in run.feeds.values())
    if has_sequences and (idle := [outcome for outcome in outcomes if not outcome.works]):
        report.unchecked.append(f"{axis}: other sizes fail, but the sequences among the inputs were not resized.")
    return [outcome for outcome in outcomes if outcome not in idle]


def _finding(run: Run, axis: Axis, failed: _Outcome, works: Mapping[int, bool]) -> Finding:
    probe, contradiction, name = failed.probe, failed.contradiction, axis.places[0][0]
    if contradiction is None:
        node = _baking_node(probe.failed, run.shapes, probe, only_sure=True) or probe.failed
        event = one_line(str(probe.error), _MAX_DETAIL).rstrip(".")
    elif contradiction.clash is None and not _has_other_rank(contradiction):
        # The nodes follow the new size. It is the declaration that has a fixed one.
        return contradiction.finding(f" when {axis} has size {probe.size}")
    else:
        node, event = _baking_node(contradiction.declaration.value.producer(), run.shapes, probe), str(contradiction)
    event = f"At size {probe.size}, {event}."
    if node is not None and node is not probe.failed:
        event += f" The size is lost in {graphs.describe_node(node)}."
    good, bad = (_joined(size for size in works if works[size] == wanted) for wanted in (True, False))
    if not any(works[size] and axis.is_far(size) for size in works):
        message = f"{axis} is declared dynamic, but works only at size {good}, not at {bad}. {event}"
        return Finding.blaming(node, Severity.ERROR, Kind.AXIS, message, _FREE_OR_FIX, name)
    message = f"{axis} works at size {good}, but not at {bad}. {event}"
    remedy = "That is fine if the model needs such sizes by design. Tell its users which."
    return Finding.blaming(node, Severity.NOTE if axis.position else Severity.WARNING, Kind.AXIS, message, remedy, name)


def _outputs_left_behind(run: Run, probe: Probe) -> Iterator[Finding]:
    """An output with a size that is declared dynamic, but under no name that would tie it to the input's."""
    axis, before = probe.axis, run.shapes
    for value, (_, _, declared) in zip(run.program.outputs, run.program.declared, strict=True):
        at = slice(axis.position, axis.position + 1)
        is_dynamic = declared is not None and not any(isinstance(size, int) for size in declared[at])
        if is_dynamic and before.get(value, ())[at] == probe.shapes.get(value, ())[at] == (axis.size,):
            node = _baking_node(value.producer(), before, probe, only_sure=True)
            if node is not None and node.op_type == "Reshape":
                deed = f"has the size {axis.size} as a constant, and so the output {quoted(value.name)} keeps it"
                yield Finding.at(node, Severity.WARNING, Kind.AXIS, f"{deed} when {axis} is {probe.size}", _FREE_OR_FIX)


def _has_other_rank(contradiction: Contradiction) -> bool:
    return len(contradiction.declaration.sizes or ()) != len(contradiction.form.shape or ())


def _joined(sizes: Iterable[int]) -> str:
    *first, last = map(str, sorted(sizes))
    return f"{', '.join(first)} or {last}" if first else last


def _baking_node(start: ir.Node | None, before: _Shapes, probe: Probe, only_sure: bool = False) -> ir.Node | None:
    """The nearest node, going back from `start`, that is given the new size. What follows it has lost that size.

    With `only_sure`, it must spell the old size out in a constant.
    """

    def has_new_size(value: ir.Value) -> bool:
        now = probe.shapes.get(value, np.shape(probe.feeds.get(str(value.name), ())))
        return now.count(probe.size) > before.get(value, now).count(probe.size)

    waiting = [start] if start is not None else []
    seen = set(waiting)
    for node in waiting:
        operands = graphs.operands(node)
        if any(map(has_new_size, operands)):
            spelled = any(probe.axis.size in _numbers(graphs.constant(value)) for value in operands[1:])
            return node if spelled or not only_sure else None
        producers = [p for p in dict.fromkeys(value.producer() for value in operands) if p and p not in seen]
        waiting += producers
        seen.update(producers)
    return None


def _numbers(x: object) -> list[int]:
    """The sizes that a small tensor of integers may spell out."""
    return x.ravel().tolist() if isinstance(x, np.ndarray) and x.dtype.kind == "i" and x.size <= _MAX_NUMBERS else []


def working_feeds(run: Run, declared: Sequence[Declaration]) -> Feeds | None:
    """For a run that has failed: its feeds at sizes that work, if some are found.

    The sizes come from the failing node, the declarations and habit. Each that gets past that node is a new start.
    """
    program, attempts = run.program, 0
    stated = [size for declaration in declared for size in declaration.sizes or () if isinstance(size, int)]
    while run.failure is not None:
        operands = run.failure.inputs
        near = [size for x in operands if isinstance(x, np.ndarray) for size in (*_numbers(x), *x.shape)]
        dynamic = axes.dynamic_axes(program, run.feeds)
        for sizes in _proposals(run.feeds, dynamic, near, stated):
            if (attempts := attempts + 1) > _MAX_ATTEMPTS:
                return None
            other = Run(program, next(axes.resized(run.feeds, axes.with_formulas(dynamic, sizes))))
            if len(other.breaches) > len(run.breaches):
                run = other
                break
        else:
            return None
    return run.feeds


def _proposals(feeds: Feeds, dynamic: Sequence[Axis], near: list[int], stated: list[int]) -> Iterator[Sizes]:
    """One dimension at a size near the failure; then two; then one at any other likely size."""
    alike = (
        tuple(other for other in dynamic if other.size == axis.size and (anywhere or other.position == axis.position))
        for anywhere, axis in itertools.product((True, False), dynamic)
    )
    groups = list(dict.fromkeys([*alike, *zip(dynamic)]))

    def singles(sizes: Iterable[int]) -> list[Sizes]:
        pairs = itertools.product(sorted({size for size in sizes if size > 0}), groups)
        return [dict.fromkeys(group, size) for size, group in pairs if size != group[0].size]

    first = singles(near)
    pairs = [a | b for a, b in itertools.combinations(first[:_MAX_ATTEMPTS], 2) if a.keys().isdisjoint(b)]
    others = singles({*_USUAL_SIZES, *stated} - {*near})
    present = sum(x.size for x in feeds.values() if isinstance(x, np.ndarray))
    most = max(_MAX_GROWTH, _SMALL_FEEDS / max(present, 1))
    for sizes in itertools.chain(first, _alternating(pairs, others)):
        if _growth(sizes) <= most:
            yield sizes


def _alternating(a: Sequence[Sizes], b: Sequence[Sizes]) -> Iterator[Sizes]:
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(a, b)))


def _growth(sizes: Sizes) -> float:
    """By how much the input that grows most is multiplied."""
    factors = collections.defaultdict(list)
    for axis, size in sizes.items():
        for name, _ in axis.places:
            factors[name].append(size / max(axis.size, 1))
    return max(map(math.prod, factors.values()))
