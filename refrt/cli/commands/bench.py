"""`refrt bench`: times a model, alone or beside other engines."""

import math
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from refrt.cli import files, options
from refrt.cli.output import FAILED, FINDING, JsonOption, console, duration, plain, progress_bar, table, write_json
from refrt.errors import InvalidInputError

if TYPE_CHECKING:
    from refrt_conformance.arbiter.agreement import Agreement
    from refrt_conformance.bench import Timing

_PERCENTILES = (10, 90, 99)
_SECONDS = 0.5


def register(app: typer.Typer) -> None:
    app.command()(bench)


def bench(
    model: options.Model,
    against: Annotated[
        list[str] | None, typer.Option(metavar="ENGINE", help="onnxruntime, openvino or litert. Repeatable.")
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="How many turns each engine has.")] = 5,
    seconds: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="How long a turn lasts.")] = _SECONDS,
    runs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Runs in a turn, in place of --seconds.")] = None,
    warmup: Annotated[int, typer.Option(min=0, metavar="N", help="Untimed runs after the first.")] = 3,
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="ERROR", help="The relative L2 error at which engines agree, in place of the judge."
        ),
    ] = None,
    check_precision: options.CheckedAt = "model",
    max_ratio: Annotated[
        float | None, typer.Option(min=0, metavar="X", help="Exit 1 if refrt takes more than X times a peer's time.")
    ] = None,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    seed: options.Seed = 0,
    threads: options.Threads = None,
    device: options.Device = None,
    providers: options.Providers = None,
    provider_options: options.ProviderOptions = None,
    optimization: options.Optimization = "all",
    disabled_passes: options.DisabledPasses = None,
    signature: options.Signature = None,
    allow_native_code: options.AllowNativeCode = False,
    json_file: JsonOption = None,
) -> None:
    """Time a model, alone or beside other engines.

    Each engine has a process of its own, and they take turns. It is a finding if their outputs differ.
    """
    from refrt.values.arrays import describe
    from refrt_conformance.arbiter.trial import Trial
    from refrt_conformance.bench import Engine, available_cores, measure
    from refrt_conformance.bench.verdict import engines_agree

    given = {
        "--max-ratio": max_ratio is not None,
        "--tolerance": tolerance is not None,
        "--check-precision": check_precision != "model",
    }
    if not against and (flags := [flag for flag, is_given in given.items() if is_given]):
        raise InvalidInputError(f"{flags[0]} needs an engine to compare with.\nAdd --against onnxruntime.")
    if tolerance is not None and check_precision != "model":
        raise InvalidInputError("--tolerance replaces the judge.\nLeave it out, or --check-precision.")
    standard = options.standard(check_precision)
    if runs is not None and seconds != _SECONDS:
        raise InvalidInputError("--runs and --seconds both say how long a turn is.\nLeave one of them out.")
    if signature and "openvino" in (against or ()):
        raise InvalidInputError("openvino cannot choose a signature.\nCompare with litert.")
    named = [*(inputs or ()), *(provider_options or ())]
    files.refuse_overwriting(json_file, models=[model], arguments=named, runtimes=providers)
    arguments = options.session_arguments(
        providers,
        provider_options,
        device=device,
        optimization=optimization,
        disabled_passes=disabled_passes,
        signature=signature,
        allow_native_code=allow_native_code,
    )
    own = Engine("refrt", arguments)
    peers = [Engine(name, {"signature": signature} if signature else {}) for name in dict.fromkeys(against or ())]
    feeds = options.gather_feeds(model, inputs, dims, shapes, seed, signature)
    threads, out = threads or available_cores(), console(json_file)
    with out.status("Timing..."):
        timings = measure(
            model,
            [feeds],
            [own, *peers],
            threads=threads,
            rounds=rounds,
            seconds=seconds,
            passes=runs,
            warmup=warmup,
        )
    trial, comparisons = Trial(model.absolute(), [feeds], signature), []
    for engine, peer in zip(peers, timings[1:], strict=True):
        with progress_bar() as progress:
            judged = (
                tolerance
                if tolerance is not None
                else engines_agree(trial, (own, engine), (timings[0], peer), standard, progress)
            )
        comparisons.append(_compare(timings[0], peer, judged, max_ratio))
    described = {name: describe(value) for name, value in feeds.items()}
    out.print(plain(f"{model}, threads: {threads}, rounds: {rounds}"), soft_wrap=True)
    out.print(table("Inputs", ["name", "type"], described.items()))
    _show_times(out, timings)
    for comparison in comparisons:
        _show_comparison(out, comparison)
    report = {"model": str(model), "threads": threads, "inputs": described, "engines": list(map(_describe, timings))}
    write_json(json_file, "bench", 1, {**report, "comparisons": comparisons})
    if any(not each["fast_enough"] or (each["decided"] and not each["agrees"]) for each in comparisons):
        raise typer.Exit(FINDING)
    if not all(each["agrees"] for each in comparisons):
        raise typer.Exit(FAILED)


