"""Follows a wrong output of an exported model back to the PyTorch module at which the two part.

Each result of the module is looked for among the model's values. One that is absent was either folded away, and then a
later one is present again, or it has departed. The nodes that read the last good values tell whose doing that is.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from refrt.values import dtypes
from refrt.values.arrays import Array
from refrt_conformance.compare.departures import Measure
from refrt_conformance.compare.nearness import Catalogue
from refrt_conformance.compare.scopes import lies_within, source_line
from refrt_conformance.compare.trace import ModuleCall, Read, Result, Trace
from refrt_conformance.comparison import widened
from refrt_conformance.distance import relative_error

_EQUAL, _UNJUDGED, _ALIKE = 1e-6, 1e-3, 0.05
_MIN_TO_RECOGNIZE = 4
_PARTIAL = re.compile(r"_like$|^new_|getitem|split|chunk|narrow|select|unbind|gather|where|masked_fill")
"""These operations may give a right result from a wrong operand."""
_MOVING = re.compile(r"t|__get__|transpose|permute|contiguous|(un)?(squeeze|flatten)|(view|reshape|expand)(_as)?")
_PROPORTIONAL = 1 - 1e-7


@dataclass(frozen=True)
class Blame:
    call: ModuleCall
    line: str | None
    node: ir.Node | None
    """Where the model begins to compute something else."""
    read: Read | None
    """The module's look at data that the model is likely to have kept one answer of."""
    folded_with: ModuleCall | None = None


def blame(
    trace: Trace, wrong: Sequence[Result], catalogue: Catalogue, measure: Measure | None, scopes: Mapping[ir.Node, str]
) -> Blame:
    """`wrong` are the module's outputs that the model gets wrong. There is no `measure` if its run has failed."""
    live = _with_sources(trace.outputs.values())
    places = _places([result for result in trace.results if result in live], catalogue, measure)
    departed = _with_sources(wrong, barring=places.keys() | _folded(places))
    first = _first([result for result in trace.results if result in departed])
    # If all is present, the model goes on where the module has ended, or gives its results in other places.
    good = dict.fromkeys(v for result in (first.sources if first else wrong) for v in places.get(result, ()))
    equals = {result for result, values in places.items() if not good.keys().isdisjoint(values)}
    present = {value for values in places.values() for value in values}
    readers = [node for value in good for node in value.consumers() if node.op_type not in ("Shape", "Size")]
    readers = [node for node in readers if present.isdisjoint(node.outputs)]
    expected = {result.call.path for result in live - equals if not equals.isdisjoint(result.sources)}
    scene = _Scene(trace, first, equals, readers, expected, scopes)
    call = scene.guilty()
    if first is not None and call is first.call and (norm := _folded_norm(first, departed, readers)):
        is_right = any(_is_proportional(first.array, catalogue.tensors.get(node.outputs[0])) for node in readers)
        guilty, other = (norm, first) if is_right else (first, norm)
        return Blame(guilty.call, guilty.line, scene.node_of(call), None, other.call)
    node, read = scene.node_of(call), scene.read_of(call)
    own = first.line if first is not None and call is first.call else None
    line = (read and read.line) or own or (node and source_line(node)) or call.line
    return Blame(call, line, node, read)


def _first(departed: Sequence[Result]) -> Result | None:
    """Exporters merge transposes and the like, so such a result counts only if the first wrong arithmetic reads it."""
    computed = [result for result in departed if not _MOVING.fullmatch(result.operation)]
    causes = _with_sources(computed[:1] or departed)
    return next((result for result in departed if result in causes), None)


def _with_sources(results: Iterable[Result], barring: Collection[Result] = ()) -> set[Result]:
    found, waiting = set(), list(results)
    while waiting:
        if (result := waiting.pop()) not in found and result not in barring:
            found.add(result)
            waiting += result.sources
    return found


