"""The course of `refrt ep check`: each check of the contract in a process of its own, and then the cases."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from refrt.cli.commands.ep.child import Child, Died
from refrt_capi.check import contract
from refrt_capi.check.contract import Outcome
from refrt_capi.check.subject import Subject
from refrt_conformance.arbiter.agreement import by_the_judge
from refrt_conformance.arbiter.precision import Standard
from refrt_conformance.case import Case
from refrt_conformance.results import Status
from refrt_conformance.runner import judge_case

_Entry = dict[str, Any]
"""A check or a case, as the JSON report has it."""

_NO_FAULT = (Status.PASS, Status.DECLINED, Status.UNSUPPORTED)


class Checker:
    def __init__(
        self, subject: Subject, timeout: float, standard: Standard, on_check: Callable[[_Entry], None]
    ) -> None:
        self._subject, self._timeout, self._standard, self._on_check = subject, timeout, standard, on_check
        self.checks: list[_Entry] = []
        self.cases: list[_Entry] = []

    @property
    def failed_cases(self) -> list[_Entry]:
        return [case for case in self.cases if case["status"] not in _NO_FAULT]

    @property
    def passed(self) -> bool:
        return not self.failed_cases and all(entry["status"] != "failed" for entry in self.checks)

    def run(self, cases: Sequence[Case]) -> None:
        with Child(self._subject, self._timeout) as child:
            self._check("loading", child, contract.check_loading, self._subject)
        if not self.passed:
            return
        for name in contract.CHECKS:
            with Child(self._subject, self._timeout) as child:
                self._check(name, child, contract.run_check, self._subject, name)
        if cases:
            with Child(self._subject, self._timeout) as child:
                findings = self._run_cases(child, cases)
                self._check("conduct during the cases", child, contract.audit, Outcome(), findings=findings)

    def _check(
        self, name: str, child: Child, function: Callable[..., Outcome], *arguments: Any, findings: Sequence[str] = ()
    ) -> None:
        try:
            outcome, calls = child.call(function, *arguments), {}
        except Died as death:
            outcome, calls = Outcome([str(death)]), dict(death.calls)
        earlier = {note for entry in self.checks for note in entry["notes"]}
        outcome.notes = [note for note in outcome.notes if note not in earlier]
        outcome.findings += findings
        status = "failed" if outcome.findings else "skipped" if outcome.skipped else "passed"
        self.checks.append({"name": name, "status": status, **vars(outcome), **calls})
        self._on_check(self.checks[-1])

    def _run_cases(self, child: Child, cases: Sequence[Case]) -> list[str]:
        """Gives the crashes that did not happen again when their case had a fresh process."""
        unrepeated = []
        for case in cases:
            second_tries = child.second_tries
            try:
                status, detail = child.call(_judge, self._subject, case, self._standard)
            except Died as death:
                self.cases.append({"name": case.name, "status": death.status, "detail": str(death), **death.calls})
                continue
            self.cases.append({"name": case.name, "status": str(status), "detail": detail})
            if child.second_tries > second_tries:
                unrepeated.append(f"it crashed in {case.name}, but only after other cases had run in that process")
        return unrepeated


def _judge(subject: Subject, case: Case, standard: Standard) -> tuple[Status, str]:
    contract.load(subject)
    return judge_case(subject.provider, case, functools.partial(by_the_judge, standard))
