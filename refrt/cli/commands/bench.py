"""`refrt bench`: times models, alone or beside other engines, and gates CI on time and memory."""

import collections
import functools
import itertools
import math
import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from refrt.cli import files, options
from refrt.cli.output import FAILED, FINDING, JsonOption, console, progress_bar, write_json, write_report
from refrt.errors import InvalidInputError, quoted

if TYPE_CHECKING:
    from refrt_conformance.bench import Engine
    from refrt_conformance.bench.subjects import Source

_SECONDS, _CONFIDENCE, _TIME_LIMIT = 0.5, 0.95, 120.0
_MODELS = "ONNX or TFLite files, folders of cases, or - for standard input."
_BACKEND = (
    "The engine on trial: refrt, refrt:PROVIDER, onnxruntime, openvino, litert, plugin:PATH, command:PROGRAM, "
    "module:attribute, or any other backend of `refrt conformance`."
)


def register(app: typer.Typer) -> None:
    app.command()(bench)


def _spooled(context: typer.Context, paths: list[Path] | None) -> list[Path | None]:
    return [options.spooled(context, path) for path in paths or ()]


def _number(metavar: str, text: str) -> Any:
    return typer.Option(min=0, metavar=metavar, help=text, callback=_finite)


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("it must be a finite number.")
    return value


def bench(
    model: Annotated[
        list[Path] | None, typer.Argument(metavar="MODEL...", help=_MODELS, readable=False, callback=_spooled)
    ] = None,
    cases: Annotated[list[Path] | None, typer.Option(metavar="DIR", help="A folder of cases. Repeatable.")] = None,
    backend: Annotated[str, typer.Option("--backend", "-b", metavar="ENGINE", help=_BACKEND)] = "refrt",
    against: Annotated[
        list[str] | None, typer.Option(metavar="ENGINE", help="An engine to compare with. Repeatable.")
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="The interpreter or virtual environment of --backend.")
    ] = None,
    against_python: Annotated[
        str | None, typer.Option(metavar="PATH", help="That of --against, which is then --backend unless it is given.")
    ] = None,
    max_ratio: Annotated[float | None, _number("X", "Exit 1 if the time is surely over X times a peer's.")] = None,
    max_memory_ratio: Annotated[float | None, _number("X", "The same for the peak of memory.")] = None,
    confidence: Annotated[float, _number("P", "The probability that all intervals hold.")] = _CONFIDENCE,
    time_limit: Annotated[float, _number("SECONDS", "How long to go on while a model is undecided.")] = _TIME_LIMIT,
    require_decision: Annotated[
        bool, typer.Option("--require-decision", help="Exit 2 if a model is undecided at the time limit.")
    ] = False,
    rounds: Annotated[int, typer.Option(min=1, metavar="N", help="The fewest rounds. Each has new processes.")] = 5,
    seconds: Annotated[float, _number("SECONDS", "How long each engine runs in a round.")] = _SECONDS,
    runs: Annotated[int | None, typer.Option(min=1, metavar="N", help="Runs a round, in place of --seconds.")] = None,
    warmup: Annotated[int, typer.Option(min=0, metavar="N", help="Untimed runs after the first.")] = 3,
    timeout: Annotated[float, _number("SECONDS", "The time that a load, a warm-up or a turn may take.")] = 600,
    tolerance: Annotated[
        float | None, _number("ERROR", "The relative L2 error at which outputs agree, in place of the judge.")
    ] = None,
    check_precision: options.CheckedAt = "model",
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
    junit: Annotated[str | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    markdown: Annotated[str | None, typer.Option(metavar="FILE", help="Write Markdown, for a CI summary.")] = None,
    html: Annotated[str | None, typer.Option(metavar="FILE", help="Write one page that plots the intervals.")] = None,
) -> None:
    """Time models, alone or beside other engines, and gate CI on time and memory.

    The engines take turns, each in a process of its own. It is a finding if their outputs differ, or if the confidence
    interval of a ratio lies beyond its threshold.
    """
    from refrt.cli import timings
    from refrt_conformance import folders
    from refrt_conformance.bench import ci, gate, report
    from refrt_conformance.bench.checks import Thresholds, Verdict
    from refrt_conformance.bench.subjects import Subject
    from refrt_conformance.bench.turns import Schedule
    from refrt_conformance.environment import available_cores

    started, reports = time.monotonic(), [json_file, junit, markdown, html]
    models = [path for path in model or () if not path.is_dir()]
    case_folders = [*(path for path in model or () if path.is_dir()), *(cases or ())]
    peers = list(dict.fromkeys(against or [backend] * bool(against_python)))
    _refuse(not models and not case_folders, "there is nothing to time.\nGive a model, or a folder of cases.")
    if not peers:
        judging = {"--tolerance": tolerance is not None, "--check-precision": check_precision != "model"}
        gating = {"--max-ratio": max_ratio is not None, "--max-memory-ratio": max_memory_ratio is not None}
        given = gating | ({} if case_folders else judging) | {"--confidence": confidence != _CONFIDENCE}
        _refuse_any(given, "needs an engine to compare with.\nAdd --against onnxruntime.")
    if max_ratio is None and max_memory_ratio is None:
        given = {"--time-limit": time_limit != _TIME_LIMIT, "--require-decision": require_decision}
        _refuse_any(given, "needs a threshold.\nAdd --max-ratio 1.05, for example.")
    if not models:
        feeding = {"--input": inputs, "--dim": dims, "--shape": shapes, "--seed": seed, "--signature": signature}
        _refuse_any(feeding, "is for model files, and cases bring their own inputs.\nLeave it out.")
    _refuse(not 0.5 <= confidence < 1, "--confidence is a probability from 0.5 to below 1.\nWrite 0.99 for 99%.")
    _refuse(not timeout, "--timeout is a positive number of seconds.")
    _refuse(reports.count("-") > 1, "only one report can go to standard output.\nGive the others a file.")
    if tolerance is not None and check_precision != "model":
        raise InvalidInputError("--tolerance replaces the judge.\nLeave it out, or --check-precision.")
    if runs is not None and seconds != _SECONDS:
        raise InvalidInputError("--runs and --seconds both say how long a round is.\nLeave one of them out.")
    session = options.session_arguments(
        providers,
        provider_options,
        device=device,
        optimization=None if optimization == "all" else optimization,
        disabled_passes=disabled_passes,
        allow_native_code=allow_native_code or None,
    )
    sides = [(backend, _interpreter(python)), *((peer, _interpreter(against_python)) for peer in peers)]
    engines = _engines(sides, session, signature)
    files.refuse_overwriting(
        *reports,
        models=models,
        arguments=[*(inputs or ()), *(provider_options or ()), *(engine.python for engine in engines)],
        runtimes=[*(providers or ()), backend, *peers],
        others=itertools.chain.from_iterable(map(folders.files_of, case_folders)),
    )

    def read(path: Path) -> Subject:
        return Subject(path, [options.gather_feeds(path, inputs, dims, shapes, seed, signature)], signature)

    sources = _sources(models, read, case_folders)
    schedule = Schedule(threads or available_cores(), rounds, seconds, runs, warmup, timeout)
    thresholds = Thresholds(max_ratio, max_memory_ratio)
    rules = gate.Rules(thresholds, confidence, time_limit, options.standard(check_precision), tolerance)
    with progress_bar() as progress:
        outcomes = gate.run_gate(sources, engines, schedule, rules, progress)
    done = report.Report(engines, schedule.threads, rules, outcomes, time.monotonic() - started)
    timings.show(done, console(*reports))
    write_json(json_file, report.FORMAT, report.VERSION, done.as_json())
    for file, render in ((junit, ci.junit), (markdown, ci.markdown), (html, ci.page)):
        if file is not None:
            write_report(file, render(done))
    if done.verdict == Verdict.FAIL:
        raise typer.Exit(FINDING)
    if done.verdict == Verdict.ERROR or (done.verdict == Verdict.UNDECIDED and require_decision):
        raise typer.Exit(FAILED)


