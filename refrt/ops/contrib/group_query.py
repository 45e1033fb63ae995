"""GroupQueryAttention: the attention of language models, whose batch entries each have a cache length of their own."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from refrt import limits
from refrt.errors import InvalidModelError
from refrt.ops.attention import attention_scores, check_heads, grouped_product, masked_softmax, merge_heads, split_heads
from refrt.ops.checks import one_of, require, require_positive, scalar
from refrt.ops.contrib.caches import QUANT_TYPES, CacheFormat
from refrt.ops.contrib.common import contrib_op, given, require_floats, require_integers
from refrt.ops.contrib.rotary import rotary_embedding
from refrt.ops.data_checks import require_below
from refrt.ops.normalization import rms_normalization
from refrt.ops.operands import require_broadcast, require_rank, require_shape
from refrt.ops.shape import checked_shape
from refrt.values.arrays import Array, namespace

_BEFORE_SOFTMAX = 1


class _Entry(NamedTuple):
    """The absolute positions that one batch entry covers."""

    first_query: int
    first_new_key: int
    end: int


@contrib_op(
    "GroupQueryAttention",
    types=["query", ("past_key", "query"), ("past_value", "query"), "query"],
    host=["seqlens_k", "total_sequence_length", "query_seqlens"],
)
class GroupQueryAttention:
    def __init__(
        self,
        *,
        num_heads: int,
        kv_num_heads: int,
        causal: int = 1,
        do_rotary: int = 0,
        k_norm_epsilon: float | None = None,
        k_quant_type: str = "NONE",
        kv_cache_bit_width: int = 0,
        local_window_size: int = -1,
        q_norm_epsilon: float | None = None,
        qk_norm_epsilon: float = 1e-6,
        qk_output: int = 0,
        rotary_interleaved: int = 0,
        scale: float = 0.0,
        sliding_window_cache: int = 0,
        smooth_softmax: int = -1,
        softcap: float = 0.0,
        v_quant_type: str = "NONE",
    ) -> None:
        self._k_quant_type = one_of("k_quant_type", k_quant_type, QUANT_TYPES)
        self._v_quant_type = one_of("v_quant_type", v_quant_type, QUANT_TYPES)
        self._bits = one_of("kv_cache_bit_width", kv_cache_bit_width, (0, 4, 8))
        if (sliding_window_cache and local_window_size < 1) or (not causal and local_window_size >= 0):
            raise InvalidModelError("sliding_window_cache needs a local_window_size, and that needs causal attention.")
        self._heads, self._kv_heads, self._scale, self._softcap = num_heads, kv_num_heads, scale or None, softcap
        self._causal, self._window, self._evicts = causal, local_window_size, sliding_window_cache
        self._rotates, self._interleaved = do_rotary, rotary_interleaved
        self._q_epsilon, self._k_epsilon = q_norm_epsilon or qk_norm_epsilon, k_norm_epsilon or qk_norm_epsilon
        self._smooth, self._qk_output = smooth_softmax == 1, one_of("qk_output", qk_output, range(3))

    def __call__(
        self,
        query: Array,
        key: Array | None = None,
        value: Array | None = None,
        past_key: Array | None = None,
        past_value: Array | None = None,
        seqlens_k: Array | None = None,
        total_sequence_length: Array | None = None,
        cos_cache: Array | None = None,
        sin_cache: Array | None = None,
        position_ids: Array | None = None,
        attention_bias: Array | None = None,
        head_sink: Array | None = None,
        k_scale: Array | None = None,
        v_scale: Array | None = None,
        q_norm_weight: Array | None = None,
        k_norm_weight: Array | None = None,
        query_seqlens: Array | None = None,
    ) -> tuple[Array, ...]:
        require_floats(query=query, key=key, value=value)
        q, k, v = split_projections(query, key, value, self._heads, self._kv_heads)
        batch, _, length, _ = q.shape
        total = scalar(given("total_sequence_length", total_sequence_length), "total_sequence_length")
        entries = _entries(given("seqlens_k", seqlens_k), query_seqlens, batch, length, k.shape[2], total)
        if q_norm_weight is not None or k_norm_weight is not None:
            q = rms_normalization(q, given("q_norm_weight", q_norm_weight), epsilon=self._q_epsilon)
            k = rms_normalization(k, given("k_norm_weight", k_norm_weight), epsilon=self._k_epsilon)
        if self._rotates:
            if position_ids is None:
                position_ids = namespace(q).asarray(_positions(entries, length))
            elif length == total and query_seqlens is None:  # A first prompt counts on from its first id.
                position_ids = position_ids.reshape(-1)[:1]
            caches = given("cos_cache", cos_cache), given("sin_cache", sin_cache)
            q = rotary_embedding(q, position_ids, *caches, interleaved=self._interleaved)
            k = rotary_embedding(k, position_ids, *caches, interleaved=self._interleaved) if k.shape[2] else k
        k_format = self._format("k", self._k_quant_type, past_key, k_scale, k)
        v_format = self._format("v", self._v_quant_type, past_value, v_scale, v)
        present_key, keys = self._update(past_key, k, k_format, entries, total)
        present_value, values = self._update(past_value, v, v_format, entries, total)
        y, qk = self._attend(q, keys, values, entries, total, attention_bias, head_sink)
        return (y, present_key, present_value, qk) if self._qk_output else (y, present_key, present_value)

    def _attend(
        self,
        q: Array,
        keys: list[Array],
        values: list[Array],
        entries: list[_Entry],
        total: int,
        bias: Array | None,
        sink: Array | None,
    ) -> tuple[Array, Array]:
        """The output, and the scores that `qk_output` asks for. Each entry has keys and values of its own length."""
        xp, rows = namespace(q), q.shape[:3]
        require_shape("head_sink", sink, self._heads)
        if sink is None and self._smooth:
            sink = xp.zeros(self._heads, q.dtype)
        if bias is not None:
            require_rank("attention_bias", bias, 1)
            require_broadcast("attention_bias", bias, (*rows, bias.shape[-1]))
            require(all(entry.end <= bias.shape[-1] for entry in entries), "attention_bias must cover every key.")
            bias = xp.broadcast_to(bias, (*rows, bias.shape[-1]))
        y = xp.empty((*rows, values[0].shape[3] if values else q.shape[3]), q.dtype)
        qk = xp.zeros(checked_shape((*rows, total if self._qk_output else 0), q.dtype), q.dtype)
        for b, entry in enumerate(entries):
            seen = slice(entry.end - keys[b].shape[2], entry.end)
            scores = self._scores(q[b : b + 1], keys[b], None if bias is None else bias[b, :, :, seen])
            visible = self._visible(entry, scores)
            weights = softmax_with_sink(xp.where(visible, scores, -math.inf), sink)
            y[b] = grouped_product(weights, values[b])[0]
            if self._qk_output:
                qk[b, :, :, seen] = (xp.where(visible, scores, 0) if self._qk_output == _BEFORE_SOFTMAX else weights)[0]
        return merge_heads(y), qk

    def _format(self, letter: str, quant_type: str, past: Array | None, scale: Array | None, new: Array) -> CacheFormat:
        require(past is not None or quant_type == "NONE", "a quantized cache needs a past state, which gives its type.")
        form = CacheFormat.of(letter, quant_type, (new if past is None else past).dtype, scale, new)
        require(
            not form.bits or self._bits in (0, form.bits),
            f"kv_cache_bit_width is {self._bits}, but a cache of this type holds levels of {form.bits} bits.",
        )
        return form

    def _update(
        self, past: Array | None, heads: Array, form: CacheFormat, entries: list[_Entry], total: int
    ) -> tuple[Array, list[Array]]:
        """The present cache, and for each entry the positions up to its end that can be attended to."""
        new = form.stored(heads)
        xp, past = namespace(new), new[:, :, :0] if past is None else past
        require_shape("the past state", past, *new.shape[:2], "sequence", new.shape[3])
        capacity = past.shape[2] if self._evicts else max(past.shape[2], total)
        require(not self._evicts or capacity >= self._window, f"the cache must hold a window of {self._window}.")
        shape = (*new.shape[:2], capacity, new.shape[3])
        limits.check_tensor_size(shape, new.itemsize)
        present, timelines = xp.zeros(shape, new.dtype), []
        for b, entry in enumerate(entries):
            held, kept = self._resident(entry.first_new_key, capacity), self._resident(entry.end, capacity)
            require(
                held <= past.shape[2], f"seqlens_k counts {held} past positions, but the cache has {past.shape[2]}."
            )
            parts = [past[b, :, :held], new[b, :, : entry.end - entry.first_new_key]]
            if self._evicts:
                timeline = xp.concatenate(parts, axis=1)
                present[b, :, :kept] = timeline[:, -kept:]
            else:
                timeline = present[b, :, :kept]
                timeline[:, :held], timeline[:, held:] = parts
            timelines.append(form.restored(timeline[None], heads))
        return present, timelines

    def _resident(self, count: int, capacity: int) -> int:
        """How many of `count` positions the cache holds. A window's cache frees all its slack at once."""
        if not self._evicts or count <= capacity:
            return count
        return capacity - (capacity - count) % (capacity - self._window + 1)

    def _scores(self, q: Array, keys: Array, bias: Array | None) -> Array:
        scores = attention_scores(q, keys, self._scale)
        if self._softcap > 0:
            scores = self._softcap * namespace(q).tanh(scores / self._softcap)
        return scores if bias is None else scores + bias

    def _visible(self, entry: _Entry, scores: Array) -> Array:
        xp, (length, count) = namespace(scores), scores.shape[2:]
        if not self._causal:
            return xp.ones((), bool)
        age = entry.first_query + xp.arange(length)[:, None] - xp.arange(entry.end - count, entry.end)
        return (age >= 0) & (age < self._window) if self._window >= 0 else age >= 0


