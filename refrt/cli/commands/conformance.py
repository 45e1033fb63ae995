"""`refrt conformance`: scores backends on a suite, and gates CI on the results."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from refrt._files import Drafts, Folder
from refrt.cli import files, gating, options
from refrt.cli.output import JsonOption, console, plain, write_json
from refrt.errors import InvalidInputError, listed

if TYPE_CHECKING:
    from refrt_conformance.case import Case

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
    names: Annotated[
        list[str] | None,
        typer.Option("--name", metavar="NAME", help="What reports and --expect call the backend. One for each."),
    ] = None,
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
    expect: gating.Expect = None,
    update: gating.Update = False,
    strict: gating.Strict = False,
    export: Annotated[Path | None, typer.Option(metavar="DIR", help="Write the cases as folders; run none.")] = None,
    verbose: gating.Verbose = False,
    json_file: JsonOption = None,
    junit: gating.Junit = None,
    markdown: gating.Markdown = None,
    html: gating.Html = None,
) -> None:
    """Score backends on a suite of cases, and gate CI on the results.

    The exit status is 1 for a regression (without --expect, for any result but pass or declined), and 2 for an empty
    or shrunken corpus.
    """
    gate = gating.Gate(expect, update, strict, json_file, junit, markdown, html, verbose)
    if export is not None and (backend or names or plugin_options or expect or junit or markdown or html):
        raise InvalidInputError("--export runs nothing, so it takes no backend, expectations or reports.")
    from refrt_conformance import workers

    workers.warm_up()
    from refrt_conformance import folders, runner, suites
    from refrt_conformance.environment import available_cores
    from refrt_conformance.reports.report import Scope

    def refuse_overwriting(*written: Folder) -> None:
        read, arguments = suites.files_of(cases or (), webnn or ()), [*gate.read, *(plugin_options or ())]
        files.refuse_overwriting(*written, *gate.written, arguments=arguments, runtimes=backend, others=read)

    refuse_overwriting()
    start = time.perf_counter()
    selection, jobs = suites.Selection.parse(keyword or (), shard), jobs or available_cores()
    called = _named([] if export else options.backends(backend or ["refrt"], plugin_options), names)
    versions = {called[name]: version for name, version in runner.backend_versions(list(called)).items()}
    corpus = suites.load_suites(suite or (), cases or (), webnn or ())
    selected, scope = selection.apply(corpus), Scope.of(corpus, selection)
    if export is not None:
        targets = {case.name: folders.export_target(case, export) for case in selected}
        refuse_overwriting(*targets.values())
        _export(selected, targets, jobs, timeout)
        gate.out.print(f"Wrote {len(selected):,} cases to {plain(export)}.", soft_wrap=True)
        write_json(json_file, "export", 1, {"cases": [case.name for case in selected], "omitted": corpus.omitted})
        return
    gate.admit(versions, scope)
    running = _tracked(runner.run_cases(list(called), selected, jobs, timeout), len(called) * len(selected))
    results = [dataclasses.replace(result, backend=called[result.backend]) for result in running]
    gate.publish(gate.judge(scope, versions, results, time.perf_counter() - start))


def _named(backends: Sequence[str], names: Sequence[str] | None) -> dict[str, str]:
    """What each backend is called."""
    if names and not len(names) == len(backends) == len(set(backends)) == len(set(filter(None, names))):
        raise InvalidInputError(f"{listed(names)} cannot name {listed(backends)}.\nGive each backend its own --name.")
    return dict(zip(backends, names or backends, strict=True))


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