def _refuse(is_wrong: object, message: str) -> None:
    if is_wrong:
        raise InvalidInputError(message)


def _refuse_any(given: Mapping[str, object], reason: str) -> None:
    for flag, value in given.items():
        _refuse(value, f"{flag} {reason}")


def _interpreter(text: str | None) -> str | None:
    """Links are not followed, since a virtual environment's interpreter is a link that leads out of it."""
    if text is None:
        return None
    path = os.path.expanduser(text)
    if (found := shutil.which(os.path.join(path, "bin", "python") if os.path.isdir(path) else path)) is None:
        raise InvalidInputError(
            f"{quoted(text)} is no Python.\nGive an interpreter, or a virtual environment's folder."
        )
    return os.path.abspath(found)


def _engines(
    sides: Sequence[tuple[str, str | None]], session: Mapping[str, Any], signature: str | None
) -> list["Engine"]:
    """From each backend and its interpreter. The session's options go to each one that is plain "refrt"."""
    from refrt_conformance.backends import open_backend, reads_tflite
    from refrt_conformance.bench import Engine

    kinds = collections.Counter(kind for kind, _ in sides)
    if session and not kinds["refrt"]:
        raise InvalidInputError(
            'options of a session, such as --provider, are for the engine "refrt".\nLeave them out.'
        )
    engines = []
    for number, (kind, python) in enumerate(sides):
        _refuse(signature and not reads_tflite(kind), f"{kind} cannot choose a signature.\nCompare with litert.")
        chosen = {**(session if kind == "refrt" else {}), **({"signature": signature} if signature else {})}
        engine = Engine(kind, chosen, f"{kind} (baseline)" if number and kind == sides[0][0] else "", python)
        if engine.is_program:
            _refuse(python, f"{quoted(kind)} runs in no Python environment.\nName the interpreter in the command.")
            open_backend(kind)
        else:
            engine.recipe()
        engines.append(engine)
    return engines


def _sources(models: Sequence[Path], read: Callable[[Path], Any], case_folders: Sequence[Path]) -> dict[str, "Source"]:
    from refrt_conformance.bench.subjects import cases_in

    sources: dict[str, Source] = {str(path): functools.partial(read, path) for path in models}
    for folder in case_folders:
        sources.update(cases_in(folder))
    return sources
