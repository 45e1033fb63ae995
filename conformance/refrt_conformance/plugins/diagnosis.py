"""Shrinks a failure, and finds out by experiment what kind of bug it is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import onnx
from onnx import helper

from refrt.errors import RefrtError
from refrt.model.tensors import read_tensor
from refrt.values import dtypes
from refrt.values.arrays import Array, describe
from refrt_conformance.arbiter.envelope import MAX_LANES
from refrt_conformance.arbiter.precision import Standard
from refrt_conformance.arbiter.trial import Arbiter, Fault, FaultKind, Observation, Trial
from refrt_conformance.backends.base import Model
from refrt_conformance.case import Tolerance
from refrt_conformance.comparison import close, is_float, widened
from refrt_conformance.diff.findings import Evidence
from refrt_conformance.diff.narrow import narrow
from refrt_conformance.diff.witness import Witness
from refrt_conformance.plugins.hosting import SECOND_RUN, Outcome, proto_of
from refrt_conformance.results import Status, one_line

_SHRINK_SECONDS = 10
_TRIES = 3
_MAX_SHOWN_NODES = 6
_PLAINLY_WRONG = Tolerance(rtol=1e-5, atol=0)


class Experiment(Protocol):
    def __call__(self, trial: Trial, fill: int | None = ..., streams: bool = ...) -> Outcome:
        """The failed use again, in a new process. It may fill outputs otherwise, and do without streams."""


@dataclass(frozen=True)
class Finding:
    trial: Trial
    outcome: Outcome
    causes: list[str]
    """What the experiments have shown."""


@dataclass(frozen=True)
class _PluginWitness(Witness):
    """Lets `narrow` try smaller models as the check does."""

    experiment: Callable[[Trial], Outcome] | None = None

    def test(self, trial: Trial, lanes: int = MAX_LANES) -> Evidence | None:
        assert self.experiment is not None
        try:
            arbiter = Arbiter(trial)
        except RefrtError:
            return None
        outcome = self.experiment(trial)
        return _evidence(arbiter, outcome) if outcome.failed else None

    def optimizers(self, model: Model) -> list[str]:
        return []


def _evidence(arbiter: Arbiter, outcome: Outcome) -> Evidence:
    kind = FaultKind.VALUES if outcome.status == Status.WRONG else FaultKind(outcome.status)
    wrong = tuple(arbiter.program.output_names) if outcome.outputs else ()
    return Evidence(arbiter, Observation(outcome.status), Fault(kind, outcome.reason, wrong))


def diagnose(
    trial: Trial,
    outcome: Outcome,
    use: str,
    experiment: Experiment,
    quick: Callable[[Trial], Outcome],
    standard: Standard,
) -> Finding:
    """`quick` is the experiment in one process for all, which serves for shrinking.

    A harder use names its bug itself, and a hang is too slow to try again.
    """
    if outcome.status == Status.TIMEOUT or use != "results":
        return Finding(trial, outcome, [])
    again = _failure_of(trial, experiment)
    if again is None:
        cause = "A new process gets it right, so the plugin keeps state from an earlier session, or has a race."
        return Finding(trial, outcome, [cause])
    witness = _PluginWitness(None, "", standard, experiment=quick)
    small = narrow(witness, _evidence(Arbiter(trial), again), _SHRINK_SECONDS)[0].arbiter.trial
    if (shrunk := _failure_of(small, experiment)) is not None:
        trial, again = small, shrunk
    causes = [*_of_conditions(trial, again, experiment), *(_of_values(trial, again, standard) if again.outputs else ())]
    return Finding(trial, again, causes)


def _failure_of(trial: Trial, experiment: Experiment, **changes: bool) -> Outcome | None:
    return next((outcome for _ in range(_TRIES) if (outcome := experiment(trial, **changes)).failed), None)


def _of_conditions(trial: Trial, outcome: Outcome, experiment: Experiment) -> Iterator[str]:
    """What the failure needs."""
    graph = proto_of(trial).graph
    if not _failure_of(trial, experiment, streams=False):
        yield "It is right without a stream, so work runs out of the stream's order, or memory is freed too early."
        return
    if outcome.detail.startswith(SECOND_RUN):
        yield "The first run is right, so it keeps a stale pointer or value between runs."
    elif outcome.left_unwritten and _is_right_at_first(experiment(trial, fill=0)):
        yield "It is right if the output starts as zeros, so it accumulates into the output, or leaves zeros unwritten."
    elif outcome.left_unwritten:
        yield "Some elements are never written, or come from memory that is uninitialized or no longer valid."
    if len(trial.feeds) > 1 and not any(experiment(Trial(trial.model, [feeds])).failed for feeds in trial.feeds):
        yield "Each data set is right in a session of its own: it keeps a stale shape, pointer or value between runs."
    if graph.initializer and experiment(_without_initializers(trial)).status == Status.PASS:
        yield "It is right if the initializers are fed as inputs, so it mishandles constants."
    if len(graph.node) > 1 and len(trial.feeds) == 1:
        read = [name for node in graph.node for name in node.input]
        shown = " and an intermediate value is also an output" * any(output.name in read for output in graph.output)
        twice = " and a value is read twice" * (len(set(read)) < len(read))
        yield f"It needs {len(graph.node)} nodes together{shown}{twice}, so the fault is in how it fuses them."
    inputs = _inputs(trial)
    if any(x.size == 0 for x in inputs):
        yield "An input is empty."
    elif len(graph.node) == 1 and len(inputs) == 2 and inputs[0].shape != inputs[1].shape:
        yield from ["The operands differ in shape: look at broadcasting."] * _is_cured_by_broadcasting(
            trial, experiment
        )


def _is_right_at_first(outcome: Outcome) -> bool:
    return outcome.status == Status.PASS or outcome.detail.startswith(SECOND_RUN)


def _inputs(trial: Trial) -> list[Array]:
    given = (*trial.feeds[-1].values(), *map(read_tensor, proto_of(trial).graph.initializer))
    return [x for x in given if isinstance(x, np.ndarray)]


def _without_initializers(trial: Trial) -> Trial:
    model = proto_of(trial)
    weights = {tensor.name: read_tensor(tensor) for tensor in model.graph.initializer}
    model.graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    del model.graph.initializer[:]
    return Trial(model, [{**feeds, **weights} for feeds in trial.feeds])


def _is_cured_by_broadcasting(trial: Trial, experiment: Experiment) -> bool:
    fed = _without_initializers(trial)
    model, feeds = proto_of(fed), fed.feeds[-1]
    try:
        full = dict(zip(feeds, map(np.array, np.broadcast_arrays(*feeds.values())), strict=True))
    except ValueError:
        return False
    for value in model.graph.input:
        value.type.CopyFrom(helper.make_tensor_type_proto(value.type.tensor_type.elem_type, full[value.name].shape))
    return experiment(Trial(model, [full])).status == Status.PASS


def _of_values(trial: Trial, outcome: Outcome, standard: Standard) -> Iterator[str]:
    """What the wrong outputs look like."""
    arbiter, observation = Arbiter(trial), Observation(Status.PASS, outputs=outcome.outputs)
    for text, model in _misreadings(proto_of(trial)):
        try:
            if Arbiter(Trial(model, trial.feeds)).fault(observation, standard) is None:
                yield f"The result is what it would be {text}."
                return
        except RefrtError:
            continue
    got, expected = outcome.outputs[-1][0], arbiter.runs[-1].outputs[0]
    if not (is_float(got) and is_float(expected) and got.shape == expected.shape):
        return
    if np.isfinite(widened(got)).all() and (coarser := arbiter.explaining(observation, standard.coarser())):
        name = coarser.precision
        yield f"Narrow arithmetic, in {name}, would explain it. If that is meant, add --precision {name}."
        return
    wrong = ~close(got, expected, _PLAINLY_WRONG)
    unusual = [~np.isfinite(widened(x)) for x in (expected, *_inputs(trial)) if x.shape == got.shape and is_float(x)]
    if wrong.any() and np.logical_or.reduce(unusual)[wrong].all():
        yield "It is wrong only where an input or the result is NaN or infinite."
    elif wrong.any() and (first := int(np.argmax(wrong))) > 0 and wrong.ravel()[first:].mean() > 0.9:
        yield f"It is right before element {first:,} of {wrong.size:,}: look at the tail, or at the edge of a block."


def _misreadings(original: onnx.ModelProto) -> Iterator[tuple[str, onnx.ModelProto]]:
    """The models that a plugin with a common mistake would compute in place of this one."""
    for position, node in enumerate(original.graph.node[:_MAX_SHOWN_NODES]):
        changes = [(f"with the operands of {node.op_type} swapped", None)] * (len(set(node.input)) == 2)
        for text, dropped in (*changes, *((f"without the attribute {a.name}", a) for a in node.attribute)):
            model = onnx.ModelProto.FromString(original.SerializeToString())
            changed = model.graph.node[position]
            if dropped is None:
                changed.input.reverse()
            else:
                changed.attribute.remove(dropped)
            yield text, model


def model_text(trial: Trial) -> str:
    """The nodes and the inputs in one line, as in `y = Sub(a, b), with a: float32[3], b: constant float32[]`."""
    graph = proto_of(trial).graph
    short = {name: f"n{number}" for number, name in enumerate(_long_names(graph))}

    def names(given: Sequence[str]) -> str:
        return ", ".join(short.get(name, name) for name in given)

    nodes = [f"{names(node.output)} = {node.op_type}({names(node.input)})" for node in graph.node[:_MAX_SHOWN_NODES]]
    nodes += [f"and {len(graph.node) - _MAX_SHOWN_NODES} more"] * (len(graph.node) > _MAX_SHOWN_NODES)
    kinds = {name: " then ".join(dict.fromkeys(describe(f[name]) for f in trial.feeds)) for name in trial.feeds[0]}
    for tensor in graph.initializer:
        kinds[tensor.name] = f"constant {dtypes.display_name(dtypes.from_code(tensor.data_type))}{list(tensor.dims)}"
    inputs = ", ".join(f"{short.get(name, name)}: {kind}" for name, kind in kinds.items())
    return one_line(f"{'; '.join(nodes)}{', with long names that start alike' * bool(short)}, for {inputs}", 500)


def _long_names(graph: onnx.GraphProto) -> list[str]:
    return list(dict.fromkeys(name for node in graph.node for name in (*node.input, *node.output) if len(name) > 40))
