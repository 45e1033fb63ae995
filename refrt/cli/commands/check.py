"""`refrt check`: lists what is wrong with one model, each finding with its node and a remedy."""

import functools
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.text import Text

from refrt.cli import files, options
from refrt.cli.output import (
    FAILED,
    FINDING,
    HtmlOption,
    JsonOption,
    console,
    plain,
    progress_bar,
    write_json,
    write_report,
)

if TYPE_CHECKING:
    from refrt_conformance.check.findings import Report

_MAX_ALIKE = 5
_STYLES = {"error": "red", "warning": "yellow", "note": "cyan", "not checked": "yellow", "checked": "green"}
_VERDICTS = {"sound": (0, "green"), "errors": (FINDING, "red"), "incomplete": (FAILED, "yellow")}


def register(app: typer.Typer) -> None:
    app.command()(check)


def check(
    model: options.Model,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    seed: options.Seed = 0,
    every: Annotated[bool, typer.Option("--all", help="List every finding, not only the first of each sort.")] = False,
    json_file: JsonOption = None,
    html: HtmlOption = None,
) -> None:
    """Check one model for breaches of the spec, baked-in sizes, NaN and overflow.

    It runs the model on every data set given, and again at other sizes of each dynamic axis. The exit status is 1 for
    an error, and 2 if the model could not be run. Warnings and notes leave it at 0.
    """
    files.refuse_overwriting(json_file, html, models=[model], arguments=inputs)
    from refrt_conformance.check import examine, page, summary

    data_sets = functools.partial(options.gather_data_sets, model, inputs, dims, shapes, seed)
    with progress_bar() as progress:
        report = examine.check(model, data_sets, bool(inputs), progress)
    out, (status, style) = console(json_file, html), _VERDICTS[report.verdict]
    _show(report, out, None if every else _MAX_ALIKE)
    if report.runs and not inputs:
        out.print("The inputs were generated. Give real ones with -i to learn what the numbers do on those.")
    out.print(summary.headline(report), style=style)
    write_json(json_file, "check", 1, {"model": str(model), **summary.as_json(report)})
    if html is not None:
        write_report(html, page.of_check(report, str(model)).html())
    raise typer.Exit(status)


def _show(report: "Report", out: Console, most: int | None) -> None:
    from refrt_conformance.check import summary

    def line(label: str, text: str) -> None:
        out.print(Text.assemble((f"{label}: ", _STYLES[label]), plain(text)), soft_wrap=True)

    for group in summary.groups(report):
        for finding in group[:most]:
            line(finding.severity, finding.message)
        if hidden := len(group) - len(group[:most]):
            out.print(f"  There are {hidden:,} more of this sort; --all lists them.")
        out.print(f"  {plain(group[0].remedy)}", soft_wrap=True)
    for text in report.unchecked:
        line("not checked", text)
    for text in summary.free_axes(report):
        line("checked", text)
