"""A partition as the payload of an EPContext node: its graph, its weights and the object code of its kernels.

The payload is a line that names the format, a SHA-256 of the rest, a line of JSON, and the sections whose lengths the
JSON gives: the graph, each large weight, and each kernel. The kernels are only a shortcut. Another CPU, or a release
that generates other code, leaves them alone and compiles its own from the graph.
"""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from refrt.errors import InvalidModelError, UnsupportedError, quoted
from refrt.model import write
from refrt.model.owned import OwnedModel
from refrt.model.source import ModelSource
from refrt.model.tensors import HeldBytes
from refrt.passes.inference import infer_element_types
from refrt.passes.nodes import Semantics
from refrt.providers.jit.codegen import compiler
from refrt.providers.jit.codegen.target import Target
from refrt.providers.protocol import Partition

SOURCE = "refrt.jit"
_NAME, _VERSION = b"refrt-jit-partition ", 1
_DIGEST = hashlib.sha256().digest_size
_RECOMPILE = "Compile the original model again, with `refrt compile`."


def encode(partition: Partition, target: Target, kernels: Sequence[str]) -> bytes:
    read = (value for node in partition.nodes for value in node.inputs)
    constants = dict.fromkeys(value for value in read if value is not None and value.const_value is not None)
    model = partition.context.model
    view: Any = ir.GraphView(
        partition.inputs,
        partition.outputs,
        nodes=partition.nodes,
        initializers=list(constants),
        opset_imports=model.opset_imports,
    )
    proto, weights = write.hold_weights(ir.Model(view, ir_version=model.ir_version))
    sections = [proto.SerializeToString(), *(w.tobytes() for w in weights), *map(compiler.object_code, kernels)]
    header = {
        **_origin(target),
        "opsets": [node.version for node in partition.nodes],
        "kernels": kernels,
        "lengths": list(map(len, sections)),
    }
    body = b"".join([json.dumps(header).encode(), b"\n", *sections])
    return b"%s%d\n%s%s" % (_NAME, _VERSION, hashlib.sha256(body).digest(), body)


def decode(payload: bytes, target: Target | None, semantics: Semantics) -> OwnedModel:
    """The partition as a model. Its kernels are linked into the process if they are this release's for `target`."""
    first, _, _ = payload[:64].partition(b"\n")
    if first.startswith(_NAME) and first != b"%s%d" % (_NAME, _VERSION):
        raise UnsupportedError(f"its context is in the format {quoted(first.decode('latin-1'))}.\nUpgrade refrt.")
    start = len(first) + 1 + _DIGEST
    if hashlib.sha256(memoryview(payload)[start:]).digest() != payload[start - _DIGEST : start]:
        raise InvalidModelError(f"its context is damaged.\n{_RECOMPILE}")
    end = payload.index(b"\n", start) + 1
    header = json.loads(payload[start:end])
    edges = list(itertools.accumulate(header["lengths"], initial=end))
    message, *rest = (np.frombuffer(payload, np.uint8, b - a, a) for a, b in itertools.pairwise(edges))
    weights = rest[: len(rest) - len(header["kernels"])]
    if target is not None and all(header.get(name) == value for name, value in _origin(target).items()):
        for key, code in zip(header["kernels"], rest[len(weights) :], strict=True):
            compiler.install(key, code.tobytes())
    held = [HeldBytes(content.size, content.view) for content in weights]
    owned = OwnedModel(ModelSource(onnx.ModelProto.FromString(message.tobytes()), held).build())
    for node, opset in zip(owned.model.graph, header["opsets"], strict=True):
        node.version = opset
    infer_element_types(owned.model.graph, semantics)
    return owned


def _origin(target: Target) -> dict[str, Any]:
    return {"target": dataclasses.asdict(target), "generator": compiler.generator_version()}
