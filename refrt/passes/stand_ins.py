"""Lets ONNX's shape inference see through onnxruntime's operators, which it has no schemas for.

Each such node becomes a call of a function of standard nodes whose results have the same types and shapes.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import onnx
from onnx import helper

_DOMAIN, _OPSET = "refrt.stand_in", 21
_Attributes: TypeAlias = Mapping[str, Any]
_Rule: TypeAlias = Callable[[onnx.NodeProto, _Attributes], str | None]
"""Gives statements that compute y0, y1 and so on from x0, x1 and so on, or None where the shapes are not known."""


def _written(attributes: _Attributes, *names: str) -> str:
    given = [f"{name} = {_literal(attributes[name])}" for name in names if attributes.get(name, []) != []]
    return f"<{', '.join(given)}>" if given else ""


def _literal(value: Any) -> str:
    """Only words and whole numbers get into the text, since a malformed one can crash ONNX's parser."""
    if isinstance(value, bytes):
        return '"{}"'.format(re.sub(r"\W", "", value.decode(), flags=re.ASCII))
    return str([int(item) for item in value] if isinstance(value, list) else int(value))


def _as(operator: str, inputs: str, *names: str) -> _Rule:
    """A standard operator, with those of the node's attributes that bear on the shape."""
    return lambda node, attributes: f"y0 = {operator}{_written(attributes, *names)}({inputs})"


def _skip_norm(node: onnx.NodeProto, attributes: _Attributes) -> str:
    statistics = "last = Constant<value_ints = [-1]>() m = ReduceMean(x0, last) y1 = Cast<to = 1>(m) y2 = Identity(y1)"
    return f"y0 = Identity(x0) {statistics} y3 = Identity(x0)"


def _packed_product(node: onnx.NodeProto, attributes: _Attributes) -> str:
    shape = [int(attributes["K"]), int(attributes["N"])]
    return f"s = Constant<value_ints = {shape}>() z = ConstantOfShape(s) w = CastLike(z, x0) y0 = MatMul(x0, w)"


def _fused_product(node: onnx.NodeProto, attributes: _Attributes) -> str | None:
    transposed = any(attributes.get(name) for name in ("transA", "transB", "transBatchA", "transBatchB"))
    return None if transposed else "y0 = MatMul(x0, x1)"


def _grouped_attention(node: onnx.NodeProto, attributes: _Attributes) -> str | None:
    """Without a key of its own, the query holds all three."""
    return "y0 = Identity(x0)" if any(node.input[1:2]) else None


_LIKE_THE_FIRST = (
    *("BiasAdd", "BiasGelu", "BiasSoftmax", "FastGelu", "Gelu", "GroupNorm", "Inverse", "QLinearLeakyRelu"),
    *("QLinearSigmoid", "QLinearSoftmax", "QuickGelu", "RotaryEmbedding", "Trilu", "MoE", "QMoE"),
)
_CONTRIB: dict[str, _Rule] = dict.fromkeys(_LIKE_THE_FIRST, _as("Identity", "x0")) | {
    "DequantizeLinear": _as("CastLike", "x0, x1"),
    "FusedConv": _as("Conv", "x0, x1", "auto_pad", "dilations", "group", "kernel_shape", "pads", "strides"),
    "FusedGemm": _as("Gemm", "x0, x1", "transA", "transB"),
    "FusedMatMul": _fused_product,
    "GroupQueryAttention": _grouped_attention,
    "MatMulBnb4": _packed_product,
    "MatMulNBits": _packed_product,
    "QLinearAdd": _as("Add", "x0, x3"),
    "QLinearMul": _as("Mul", "x0, x3"),
    "QuantizeLinear": lambda node, _: "y0 = CastLike(x0, x2)" if any(node.input[2:]) else "y0 = Cast<to = 2>(x0)",
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_norm,
}
_RULES = {("com.microsoft", name): rule for name, rule in _CONTRIB.items()}
_RULES["", "SimplifiedLayerNormalization"] = _as("CastLike", "x0, x1")


def add_stand_ins(model: onnx.ModelProto) -> None:
    """The nodes keep their places, inputs and outputs, so the inferred model can be read beside the original."""
    for opset in model.opset_import:
        if (opset.domain, opset.version) == ("", 13):  # Only from 14 on does Reshape follow a computed shape.
            opset.version = 14
    functions: dict[tuple[str, int, int], str] = {}
    for node in _nodes(model.graph):
        if (rule := _RULES.get((node.domain, node.op_type))) is None:
            continue
        try:
            body = rule(node, {item.name: helper.get_attribute_value(item) for item in node.attribute})
            if body is None:
                continue
            key = body, len(node.input), sum(f"y{position} =" in body for position in range(len(node.output)))
            if key not in functions:
                model.functions.append(_function(f"f{len(functions)}", *key))
        except (KeyError, OverflowError, TypeError, ValueError, onnx.parser.ParseError):  # The node is malformed.
            continue
        node.domain, node.op_type = _DOMAIN, functions.setdefault(key, f"f{len(functions)}")
        del node.attribute[:]
    if functions:
        model.opset_import.add(domain=_DOMAIN, version=1)
        model.ir_version = max(model.ir_version, 8)


def _function(name: str, body: str, input_count: int, output_count: int) -> onnx.FunctionProto:
    inputs, outputs = (", ".join(f"{c}{i}" for i in range(n)) for c, n in (("x", input_count), ("y", output_count)))
    heading = f'<domain: "{_DOMAIN}", opset_import: ["" : {_OPSET}]>'
    return onnx.parser.parse_function(f"{heading} {name} ({inputs}) => ({outputs}) {{ {body} }}")


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        for attribute in node.attribute:
            yield from _nodes(attribute.g)
        yield node
