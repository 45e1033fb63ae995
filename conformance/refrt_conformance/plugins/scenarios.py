"""The harder uses of a plugin. Each takes a trial, runs in a child, and raises what it finds."""

import contextlib
import gc
import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

import refrt
from refrt.errors import ProviderError, RefrtError, quoted
from refrt.model.tensors import read_tensor
from refrt.values import dtypes
from refrt.values.arrays import describe
from refrt_capi.abi import trace
from refrt_capi.api.kernel_calls import KernelContext
from refrt_capi.check.guards import Lag, supervised
from refrt_capi.check.subject import Subject
from refrt_capi.host.memory import PluginMemory
from refrt_capi.host.programs import NativeProgram
from refrt_conformance.arbiter.trial import Trial, observe_here
from refrt_conformance.backends import open_backend
from refrt_conformance.backends.base import Declined, Settings
from refrt_conformance.backends.plugin_names import IN_ONNXRUNTIME, with_options
from refrt_conformance.case import EXACT, Feeds
from refrt_conformance.comparison import describe_wrong_elements, identical, mismatch, widened
from refrt_conformance.plugins.hosting import Failure, Judge, Rules, proto_of, require_no_leak, run, session_of
from refrt_conformance.results import Status

_RUNS, _SESSIONS = 16, 5
"""In one window of a count of leaks."""
_REPEATS, _REPEAT_SECONDS = 1100, 3
"""The seconds are the processor's, so that a busy machine makes no fewer runs."""
_THREADS, _THREAD_ROUNDS, _PAUSE_SECONDS = 4, 2, 1e-4
_FOREIGN_DOMAIN = "org.example"


def exact(subject: Subject, rules: Rules, trial: Trial) -> None:
    """For operators that IEEE 754 defines bit for bit, in three points on which the judge is lenient."""
    (expected,) = Judge(subject, rules, trial).arbiter.runs[0].outputs
    with session_of(subject, trial.model) as session:
        (got,) = run(session, trial.feeds[0])
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        raise Failure(f"the output is {describe(got)}, expected {describe(expected)}")
    ours, theirs = widened(expected), widened(got)
    has_signed_zeros = proto_of(trial).graph.node[0].op_type != "Relu"
    kinds = {
        "it turns NaN into a number": np.isnan(ours) & ~np.isnan(theirs),
        "it flushes subnormal numbers to zero": (theirs == 0) & (ours != 0),
        "it loses the sign of a zero": (theirs == ours) & (np.signbit(theirs) != np.signbit(ours)) & has_signed_zeros,
        "it departs from IEEE 754": ~identical(ours, theirs),
    }
    for text, wrong in kinds.items():
        if wrong.any():
            raise Failure(f"{text}: {describe_wrong_elements(got, expected, wrong)}")


def foreign(subject: Subject, rules: Rules, trial: Trial) -> None:
    """An operator of another domain is another operator, whatever its name."""
    model = proto_of(trial)
    node = model.graph.node[-1]
    node.domain = _FOREIGN_DOMAIN
    model.opset_import.append(helper.make_opsetid(_FOREIGN_DOMAIN, model.opset_import[-1].version))
    with contextlib.suppress(Declined, RefrtError), session_of(subject, model):
        raise Failure(
            f"it claims a node of the domain {quoted(_FOREIGN_DOMAIN)}, only because it is named {node.op_type}"
        )


def refusal(subject: Subject, rules: Rules, trial: Trial) -> None:
    """The second of three data sets is invalid. The plugin must say so, leak nothing over it, and go on."""
    before, invalid, after = trial.feeds
    judge = Judge(subject, rules, Trial(trial.model, [before, after]))
    operands = " and ".join(map(describe, invalid.values()))

    def refused() -> None:
        try:
            run(session, invalid)
        except RefrtError as error:
            if "reported success" not in str(error):
                return
        raise Failure(f"it swallows an error, or makes no check: it reports success for {operands}, which do not fit")

    with session_of(subject, trial.model) as session:
        memory, first = _memory_of(session, before), run(session, before)
        require_no_leak("failed run", refused, memory, _RUNS)
        judge.require([first, run(session, after)], "after a run that failed: ")


def repeats(subject: Subject, rules: Rules, trial: Trial) -> None:
    judge, deadline = Judge(subject, rules, trial), time.process_time() + _REPEAT_SECONDS
    with session_of(subject, trial.model) as session:
        first = [run(session, feeds) for feeds in trial.feeds]
        for done in range(len(first), _REPEATS, len(first)):
            outputs = [run(session, feeds) for feeds in trial.feeds]
            if mismatch(outputs, first, EXACT) is not None:
                judge.require(outputs, f"after {done} right runs of one session: ")
            if time.process_time() > deadline:
                return


def neighbours(subject: Subject, rules: Rules, trial: Trial) -> None:
    """Two sessions, whose models differ only in their weights and whose lives overlap."""
    other = with_other_weights(trial)
    judges = Judge(subject, rules, trial), Judge(subject, rules, other)
    with contextlib.ExitStack() as stack:
        with session_of(subject, trial.model) as first:
            run(first, trial.feeds[0])
            second = stack.enter_context(session_of(subject, other.model))
            judges[1].require(_run_all(second, trial), "in a second session, whose model has other weights: ")
            judges[0].require(_run_all(first, trial), "once a second session has been made: ")
        judges[1].require(_run_all(second, trial), "once an earlier session has been closed: ")


