"""Whether a model keeps to the spec. refrt runs some that do not, but no backend owes an answer to those."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from refrt.errors import quoted
from refrt.model.types import dimensions, type_string
from refrt.values import dtypes
from refrt.values.arrays import Value, describe
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.backends.base import Model, as_proto, is_binary_file
from refrt_conformance.results import one_line

_MAX_LENGTH = 400


def complaint(model: Model) -> str | None:
    """What onnx's checker and its strict inference hold against a model. Call it in a worker for a user's file."""
    proto = onnx.ModelProto()
    proto.CopyFrom(_without_large_weights(model) if is_binary_file(model) else as_proto(model))
    try:
        onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
        for value in (*proto.graph.input, *proto.graph.output):  # Only the checker minds an unknown rank.
            if value.type.HasField("tensor_type"):
                value.type.tensor_type.shape.SetInParent()
        onnx.checker.check_model(proto)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        return one_line(str(error), _MAX_LENGTH)
    return None


def _without_large_weights(model: Path) -> onnx.ModelProto:
    """Weights in files of their own become inputs, since the checker takes no more than 2 GB."""
    proto = onnx.load(model, "protobuf", load_external_data=False)
    graph, listed = proto.graph, {value.name for value in proto.graph.input}
    for tensor in [t for t in graph.initializer if t.data_location == onnx.TensorProto.EXTERNAL and t.dims[1:]]:
        if tensor.name not in listed:
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        graph.initializer.remove(tensor)
    onnx.load_external_data_for_model(proto, str(model.parent))
    return proto


def is_valid(model: onnx.ModelProto) -> bool:
    """By the letter of onnx's checker, for models that refrt makes."""
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
        return False
    return True


def contradictions(run: LiteralRun) -> Iterator[str]:
    """The outputs that are declared otherwise than they come out."""
    for (name, kind, shape), result in zip(run.program.declared, run.outputs, strict=True):
        if kind is not None and not _fits(result, kind, shape):
            sizes = "" if shape is None else f"[{', '.join('?' if n is None else str(n) for n in dimensions(shape))}]"
            dtype = dtypes.from_code(kind.dtype) if isinstance(kind, ir.TensorType) else None
            shown = type_string(kind) if dtype is None else dtypes.display_name(dtype) + sizes
            yield f"the output {quoted(name)} is declared as {one_line(shown)}, but is computed as {describe(result)}"


def _fits(result: Value, kind: ir.TypeProtocol, shape: ir.Shape | None) -> bool:
    if isinstance(kind, ir.OptionalType):
        return result is None or _fits(result, kind.elem_type, shape)
    if isinstance(kind, ir.SequenceType):
        return isinstance(result, list) and all(_fits(item, kind.elem_type, None) for item in result)
    if not isinstance(kind, ir.TensorType):
        return True
    if not isinstance(result, np.ndarray) or result.dtype != dtypes.from_code(kind.dtype):
        return False
    if shape is None:
        return True
    fixed = (size == actual for size, actual in zip(shape, result.shape, strict=False) if isinstance(size, int))
    return len(shape) == result.ndim and all(fixed)
