"""`refrt fuzz`: tries two backends on random valid graphs."""

import math
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from refrt._files import Folder
from refrt.cli import files, options
from refrt.cli.output import FINDING, JsonOption, console, plain, write_json
from refrt.errors import InvalidInputError, UnsupportedError, quoted

if TYPE_CHECKING:
    from refrt_conformance.fuzz.campaign import Campaign

_DEFAULT_SECONDS = 60
_MAX_NUMBERS = 20


def register(app: typer.Typer) -> None:
    app.command()(fuzz)


def fuzz(
    backend: Annotated[
        str, typer.Option("--backend", "-b", metavar="NAME", help="Any backend of `refrt conformance`.")
    ] = "refrt",
    against: Annotated[str, typer.Option(metavar="NAME", help="The other backend.")] = "refrt:reference",
    seconds: Annotated[
        float | None,
        typer.Option("--seconds", "--time", metavar="SECONDS", help="Stop after this time; 60 by default."),
    ] = None,
    graphs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after N graphs.")] = None,
    seed: Annotated[int, typer.Option(min=0, metavar="N", help="Each seed has its own series of graphs.")] = 0,
    first: Annotated[int, typer.Option(min=0, metavar="N", help="The number of the first graph in the series.")] = 0,
    nodes: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="About the most nodes in a graph.")] = 30,
    out: Annotated[Path, typer.Option("--out", "--output", "-o", metavar="DIR", help="Where findings go.")] = Path(
        "fuzz-findings"
    ),
    jobs: Annotated[
        int | None, typer.Option("-j", "--jobs", min=1, metavar="N", help="Worker processes; one a core.")
    ] = None,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="The time that one graph may take.")] = 120,
    precision: options.JudgedAt = "model",
    json_file: JsonOption = None,
) -> None:
    """Try two backends on random valid graphs, judged against a float64 run.

    Findings are shrunk, grouped and saved as case folders. The exit status is 1 if there are any.
    """
    if seconds is not None and not seconds > 0:
        raise InvalidInputError(f"--seconds must be positive, not {seconds}.")
    if out.exists() and not out.is_dir():
        raise InvalidInputError(f"{quoted(out)} is a file.\nGive --out a folder.")
    from refrt_conformance import workers

    workers.warm_up()
    from refrt_conformance import runner
    from refrt_conformance.diff.repro import FILES
    from refrt_conformance.diff.summary import explain
    from refrt_conformance.environment import available_cores
    from refrt_conformance.fuzz.campaign import Campaign, FindingGroup, Outcome, Series

    findings = Folder(out, [rf".+-{seed}-\d+/{name}" for name in FILES])
    files.refuse_overwriting(findings, json_file, runtimes=[backend, against])
    versions, terminal = runner.backend_versions([backend, against]), console(json_file)

    def announce(group: FindingGroup) -> None:
        lines = [*explain(group.diagnosis), f"  Graph {group.numbers[0]}, saved as {plain(group.folder)}", ""]
        terminal.print("\n".join(lines), soft_wrap=True)

    numbers = range(first, first + (graphs or sys.maxsize))
    series = Series(list(versions), seed, numbers, nodes, options.standard(precision))
    campaign, start = Campaign(series, out, announce), time.perf_counter()
    with terminal.status("Fuzzing..."):
        campaign.run(seconds or (math.inf if graphs else _DEFAULT_SECONDS), jobs or available_cores(), timeout)
    counts, elapsed = campaign.counts, time.perf_counter() - start
    _show(terminal, campaign, elapsed)
    report = {
        "seed": seed,
        "versions": versions,
        "seconds": round(elapsed, 2),
        "graphs": counts.total(),
        "counts": counts,
        "unrepeatable": sorted(campaign.unrepeatable),
        "fell_back": sorted(campaign.fell_back),
        "findings": [group.as_json() for group in campaign.groups.values()],
    }
    write_json(json_file, "fuzz", 1, report)
    if campaign.groups or campaign.unrepeatable:
        raise typer.Exit(FINDING)
    if counts[Outcome.REFUSED] + counts[Outcome.INCOMPLETE] == counts.total():
        raise UnsupportedError(
            "no graph ran on both backends and was judged in full.\nAllow more time, or choose other backends."
        )


def _show(terminal: Console, campaign: "Campaign", seconds: float) -> None:
    for group in campaign.groups.values():
        terminal.print(f"{len(group.numbers):5,}  {plain(group.folder)}", soft_wrap=True)
    if campaign.unrepeatable:
        terminal.print(f"These graphs failed once, and not again: {_numbers(campaign.unrepeatable)}", soft_wrap=True)
    if campaign.fell_back:
        terminal.print(f"These fell back on the reference kernels: {_numbers(campaign.fell_back)}", soft_wrap=True)
    tally = ", ".join(f"{count:,} {outcome}" for outcome, count in campaign.counts.items() if count)
    terminal.print(f"{campaign.counts.total():,} graphs in {seconds:.0f} s: {tally or 'none ran'}.", soft_wrap=True)


def _numbers(graphs: list[int]) -> str:
    rest = f" and {len(graphs) - _MAX_NUMBERS:,} more" if len(graphs) > _MAX_NUMBERS else ""
    return ", ".join(map(str, sorted(graphs)[:_MAX_NUMBERS])) + rest