def _places(results: Sequence[Result], catalogue: Catalogue, measure: Measure | None) -> dict[Result, list[ir.Value]]:
    """The model's values that equal each result, for those that are present."""
    places, doubtful = {}, {}
    for number, result in enumerate(results):
        matches = [match for match in catalogue.matches(result.array) if "channels" not in match.change]
        near = [match for match in matches if match.error <= min(max(2 * matches[0].error, _EQUAL), _ALIKE)]
        if result.operation == "input" or (not result.sources and not matches):  # A constant may have been folded.
            places[result] = [match.value for match in near]
        elif near and (measure is not None or near[0].error <= _UNJUDGED):
            places[result] = [match.value for match in near]
            if relative_error(catalogue.tensors[near[0].value], near[0].array) > _EQUAL:
                doubtful[str(number)] = near[0]
    verdicts = {} if measure is None else measure.verdicts(catalogue, doubtful)
    absent = {results[int(number)] for number, verdict in verdicts.items() if verdict.departure}
    return {result: values for result, values in places.items() if result not in absent}


def _folded(places: Collection[Result]) -> set[Result]:
    """The absent results from which a present one follows."""

    def is_telling(result: Result) -> bool:
        x = result.array
        is_varied = (
            x.dtype in dtypes.FLOATS
            and x.size >= _MIN_TO_RECOGNIZE
            and len(np.unique(x.flat[:: 1 + x.size // 999])) > 2
        )
        return is_varied and not _PARTIAL.search(result.operation)

    return _with_sources((source for result in places if is_telling(result) for source in result.sources), places)


class _Scene:
    """Where the two part.

    Args:
        first: The first result that has departed.
        equals: The results that it was computed from, and all that equal those.
        readers: The nodes that compute something from these that the module does not.
        expected: The modules that go on from them.
    """

    def __init__(
        self,
        trace: Trace,
        first: Result | None,
        equals: set[Result],
        readers: Sequence[ir.Node],
        expected: Collection[str],
        scopes: Mapping[ir.Node, str],
    ) -> None:
        self._trace, self._readers, self._scopes = trace, readers, scopes
        self._call = trace.calls[-1] if first is None else first.call
        self._time = len(trace.results) if first is None else trace.results.index(first)
        self._active = list(self._call.and_callers())
        ended = trace.calls if first is None else trace.calls[: trace.calls.index(self._call)]
        self._returners = [call for call in ended if not equals.isdisjoint(call.results)]
        """The calls that have handed on what was still right, innermost first. The model may do more within them."""
        self._intruders = [scopes[node] for node in readers if node in scopes and scopes[node] not in expected]

    def guilty(self) -> ModuleCall:
        scopes = {self._scopes.get(node) for node in self._readers}
        is_followed = self._call.path in scopes
        overshot = [call for call in self._returners if any(lies_within(path, call.path) for path in self._intruders)]
        suspects = overshot if scopes - {None} else self._returners
        suspects = [*suspects, *(self._active if self._intruders or not is_followed else ())]
        if branching := next((call for call in suspects if self.read_of(call)), None):
            return branching
        if overshot:
            return overshot[0]
        called = {call.path for call in self._trace.calls}
        for path in self._intruders:
            if not is_followed and path not in called:  # The model has taken another child.
                return next(call for call in self._active if lies_within(path, call.path))
        return self._call

    def read_of(self, call: ModuleCall) -> Read | None:
        """Its last one before the departure."""
        reads = [read for read in self._trace.reads if read.call is call and read.time <= self._time]
        return reads[-1] if reads else None

    def node_of(self, call: ModuleCall) -> ir.Node | None:
        inside = [node for node in self._readers if lies_within(self._scopes.get(node, call.path), call.path)]
        return next((node for node in inside if self._scopes.get(node) == call.path), inside[0] if inside else None)


def _folded_norm(first: Result, departed: Collection[Result], readers: Sequence[ir.Node]) -> Result | None:
    """The batch normalization that the exporter has folded into the weights that give `first`."""
    is_apart = any(
        later.op_type == "BatchNormalization" for node in readers for v in node.outputs for later in v.consumers()
    )
    norms = (result for result in departed if result.operation == "batch_norm" and first in result.sources)
    return next(norms, None) if re.search("conv|linear", first.operation) and not is_apart else None


def _is_proportional(a: Array, b: Array | None) -> bool:
    """Whether a scale and a shift for each channel make one of the other."""
    if b is None or a.shape != b.shape or a.ndim < 2:
        return False
    a, b = (np.moveaxis(widened(x), 1, 0).reshape(x.shape[1], -1) for x in (a, b))
    a, b = (x - x.mean(1, keepdims=True) for x in (a, b))
    return bool(((a * b).sum(1) ** 2 >= _PROPORTIONAL * (a * a).sum(1) * (b * b).sum(1)).all())
