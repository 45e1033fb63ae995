"""Tells which saved arrays are a model's inputs, and which of its values each of the others stands for."""

import collections
import itertools
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir

from refrt.errors import InvalidInputError, RefrtError, listed, quoted
from refrt.model import graphs
from refrt.session.meta import meta_of
from refrt.values import dtypes
from refrt.values.arrays import Array, describe
from refrt_conformance.arbiter.program import Program, literally
from refrt_conformance.case import Feeds
from refrt_conformance.compare.layouts import as_feeds
from refrt_conformance.compare.nearness import Catalogue, Match
from refrt_conformance.compare.scopes import lies_within, scopes_of

_ALIKE, _SAME = 0.5, 1e-3
_MIN_TO_RECOGNIZE = 4
_MAX_GUESSES = 24
_LIKE_AN_INPUT = re.compile(r"input|^(x|in|inp)(\b|_|\d)|image|feed", re.IGNORECASE)
_LIKE_AN_OUTPUT = re.compile(r"out|^y(\b|_|\d)|pred|result|expect|ref|gold", re.IGNORECASE)


class Names(collections.defaultdict[str, list[ir.Value]]):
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


def find_feeds(
    program: Program, arrays: Mapping[str, Array], named: Names, given: Feeds
) -> tuple[dict[str, str], dict[str, Any]]:
    """Where names do not settle which arrays are the inputs, or in which layout, the best outputs do."""
    choices: dict[str, list[tuple[str, Array]]] = {}
    for value in program.graph.inputs:
        meta, own = meta_of(value), [name for name in arrays if value in named[name]]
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


class Pairing:
    """Gives each array a value: by name, else by nearness, and at last an output that is left by its shape."""

    def __init__(self, program: Program, catalogue: Catalogue, arrays: Mapping[str, Array], named: Names) -> None:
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
