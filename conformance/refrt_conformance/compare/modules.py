"""Compares a PyTorch module with the model that was exported from it."""

import collections
import contextlib
import itertools
import linecache
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import onnx_ir as ir

from refrt.errors import InvalidInputError, LimitError, RefrtError, UnsupportedError, listed, printable, quoted
from refrt.model import graphs
from refrt.model.source import ModelLike
from refrt.session.meta import IoMeta, meta_of
from refrt.values import dtypes
from refrt.values.arrays import Array, Value, describe
from refrt_conformance import axes
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.precision import Precision, Standard
from refrt_conformance.arbiter.program import Compute, Program, literally
from refrt_conformance.case import Feeds
from refrt_conformance.compare.blame import Blame, blame
from refrt_conformance.compare.departures import Measure, Verdict
from refrt_conformance.compare.findings import check_tolerance
from refrt_conformance.compare.layouts import fits, retyped
from refrt_conformance.compare.nearness import Catalogue, Match
from refrt_conformance.compare.runs import literal_values
from refrt_conformance.compare.scopes import described_program, scopes_of, source_line
from refrt_conformance.compare.spots import is_blank
from refrt_conformance.compare.trace import ModuleCall, Result, Trace
from refrt_conformance.compare.variations import variations
from refrt_conformance.results import one_line

_MAX_GUESSES = 24
_MAX_VARIED = 4
"""On how many inputs another answer of one look at data is compared. Two branches may meet at a single one."""
_MAX_DETAIL = 400


@dataclass
class ModuleComparison:
    """The result of `compare_module`. It is true if the module and the model agree, and prints as a report."""

    held_to: str = "rounding"
    outputs: dict[str, float] = field(default_factory=dict)
    """The relative L2 error of each of the model's outputs: on the inputs that show a departure, else the example."""
    module: str | None = None
    """The first that departs, as `named_modules` names it. The whole is ""."""
    source: str | None = None
    """Its line, as "file:line"."""
    node: str | None = None
    """Where the model begins to compute something else."""
    findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def agrees(self) -> bool:
        """Whether there is no finding."""
        return not self.findings

    def __bool__(self) -> bool:
        return self.agrees

    def __str__(self) -> str:
        verdict = [f"The model agrees with the module to within {self.held_to}."] if self.agrees else self.findings
        return "\n".join([*verdict, *(f"Note: {note}" for note in self.notes)])


def compare_module(
    module: Any,
    args: Any,
    model: ModelLike,
    *,
    kwargs: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    precision: str = "model",
) -> ModuleComparison:
    """Names the first module whose result the exported model does not reproduce.

    The two are compared on the example, on inputs that turn the module's branches on data, and at other sizes of the
    model's dynamic axes. The module runs in evaluation mode, and is left as it was.

    Args:
        module: A `torch.nn.Module`.
        args: Its example inputs, as for `torch.onnx.export`.
        model: What `refrt.load` takes, or what `torch.onnx.export` has returned.
        tolerance: The relative L2 error that is fine. Without one, that is rounding; or 0.01 for a narrower model.
        precision: What the module computes in where that is coarser than its types, such as "tf32" on a GPU.
    """
    try:
        from refrt_conformance.compare.recording import Recorder
    except ModuleNotFoundError as error:
        raise UnsupportedError(f"a module cannot be compared without torch: {error}.\nInstall torch.") from error
    if precision not in list(Precision):
        raise InvalidInputError(f"there is no precision {quoted(precision)}.\nGive one of {listed(Precision)}.")
    if tolerance is not None and precision != Precision.MODEL:
        raise InvalidInputError("a precision says what rounding is, but a tolerance replaces that.\nGive only one.")
    program = described_program(getattr(model, "model_proto", model))
    return compare_source(Recorder(module, args, kwargs), program, tolerance, Standard(Precision(precision)))


class Source(Protocol):
    """A module with its example inputs, as `Recorder` describes it."""

    inputs: dict[str, Any]
    tensors: dict[str, Array]
    paths: dict[str, str]
    is_training: bool

    def __call__(self, changed: Mapping[str, Array]) -> Trace: ...


def compare_source(source: Source, program: Program, tolerance: float | None, standard: Standard) -> ModuleComparison:
    check_tolerance(tolerance)
    example = source({})
    hearing = _Hearing(source, program, example, tolerance, standard)
    result = hearing.hear("", {}, example)
    if result.agrees:
        others = itertools.chain(hearing.other_branches(result.notes), hearing.other_sizes())
        result = next((other for trial in others if not (other := hearing.hear(*trial)).agrees), result)
    if source.is_training:
        result.notes.append("The module is in training mode. It was compared as it runs after .eval().")
    return result


_Trial = tuple[str, dict[str, Array], Trace]
"""Words for a change of the inputs, the tensors that are changed, and what the module does with them."""
_Place = tuple[str, str | None]
"""A module's path, and a line."""


