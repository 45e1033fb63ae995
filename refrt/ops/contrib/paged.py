"""PagedAttention: the tokens of many requests lie along one axis, and their caches in pages of a shared pool."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from refrt.errors import InvalidModelError
from refrt.ops.attention import attention_scores, grouped_product, merge_heads
from refrt.ops.checks import ints, one_of, require
from refrt.ops.contrib.caches import CacheFormat
from refrt.ops.contrib.common import contrib_op, given, require_floats, require_integers, supported
from refrt.ops.contrib.group_query import softmax_with_sink, split_projections
from refrt.ops.contrib.rotary import rotary_embedding
from refrt.ops.data_checks import require_below, require_within
from refrt.ops.normalization import rms_normalization
from refrt.ops.operands import require_shape
from refrt.values.arrays import Array

_CACHE_TYPES = ("", "float16", "bfloat16", "int8", "float8e4m3fn", "int4")


class _Pool:
    """A copy of one cache, [pages, page size, heads, head size], whose places are numbered through all pages."""

    def __init__(self, name: str, cache: Array, form: CacheFormat, new: Array, slots: Array) -> None:
        self._form, self._like = form, new
        stored = form.stored(new)[0].swapaxes(0, 1)
        require_shape(name, cache, "pages", "page size", *stored.shape[1:])
        self.cache = cache.copy()
        self._places = self.cache.reshape(cache.shape[0] * cache.shape[1], *cache.shape[2:])
        require_within(slots, -1, len(self._places) - 1, "the slot")
        self._places[slots[slots >= 0]] = stored[slots >= 0]

    def read(self, slots: Array) -> Array:
        return self._form.restored(self._places[slots].swapaxes(0, 1)[None], self._like)


@contrib_op("PagedAttention", types=["query", "key_cache", "value_cache"], device=False)
@dataclass(kw_only=True)
class PagedAttention:
    num_heads: int
    kv_num_heads: int
    do_rotary: int = 0
    is_causal: int = 1
    k_cache_dtype: str = ""
    k_quant_type: str = "NONE"
    kv_cache_layout: str = "SEPARATE"
    local_window_size: int = -1
    qk_norm_epsilon: float = 1e-6
    rotary_interleaved: int = 0
    rotary_offset: int = 0
    scale: float = 0.0
    softcap: float = 0.0
    v_cache_dtype: str = ""
    v_head_size: int = 0
    v_quant_type: str = "NONE"

    def __post_init__(self) -> None:
        supported("k_cache_dtype", self.k_cache_dtype, _CACHE_TYPES)
        supported("v_cache_dtype", self.v_cache_dtype, _CACHE_TYPES)
        self._is_latent = one_of("kv_cache_layout", self.kv_cache_layout, ("SEPARATE", "LATENT")) == "LATENT"
        if self.v_head_size and not (self._is_latent and self.v_head_size > 0):
            raise InvalidModelError("v_head_size must be positive, and needs the kv_cache_layout LATENT.")

    def __call__(
        self,
        query: Array,
        key: Array | None = None,
        value: Array | None = None,
        key_cache: Array | None = None,
        value_cache: Array | None = None,
        cumulative_sequence_length: Array | None = None,
        past_seqlens: Array | None = None,
        block_table: Array | None = None,
        cos_cache: Array | None = None,
        sin_cache: Array | None = None,
        slot_mapping: Array | None = None,
        head_sink: Array | None = None,
        q_norm_weight: Array | None = None,
        k_norm_weight: Array | None = None,
        k_scale: Array | None = None,
        v_scale: Array | None = None,
        attention_metadata: Array | None = None,
    ) -> tuple[Array, ...]:
        """`attention_metadata` holds bounds with which a GPU sizes its work. They change no result."""
        require_floats(query=query, key=key, value=value, head_sink=head_sink)
        require_integers(slot_mapping=slot_mapping, attention_metadata=attention_metadata)
        require_shape("query", query, "tokens", "width")
        require_shape("slot_mapping", slot_mapping, len(query))
        require_shape("head_sink", head_sink, self.num_heads)
        key_cache = given("key_cache", key_cache)
        require_shape("key_cache", key_cache, "pages", "page size", "heads", "head size")
        requests = _requests(cumulative_sequence_length, past_seqlens, block_table, len(query), key_cache)
        q, k, v = self._split(query, key, value, value_cache)
        if q_norm_weight is not None or k_norm_weight is not None:
            q = rms_normalization(q, given("q_norm_weight", q_norm_weight), epsilon=self.qk_norm_epsilon)
            k = rms_normalization(k, given("k_norm_weight", k_norm_weight), epsilon=self.qk_norm_epsilon)
        if self.do_rotary:
            positions = np.concatenate([request.positions for request in requests])[None]
            caches = given("cos_cache", cos_cache), given("sin_cache", sin_cache)
            q, k = (self._rotated(heads, positions, *caches) for heads in (q, k))
        if slot_mapping is None:
            slot_mapping = np.concatenate([request.slots[request.positions] for request in requests])

        def pool(letter: str, quant_type: str, logical: str, cache: Array, scale: Array | None, new: Array) -> _Pool:
            form = CacheFormat.of(letter, quant_type, cache.dtype, scale, new)
            require(
                (form.bits == 4) == (logical == "int4"),
                f'a uint8 cache and the {letter}_cache_dtype "int4" go together.',
            )
            return _Pool(f"the cache of {letter.upper()}", cache, form, new, slot_mapping)

        pools = [pool("k", self.k_quant_type, self.k_cache_dtype, key_cache, k_scale, k)]
        if not self._is_latent:
            pools.append(
                pool("v", self.v_quant_type, self.v_cache_dtype, given("value_cache", value_cache), v_scale, v)
            )
        ys = [self._attend(q[:, :, request.tokens], request, pools, head_sink) for request in requests]
        return merge_heads(np.concatenate(ys, axis=2))[0], *(pool.cache for pool in pools)

    def _split(
        self, query: Array, key: Array | None, value: Array | None, value_cache: Array | None
    ) -> tuple[Array, Array, Array]:
        """Q, K and V as [1, heads, tokens, head size]."""
        if not self._is_latent:
            key, value = (None if x is None else x[None] for x in (key, value))
            return split_projections(query[None], key, value, self.num_heads, self.kv_num_heads)
        require(value is None and value_cache is None, "a latent cache takes its values from the keys.")
        k = given("key", key)[None]
        return split_projections(query[None], k, k, self.num_heads, self.kv_num_heads)

    def _rotated(self, heads: Array, positions: Array, cos: Array, sin: Array) -> Array:
        kept, turned = np.split(heads, [self.rotary_offset], axis=3)
        require_shape("cos_cache", cos, "positions", "frequencies")
        turned = rotary_embedding(
            turned, positions, cos, sin, interleaved=self.rotary_interleaved, rotary_embedding_dim=2 * cos.shape[1]
        )
        return np.concatenate([kept, turned], axis=3)

    def _attend(self, q: Array, request: "_Request", pools: list[_Pool], sink: Array | None) -> Array:
        mapped = np.flatnonzero(request.slots >= 0)
        keys = pools[0].read(request.slots[mapped])
        values = keys[..., : self.v_head_size or None] if self._is_latent else pools[1].read(request.slots[mapped])
        scores = attention_scores(q, keys, self.scale or None)
        if self.softcap > 0:
            scores = self.softcap * np.tanh(scores / self.softcap)
        age = request.positions[:, None] - mapped
        visible = (age >= (0 if self.is_causal else -math.inf)) & (
            age < (self.local_window_size if self.local_window_size > 0 else math.inf)
        )
        return grouped_product(softmax_with_sink(np.where(visible, scores, -math.inf), sink), values)


@dataclass(frozen=True)
class _Request:
    tokens: slice
    positions: Array
    """Of the new tokens."""
    slots: Array
    """For each position so far its place in the pool, or -1 if it has no page."""


def _requests(
    bounds: Array | None, past: Array | None, table: Array | None, tokens: int, cache: Array
) -> list[_Request]:
    bounds, past = given("cumulative_sequence_length", bounds), given("past_seqlens", past)
    table, (pages, size) = given("block_table", table), cache.shape[:2]
    require_integers(cumulative_sequence_length=bounds, past_seqlens=past, block_table=table)
    require_shape("block_table", table, "requests", "pages")
    require_shape("past_seqlens", past, len(table))
    require_shape("cumulative_sequence_length", bounds, len(table) + 1)
    rises = len(table) and (bounds[0], bounds[-1]) == (0, tokens) and (bounds[:-1] <= bounds[1:]).all()
    require(rises, f"the cumulative sequence lengths must rise from 0 to the number of tokens, which is {tokens}.")
    require_below("past_seqlens", past, table.shape[1] * size + 1)
    requests = []
    for (start, stop), held, own in zip(itertools.pairwise(ints(bounds)), ints(past), table, strict=True):
        require(held + stop - start <= len(own) * size, "block_table has too few pages for a request.")
        positions = np.arange(held + stop - start)
        page = own[positions // max(size, 1)].astype(np.int64)
        require_within(page, -1, pages - 1, "the page")
        slots = np.where(page < 0, -1, page * size + positions % max(size, 1))
        requests.append(_Request(slice(start, stop), positions[held:], slots))
    return requests
