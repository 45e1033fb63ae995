"""Transformers whose batch is packed: the tokens of all entries lie along one axis, without their padding.

`token_offset` is [batch, sequence]. It lists where each token lay in the padded batch, and then where the padding did.
"""

from collections.abc import Sequence

import numpy as np

from refrt.ops.checks import require
from refrt.ops.contrib.attention import MASKED, Attention, multi_head_attention
from refrt.ops.contrib.common import contrib_op, given, require_floats, require_integers
from refrt.ops.data_checks import require_below
from refrt.ops.operands import require_rank, require_shape
from refrt.ops.shape import checked_shape
from refrt.values.arrays import Array


@contrib_op("RemovePadding", types=["x", np.int32, np.int32, np.int32], device=False)
def remove_padding(x: Array, sequence_token_count: Array) -> tuple[Array, Array, Array, Array]:
    """The tokens, their offsets, the cumulative lengths of the entries, and the greatest length."""
    require_integers(sequence_token_count=sequence_token_count)
    require_shape("input", x, "batch", "sequence", "width")
    require_shape("sequence_token_count", sequence_token_count, len(x))
    require_below("sequence_token_count", sequence_token_count, x.shape[1] + 1)
    is_token = np.arange(x.shape[1]) < sequence_token_count[:, None]
    offsets = np.argsort(~is_token, axis=None, kind="stable").reshape(is_token.shape)
    return x[is_token], offsets, np.append(0, sequence_token_count.cumsum()), sequence_token_count.max(initial=0)[None]


@contrib_op("RestorePadding", types=["x"], device=False)
def restore_padding(x: Array, token_offset: Array) -> Array:
    require_rank("input", x, 2)
    places = _places(token_offset, len(x))
    y = np.zeros(checked_shape((*token_offset.shape, *x.shape[1:]), x.dtype), x.dtype)
    y[places] = x
    return y


def _places(token_offset: Array, count: int) -> tuple[Array, Array]:
    """The entry and the position of each token."""
    require_integers(token_offset=token_offset)
    require_shape("token_offset", token_offset, "batch", "sequence")
    require(count <= token_offset.size, f"token_offset has no place for {count} tokens.")
    offsets = token_offset.reshape(-1)[:count]
    require_below("token_offset", offsets, token_offset.size)
    return np.divmod(offsets, max(token_offset.shape[1], 1))


def _key_bias(token_offset: Array, bounds: Array, x: Array, attention_bias: Array | None) -> Array:
    """A bias that hides the padding wholly, which a mask's finite value would not."""
    require_integers(cumulative_sequence_length=bounds)
    require_shape("cumulative_sequence_length", bounds, len(token_offset) + 1)
    require(bounds[-1] == len(x), f"the cumulative sequence lengths must end at the number of tokens, {len(x)}.")
    is_token = np.arange(token_offset.shape[1]) < np.diff(bounds)[:, None, None, None]
    return np.where(is_token, 0 if attention_bias is None else attention_bias, -np.inf).astype(x.dtype)


@contrib_op("PackedAttention", types=["x"], device=False)
def packed_attention(
    x: Array,
    weights: Array,
    bias: Array,
    token_offset: Array,
    cumulative_sequence_length: Array,
    attention_bias: Array | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] | None = None,
    scale: float = 0.0,
) -> Array:
    require_floats(input=x, attention_bias=attention_bias)
    padded = restore_padding(x, token_offset)
    attend = Attention(num_heads=num_heads, qkv_hidden_sizes=qkv_hidden_sizes, scale=scale)
    key_bias = _key_bias(token_offset, cumulative_sequence_length, x, attention_bias)
    return attend(padded, weights, bias, attention_bias=key_bias)[0][_places(token_offset, len(x))]


@contrib_op("PackedMultiHeadAttention", types=["query"], device=False)
def packed_multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    token_offset: Array | None = None,
    cumulative_sequence_length: Array | None = None,
    attention_bias: Array | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASKED,
    scale: float = 0.0,
) -> Array:
    require_floats(query=query, attention_bias=attention_bias)
    offsets, bounds = (
        given("token_offset", token_offset),
        given("cumulative_sequence_length", cumulative_sequence_length),
    )
    q = restore_padding(query, offsets)
    k, v = (None if x is None else restore_padding(x, offsets) for x in (key, value))
    key_bias = _key_bias(offsets, bounds, query, attention_bias)
    y, *_ = multi_head_attention(
        q, k, v, bias, None, key_bias, num_heads=num_heads, mask_filter_value=mask_filter_value, scale=scale
    )
    return y[_places(offsets, len(query))]
