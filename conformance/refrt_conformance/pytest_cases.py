"""Collects conformance cases as pytest items, in the same order in every process, as pytest-xdist needs."""

import contextlib
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from refrt.errors import RefrtError
from refrt_conformance import runner
from refrt_conformance.backends import opener
from refrt_conformance.case import Case
from refrt_conformance.expectations import Expectations
from refrt_conformance.results import Status, one_line
from refrt_conformance.suites import load_suites
from refrt_conformance.verdicts import Verdict, judge_alone
from refrt_conformance.workers import Worker

_ROOT = "conformance"
_NEW_PASS = "refrt new pass"


class Conformance:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._workers: dict[str, Worker] = {}
        self._stack = contextlib.ExitStack()
        self._new_passes: list[str] = []
        self.expectations: Expectations | None = None

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if isinstance(collector, pytest.Session):
            # Tests in files run too only if the command line names them.
            named = self._config.args_source == pytest.Config.ArgsSource.ARGS
            suite = _Suite.from_parent(collector, name=_ROOT, nodeid=_ROOT, owner=self)
            report.result = [*(report.result if named else ()), suite]
        return report

    def load(self) -> tuple[list[str], list[Case]]:
        option = self._config.option
        backends = list(runner.backend_versions(option.refrt_backend or ["refrt"]))
        suite = load_suites(option.refrt_suite, option.refrt_cases, option.refrt_webnn)
        if option.refrt_expect:
            self.expectations = Expectations(Path(option.refrt_expect))
            for backend in backends:
                self.expectations.check_corpus(backend, {case.name for case in suite.cases})
        return backends, list(suite.cases)

    def worker(self, backend: str) -> Worker:
        if backend not in self._workers:
            worker = Worker(self._config.option.refrt_timeout, setup=opener(backend))
            self._workers[backend] = self._stack.enter_context(worker)
        return self._workers[backend]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and any(name == _NEW_PASS for name, _ in report.user_properties):
            self._new_passes.append(report.nodeid)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._new_passes:
            terminalreporter.section("new passes: record them with `refrt conformance --update`")
            for name in sorted(self._new_passes):
                terminalreporter.line(name)

    def pytest_unconfigure(self) -> None:
        self._stack.close()


class _Suite(pytest.Collector):
    def __init__(self, *, owner: Conformance, **others: Any) -> None:
        super().__init__(**others)
        self._owner = owner

    def collect(self) -> Iterator[pytest.Item]:
        try:
            backends, cases = self._owner.load()
        except RefrtError as error:
            raise self.CollectError(f"{type(error).__name__}: {error}") from error
        for backend in backends:
            for case in cases:
                name = one_line(f"{case.name}[{backend}]", 1000)
                yield _CaseItem.from_parent(self, name=name, owner=self._owner, backend=backend, case=case)


class _CaseItem(pytest.Item):
    def __init__(self, *, owner: Conformance, backend: str, case: Case, **others: Any) -> None:
        super().__init__(**others)
        self._owner, self._backend, self._case = owner, backend, case
        self.extra_keyword_matches.add(case.operator)

    def runtest(self) -> None:
        result = runner.run_case(self._owner.worker(self._backend), self._backend, self._case)
        known = self._owner.expectations
        judged = judge_alone(result) if known is None else known.judge(result)
        if judged.verdict == Verdict.REGRESSION:
            pytest.fail(f"{judged.summary}: {judged.detail}", pytrace=False)
        if judged.verdict == Verdict.NEW_PASS and self.config.option.refrt_strict:
            pytest.fail(f"{judged.summary}: record it with `refrt conformance --update`", pytrace=False)
        if judged.verdict == Verdict.NEW_PASS:
            self.user_properties.append((_NEW_PASS, True))
        elif judged.verdict == Verdict.KNOWN and judged.known is not None:
            pytest.xfail(one_line(judged.known.reason))
        elif result.status == Status.DECLINED:
            pytest.skip(f"declined: {one_line(result.detail)}")

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path / _ROOT, 0, self.name
