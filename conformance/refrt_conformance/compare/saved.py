"""Compares a model's run with values that were saved by name, from any framework."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.errors import InvalidInputError, listed, printable, quoted
from refrt.model import graphs
from refrt.values import dtypes
from refrt.values.arrays import Array, describe
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.precision import STRICT, Standard
from refrt_conformance.backends.base import Model, is_tflite
from refrt_conformance.case import Feeds
from refrt_conformance.compare.departures import Measure, Verdict
from refrt_conformance.compare.findings import Finding, Kind, check_tolerance
from refrt_conformance.compare.nearness import Catalogue
from refrt_conformance.compare.pairing import Names, Pairing, find_feeds
from refrt_conformance.compare.runs import literal_values
from refrt_conformance.compare.scopes import described_program, source_line
from refrt_conformance.compare.spots import is_blank
from refrt_conformance.comparison import as_tensor


@dataclass(frozen=True)
class Row:
    saved: str
    value: str
    node: str | None
    paired_by: str
    """Either "name", "nearness" or "shape", and what was done to the layout."""
    error: float
    departs: bool


@dataclass
class SavedComparison:
    held_to: str
    inputs: dict[str, str]
    """For each input that the file has given, the name of its array."""
    values: list[Row] = field(default_factory=list)
    """In the graph's order."""
    first_departure: str | None = None
    unmatched: list[str] = field(default_factory=list)
    """Arrays that stand for no value of the model."""
    uncompared: list[str] = field(default_factory=list)
    """Outputs for which the file has nothing."""
    findings: list[Finding] = field(default_factory=list)
    allowed: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def agrees(self) -> bool:
        return not self.findings

    def as_json(self) -> dict[str, Any]:
        return {"agrees": self.agrees, **dataclasses.asdict(self)}


def compare_saved(
    saved: Mapping[str, Array],
    model: Model,
    given: Feeds,
    tolerance: float | None = None,
    allowed: Collection[Kind] = (),
    standard: Standard = STRICT,
) -> SavedComparison:
    """`given` has inputs from elsewhere. The others must be among the saved values."""
    check_tolerance(tolerance)
    program = described_program(model)
    arrays = {name: _readable(name, array) for name, array in saved.items()}
    inputs = {value.name for value in program.graph.inputs}
    given = {name: feed for name, feed in given.items() if name in inputs or name not in saved}  # It may be one file.
    named = Names(program, arrays)
    sources, feeds = find_feeds(program, arrays, named, given)
    types = [arrays[name].dtype for name in sources.values()]
    rest = {name: array for name, array in arrays.items() if name not in sources.values()}
    run = LiteralRun(program, feeds)
    weights = {value: graphs.constant(value) for name in rest for value in named[name] if value.const_value is not None}
    pairing = Pairing(program, Catalogue(weights | literal_values(run)), rest, named)
    types += [rest[name].dtype for name in pairing.matches]
    measure = Measure(run, types, tolerance, dataclasses.replace(standard, coarse=is_tflite(model)))
    result = SavedComparison(str(measure), sources)
    for input_name, name in sources.items():
        if name != input_name:
            result.notes.append(f"The input {quoted(input_name)} is taken from {quoted(name)}.")
    _Report(pairing, measure.verdicts(pairing.catalogue, pairing.matches), result).write(allowed)
    return result


def _readable(name: str, array: Array) -> Array:
    """NumPy's files hold bfloat16 as pairs of bytes."""
    if array.dtype == np.dtype("V2"):
        return array.view(dtypes.BFLOAT16)
    array = as_tensor(array)
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype not in dtypes.ALL:
        raise InvalidInputError(
            f"the saved value {quoted(name)} has the type {array.dtype}, which ONNX lacks.\nSave it as float32."
        )
    return array


