"""Puts a model through every check, and keeps account of those that could not be made."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from refrt.errors import InvalidModelError, RefrtError, UnsupportedError, listed, quoted
from refrt.model import graphs, native
from refrt.model.files import files_of
from refrt.model.source import ModelSource
from refrt.session.loading import load_model
from refrt.values import dtypes
from refrt_conformance import axes
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.program import Program, varying_values
from refrt_conformance.arbiter.trial import Trial
from refrt_conformance.case import Feeds
from refrt_conformance.check import file_rules, float16, node_rules, notes, numbers, sizes
from refrt_conformance.check.declarations import Declaration, contradictions, declarations
from refrt_conformance.check.findings import Finding, Kind, Report, Severity
from refrt_conformance.check.run import Failure, Run
from refrt_conformance.diff.hearing import Progress, quietly
from refrt_conformance.results import one_line

_MAX_DETAIL = 400
_NEEDS_A_RUN = "Declarations, dynamic axes, NaN, overflow and the ranks of computed inputs"


def check(
    model: Path, data_sets: Callable[[], Sequence[Feeds]], is_given: bool, progress: Progress = quietly
) -> Report:
    """Raises for a file that holds no model, and for feeds that its inputs do not take.

    Args:
        data_sets: It is called once the model has loaded.
        is_given: Whether the user vouches for the feeds. A failure on generated ones may be their own fault.
    """
    source, report = load_model(model, None).source, Report()
    try:
        program = Program(model)
    except InvalidModelError as error:
        if not all(path.exists() for path in files_of(model)):  # The model may be sound, but its weights are missing.
            raise
        message, _, remedy = str(error).partition("\n")
        report.findings.append(Finding(Severity.ERROR, Kind.SPEC, message, remedy or "Export the model again."))
        report.unchecked.append("All else, since the model does not load.")
        return report
    _Examination(source, program, Trial(model, []).is_tflite, report, progress).run(data_sets(), is_given)
    order = {member: rank for rank, member in enumerate([*Severity, *Kind])}
    report.findings = sorted(dict.fromkeys(report.findings), key=lambda f: (order[f.severity], order[f.kind]))
    return report


class _Examination:
    def __init__(
        self, source: ModelSource, program: Program, is_tflite: bool, report: Report, progress: Progress
    ) -> None:
        self._source, self._program, self._is_tflite = source, program, is_tflite
        self._report, self._progress = report, progress
        self._declared: list[Declaration] = [] if is_tflite else declarations(source, program)
        self._runs: dict[str, Run] = {}
        """Those that came to their end, by the words that tell them apart."""

    def run(self, data_sets: Sequence[Feeds], is_given: bool) -> None:
        report, program = self._report, self._program
        attempts = self._attempt_all(data_sets, is_given)
        if self._is_tflite:
            report.unchecked.append("The rules and the declarations of the TFLite format. refrt knows those of ONNX.")
        else:
            self._check_rules(attempts)
            report.findings += notes.other_operators(program)
        report.findings += notes.unused_inputs(program)
        if not self._runs:
            return
        runs = list(self._runs.values())
        self._check_runs()
        self._progress("Trying other sizes", 0, 1)
        sizes.check_axes(runs, self._declared, report)
        report.unchecked += self._gaps(runs)

    def _attempt_all(self, data_sets: Sequence[Feeds], is_given: bool) -> list[Run]:
        attempts = {}
        try:
            for number, feeds in enumerate(data_sets):
                self._progress("Running the model", number, len(data_sets))
                attempts[f" in data set {number}" if len(data_sets) > 1 else ""] = Run(self._program, feeds)
        except UnsupportedError as error:
            self._report.unchecked.append(f"{_NEEDS_A_RUN}, since refrt cannot run the model: {_brief(error)}")
            return []
        self._runs = {where: run for where, run in attempts.items() if run.failure is None}
        for where, run in attempts.items():
            if run.failure is not None:
                self._explain_failure(run, run.failure, where, is_given)
        return [*attempts.values(), *self._runs.values()]

    def _explain_failure(self, run: Run, failure: Failure, where: str, is_given: bool) -> None:
        report, node = self._report, failure.node
        if _divides_integers_by_zero(failure):
            deed = f"divides an integer by zero{where}, which ends the run"
            report.findings.append(Finding.at(node, Severity.ERROR, Kind.NUMBERS, deed, numbers.DOMAIN_REMEDY))
        elif is_given or self._fails_on_any_feeds(run, failure):
            message = f"the model fails{where or (' on the given inputs' if is_given else '')}: {_brief(failure.error)}"
            remedy = "Mend that node, or declare the inputs with the sizes that it takes."
            report.findings.append(Finding.blaming(node, Severity.ERROR, Kind.RUN, message, remedy))
        if self._runs:
            return
        self._progress("Looking for sizes that work", 0, 1)
        if (feeds := sizes.working_feeds(run, self._declared)) is None:
            advice = "" if is_given else " Give inputs with -i, or sizes with --dim or --shape."
            reason = "the model does not run" if is_given else f"the generated inputs fail: {_brief(failure.error)}"
            report.unchecked.append(f"{_NEEDS_A_RUN}, since {reason.rstrip('.')}.{advice}")
            return
        self._runs[""] = Run(self._program, feeds)
        shapes = ", ".join(
            f"{quoted(n)} as {list(x.shape)}" for n, x in feeds.items() if np.shape(run.feeds[n]) != np.shape(x)
        )
        message = f"the model was checked with {shapes}, since the first sizes fail: {_brief(failure.error)}"
        remedy = "Choose other sizes with --dim or --shape."
        report.findings.append(Finding.blaming(node, Severity.NOTE, Kind.AXIS, message, remedy))

    def _fails_on_any_feeds(self, run: Run, failure: Failure) -> bool:
        """Whether the node is malformed, or neither a size nor an index comes from the feeds."""
        varying = varying_values(self._program, through_shapes=False)
        upstream = [*graphs.ancestors(graphs.operands(failure.node)), failure.node]
        steering = (v for node in upstream for v in (*node.inputs, *node.outputs) if v in varying)
        has_choices = axes.dynamic_axes(self._program, run.feeds) or _without_shape(self._program)
        is_fixed = not has_choices and all(graphs.dtype_of(value) in dtypes.FLOATS for value in steering)
        return is_fixed or isinstance(failure.error, InvalidModelError)

    def _check_rules(self, attempts: Sequence[Run]) -> None:
        found = list(file_rules.breaches(self._source.proto))
        for node in self._program.graph.all_nodes():
            seen = [run.breaches[node] for run in attempts if node in run.breaches]
            found += next(filter(None, seen), []) if seen else self._breaches_without_a_run(node)
        self._report.findings += found
        if all(finding.severity != Severity.ERROR for finding in found):  # Or else it would repeat one of them.
            try:
                self._report.findings += filter(None, [file_rules.checker_complaint(self._source.proto)])
            except native.NativeError as error:
                self._report.unchecked.append(f"The rules that only onnx's checker knows: {_brief(error)}")

    def _breaches_without_a_run(self, node: ir.Node) -> list[Finding]:
        try:
            kernel = self._program.kernel(node, False)
        except UnsupportedError:
            return []
        return list(node_rules.breaches(node, kernel, [graphs.constant(value) for value in node.inputs]))

    def _check_runs(self) -> None:
        report, runs = self._report, list(self._runs.values())
        contradicted: dict[ir.Value, Finding] = {}
        troubles: dict[str | None, Finding] = {}
        for done, (where, run) in enumerate(self._runs.items()):
            self._progress("Following the numbers", done, len(runs))
            for contradiction in contradictions(self._declared, run.forms):
                contradicted.setdefault(contradiction.declaration.value, contradiction.finding(where))
            report.runs.append(LiteralRun(self._program, run.feeds))
            if (trouble := numbers.first_trouble(run, report.runs[-1])) is not None:
                troubles.setdefault(
                    trouble.node, dataclasses.replace(trouble, message=f"{trouble.message[:-1]}{where}.")
                )
        is_spoiled = any(trouble.severity == Severity.ERROR for trouble in troubles.values())
        report.findings += [*contradicted.values(), *troubles.values(), *notes.open_results(report.runs)]
        report.findings += float16.overflows(runs, report.runs, is_spoiled)
        report.peaks = {node: extent.peak for node, extent in float16.extents(runs).items()}

    def _gaps(self, runs: Sequence[Run]) -> Iterator[str]:
        """What the runs have not reached."""
        program = self._program
        if idle := [node for node in program.graph.all_nodes() if all(node not in run.breaches for run in runs)]:
            yield f"The results of the nodes that these inputs do not reach: {listed(map(graphs.node_name, idle))}."
        if shapeless := _without_shape(program):
            yield f"Other sizes of {listed(shapeless)}, for want of a declared tensor shape."
        if functions := [function.name for function in self._source.proto.functions if function.value_info]:
            yield f"The value_info within the functions {listed(functions)}."


def _without_shape(program: Program) -> list[str]:
    fed = [value for value in program.graph.inputs if value.const_value is None]
    return [str(value.name) for value in fed if value.shape is None or not isinstance(value.type, ir.TensorType)]


def _divides_integers_by_zero(failure: Failure) -> bool:
    divisor = failure.inputs[-1] if failure.node.op_type in ("Div", "Mod") else None
    return divisor is not None and divisor.dtype in dtypes.INTEGERS and not divisor.all()


def _brief(error: RefrtError | native.NativeError) -> str:
    return one_line(str(error), _MAX_DETAIL)
