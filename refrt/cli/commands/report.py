"""`refrt report`: merges the reports of shards and backends, and gates CI on the whole run."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from refrt.cli import files, gating
from refrt.cli.output import JsonOption
from refrt.errors import InvalidInputError, listed, quoted


def register(app: typer.Typer) -> None:
    app.command()(report)


def report(
    reports: Annotated[
        list[Path], typer.Argument(metavar="REPORT...", help="Files that `refrt conformance --json` wrote.")
    ],
    since: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="List what has changed since this report. Repeat it for shards."),
    ] = None,
    partial: Annotated[bool, typer.Option("--partial", help="Go on although reports are missing.")] = False,
    expect: gating.Expect = None,
    update: gating.Update = False,
    strict: gating.Strict = False,
    verbose: gating.Verbose = False,
    json_file: JsonOption = None,
    junit: gating.Junit = None,
    markdown: gating.Markdown = None,
    html: gating.Html = None,
) -> None:
    """Merge the reports of shards and backends, or compare them with an earlier run.

    The exit status is 1 for a regression or, with --since, for anything worse, and 2 if a shard is missing or doubled.
    """
    from refrt_conformance.reports import changes, merging

    gate = gating.Gate(expect, update, strict, json_file, junit, markdown, html, verbose)
    files.refuse_overwriting(*gate.written, arguments=gate.read, others=[*reports, *(since or ())])
    merged = merging.merge(reports, partial)
    earlier = merging.merge(since, partial) if since else None
    if expect is not None:
        gate.admit(merged.versions, merged.scope)
        if (lost := gate.absent(merged.versions)) and not (partial or update):
            raise InvalidInputError(
                f"there are expectations for {listed(lost)}, but no report.\n"
                "Check that each backend's job has ended and kept its report. --partial takes the reports as they are."
            )
        judged = gate.judge(merged.scope, merged.versions, (item.result for item in merged.judged), merged.seconds)
        absent = [f"There are expectations for {quoted(name)}, but no report." for name in lost]
        merged = dataclasses.replace(judged, remarks=[*merged.remarks, *judged.remarks, *absent])
    gate.publish(merged if earlier is None else changes.since(earlier, merged))