def with_other_weights(trial: Trial) -> Trial:
    model = proto_of(trial)
    for tensor in model.graph.initializer:
        if (value := read_tensor(tensor)).dtype in dtypes.FLOATS:
            tensor.CopyFrom(numpy_helper.from_array(np.flip(value), tensor.name))
    return Trial(model, trial.feeds)


def threads(subject: Subject, rules: Rules, trial: Trial) -> None:
    """Several threads on one session, on which the host makes them take turns if the plugin asks; and on one each."""
    judge = Judge(subject, rules, trial)
    for count, when in ((1, "in concurrent runs of one session"), (_THREADS, "in concurrent sessions")):
        with contextlib.ExitStack() as stack:
            sessions = [stack.enter_context(session_of(subject, trial.model)) for _ in range(count)]
            try:
                all_outputs = _run_together(sessions * (_THREADS // count), trial)
            except RefrtError as error:
                raise Failure(f"{when}, and only there: {error}", Status.ERROR) from error
        for outputs in all_outputs:
            judge.require(outputs, f"{when}, which must share some state: ")


def _run_together(sessions: list[refrt.InferenceSession], trial: Trial) -> list[list[list[Any]]]:
    start, count = threading.Barrier(len(sessions)), len(trial.feeds)

    def work(number: int) -> list[list[list[Any]]]:
        """Each thread starts at another data set."""
        order = [(number + step) % count for step in range(count)]
        start.wait()
        rounds = [{at: run(sessions[number], trial.feeds[at]) for at in order} for _ in range(_THREAD_ROUNDS)]
        return [[outputs[at] for at in range(count)] for outputs in rounds]

    with _pausing(), ThreadPoolExecutor(len(sessions)) as pool:
        return [outputs for rounds in pool.map(work, range(len(sessions))) for outputs in rounds]


@contextlib.contextmanager
def _pausing() -> Iterator[None]:
    """A thread gives way whenever the plugin calls the host, so that runs interleave on any number of cores."""

    def pause(line: str) -> None:
        if line.startswith("<"):
            time.sleep(_PAUSE_SECONDS)

    trace.listeners.append(pause)
    try:
        yield
    finally:
        trace.listeners.remove(pause)


def streams(subject: Subject, rules: Rules, trial: Trial) -> None:
    judge = Judge(subject, rules, trial)
    with contextlib.closing(subject.create()) as provider:
        if not provider.stream_count or rules.fill is None:
            raise Declined("the plugin has no streams, or its copies are faulty")
    with session_of(subject, trial.model) as session, supervised(Lag()):
        when = "when its stream is busy, so work runs out of the stream's order or memory is freed too early: "
        judge.require(_run_all(session, trial), when)


def growth(subject: Subject, rules: Rules, trial: Trial) -> None:
    """Neither a run nor a session may leave more behind than the one before it."""

    def whole_session() -> None:
        with session_of(subject, trial.model) as session:
            run(session, trial.feeds[0])

    with session_of(subject, trial.model) as session:
        memory, turns = _memory_of(session, trial.feeds[0]), iter(range(2**31))
        require_no_leak("run", lambda: run(session, trial.feeds[next(turns) % len(trial.feeds)]), memory, _RUNS)
        require_no_leak("session", whole_session, memory, _SESSIONS)


def _memory_of(session: refrt.InferenceSession, feeds: Feeds) -> PluginMemory | None:
    found = []

    def note(program: NativeProgram, call: KernelContext, stream: object) -> None:
        found.append(program.ep.memory)
        program.compute(call)

    with supervised(note):
        run(session, feeds)
    return next(iter(found), None)


def _run_all(session: refrt.InferenceSession, trial: Trial) -> list[list[Any]]:
    return [run(session, feeds) for feeds in trial.feeds]


def in_onnxruntime(subject: Subject, rules: Rules, trial: Trial) -> None:
    """It calls some things that refrt does not, such as the Memcpy kernels. Its process must host no other."""
    options = {key: value for key, value in subject.options if not key.startswith("refrt.")}
    (backend,) = with_options([IN_ONNXRUNTIME + os.fspath(subject.argument)], options)
    try:
        opened = open_backend(backend)
    except ProviderError as error:
        raise Declined(str(error)) from error
    seen = observe_here(backend, trial, settings := Settings(optimize=False, fallback=True))
    if seen.refused:
        raise Declined(seen.detail)
    if seen.status != Status.PASS:
        raise Failure(f"inside onnxruntime: {seen.detail}", seen.status)
    Judge(subject, rules, trial).require(seen.outputs, "inside onnxruntime: ")
    gc.freeze()  # Collections are then quick.
    prepared = opened.prepare(trial.model, settings)
    require_no_leak("run inside onnxruntime", lambda: prepared(trial.feeds[0]), None, _RUNS)
