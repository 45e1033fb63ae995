"""Writes IR models as protobuf, in memory or to a file."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, defs

from refrt._files import Drafts, PathLike, is_stream, refuse_conflicts
from refrt.errors import UnsupportedError, quoted
from refrt.model import graphs, wire
from refrt.model.types import write_type

_MAX_MESSAGE_BYTES = (2 << 30) - (64 << 20)  # Protobuf's limit, less room for the graph itself.
_PAGE, _ALIGNMENT = 4096, 64
# Readers choose their parser by these, so a binary ONNX model under such a name would not open.
_OTHER_FORMATS = re.compile(
    r"\.(ort|tflite|lite|litertlm|pt|pth|pt2|pte|ckpt|safetensors|gguf|h5|keras|mlmodel|mlpackage|engine|trt|plan|xml"
    r"|npy|npz|csv|txt|yaml|zip|gz|bz2|xz|zst|tar|tgz|json|onnxjson|onnxtxt|onnxtext|txtpb|textproto|prototxt|pbtxt"
    r"|so|dll|dylib|py)"
)

_Store = Callable[[ir.TensorProtocol], dict[str, str]]
"""Puts a large tensor somewhere else, and returns the `external_data` entries that say where."""


@dataclass(frozen=True)
class WeightsFile:
    """Where a saved model keeps its tensors of `threshold` bytes or more."""

    name: str
    """Relative to the model's folder."""
    threshold: int = wire.LARGE


@dataclass(frozen=True)
class _Writing:
    """What holds throughout one model: where its large tensors go, and which values get another name."""

    store: _Store | None
    threshold: int
    renamed: Mapping[ir.Value, str]

    def name(self, value: ir.Value | None) -> str:
        return "" if value is None else self.renamed.get(value) or value.name or ""


def to_proto(model: ir.Model, store: _Store | None = None, threshold: int = wire.LARGE) -> ModelProto:
    proto = ModelProto(
        ir_version=model.ir_version,
        producer_name=model.producer_name,
        producer_version=model.producer_version,
        domain=model.domain,
        model_version=model.model_version,
        doc_string=model.doc_string,
    )
    for domain, version in model.opset_imports.items():
        proto.opset_import.add(domain=domain, version=version)
    _write_entries(proto.metadata_props, model.metadata_props.items())
    _write_graph(proto.graph, model.graph, _Writing(store, threshold, _new_names(model.graph, ChainMap())))
    if {tensor.name for tensor in proto.graph.initializer} - {value.name for value in proto.graph.input}:
        proto.ir_version = max(proto.ir_version, 4)  # Before, every initializer had to be an input.
    proto.functions.extend(map(ir.serde.serialize_function, model.functions.values()))
    return proto


def hold_weights(model: ir.Model) -> tuple[ModelProto, list[ir.TensorProtocol]]:
    """The model's message without its large tensors, and the table of those."""
    held: list[ir.TensorProtocol] = []

    def store(tensor: ir.TensorProtocol) -> dict[str, str]:
        held.append(tensor)
        return {wire.HELD_KEY: str(len(held) - 1)}

    return to_proto(model, store), held


def check_format(path: PathLike) -> None:
    if _OTHER_FORMATS.fullmatch(suffix := Path(path).suffix.lower()):
        raise UnsupportedError(
            f"{quoted(path)} asks for the format {suffix}, but refrt writes models only as binary ONNX.\n"
            "Give a name that ends in .onnx."
        )


def save_model(
    model: ir.Model,
    path: PathLike,
    read: Iterable[PathLike] = (),
    beside: Mapping[str, bytes] | None = None,
    weights: WeightsFile | None = None,
) -> None:
    """Write one file, or, when protobuf cannot hold the weights, also `<name>.data` beside it. All appear together.

    Args:
        read: The files that the model came from, none of which may be replaced.
        beside: Other files that the model refers to, by name.
        weights: A file for the weights, even if they would fit.
    """
    _check_opsets(model)
    folder = Path(path).parent
    if weights is None and not fits_one_file(model):
        weights = WeightsFile(f"{Path(path).name}.data")
    names = [*(beside or ()), *([weights.name] if weights else [])]
    refuse_conflicts(read, [path, *(folder / name for name in names)])
    check_format(path)
    if names and is_stream(path):
        raise UnsupportedError(f"the model needs files beside it, but {quoted(path)} is a stream.\nSave it to a file.")
    with Drafts() as drafts:
        for name, content in (beside or {}).items():
            drafts.write(folder / name, content, follow_link=False)
        proto = to_proto(model) if weights is None else _with_external_data(model, folder, weights, drafts)
        drafts.write(path, proto.SerializeToString())


def fits_one_file(model: ir.Model) -> bool:
    return sum(tensor.nbytes for tensor in _initializers(model)) <= _MAX_MESSAGE_BYTES


def _initializers(model: ir.Model) -> list[ir.TensorProtocol]:
    values = [value for graph in graphs.all_graphs(model.graph) for value in graph.initializers.values()]
    return [value.const_value for value in values if value.const_value is not None]


def _with_external_data(model: ir.Model, folder: Path, weights: WeightsFile, drafts: Drafts) -> ModelProto:
    with drafts.open(folder / weights.name, follow_link=False) as file:

        def store(tensor: ir.TensorProtocol) -> dict[str, str]:
            file.write(bytes(-file.tell() % (_PAGE if tensor.nbytes >= _PAGE else _ALIGNMENT)))
            offset = file.tell()
            length = file.write(tensor.tobytes())
            return {"location": weights.name, "offset": str(offset), "length": str(length)}

        return to_proto(model, store, weights.threshold)


