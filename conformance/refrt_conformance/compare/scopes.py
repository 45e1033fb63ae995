"""Reads from an exported node which PyTorch module it came from, and from which line."""

import re
from collections.abc import Iterable

import onnx_ir as ir

from refrt.model.source import ModelLike
from refrt.model.types import text
from refrt.session.loading import load_model
from refrt_conformance.arbiter.program import Program

_SCOPES, _STACK = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.stack_trace"
# As Python writes a frame, and as TorchScript does in a node's description.
_FRAME = re.compile(r'File "(.+)", line (\d+)|^(.+\.py)\((\d+)\):', re.MULTILINE)
_TORCH_ITSELF = re.compile(r"[/\\]torch[/\\]|^<(eval_with_key|frozen)")


def described_program(model: ModelLike) -> Program:
    """With what the exporter has noted on each node, which loading leaves out."""
    program, source = Program(model), load_model(model, None).source
    protos = {text(proto.output[0]): proto for proto in source.proto.graph.node if proto.output}
    for node in program.graph:
        if node.outputs and (proto := protos.get(str(node.outputs[0].name))) is not None:
            node.metadata_props.update({text(entry.key): text(entry.value) for entry in proto.metadata_props})
            node.doc_string = text(proto.doc_string)
    return program


def lies_within(path: str, outer: str) -> bool:
    """For paths of modules as `named_modules` gives them. That of the whole is empty."""
    return not outer or path == outer or path.startswith(f"{outer}.")


def is_torch_itself(file: str) -> bool:
    return _TORCH_ITSELF.search(file) is not None


def scopes_of(graph: ir.Graph, paths: Iterable[str]) -> dict[ir.Node, str]:
    """For each node that tells it, the innermost of the modules at `paths` that holds the node."""
    known = {".".join(atoms[:end]) for path in paths for atoms in [path.split(".")] for end in range(len(atoms) + 1)}
    by_label: dict[str, list[str]] = {}
    for path in sorted(known, key=len):
        by_label.setdefault(re.sub(r"^.*\.(?=[^.]*[^.\d][^.]*(\.\d+)*$)", "", path), []).append(path)
    scopes = {}
    for node in graph:
        if _SCOPES in node.metadata_props:  # Such as "['', 'block', 'block.fc', 'linear']", which ends in the operator.
            listed = re.findall(r"'([^']*)'", node.metadata_props[_SCOPES])[:-1]
            scopes[node] = next((path for path in reversed(listed) if path in known), "")
        elif (node.name or "").startswith("/"):
            scopes[node] = _resolved(str(node.name).split("/")[1:-1], by_label)
    return scopes


def _resolved(labels: list[str], by_label: dict[str, list[str]]) -> str:
    """TorchScript labels a module by the end of its path, as "layers.0", and adds a number for each further call."""
    scope = ""
    for label in labels:
        named = [*by_label.get(label, ()), *by_label.get(re.sub(r"_\d+$", "", label), ())]
        scope = next((path for path in named if lies_within(path, scope) and path != scope), scope)
    return scope


def source_line(node: ir.Node) -> str | None:
    """As "file:line": the innermost frame that is not torch's own."""
    stack = node.metadata_props.get(_STACK)
    frames = [(a or c, b or d) for a, b, c, d in _FRAME.findall(stack or node.doc_string or "")]
    inner_first = reversed(frames) if stack else frames
    return next((f"{file}:{line}" for file, line in inner_first if not is_torch_itself(file)), None)
