"""`refrt ep`: describes a plugin execution provider, and checks it. The plugin runs in a child process."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from refrt._files import Folder, write_atomically
from refrt.cli import files, gating, options
from refrt.cli.commands.ep import display
from refrt.cli.output import JsonOption, console, plain, remark, write_json
from refrt.errors import InvalidInputError, ProviderError

if TYPE_CHECKING:
    from refrt_capi.check.subject import Subject

_Library = Annotated[str, typer.Argument(metavar="LIB", help="The plugin's shared library.")]
_Hardware = Annotated[
    str | None, typer.Option(metavar="DEVICES", help="Show the plugin other hardware, as in cpu:0x8086,gpu.")
]
_Trace = Annotated[bool, typer.Option("--trace", help="Log every call, in both directions, to standard error.")]
_Timeout = Annotated[float, typer.Option(metavar="SECONDS", help="The time that one step may take.")]


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Describe and check plugin providers.")
    for command in (info, check, header):
        group.command()(command)
    app.add_typer(group, name="ep")


def info(
    library: _Library,
    hardware: _Hardware = None,
    plugin_options: options.PluginOptions = None,
    trace: _Trace = False,
    timeout: _Timeout = 120,
    json_file: JsonOption = None,
) -> None:
    """Show a plugin's factories, devices and kernels."""
    from refrt_capi.check.describe import describe
    from refrt_conformance.plugins.child import Child, Died

    files.refuse_overwriting(json_file, arguments=plugin_options, runtimes=[f"plugin:{library}"])
    with Child(_subject(library, hardware, plugin_options, trace), timeout, remark) as child:
        try:
            report = child.call(describe)
        except Died as death:
            raise ProviderError(str(death)) from death
    display.show_info(console(json_file), report)
    write_json(json_file, "ep-info", 1, report)


def check(
    library: _Library,
    device: Annotated[int, typer.Option(min=0, metavar="N", help="Which of the devices that `ep info` lists.")] = 0,
    operators: Annotated[
        list[str] | None,
        typer.Option("--operator", metavar="NAME", help="Offer the plugin only this operator. Repeatable."),
    ] = None,
    keywords: Annotated[
        list[str] | None,
        typer.Option(
            "-k", "--keyword", metavar="TEXT", help="Only cases with TEXT in their name, or of that operator."
        ),
    ] = None,
    folders: Annotated[
        list[Path] | None,
        typer.Option("--cases", metavar="DIR", help="Run these cases, such as findings, and no others. Repeatable."),
    ] = None,
    precision: options.JudgedAt = "model",
    contract_only: Annotated[
        bool, typer.Option("--contract-only", help="Check only the contract, and one operator for leaks.")
    ] = False,
    hardware: _Hardware = None,
    plugin_options: options.PluginOptions = None,
    trace: _Trace = False,
    timeout: _Timeout = 30,
    jobs: Annotated[
        int, typer.Option("-j", "--jobs", min=1, metavar="N", help="How many cases run at once, each in its process.")
    ] = 2,
    out: Annotated[Path, typer.Option("--out", "--output", "-o", metavar="DIR", help="Where findings go.")] = Path(
        "ep-findings"
    ),
    expect: gating.Expect = None,
    update: gating.Update = False,
    strict: gating.Strict = False,
    verbose: gating.Verbose = False,
    json_file: JsonOption = None,
    junit: gating.Junit = None,
    markdown: gating.Markdown = None,
    html: gating.Html = None,
) -> None:
    """Find out what a plugin claims, and test that: its results, its memory, its streams and its saved contexts.

    The exit status is 1 for a failure (with --expect, for a regression), and for a plugin that claims nothing.
    """
    if contract_only and (keywords or folders):
        raise InvalidInputError("--contract-only takes no choice of cases.\nLeave out -k and --cases.")
    if operators and folders:
        raise InvalidInputError("--cases takes the place of the generated cases.\nLeave out --operator, or use -k.")
    gate = gating.Gate(expect, update, strict, json_file, junit, markdown, html, verbose)
    from refrt_capi.check.holdings import checked_heap
    from refrt_conformance import workers

    with checked_heap():
        workers.warm_up("refrt_conformance.plugins.preload")
    from refrt.cli.commands.ep.checking import Checker, Request
    from refrt_conformance.plugins.course import Course
    from refrt_conformance.suites import files_of

    def refuse_overwriting(*written: Folder) -> None:
        read, arguments = files_of(folders or ()), [*gate.read, *(plugin_options or ())]
        files.refuse_overwriting(
            *written, *gate.written, arguments=arguments, runtimes=[f"plugin:{library}"], others=read
        )

    refuse_overwriting()
    standard, subject = options.standard(precision), _subject(f"{library}#{device}", hardware, plugin_options, trace)
    choice = operators or (), keywords or (), folders or (), contract_only
    with contextlib.closing(Course(subject, timeout, standard, remark, jobs)) as course:
        Checker(course, Request(library, *choice, standard.precision, out, refuse_overwriting), gate).run()


def _subject(argument: str, hardware: str | None, pairs: Sequence[str] | None, traced: bool) -> "Subject":
    from refrt_capi.check.subject import Subject
    from refrt_capi.host.provider import HARDWARE

    given = options.parse_pairs(pairs, "--option", "KEY=VALUE") | ({} if hardware is None else {HARDWARE: hardware})
    return Subject(os.path.abspath(os.path.expanduser(argument)), tuple(given.items()), traced)


def header(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write it.")], json_file: JsonOption = None
) -> None:
    """Write the interface as one C header, enough to build a plugin without onnxruntime's."""
    from refrt_capi.abi.header import c_header

    files.refuse_overwriting(path, json_file)
    write_atomically(path, c_header())
    console(json_file, path).print(f"Wrote {plain(path)}.", soft_wrap=True)
    write_json(json_file, "ep-header", 1, {"output": str(path)})