def _check_opsets(model: ir.Model) -> None:
    """A function may import another opset than its model. Once inlined, its nodes would change their meaning."""
    for node in model.graph.all_nodes():
        opset = model.opset_imports.get(node.domain)
        if node.version in (None, opset) or opset is None or node.op_type in ("Identity", "Cast"):
            continue
        if _schema_version(node, opset) != _schema_version(node, node.version or opset):
            raise UnsupportedError(
                f"{graphs.describe_node(node)} cannot be saved in a model of opset {opset}, where it means something "
                "else.\nGive the model and its functions one opset."
            )


def _schema_version(node: ir.Node, opset: int) -> int | None:
    try:
        return defs.get_schema(node.op_type, opset, node.domain).since_version
    except defs.SchemaError:
        return None


def _new_names(graph: ir.Graph, outer: ChainMap[str, ir.Value], by_name: bool = False) -> dict[ir.Value, str]:
    """Names for the values whose own are taken, in their graph or one around it. The interface chooses first.

    Args:
        by_name: The graph's node finds its inputs by their names, as onnxruntime's searches do. They may then hide
            outer values that the graph does not read.
    """
    taken = outer.new_child()
    if by_name:
        read = {value for node in graph.all_nodes() for value in node.inputs if value is not None}
        taken.update({value.name: value for value in graph.inputs if value.name and outer.get(value.name) not in read})
    renamed: dict[ir.Value, str] = {}
    produced = [value for node in graph for value in node.outputs]
    own_outputs = [value for value in graph.outputs if value.graph is graph]
    values = dict.fromkeys([*graph.inputs, *own_outputs, *graph.initializers.values(), *produced])
    for value in [value for value in values if value.name and taken.setdefault(value.name, value) is not value]:
        number = len(renamed)
        while taken.setdefault(f"{value.name}_{number}", value) is not value:
            number += 1
        renamed[value] = f"{value.name}_{number}"
    for node in graph:
        for body in graphs.subgraphs(node).values():
            renamed |= _new_names(body, taken, by_name=node.domain == "com.microsoft")
    return renamed


def _write_entries(field: Any, entries: Iterable[tuple[str, str]]) -> None:
    for key, value in entries:
        field.add(key=key, value=value)


def _write_graph(proto: GraphProto, graph: ir.Graph, writing: _Writing) -> None:
    proto.name = graph.name or "graph"
    if graph.doc_string:
        proto.doc_string = graph.doc_string
    _write_entries(proto.metadata_props, graph.metadata_props.items())
    inner = [v for node in graph for v in node.outputs if v.name and v.type is not None and not v.is_graph_output()]
    for field, values in ((proto.input, graph.inputs), (proto.output, graph.outputs), (proto.value_info, inner)):
        for value in values:
            write_type(field.add(name=writing.name(value)).type, value.type, value.shape)
    for value in graph.initializers.values():
        if value.const_value is not None:
            tensor = proto.initializer.add()
            _write_tensor(tensor, value.const_value, writing)
            tensor.name = writing.name(value)
    for node in graph:
        _write_node(proto.node.add(), node, writing)


def _write_tensor(proto: TensorProto, tensor: ir.TensorProtocol, writing: _Writing) -> None:
    proto.data_type = tensor.dtype
    proto.dims.extend(tensor.shape.numpy())
    if isinstance(tensor, ir.StringTensor):
        proto.string_data.extend(tensor.string_data())
    elif tensor.dtype == ir.DataType.STRING:
        proto.string_data.extend(s if isinstance(s, bytes) else str(s).encode() for s in tensor.numpy().flat)
    elif writing.store is not None and tensor.nbytes >= writing.threshold:
        proto.data_location = TensorProto.EXTERNAL
        _write_entries(proto.external_data, writing.store(tensor).items())
    else:
        proto.raw_data = tensor.tobytes()


def _write_node(proto: NodeProto, node: ir.Node, writing: _Writing) -> None:
    proto.op_type = node.op_type
    for field in ("name", "domain", "overload"):
        if text := getattr(node, field):
            setattr(proto, field, text)
    proto.input.extend(map(writing.name, node.inputs))
    proto.output.extend(map(writing.name, node.outputs))
    for attribute in node.attributes.values():
        _write_attribute(proto.attribute.add(), attribute, writing)


def _write_attribute(proto: AttributeProto, attribute: ir.Attr, writing: _Writing) -> None:
    kinds, value = ir.AttributeType, attribute.value
    proto.name, proto.type = attribute.name, getattr(AttributeProto, attribute.type.name)
    if attribute.type == kinds.GRAPH:
        _write_graph(proto.g, value, writing)
    elif attribute.type == kinds.TENSOR:
        _write_tensor(proto.t, value, writing)
    elif attribute.type == kinds.TYPE_PROTO:
        write_type(proto.tp, value.type, value.shape)
    elif attribute.type == kinds.STRING:
        proto.s = _encoded(value)
    elif attribute.type == kinds.STRINGS:
        proto.strings.extend(map(_encoded, value))
    else:
        ir.serde.serialize_attribute_into(proto, attribute)


def _encoded(text: str | bytes) -> bytes:
    return text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
