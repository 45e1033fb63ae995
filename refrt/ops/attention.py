"""Scaled dot-product attention, and the rotary position embedding that goes before it."""

import math

import numpy as np

from refrt import limits
from refrt.errors import InvalidModelError
from refrt.ops.cast import at_precision
from refrt.ops.checks import float_type, one_of, require
from refrt.ops.data_checks import require_below
from refrt.ops.operands import require_broadcast, require_shape
from refrt.ops.registry import op
from refrt.ops.subgraphs import Subgraph
from refrt.ops.sums import accumulator, product
from refrt.values import dtypes
from refrt.values.arrays import Array, describe, namespace


def split_heads(name: str, x: Array, heads: int | None) -> Array:
    """[batch, heads, sequence, head size], from that or from [batch, sequence, heads * head size]."""
    if x.ndim == 4:
        require(not heads or heads == x.shape[1], f"{name} has {x.shape[1]} heads, but its attribute says {heads}.")
        return x
    require(x.ndim == 3, f"{name} must have rank 3 or 4, but has shape {list(x.shape)}.")
    if heads is None or heads < 1:
        raise InvalidModelError(f"{name} has rank 3, so an attribute must give its number of heads.")
    require(x.shape[2] % heads == 0, f"the width {x.shape[2]} of {name} does not divide into {heads} heads.")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    batch, heads, length, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, length, heads * size)


def check_heads(q: Array, k: Array, v: Array) -> None:
    """Check queries, keys and values of rank 4 against one another."""
    require_shape("Q", q, "batch", "heads", "sequence", "head size")
    require_shape("K", k, len(q), "heads", "sequence", q.shape[3])
    require_shape("V", v, *k.shape[:3], "head size")
    shared = k.shape[1] and q.shape[1] % k.shape[1] == 0
    require(shared, f"the {q.shape[1]} query heads are no multiple of the {k.shape[1]} key heads.")


