"""Counts the multiplications in matrix products and convolutions, which are nearly all of a network's arithmetic."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import onnx_ir as ir

from refrt.values.arrays import Value

_Count: TypeAlias = Callable[[ir.Node, Sequence[Value], Value], int]


def multiplications(node: ir.Node, inputs: Sequence[Value], results: Sequence[Value]) -> int:
    count = PRODUCTS.get(node.op_type)
    return 0 if count is None else int(count(node, inputs, results[0]))


def _matmul(node: ir.Node, inputs: Sequence[Value], y: Value) -> int:
    return int(y.size * inputs[0].shape[-2 if node.attributes.get_int("transA") and inputs[0].ndim > 1 else -1])


def _conv(node: ir.Node, inputs: Sequence[Value], y: Value) -> int:
    return int(y.size * math.prod(inputs[1].shape[1:]))


def _conv_transpose(node: ir.Node, inputs: Sequence[Value], y: Value) -> int:
    return int(inputs[0].size * math.prod(inputs[1].shape[1:]))


def _einsum(node: ir.Node, inputs: Sequence[Value], y: Value) -> int:
    terms, arrow, result = node.attributes.get_string("equation", "").replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for term, x in zip(terms.split(","), inputs, strict=True):
        before, _, after = term.partition("...")
        sizes |= dict(zip(before, x.shape, strict=False)) | dict(zip(after[::-1], x.shape[::-1], strict=False))
    summed = [size for label, size in sizes.items() if (label not in result if arrow else terms.count(label) > 1)]
    return int(y.size * math.prod(summed) * (len(inputs) - 1))


def _recurrence(node: ir.Node, inputs: Sequence[Value], y: Value) -> int:
    x, weights, recurrent = inputs[:3]
    return int(math.prod(x.shape[:2]) * (weights.size + recurrent.size))


def _attention(node: ir.Node, inputs: Sequence[Value], y: Value) -> int:
    """Scores and their weighted sum, past keys aside. onnxruntime's Attention also projects its input."""
    query, keys = inputs[0], inputs[1] if len(inputs) > 1 else None
    if node.domain and node.op_type == "Attention":
        return int(math.prod(query.shape[:2]) * inputs[1].size + 2 * y.size * query.shape[1])
    return int(
        2 * y.size * (query.shape[1] if keys is None or keys.ndim < 3 else keys.shape[2 if keys.ndim == 4 else 1])
    )


PRODUCTS: dict[str, _Count] = {
    **dict.fromkeys(("FusedGemm", "FusedMatMul", "Gemm", "MatMul"), _matmul),
    **dict.fromkeys(("Conv", "DeformConv", "FusedConv"), _conv),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrence),
    **dict.fromkeys(("Attention", "GroupQueryAttention", "MultiHeadAttention"), _attention),
    "ConvTranspose": _conv_transpose,
    "Einsum": _einsum,
}
