"""Leads through `refrt ep check`: shows what is found as it comes, saves the findings, and hands all to the gate."""

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refrt._files import Drafts, Folder
from refrt.cli.commands.ep import display
from refrt.cli.gating import Gate
from refrt.cli.output import progress_bar
from refrt_capi.check import contract
from refrt_conformance import folders
from refrt_conformance.arbiter.precision import Precision
from refrt_conformance.arbiter.trial import Trial
from refrt_conformance.case import Case, Suite
from refrt_conformance.cells.grid import Cell
from refrt_conformance.plugins import claims, jobs, stored
from refrt_conformance.plugins.course import Check, Course, Failed, Lane
from refrt_conformance.plugins.diagnosis import model_text
from refrt_conformance.plugins.hosting import Outcome
from refrt_conformance.plugins.jobs import Job
from refrt_conformance.reports.report import Scope
from refrt_conformance.results import Result, Status, gist, printable
from refrt_conformance.suites import Selection, load_suites

_MAX_FINDINGS = 12
_MAX_HANGS = 2
"""Each costs the whole timeout, so after so many that were not expected the remaining cases are left."""
_CONTRACT, _AUDIT = "(contract)", "conduct during the cases"
_CHECK_STATUSES = {"passed": Status.PASS, "skipped": Status.DECLINED, "failed": Status.ERROR}


@dataclass(frozen=True)
class Request:
    library: str
    operators: Sequence[str]
    keywords: Sequence[str]
    folders: Sequence[Path]
    contract_only: bool
    precision: Precision
    out: Path
    refuse_overwriting: Callable[[Folder], None]


