"""Builds one case: draws its values, writes its model, and asks the `reference` provider what it computes."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.random import RandomState
from onnx import AttributeProto, helper, numpy_helper, parser

import refrt
from refrt.values import dtypes
from refrt.values.dtypes import DType
from refrt_conformance.case import Content, DataSet, Feeds, Tolerance
from refrt_conformance.cells.grid import Cell, Formal
from refrt_conformance.cells.sources import Source
from refrt_conformance.cells.variants import Given, variants_for

_TOLERANCES = {
    dtypes.BFLOAT16: Tolerance(rtol=4e-2, atol=4e-2),
    dtypes.FLOAT16: Tolerance(rtol=5e-3, atol=5e-3),
    dtypes.FLOAT32: Tolerance(rtol=1e-4, atol=1e-5),
    dtypes.FLOAT64: Tolerance(rtol=1e-6, atol=1e-7),  # Attributes and the spec's own constants are float32.
}
"""From the coarsest type to the finest. Values are of the order of 1, and a runtime may round after every step."""

_LONG_SUMS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
"""Their float32 results depend on the order in which the machine's BLAS adds, so they are rounded from float64."""

_FIRST_IR_WITH_CONSTANTS = 4
_STANDARD_OPSET_BESIDE_OTHERS = 17


def build_case(cell: Cell, variant: str) -> Content:
    model, feeds = build_model(cell, variant)
    in_double = cell.operator in _LONG_SUMS and cell.dtype == dtypes.FLOAT32
    precision = "float64" if in_double else "model"
    session = refrt.load(model, providers=["reference"], optimization="none", precision=precision)
    expected = [y.astype(cell.dtype) if in_double else y for y in session.run(feeds).values()]
    _declare_outputs(model, cell, expected)
    tolerance = variants_for(cell)[variant].tolerance or _tolerance([*feeds.values(), *expected])
    return Content(model, [DataSet(feeds, expected)], tolerance)


def build_model(cell: Cell, variant: str) -> tuple[onnx.ModelProto, Feeds]:
    """A model of one node, whose outputs have no types yet, and its feeds.

    Runtimes take other paths for constant operands and for unknown sizes, so the seed also decides whether the inputs
    after the first are initializers, and whether the graph's inputs declare their sizes.
    """
    call, name = variants_for(cell)[variant], f"{cell.name}_{variant}"
    random = RandomState(zlib.crc32(name.encode()))
    constant, symbolic = (True, False) if call.is_static else random.random_sample(2) < (0.6, 0.3)
    graph, feeds = onnx.GraphProto(name=name, node=map(parser.parse_node, call.prelude)), {}
    node = graph.node.add(op_type=cell.operator, domain=cell.domain)
    bound = {cell.schema.first.variable: cell.dtype}
    for position, source in enumerate(call.sources(cell.schema)):
        node.input.append("" if source is None else f"x{position}")
        if source is None:
            continue
        dtype = _dtype_of(source, cell.schema.input(position), bound, cell, random)
        value = source.draw(random, dtype)
        if constant and position and source.form.startswith("tensor"):
            graph.initializer.append(numpy_helper.from_array(value, node.input[-1]))
        else:
            feeds[node.input[-1]] = value
            shape = _declared_shape(value, node.input[-1], symbolic)
            graph.input.add(name=node.input[-1], type=_type(source.spelling(dtype), shape))
    node.attribute.extend(_attributes(call, cell, random))
    node.output.extend(f"y{position}" for position in range(call.output_count))
    graph.output.extend(map(helper.make_empty_tensor_value_info, node.output))
    return _model(graph, cell), feeds


def _dtype_of(source: Source, formal: Formal, bound: dict[str, DType], cell: Cell, random: RandomState) -> DType:
    """Indices and quantized operands take any of their types. Other inputs follow the first, or else are float32."""
    if source.dtype is not None:
        bound.setdefault(formal.variable, source.dtype)
        return source.dtype
    if formal.variable not in bound:
        choices = formal.elements
        if dtypes.INTEGERS.issuperset(choices):
            bound[formal.variable] = choices[random.randint(len(choices))]
        else:
            bound[formal.variable] = cell.dtype if cell.dtype in choices else choices[0]
    return bound[formal.variable]


def _declared_shape(value: Any, name: str, symbolic: bool) -> Sequence[int | str] | None:
    if not isinstance(value, np.ndarray):
        return None
    return [f"{name}_{axis}" for axis in range(value.ndim)] if symbolic else value.shape


def _type(spelling: str, shape: Sequence[int | str] | None) -> onnx.TypeProto:
    kind, inner = spelling[:-1].split("(", 1)
    if kind == "tensor":
        return helper.make_tensor_type_proto(dtypes.to_code(dtypes.from_schema_name(inner)), shape)
    if kind == "map":
        key, inner = inner.split(",", 1)
        return helper.make_map_type_proto(dtypes.to_code(dtypes.from_schema_name(key)), _type(inner, ()))
    wrap = helper.make_sequence_type_proto if kind == "seq" else helper.make_optional_type_proto
    return wrap(_type(inner, shape))


def _attributes(call: Given, cell: Cell, random: RandomState) -> Iterable[AttributeProto]:
    for name, value in call.keywords.items():
        if (kind := cell.schema.attributes.get(name)) is None:
            continue
        if callable(value):
            value = value(cell)
        if isinstance(value, Source) and kind == AttributeProto.TENSOR:
            value = numpy_helper.from_array(value.draw(random, value.dtype or cell.dtype))
        elif isinstance(value, Source):
            value = value.draw(random, dtypes.FLOAT32).tolist()
        elif kind in (AttributeProto.FLOAT, AttributeProto.FLOATS):
            value = np.asarray(value, np.float64).tolist()
        yield helper.make_attribute(name, value, attr_type=AttributeProto.AttributeType.ValueType(kind))


def _model(graph: onnx.GraphProto, cell: Cell) -> onnx.ModelProto:
    opsets = {"": _STANDARD_OPSET_BESIDE_OTHERS} | {cell.domain: cell.version}
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    ir_version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), _FIRST_IR_WITH_CONSTANTS)
    return onnx.ModelProto(ir_version=ir_version, producer_name="refrt", opset_import=imports, graph=graph)


def _declare_outputs(model: onnx.ModelProto, cell: Cell, values: Sequence[Any]) -> None:
    """A tensor is declared as it came out, so that onnx's checker holds it against its own inference.

    A value does not tell whether it is optional, or what an empty sequence would hold. Inference does.
    """
    inferred = model.graph.output
    if any(not spelling.startswith("tensor") for formal in cell.schema.outputs for spelling in formal.types):
        inferred = onnx.shape_inference.infer_shapes(model).graph.output
    for output, known, value in zip(model.graph.output, inferred, values, strict=True):
        if known.type.WhichOneof("value") in (None, "tensor_type"):
            output.type.CopyFrom(helper.make_tensor_type_proto(dtypes.to_code(value.dtype), value.shape))
        else:
            output.type.CopyFrom(known.type)


def _tolerance(values: Iterable[Any]) -> Tolerance:
    """That of the coarsest float type among the values. Integers, bools and strings must be equal under any of them."""
    tensors = [item for value in values for item in (value if isinstance(value, list) else [value])]
    present = {tensor.real.dtype for tensor in tensors if isinstance(tensor, np.ndarray)}
    return next((_TOLERANCES[dtype] for dtype in _TOLERANCES if dtype in present), _TOLERANCES[dtypes.FLOAT32])