def grouped_product(a: Array, b: Array) -> Array:
    """A matrix product for each head of `a`. Adjacent heads share one head of `b`, which is not copied."""
    batch, heads, rows, depth = a.shape
    shape = (batch, heads, rows, b.shape[3])
    limits.check_tensor_size(shape, a.itemsize)
    return product(a.reshape(batch, b.shape[1], heads // b.shape[1] * rows, depth), b).reshape(shape)


def attention_scores(q: Array, k: Array, scale: float | None = None) -> Array:
    """The scale goes first, so that a score which fits the type does not overflow on the way."""
    return grouped_product(q * (1 / math.sqrt(q.shape[3] or 1) if scale is None else scale), k.swapaxes(2, 3))


def masked_softmax(scores: Array) -> Array:
    """Softmax over the last axis, where a row of nothing but -inf gives zeros."""
    xp = namespace(scores)
    if not scores.size:
        return scores
    peaks = scores.max(-1, keepdims=True)
    weights: Array = scores - xp.where(peaks == -math.inf, 0, peaks)
    xp.exp(weights, out=weights)
    totals = weights.sum(-1, accumulator(weights.dtype, weights.shape[-1]), keepdims=True).astype(weights.dtype)
    weights /= xp.where(totals == 0, 1, totals)
    return weights


@op("Attention", host=("nonpad_kv_seqlen",))
def attention(
    q: Array,
    k: Array,
    v: Array,
    attn_mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    nonpad_kv_seqlen: Array | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    version: int = 25,
) -> tuple[Array, Array, Array, Array]:
    xp, packed = namespace(q), q.ndim == 3
    one_of("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    if min(left_window_size, right_window_size) < -1:
        raise InvalidModelError("a window size must be -1, for no bound, or at least 0.")
    require(q.ndim == k.ndim == v.ndim, "Q, K and V must have the same rank.")
    q, k, v = split_heads("Q", q, q_num_heads), split_heads("K", k, kv_num_heads), split_heads("V", v, kv_num_heads)
    check_heads(q, k, v)
    keys, values = _with_past(k, v, past_key, past_value)
    offsets, valid = np.array([keys.shape[2] - k.shape[2]]), None
    if nonpad_kv_seqlen is not None:
        require(past_key is None, "it takes nonpad_kv_seqlen or past_key, not both.")
        valid = xp.asarray(_valid_keys(nonpad_kv_seqlen, keys))
        offsets = nonpad_kv_seqlen - q.shape[2]

    scores = attention_scores(q, keys, scale)
    capped = softcap * xp.tanh(scores / softcap) if softcap else scores
    masked = capped if attn_mask is None else _with_mask(capped, attn_mask, may_be_short=version >= 24)
    masked = _within_window(masked, offsets, left_window_size, 0 if is_causal else right_window_size)
    read = values
    if valid is not None:  # The unused part of a cache may hold anything, NaN too.
        masked, read = xp.where(valid[:, None, None], masked, -math.inf), xp.where(valid[:, None, :, None], values, 0)
    precision = q.dtype if softmax_precision is None else float_type("softmax_precision", softmax_precision)
    weights = at_precision(masked_softmax(at_precision(masked, precision)), precision).astype(q.dtype, copy=False)
    y = grouped_product(weights, read)
    return merge_heads(y) if packed else y, keys, values, (scores, capped, masked, weights)[qk_matmul_output_mode]


def _with_past(k: Array, v: Array, past_key: Array | None, past_value: Array | None) -> tuple[Array, Array]:
    if past_key is None or past_value is None:
        require(past_key is past_value, "past_key and past_value must be given together.")
        return k, v
    require_shape("past_key", past_key, *k.shape[:2], "past sequence", k.shape[3])
    require_shape("past_value", past_value, *past_key.shape[:3], v.shape[3])
    xp = namespace(k)
    return xp.concatenate([past_key, k], axis=2), xp.concatenate([past_value, v], axis=2)


def _valid_keys(lengths: Array, keys: Array) -> Array:
    """[batch, keys], on the host."""
    require_shape("nonpad_kv_seqlen", lengths, len(keys))
    require_below("nonpad_kv_seqlen", lengths, keys.shape[2] + 1)
    return np.arange(keys.shape[2]) < lengths[:, None]


def _with_mask(scores: Array, mask: Array, *, may_be_short: bool) -> Array:
    """From opset 24, the keys past the end of a short mask are masked. A mask of one column broadcasts."""
    xp, boolean = namespace(scores), mask.dtype == dtypes.BOOL
    mask = mask if boolean else mask.astype(scores.dtype, copy=False)
    if may_be_short and mask.ndim and mask.shape[-1] != 1 and (missing := scores.shape[3] - mask.shape[-1]) > 0:
        rest = xp.full((*mask.shape[:-1], missing), False if boolean else -math.inf, mask.dtype)
        mask = xp.concatenate([mask, rest], axis=-1)
    require_broadcast("attn_mask", mask, scores.shape)
    return xp.where(mask, scores, -math.inf) if boolean else scores + mask


def _within_window(scores: Array, offsets: Array, left: int, right: int) -> Array:
    """Mask the keys more than `left` before or `right` after each query. A bound of -1 is none."""
    if left < 0 and right < 0:
        return scores
    xp = namespace(scores)
    queries = xp.asarray(offsets)[:, None, None, None] + xp.arange(scores.shape[2])[:, None]
    ahead = xp.arange(scores.shape[3]) - queries
    return xp.where(((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0)), scores, -math.inf)


@op("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None,
    softmax_precision: int | None,
    score_mod: Subgraph | None = None,
    prob_mod: Subgraph | None = None,
    double: bool = False,
) -> Array:
    check_heads(q, k, v)
    precision = q.dtype if softmax_precision is None else float_type("softmax_precision", softmax_precision)
    precision = dtypes.FLOAT64 if double else precision

    def modified(name: str, modifier: Subgraph | None, x: Array) -> Array:
        x = x.astype(precision, copy=False)
        if modifier is not None:
            results = modifier(x)
            fits = len(results) == 1 and getattr(results[0], "shape", None) == x.shape
            require(fits, f"{name} must give one tensor like {describe(x)}, not {', '.join(map(describe, results))}.")
            x = results[0]
        return x.astype(dtypes.FLOAT64 if dtypes.FLOAT64 in (precision, q.dtype) else dtypes.FLOAT32, copy=False)

    scores = modified("score_mod", score_mod, attention_scores(q, k, scale))
    return grouped_product(modified("prob_mod", prob_mod, masked_softmax(scores)), v)


@op("RotaryEmbedding")
def rotary_embedding(
    x: Array,
    cos_cache: Array,
    sin_cache: Array,
    position_ids: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = split_heads("X", x, num_heads if x.ndim == 3 else None)
    batch, _, length, size = heads.shape
    width = rotary_embedding_dim or size
    require(0 <= width <= size and width % 2 == 0, f"it must rotate an even part of the head size {size}, not {width}.")
    half = width // 2
    require_shape("sin_cache", sin_cache, *cos_cache.shape)
    if position_ids is not None:
        require_shape("with position_ids, cos_cache", cos_cache, "positions", half)
        require_shape("position_ids", position_ids, "batch", length)
        require_below("position_ids", position_ids, len(cos_cache))
        cos_cache, sin_cache = cos_cache[position_ids], sin_cache[position_ids]
    require_shape("cos_cache", cos_cache, "batch", length, half)
    require(len(cos_cache) in (1, batch), f"the positions have a batch of {len(cos_cache)}, but X has {batch}.")
    real, imaginary = (slice(0, width, 2), slice(1, width, 2)) if interleaved else (slice(half), slice(half, width))
    cos, sin, y = cos_cache[:, None], sin_cache[:, None], heads.copy(order="K")
    y[..., real] = cos * heads[..., real] - sin * heads[..., imaginary]
    y[..., imaginary] = sin * heads[..., real] + cos * heads[..., imaginary]
    return merge_heads(y) if x.ndim == 3 else y
