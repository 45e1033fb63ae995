"""onnxruntime's Attention and MultiHeadAttention, and their variants. The standard Attention differs from all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from refrt.errors import InvalidInputError
from refrt.ops import attention as standard
from refrt.ops.attention import attention_scores, check_heads, grouped_product, masked_softmax, merge_heads, split_heads
from refrt.ops.checks import require, scalar, scalar_or
from refrt.ops.contrib.common import contrib_op, given, require_floats
from refrt.ops.contrib.quantized_products import matmul_integer_to_float
from refrt.ops.data_checks import require_below
from refrt.ops.linalg import matmul
from refrt.ops.operands import require_broadcast, require_shape
from refrt.values.arrays import Array, namespace

MASKED = -10000.0
_ROTARY_BASE = 10000.0


@dataclass(kw_only=True)
class _SelfAttention:
    """What Attention and QAttention do after their input projection. Keys and values are cached in one tensor."""

    num_heads: int
    do_rotary: int = 0
    mask_filter_value: float = MASKED
    past_present_share_buffer: int = 0
    qkv_hidden_sizes: Sequence[int] | None = None
    rotary_embedding_dim: int = 0
    scale: float = 0.0
    unidirectional: int = 0
    output_count: int = 1

    def _from_projection(
        self,
        projected: Array,
        mask: Array | None,
        past: Array | None,
        attention_bias: Array | None = None,
        past_sequence_length: Array | None = None,
        indirection: Array | None = None,
    ) -> tuple[Array, ...]:
        require_floats(past=past, attention_bias=attention_bias)
        batch, length, _ = projected.shape
        require_shape("past", past, 2, batch, self.num_heads, "sequence", "head size")
        q, k, v = self._heads(projected)
        shared = bool(self.past_present_share_buffer)
        filled = given("past_sequence_length", past_sequence_length) if shared else None
        start = _past_length(None if past is None else past[0], filled, length)
        if self.do_rotary:
            q, k = (_rotated(heads, start, self.rotary_embedding_dim or q.shape[3]) for heads in (q, k))
        if past is not None:
            k, v = _cached(past[0], k, start, shared=shared), _cached(past[1], v, start, shared=shared)
        keys, values = k[:, :, : start + length], v[:, :, : start + length]
        if indirection is not None:
            keys, values = (_followed_beams(cache, indirection, start) for cache in (keys, values))
        causal_from = start if self.unidirectional else None
        y, _ = _attend(q, keys, values, self.scale, attention_bias, mask, self.mask_filter_value, causal_from)
        return (y,) if self.output_count == 1 else (y, namespace(y).stack([k, v]))

    def _heads(self, projected: Array) -> list[Array]:
        width = projected.shape[2]
        sizes = self.qkv_hidden_sizes or [width // 3] * 3
        require(len(sizes) == 3 and min(sizes) > 0 and sum(sizes) == width, "the weights do not split into Q, K and V.")
        parts = namespace(projected).split(projected, [sizes[0], sizes[0] + sizes[1]], axis=2)
        return [split_heads(name, part, self.num_heads) for name, part in zip("QKV", parts, strict=True)]


def _check_projection(x: Array, weights: Array, bias: Array | None) -> None:
    require_shape("input", x, "batch", "sequence", "hidden size")
    require_shape("weights", weights, x.shape[2], "width")
    require_shape("bias", bias, weights.shape[1])


def _projected(x: Array, weights: Array, bias: Array | None) -> Array:
    require_floats(input=x, weights=weights, bias=bias)
    _check_projection(x, weights, bias)
    projected = matmul(x, weights)
    if bias is not None:
        projected += bias
    return projected


@contrib_op("Attention", types=["x", "x"], host=["past_sequence_length"])
class Attention(_SelfAttention):
    def __call__(
        self,
        x: Array,
        weights: Array,
        bias: Array | None = None,
        mask_index: Array | None = None,
        past: Array | None = None,
        attention_bias: Array | None = None,
        past_sequence_length: Array | None = None,
    ) -> tuple[Array, ...]:
        projected = _projected(x, weights, bias)
        return self._from_projection(projected, mask_index, past, attention_bias, past_sequence_length)


@contrib_op("DecoderMaskedSelfAttention", types=["x", "x"], device=False)
class DecoderMaskedSelfAttention(_SelfAttention):
    """Attention for one step of a search. The cached keys lie in their plain order, not in CUDA's tiles."""

    def __call__(
        self,
        x: Array,
        weights: Array,
        bias: Array,
        mask_index: Array | None = None,
        past: Array | None = None,
        attention_bias: Array | None = None,
        past_sequence_length: Array | None = None,
        beam_width: Array | None = None,
        cache_indirection: Array | None = None,
    ) -> tuple[Array, ...]:
        require_shape("input", x, "batch", 1, "hidden size")
        projected, indirection = _projected(x, weights, bias), _indirection(beam_width, cache_indirection)
        return self._from_projection(
            projected, mask_index, given("past", past), attention_bias, past_sequence_length, indirection
        )


