"""`refrt compile`: saves a model with its compiled partitions, so that later loads compile nothing."""

from pathlib import Path
from typing import Annotated

import typer

import refrt
from refrt._files import is_stream
from refrt.cli import files, options
from refrt.cli.output import JsonOption, console, plain, table, write_json
from refrt.errors import InvalidInputError, quoted


def register(app: typer.Typer) -> None:
    app.command("compile")(compile_model)


def compile_model(
    model: options.Model,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The default is <model>_ctx.onnx.")
    ] = None,
    embed: Annotated[
        bool, typer.Option("--embed/--no-embed", help="Keep the compiled code in the model, or in files beside it.")
    ] = True,
    providers: options.Providers = None,
    provider_options: options.ProviderOptions = None,
    device: options.Device = None,
    strict: options.Strict = False,
    optimization: options.Optimization = "all",
    disabled_passes: options.DisabledPasses = None,
    signature: options.Signature = None,
    json_file: JsonOption = None,
) -> None:
    """Write a model in which each compiled partition is one EPContext node.

    The result holds native code. It loads with --allow-native-code, and with the provider that compiled it.
    """
    from refrt.model.source import open_model
    from refrt.providers import ep_context as contexts
    from refrt.session.ep_context.writer import context_path, side_files

    if output is None and options.is_spooled(model):
        raise InvalidInputError("a model from standard input has no default name for its context.\nAdd --output FILE.")
    config = refrt.EpContextDumpConfig(True, output, int(embed))
    path = context_path(config, model.absolute())
    if is_stream(path):
        raise InvalidInputError(f"{quoted(path)} is a stream, but a compiled model needs a file.\nGive --output one.")
    written = path, None if embed else side_files(path), json_file
    files.refuse_overwriting(*written, models=[model], arguments=provider_options, runtimes=providers)
    arguments = options.session_arguments(
        providers,
        provider_options,
        device=device,
        strict=strict,
        optimization=optimization,
        disabled_passes=disabled_passes,
        signature=signature,
    )
    refrt.load(model, ep_context=config, **arguments).close()

    nodes = list(open_model(path).build().graph.all_nodes())
    saved = list(filter(contexts.is_context_node, nodes))
    binaries = sorted({file for node in saved if (file := contexts.payload_file(node, path))})
    files.refuse_overwriting(json_file, others=binaries)  # A plugin may choose their names.
    report = {
        "model": str(model),
        "output": str(path),
        "contexts": [{"node": node.name, "source": contexts.source_of(node)} for node in saved],
        "other_nodes": len(nodes) - len(saved),
        "files": [{"path": str(file), "bytes": file.stat().st_size} for file in (path, *binaries)],
    }
    out = console(json_file)
    sources = ", ".join(dict.fromkeys(str(contexts.source_of(node)) for node in saved))
    out.print(plain(f"EPContext nodes: {len(saved)}, of {sources}. Other nodes: {report['other_nodes']}."))
    out.print(table("", ["", ">"], [(file, f"{file.stat().st_size:,} bytes") for file in (path, *binaries)]))
    out.print("The model holds native code: load it with --allow-native-code, and only if you trust its origin.")
    write_json(json_file, "compile", 1, report)