@contrib_op("SparseAttention", types=["query"] * 3, device=False)
class SparseAttention:
    """GroupQueryAttention in which each head sees only the blocks of keys that its layout lists."""

    def __init__(
        self,
        *,
        num_heads: int,
        kv_num_heads: int,
        sparse_block_size: int,
        do_rotary: int = 0,
        rotary_interleaved: int = 0,
        scale: float = 0.0,
    ) -> None:
        require_positive("sparse_block_size", sparse_block_size)
        self._heads, self._block = num_heads, sparse_block_size
        self._attention = GroupQueryAttention(
            num_heads=num_heads,
            kv_num_heads=kv_num_heads,
            do_rotary=do_rotary,
            rotary_interleaved=rotary_interleaved,
            scale=scale,
        )

    def __call__(
        self,
        query: Array,
        key: Array | None = None,
        value: Array | None = None,
        past_key: Array | None = None,
        past_value: Array | None = None,
        block_row_indices: Array | None = None,
        block_col_indices: Array | None = None,
        total_sequence_length: Array | None = None,
        key_total_sequence_lengths: Array | None = None,
        cos_cache: Array | None = None,
        sin_cache: Array | None = None,
    ) -> tuple[Array, ...]:
        layouts = _layouts(given("block_row_indices", block_row_indices), given("block_col_indices", block_col_indices))
        total = scalar(given("total_sequence_length", total_sequence_length), "total_sequence_length")
        require(total <= layouts.shape[1] * self._block, f"the layouts do not cover {total} positions.")
        require_shape("query", query, "batch", "sequence", "width")
        batch, length, _ = query.shape
        last_keys = given("key_total_sequence_lengths", key_total_sequence_lengths) - 1
        positions = _positions(_entries(last_keys, None, batch, length, length, total), length).reshape(batch, length)
        checked_shape((batch, self._heads, length, total), query.dtype)
        own = np.arange(self._heads) % len(layouts)
        visible = layouts[
            own[:, None, None], positions[:, None, :, None] // self._block, np.arange(total) // self._block
        ]
        return self._attention(
            *(query, key, value, past_key, past_value, last_keys, total_sequence_length, cos_cache, sin_cache),
            attention_bias=np.where(visible, 0, -math.inf).astype(query.dtype),
        )


