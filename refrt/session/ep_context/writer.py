"""Writes a model in which each compiled partition is an EPContext node."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from refrt._files import Folder, refuse_conflicts
from refrt.errors import InvalidInputError, LimitError, UnsupportedError, listed, quoted
from refrt.model import graphs, write
from refrt.model.files import files_of
from refrt.model.source import ModelSource
from refrt.providers import ep_context as contexts
from refrt.providers.protocol import Partition, Provider
from refrt.session.execution.plan import Step

_MAX_EMBEDDED = (2 << 30) - (128 << 20)  # A protobuf message ends at 2 GiB.


@dataclass(frozen=True)
class EpContextDumpConfig:
    """Whether, where and how a session's compiled partitions are saved."""

    enable: bool = True
    file_path: str | os.PathLike[str] | None = None
    """By default `<model>_ctx.onnx`, beside the model."""
    embed_mode: int = 1
    """1 puts each payload into its node, 0 into a file beside the new model."""

    def __post_init__(self) -> None:
        if self.enable not in (False, True):
            raise InvalidInputError(f"enable is True or False, not {quoted(self.enable)}.\nGive a path as file_path=.")
        if not isinstance(self.file_path, str | os.PathLike | None):
            raise InvalidInputError(f"file_path is a path, not {type(self.file_path).__name__}.")
        if self.embed_mode not in (0, 1):
            raise InvalidInputError(f"embed_mode is 1 (in the model) or 0 (beside it), not {quoted(self.embed_mode)}.")


def context_path(config: EpContextDumpConfig, model_path: Path | None) -> Path:
    """Where the compiled model of the one at `model_path` goes."""
    if config.file_path is not None:
        path = Path(config.file_path).absolute()
    elif model_path is not None:
        path = model_path.with_name(f"{model_path.stem}_ctx.onnx")
    else:
        raise InvalidInputError("a model that is no file has no default name for its context.\nGive a file_path.")
    if model_path is not None and path.resolve() == model_path.resolve():
        raise InvalidInputError(f"the context would replace the model {quoted(path)}.\nGive another file_path.")
    if path.is_dir():
        raise InvalidInputError(f"{quoted(path)} is a folder.\nGive the path of the file to write.")
    write.check_format(path)
    refuse_conflicts(files_of(model_path), [path])
    return path


def side_files(path: Path) -> Folder:
    """The names that payloads get beside the compiled model at `path`, unless their provider chooses its own."""
    return Folder(path.parent, [re.escape(path.stem) + r"_\w+_\d+\.bin"])


def prepare_to_save(
    model: ir.Model, model_path: Path | None, providers: Sequence[Provider], config: EpContextDumpConfig
) -> Path:
    """Check that the model can be saved, tell the providers that it will be, and return where."""
    if any(map(contexts.is_context_node, model.graph.all_nodes())):
        raise InvalidInputError("the model is compiled already: it has EPContext nodes.\nCompile the original model.")
    path = context_path(config, model_path)
    for provider in providers:
        if isinstance(provider, contexts.PreparesToSave):
            provider.prepare_to_save(path.name, bool(config.embed_mode))
    return path


def save(model: ir.Model, model_path: Path | None, steps: Sequence[Step], config: EpContextDumpConfig) -> Path:
    """Write the model with one EPContext node for each of its `steps` that can be saved."""
    providers = list(dict.fromkeys(step.provider for step in steps))
    path = prepare_to_save(model, model_path, providers, config)
    writer = _ContextWriter(path, bool(config.embed_mode))
    for step in steps:
        if step.partition is not None and (saved := step.program.save()) is not None:
            writer.add(step.partition, dict(saved))
    if not writer.nodes:
        raise UnsupportedError(
            f"there is nothing to save: the nodes run on {listed(provider.name for provider in providers)}, "
            "which saved no partition.\nUse a provider that compiles, such as jit or a plugin that writes contexts."
        )
    writer.write(model, model_path)
    return path


class _ContextWriter:
    """Gathers the nodes and files that stand for partitions, and writes the model with them."""

    def __init__(self, path: Path, embed: bool) -> None:
        self.nodes: dict[Partition, onnx.NodeProto] = {}
        self._path, self._embed = path, embed
        self._embedded = 0
        self._files: dict[str, bytes] = {}
        self._metadata: dict[str, str] = {}
        self._mains: dict[tuple[str, bytes], str] = {}

    def add(self, partition: Partition, saved: dict[str, Any]) -> None:
        inputs = saved.pop(contexts.INPUTS, [value.name for value in partition.inputs])
        outputs = saved.pop(contexts.OUTPUTS, [value.name for value in partition.outputs])
        self._files |= saved.pop(contexts.FILES, {})
        self._metadata |= saved.pop(contexts.METADATA, {})
        name = saved.pop(contexts.NAME, "") or f"{_file_safe(saved['source'])}_{len(self.nodes)}"
        if isinstance(saved.get(contexts.PAYLOAD), bytes):
            self._store_payload(saved, name)
        encoded = {k: v.encode(errors="surrogateescape") if isinstance(v, str) else v for k, v in saved.items()}
        self._embedded += len(encoded.get(contexts.PAYLOAD, b""))
        if self._embedded > _MAX_EMBEDDED:
            raise LimitError("the compiled code is too large for one model file.\nSave it with embed_mode=0.")
        node = onnx.helper.make_node(contexts.OPERATOR, inputs, outputs, name, domain=contexts.DOMAIN)
        node.attribute.extend(onnx.helper.make_attribute(key, value) for key, value in sorted(encoded.items()))
        self.nodes[partition] = node

    def _store_payload(self, saved: dict[str, Any], name: str) -> None:
        """A payload that an earlier node holds is shared with it, unless the provider names its own partitions."""
        payload = saved.pop(contexts.PAYLOAD)
        main = name if "partition_name" in saved else self._mains.setdefault((saved["source"], payload), name)
        saved.setdefault("partition_name", main)
        saved |= {"main_context": int(main == name), "embed_mode": int(self._embed)}
        if main != name:
            return
        if self._embed:
            saved[contexts.PAYLOAD] = payload
        else:
            saved[contexts.PAYLOAD] = f"{self._path.stem}_{name}.bin"
            self._files[saved[contexts.PAYLOAD]] = payload

    def write(self, model: ir.Model, model_path: Path | None) -> None:
        proto, held = write.hold_weights(model)
        self._replace(model.graph, proto.graph)
        if contexts.DOMAIN not in model.opset_imports:
            proto.opset_import.add(domain=contexts.DOMAIN, version=1)
        compiled = ModelSource(proto, held).build()  # This also sorts the nodes again.
        compiled.metadata_props.update(self._metadata)
        for graph in graphs.all_graphs(compiled.graph):
            for name, value in list(graph.initializers.items()):
                if not (value.uses() or value.is_graph_output()):
                    del graph.initializers[name]
        write.save_model(compiled, self._path, files_of(model_path), self._files)

    def _replace(self, graph: ir.Graph, proto: onnx.GraphProto) -> None:
        own = {partition: node for partition, node in self.nodes.items() if partition.context.graph is graph}
        replaced = {node for partition in own for node in partition.nodes}
        for index, node in reversed(list(enumerate(graph))):
            if node in replaced:
                del proto.node[index]
                continue
            bodies = graphs.subgraphs(node)
            for attribute in proto.node[index].attribute:
                if attribute.name in bodies:
                    self._replace(bodies[attribute.name], attribute.g)
        proto.node.extend(own.values())


def _file_safe(source: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]", "_", source)
