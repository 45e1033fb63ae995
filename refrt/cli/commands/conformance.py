"""`refrt conformance`: scores backends on a suite, and gates CI on the results."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from refrt._files import Drafts, Folder
from refrt.cli import files, options
from refrt.cli.output import FINDING, JsonOption, console, plain, write_json, write_report
from refrt.errors import InvalidInputError

if TYPE_CHECKING:
    from refrt_conformance.case import Case
    from refrt_conformance.reports.report import Report

T = TypeVar("T")

_BACKENDS = (
    "refrt (the default), refrt:reference, refrt:jit, refrt:cuda, onnxruntime, onnxruntime:cuda, onnx.reference, "
    "openvino, plugin:PATH, onnxruntime-plugin:PATH, command:PROGRAM ARGS, or module:attribute for an onnx.backend. "
    "Repeat it to compare several."
)


def register(app: typer.Typer) -> None:
    app.command()(conformance)


def conformance(
    backend: Annotated[list[str] | None, typer.Option("--backend", "-b", metavar="NAME", help=_BACKENDS)] = None,
    plugin_options: options.PluginOptions = None,
    suite: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="backend (onnx's own, the default) or cells (generated). Repeatable."),
    ] = None,
    cases: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="Cases in ONNX's test-data layout. Repeatable.")
    ] = None,
    webnn: Annotated[
        list[Path] | None, typer.Option(metavar="DIR", help="WebNN conformance vectors. Repeatable.")
    ] = None,
    keyword: Annotated[
        list[str] | None,
        typer.Option(
            "-k",
            "--keyword",
            metavar="TEXT",
            help="Only cases with TEXT in their name, or of that operator. Repeatable.",
        ),
    ] = None,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Only the Ith of N parts, from 1.")] = None,
    jobs: Annotated[
        int | None, typer.Option("-j", "--jobs", min=1, metavar="N", help="Worker processes; one a core.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="The time that one case may take.")] = 120,
    expect: Annotated[Path | None, typer.Option(metavar="FILE", help="Known results, as TOML.")] = None,
    update: Annotated[bool, typer.Option("--update", help="Record this run in the --expect file.")] = False,
    export: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the cases as folders; run none.")] = None,
    verbose: Annotated[bool, typer.Option("-v", "--verbose", help="List every failure and omission in full.")] = False,
    json_file: JsonOption = None,
    junit: Annotated[str | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    markdown: Annotated[str | None, typer.Option(metavar="FILE", help="Write Markdown, for a CI summary.")] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Write one page with heat maps.")] = None,
) -> None:
    """Score backends on a suite of cases, and gate CI on the results.

    The exit status is 1 for a regression (without --expect, for any result but pass or declined), and 2 for an empty
    or shrunken corpus.
    """
    reports = [json_file, junit, markdown, html]
    if update and expect is None:
        raise InvalidInputError("--update needs a file to write.\nAdd --expect FILE.toml.")
    if export is not None and (backend or plugin_options or expect or junit or markdown or html):
        raise InvalidInputError("--export runs nothing, so it takes no backend, expectations or reports.")
    if reports.count("-") > 1:
        raise InvalidInputError("only one report can go to standard output.\nGive the others a file.")
    from refrt_conformance import workers

    workers.warm_up()
    from refrt_conformance import expectations, folders, runner, suites
    from refrt_conformance.environment import available_cores
    from refrt_conformance.reports import report, terminal

    def refuse_overwriting(*written: Path | Folder | None) -> None:
        read = suites.files_of(cases or (), webnn or ())
        files.refuse_overwriting(
            *written,
            *reports,
            arguments=[None if update else expect, *(plugin_options or ())],
            runtimes=backend,
            others=read,
        )

    refuse_overwriting(expect if update else None)
    start, out = time.perf_counter(), console(*reports)
    selection, jobs = suites.Selection.parse(keyword or (), shard), jobs or available_cores()
    known = None if expect is None else expectations.Expectations(expect, create=update)
    versions = runner.backend_versions([] if export else options.backends(backend or ["refrt"], plugin_options))
    corpus = suites.load_suites(suite or (), cases or (), webnn or ())
    selected, names = selection.apply(corpus), {case.name for case in corpus.cases}
    if export is not None:
        targets = {case.name: folders.export_target(case, export) for case in selected}
        refuse_overwriting(*targets.values())
        _export(selected, targets, jobs, timeout)
        out.print(f"Wrote {len(selected):,} cases to {plain(export)}.", soft_wrap=True)
        write_json(json_file, "export", 1, {"cases": [case.name for case in selected], "omitted": corpus.omitted})
        return
    if known is not None:
        check = known.check_suite if update else known.check_corpus
        for name in versions:
            check(name, names)
    running = runner.run_cases(list(versions), selected, jobs, timeout)
    results = sorted(_tracked(running, len(versions) * len(selected)), key=lambda result: result.case)
    if known is not None and update:
        changes = known.update(results, names)
        out.print(f"Recorded {changes:,} changed results in {plain(expect)}.", soft_wrap=True)
    judged = list(map(expectations.judge_alone if known is None else known.judge, results))
    done = report.Report(corpus, selected, versions, judged, known is not None, time.perf_counter() - start)
    terminal.show(done, out, verbose)
    write_json(json_file, report.FORMAT, report.VERSION, done.as_json())
    _write_reports(done, junit, markdown, html)
    if done.with_verdict(expectations.Verdict.REGRESSION):
        raise typer.Exit(FINDING)


def _export(cases: Sequence["Case"], targets: Mapping[str, Folder], jobs: int, timeout: float) -> None:
    """Workers make the cases. Only this process writes, since a worker may be killed at any moment."""
    from refrt_conformance import folders, workers

    made = workers.spread(lambda worker, case: (case.name, worker.call(folders.exported, case)), cases, jobs, timeout)
    try:
        with Drafts() as drafts, contextlib.closing(made):
            for name, contents in _tracked(made, len(cases)):
                drafts.write_folder(targets[name], contents)
    except (workers.Crashed, workers.TimedOut) as error:
        raise InvalidInputError(f"nothing was exported, since a worker failed: {error}") from error


def _tracked(items: Iterable[T], total: int) -> Iterator[T]:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

    columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console("-"), transient=True, disable=not sys.stderr.isatty()) as progress:
        yield from progress.track(items, total)


def _write_reports(report: "Report", junit: str | None, markdown: str | None, html: str | None) -> None:
    from refrt_conformance.reports import ci
    from refrt_conformance.reports.html import page

    for file, render in ((junit, ci.junit), (markdown, ci.markdown), (html, page)):
        if file is not None:
            write_report(file, render(report))
