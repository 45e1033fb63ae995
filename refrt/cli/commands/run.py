"""`refrt run`: runs a model on given or generated inputs, and shows, saves or checks its outputs."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import refrt
from refrt import _forks
from refrt.cli import files, options
from refrt.cli.output import FAILED, FINDING, JsonOption, console, duration, plain, plain_lines, write_json
from refrt.errors import InvalidInputError

if TYPE_CHECKING:
    from refrt import InferenceSession


def register(app: typer.Typer) -> None:
    app.command()(run)


def run(
    model: Annotated[
        Path | None,
        typer.Argument(
            metavar="MODEL",
            help="An ONNX or TFLite file, or - for standard input. Without one, the bundled digit reader.",
            readable=False,
            callback=options.spooled,
        ),
    ] = None,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    seed: options.Seed = 0,
    outputs: Annotated[
        list[str] | None,
        typer.Option("--output", "-o", metavar="NAME", help="Any value of the graph to compute. Repeatable."),
    ] = None,
    save: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="Save the outputs as .npz, .npy or .pb, or with the inputs and the model as a case folder.",
        ),
    ] = None,
    check: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Run each data set of a test-data folder, and check it.")
    ] = None,
    rtol: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="A relative tolerance for --check, in place of the judge.")
    ] = None,
    atol: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="An absolute tolerance for --check, in place of the judge.")
    ] = None,
    check_precision: options.CheckedAt = "model",
    profile: Annotated[bool, typer.Option("--profile", help="Run again, and show where the time goes.")] = False,
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Run again, and save a Chrome trace.")] = None,
    timeout: Annotated[
        float | None, typer.Option(min=0, metavar="SECONDS", help="The time that one run may take.")
    ] = None,
    memory_limit: Annotated[int | None, typer.Option(min=1, metavar="MB", help="Limit a run's working memory.")] = None,
    strict: options.Strict = False,
    threads: options.Threads = None,
    device: options.Device = None,
    providers: options.Providers = None,
    provider_options: options.ProviderOptions = None,
    optimization: options.Optimization = "all",
    disabled_passes: options.DisabledPasses = None,
    precision: options.Precision = "model",
    signature: options.Signature = None,
    allow_native_code: options.AllowNativeCode = False,
    json_file: JsonOption = None,
) -> None:
    """Run a model, and show, save or check its outputs.

    Inputs that no file gives are generated from a seed, with token ids in range and valid masks.
    """
    with _forks.importing():
        from refrt._feeds import read_feeds, saving
        from refrt._samples import digits
        from refrt.cli import checks, demonstration, results

    chooses_values = bool(inputs or dims or shapes or seed or outputs)
    if check is not None and chooses_values:
        raise InvalidInputError(
            "--check takes inputs and outputs from its folder.\nLeave out --input, --dim, --shape, --seed and --output."
        )
    if check is None and (rtol, atol, check_precision) != (None, None, "model"):
        raise InvalidInputError("a tolerance needs outputs to compare with.\nAdd --check DIR.")
    tolerance = None if check is None else checks.given_tolerance(check, rtol, atol)
    if tolerance is not None and check_precision != "model":
        raise InvalidInputError(
            "--rtol, --atol and data.json replace the judge.\nLeave them out, or --check-precision."
        )
    demonstrating = model is None and check is None and not chooses_values
    model = model or digits.MODEL
    files.refuse_overwriting(
        None if save is None else saving.target(save, model),
        trace,
        json_file,
        models=[model],
        arguments=[check, *(inputs or ()), *(provider_options or ())],
        runtimes=providers,
    )
    arguments = options.session_arguments(
        providers,
        provider_options,
        threads=threads,
        device=device,
        optimization=optimization,
        disabled_passes=disabled_passes,
        precision=precision,
        signature=signature,
        allow_native_code=allow_native_code,
        strict=strict,
        memory_limit=memory_limit and memory_limit * 10**6,
        profiling=profile,
    )
    out = console(json_file, save, trace)
    checker = checks.Checker(out, model, signature, tolerance, options.standard(check_precision))
    load = refrt.load  # This imports the runtime, which is no part of the model's time.
    started = time.perf_counter()
    with load(model, **arguments) as session:
        report: dict[str, Any] = {"model": str(model), "load_seconds": time.perf_counter() - started}
        data_sets = [] if check is None else checks.read_data_sets(check, session)
        if data_sets:
            feeds = given = data_sets[0].feeds
        elif demonstrating:
            feeds = given = demonstration.feeds()
        else:
            given = read_feeds(inputs or (), session.inputs)
            feeds = options.complete_feeds(model, given, dims, shapes, seed, signature)
        started = time.perf_counter()
        values = session.run(feeds, outputs, timeout=timeout)
        report |= {"run_seconds": time.perf_counter() - started, "providers": _providers_in_use(session)}

        out.print(plain(_heading(model.name if demonstrating else model, report)), soft_wrap=True)
        if session.fallback_report is not None:
            out.print(plain_lines(session.fallback_report), style="yellow")
        report |= results.show_values(out, feeds, given, values)
        if demonstrating:
            report |= demonstration.show(out, values, checker)
        if data_sets:
            report |= checker.check_all(session, data_sets, values, timeout)
        if save is not None:
            saving.save_outputs(save, model, signature, session, feeds, values)
            out.print(plain(f"Saved to {save}."), soft_wrap=True)
        if profile or trace is not None:
            record = refrt.Profile()
            session.run(feeds, outputs, timeout=timeout, profile=record)
            if trace is not None:
                record.save_chrome_trace(trace)
            if session.profile is not None:
                report |= results.show_profile(out, session.profile, record)
    write_json(json_file, "run", 1, report)
    if failed := [item for item in report.get("checks", ()) if not item["passed"]]:
        raise typer.Exit(FINDING if any(item["decided"] for item in failed) else FAILED)


def _providers_in_use(session: "InferenceSession") -> list[str]:
    used = {placement.provider for placement in session.placements}
    return [name for name in dict.fromkeys(session.providers) if name in used]


def _heading(model: object, report: dict[str, Any]) -> str:
    where = f" on {' and '.join(report['providers'])}" if report["providers"] else ""
    return (
        f"{model}: loaded in {duration(report['load_seconds'])}, first run in {duration(report['run_seconds'])}{where}."
    )
