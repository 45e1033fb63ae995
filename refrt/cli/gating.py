"""Gates results and writes their reports, for each command that has `--expect` and the options for reports.

gate = Gate(expect, update, strict, json_file, junit, markdown, html, verbose)
files.refuse_overwriting(*gate.written, arguments=gate.read)
gate.admit(versions, scope)  # Before the work, so that a file that does not fit costs no run.
gate.publish(gate.judge(scope, versions, results, seconds))
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from refrt import _forks
from refrt.cli.output import FINDING, console, plain, write_json, write_report
from refrt.errors import InvalidInputError, UnsupportedError, listed

if TYPE_CHECKING:
    from refrt_conformance.expectations import Expectations
    from refrt_conformance.reports.report import Report, Scope
    from refrt_conformance.results import Result

Expect = Annotated[Path | None, typer.Option("--expect", metavar="FILE", help="Known results, as TOML.")]
Update = Annotated[bool, typer.Option("--update", help="Record this run in the --expect file.")]
Strict = Annotated[bool, typer.Option("--strict", help="Fail on a new pass too, until --update records it.")]
Junit = Annotated[str | None, typer.Option("--junit", metavar="FILE", help="Write JUnit XML.")]
Markdown = Annotated[str | None, typer.Option("--markdown", metavar="FILE", help="Write Markdown, for a CI summary.")]
Html = Annotated[str | None, typer.Option("--html", metavar="FILE", help="Write one page with heat maps.")]
Verbose = Annotated[bool, typer.Option("-v", "--verbose", help="List every failure and omission in full.")]


@dataclass(frozen=True)
class Gate:
    expect: Path | None = None
    update: bool = False
    strict: bool = False
    json_file: str | None = None
    junit: str | None = None
    markdown: str | None = None
    html: str | None = None
    verbose: bool = False

    def __post_init__(self) -> None:
        if self.expect is None and (self.update or self.strict):
            flag = "--update needs a file to write" if self.update else "--strict needs a file of known results"
            raise InvalidInputError(f"{flag}.\nAdd --expect FILE.toml.")
        if self.written.count("-") > 1:
            raise InvalidInputError("only one report can go to standard output.\nGive the others a file.")

    @property
    def written(self) -> list[Path | str | None]:
        return [self.expect if self.update else None, self.json_file, self.junit, self.markdown, self.html]

    @property
    def read(self) -> list[Path | None]:
        return [None if self.update else self.expect]

    @_forks.cached_property
    def out(self) -> Console:
        return console(*self.written)

    @_forks.cached_property
    def _known(self) -> "Expectations | None":
        from refrt_conformance.expectations import Expectations

        return None if self.expect is None else Expectations(self.expect, create=self.update)

    def absent(self, backends: Iterable[str]) -> list[str]:
        """The backends that have expectations, but are not among these."""
        return [] if self._known is None else sorted(set(self._known.backends).difference(backends))

    def admit(self, backends: Iterable[str], scope: "Scope") -> None:
        """Refuse a suite or a backend that the expectations were not recorded for."""
        if self._known is None:
            return
        if scope.unnamed:
            raise InvalidInputError(
                "--expect needs the names of all cases, and an older refrt's report has only those that ran.\n"
                "Give the reports of the whole suite, or run it again."
            )
        for name in backends:
            (self._known.check_suite if self.update else self._known.check_corpus)(name, scope.corpus)

    def judge(
        self, scope: "Scope", versions: Mapping[str, str], results: Iterable["Result"], seconds: float
    ) -> "Report":
        """With `--update` it records the results first, so that none of them is news."""
        from refrt_conformance.reports.report import Report
        from refrt_conformance.results import counted
        from refrt_conformance.verdicts import judge_alone

        known, ordered = self._known, sorted(results, key=lambda result: result.case)
        if known is None:
            return Report(scope, versions, list(map(judge_alone, ordered)), seconds)
        if self.update:
            news = counted(known.update(ordered, scope.corpus), "changed result")
            self.out.print(f"Recorded {news} in {plain(self.expect)}.", soft_wrap=True)
        remarks = [f"{gap} Run --update." for gap in known.gaps(ordered, scope.corpus)]
        judged = list(map(known.judge, ordered))
        return Report(scope, versions, judged, seconds, gated=True, strict=self.strict, remarks=remarks)

    def is_news(self, result: "Result") -> bool:
        """Whether this result would fail the run."""
        from refrt_conformance.verdicts import Verdict, judge_alone

        judged = judge_alone(result) if self._known is None else self._known.judge(result)
        return judged.verdict == Verdict.REGRESSION and not self.update

    def publish(self, report: "Report", own_json: tuple[str, int, Mapping[str, object]] | None = None) -> None:
        """Show the report and write its files. It returns only if the run has passed.

        `own_json` is the format, version and content of a command's JSON report, if it has one of its own.
        """
        from refrt_conformance.reports import ci, html, stored, terminal

        terminal.show(report, self.out, self.verbose)
        write_json(self.json_file, *(own_json or (stored.FORMAT, stored.VERSION, stored.as_json(report))))
        for file, render in (self.junit, ci.junit), (self.markdown, ci.markdown), (self.html, html.page):
            if file is not None:
                write_report(file, render(report))
        if report.failed:
            raise typer.Exit(FINDING)
        if report.untested:
            raise UnsupportedError(
                f"{listed(report.untested)} declined every case, so nothing was tested.\n"
                "Choose cases that it takes. The JSON report says why it declined these."
            )
        if report.unguarded:
            raise UnsupportedError(
                f"{listed(report.unguarded)} gave no output in any case, so the gate protects nothing.\n"
                "Check that it starts, and reads its inputs. If all these cases are meant to fail, add --strict."
            )
