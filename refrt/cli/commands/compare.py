"""`refrt compare`: shows where an optimized, float16 or quantized model departs from its original."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from refrt.cli import files, options
from refrt.cli.output import FINDING, JsonOption, console, plain, table, write_json
from refrt.errors import InvalidInputError, listed, quoted

if TYPE_CHECKING:
    from refrt_conformance.compare.losses import Comparison

_MAX_NODES = 15


def register(app: typer.Typer) -> None:
    app.command()(compare)


def compare(
    original: Annotated[
        Path, typer.Argument(metavar="ORIGINAL", help="The model as it was.", readable=False, callback=options.spooled)
    ],
    converted: Annotated[
        Path, typer.Argument(metavar="CONVERTED", help="Its other form.", readable=False, callback=options.spooled)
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
    every_node: Annotated[bool, typer.Option("--all", help="List every node, not only the worst.")] = False,
    json_file: JsonOption = None,
) -> None:
    """Compare a model with its optimized, float16 or quantized form, node by node.

    The exit status is 1 if an output is beyond the tolerance, or a NaN or an overflow spoils it.
    """
    if tolerance is not None and not tolerance >= 0:
        raise InvalidInputError(f"--tolerance must be 0 or more, not {tolerance}.")
    files.refuse_overwriting(json_file, models=[original, converted], arguments=inputs)
    from refrt_conformance.compare.losses import compare as compare_models

    result = compare_models(original, converted, options.gather_feeds(original, inputs, dims, shapes, seed), tolerance)
    _show(result, console(json_file), every_node)
    write_json(json_file, "compare", 1, {"original": str(original), "converted": str(converted), **result.as_json()})
    if not result.agrees:
        raise typer.Exit(FINDING)


def _show(result: "Comparison", out: Console, every_node: bool) -> None:
    worst = set(sorted(result.nodes, key=lambda node: -node.own)[:_MAX_NODES])
    shown = [node for node in result.nodes if every_node or node in worst]
    title = "Nodes" if len(shown) == len(result.nodes) else f"The {len(shown)} worst of {len(result.nodes):,} nodes"
    rows = [[node.name, node.operator, f"{node.own:.1e}", f"{node.accumulated:.1e}"] for node in shown]
    out.print(table(f"{title}, by relative L2 error", ["node", "operator", "own", "accumulated"], rows))
    if result.unmatched:
        out.print(f"{result.unmatched:,} other nodes have no twin in the original; they count for their readers.")
    out.print(table("Outputs", ["output", "error"], [[name, f"{e:.1e}"] for name, e in result.outputs.items()]))
    if trouble := result.first_non_finite:
        out.print(f"The first {trouble.kind}: node {quoted(trouble.name)} ({plain(trouble.operator)}).", soft_wrap=True)
    if keep := result.keep_float32:
        out.print(f"Keep in float32: {listed(keep, len(keep) if every_node else _MAX_NODES)}", soft_wrap=True)
    if result.beyond_rounding:
        out.print(
            plain(f"The conversion keeps the types, yet differs by more than rounding in {result.beyond_rounding}.")
        )
        out.print("The models do not agree. If the change is meant, give --tolerance.", style="red")
        return
    verdict = "agree to within" if result.agrees else "do not agree to within"
    out.print(f"The models {verdict} {result.tolerance:g}.", style="green" if result.agrees else "red")
