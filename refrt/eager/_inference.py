"""The types and shapes of an operator's outputs, without running it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from refrt.eager._operands import TensorSpec
from refrt.errors import InvalidInputError, UnsupportedError
from refrt.model.types import dimensions, read_type
from refrt.ops.kernel import Kernel, check_presence
from refrt.ops.registry import LATEST_OPSETS
from refrt.values import dtypes
from refrt.values.device import HOST
from refrt.values.tensor import Tensor

_MOST_READ = 1024
"""Only a small input can be a shape, an axis or a scale, so no larger one's content is handed to ONNX."""


def infer_outputs(kernel: Kernel, opset: int, given: dict[str, Any], inputs: Sequence[Any]) -> list[TensorSpec]:
    """`given` are the attributes that the caller set."""
    if any(x is not None and not isinstance(x, Tensor | TensorSpec) for x in inputs):
        raise UnsupportedError("only tensors have a shape to infer from.\nRun the operator instead.")
    if any(attribute.kind == "graph" and name in given for name, attribute in kernel.signature.attributes.items()):
        raise UnsupportedError("what a Python function gives is known only by running it.")
    check_presence(kernel.signature, [x is not None for x in inputs])
    if all(x is None or x.dtype is not None for x in inputs):
        kernel.check_types([None if x is None else x.dtype for x in inputs])
    ruled = _from_rules(kernel, inputs)
    if not kernel.signature.standard or kernel.operator.shapes is not None:
        return ruled
    found = _from_schema(kernel, opset, given, inputs)
    return [TensorSpec(spec.dtype or rule.dtype, spec.shape) for spec, rule in zip(found, ruled, strict=True)]


def _from_rules(kernel: Kernel, inputs: Sequence[Any]) -> list[TensorSpec]:
    signature, count, rule = kernel.signature, kernel.output_count, kernel.operator.shapes
    types = signature.output_dtypes({at: x.dtype for at, x in enumerate(inputs) if x is not None}, count)
    shapes = [None] * count
    if rule is not None:
        attributes = {name: value for name, value in kernel.attributes.items() if value is not None}
        shapes = list(rule(*[None if x is None else x.shape for x in inputs], **attributes))
        if len(shapes) < count:
            raise InvalidInputError(f"its rule gives {len(shapes)} shapes for {count} outputs.")
    return [TensorSpec(types[at], shapes[at]) for at in range(count)]


def _from_schema(kernel: Kernel, opset: int, given: dict[str, Any], inputs: Sequence[Any]) -> list[TensorSpec]:
    """A graph of one node, so that operators which are defined by a function are covered too."""
    signature = kernel.signature
    names = ["" if x is None else f"x{position}" for position, x in enumerate(inputs)]
    outputs = [f"y{position}" for position in range(kernel.output_count)]
    node = helper.make_node(signature.name, names, outputs, domain=signature.domain)
    for name in given.keys() & kernel.attributes.keys():
        value = kernel.attributes[name]
        kind = AttributeProto.AttributeType.Value(str(signature.attributes[name].kind).upper())
        value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    graph = helper.make_graph([node], "eager", [], [helper.make_empty_tensor_value_info(name) for name in outputs])
    for name, x in zip(names, inputs, strict=True):
        if isinstance(x, Tensor) and x.memory is HOST and x.size <= _MOST_READ:
            # Pad's schema takes int32 axes, but its inference does not.
            data = x.data.astype(dtypes.INT64) if (signature.name, name) == ("Pad", "x3") else x.data
            graph.initializer.append(numpy_helper.from_array(data, name))
        elif x is not None:
            code = 0 if x.dtype is None else dtypes.to_code(x.dtype)
            graph.input.append(helper.make_tensor_value_info(name, code, x.shape))
    imports = [helper.make_opsetid(*item) for item in {"": LATEST_OPSETS[""], signature.domain: opset}.items()]
    try:
        inferred = onnx.shape_inference.infer_shapes(helper.make_model(graph, opset_imports=imports), strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        raise InvalidInputError(str(error).strip().splitlines()[0].rpartition("Error] ")[2]) from error
    return [_spec(output.type) for output in inferred.graph.output]


def _spec(proto: onnx.TypeProto) -> TensorSpec:
    if proto.WhichOneof("value") not in (None, "tensor_type"):
        raise UnsupportedError("it gives a sequence, a map or an optional, which has no shape.")
    kind, shape = read_type(proto)
    sizes = None if shape is None else [None if str(size).startswith("unk__") else size for size in dimensions(shape)]
    return TensorSpec(None if kind is None else dtypes.from_code(kind.dtype), sizes)
