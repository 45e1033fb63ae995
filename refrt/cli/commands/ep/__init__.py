"""`refrt ep`: describes a plugin execution provider, and checks it. The plugin runs in a child process."""

from pathlib import Path
from typing import Annotated

import typer

from refrt._files import write_atomically
from refrt.cli import files, options
from refrt.cli.commands.ep import display
from refrt.cli.output import FINDING, JsonOption, console, plain, write_json
from refrt.errors import InvalidInputError, ProviderError

_Library = Annotated[str, typer.Argument(metavar="LIB", help="The plugin's shared library.")]
_Hardware = Annotated[
    str | None, typer.Option(metavar="DEVICES", help="Show the plugin other hardware, as in cpu:0x8086,gpu.")
]
_Options = Annotated[
    list[str] | None, typer.Option("--option", metavar="KEY=VALUE", help="An option of the plugin. Repeatable.")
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
    plugin_options: _Options = None,
    trace: _Trace = False,
    timeout: _Timeout = 120,
    json_file: JsonOption = None,
) -> None:
    """Show a plugin's factories, devices and kernels."""
    from refrt.cli.commands.ep.child import Child, Died, open_subject
    from refrt_capi.check.describe import describe

    files.refuse_overwriting(json_file, arguments=plugin_options, runtimes=[f"plugin:{library}"])
    with open_subject(library, hardware, plugin_options, trace) as subject, Child(subject, timeout) as child:
        try:
            report = child.call(describe, subject)
        except Died as death:
            raise ProviderError(str(death)) from death
    display.show_info(console(json_file), report)
    write_json(json_file, "ep-info", 1, report)


def check(
    library: _Library,
    device: Annotated[int, typer.Option(min=0, metavar="N", help="Which of the devices that `ep info` lists.")] = 0,
    keywords: Annotated[
        list[str] | None,
        typer.Option(
            "-k", "--keyword", metavar="TEXT", help="Only cases with TEXT in their name, or of that operator."
        ),
    ] = None,
    folders: Annotated[
        list[Path] | None, typer.Option("--cases", metavar="DIR", help="Cases in place of ONNX's own. Repeatable.")
    ] = None,
    precision: options.JudgedAt = "model",
    contract_only: Annotated[bool, typer.Option("--contract-only", help="Run no conformance cases.")] = False,
    hardware: _Hardware = None,
    plugin_options: _Options = None,
    trace: _Trace = False,
    timeout: _Timeout = 120,
    json_file: JsonOption = None,
) -> None:
    """Check that a plugin keeps the interface's contract, and run the conformance cases that it claims."""
    from refrt.cli.commands.ep.checking import Checker
    from refrt.cli.commands.ep.child import open_subject
    from refrt_conformance.suites import Selection, files_of, load_suites

    if contract_only and (keywords or folders):
        raise InvalidInputError("--contract-only runs no cases.\nLeave out -k and --cases.")
    if precision != "model" and not folders:
        raise InvalidInputError("ONNX's own cases keep ONNX's tolerances.\nLeave out --precision, or add --cases DIR.")
    read = files_of(folders or ())
    files.refuse_overwriting(json_file, arguments=plugin_options, runtimes=[f"plugin:{library}"], others=read)
    cases = [] if contract_only else Selection.parse(keywords or ()).apply(load_suites(folders=folders or ()))
    out = console(json_file)
    with open_subject(f"{library}#{device}", hardware, plugin_options, trace) as subject:
        checker = Checker(subject, timeout, options.standard(precision), lambda entry: display.show_check(out, entry))
        checker.run(cases)
    display.show_cases(out, checker.cases, checker.failed_cases)
    report = {"library": library, "checks": checker.checks, "cases": checker.cases, "passed": checker.passed}
    write_json(json_file, "ep-check", 1, report)
    if not checker.passed:
        raise typer.Exit(FINDING)


def header(
    path: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write it.")], json_file: JsonOption = None
) -> None:
    """Write the interface as one C header, enough to build a plugin without onnxruntime's."""
    from refrt_capi.abi.header import c_header

    files.refuse_overwriting(path, json_file)
    write_atomically(path, c_header())
    console(json_file, path).print(f"Wrote {plain(path)}.", soft_wrap=True)
    write_json(json_file, "ep-header", 1, {"output": str(path)})
