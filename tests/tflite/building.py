"""Builds .tflite files with the schema's own generated classes, so that refrt's tables are checked against them."""

from dataclasses import dataclass, field

import numpy as np
import pytest

flatbuffers = pytest.importorskip("flatbuffers")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")


@dataclass(eq=False)
class Tensor:
    """`value` gives the type and shape. It is stored in the file for a constant, and is the feed for an input."""

    value: np.ndarray
    role: str = "input"
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    name: str | None = None
    type: str | None = None
    """Where `value` cannot say it."""
    raw: bytes | None = None
    dynamic: tuple = ()
    """The axes whose sizes may vary."""
    is_sizes: bool = False
    sparsity: object = None
    blocks: tuple | None = None
    """A tensor of scales, and the size of a block."""
    axes: tuple | None = None
    """With `blocks`, those of a multi-axis quantization."""


def constant(value, dtype=None, **details):
    value = np.asarray(value, dtype)
    plain = {np.dtype(np.int64): np.int32, np.dtype(np.float64): np.float32} if dtype is None else {}
    return Tensor(value.astype(plain.get(value.dtype, value.dtype)), "constant", **details)


def variable(shape, dtype=np.float32, **details):
    return Tensor(np.zeros(shape, dtype), "variable", **details)


def result(dtype=np.float32, shape=(), **details):
    return Tensor(np.zeros(shape, dtype), "result", **details)


@dataclass
class Operator:
    name: str
    inputs: list
    outputs: list
    options: object = None
    """From `options`, or bytes for a custom operator."""
    intermediates: list = field(default_factory=list)


@dataclass
class Subgraph:
    operators: list
    inputs: list | None = None
    """By default, the operators' tensors that have the role of an input."""
    outputs: list | None = None
    """By default, those of the last operator."""

    def __post_init__(self):
        if self.inputs is None:
            used = (x for operator in self.operators for x in operator.inputs)
            self.inputs = list(dict.fromkeys(x for x in used if x is not None and x.role == "input"))
        if self.outputs is None:
            self.outputs = self.operators[-1].outputs


def record(kind, **fields):
    item = getattr(schema, f"{kind}T")()
    for name, value in fields.items():
        assert hasattr(item, name), name
        setattr(item, name, value)
    return item


def options(kind, **fields):
    return record(f"{kind}Options", **fields)


class Chain:
    """Writes a subgraph one operator at a time."""

    def __init__(self, *inputs):
        self.inputs, self.operators = list(inputs), []

    def __call__(self, name, /, *inputs, settings=None, dtype=np.float32, shape=(), count=1, **details):
        outputs = [result(dtype, shape, **details) for _ in range(count)]
        self.operators.append(
            Operator(name, [x if isinstance(x, Tensor) else constant(x) for x in inputs], outputs, settings)
        )
        return outputs[0] if count == 1 else outputs

    def handle(self, name):
        return self("VAR_HANDLE", settings=options("VarHandle", container="", sharedName=name), type="resource")

    def giving(self, *outputs):
        return Subgraph(self.operators, self.inputs, list(outputs))


def setting(name, value):
    """A subgraph that assigns a variable."""
    chain = Chain()
    chain("ASSIGN_VARIABLE", chain.handle(name), value, count=0)
    return chain.giving()


def build(*subgraphs, signatures=()):
    """A signature is a key, a subgraph's index, and the names of its inputs and of its outputs."""
    model = record("Model", version=3, operatorCodes=[], buffers=[record("Buffer")], signatureDefs=[])
    model.subgraphs = [_subgraph(model, subgraph) for subgraph in subgraphs]
    for key, index, *names in signatures:
        sides = model.subgraphs[index].inputs, model.subgraphs[index].outputs
        inputs, outputs = (
            [record("TensorMap", name=name, tensorIndex=i) for name, i in zip(labels, side, strict=True)]
            for labels, side in zip(names, sides, strict=True)
        )
        model.signatureDefs.append(
            record("SignatureDef", signatureKey=key, subgraphIndex=index, inputs=inputs, outputs=outputs)
        )
    return pack(model)