class Checker:
    def __init__(self, course: Course, request: Request, gate: Gate) -> None:
        self._course, self._request, self._gate = course, request, gate
        self._start, self._backend = time.perf_counter(), f"plugin:{request.library}"
        self._claims, self._hangs = claims.Claims(), 0
        self._cases: list[dict[str, Any]] = []
        self._results: list[Result] = []
        self._findings: dict[object, dict[str, Any]] = {}
        """One for each kind of failure."""

    def run(self) -> None:
        request, course = self._request, self._course
        cells = claims.cells_by_operator(request.operators)
        given = load_suites(folders=request.folders).cases if request.folders else ()
        for check in course.check_contract():
            display.show_check(self._gate.out, check)
        if (name := course.provider) is None:
            self._finish(self._scope([], []), is_gated=False)
            return
        self._backend = name
        work = [stored.as_work(case) for case in given] or self._generated(cells)
        chosen = self._selected(work)
        scope, is_tested = self._scope(work, chosen), bool(given) or course.checks[-1].status != "failed"
        if is_tested:
            self._gate.admit([name], scope)
        self._run_all(chosen)
        if chosen and all(result.status == Status.DECLINED for result in self._results):
            is_tested = False
            self._claims_check(["it takes none of these cases, so nothing of it was tested"])
        elif given:
            self._claims_check([])
        display.show_check(self._gate.out, course.audit(_AUDIT))
        self._finish(scope, is_tested)

    def _claims_check(self, findings: list[str]) -> None:
        display.show_check(self._gate.out, self._course.record("claims", contract.Outcome(findings)))

    def _generated(self, cells: Mapping[str, list[Cell]]) -> list[Job | Case]:
        is_brief, is_coarse = self._request.contract_only, self._request.precision != Precision.MODEL
        with ThreadPoolExecutor(1) as pool, progress_bar() as progress:
            suite = None if is_brief else pool.submit(load_suites)  # This process would only wait.
            self._claims = self._course.discover(cells, progress, until_first=is_brief)
        display.show_check(self._gate.out, self._course.checks[-1])
        generated = jobs.generate(self._claims, is_exact=not is_coarse)
        if suite is None:
            return [job for job in generated if job.use == "leaks"]
        return [*generated, *stored.onnx_cases(suite.result(), self._claims.operators, is_coarse)]

    def _selected(self, work: Sequence[Job | Case]) -> list[Job | Case]:
        suite = Suite("the plugin's claims", list(map(_as_case, work)))
        names = {case.name for case in Selection(self._request.keywords).apply(suite)} if work else set()
        return [item for item in work if item.name in names]

    def _scope(self, work: Sequence[Job | Case], chosen: Sequence[Job | Case]) -> Scope:
        """The checks of the contract are cases to the gate. No keyword leaves them out."""
        to_come = ["claims", _AUDIT] * bool(self._course.provider)
        checks = dict.fromkeys([*(check.name for check in self._course.checks), *to_come])
        cases = [Job(_case_name(name), _CONTRACT, "none", list).as_case() for name in checks]
        suite = Suite("ep check", [*cases, *map(_as_case, chosen)])
        left_out = {item.name for item in work}.difference(item.name for item in chosen)
        return dataclasses.replace(Scope.of(suite, Selection()), left_out=left_out, keywords=self._request.keywords)

    def _run_all(self, work: Sequence[Job | Case]) -> None:
        races = [item for item in work if isinstance(item, Job) and item.use in jobs.RACES]
        others = [item for item in work if not (isinstance(item, Job) and item.use in jobs.RACES)]
        with progress_bar() as progress:
            for items, alone in ((others, False), (races, True)):
                for item, done in zip(items, self._course.spread(self._run, items, alone), strict=True):
                    self._note(item, *done)
                    progress("Running the cases", len(self._results), len(work))

    def _run(self, lane: Lane, item: Job | Case) -> tuple[Result, Outcome, Failed | None]:
        """On the lane's thread."""
        start, failed = time.perf_counter(), None
        if self._hangs >= _MAX_HANGS:
            outcome = Outcome(Status.TIMEOUT, f"not run, since the plugin has hung in {_MAX_HANGS} cases")
        elif isinstance(item, Job):
            outcome, failed = self._course.run(lane, item)
        else:
            outcome = self._course.run_stored(lane, item)
        detail = f"{outcome.detail} ({model_text(failed.trial)})" if failed else outcome.detail
        result = Result(self._backend, item.name, outcome.status, printable(detail), time.perf_counter() - start)
        self._hangs += outcome.status == Status.TIMEOUT and self._gate.is_news(result)
        return result, outcome, failed

    def _note(self, item: Job | Case, result: Result, outcome: Outcome, failed: Failed | None) -> None:
        self._results.append(result)
        self._cases.append({"name": item.name, "status": str(result.status), "detail": result.detail})
        self._cases[-1] |= dict(outcome.calls)
        if isinstance(item, Job) and failed is not None and self._gate.is_news(result):
            self._investigate(item, failed, outcome)

    def _investigate(self, job: Job, failed: Failed, outcome: Outcome) -> None:
        """Only the first failure of a kind is worth the time."""
        is_of_values = bool(outcome.outputs) and failed.use == "results"
        words = outcome.detail.partition(": ")[0] if outcome.status == Status.WRONG else outcome.reason
        kind = failed.use, outcome.status, job.operator if is_of_values else gist(words)
        if kind in self._findings:
            self._findings[kind]["cases"].append(job.name)
        elif len(self._findings) < _MAX_FINDINGS:
            found = self._course.diagnose(failed, outcome)
            self._findings[kind] = {
                "status": str(found.outcome.status),
                "detail": printable(found.outcome.detail),
                "model": model_text(found.trial),
                "causes": found.causes,
                "folder": None if self._request.folders else self._save(job, found.trial, failed.use),
                "cases": [job.name],
            }

    def _save(self, job: Job, trial: Trial, use: str) -> str | None:
        if (files := stored.finding_files(trial, use)) is None:
            return None
        target = folders.export_target(job.as_case(), self._request.out)
        self._request.refuse_overwriting(target)
        with Drafts() as drafts:
            drafts.write_folder(target, files)
        return str(target.path)

    def _finish(self, scope: Scope, is_gated: bool) -> None:
        """No file of expectations excuses a plugin that was not tested."""
        gate = self._gate if is_gated else dataclasses.replace(self._gate, expect=None, update=False, strict=False)
        checks = self._course.checks
        display.show_findings(gate.out, list(self._findings.values()))
        results = [*map(self._result_of, checks), *self._results]
        report = gate.judge(scope, {self._backend: ""}, results, time.perf_counter() - self._start)
        content = {
            "library": self._request.library,
            "checks": [check.as_json() for check in checks],
            "claims": self._claims.as_json(),
            "cases": self._cases,
            "findings": list(self._findings.values()),
            "passed": not report.failed,
        }
        gate.publish(report, ("ep-check", 1, content))

    def _result_of(self, check: Check) -> Result:
        detail = printable("; ".join(check.findings) or check.skipped or "")
        return Result(self._backend, _case_name(check.name), _CHECK_STATUSES[check.status], detail)


def _case_name(check: str) -> str:
    return f"contract_{check.replace(' ', '_')}"


def _as_case(item: Job | Case) -> Case:
    return item.as_case() if isinstance(item, Job) else item