class _Hearing:
    def __init__(
        self, source: Source, program: Program, example: Trace, tolerance: float | None, standard: Standard
    ) -> None:
        self._source, self._program, self._example = source, program, example
        self._tolerance, self._standard = tolerance, standard
        self._metas = {str(v.name): meta_of(v) for v in program.graph.inputs if v.const_value is None}
        self._scopes = {node: source.paths.get(p, p) for node, p in scopes_of(program.graph, source.paths).items()}
        guesses = list(itertools.islice(self._guesses(), _MAX_GUESSES))
        if not guesses:
            wanted = ", ".join(f"{quoted(name)} as {meta.description}" for name, meta in self._metas.items())
            given = ", ".join(f"{quoted(name)} as {describe(np.asarray(x))}" for name, x in source.inputs.items())
            raise InvalidInputError(
                f"the example inputs do not fit the model. It takes {wanted}, but the module gets {given or 'none'}.\n"
                "Give inputs like those of the export. An axis that is to vary must be exported as dynamic."
            )
        self._arguments = guesses[0] if len(guesses) == 1 else min(guesses, key=self._misfit)
        """For each of the model's inputs, the name of the module's."""

    def _guesses(self) -> Iterator[dict[str, str]]:
        """By name, and else in order. Exporters drop the arguments that they have not used, or have baked in."""
        by_name = {re.sub(r"\W", "_", name): name for name in self._source.inputs}
        named = {name: by_name[name] for name in self._metas if name in by_name}
        nameless = [name for name in self._metas if name not in named]
        free = [name for name in self._source.inputs if name not in named.values()]
        for chosen in itertools.combinations(free, len(nameless)):
            guess = named | dict(zip(nameless, chosen, strict=True))
            if all(_takes(self._metas[name], feed) for name, feed in self._feeds(guess, {}).items()):
                yield guess

    def _feeds(self, arguments: Mapping[str, str], changed: Mapping[str, Array]) -> Feeds:
        inputs = {**self._source.inputs, **changed}
        return {
            name: retyped(np.asarray(inputs[argument]), self._metas[name].dtype or dtypes.FLOAT32)
            for name, argument in arguments.items()
        }

    def _misfit(self, guess: Mapping[str, str]) -> float:
        try:
            outputs = self._program.run(self._feeds(guess, {}), literally)
        except RefrtError:
            return math.inf
        catalogue = Catalogue(dict(zip(self._program.outputs, outputs, strict=True)))
        nearest = (catalogue.matches(result.array)[:1] for result in self._example.outputs.values())
        return sum(min([1.0, *(match.error for match in found)]) for found in nearest)

    def other_branches(self, notes: list[str]) -> Iterator[_Trial]:
        """Inputs on which a look at data gives another answer than on the example. Those that never do are noted."""
        usual, turned = _answers(self._example), collections.Counter[_Place]()
        for words, changed in variations(self._source.tensors) if usual else ():
            if (trace := self._call(changed)) is not None:
                places = [place for place, answers in _answers(trace).items() if answers != usual.get(place)]
                turned.update(places)
                if any(turned[place] <= _MAX_VARIED for place in places):
                    yield words, changed, trace
        if lines := [f"in {quoted(path)} at {line}" for path, line in usual if not turned[path, line]]:
            notes.append(
                f"The module looks at data {', '.join(lines)}, and no input that was tried changed the "
                "answer. Tracing keeps only that answer, so compare again with inputs that give another."
            )

    def other_sizes(self) -> Iterator[_Trial]:
        feeds = self._feeds(self._arguments, {})
        for probe in axes.other_sizes(self._program, feeds):
            moved = {self._arguments[name]: x for name, x in probe.feeds.items() if x is not feeds[name]}
            changed = {
                n: x.astype(self._source.tensors[n].dtype) for n, x in moved.items() if n in self._source.tensors
            }
            if not isinstance(probe.error, LimitError) and (trace := self._call(changed)) is not None:
                yield f"when {probe.axis} has size {probe.size}", changed, trace

    def _call(self, changed: Mapping[str, Array]) -> Trace | None:
        try:
            return self._source(changed)
        except Exception:  # The inputs are made up, and the module need not take them.
            return None

    def hear(self, words: str, changed: Mapping[str, Array], trace: Trace) -> ModuleComparison:
        feeds, result = self._feeds(self._arguments, changed), ModuleComparison()
        try:
            run = LiteralRun(self._program, feeds)
        except InvalidInputError as error:
            wrong, measure = list(trace.outputs.values()), None
            catalogue = Catalogue(self._weights() | self._until_failure(feeds))
            symptoms = [f"The model does not run: {one_line(str(error), _MAX_DETAIL)}"]
        else:
            types = [x.dtype for x in (*self._source.tensors.values(), *(r.array for r in trace.outputs.values()))]
            measure = Measure(run, types, self._tolerance, self._standard)
            wrong, symptoms = self._judge_outputs(run, trace, measure, result, is_example=not words)
            if not wrong:
                return result
            catalogue = Catalogue(self._weights() | literal_values(run))
        found = blame(trace, wrong, catalogue, measure, self._scopes)
        result.module, result.source = found.call.path, found.line
        result.node = None if found.node is None else graphs.node_name(found.node)
        result.findings[:0] = [*_accusation(found, trace, words), *symptoms]
        return result

    def _weights(self) -> dict[ir.Value, Value]:
        return {value: graphs.constant(value) for value in self._program.graph.initializers.values()}

    def _until_failure(self, feeds: Feeds) -> dict[ir.Value, Value]:
        values = self._program.admit(feeds)

        def keeping(node: ir.Node, compute: Compute, inputs: list[Value]) -> list[Value]:
            results = compute(*inputs)
            values.update(zip(node.outputs, results, strict=True))
            return results

        with contextlib.suppress(InvalidInputError):
            self._program.run(feeds, keeping)
        return values

    def _judge_outputs(
        self, run: LiteralRun, trace: Trace, measure: Measure, result: ModuleComparison, is_example: bool
    ) -> tuple[list[Result], list[str]]:
        """The module's outputs that the model gets wrong, and a sentence on each."""
        values = dict(zip(self._program.output_names, self._program.outputs, strict=True))
        catalogue = Catalogue(dict(zip(self._program.outputs, run.outputs, strict=True)))
        places = _paired_outputs(trace, values, catalogue)
        if lost := [place for place in trace.outputs if place not in places.values()]:
            result.findings.append(f"The model has no output for the module's {listed(lost)}.")
        if extra := [name for name in values if name not in places]:
            result.findings.append(f"The module returns no tensor for the model's output {listed(extra)}.")
        expected = {name: trace.outputs[place] for name, place in places.items()}
        got = dict(zip(values, run.outputs, strict=True))
        alike = [name for name in expected if getattr(got[name], "shape", None) == expected[name].array.shape]
        verdicts = measure.verdicts(catalogue, {n: Match(values[n], expected[n].array, "", 0.0) for n in alike})
        for name in expected.keys() - set(alike):
            verdicts[name] = Verdict(math.inf, f"is {describe(got[name])}, expected {describe(expected[name].array)}")
        result.held_to, result.outputs = str(measure), {name: verdicts[name].error for name in expected}
        result.notes += [f"The output {quoted(name)} {v.remark}." for name, v in verdicts.items() if v.remark]
        wrong = [name for name in expected if verdicts[name].departure]
        if is_example and not wrong and all(is_blank(each.array) for each in expected.values()):
            result.findings.append("The module's outputs are empty or NaN throughout, so nothing was compared.")
        return [expected[n] for n in wrong], [f"The output {quoted(n)} {verdicts[n].departure}." for n in wrong]


