"""`refrt bench`: times a model, alone or beside other engines."""

import contextlib
import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from refrt.cli import files, options
from refrt.cli.output import FINDING, JsonOption, console, duration, plain, table, write_json
from refrt.errors import InvalidInputError, RefrtError

if TYPE_CHECKING:
    from refrt_conformance.bench import Engine, Timing

_PERCENTILES = (10, 90, 99)
_SECONDS, _TOLERANCE = 0.5, 1e-3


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
        float, typer.Option(min=0, metavar="ERROR", help="The relative L2 error at which engines still agree.")
    ] = _TOLERANCE,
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
    from refrt_conformance.bench import Engine, available_cores, measure

    if not against and (max_ratio is not None or tolerance != _TOLERANCE):
        flag = "--tolerance" if max_ratio is None else "--max-ratio"
        raise InvalidInputError(f"{flag} needs an engine to compare with.\nAdd --against onnxruntime.")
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
    peers = [Engine(name, {"signature": signature} if signature else {}) for name in dict.fromkeys(against or ())]
    feeds = options.gather_feeds(model, inputs, dims, shapes, seed, signature)
    threads, out = threads or available_cores(), console(json_file)
    with out.status("Timing..."):
        timings = measure(
            model,
            [feeds],
            [Engine("refrt", arguments), *peers],
            threads=threads,
            rounds=rounds,
            seconds=seconds,
            passes=runs,
            warmup=warmup,
        )
    comparisons = [_compare(timings[0], peer, tolerance, max_ratio) for peer in timings[1:]]
    for engine, peer, comparison in zip(peers, timings[1:], comparisons, strict=True):
        if engine.kind == "litert" and not comparison["agrees"]:
            comparison |= _judged_by_spread(comparison["errors"], _litert_spread(model, feeds, engine, peer), tolerance)
    described = {name: describe(value) for name, value in feeds.items()}
    out.print(plain(f"{model}, threads: {threads}, rounds: {rounds}"), soft_wrap=True)
    out.print(table("Inputs", ["name", "type"], described.items()))
    _show_times(out, timings)
    for comparison in comparisons:
        _show_comparison(out, comparison)
    report = {"model": str(model), "threads": threads, "inputs": described, "engines": list(map(_describe, timings))}
    write_json(json_file, "bench", 1, {**report, "comparisons": comparisons})
    if not all(comparison["agrees"] and comparison["fast_enough"] for comparison in comparisons):
        raise typer.Exit(FINDING)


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


def _compare(ours: "Timing", peer: "Timing", tolerance: float, max_ratio: float | None) -> dict[str, Any]:
    from refrt_conformance.bench import distances

    errors, ratio = distances(ours, peer), ours.median / peer.median
    return {
        "against": peer.engine,
        "ratio": ratio,
        "ratio_by_round": ours.ratios(peer),
        "fast_enough": max_ratio is None or ratio <= max_ratio,
        "errors": errors,
        "agrees": all(error <= tolerance for error in errors.values()),
    }


def _judged_by_spread(errors: dict[str, float], spread: dict[str, float], tolerance: float) -> dict[str, Any]:
    """Two sets of kernels that each lie within `spread` of the truth may lie twice that apart."""
    agrees = all(error <= max(tolerance, 2 * spread.get(name, 0)) for name, error in errors.items())
    return {"own_spread": spread, "agrees": agrees}


def _litert_spread(model: Path, feeds: dict[str, Any], engine: "Engine", default: "Timing") -> dict[str, float]:
    """How far LiteRT's other kernel sets lie from its default one. Quantized steps add up over a network."""
    from refrt_conformance.bench import distances, measure

    spread: dict[str, float] = {}
    for kernels in ("BUILTIN_REF", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"):
        other = dataclasses.replace(engine, options={**engine.options, "kernels": kernels})
        with contextlib.suppress(RefrtError):  # Not every set runs every model.
            (timing,) = measure(model, [feeds], [other], threads=1, rounds=1, passes=1, warmup=0)
            errors = distances(timing, default).items()
            spread |= {name: max(error, spread.get(name, 0)) for name, error in errors if math.isfinite(error)}
    return spread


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
    if comparison["agrees"]:
        own = comparison.get("own_spread")
        why = f" LiteRT's own kernel sets differ by {own.get(name, 0):.1e}." if own else ""
        out.print(f"The outputs agree, to a relative L2 error of {error:.1e}.{why}", style="green")
    else:
        how = "in type, shape or special values" if math.isinf(error) else f"by a relative L2 error of {error:.1e}"
        out.print(plain(f'The outputs differ: "{name}" {how}. `refrt diff` finds the node.'), style="red")
