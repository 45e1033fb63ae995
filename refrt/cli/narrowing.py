"""`refrt convert --to`: has the search find a model, writes it, and reports on it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.console import Console

from refrt._files import is_stream
from refrt.cli.output import console, plain, progress_bar, table, write_json
from refrt.errors import listed

if TYPE_CHECKING:
    from refrt_conformance.case import Feeds
    from refrt_conformance.convert.conversion import Conversion, NarrowType

_MAX_NODES, _EXAMPLES = 24, 3
_REASONS = {
    "error": "the error is too large without them",
    "range": "their values are too large",
    "mask": "they carry a mask to a Softmax",
    "epsilon": "they keep a divisor from being 0",
    "untested": "no data set runs them",
}


class Request(NamedTuple):
    model: Path
    output: Path
    to: "NarrowType"
    tolerance: float | None
    inputs: Sequence[str]


def narrow(request: Request, data_sets: "Sequence[Feeds]", json_file: str | None) -> bool:
    """Whether the tolerance is met, and so the model is written."""
    from refrt.model.files import files_of
    from refrt.model.write import save_model
    from refrt_conformance.convert.conversion import convert

    with progress_bar() as progress:
        result = convert(request.model, data_sets, request.to, request.tolerance, progress)
    before, after = _size(request.model), None
    if result.is_met:
        save_model(result.model, request.output, read=files_of(request.model))
        after = None if is_stream(request.output) else _size(request.output)
    warnings = _warnings(request, data_sets, result)
    out = console(json_file, request.output)
    _show(out, request, result, before, after)
    for warning in warnings:
        out.print(f"Warning: {plain(warning)}", style="yellow", soft_wrap=True)
    _conclude(out, request, result)
    write_json(json_file, "conversion", 1, _report(request, result, before, after) | {"warnings": warnings})
    return result.is_met


def _size(model: Path) -> int:
    from refrt.model.files import files_of

    return sum(file.stat().st_size for file in {file.resolve() for file in files_of(model)} if file.is_file())


def _warnings(request: Request, data_sets: "Sequence[Feeds]", result: "Conversion") -> list[str]:
    from refrt._feeds import interface, read_feed_sets

    given = read_feed_sets(request.inputs, interface(request.model)[0])
    found = []
    if generated := sorted({name for feeds, own in zip(data_sets, given, strict=True) for name in feeds.keys() - own}):
        found.append(
            f"generated inputs ({listed(generated)}) prove little, since real ones reach other values. "
            "Give real ones with -i."
        )
    if result.joined:
        rest = "" if result.held_out else " None is left that the search has not seen, so give more."
        found.append(f"{_data_sets(result.joined)} missed the tolerance when held out, and joined the search.{rest}")
    elif not result.held_out and not generated:
        found.append("one data set says little about other data. Give several, and some are held out of the search.")
    if result.original_error > result.tolerance:
        found.append(f"the original itself lies {result.original_error:.1e} from its run in float64.")
    if result.defaults:
        found.append(
            f"{listed(result.defaults)} stay in float32, since the model lists them as inputs that a caller may "
            "replace. Export it without keep_initializers_as_inputs."
        )
    return found


def _data_sets(numbers: Sequence[int]) -> str:
    return f"data set{'s' * (len(numbers) > 1)} {', '.join(map(str, sorted(numbers)))}"


def _show(out: Console, request: Request, result: "Conversion", before: int, after: int | None) -> None:
    rows, most = [], _MAX_NODES if len(result.kept) <= _MAX_NODES else _EXAMPLES
    for reason, words in _REASONS.items():
        if names := [node.name for node in result.kept if node.reason == reason]:
            rows.append([len(names), words, listed(names, most)])
    if rows:
        title = "Kept in float32" if most == _MAX_NODES else "Kept in float32 (--json lists all)"
        out.print(table(title, [">nodes", "because", "names"], rows))
    out.print(
        table(
            "Outputs, by relative L2 error", ["output", "error"], [[n, f"{e:.1e}"] for n, e in result.outputs.items()]
        )
    )
    searched = [error for number, error in enumerate(result.errors) if number not in result.held_out]
    facts = [["Error", f"{max(searched):.1e} on {_count(len(searched))}"]]
    if result.held_out_error is not None:
        facts.append(["Held out", f"{result.held_out_error:.1e} on {_count(len(result.held_out))}"])
    if result.onnxruntime_error is not None:
        facts.append(["In onnxruntime", f"{result.onnxruntime_error:.1e}"])
    if result.narrow_share is not None:
        facts.append([f"In {request.to}", f"{result.narrow_share:.1%} of the multiplications"])
    facts.append(["Kept in float32", f"{len(result.kept):,} of {result.candidates:,} nodes"])
    if after is not None:
        facts.append(["Size", f"{_bytes(after)}, from {_bytes(before)}"])
    out.print(table("Result" if result.is_met else "The nearest model", ["", ""], facts))


def _conclude(out: Console, request: Request, result: "Conversion") -> None:
    if result.is_met:
        verdict = f"Wrote {plain(request.output)}, which agrees with the original to within {result.tolerance:g}."
        out.print(verdict, style="green", soft_wrap=True)
        return
    if result.error > result.tolerance:
        nearest = f"The nearest that the search came is {result.error:.1e}."
    elif len(result.kept) == result.candidates or result.narrow_share == 0:
        nearest = f"The arithmetic would all have to stay in float32, which gives {result.error:.1e}."
    elif (result.onnxruntime_error or 0) > result.tolerance:
        nearest = f"The nearest model gives {result.error:.1e} when run literally, but fails in onnxruntime."
    else:
        nearest = f"The nearest model gives {result.error:.1e}, but has single values that are quite wrong."
    verdict = f"No {request.to} model was found that agrees to within {result.tolerance:g}, so nothing was written."
    out.print(f"{verdict} {nearest}", style="red", soft_wrap=True)


def _count(data_sets: int) -> str:
    return f"{data_sets:,} data set{'s' * (data_sets > 1)}"


def _bytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def _report(request: Request, result: "Conversion", before: int, after: int | None) -> dict[str, Any]:
    return {
        "model": str(request.model),
        "output": str(request.output),
        "to": request.to,
        "tolerance": result.tolerance,
        "written": result.is_met,
        "error": result.error,
        "outputs": result.outputs,
        "data_sets": [{"error": e, "held_out": n in result.held_out} for n, e in enumerate(result.errors)],
        "held_out_error": result.held_out_error,
        "onnxruntime_error": result.onnxruntime_error,
        "narrow_share": result.narrow_share,
        "kept": [node._asdict() for node in result.kept],
        "original_bytes": before,
        "bytes": after,
        "trials": result.trials,
    }