def _describe(timing: "Timing") -> dict[str, Any]:
    return {
        "name": timing.engine,
        "version": timing.version,
        "runs": len(timing.passes),
        "median": timing.median,
        **{f"p{percent}": timing.percentile(percent) for percent in _PERCENTILES},
        "min": min(timing.passes),
        "load": timing.load,
        "first_run": timing.first_run,
        "peak_memory": timing.peak_memory,
    }


def _compare(ours: "Timing", peer: "Timing", rule: "Agreement | float", max_ratio: float | None) -> dict[str, Any]:
    """`rule` is what the judge has found, or the user's tolerance."""
    from refrt_conformance.arbiter.agreement import Agreement
    from refrt_conformance.bench import distances

    errors, ratio = distances(ours, peer), ours.median / peer.median
    if not isinstance(rule, Agreement):
        rule = Agreement(None if all(error <= rule for error in errors.values()) else "that is more than --tolerance")
    culprit = "" if rule.guilty is None else f"{(ours, peer)[rule.guilty].engine} is off by more than rounding in "
    remedy = f"; computing in {rule.precision} would explain that" if rule.precision else ""
    return {
        "against": peer.engine,
        "ratio": ratio,
        "ratio_by_round": ours.ratios(peer),
        "fast_enough": max_ratio is None or ratio <= max_ratio,
        "errors": errors,
        "agrees": rule.problem is None,
        "amplifies": rule.is_coarse,
        "decided": rule.is_decided,
        "problem": rule.problem and culprit + rule.problem + remedy,
    }


def _show_times(out: Console, timings: list["Timing"]) -> None:
    times = ["median", *(f"p{percent}" for percent in _PERCENTILES), "load", "first_run"]
    rows = [
        (
            f"{row['name']} {row['version']}",
            *(duration(row[key]) for key in times),
            f"{row['runs']:,}",
            "" if row["peak_memory"] is None else f"{row['peak_memory'] / 1e6:,.0f} MB",
        )
        for row in map(_describe, timings)
    ]
    out.print(table("Times", ["engine", *(">" + key.replace("_", " ") for key in times), ">runs", ">memory"], rows))


def _show_comparison(out: Console, comparison: dict[str, Any]) -> None:
    peer, by_round, errors = comparison["against"], comparison["ratio_by_round"], comparison["errors"]
    out.print(
        f"refrt takes {comparison['ratio']:.2f} times the time of {peer} "
        f"({min(by_round):.2f} to {max(by_round):.2f} by round)"
        + ("." if comparison["fast_enough"] else ", which is more than --max-ratio."),
        style="bold" if comparison["fast_enough"] else "bold red",
    )
    name, error = max(errors.items(), key=lambda item: item[1], default=("", 0.0))
    how = "in type, shape or special values" if math.isinf(error) else f"by a relative L2 error of {error:.1e}"
    if comparison["agrees"] and comparison["amplifies"]:
        out.print(f"The outputs agree as far as this model's rounding allows. They differ {how}.", style="green")
    elif comparison["agrees"]:
        out.print(f"The outputs agree, to a relative L2 error of {error:.1e}.", style="green")
    elif comparison["decided"]:
        line = f'The outputs differ: "{name}" {how}, and {comparison["problem"]}. `refrt diff` finds the node.'
        out.print(plain(line), style="red", soft_wrap=True)
    else:
        line = f'The outputs cannot be judged: "{name}" differs {how}, and {comparison["problem"]}. Give --tolerance.'
        out.print(plain(line), style="red", soft_wrap=True)
