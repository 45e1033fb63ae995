"""Whether two sets of a model's outputs agree: whether rounding alone sets each apart from the float64 run."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from refrt.errors import RefrtError, listed
from refrt.model import graphs
from refrt_conformance.arbiter.excuses import without_open_elements
from refrt_conformance.arbiter.open_questions import Openness
from refrt_conformance.arbiter.overflow import find_overflow
from refrt_conformance.arbiter.precision import STRICT, Precision, Standard
from refrt_conformance.arbiter.program import Program
from refrt_conformance.arbiter.trial import Arbiter, Observation, Trial
from refrt_conformance.backends.base import Model
from refrt_conformance.case import EXACT, Content, DataSet
from refrt_conformance.comparison import StructureError, mismatch, paired_tensors
from refrt_conformance.results import Status, one_line
from refrt_conformance.runner import by_tolerance


class NoArbiterError(Exception):
    """There is no float64 run to judge by, as for a model of compiled partitions."""


@dataclass(frozen=True)
class Agreement:
    problem: str | None = None
    """Why they do not agree, or why that cannot be told."""
    guilty: int | None = None
    """Which of the two is off by more than rounding."""
    is_decided: bool = True
    is_coarse: bool = False
    """Whether they differ visibly, in a model that amplifies rounding that much."""
    precision: Precision | None = None
    """The finest one at which the problem would be rounding."""


def agreement(
    trial: Trial,
    first: Mapping[str, Any],
    second: Mapping[str, Any],
    standard: Standard = STRICT,
    is_first_run: bool = True,
    program_of: Callable[[Model, str | None], Program] = Program,
) -> Agreement:
    """For a trial of one data set, on the outputs that `second` names.

    `is_first_run` matters to a model with state. A caller with many data sets passes a cached `program_of`.
    """
    names = list(second)
    sides = [[side[name] for name in names] for side in (first, second)]
    try:
        list(paired_tensors(sides[0], sides[1], names))
    except StructureError as error:
        return Agreement(str(error))
    if mismatch(sides[0], sides[1], EXACT) is None:
        return Agreement()
    try:
        arbiter = Arbiter(trial, program_of(trial.model, trial.signature))
    except RefrtError as error:
        raise NoArbiterError(one_line(str(error))) from error
    if arbiter.program.has_state and not is_first_run:
        raise NoArbiterError("the model carries state from its earlier runs")
    return judged(arbiter, [{name: side[name] for name in names} for side in (first, second)], standard)


def judged(arbiter: Arbiter, sides: list[Mapping[str, Any]], standard: Standard) -> Agreement:
    """Each side against the float64 run of the arbiter's first data set. A side may leave outputs out."""
    literal = list(zip(arbiter.program.output_names, arbiter.runs[0].outputs, strict=True))
    complete = [[side.get(name, own) for name, own in literal] for side in sides]
    rulings = [arbiter.rule(0, outputs, standard) for outputs in complete]
    # A runtime's choice of a reading cannot be seen from here, and nearly all read the spec as refrt does.
    open_nodes = {node: found for node, found in arbiter.questions.items() if found.openness != Openness.CHOICE}
    for guilty, (outputs, ruling) in enumerate(zip(complete, rulings, strict=True)):
        if ruling.deviations and open_nodes:
            outputs = without_open_elements(arbiter.runs[0], open_nodes, outputs)
            ruling = arbiter.rule(0, outputs, standard)
        if ruling.deviations:
            explaining = arbiter.explaining(Observation(Status.PASS, outputs=[outputs]), standard.coarser())
            return Agreement(
                ruling.deviations[0].detail, guilty, precision=explaining.precision if explaining else None
            )
    if any(ruling.deviations for ruling in rulings):
        node, found = min(open_nodes.items(), key=lambda pair: pair[1].openness.value)
        if found.openness == Openness.RANDOM:  # They do differ, though neither is to blame.
            return Agreement(f"{graphs.describe_node(node)} draws random values")
        return Agreement(f"the spec leaves {graphs.describe_node(node)} open: {found.text}", is_decided=False)
    is_coarse = any(ruling.undecided for ruling in rulings)
    if is_coarse and (overflow := find_overflow(arbiter.runs[0], standard)):
        return Agreement(str(overflow), is_decided=False, is_coarse=True)
    if doubtful := dict.fromkeys(name for outputs in complete for name in arbiter.doubtful(0, outputs, standard)):
        problem = f"rounding decides too much of {listed(doubtful)} to tell"
        return Agreement(problem, is_decided=False, is_coarse=True)
    return Agreement(is_coarse=is_coarse)


def by_the_judge(standard: Standard, content: Content, data_set: DataSet, outputs: Sequence[Any]) -> str | None:
    """A `Compare` for cases. A tolerance decides if the case states one, or if the judge cannot bear the case out."""
    names = [value.name for value in content.model.graph.output]
    if content.states_tolerance or len(outputs) != len(names):
        return by_tolerance(content, data_set, outputs)
    expected, got = (dict(zip(names, side, strict=True)) for side in (data_set.expected, outputs))
    try:
        found = agreement(Trial(content.path or content.model, [data_set.feeds]), expected, got, standard)
    except NoArbiterError:
        return by_tolerance(content, data_set, outputs)
    if found.problem is not None and found.guilty != 1:
        return by_tolerance(content, data_set, outputs)
    return found.problem and found.problem + (f"; {found.precision} would explain that" if found.precision else "")
