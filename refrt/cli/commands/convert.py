"""`refrt convert`: writes a TFLite model as standard ONNX."""

from pathlib import Path
from typing import Annotated

import typer

from refrt.cli import files, options
from refrt.cli.output import JsonOption, console, plain, table, write_json


def register(app: typer.Typer) -> None:
    app.command()(convert)


def convert(
    model: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL", help="A TFLite file, or - for standard input.", readable=False, callback=options.spooled
        ),
    ],
    output: Annotated[Path, typer.Argument(metavar="OUTPUT", help="The ONNX file to write.", readable=False)],
    signature: options.Signature = None,
    reference_rounding: Annotated[
        bool,
        typer.Option("--reference-rounding", help="Round as LiteRT's reference kernels do. The model is slower."),
    ] = False,
    json_file: JsonOption = None,
) -> None:
    """Write a TFLite model as standard ONNX, which needs nothing of refrt to run.

    State becomes pairs of an input and an output: feed each call what the one before it gave.
    """
    from refrt.model.write import save_model
    from refrt.session.meta import IoMeta
    from refrt.tflite import interface, lower

    files.refuse_overwriting(output, json_file, models=[model])
    lowered = lower(model, signature, reference_rounding=reference_rounding)
    save_model(lowered.model, output, read=[model])

    graph, out = lowered.model.graph, console(json_file, output)
    nodes, opset = sum(1 for _ in graph.all_nodes()), graph.opset_imports[""]
    out.print(f"Wrote {plain(output)}: {nodes:,} nodes of opset {opset}.", soft_wrap=True)
    for title, values, ports in (("Inputs", graph.inputs, lowered.inputs), ("Outputs", graph.outputs, lowered.outputs)):
        rows = [(port.name, IoMeta._of(value).description) for value, port in zip(values, ports, strict=False)]
        out.print(table(title, ["name", "type"], rows))
    if lowered.state:
        out.print(table("State", ["input", "its next value"], lowered.state.items()))
    if signature is None and len(lowered.signatures) > 1:
        out.print(f"This is the main subgraph. --signature chooses among {plain(', '.join(lowered.signatures))}.")
    report = {"model": str(model), "output": str(output), "opset": opset, "nodes": nodes, **interface.describe(lowered)}
    write_json(json_file, "convert", 1, report | {"signature": signature, "signatures": lowered.signatures})