def _answers(trace: Trace) -> dict[_Place, list[str]]:
    answers: dict[_Place, list[str]] = {}
    for read in trace.reads:
        answers.setdefault((read.call.path, read.line), []).append(read.answer)
    return answers


def _takes(meta: IoMeta, feed: Array) -> bool:
    return feed.dtype == meta.dtype and fits(feed.shape, meta.shape)


def _paired_outputs(trace: Trace, values: Mapping[str, ir.Value], catalogue: Catalogue) -> dict[str, str]:
    """The place in the module's results for each of the model's outputs: by name, by position, or else by nearness."""
    if values.keys() <= trace.outputs.keys() and not any(map(str.isdecimal, values)):
        return {name: name for name in values}
    if len(values) == len(trace.outputs):
        return dict(zip(values, trace.outputs, strict=True))
    options = [
        (m.error, str(m.value.name), place) for place, r in trace.outputs.items() for m in catalogue.matches(r.array)
    ]
    places: dict[str, str] = {}
    for _, name, place in sorted(options):
        if name not in places and place not in places.values():
            places[name] = place
    return places


def _accusation(found: Blame, trace: Trace, words: str) -> Iterator[str]:
    call = found.call
    count = sum(other.path == call.path for other in trace.calls)
    which = f", in call {call.number} of {count}" if count > 1 else ""
    yield f"The first module that departs is {_described(call)}{which}{f', {words}' if words else ''}."
    if found.line is not None:
        file, _, number = found.line.rpartition(":")
        yield f"  {found.line}: {printable(linecache.getline(file, int(number)).strip())}".removesuffix(": ")
    if found.read is not None:
        yield (
            "It looks at data there, and tracing keeps only the answer that the export's example gave. "
            "Compute with tensors instead, as torch.where and torch.cond do."
        )
    if found.folded_with is not None:
        yield f"The exporter has folded it and {_described(found.folded_with)} into one node; either may be wrong."
    if found.node is not None:
        line = source_line(found.node)
        origin = f", from {line}" if line and line != found.line else ""
        yield f"The model computes something else from {graphs.describe_node(found.node)} on{origin}."


def _described(call: ModuleCall) -> str:
    return f"{quoted(call.path)} ({call.kind})" if call.path else f"the outermost ({call.kind}), in its own forward"
