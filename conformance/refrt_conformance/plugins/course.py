"""The course of `refrt ep check`: the contract, what the plugin claims, and then the cases."""

import contextlib
import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from refrt.errors import RefrtError
from refrt_capi.check import contract
from refrt_capi.check.guards import POISON
from refrt_capi.check.subject import Subject
from refrt_conformance.arbiter.precision import Standard
from refrt_conformance.arbiter.trial import Trial
from refrt_conformance.case import Case
from refrt_conformance.cells.grid import Cell
from refrt_conformance.diff.hearing import Progress
from refrt_conformance.plugins import claims, contexts, hosting
from refrt_conformance.plugins.child import Child, Died
from refrt_conformance.plugins.diagnosis import Finding, diagnose
from refrt_conformance.plugins.hosting import Outcome, Rules, Use
from refrt_conformance.plugins.jobs import HARDER_USES, USES, Job
from refrt_conformance.results import Status

T = TypeVar("T")
R = TypeVar("R")

_MAX_HANGS = 3
"""While it is asked for its claims. Each costs the whole timeout."""
_PATIENCE: dict[Use, int] = {USES["repeats"]: 3, USES["leaks"]: 8, contexts.save_often: 8, contexts.restore_often: 8}
"""How many timeouts the uses get that make many runs or sessions."""
_MOST_CLAIMED = ("Add", "Relu", "MatMul")


@dataclass(frozen=True)
class Check:
    """One check of the contract, as the JSON report has it."""

    name: str
    status: str
    findings: list[str]
    notes: list[str]
    skipped: str | None
    calls: Mapping[str, str | None]

    def as_json(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "calls"} | dict(self.calls)


class Failed(NamedTuple):
    trial: Trial
    use: str
    """A model that fails in plain use is put to no harder one."""


class Lane(NamedTuple):
    """Takes one case at a time. Its cases share a process, as an application's sessions do."""

    main: Child
    real_host: Child
    thread: ThreadPoolExecutor