def pack(model):
    builder = flatbuffers.Builder(1024)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpack(data):
    return schema.ModelT.InitFromPackedBuf(data, 0)


def with_outputs(data, indices):
    """The same model with other outputs. The list is appended, which is much quicker than packing it anew."""
    table = schema.Model.GetRootAs(data).Subgraphs(0)._tab
    slot = table.Pos + table.Offset(8)
    changed = bytearray(data) + bytes(-len(data) % 4)
    changed[slot : slot + 4] = (len(changed) - slot).to_bytes(4, "little")
    return bytes(changed) + np.array([len(indices), *indices], "<i4").tobytes()


def _subgraph(model, subgraph):
    indices, tensors = {None: -1}, []

    def index(tensor):
        if tensor not in indices:
            scales = index(tensor.blocks[0]) if tensor.blocks else None
            indices[tensor] = len(tensors)
            tensors.append(_tensor(model, tensor, len(tensors), scales))
        return indices[tensor]

    inputs = [index(x) for x in subgraph.inputs]
    operators = [_operator(model, operator, index) for operator in subgraph.operators]
    outputs = [index(x) for x in subgraph.outputs]
    return record("SubGraph", tensors=tensors, inputs=inputs, outputs=outputs, operators=operators)


def _tensor(model, tensor, index, block_scales):
    value = tensor.value
    item = record(
        "Tensor",
        name=f"t{index}" if tensor.name is None else tensor.name,
        shape=list(value.shape),
        type=getattr(schema.TensorType, (tensor.type or value.dtype.name).upper()),
        isVariable=tensor.role == "variable",
        sparsity=tensor.sparsity,
    )
    if tensor.dynamic:
        item.shapeSignature = [-1 if axis in tensor.dynamic else size for axis, size in enumerate(value.shape)]
    if tensor.role == "constant":
        item.buffer = len(model.buffers)
        model.buffers.append(record("Buffer", data=np.frombuffer(tensor.raw or value.tobytes(), np.uint8)))
    if tensor.scale is not None:
        scale = np.array(tensor.scale, np.float32, ndmin=1)
        zero_point = np.broadcast_to(tensor.zero_point, scale.shape).astype(np.int64)
        item.quantization = record(
            "QuantizationParameters", scale=scale, zeroPoint=zero_point, quantizedDimension=tensor.axis
        )
    if tensor.blocks:
        details = record("BlockwiseQuantization", scales=block_scales, zeroPoints=-1, blockSize=tensor.blocks[1])
        item.quantization = record("QuantizationParameters", detailsType=2, details=details)
    if tensor.axes is not None:
        details = record(
            "MultiAxisQuantization",
            scales=block_scales,
            zeroPoints=-1,
            blockSize=tensor.blocks[1],
            quantizedDimensions=tensor.axes,
        )
        item.quantization = record("QuantizationParameters", detailsType=3, details=details)
    return item


def _operator(model, operator, index):
    code = getattr(schema.BuiltinOperator, operator.name, schema.BuiltinOperator.CUSTOM)
    custom = operator.name if code == schema.BuiltinOperator.CUSTOM else None
    version = 2 if operator.name == "BROADCAST_TO" else 1  # LiteRT has no first version of it.
    model.operatorCodes.append(
        record(
            "OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127), customCode=custom, version=version
        )
    )
    item = record("Operator", opcodeIndex=len(model.operatorCodes) - 1)
    item.inputs, item.outputs, item.intermediates = (
        [index(x) for x in side] for side in (operator.inputs, operator.outputs, operator.intermediates)
    )
    kind = type(operator.options).__name__.removesuffix("T")
    if custom:
        item.customOptions = list(operator.options or b"")
    elif hasattr(schema.BuiltinOptions, kind):
        item.builtinOptionsType, item.builtinOptions = getattr(schema.BuiltinOptions, kind), operator.options
    elif operator.options is not None:
        item.builtinOptions2Type, item.builtinOptions2 = getattr(schema.BuiltinOptions2, kind), operator.options
    return item