@contrib_op("QAttention", types=["bias", "bias"])
class QAttention(_SelfAttention):
    """Only the input projection is quantized."""

    def __call__(
        self,
        x: Array,
        weights: Array,
        bias: Array,
        x_scale: Array,
        weight_scale: Array,
        mask_index: Array | None = None,
        x_zero_point: Array | None = None,
        weight_zero_point: Array | None = None,
        past: Array | None = None,
    ) -> tuple[Array, ...]:
        _check_projection(x, weights, bias)
        projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero_point, weight_zero_point, bias)
        return self._from_projection(projected, mask_index, past)


@contrib_op("MultiHeadAttention", types=["query"] * 4, host=["past_sequence_length"])
def multi_head_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    bias: Array | None = None,
    key_padding_mask: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_sequence_length: Array | None = None,
    cache_indirection: Array | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASKED,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Array, Array, Array, Array]:
    require_floats(query=query, key=key, value=value, bias=bias, attention_bias=attention_bias, past_key=past_key)
    q, k, v = _projections(query, key, value, bias, num_heads)
    shared = past_key is not None and past_sequence_length is not None
    start = _past_length(past_key, past_sequence_length, k.shape[2])
    total = start + k.shape[2]
    if past_key is not None or past_value is not None:
        k = _cached(given("past_key", past_key), k, start, shared=shared)
        v = _cached(given("past_value", past_value), v, start, shared=shared)
    keys, values = k[:, :, :total], v[:, :, :total]
    if cache_indirection is not None:
        keys, values = (_followed_beams(cache, cache_indirection, start) for cache in (keys, values))
    # onnxruntime lets a lone query see every key, also where the keys are not cached ones.
    causal_from = start if unidirectional and q.shape[2] > 1 else None
    y, scores = _attend(q, keys, values, scale, attention_bias, key_padding_mask, mask_filter_value, causal_from)
    return y, k, v, scores


@contrib_op("DecoderMaskedMultiHeadAttention", types=["query"] * 4, device=False)
def decoder_masked_attention(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    mask_index: Array | None = None,
    attention_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_sequence_length: Array | None = None,
    beam_width: Array | None = None,
    cache_indirection: Array | None = None,
    bias: Array | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = MASKED,
    output_qk: int = 0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
) -> tuple[Array, ...]:
    """MultiHeadAttention for one step of a search."""
    require_shape("query", query, "batch", 1, "width")
    if key is None and value is None:
        require(query.shape[2] % 3 == 0, "packed QKV does not split into Q, K and V.")
        query, key, value = namespace(query).split(query, 3, axis=2)
    indirection = None if past_key is None else _indirection(beam_width, cache_indirection)
    filled = None
    if past_key is not None and past_present_share_buffer:
        filled = given("past_sequence_length", past_sequence_length)
    results = multi_head_attention(
        *(query, key, value, bias, mask_index, attention_bias, past_key, past_value, filled, indirection),
        num_heads=num_heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
    )
    return results if output_qk else results[:3]


def _projections(
    query: Array, key: Array | None, value: Array | None, bias: Array | None, heads: int
) -> tuple[Array, Array, Array]:
    """Q, K and V as [batch, heads, sequence, head size], from any of the packings, with the bias added."""
    if query.ndim == 5:
        require_shape("packed QKV", query, "batch", "sequence", heads, 3, "head size")
        q, k, v = query.transpose(3, 0, 2, 1, 4)
    else:
        q, key = split_heads("query", query, heads), given("key", key)
        if key.ndim == 5:
            require_shape("packed KV", key, "batch", "sequence", heads, 2, "head size")
            k, v = key.transpose(3, 0, 2, 1, 4)
        else:
            k, v = split_heads("key", key, heads), split_heads("value", given("value", value), heads)
    if bias is None:
        return q, k, v
    width = heads * q.shape[3]
    require_shape("bias", bias, 2 * width + heads * v.shape[3])
    q_bias, k_bias, v_bias = (part.reshape(heads, 1, -1) for part in namespace(bias).split(bias, [width, 2 * width]))
    if key is not None and key.ndim == 4:  # These come from a cache, and hold their bias already.
        return q + q_bias, k, v
    return q + q_bias, k + k_bias, v + v_bias