class _Report:
    def __init__(self, pairing: Pairing, verdicts: Mapping[str, Verdict], result: SavedComparison) -> None:
        self._pairing, self._result, self._verdicts = pairing, result, dict(verdicts)
        self._values = {name: match.value for name, match in pairing.matches.items()} | pairing.misshapen
        for name, value in pairing.misshapen.items():
            found = describe(pairing.catalogue.tensors[value])
            self._verdicts[name] = Verdict(math.inf, f"is {found}, expected {describe(pairing.arrays[name])}")
        self._agreeing = {self._values[name] for name, verdict in self._verdicts.items() if not verdict.departure}
        self._departing = set(self._values.values()) - self._agreeing

    def write(self, allowed: Collection[Kind]) -> None:
        pairing, result = self._pairing, self._result
        places = {node: place for place, node in enumerate(pairing.program.graph)}
        names = [name for name in self._values if not self._is_bad_guess(name)]
        names.sort(key=lambda name: places.get(self._values[name].producer(), -1))  # type: ignore[arg-type]
        result.values = list(map(self._row, names))
        result.unmatched = [name for name in pairing.arrays if name not in names]
        result.uncompared = [str(value.name) for value in pairing.uncompared()]
        result.notes += [f"{self._subject(n)} {remark}." for n in names if (remark := self._verdicts[n].remark)]
        if departing := [name for name in names if self._verdicts[name].departure]:
            self._name_the_first(departing)
        elif not any(self._shows_something(name) for name in names):
            raise InvalidInputError(
                f"nothing was compared: no result of the model is among {listed(pairing.arrays)}, or all are NaN.\n"
                f"Save its outputs under their names, which are {listed(pairing.program.output_names)}."
            )
        gaps = [
            (Kind.MISSING, result.unmatched, "No value of the model matches {}."),
            (Kind.ADDED, result.uncompared, "No saved value matches the output {}."),
        ]
        for kind, subjects, text in gaps:
            if subjects:
                (result.allowed if kind in allowed else result.findings).append(
                    Finding(kind, text.format(listed(subjects)))
                )

    def _shows_something(self, name: str) -> bool:
        return self._values[name].producer() is not None and not is_blank(self._pairing.arrays[name])

    def _name_the_first(self, departing: Sequence[str]) -> None:
        self._result.first_departure = first = departing[0]
        sentences = [f"The first to depart: {self._subject(first)} {self._verdicts[first].departure}."]
        if (node := self._values[first].producer()) is not None:
            line = source_line(node)
            sentences.append(f"It comes from {graphs.describe_node(node)}{f', at {printable(line)}' if line else ''}.")
        if self._is_healed(self._values[first]):
            sentences.append("What follows it agrees again, so the exporter may have folded another step into it.")
            if lasting := next((name for name in departing if not self._is_healed(self._values[name])), None):
                sentences.append(
                    f"The first whose error lasts: {self._subject(lasting)} {self._verdicts[lasting].departure}."
                )
        self._result.findings.append(Finding(Kind.VALUES, " ".join(sentences)))

    def _is_bad_guess(self, name: str) -> bool:
        """A value that the exporter has folded away may still be near to another one."""
        is_guess = self._pairing.ways.get(name) == "nearness" and self._verdicts[name].departure is not None
        value = self._values[name]
        return is_guess and (value in self._agreeing or value.producer() is None or self._is_healed(value))

    def _is_healed(self, value: ir.Value) -> bool:
        """Whether saved values follow this one, and the nearest of them all agree."""
        reached, waiting, seen = set(), [value], {value}
        for current in waiting:
            for later in (
                v for node in current.consumers() if node.op_type not in ("Shape", "Size") for v in node.outputs
            ):
                if later in self._agreeing or later in self._departing:
                    reached.add(later)
                elif later not in seen:
                    seen.add(later)
                    waiting.append(later)
        return bool(reached) and reached <= self._agreeing and not value.is_graph_output()

    def _subject(self, name: str) -> str:
        own = self._values[name].name
        return quoted(name) if own == name else f"{quoted(name)}, the model's {quoted(own)},"

    def _row(self, name: str) -> Row:
        value, verdict, match = self._values[name], self._verdicts[name], self._pairing.matches.get(name)
        way = ", ".join(filter(None, [self._pairing.ways.get(name, "name"), match and match.change]))
        node = None if (producer := value.producer()) is None else graphs.node_name(producer)
        return Row(name, str(value.name), node, way, verdict.error, bool(verdict.departure))
