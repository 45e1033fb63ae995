"""Compares a model's run with values that were saved by name, from any framework."""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from refrt.errors import InvalidInputError, RefrtError, listed, printable, quoted
from refrt.model import graphs
from refrt.session.meta import IoMeta
from refrt.values import dtypes
from refrt.values.arrays import Array, describe
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.precision import STRICT, Standard
from refrt_conformance.arbiter.program import Program, literally
from refrt_conformance.backends.base import Model, is_tflite
from refrt_conformance.case import Feeds
from refrt_conformance.compare.departures import Measure, Verdict
from refrt_conformance.compare.findings import Finding, Kind, check_tolerance
from refrt_conformance.compare.layouts import as_feeds
from refrt_conformance.compare.nearness import Catalogue, Match
from refrt_conformance.compare.runs import literal_values
from refrt_conformance.compare.scopes import described_program, lies_within, scopes_of, source_line
from refrt_conformance.compare.spots import is_blank
from refrt_conformance.comparison import as_tensor

_ALIKE, _SAME = 0.5, 1e-3
_MIN_TO_RECOGNIZE = 4
_MAX_GUESSES = 24
_LIKE_AN_INPUT = re.compile(r"input|^(x|in|inp)(\b|_|\d)|image|feed", re.IGNORECASE)
_LIKE_AN_OUTPUT = re.compile(r"out|^y(\b|_|\d)|pred|result|expect|ref|gold", re.IGNORECASE)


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
    named = _Names(program, arrays)
    sources, feeds = _find_feeds(program, arrays, named, given)
    types = [arrays[name].dtype for name in sources.values()]
    rest = {name: array for name, array in arrays.items() if name not in sources.values()}
    run = LiteralRun(program, feeds)
    weights = {value: graphs.constant(value) for name in rest for value in named[name] if value.const_value is not None}
    pairing = _Pairing(program, Catalogue(weights | literal_values(run)), rest, named)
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


class _Names(collections.defaultdict[str, list[ir.Value]]):
    """For each saved name, the values that it may mean: by their own name, their node's, or their module's."""

    def __init__(self, program: Program, names: Collection[str]) -> None:
        super().__init__(list)
        exact, loose = {}, collections.defaultdict(list)
        for value in dict.fromkeys(graphs.own_values(program.graph)):
            exact[value.name] = value
            loose[_plain(str(value.name))].append(value)
        for node in program.graph:
            loose[_plain(node.name or "")] += node.outputs
        scopes = scopes_of(program.graph, names)
        for name in filter(None, names):
            inside = dict.fromkeys(node for node, scope in scopes.items() if lies_within(scope, name))
            leaving = [v for n in inside for v in n.outputs if v.is_graph_output() or set(v.consumers()) - set(inside)]
            if name in exact and (not leaving or exact[name].is_graph_output() or exact[name].is_graph_input()):
                self[name] = [exact[name]]
            else:
                self[name] = leaving or (loose[_plain(name)] if _plain(name) else [])


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"^serving_default_|:0$|_output_0$", "", name).lower()).strip("_")


def _find_feeds(
    program: Program, arrays: Mapping[str, Array], named: _Names, given: Feeds
) -> tuple[dict[str, str], dict[str, Any]]:
    """Where names do not settle which arrays are the inputs, or in which layout, the best outputs do."""
    choices: dict[str, list[tuple[str, Array]]] = {}
    for value in program.graph.inputs:
        meta, own = IoMeta._of(value), [name for name in arrays if value in named[name]]
        if meta.name in given or (not own and (value.const_value is not None or meta.type.startswith("optional"))):
            continue
        nameless = [
            n for n, x in arrays.items() if not named[n] and (x.dtype in dtypes.FLOATS) == (meta.dtype in dtypes.FLOATS)
        ]
        names = own[:1] or sorted(nameless, key=lambda name: not _LIKE_AN_INPUT.search(name))
        choices[meta.name] = [(name, feed) for name in names for feed in as_feeds(arrays[name], meta)]
        if not choices[meta.name]:
            found = f"{quoted(own[0])} is {describe(arrays[own[0]])}" if own else f"the file has {listed(arrays)}"
            raise InvalidInputError(
                f"no saved value fits the input {quoted(meta.name)}, which is {meta.description}; {found}.\n"
                "Save the input too, or give it with --input. Generated inputs cannot give the saved results."
            )
    guesses = list(itertools.islice(_assignments(list(choices.values()), ()), _MAX_GUESSES))
    if not guesses:
        raise InvalidInputError(
            f"the file has too few values for the inputs {listed(choices)}.\nSave each under its input's name."
        )

    def feeds_of(guess: Sequence[tuple[str, Array]]) -> dict[str, Any]:
        return {**given, **{name: feed for name, (_, feed) in zip(choices, guess, strict=True)}}

    def misfit(guess: Sequence[tuple[str, Array]]) -> float:
        try:
            outputs = Catalogue(dict(zip(program.outputs, program.run(feeds_of(guess), literally), strict=True)))
        except RefrtError:
            return math.inf
        errors = [m.error for n, x in arrays.items() if n not in dict(guess) for m in outputs.matches(x)]
        return min([*errors, _ALIKE])

    best = guesses[0] if len(guesses) == 1 else min(guesses, key=misfit)
    return {name: source for name, (source, _) in zip(choices, best, strict=True)}, feeds_of(best)


