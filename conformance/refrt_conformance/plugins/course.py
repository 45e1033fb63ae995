"""The course of `refrt ep check`: the contract, what the plugin claims, and then the cases."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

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

_MAX_HANGS = 3
"""While it is asked for its claims. Each costs the whole timeout."""
_OF_MANY_SESSIONS, _PATIENCE = (USES["leaks"], contexts.restore_often), 8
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


class Course:
    """Holds the child processes. The cases share one, as an application's sessions do."""

    def __init__(self, subject: Subject, timeout: float, standard: Standard, on_trace: Callable[[str], None]) -> None:
        self._subject, self._timeout, self._on_trace = subject, timeout, on_trace
        self._rules = Rules(standard)
        self._stack = contextlib.ExitStack()
        self._main, self._real_host = (self._stack.enter_context(self._child()) for _ in range(2))
        self.checks: list[Check] = []
        self.provider: str | None = None
        """The plugin's name as a provider, once it has shown that it can start a session."""

    def _child(self, subject: Subject | None = None) -> Child:
        return Child(subject or self._subject, self._timeout, self._on_trace)

    def close(self) -> None:
        self._stack.close()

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
        try:
            self.provider = self._main.call(contract.start_session)
        except (Died, RefrtError) as error:
            yield self.record("sessions", contract.Outcome([f"it starts no session: {error}"]))

    def discover(self, cells: Mapping[str, list[Cell]], progress: Progress, until_first: bool) -> claims.Claims:
        """Asks for each operator, or only until one is claimed, and records the check "claims"."""
        found, hangs = claims.Claims(), 0

        def ask(function: Callable[..., Any], *arguments: Any) -> Any:
            nonlocal hangs
            if hangs >= _MAX_HANGS:
                return Status.DECLINED
            try:
                return self._main.call(function, *arguments)
            except Died as death:
                hangs += death.status == Status.TIMEOUT and function is claims.offer  # Many offers may just be slow.
                return death.status

        for done, operator in enumerate(sorted(cells, key=lambda name: name not in _MOST_CLAIMED)):
            if hangs >= _MAX_HANGS or (until_first and found.taken):
                break
            progress("Asking what it claims", done, len(cells))
            if ask(claims.declines_outright, cells[operator]) is not True:
                claims.discover(cells[operator], functools.partial(ask, claims.offer), found)
        findings = [f"it hung {hangs} times as it was offered nodes, and was offered no more"] * (hangs >= _MAX_HANGS)
        findings += ["it claims nothing, so there is nothing to test"] * (not found.taken)
        self.record("claims", contract.Outcome(findings, [found.summary()] * (bool(found.taken) and not until_first)))
        return found

    def audit(self, name: str) -> Check:
        return self._check(name, self._main, contract.audit_process)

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

    def run_stored(self, case: Case) -> Outcome:
        return _attempt(self._main, hosting.stored_case, self._rules, case)

    def run(self, job: Job) -> tuple[Outcome, Failed | None]:
        """The job's first failure, or else whether the plugin took any of its models."""
        last = Outcome(Status.DECLINED, "the operator has no such case")
        with self._child() as restorer:
            for trial in filter(None, job.trials()):
                for use in ("results", job.use) if job.use in HARDER_USES else (job.use,):
                    outcome = self._use(use, trial, restorer, is_first=last.status != Status.PASS)
                    if outcome.failed:
                        return outcome, Failed(trial, use)
                last = outcome if last.status != Status.PASS else last
        return last, None

    def _use(self, use: str, trial: Trial, restorer: Child, is_first: bool) -> Outcome:
        if use != "context":
            return _attempt(self._real_host if use == "onnxruntime" else self._main, USES[use], self._rules, trial)
        stages: dict[str, tuple[Child, Use]] = {
            "while it saves a context": (self._main, contexts.save),
            "with a context restored in a new process": (restorer, contexts.restore),
        }
        if is_first:
            stages["with restored contexts"] = restorer, contexts.restore_often
            stages["with a context file that was cut short"] = restorer, contexts.restore_damaged
        with tempfile.TemporaryDirectory(prefix="refrt-ep-") as folder:
            for when, (child, stage) in stages.items():
                if (outcome := _attempt(child, stage, self._rules, trial, Path(folder))).status != Status.PASS:
                    return dataclasses.replace(outcome, detail=f"{when}: {outcome.detail}")
        return outcome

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
        return child.call(hosting.attempt, use, *arguments, patience=_PATIENCE if use in _OF_MANY_SESSIONS else 1)
    except Died as death:
        return Outcome(death.status, str(death), calls=tuple(death.calls.items()))
