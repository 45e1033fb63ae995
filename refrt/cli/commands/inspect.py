"""`refrt inspect`: what a model holds, and which provider takes what."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

import refrt
from refrt.cli import files, options
from refrt.cli.output import JsonOption, console, plain, shortened, table, write_json
from refrt.errors import RefrtError

if TYPE_CHECKING:
    from refrt import InferenceSession, IoMeta
    from refrt.session.loading import LoadedModel

_MAX_TEXT_LENGTH = 200
_MAX_REASONS = 30


def register(app: typer.Typer) -> None:
    app.command()(inspect)


def inspect(
    model: options.Model,
    nodes: Annotated[bool, typer.Option("--nodes", help="List each node with its provider.")] = False,
    device: options.Device = None,
    providers: options.Providers = None,
    provider_options: options.ProviderOptions = None,
    optimization: options.Optimization = "all",
    disabled_passes: options.DisabledPasses = None,
    signature: options.Signature = None,
    allow_native_code: options.AllowNativeCode = False,
    json_file: JsonOption = None,
) -> None:
    """Show a model's inputs, outputs and operators, which provider takes what, and why others decline.

    A model that cannot run is still described, before the error.
    """
    from refrt.session.loading import load_model

    files.refuse_overwriting(json_file, models=[model], arguments=provider_options, runtimes=providers)
    arguments = options.session_arguments(
        providers,
        provider_options,
        device=device,
        optimization=optimization,
        disabled_passes=disabled_passes,
        signature=signature,
        allow_native_code=allow_native_code,
    )
    report = {"model": str(model), **_contents(load_model(model, signature))}
    failure = None
    try:
        with refrt.load(model, **arguments) as session:
            report |= _placement(session)
    except RefrtError as error:
        failure = error
    report["error"] = failure and f"{type(failure).__name__}: {failure}"
    _show(console(json_file), report, nodes)
    write_json(json_file, "inspect", 1, report)
    if failure is not None:
        raise failure


def _contents(loaded: "LoadedModel") -> dict[str, Any]:
    from refrt.model import graphs
    from refrt.session.meta import meta_of, metadata_of

    model = loaded.source.build()
    graph, every_node = model.graph, list(model.graph.all_nodes())
    weights = [value.const_value for inner in graphs.all_graphs(graph) for value in inner.initializers.values()]
    weights += [a.value for node in every_node for a in node.attributes.values() if a.type.name == "TENSOR"]
    tensors = [tensor for tensor in weights if tensor is not None]
    return {
        "metadata": asdict(metadata_of(model)),
        "inputs": _values(meta_of(value) for value in graph.inputs if value.const_value is None),
        "outputs": _values(map(meta_of, graph.outputs)),
        "weights": {
            "tensors": len(tensors),
            "elements": sum(tensor.size for tensor in tensors),
            "bytes": sum(tensor.nbytes for tensor in tensors),
        },
        "operators": dict(Counter(map(graphs.operator_name, every_node)).most_common()),
    }


def _values(metas: Iterable["IoMeta"]) -> list[dict[str, Any]]:
    return [
        {
            "name": meta.name,
            "type": meta.type,
            "shape": meta.shape,
            "description": meta.description,
            "quantization": meta.quantization and asdict(meta.quantization),
        }
        for meta in metas
    ]


def _placement(session: "InferenceSession") -> dict[str, Any]:
    nodes = [
        {
            "name": placement.node,
            "operator": placement.operator,
            "provider": placement.provider,
            "partition": placement.partition,
            "declined": {decline.provider: decline.reason for decline in placement.declines},
        }
        for placement in session.placements
    ]
    counts = Counter(placement.provider for placement in session.placements)
    return {
        "inputs": _values(session.inputs),
        "outputs": _values(session.outputs),
        "providers": {name: counts[name] for name in session.providers},
        "nodes": nodes,
    }


def _show(out: Console, report: dict[str, Any], every_node: bool) -> None:
    out.print(plain(report["model"]), style="bold", soft_wrap=True)
    out.print(table("", ["", ""], _facts(report)))
    for role in ("inputs", "outputs"):
        rows = [(value["name"], value["description"] + _scale(value["quantization"])) for value in report[role]]
        out.print(table(role.capitalize(), ["name", "type"], rows))
    nodes = report.get("nodes", [])
    _show_operators(out, report["operators"], report.get("providers", {}), nodes)
    _show_declines(out, nodes)
    if every_node and nodes:
        listing = [(node["name"], node["operator"], node["provider"], node["partition"]) for node in nodes]
        out.print(table("Nodes", ["node", "operator", "provider", ">partition"], listing))


def _show_operators(
    out: Console, in_model: dict[str, int], providers: dict[str, int], nodes: list[dict[str, Any]]
) -> None:
    placed = Counter((node["operator"], node["provider"]) for node in nodes)
    operators = dict.fromkeys([*in_model, *(operator for operator, _ in placed)])
    rows = [
        [operator, in_model.get(operator, ""), *(placed[operator, provider] or "" for provider in providers)]
        for operator in operators
    ]
    rows.append(["all", sum(in_model.values()), *providers.values()])
    title = "Operators, and who runs those that are left after optimization" if providers else "Operators"
    out.print(table(title, ["operator", ">in the model", *(f">{name}" for name in providers)], rows))


def _facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    metadata, weights = report["metadata"], report["weights"]
    facts = [
        ("description", metadata["description"]),
        ("producer", f"{metadata['producer_name']} {metadata['producer_version']}".strip()),
        ("IR version", str(metadata["ir_version"])),
        ("opsets", ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in metadata["opsets"].items())),
        ("weights", f"{weights['elements']:,} in {weights['tensors']:,} tensors, {weights['bytes']:,} bytes"),
        *metadata["properties"].items(),
    ]
    return [(key, shortened(text, _MAX_TEXT_LENGTH)) for key, text in facts if text]


def _scale(quantization: dict[str, Any] | None) -> str:
    if quantization is None:
        return ""
    if quantization["axis"] is not None:
        return f", quantized along axis {quantization['axis']}"
    return f", scale {quantization['scale'][0]:.6g}, zero point {quantization['zero_point'][0]}"


def _show_declines(out: Console, nodes: list[dict[str, Any]]) -> None:
    groups = defaultdict(list)
    for node in nodes:
        for provider, reason in node["declined"].items():
            groups[provider, node["operator"], reason].append(node["name"])
    ranked = sorted(groups.items(), key=lambda item: -len(item[1]))
    rows = [(provider, operator, len(names), names[0], why) for (provider, operator, why), names in ranked]
    if rows:
        out.print(table("Declined", ["provider", "operator", ">nodes", "such as", "reason"], rows[:_MAX_REASONS]))
    if len(rows) > _MAX_REASONS:
        out.print(f"The JSON report has {len(rows) - _MAX_REASONS:,} more reasons.")
