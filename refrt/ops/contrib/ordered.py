"""The int8 layers that onnxruntime's transformer optimizer makes of quantized BERT models. Zero points are 0."""

import math
from collections.abc import Sequence

import numpy as np

from refrt.errors import UnsupportedError
from refrt.ops.activations import gelu
from refrt.ops.attention import attention_scores, check_heads, grouped_product, masked_softmax, merge_heads, split_heads
from refrt.ops.cast import rounded_into
from refrt.ops.checks import require, single
from refrt.ops.contrib.attention import visible_keys
from refrt.ops.contrib.common import contrib_op, given, require_floats, supported
from refrt.ops.linalg import matmul
from refrt.ops.normalization import layer_normalization
from refrt.ops.operands import require_broadcast, require_rank, require_shape
from refrt.values.arrays import Array

_BY_COLUMNS, _BY_ROWS = 0, 1
"""The orders of elements that the optimizer writes. The others are tilings for NVIDIA's libraries."""


def _require_rows(**orders: int) -> None:
    for name, order in orders.items():
        supported(name, order, (_BY_ROWS,))


def _real(name: str, levels: Array, scale: Array) -> Array:
    require(levels.dtype == np.int8, f"{name} must be int8.")
    require_floats(**{f"the scale of {name}": scale})
    return levels * single(f"the scale of {name}", scale)


def _levels(y: Array, scale: Array) -> Array:
    return rounded_into(y / single("the scale of a result", scale), np.dtype(np.int8))


def _rounded(y: Array, scale: Array | None) -> Array:
    """An inner result, as it is after a trip through int8."""
    return y if scale is None else _real("a result", _levels(y, scale), scale)


def _projected(x: Array, weights: Array, scales: Array, bias: Array | None) -> Array:
    """The weights have the shape [..., K, N], but their elements lie column by column."""
    require(weights.dtype == np.int8, "the weights must be int8.")
    require_rank("the weights", weights, 2)
    *batch, depth, width = weights.shape
    require(scales.size in (1, width), f"the weights need one scale, or {width}.")
    require_shape("bias", bias, width)
    y = matmul(x, weights.reshape(*batch, width, depth).swapaxes(-1, -2).astype(x.dtype)) * scales.reshape(-1)
    return y if bias is None else y + bias


@contrib_op("QOrderedGelu", types=[np.int8], device=False)
def ordered_gelu(
    x: Array, x_scale: Array, y_scale: Array, *, order_X: int = _BY_ROWS, order_Y: int | None = None
) -> Array:
    require(order_Y in (None, order_X), "order_Y must equal order_X.")
    return _levels(gelu(_real("X", x, x_scale)), y_scale)


@contrib_op("QOrderedLayerNormalization", types=[np.int8], device=False)
def ordered_layer_normalization(
    x: Array,
    x_scale: Array,
    scale: Array,
    bias: Array | None = None,
    y_scale: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    order_X: int = _BY_ROWS,
    order_Y: int = _BY_ROWS,
) -> Array:
    _require_rows(order_X=order_X, order_Y=order_Y)
    require_floats(scale=scale, B=bias)
    y = layer_normalization(_real("X", x, x_scale), scale, bias, axis=axis, epsilon=epsilon)[0]
    return _levels(y, given("scale_Y", y_scale))


@contrib_op("QOrderedMatMul", types=[np.int8], device=False)
def ordered_matmul(
    a: Array,
    a_scale: Array,
    b: Array,
    b_scale: Array,
    y_scale: Array,
    bias: Array | None = None,
    c: Array | None = None,
    c_scale: Array | None = None,
    *,
    order_A: int,
    order_B: int,
    order_Y: int,
) -> Array:
    _require_rows(order_A=order_A, order_Y=order_Y)
    supported("order_B", order_B, (_BY_COLUMNS,))
    y = _projected(_real("A", a, a_scale), b, b_scale, bias)
    require_broadcast("C", c, y.shape)
    return _levels(y if c is None else y + _real("C", c, given("scale_C", c_scale)), y_scale)


@contrib_op("QOrderedAttention", types=[np.int8], device=False)
def ordered_attention(
    x: Array,
    x_scale: Array,
    q_scale: Array,
    k_scale: Array,
    v_scale: Array,
    q_weights: Array,
    k_weights: Array,
    v_weights: Array,
    q_weight_scales: Array,
    k_weight_scales: Array,
    v_weight_scales: Array,
    q_bias: Array,
    k_bias: Array,
    v_bias: Array,
    score_scale: Array | None = None,
    softmax_scale: Array | None = None,
    y_scale: Array | None = None,
    mask_index: Array | None = None,
    past: Array | None = None,
    attention_bias: Array | None = None,
    *,
    num_heads: int,
    order_input: int,
    order_output: int,
    order_weight: int,
    qkv_hidden_sizes: Sequence[int] | None = None,
    unidirectional: int = 0,
) -> Array:
    """The projections, the products of queries and keys, and the softmax are each rounded to int8."""
    _require_rows(order_input=order_input, order_output=order_output)
    supported("order_weight", order_weight, (_BY_COLUMNS,))
    if past is not None or attention_bias is not None:
        raise UnsupportedError(
            "its schema gives past and attention_bias no meaning yet.\nExport the model without them."
        )
    require_shape("input", x, "batch", "sequence", "width")
    real = _real("input", x, x_scale)
    projections = [
        _rounded(_projected(real, q_weights, q_weight_scales, q_bias), q_scale),
        _rounded(_projected(real, k_weights, k_weight_scales, k_bias), k_scale),
        _rounded(_projected(real, v_weights, v_weight_scales, v_bias), v_scale),
    ]
    widths = [projection.shape[-1] for projection in projections]
    require(list(qkv_hidden_sizes or widths) == widths, f"qkv_hidden_sizes must be the weights' widths, {widths}.")
    q, k, v = (split_heads(name, heads, num_heads) for name, heads in zip("QKV", projections, strict=True))
    check_heads(q, k, v)
    batch, length, _ = x.shape
    scores = _rounded(attention_scores(q, k, 1.0), score_scale) / math.sqrt(q.shape[3])
    visible = np.tri(length, dtype=bool) | (not unidirectional)
    if mask_index is not None:
        visible = visible & visible_keys(mask_index, batch, length, length)
    shares = _rounded(masked_softmax(np.where(visible, scores, -math.inf)), softmax_scale)
    return _levels(merge_heads(grouped_product(shares, v)), given("scale_values_gemm", y_scale))
