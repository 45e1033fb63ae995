"""GroupQueryAttention, which keeps its own cache of keys and values."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from refrt.compiler.ir.assembly import pad_axis
from refrt.compiler.ir.sizes import Dim, Shape, larger, product
from refrt.compiler.ir.tensors import Constant, Number, Take, Tensor, need, required, scalar_of, where
from refrt.compiler.lowering.attention import Scores, appended, merge_heads, split_heads
from refrt.compiler.lowering.contrib.attention import rotate_by_position
from refrt.compiler.lowering.contrib.common import lowers_contrib, only_plain, split_parts, vector
from refrt.compiler.lowering.indexing import checked, positions
from refrt.compiler.lowering.normalization import standardize
from refrt.compiler.lowering.scatter import cache_update
from refrt.compiler.lowering.table import Attributes, Site
from refrt.values.dtypes import FLOAT32, INT64, DType


class _Timeline:
    """Where the new positions of each batch entry go in the cache. `start` and `end` are [batch, 1, 1, 1]."""

    def __init__(self, last_keys: Tensor, batch: Dim, length: Dim, held: Dim, total: Dim) -> None:
        need(product(last_keys.shape) == batch and total >= length > 0, "seqlens_k does not fit")
        self._held, self._total, self._capacity = held, total, larger(held, total)
        # A lone sequence has no padding, so its cache just grows.
        self.appends = held > 0 and held + length == total and batch == 1
        ends = last_keys.reshape([batch, 1, 1, 1]).cast(INT64) + 1
        self.end = checked(ends, total if self.appends else 1, min(total, held + length))
        self.start = (self.end - scalar_of(length)).apply("at_least", 0)

    def present(self, past: Tensor | None, new: Tensor) -> Tensor:
        batch, heads, length, size = new.shape
        need(past is None or (past.shape == (batch, heads, self._held, size) and past.dtype == new.dtype), "odd past")
        if self.appends:
            return appended(past, new)
        places = self.start + positions(length, 2, 4)
        room = self._room(past, (batch, heads, self._capacity, size), new.dtype)
        return cache_update(room, where(places < self.end, new, 0), 2, places)

    def _room(self, past: Tensor | None, shape: Shape, dtype: DType) -> Tensor:
        """The past at the present's capacity. A copy is zero from `start` on; the caller's own buffer is left alone."""
        if past is None or past.is_empty:
            return Number(0, dtype).broadcast_to(shape)
        if past.is_overwritable:
            return past if self._held >= self._total else pad_axis(past, 2, 0, self._total - self._held, 0, range(4))
        at = positions(self._capacity, 2, 4).broadcast_to(shape)
        kept = Take(past, {2: at.apply("at_most", scalar_of(self._held - 1))}, [0, 1, None, 3], shape)
        return where(at < self.start, kept, 0)


def _normalized(x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    weight = required(weight, "the weight of one norm")
    return (standardize(x.cast(FLOAT32), 3, epsilon, centre=False) * vector(weight, x)).cast(x.dtype)


_plain_cache = only_plain(
    16, k_quant_type="NONE", v_quant_type="NONE", kv_cache_bit_width=0, qk_output=0, sliding_window_cache=0
)


def _odd_cache(node: ir.Node, attributes: Attributes) -> str | None:
    return "its cache is quantized" if any(node.inputs[12:14]) else _plain_cache(node, attributes)


@lowers_contrib("GroupQueryAttention", sizes=["total_length"], widen=False, declines=_odd_cache)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_keys: Tensor,
    total_length: Sequence[Dim],
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    ids: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: None = None,
    v_scale: None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    *absent: None,
    num_heads: int,
    kv_num_heads: int,
    causal: int,
    do_rotary: int,
    k_norm_epsilon: float | None,
    k_quant_type: str,
    kv_cache_bit_width: int,
    local_window_size: int,
    q_norm_epsilon: float | None,
    qk_norm_epsilon: float,
    qk_output: int,
    rotary_interleaved: int,
    scale: float,
    sliding_window_cache: int,
    smooth_softmax: int,
    softcap: float,
    v_quant_type: str,
    site: Site,
) -> tuple[Tensor, ...]:
    need(query.rank == 3 and local_window_size != 0, "the query or the window is odd")
    if key is None or value is None:
        need(key is value, "the keys or the values are missing")
        q, k, v = split_parts(
            split_heads(query, num_heads + 2 * kv_num_heads), 1, [num_heads, kv_num_heads, kv_num_heads]
        )
    else:
        q, k, v = split_heads(query, num_heads), split_heads(key, kv_num_heads), split_heads(value, kv_num_heads)
    (batch, _, length, _), (total,) = q.shape, total_length
    need(k.shape[2] == v.shape[2] == length and (past_key is None) == (past_value is None), "the lengths differ")
    timeline = _Timeline(last_keys, batch, length, 0 if past_key is None else past_key.shape[2], total)
    if q_norm or k_norm:
        q = _normalized(q, q_norm, q_norm_epsilon or qk_norm_epsilon)
        k = _normalized(k, k_norm, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        cos, sin = required(cos, "cos_cache"), required(sin, "sin_cache")
        if ids is None:  # Padding repeats the last position, and so stays within the caches.
            ids = (timeline.start + positions(length, 3, 4)).apply("min", timeline.end - 1).reshape([batch, length])
        elif length == total:  # A first prompt counts on from its first id.
            ids = ids.reshape([product(ids.shape)]).slice(0, 0, 1)
        q, k = (rotate_by_position(heads, ids, cos, sin, 0, rotary_interleaved) for heads in (q, k))
    keys, values = timeline.present(past_key, k), timeline.present(past_value, v)
    scores = Scores(q, keys.slice(2, 0, total), scale or None, site)
    if softcap > 0:
        scores.cap(softcap)
    if bias is not None:
        need(bias.shape[-1] >= total, "attention_bias does not cover every key")
        scores.add(bias.slice(bias.rank - 1, 0, total))
    if not timeline.appends:
        scores.keep_first(timeline.end)
    elif not causal:  # It masks nothing, but has seqlens_k checked.
        scores.keep(positions(total, 3, 4) < timeline.end)
    if causal:
        scores.keep_window(timeline.start, max(local_window_size - 1, -1), 0)
    need(sinks is None or sinks.shape == (num_heads,), "it needs one sink for each head")
    scores.softmax(sinks or (Constant.of(np.zeros(num_heads, np.float32)) if smooth_softmax == 1 else None))
    return merge_heads(scores.mix(values.slice(2, 0, total))), keys, values