class Course:
    """Holds the child processes."""

    def __init__(
        self, subject: Subject, timeout: float, standard: Standard, on_trace: Callable[[str], None], jobs: int
    ) -> None:
        self._subject, self._timeout, self._on_trace = subject, timeout, on_trace
        self._rules = Rules(standard)
        self._stack = contextlib.ExitStack()
        self._lanes = [self._lane() for _ in range(jobs)]
        self.checks: list[Check] = []
        self.provider: str | None = None
        """The plugin's name as a provider, once it has shown that it can start a session."""

    def _child(self, subject: Subject | None = None) -> Child:
        return Child(subject or self._subject, self._timeout, self._on_trace)

    def _lane(self) -> Lane:
        main, real_host = (self._stack.enter_context(self._child()) for _ in range(2))
        self._stack.callback((thread := ThreadPoolExecutor(1)).shutdown, cancel_futures=True)
        for child in main, real_host:
            self._stack.callback(child.interrupt)
        return Lane(main, real_host, thread)

    def close(self) -> None:
        self._stack.close()

    def spread(self, work: Callable[[Lane, T], R], items: Sequence[T], alone: bool = False) -> Iterator[R]:
        """The results in order. Items are dealt out in turn, so that what a process has seen depends on no timing."""
        if alone or len(self._lanes) == 1:
            return (work(self._lanes[0], item) for item in items)
        futures = [lane.thread.submit(work, lane, item) for lane, item in zip(itertools.cycle(self._lanes), items)]
        return (future.result() for future in futures)

    def check_contract(self) -> Iterator[Check]:
        """Each check has a process of its own. A plugin that does not load gets no other."""
        with self._child() as child:
            yield self._check("loading", child, contract.check_loading)
        if self.checks[-1].status == "failed":
            return
        for name in contract.CHECKS:
            with self._child() as child:
                yield self._check(name, child, contract.run_check, name)
        if any(check.status == "failed" for check in self.checks if check.name in ("data transfer", "streams")):
            self._rules = dataclasses.replace(self._rules, fill=None)
        else:
            with self._child() as child, contextlib.suppress(Died, RefrtError):
                self._rules = dataclasses.replace(self._rules, offsets=child.call(contract.takes_offsets))
        try:
            self.provider = self._lanes[0].main.call(contract.start_session)
        except (Died, RefrtError) as error:
            yield self.record("sessions", contract.Outcome([f"it starts no session: {error}"]))

    def discover(self, cells: Mapping[str, list[Cell]], progress: Progress, until_first: bool) -> claims.Claims:
        """Asks for each operator, or only until one is claimed, and records the check "claims"."""
        found, hangs = claims.Claims(), 0

        def ask(lane: Lane, function: Callable[..., Any], *arguments: Any) -> Any:
            nonlocal hangs
            if hangs >= _MAX_HANGS:
                return Status.DECLINED
            try:
                return lane.main.call(function, *arguments)
            except Died as death:
                hangs += death.status == Status.TIMEOUT and function is claims.offer  # Many offers may just be slow.
                return death.status

        def of_operator(lane: Lane, operator: str) -> claims.Claims:
            if ask(lane, claims.declines_outright, cells[operator]) is True:
                return claims.Claims()
            return claims.discover(cells[operator], functools.partial(ask, lane, claims.offer))

        operators = sorted(cells, key=lambda name: name not in _MOST_CLAIMED)
        for done, part in enumerate(self.spread(of_operator, operators, alone=until_first), 1):
            progress("Asking what it claims", done, len(cells))
            found.taken |= part.taken
            found.others += part.others
            if until_first and found.taken:
                break
        findings = [f"it hung {hangs} times as it was offered nodes, and was offered no more"] * (hangs >= _MAX_HANGS)
        findings += ["it claims nothing, so there is nothing to test"] * (not found.taken)
        self.record("claims", contract.Outcome(findings, [found.summary()] * (bool(found.taken) and not until_first)))
        return found

    def audit(self, name: str) -> Check:
        """What the lanes' processes have left behind."""
        used = [lane.main for lane in self._lanes if lane.main.is_running]
        checks = [self._check(name, child, contract.audit_process) for child in used]
        findings = dict.fromkeys(text for check in checks for text in check.findings)
        notes = dict.fromkeys(text for check in checks for text in check.notes)
        calls = next((check.calls for check in checks if check.calls), None)
        return self.record(name, contract.Outcome(list(findings), list(notes)), calls)

    def _check(self, name: str, child: Child, function: Callable[..., contract.Outcome], *arguments: Any) -> Check:
        try:
            outcome, calls = child.call(function, *arguments), {}
        except Died as death:
            outcome, calls = contract.Outcome([str(death)]), dict(death.calls)
        return self.record(name, outcome, calls)

    def record(self, name: str, outcome: contract.Outcome, calls: Mapping[str, str | None] | None = None) -> Check:
        self.checks = [check for check in self.checks if check.name != name]
        earlier = {note for check in self.checks for note in check.notes}
        notes = [note for note in outcome.notes if note not in earlier]
        status = "failed" if outcome.findings else "skipped" if outcome.skipped else "passed"
        self.checks.append(Check(name, status, outcome.findings, notes, outcome.skipped, calls or {}))
        return self.checks[-1]

    def run_stored(self, lane: Lane, case: Case) -> Outcome:
        return _attempt(lane.main, hosting.stored_case, self._rules, case)

    def run(self, lane: Lane, job: Job) -> tuple[Outcome, Failed | None]:
        """The job's first failure, or else whether the plugin took any of its models."""
        last = Outcome(Status.DECLINED, "the operator has no such case")
        with self._child() as restorer:
            for trial in filter(None, job.trials()):
                for use in ("results", job.use) if job.use in HARDER_USES else (job.use,):
                    outcome = self._use(lane, use, trial, restorer, is_first=last.status != Status.PASS)
                    if outcome.failed:
                        return outcome, Failed(trial, use)
                last = outcome if last.status != Status.PASS else last
        return last, None

    def _use(self, lane: Lane, use: str, trial: Trial, restorer: Child, is_first: bool) -> Outcome:
        if use != "context":
            return self._confirmed(lane.real_host if use == "onnxruntime" else lane.main, USES[use], trial)
        stages: dict[str, tuple[Child, Use]] = {
            "while it saves a context": (lane.main, contexts.save),
            "with a context restored in a new process": (restorer, contexts.restore),
        }
        if is_first:
            stages["while it saves contexts"] = lane.main, contexts.save_often
            stages["with another provider's context"] = restorer, contexts.restore_foreign
            stages["with restored contexts"] = restorer, contexts.restore_often
            stages["with a context file that was cut short"] = restorer, contexts.restore_damaged
        with tempfile.TemporaryDirectory(prefix="refrt-ep-") as folder:
            for when, (child, stage) in stages.items():
                if (outcome := self._confirmed(child, stage, trial, Path(folder))).status != Status.PASS:
                    return dataclasses.replace(outcome, detail=f"{when}: {outcome.detail}")
        return outcome

    def _confirmed(self, child: Child, use: Use, *arguments: Any) -> Outcome:
        """A leak must show in a new process too. A used one may grow for a while over what earlier cases have left."""
        if not (outcome := _attempt(child, use, self._rules, *arguments)).is_leak:
            return outcome
        with self._child() as fresh:
            return _attempt(fresh, use, self._rules, *arguments)

    def diagnose(self, failed: Failed, outcome: Outcome) -> Finding:
        def experiment(trial: Trial, fill: int | None = POISON, streams: bool = True) -> Outcome:
            options = dict(self._subject.options) | ({} if streams else {"refrt.streams": "0"})
            rules = dataclasses.replace(self._rules, fill=None if self._rules.fill is None else fill)
            with self._child(dataclasses.replace(self._subject, options=tuple(options.items()))) as child:
                return _attempt(child, hosting.results, rules, trial)

        with self._child() as shared:
            quick = functools.partial(_attempt, shared, hosting.results, self._rules)
            return diagnose(failed.trial, outcome, failed.use, experiment, quick, self._rules.standard.lenient)


def _attempt(child: Child, use: Use, *arguments: Any) -> Outcome:
    try:
        return child.call(hosting.attempt, use, *arguments, patience=_PATIENCE.get(use, 1))
    except Died as death:
        return Outcome(death.status, str(death), calls=tuple(death.calls.items()))
