"""Biases that attention adds to its scores for the distance between a query and a key."""

import math

import numpy as np

from refrt.ops.activations import sigmoid
from refrt.ops.attention import split_heads
from refrt.ops.checks import require, scalar
from refrt.ops.contrib.common import contrib_op, require_floats, require_integers
from refrt.ops.contrib.unpadded import restore_padding
from refrt.ops.linalg import matmul
from refrt.ops.operands import require_shape
from refrt.ops.shape import checked_shape
from refrt.values.arrays import Array


@contrib_op("RelativePositionBias", types=["table"], device=False)
def relative_position_bias(
    table: Array, query_length: Array, key_length: Array, *, max_distance: int, is_bidirectional: int = 0
) -> Array:
    """T5's: a bucket for each short distance, and ever wider ones up to `max_distance`.

    The table has the shape [buckets, heads], but its elements lie head by head.
    """
    require_floats(bias_table=table)
    require_integers(query_length=query_length, key_length=key_length)
    require_shape("bias_table", table, "buckets", "heads")
    lengths = scalar(query_length, "query_length"), scalar(key_length, "key_length")
    _, queries, keys = checked_shape((table.shape[1], *lengths), table.dtype)
    count = len(table) // 2 if is_bidirectional else len(table)
    exact = count // 2
    require(0 < exact < max_distance, f"{len(table)} buckets do not fit a max_distance of {max_distance}.")
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    distance = abs(ahead) if is_bidirectional else np.maximum(-ahead, 0)
    # In float32, as the models were trained: some distances lie exactly on the border of two buckets.
    growth = np.log(np.maximum(distance, exact).astype(np.float32) / exact) / math.log(max_distance / exact)
    wide = np.minimum(exact + (growth * (count - exact)).astype(np.int64), count - 1)
    buckets = np.where(distance < exact, distance, wide) + (count * (ahead > 0) if is_bidirectional else 0)
    return table.reshape(table.shape[::-1])[None, :, buckets]


@contrib_op("GatedRelativePositionBias", types=["query"], device=False)
def gated_relative_position_bias(
    query: Array,
    query_bias: Array,
    rel_pos: Array,
    weight: Array,
    bias: Array,
    eco_a: Array,
    token_offset: Array | None = None,
    *,
    num_heads: int,
) -> Array:
    """Each query scales its row of the bias by two gates."""
    require_floats(query_layer=query, query_bias=query_bias, rel_pos=rel_pos, weight=weight, bias=bias, eco_a=eco_a)
    if token_offset is not None:
        query = restore_padding(query, token_offset)
    require_shape("query_layer", query, "batch", "sequence", "width")
    require_shape("query_bias", query_bias, query.shape[2])
    heads = split_heads("query_layer", query + query_bias, num_heads)
    require_shape("rel_pos", rel_pos, 1, num_heads, query.shape[1], query.shape[1])
    require_shape("weight", weight, heads.shape[3], "D")
    require_shape("bias", bias, weight.shape[1])
    require_shape("eco_a", eco_a, 1, num_heads, 1, 1)
    require(len(bias) % 2 == 0, "weight must have an even number of columns.")
    update, reset = (sigmoid(half.sum(3, keepdims=True)) for half in np.split(matmul(heads, weight) + bias, 2, axis=3))
    return (update * (reset * eco_a - 1) + 2) * rel_pos
