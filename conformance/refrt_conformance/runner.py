"""Runs cases on backends, each in a worker process, and judges what comes back."""

import copy
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from refrt.errors import ProviderError, RefrtError, quoted
from refrt_conformance import flaws, randomness
from refrt_conformance.backends import open_backend, opener, version_of
from refrt_conformance.backends.base import Backend, Declined, Settings, Unsupported
from refrt_conformance.case import Case, Content, DataSet
from refrt_conformance.comparison import mismatch
from refrt_conformance.results import AFTER_A_CRASH, Flaw, Flaws, Result, Status, printable, without_sources
from refrt_conformance.workers import Crashed, TimedOut, Worker, spread

Compare: TypeAlias = Callable[[Content, DataSet, Sequence[Any]], str | None]
"""Says what is wrong with a backend's outputs for a data set."""

_DEFAULT_TIMEOUT = 120.0
_MAX_MESSAGE_LENGTH = 4000


def backend_versions(backends: Sequence[str]) -> dict[str, str]:
    """Each backend's version. Raises if one cannot start, which is no finding about any case."""
    versions = {}
    for name in dict.fromkeys(backends):
        with Worker(_DEFAULT_TIMEOUT) as worker:
            try:
                versions[name] = worker.call(version_of, name)
            except (Crashed, TimedOut) as error:
                raise ProviderError(f"the backend {quoted(name)} does not start: {printable(str(error))}") from error
    return versions


def run_cases(
    backends: Sequence[str], cases: Sequence[Case], jobs: int, timeout: float = _DEFAULT_TIMEOUT
) -> Iterator[Result]:
    """The results as they come in. No process serves two backends, so that one cannot harm another's score."""
    for name in backends:

        def run(worker: Worker, case: Case, backend: str = name) -> Result:
            return run_case(worker, backend, case)

        yield from spread(run, cases, jobs, timeout, opener(name))


def run_case(worker: Worker, backend: str, case: Case) -> Result:
    start, second_tries = time.perf_counter(), worker.second_tries
    try:
        result = worker.call(result_of, backend, case)
    except (Crashed, TimedOut) as error:
        result = Result(backend, case.name, *status_of(error))
    is_shaky = result.status == Status.PASS and worker.second_tries > second_tries
    detail = AFTER_A_CRASH if is_shaky else printable(result.detail)
    return dataclasses.replace(result, detail=detail, seconds=time.perf_counter() - start)


def by_tolerance(content: Content, data_set: DataSet, outputs: Sequence[Any]) -> str | None:
    return mismatch(outputs, data_set.expected, content.tolerance, [value.name for value in content.model.graph.output])


def judge_case(backend: str, case: Case, compare: Compare = by_tolerance) -> tuple[Status, str]:
    """The status and the detail of `result_of`."""
    result = result_of(backend, case, compare)
    return result.status, result.detail


def result_of(backend: str, case: Case, compare: Compare = by_tolerance) -> Result:
    """Run one case in this process."""
    opened = open_backend(backend)
    try:
        content = case.load()
    except Exception as error:
        return Result(backend, case.name, Status.ERROR, f"the case cannot be read: {error}")
    try:
        with np.errstate(all="ignore"):
            status, detail, found = _judge(opened, content, compare)
    except Exception as error:
        return Result(backend, case.name, *status_of(error))
    return Result(backend, case.name, status, detail, flaws=found)


def _judge(backend: Backend, content: Content, compare: Compare) -> tuple[Status, str, Flaws | None]:
    """Every data set runs, so that a wrong one does not hide what becomes of the later ones."""
    run = backend.prepare(content.path or content.model, Settings())
    differences, note = [], ""
    found: dict[str, Flaw] = {}
    for number, data_set in enumerate(content.data_sets):
        outputs = run(copy.deepcopy(data_set.feeds))  # A backend may write to its inputs.
        difference = compare(content, data_set, outputs)
        if difference is not None and randomness.is_random(content.model, data_set.feeds):
            difference, note = randomness.mismatch(backend, content, data_set, outputs), "judged by distribution"
        if difference is not None:
            differences.append(f"data set {number}: {difference}" if len(content.data_sets) > 1 else difference)
            found |= flaws.measure(content, number, outputs)
    if not differences:
        return Status.PASS, note, None
    return Status.WRONG, differences[0], None if note else found


def status_of(error: Exception) -> tuple[Status, str]:
    """The result that an exception from a backend or a worker stands for."""
    kinds = {
        Declined: Status.DECLINED,
        Unsupported: Status.UNSUPPORTED,
        NotImplementedError: Status.UNSUPPORTED,
        Crashed: Status.CRASH,
        TimedOut: Status.TIMEOUT,
    }
    text = without_sources(str(error)[:_MAX_MESSAGE_LENGTH])
    for kind, status in kinds.items():
        if isinstance(error, kind):
            return status, text
    return Status.ERROR, text if isinstance(error, RefrtError) else f"{type(error).__name__}: {text}"
