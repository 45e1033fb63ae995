"""`refrt convert`: writes an ONNX model in float16 or int8, or a TFLite model as standard ONNX."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from refrt.cli import files, narrowing, options
from refrt.cli.output import FINDING, JsonOption, console, plain, table, write_json
from refrt.errors import InvalidInputError, quoted


class NarrowType(enum.StrEnum):
    FLOAT16 = "float16"
    INT8 = "int8"


def register(app: typer.Typer) -> None:
    app.command()(convert)


def convert(
    model: Annotated[
        Path,
        typer.Argument(
            metavar="MODEL",
            help="An ONNX file with --to, or else a TFLite file; - for standard input.",
            readable=False,
            callback=options.spooled,
        ),
    ],
    output: Annotated[Path, typer.Argument(metavar="OUTPUT", help="The ONNX file to write.", readable=False)],
    to: Annotated[
        NarrowType | None, typer.Option("--to", help="The type to compute in, wherever the tolerance allows.")
    ] = None,
    inputs: options.Inputs = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    seed: Annotated[
        int | None, typer.Option("--seed", min=0, metavar="N", help="The seed of generated inputs.")
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(metavar="ERROR", help="The relative L2 error that --to may cost. The default is 0.01."),
    ] = None,
    signature: options.Signature = None,
    reference_rounding: Annotated[
        bool,
        typer.Option("--reference-rounding", help="Round as LiteRT's reference kernels do. The model is slower."),
    ] = False,
    json_file: JsonOption = None,
) -> None:
    """Convert an ONNX model to float16 or int8 and verify the result, or write a TFLite model as ONNX.

    With --to, a search finds the nodes that must stay in float32, and inputs and outputs keep their types. Give real
    inputs, and several data sets if you can. If the tolerance cannot be met, nothing is written and the exit status
    is 1.

    A TFLite model's state becomes pairs of an input and an output: feed each call what the one before it gave.
    """
    from refrt.model.write import check_format
    from refrt_conformance.backends.base import is_tflite
    from refrt_conformance.compare.findings import check_tolerance

    for_onnx = {"--input": inputs, "--dim": dims, "--shape": shapes, "--seed": seed, "--tolerance": tolerance}
    if to is None and (given := [flag for flag, value in for_onnx.items() if value is not None]):
        raise InvalidInputError(f"{given[0]} belongs to --to, which is not given.\nAdd --to float16 or --to int8.")
    files.refuse_overwriting(output, json_file, models=[model], arguments=inputs)
    if to is None:
        if not is_tflite(model):
            raise InvalidInputError(
                f"{quoted(model)} is not a TFLite model.\nTo convert an ONNX model, add --to float16 or --to int8."
            )
        _from_tflite(model, output, signature, reference_rounding, json_file)
        return
    if is_tflite(model):
        raise InvalidInputError(
            f"--to takes an ONNX model, but {quoted(model)} is TFLite.\nConvert it without --to first."
        )
    if signature is not None or reference_rounding:
        raise InvalidInputError("--signature and --reference-rounding are for TFLite files.\nLeave them out with --to.")
    check_tolerance(tolerance)
    check_format(output)
    data_sets = options.gather_data_sets(model, inputs, dims, shapes, seed or 0)
    request = narrowing.Request(model, output, to.value, tolerance, inputs or [])
    if not narrowing.narrow(request, data_sets, json_file):
        raise typer.Exit(FINDING)


def _from_tflite(
    model: Path, output: Path, signature: str | None, reference_rounding: bool, json_file: str | None
) -> None:
    from refrt.model.write import save_model
    from refrt.session.meta import meta_of
    from refrt.tflite import interface, lower

    lowered = lower(model, signature, reference_rounding=reference_rounding)
    save_model(lowered.model, output, read=[model])

    graph, out = lowered.model.graph, console(json_file, output)
    nodes, opset = sum(1 for _ in graph.all_nodes()), graph.opset_imports[""]
    out.print(f"Wrote {plain(output)}: {nodes:,} nodes of opset {opset}.", soft_wrap=True)
    for title, values, ports in (("Inputs", graph.inputs, lowered.inputs), ("Outputs", graph.outputs, lowered.outputs)):
        rows = [(port.name, meta_of(value).description) for value, port in zip(values, ports, strict=False)]
        out.print(table(title, ["name", "type"], rows))
    if lowered.state:
        out.print(table("State", ["input", "its next value"], lowered.state.items()))
    if signature is None and len(lowered.signatures) > 1:
        out.print(f"This is the main subgraph. --signature chooses among {plain(', '.join(lowered.signatures))}.")
    report = {"model": str(model), "output": str(output), "opset": opset, "nodes": nodes, **interface.describe(lowered)}
    write_json(json_file, "convert", 1, report | {"signature": signature, "signatures": lowered.signatures})
