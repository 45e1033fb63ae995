"""Infers types and shapes. What a model declares for inner values is only a hint: it is often stale."""

import contextlib

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from refrt.errors import RefrtError
from refrt.model import graphs, native, write
from refrt.model.types import read_type
from refrt.ops.registry import is_builtin
from refrt.passes.nodes import Semantics
from refrt.passes.stand_ins import add_stand_ins
from refrt.values import dtypes
from refrt.values.dtypes import DType

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
# Operators whose schema leaves the first output's type open: the input that gives it, if present, and the default.
_OTHERWISE: dict[str, tuple[int | None, DType | None]] = {
    "Bernoulli": (0, None),
    "ConstantFill": (None, dtypes.FLOAT32),
    "ConstantOfShape": (None, dtypes.FLOAT32),
    "DequantizeLinear": (1, None),
    "EyeLike": (0, None),
    "GatherPacked": (None, dtypes.BFLOAT16),
    "QuantizeLinear": (2, dtypes.from_schema_name("uint8")),
    "RandomNormal": (None, dtypes.FLOAT32),
    "RandomNormalLike": (0, None),
    "RandomUniform": (None, dtypes.FLOAT32),
    "RandomUniformLike": (0, None),
    "SequenceAt": (0, None),
    "ConcatFromSequence": (0, None),
}
_LIST_TYPES = {
    ir.AttributeType.INTS: dtypes.INT64,
    ir.AttributeType.FLOATS: dtypes.FLOAT32,
    ir.AttributeType.STRINGS: dtypes.STRING,
}
_MAKE_SEQUENCES = frozenset({"SplitToSequence", "SequenceConstruct", "SequenceInsert", "SequenceErase"})


def infer_element_types(graph: ir.Graph, semantics: Semantics, certain: set[ir.Value] | None = None) -> None:
    """Give each tensor its element type. It is quick, covers operators without a schema, and runs on every model.

    Args:
        certain: Values whose type is beyond doubt. Those whose type follows from them and from constants are added.
    """
    certain = set() if certain is None else certain
    certain.update(graph.initializers.values())
    for node in graph:
        bodies = graphs.subgraphs(node).values()
        for body in bodies:
            if node.op_type == "Loop":
                for inner, outer in zip(body.inputs[2:], node.inputs[2:], strict=False):
                    inner.type = inner.type or (outer.type if outer else None)
            infer_element_types(body, semantics, certain)
        follows = not bodies and all(value is None or value in certain for value in node.inputs)
        for value, kind in zip(node.outputs, _output_types(node, semantics), strict=False):
            value.type = kind or value.type
            if follows and kind is not None:
                certain.add(value)


def _output_types(node: ir.Node, semantics: Semantics) -> list[ir.TypeProtocol | None]:
    found = semantics.lookup(node)
    if found is None:
        return []
    signature, first = found[1], node.inputs[0] if node.inputs else None
    if bodies := list(graphs.subgraphs(node).values()):
        skipped = {"If": 0, "Loop": 1, "Scan": 0}.get(node.op_type)
        return [] if skipped is None else [v.type if graphs.dtype_of(v) else None for v in bodies[0].outputs[skipped:]]
    if node.op_type == "Identity" and first is not None:
        return [first.type]
    if node.op_type in _MAKE_SEQUENCES:
        return [ir.SequenceType(ir.TensorType(first.dtype))] if first is not None and first.dtype else []
    given = {position: graphs.dtype_of(value) for position, value in enumerate(node.inputs) if value is not None}
    results = signature.output_dtypes(given, len(node.outputs))
    if results and results[0] is None and (not node.domain or is_builtin(found[0])):
        results[0] = _chosen_type(node)
    return [None if dtype is None else ir.TensorType(ir.DataType(dtypes.to_code(dtype))) for dtype in results]


def _chosen_type(node: ir.Node) -> DType | None:
    if node.op_type == "MurmurHash3":
        positive = node.attributes.get("positive")
        return dtypes.from_schema_name("uint32" if positive is None or positive.value else "int32")
    if node.domain == "ai.onnx.ml":
        return _listed_type(node)
    for name, attribute in node.attributes.items():
        if name in _TYPE_ATTRIBUTES and attribute.value in range(1, len(dtypes.ALL) + 1):
            return dtypes.from_code(attribute.value)
        if name == "value" and attribute.type == ir.AttributeType.TENSOR:
            return dtypes.from_code(attribute.value.dtype)
    position, default = _OTHERWISE.get(node.op_type, (None, None))
    source = node.inputs[position] if position is not None and position < len(node.inputs) else None
    if source is None:
        return default
    return dtypes.from_code(source.dtype) if source.dtype else None


def _listed_type(node: ir.Node) -> DType | None:
    """That of a classifier's labels, or of what an encoder gives."""
    if node.op_type == "CategoryMapper" or (node.op_type == "LabelEncoder" and node.version == 1):
        given = graphs.dtype_of(node.inputs[0])
        return None if given is None else dtypes.INT64 if given == dtypes.STRING else dtypes.STRING
    for name, attribute in node.attributes.items():
        if name == "values_tensor":
            return dtypes.from_code(attribute.value.dtype)
        if name.startswith(("classlabels_", "values_")) and attribute.value and node.op_type != "ZipMap":
            return _LIST_TYPES.get(attribute.type)
    return None


def infer_shapes(model: ir.Model) -> None:
    """Give values the shapes that ONNX's own inference finds, without handing it the weights.

    It contradicts the operators' text in a few places, so no result may depend on these shapes.
    """
    forget_shapes(model.graph)
    proto, _ = write.hold_weights(model)
    add_stand_ins(proto)
    # Inference refuses some models that run well; they keep what they declare.
    with contextlib.suppress(native.NativeError, DecodeError):
        _adopt(model.graph, native.infer_shapes(proto).graph)


def forget_shapes(graph: ir.Graph) -> None:
    """Keep the declared shapes of inner values only where ONNX could not find them again."""
    for node in graph:
        for value in () if node.domain else node.outputs:
            if isinstance(value.type, ir.TensorType) and not value.is_graph_output():
                value.shape = None


def _adopt(graph: ir.Graph, proto: onnx.GraphProto) -> None:
    inferred = {info.name: info.type for info in (*proto.value_info, *proto.output)}
    for value, info in zip(graph.inputs, proto.input, strict=True):
        if value.type is None:
            _adopt_type(value, info.type)
    for node, written in zip(graph, proto.node, strict=True):
        for value, name in zip(node.outputs, written.output, strict=True):
            _adopt_type(value, inferred.get(name, onnx.TypeProto()))
        bodies = graphs.subgraphs(node)
        for attribute in written.attribute:
            if attribute.name in bodies:
                _adopt(bodies[attribute.name], attribute.g)


def _adopt_type(value: ir.Value, proto: onnx.TypeProto) -> None:
    with contextlib.suppress(RefrtError):  # From a malformed node, inference may make a type that does not exist.
        kind, shape = read_type(proto)
        value.type = kind or value.type
        value.shape = None if shape is None else ir.Shape([_named_by_user(size) for size in shape])


def _named_by_user(size: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(size, int):
        return size
    return None if str(size.value).startswith("unk__") else size.value