def _layouts(row_bounds: Array, columns: Array) -> Array:
    """[layouts, blocks of queries, blocks of keys], from compressed sparse rows."""
    require_integers(block_row_indices=row_bounds, block_col_indices=columns)
    require_shape("block_row_indices", row_bounds, "layouts", "blocks + 1")
    require_shape("block_col_indices", columns, len(row_bounds), "entries")
    require(row_bounds.size, "there must be a layout.")
    require_below("the block row index", row_bounds, columns.shape[1] + 1)
    blocks = row_bounds.shape[1] - 1
    layouts = np.zeros(checked_shape((len(columns), blocks, blocks), np.dtype(bool)), bool)
    for layout, bounds, listed in zip(layouts, row_bounds, columns, strict=True):
        for row, (start, end) in zip(layout, itertools.pairwise(bounds), strict=True):
            require_below("the block column index", listed[start:end], blocks)
            row[listed[start:end]] = True
    return layouts


def split_projections(
    query: Array, key: Array | None, value: Array | None, heads: int, kv_heads: int
) -> tuple[Array, Array, Array]:
    """Q, K and V as [batch, heads, sequence, head size]. Without `key` and `value`, `query` packs all three."""
    require_shape("query", query, "batch", "sequence", "width")
    if key is None and value is None:
        packed = split_heads("packed QKV", query, heads + 2 * kv_heads)
        q, k, v = namespace(query).split(packed, [heads, heads + kv_heads], axis=1)
    else:
        q = split_heads("query", query, heads)
        k = split_heads("key", given("key", key), kv_heads)
        v = split_heads("value", given("value", value), kv_heads)
    check_heads(q, k, v)
    return q, k, v


