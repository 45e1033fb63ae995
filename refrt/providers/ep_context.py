"""Reads `com.microsoft::EPContext` nodes, each of which stands for a partition that a provider compiled earlier.

A provider restores one by claiming the nodes whose `source_of` is its own, and giving `read_payload` to its loader.
"""

from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import onnx_ir as ir

from refrt.errors import InvalidModelError, UnsupportedError, quoted
from refrt.model import graphs
from refrt.model.storage import file_beside

DOMAIN, OPERATOR = "com.microsoft", "EPContext"

# What `Program.save()` may return beside plain attributes, among which "source" is required.
PAYLOAD = "ep_cache_context"
"""As bytes, the session embeds it or writes it beside the model. As text, it goes into the node as it is."""
NAME = "refrt.name"
"""The node's name, for a provider that finds its compiled code by it."""
INPUTS, OUTPUTS = "refrt.inputs", "refrt.outputs"
"""The names that the node reads and writes, where they are not those of the partition, in its order."""
FILES = "refrt.files"
"""Contents by file name, to be written beside the model."""
METADATA = "refrt.metadata"
"""Entries for the model's metadata."""


@runtime_checkable
class PreparesToSave(Protocol):
    """A provider that compiles differently when its programs are going to be saved."""

    def prepare_to_save(self, file_name: str, embed: bool) -> None:
        """Called before planning where that is possible, and always before `Program.save()`."""


def is_context_node(node: ir.Node) -> bool:
    return node.op_type == OPERATOR and node.domain == DOMAIN


def source_of(node: ir.Node) -> str | None:
    """Whose payload an EPContext node holds, or None for any other node."""
    return text_attribute(node, "source") if is_context_node(node) else None


def _is_main(node: ir.Node) -> bool:
    """Whether the node brings its own payload, rather than sharing another's."""
    return _flag(node, "main_context")


def _is_embedded(node: ir.Node) -> bool:
    return _flag(node, "embed_mode")


def text_attribute(node: ir.Node, name: str) -> str:
    return str(_attribute(node, name, ir.AttributeType.STRING, ""))


def main_node(node: ir.Node, model: ir.Model) -> ir.Node:
    """The node that holds this one's payload: itself, or a main node of its source, best of its partition name."""
    if _is_main(node):
        return node
    source, partition = source_of(node), text_attribute(node, "partition_name")
    mains = [other for other in model.graph.all_nodes() if source_of(other) == source and _is_main(other)]
    if not mains:
        raise InvalidModelError(
            f"{graphs.describe_node(node)} shares the context of another node, but no node of the source "
            f"{quoted(source)} has main_context=1.\nCompile the original model again."
        )
    return next((main for main in mains if text_attribute(main, "partition_name") == partition), mains[0])


def payload_file(node: ir.Node, model_path: Path | None) -> Path | None:
    """The file that the node names, which is in the model's folder, or None if it names none."""
    if _is_embedded(node):
        return None
    location = text_attribute(node, PAYLOAD)
    if not location and not _is_main(node):
        return None
    try:
        return file_beside(model_path, location)
    except InvalidModelError as error:
        raise InvalidModelError(f"{graphs.describe_node(node)}: {error}") from error


def read_payload(node: ir.Node, model: ir.Model, model_path: Path | None) -> bytes:
    """The bytes that `Program.save()` gave, wherever they are kept."""
    main = main_node(node, model)
    path = payload_file(main, model_path)
    if path is None:
        return text_attribute(main, PAYLOAD).encode(errors="surrogateescape")
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidModelError(f"{graphs.describe_node(main)}: {quoted(path)} is unreadable: {error}.") from error


class Payloads:
    """Reads each file once, so that a later plan gets the same content whatever has become of the file."""

    def __init__(self) -> None:
        self._files: dict[str, bytes] = {}

    def read(self, node: ir.Node, model: ir.Model, model_path: Path | None) -> bytes:
        main = main_node(node, model)
        if _is_embedded(main):
            return read_payload(main, model, model_path)
        if (name := text_attribute(main, PAYLOAD)) not in self._files:
            self._files[name] = read_payload(main, model, model_path)
        return self._files[name]


def check_nodes(model: ir.Model, model_path: Path | None, allow_native_code: bool) -> None:
    """Refuse EPContext nodes that are malformed or not trusted, before any provider sees them."""
    for node in filter(is_context_node, model.graph.all_nodes()):
        main_node(node, model)
        payload_file(node, model_path)
        if not allow_native_code:
            raise UnsupportedError(
                f"{graphs.describe_node(node)} holds compiled code of {quoted(source_of(node))}, which would "
                "run with all the rights of this process.\nIf you trust the file, load it with allow_native_code=True."
            )


def _flag(node: ir.Node, name: str) -> bool:
    value = _attribute(node, name, ir.AttributeType.INT, 1)
    if value not in (0, 1):
        raise InvalidModelError(f"{graphs.describe_node(node)}: {name} is 0 or 1, not {value}.")
    return bool(value)


def _attribute(node: ir.Node, name: str, kind: ir.AttributeType, default: object) -> Any:
    attribute = node.attributes.get(name)
    if attribute is None:
        return default
    if attribute.type != kind:
        raise InvalidModelError(f"{graphs.describe_node(node)}: {name} must be {kind.name}, not {attribute.type.name}.")
    return attribute.value