def _assignments(
    choices: Sequence[Sequence[tuple[str, Array]]], taken: tuple[tuple[str, Array], ...]
) -> Iterator[tuple[tuple[str, Array], ...]]:
    if len({name for options in choices for name, _ in options} - dict(taken).keys()) < len(choices):
        return
    if not choices:
        yield taken
        return
    for option in choices[0]:
        if option[0] not in dict(taken):
            yield from _assignments(choices[1:], (*taken, option))


class _Pairing:
    """Gives each array a value: by name, else by nearness, and at last an output that is left by its shape."""

    def __init__(self, program: Program, catalogue: Catalogue, arrays: Mapping[str, Array], named: _Names) -> None:
        self.program, self.catalogue, self.arrays = program, catalogue, arrays
        self.matches: dict[str, Match] = {}
        self.ways: dict[str, str] = {}
        self.misshapen: dict[str, ir.Value] = {}
        """Arrays whose namesake has another shape."""
        for name, array in arrays.items():
            self._pair(name, array, named[name])
        for output in self.uncompared():
            self._pair_output(output)

    def _pair(self, name: str, array: Array, namesakes: list[ir.Value]) -> None:
        by_name = self.catalogue.matches(array, namesakes)
        is_bound = any(value.is_graph_output() or value.is_graph_input() for value in namesakes)
        near = [] if is_bound or (by_name and by_name[0].error <= _SAME) else self._lookalikes(array)
        # An exporter may have given the name to another value, as it numbers its own "relu", "relu_1" and so on.
        if near and (not by_name or near[0].error <= _SAME):
            free = [m for m in near if m.error <= 2 * near[0].error and m.value in self.uncompared()]
            self.matches[name], self.ways[name] = (free or near)[0], "nearness"
        elif by_name:
            self.matches[name], self.ways[name] = by_name[0], "name"
        elif namesakes and namesakes[-1] in self.catalogue.tensors and (is_bound or namesakes[-1].name == name):
            self.misshapen[name] = namesakes[-1]

    def _lookalikes(self, array: Array) -> list[Match]:
        """Few elements, or equal ones, may be alike by chance."""
        is_telling = array.size >= _MIN_TO_RECOGNIZE and (array != array.flat[0]).any()
        limit = _ALIKE if is_telling else _SAME
        return [match for match in self.catalogue.matches(array) if match.error <= limit]

    def _pair_output(self, output: ir.Value) -> None:
        """A result that equals an earlier value shows that the model goes on where it should have ended."""
        left = [name for name in self.arrays if name not in self.matches and name not in self.misshapen]
        guessed = [
            name
            for name, match in self.matches.items()
            if self.ways[name] == "nearness" and not match.value.is_graph_output()
        ]
        meant = [name for name in guessed if len(self.arrays) == 1 or _LIKE_AN_OUTPUT.search(name)]
        for names in (left, meant):
            options = [
                (m, name) for name in reversed(names) for m in self.catalogue.matches(self.arrays[name], [output])
            ]
            if options:
                match, name = min(options, key=lambda option: option[0].error)
                self.matches[name], self.ways[name] = match, "shape"
                return

    def uncompared(self) -> list[ir.Value]:
        paired = {match.value for match in self.matches.values()} | set(self.misshapen.values())
        return [value for value in self.program.outputs if value not in paired]


class _Report:
    def __init__(self, pairing: _Pairing, verdicts: Mapping[str, Verdict], result: SavedComparison) -> None:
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