def _past_length(past: Array | None, filled: Array | None, new: int) -> int:
    """How many positions `past` holds: all, or `filled` of them if it is a buffer with room for more."""
    if past is None:
        return 0
    require_shape("the past state", past, "batch", "heads", "sequence", "head size")
    if filled is None:
        return int(past.shape[2])
    length: int = scalar(filled, "past_sequence_length")
    require(0 <= length <= past.shape[2] - new, f"a cache of {past.shape[2]} has no room for {new} after {length}.")
    return length


def _cached(past: Array, new: Array, start: int, *, shared: bool) -> Array:
    require_shape("the past state", past, *new.shape[:2], "sequence" if shared else start, new.shape[3])
    return namespace(new).concatenate([past[:, :, :start], new, past[:, :, start + new.shape[2] :]], axis=2)


def _indirection(beam_width: Array | None, cache_indirection: Array | None) -> Array | None:
    beams = scalar_or(1, beam_width, "beam_width")
    indirection = given("cache_indirection", cache_indirection) if beams > 1 else None
    require_shape("cache_indirection", indirection, "batch", beams, "sequence")
    return indirection


def _followed_beams(cache: Array, indirection: Array, past: int) -> Array:
    """Each beam's past, gathered from the beams that it descends from."""
    xp = namespace(cache)
    require_shape("cache_indirection", indirection, "batch", "beams", "sequence")
    batch, beams, length = indirection.shape
    require(batch * beams == len(cache) and length >= past, "cache_indirection does not fit the cache.")
    require_below("cache_indirection", indirection[..., :past], beams)
    rows = (indirection[..., :past] + beams * xp.arange(batch)[:, None, None]).reshape(len(cache), past)
    return xp.concatenate([cache[rows, :, xp.arange(past)].swapaxes(1, 2), cache[:, :, past:]], axis=2)


def _rotated(heads: Array, start: int, width: int) -> Array:
    xp = namespace(heads)
    angles = xp.arange(start, start + heads.shape[2])[None, :, None] * _ROTARY_BASE ** (-xp.arange(0, width, 2) / width)
    cos, sin = xp.cos(angles).astype(heads.dtype), xp.sin(angles).astype(heads.dtype)
    return standard.rotary_embedding(heads, cos, sin, rotary_embedding_dim=width)


def _attend(
    q: Array,
    k: Array,
    v: Array,
    scale: float,
    bias: Array | None,
    mask: Array | None,
    mask_value: float,
    causal_from: int | None,
) -> tuple[Array, Array]:
    """The output, and the scores before the softmax. `causal_from` is the position of the first query."""
    xp = namespace(q)
    check_heads(q, k, v)
    scores = attention_scores(q, k, scale or None)
    batch, _, length, total = scores.shape
    if bias is not None:
        require_broadcast("attention_bias", bias, scores.shape)
        scores += bias
    if mask is not None:
        scores += xp.where(visible_keys(mask, batch, length, total), 0, mask_value).astype(scores.dtype)
    if causal_from is not None:
        xp.copyto(scores, -math.inf, where=xp.arange(total) > causal_from + xp.arange(length)[:, None])
    return merge_heads(grouped_product(masked_softmax(scores), v)), scores


def visible_keys(mask: Array, batch: int, length: int, total: int) -> Array:
    """Any of the mask's forms, as booleans that broadcast against [batch, heads, length, total]."""
    if mask.ndim == 1 and len(mask) in (batch, 2 * batch, 3 * batch + 2):
        keys = namespace(mask).arange(total)
        visible = keys < mask[:batch, None, None, None]
        if len(mask) == 2 * batch:  # The ends are followed by the starts.
            visible &= keys >= mask[batch:, None, None, None]
    elif mask.ndim == 2:
        visible = mask[:, None, None] > 0
    elif mask.ndim == 3:
        visible = mask[:, None] > 0
    elif mask.ndim == 4 and min(mask.shape[2:]) >= total:
        visible = mask[:, :, total - length : total, :total] > 0
    else:
        raise InvalidInputError(f"a mask of shape {list(mask.shape)} fits no form for {batch} rows of {total} keys.")
    require_broadcast("the mask", visible, (batch, 1, length, total))
    return visible
