"""LongformerAttention: each token sees its neighbours, and a few global tokens see and are seen by all."""

import math

import numpy as np

from refrt.ops.attention import attention_scores, grouped_product, masked_softmax, merge_heads, split_heads
from refrt.ops.checks import require_positive
from refrt.ops.contrib.common import contrib_op, require_floats, require_integers
from refrt.ops.linalg import matmul
from refrt.ops.operands import require_shape
from refrt.values.arrays import Array


@contrib_op("LongformerAttention", types=["x"], device=False)
def longformer_attention(
    x: Array,
    weight: Array,
    bias: Array,
    mask: Array,
    global_weight: Array,
    global_bias: Array,
    is_global: Array,
    *,
    num_heads: int,
    window: int,
) -> Array:
    """Global queries have projections of their own. A token whose mask is negative is hidden, and gives zeros."""
    require_positive("window", window)
    require_floats(input=x, weight=weight, bias=bias, mask=mask, global_weight=global_weight, global_bias=global_bias)
    require_integers(**{"global": is_global})
    require_shape("input", x, "batch", "sequence", "width")
    require_shape("mask", mask, *x.shape[:2])
    require_shape("global", is_global, *x.shape[:2])
    weights, biases = _projections(weight, bias, global_weight, global_bias, x.shape[2])
    y, places = np.zeros_like(x), np.arange(x.shape[1])
    for b in range(len(x)):
        heads = split_heads("a projection", matmul(x[b], weights) + biases[:, None], num_heads)[:, None]
        shown, chosen = mask[b] >= 0, is_global[b] != 0
        for rows in np.split(places, places[window::window]):  # A stretch at a time, so that the cost stays linear.
            near = abs(rows[:, None] - places) <= window
            y[b, rows] = _attended(heads[:3], rows, (near | chosen) & shown)
        y[b, chosen] = _attended(heads[3:], places[chosen], shown[None])
        y[b, ~shown] = 0
    return y


def _projections(
    weight: Array, bias: Array, global_weight: Array, global_bias: Array, width: int
) -> tuple[Array, Array]:
    """[6, width, width] and [6, width]: Q, K and V, and the global ones, from either packing of the exporter."""
    merged = weight.ndim == 2
    for name, matrices in {"weight": weight, "global_weight": global_weight}.items():
        require_shape(name, matrices, *((width, 3 * width) if merged else (3, width, width)))
    require_shape("bias", bias, (3 if merged else 5) * width)
    require_shape("global_bias", global_bias, (3 if merged else 1) * width)
    biases = np.concatenate([bias[: 3 * width], global_bias, bias[3 * width :]]).reshape(6, width)
    if merged:
        return np.stack([*np.hsplit(weight, 3), *np.hsplit(global_weight, 3)]), biases
    return np.concatenate([weight, global_weight]), biases


def _attended(heads: Array, rows: Array, visible: Array) -> Array:
    (q, k, v), columns = heads, np.flatnonzero(visible.any(0))
    scores = attention_scores(q[:, :, rows], k[:, :, columns], None)
    shares = masked_softmax(np.where(visible[:, columns], scores, -math.inf))
    return merge_heads(grouped_product(shares, v[:, :, columns]))[0]