def softmax_with_sink(scores: Array, sink: Array | None) -> Array:
    """A head's sink takes its share of the probability, and has no value to give for it."""
    if sink is None:
        return masked_softmax(scores)
    xp = namespace(scores)
    extra = xp.broadcast_to(sink[:, None, None], (*scores.shape[:3], 1))
    return masked_softmax(xp.concatenate([scores, extra], axis=3))[..., :-1]


def _entries(
    seqlens_k: Array, query_seqlens: Array | None, batch: int, length: int, new_keys: int, total: int
) -> list[_Entry]:
    ends = seqlens_k.reshape(-1).astype(np.int64) + 1
    require(
        len(ends) == batch and ((ends >= 1) & (ends <= total)).all(),
        f"seqlens_k must hold {batch} numbers from 0 to total_sequence_length - 1, which is {total - 1}.",
    )
    most = np.minimum(ends, length)
    valid = most if query_seqlens is None else query_seqlens
    require(
        valid.shape == (batch,) and ((valid >= 0) & (valid <= most)).all(),
        "query_seqlens must hold a count for each batch entry, within its sequence.",
    )
    require(new_keys in (0, length), f"there must be as many new keys as queries, or none, but there are {new_keys}.")
    pairs = zip(ends.tolist(), valid.tolist(), strict=True)
    return [_Entry(end - count, end - min(count, new_keys), end) for end, count in pairs]


def _positions(entries: list[_Entry], length: int) -> Array:
    """Padding repeats the last position, and so stays within the rotary caches."""
    return np.array([np.minimum(entry.first_query + np.arange(length), entry.end - 1) for entry in entries])
