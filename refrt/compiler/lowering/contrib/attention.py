"""onnxruntime's Attention, MultiHeadAttention and RotaryEmbedding."""

from collections.abc import Sequence

from refrt.compiler.ir.assembly import concatenate
from refrt.compiler.ir.sizes import Dim, pinned, product
from refrt.compiler.ir.tensors import Number, Tensor, need, required, scalar_of, where
from refrt.compiler.lowering.attention import Scores, appended, merge_heads, over_heads, rotate, split_heads
from refrt.compiler.lowering.contrib.common import biased, lowers_contrib, only_plain, split_parts
from refrt.compiler.lowering.indexing import positions
from refrt.compiler.lowering.products import multiply
from refrt.compiler.lowering.table import Site
from refrt.values.dtypes import FLOAT32, INT64


def rotate_by_position(heads: Tensor, ids: Tensor, cos: Tensor, sin: Tensor, width: Dim, interleaved: int) -> Tensor:
    """An `ids` of one element gives the first position. The caches may be wider than needed."""
    need(cos.rank == 2 and cos.shape == sin.shape and width <= 2 * cos.shape[1], "the caches do not fit")
    if ids.rank < 2:
        need(product(ids.shape) == 1 and ids.dtype.kind == "i", "position_ids has the wrong form")
        ids = ids.reshape([1, 1]).cast(INT64) + positions(heads.shape[2], 0, 1)
    width = width or 2 * cos.shape[1]
    return rotate(heads, cos.slice(1, 0, width // 2), sin.slice(1, 0, width // 2), ids, width, interleaved)


@lowers_contrib("RotaryEmbedding", widen=False)
def rotary_embedding(
    x: Tensor,
    ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: int,
    is_packed_batching: int,
    num_heads: int,
    rotary_embedding_dim: int,
    scale: float,
) -> Tensor:
    need(scale in (0, 1) and is_packed_batching in (0, 1), "an attribute is wrong")
    if x.rank == 3 and not num_heads:
        need(not rotary_embedding_dim, "num_heads is missing")
        num_heads = pinned(x.shape[2] // (2 * cos.shape[-1]))
    return over_heads(
        x, num_heads, lambda heads: rotate_by_position(heads, ids, cos, sin, rotary_embedding_dim, interleaved)
    )


def _visible(mask: Tensor, scores: Scores) -> Tensor:
    """Any of the forms of a padding mask, as booleans."""
    batch, _, length, total = scores.shape
    if mask.rank == 1:
        need(mask.shape[0] in (batch, 2 * batch, 3 * batch + 2) and mask.dtype.kind == "i", "the mask fits no form")
        keys, edges = positions(total, 3, 4), mask.reshape([*mask.shape, 1, 1, 1])
        before_end = keys < edges.slice(0, 0, batch).cast(INT64)
        if mask.shape[0] != 2 * batch:
            return before_end
        return before_end.apply("and", (keys < edges.slice(0, batch, batch).cast(INT64)).apply("not"))
    if mask.rank == 4:
        need(mask.shape[1] == 1 and min(mask.shape[2:]) >= total >= length, "the mask fits no form")
        return mask.slice(2, total - length, length).slice(3, 0, total) > 0
    need(mask.rank in (2, 3), "the mask fits no form")
    return mask.reshape([mask.shape[0], *[1] * (4 - mask.rank), *mask.shape[1:]]) > 0


def _mask(
    scores: Scores, bias: Tensor | None, mask: Tensor | None, mask_value: float, causal_from: "Dim | None"
) -> None:
    if bias is not None:
        need(bias.is_float, "attention_bias holds no floats")
        scores.add(bias)
    if mask is not None:
        scores.add(where(_visible(mask, scores), Number(0, FLOAT32), mask_value))
    if causal_from is not None:
        scores.keep_window(scalar_of(causal_from), -1, 0)


def _unstacked(x: Tensor, axis: int, count: int) -> list[Tensor]:
    return [part.reshape([*x.shape[:axis], *x.shape[axis + 1 :]]) for part in split_parts(x, axis, [1] * count)]


@lowers_contrib("Attention", declines=only_plain(6, do_rotary=0, past_present_share_buffer=0))
def attention(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *absent: None,
    num_heads: int,
    do_rotary: int,
    mask_filter_value: float,
    past_present_share_buffer: int,
    qkv_hidden_sizes: Sequence[int] | None,
    rotary_embedding_dim: int,
    scale: float,
    unidirectional: int,
    site: Site,
) -> tuple[Tensor, ...]:
    """`rotary_embedding_dim` concerns only `do_rotary`, which is declined."""
    need(x.rank == 3 and weights.rank == 2 and weights.dtype == x.dtype, "the input and the weights do not fit")
    projected = biased(multiply(x, weights, site), bias)
    sizes = qkv_hidden_sizes or [pinned(weights.shape[1]) // 3] * 3
    q, k, v = (split_heads(part, num_heads) for part in split_parts(projected, 2, sizes))
    if past is not None:
        k, v = map(appended, _unstacked(past, 0, 2), (k, v))
    scores = Scores(q, k, scale or None, site)
    _mask(scores, attention_bias, mask, mask_filter_value, k.shape[2] - q.shape[2] if unidirectional else None)
    scores.softmax()
    y = merge_heads(scores.mix(v))
    return (y,) if len(site.node.outputs) == 1 else (y, concatenate([t.reshape([1, *t.shape]) for t in (k, v)], 0))


def _projections(query: Tensor, key: Tensor | None, value: Tensor | None, heads: int) -> list[Tensor]:
    """Q, K and V as [batch, heads, sequence, head size], from any of the packings."""

    def unpacked(x: Tensor, count: int) -> list[Tensor]:
        return [split_heads(part.transpose([0, 2, 1, 3]), heads) for part in _unstacked(x, 3, count)]

    if query.rank == 5:
        return unpacked(query, 3)
    if key is not None and key.rank == 5:
        return [split_heads(query, heads), *unpacked(key, 2)]
    return [split_heads(x, heads) for x in (query, required(key, "key"), required(value, "value"))]


@lowers_contrib("MultiHeadAttention", widen=False, declines=only_plain(8))
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    *absent: None,
    num_heads: int,
    mask_filter_value: float,
    scale: float,
    unidirectional: int,
    site: Site,
) -> tuple[Tensor, ...]:
    need(all(x is None or x.dtype == query.dtype for x in (key, value, bias)), "the types differ")
    parts = _projections(query, key, value, num_heads)
    need((past_key is None) == (past_value is None) and parts[1].shape[2] == parts[2].shape[2], "the inputs differ")
    if bias is not None:
        need(bias.rank == 1, "the bias is no vector")
        shares = split_parts(bias.cast(FLOAT32), 0, [num_heads * part.shape[3] for part in parts])
        is_cached = key is not None and key.rank == 4  # Such keys and values hold their bias already.
        for index in range(1 if is_cached else 3):
            share = shares[index].reshape([num_heads, 1, parts[index].shape[3]])
            parts[index] = (parts[index].cast(FLOAT32) + share).cast(query.dtype)
    q, k, v = parts
    keys, values = appended(past_key, k), appended(past_value, v)
    scores, start = Scores(q, keys, scale or None, site), keys.shape[2] - k.shape[2]
    # A lone query sees every key. Where it brings just one, the causal mask hides none either.
    causal = unidirectional and (q.shape[2] == k.shape[2] or q.shape[2] > 1)
    _mask(scores, attention_bias, mask, mask_filter_value, start if causal else None)
    masked = scores.tensor
    scores.softmax()
    return merge_heads(scores.mix(values)), keys, values, masked
