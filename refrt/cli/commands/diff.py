"""`refrt diff`: says whether two backends differ by rounding or by a fault, whose it is, and where."""

import itertools
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from refrt._files import Drafts
from refrt.cli import files, options
from refrt.cli.output import (
    FAILED,
    FINDING,
    HtmlOption,
    JsonOption,
    console,
    plain,
    progress_bar,
    table,
    write_json,
    write_report,
)

if TYPE_CHECKING:
    from refrt_conformance.diff.findings import Finding

_OTHER = "other"


def register(app: typer.Typer) -> None:
    app.command()(diff)


def diff(
    model: options.Model,
    against: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Any backend of `refrt conformance`; onnxruntime, or litert for TFLite."),
    ] = None,
    backend: Annotated[str, typer.Option("--backend", "-b", metavar="NAME", help="The other side.")] = "refrt",
    plugin_options: options.PluginOptions = None,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    seed: options.Seed = 0,
    repro: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the shrunk model, its data and a script that shows it.")
    ] = None,
    shrink_time: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="The time to shrink a fault.")] = 300,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="The time that one run may take.")] = 600,
    precision: options.JudgedAt = "model",
    json_file: JsonOption = None,
    html: HtmlOption = None,
) -> None:
    """Judge two backends against a float64 run of a model: each node alone, in stretches, and as a whole.

    The exit status is 0 for rounding and for what the spec leaves open, and 1 for a fault or a model that overflows.
    It is 2 for an invalid model, and where something could not be judged.
    """
    from refrt_conformance import workers

    workers.warm_up()
    from refrt_conformance import runner
    from refrt_conformance.arbiter.trial import Trial
    from refrt_conformance.diff import examine, page, summary
    from refrt_conformance.diff.findings import Verdict
    from refrt_conformance.diff.repro import checked_target

    standard = options.standard(precision)
    repros = [] if repro is None else [checked_target(folder) for folder in (repro, repro / _OTHER)]
    read = [*(inputs or ()), *(plugin_options or ())]
    files.refuse_overwriting(*repros, json_file, html, models=[model], arguments=read, runtimes=[backend, against])
    trial = Trial(model.absolute(), [options.gather_feeds(model, inputs, dims, shapes, seed)])
    sides = [backend, against or ("litert" if trial.is_tflite else "onnxruntime")]
    versions = runner.backend_versions(options.backends(sides, plugin_options))
    out = console(json_file, html)
    with progress_bar() as progress:
        result = examine.diff(trial, list(versions), timeout, shrink_time, standard, progress)
        errors = summary.output_errors(result)

    rows = [
        [row["name"], *map(_error, row["errors"].values()), _error(row["allowed"]) if row["decisive"] else "too much"]
        for row in errors
    ]
    out.print(table("Relative L2 error against the float64 run", ["output", *versions, "rounding allows"], rows))
    for line in itertools.chain(*map(summary.explain, result.diagnoses), summary.explain_model(result)):
        out.print(line, soft_wrap=True)
    findings = {each.backend: each.finding for each in result.diagnoses if each.finding is not None}
    written = {} if repro is None else _write_repros(out, repro, findings, timeout)
    statuses = {Verdict.FAULT: FINDING, Verdict.OVERFLOW: FINDING, Verdict.INVALID: FAILED, Verdict.INCOMPLETE: FAILED}
    out.print(f"Verdict: {result.verdict}", style="red" if result.verdict in statuses else "green")
    report = {"model": str(model), **summary.diff_as_json(result), "versions": versions, "repro": written}
    write_json(json_file, "diff", 1, report)
    if html is not None:
        write_report(html, page.of_diff(result, str(model)).html())
    if result.verdict in statuses:
        raise typer.Exit(statuses[result.verdict])


def _write_repros(out: Console, repro: Path, findings: dict[str, "Finding"], timeout: float) -> dict[str, str]:
    """The folder of each guilty backend. That of --against comes first."""
    from refrt_conformance.diff.repro import SCRIPT, repro_files, target

    folders = dict(zip(reversed(findings), (repro, repro / _OTHER), strict=False))
    contents = {folder: repro_files(name, findings[name], timeout) for name, folder in folders.items()}
    with Drafts() as drafts:
        for folder in (repro, repro / _OTHER) if findings else ():  # An earlier second one must not stay.
            drafts.write_folder(target(folder), contents.get(folder, {}))
    for name, folder in folders.items():
        command = shlex.join(["python", str(folder / SCRIPT)])
        out.print(plain(f"To see the fault of {name}: {command}"), soft_wrap=True)
    return {name: str(folder) for name, folder in folders.items()}


def _error(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}"
