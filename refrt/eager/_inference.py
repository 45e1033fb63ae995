"""The types and shapes of an operator's outputs, without running it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from refrt.eager._literals import suited_dtype
from refrt.eager._specs import TensorSpec
from refrt.errors import InvalidInputError, UnsupportedError
from refrt.model import native
from refrt.model.types import dimensions, read_type
from refrt.ops.kernel import Kernel, check_presence
from refrt.ops.registry import LATEST_OPSETS
from refrt.values import dtypes
from refrt.values.device import HOST
from refrt.values.tensor import Tensor

_MAX_READ_SIZE = 1024
"""Only a small input can be a shape, an axis or a scale, so no larger one's content is handed to ONNX."""


def infer_outputs(kernel: Kernel, opset: int, given: dict[str, Any], inputs: Sequence[Any]) -> list[TensorSpec]:
    """`given` are the attributes that the caller set."""
    if any(x is not None and not isinstance(x, Tensor | TensorSpec) for x in inputs):
        raise UnsupportedError("only tensors have a shape to infer from.\nRun the operator instead.")
    if any(attribute.kind == "graph" and name in given for name, attribute in kernel.signature.attributes.items()):
        raise UnsupportedError("what a Python function gives is known only by running it.")
    check_presence(kernel.signature, [x is not None for x in inputs])
    typed = all(x is None or x.dtype is not None for x in inputs)
    if typed:
        kernel.check_types([None if x is None else x.dtype for x in inputs])
    ruled = _from_rules(kernel, inputs)
    if not kernel.signature.standard or kernel.operator.shapes is not None:
        return ruled
    pairs = zip(_from_schema(kernel, opset, given, inputs), ruled, strict=True)
    return [TensorSpec((spec.dtype if typed else None) or rule.dtype, spec.shape) for spec, rule in pairs]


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
    """It infers a graph of one node, so that operators which are defined by a function are covered too."""
    signature = kernel.signature
    names = ["" if x is None else f"x{position}" for position, x in enumerate(inputs)]
    outputs = [f"y{position}" for position in range(kernel.output_count)]
    node = helper.make_node(signature.name, names, outputs, domain=signature.domain)
    node.attribute.extend(_attribute(kernel, name) for name in given.keys() & kernel.attributes.keys())
    graph = helper.make_graph([node], "eager", [], [helper.make_empty_tensor_value_info(name) for name in outputs])
    for position, (name, x) in enumerate(zip(names, inputs, strict=True)):
        if isinstance(x, Tensor) and x.memory is HOST and x.size <= _MAX_READ_SIZE:
            # Pad's schema takes int32 axes, but its inference does not.
            data = x.data.astype(dtypes.INT64) if (signature.name, position) == ("Pad", 3) else x.data
            graph.initializer.append(numpy_helper.from_array(data, name))
        elif x is not None:  # ONNX infers nothing from an input without a type, so such a one is lent some type.
            dtype = x.dtype or suited_dtype(signature.input(position), dtypes.FLOAT32)
            graph.input.append(helper.make_tensor_value_info(name, dtypes.to_code(dtype), x.shape))
    imports = [helper.make_opsetid(*item) for item in {"": LATEST_OPSETS[""], signature.domain: opset}.items()]
    try:
        inferred = native.infer_shapes(helper.make_model(graph, opset_imports=imports), strict=True)
    except native.NativeError as error:
        first_line, _, _ = str(error).strip().partition("\n")
        raise InvalidInputError(first_line.rpartition("Error] ")[2]) from error
    return [_spec(output.type) for output in inferred.graph.output]


def _attribute(kernel: Kernel, name: str) -> AttributeProto:
    value, kind = kernel.attributes[name], kernel.signature.attributes[name].kind
    if isinstance(value, np.ndarray):  # Constant's sparse_value reaches a kernel as a dense array.
        return helper.make_attribute("value" if kind == "sparse_tensor" else name, numpy_helper.from_array(value))
    return helper.make_attribute(name, value, attr_type=AttributeProto.AttributeType.Value(str(kind).upper()))


def _spec(proto: onnx.TypeProto) -> TensorSpec:
    if proto.WhichOneof("value") not in (None, "tensor_type"):
        raise UnsupportedError("it gives a sequence, a map or an optional, which has no shape.")
    kind, shape = read_type(proto)
    sizes = None if shape is None else [None if str(size).startswith("unk__") else size for size in dimensions(shape)]
    return TensorSpec(None if kind is None else dtypes.from_code(kind.dtype), sizes)
