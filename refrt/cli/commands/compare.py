"""`refrt compare`: shows where a model departs from its original, or from values that were saved from its source."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from refrt.cli import files, options
from refrt.cli.output import (
    FAILED,
    FINDING,
    HtmlOption,
    JsonOption,
    console,
    plain_lines,
    table,
    write_json,
    write_report,
)
from refrt.errors import InvalidInputError, listed

if TYPE_CHECKING:
    from refrt_conformance.compare.findings import Finding
    from refrt_conformance.compare.models import Comparison
    from refrt_conformance.compare.saved import SavedComparison

_MAX_ROWS = 15
_NUMPY_HEADS = (b"PK\x03\x04", b"PK\x05\x06", b"\x93NUM")
_ALLOW = "Changes that are meant: names, order, types, shapes, sizes, added, missing, or all. Never wrong values."


def register(app: typer.Typer) -> None:
    app.command()(compare)


def compare(
    original: Annotated[
        Path,
        typer.Argument(
            metavar="ORIGINAL",
            help="The model as it was, or an .npz file of values from its source.",
            readable=False,
            callback=options.spooled,
        ),
    ],
    converted: Annotated[
        Path, typer.Argument(metavar="CONVERTED", help="The model in doubt.", readable=False, callback=options.spooled)
    ],
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    seed: options.Seed = 0,
    tolerance: Annotated[
        float | None,
        typer.Option(
            metavar="ERROR", help="The relative L2 error that is fine: 0.01 for narrower types, else rounding."
        ),
    ] = None,
    precision: Annotated[
        str, typer.Option(metavar="NAME", help="Count rounding to float32, tf32, float16 or bfloat16 as rounding.")
    ] = "model",
    allow: Annotated[list[str] | None, typer.Option(metavar="CHANGES", help=_ALLOW)] = None,
    every_node: Annotated[bool, typer.Option("--all", help="List every node, not only the worst.")] = False,
    json_file: JsonOption = None,
    html: HtmlOption = None,
) -> None:
    """Compare a model with its optimized, float16 or quantized form, or with values from its source.

    \b
    With another form, on each data set and at other sizes:
      refrt compare model.onnx model_fp16.onnx -i feeds.npz

    \b
    With inputs, outputs and any intermediates that you saved by name, from any framework:
      numpy.savez("values.npz", x=x, hidden=hidden, y=y)
      refrt compare values.npz model.onnx

    \b
    With a PyTorch module (a torch.nn.Module), in Python. This names the first module that departs:
      from refrt_conformance.compare import compare_module
      print(compare_module(module, example_inputs, "model.onnx"))

    The exit status is 1 if values are wrong, or if inputs or outputs have changed. It is 2 if saved values could be
    compared only in part.
    """
    from refrt_conformance.compare import page
    from refrt_conformance.compare.findings import allowed_kinds

    allowed, standard = allowed_kinds(allow or ()), options.standard(precision)
    if tolerance is not None and precision != "model":
        raise InvalidInputError("--precision says what rounding is, but --tolerance replaces that.\nGive only one.")
    saved = [path for path in (original, converted) if _holds_values(path)]
    models = [path for path in (original, converted) if path not in saved]
    files.refuse_overwriting(json_file, html, models=models, arguments=inputs, others=saved)
    out = console(json_file, html)
    if saved:
        from refrt._feeds import interface, read_arrays, read_feed_sets
        from refrt_conformance.compare.saved import compare_saved

        _check_saved_arguments(models, bool(dims or shapes or seed))
        given, *others = read_feed_sets(inputs, interface(models[0])[0]) if inputs else [{}]
        if others:
            raise InvalidInputError("saved values come from one run, but there are several data sets.\nGive its own.")
        values = compare_saved(read_arrays(saved[0]), models[0], given, tolerance, allowed, standard)
        _show_saved(values, out, every_node)
        write_json(json_file, "compare-saved", 1, {"saved": str(saved[0]), "model": str(models[0]), **values.as_json()})
        if html is not None:
            write_report(html, page.of_saved(values, f"{saved[0]} and {models[0]}", tolerance).html())
        raise typer.Exit(0 if values.agrees else FINDING if values.first_departure is not None else FAILED)

    from refrt_conformance.compare.models import compare as compare_models

    data_sets = options.gather_data_sets(original, inputs, dims, shapes, seed)
    result = compare_models(original, converted, data_sets, tolerance, allowed, standard)
    _show(result, out, every_node)
    write_json(json_file, "compare", 1, {"original": str(original), "converted": str(converted), **result.as_json()})
    if html is not None:
        write_report(html, page.of_models(result, f"{original} and {converted}").html())
    if not result.agrees:
        raise typer.Exit(FINDING)


def _holds_values(path: Path) -> bool:
    from refrt.model.source import read_file

    is_named = path.suffix.lower() in (".npz", ".npy")
    return path.is_file() and (is_named or (not path.suffix and read_file(path, 4) in _NUMPY_HEADS))


def _check_saved_arguments(models: Sequence[Path], generates: bool) -> None:
    if not models:
        raise InvalidInputError("both files hold saved values.\nGive a model as the second.")
    if generates:
        raise InvalidInputError(
            "--dim, --shape and --seed generate inputs, but saved values come from inputs of their own.\n"
            "Save those too, or give them with --input."
        )


def _show(result: "Comparison", out: Console, every_node: bool) -> None:
    """The findings come first, so that the node that does the harm is named before any other."""
    _show_findings(result.findings, out)
    ranked = result.worst_first()
    shown = ranked if every_node else ranked[:_MAX_ROWS]
    title = "Nodes" if len(shown) == len(ranked) else f"The {len(shown)} worst of {len(ranked):,} nodes"
    if result.culprit is None:
        shown = [node for node in result.nodes if node in shown]
    columns = ["node", "operator", "own", "accumulated", *(["harm at most"] if result.culprit else [])]
    rows = [[node.name, node.operator, *map(_error, (node.own, node.accumulated, node.harm))] for node in shown]
    if rows:
        out.print(table(f"{title}, by relative L2 error", columns, [row[: len(columns)] for row in rows]))
    if rows and result.unmatched:
        out.print(f"Nodes without a twin in the original, which count for their readers: {result.unmatched:,}.")
    if result.outputs:
        title = (
            "Outputs" if len(result.data_sets) == 1 else f"Outputs, at their worst on {len(result.data_sets)} data sets"
        )
        out.print(table(title, ["output", "error"], [[name, _error(e)] for name, e in result.outputs.items()]))
    for axis, sizes in result.other_sizes.items():
        _say(out, f"Also compared with {axis} at size {', '.join(map(str, sorted(sizes)))}.")
    _show_remarks(result.allowed, result.notes, out)
    if result.keep_float32_error is not None:
        _say(out, _advice(result, every_node))
    if result.agrees:
        limit = "rounding" if result.is_held_to_rounding else f"{result.tolerance:g}"
        out.print(f"The models agree to within {limit}.", style="green")
        return
    remedies = [_allowing(result.findings)]
    if result.is_held_to_rounding and any("rounding" in finding.message for finding in result.findings):
        remedies.append("No type is narrower, so only rounding is allowed; --tolerance allows more.")
    out.print(" ".join(["The models do not agree.", *filter(None, remedies)]), style="red", soft_wrap=True)


def _advice(result: "Comparison", every_node: bool) -> str:
    error = _error(result.keep_float32_error)
    if result.keep_float32:
        return (
            f"Keep in float32: {listed(result.keep_float32, len(result.keep_float32) if every_node else _MAX_ROWS)}.\n"
            f"A conversion that keeps these was tried, and is off by {error}. `refrt convert` runs the same search."
        )
    if (result.keep_float32_error or 0) <= result.tolerance:
        return f"No node needs float32: a new conversion, as `refrt convert` makes it, is off by only {error}."
    return f"Keeping nodes in float32 does not meet the tolerance: the error stays {error}."


def _show_saved(result: "SavedComparison", out: Console, every_value: bool) -> None:
    _show_findings(result.findings, out)
    first = next((place for place, row in enumerate(result.values) if row.departs), len(result.values))
    start = max(min(first, len(result.values) - _MAX_ROWS), 0)
    shown = result.values if every_value else result.values[start : start + _MAX_ROWS]
    title = "Values" if len(shown) == len(result.values) else f"{len(shown)} of {len(result.values):,} values"
    rows = [[row.saved, row.value, row.paired_by, _error(row.error), "departs" * row.departs] for row in shown]
    out.print(table(f"{title}, by relative L2 error", ["saved", "in the model", "paired by", "error", ""], rows))
    _show_remarks(result.allowed, result.notes, out)
    if result.agrees:
        part = "values that were compared" if result.allowed else "saved values"
        out.print(f"The model agrees with the {part} to within {result.held_to}.", style="green")
    elif result.first_departure is not None:
        out.print("The model does not agree with the saved values.", style="red")
    else:
        verdict = f"Only a part was compared, so there is no verdict. {_allowing(result.findings)}"
        out.print(verdict, style="red", soft_wrap=True)


def _show_findings(findings: Sequence["Finding"], out: Console) -> None:
    for finding in findings:
        _say(out, finding.message)


def _show_remarks(allowed: Sequence["Finding"], notes: Sequence[str], out: Console) -> None:
    for finding in allowed:
        _say(out, f"Allowed: {finding.message}")
    for note in notes:
        _say(out, f"Note: {note}")


def _allowing(findings: Sequence["Finding"]) -> str:
    kinds = dict.fromkeys(finding.kind for finding in findings)
    return "" if "values" in kinds else f"If that is meant, add --allow {','.join(kinds)}."


def _say(out: Console, text: str) -> None:
    out.print(plain_lines(text), soft_wrap=True)


def _error(value: float | None) -> str:
    return "-" if value is None else f"{value:.1e}"
