"""Attention and rotary embedding, spelled so that each becomes one kernel."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from refrt.compiler.ir.anchors import Band, Truncated, ValueProduct
from refrt.compiler.ir.assembly import concatenate, pad_axis
from refrt.compiler.ir.sizes import Dim, Shape, pinned, same
from refrt.compiler.ir.tensors import Constant, Moved, Tensor, need, scalar_of, where
from refrt.compiler.ir.views import View, dense_strides
from refrt.compiler.lowering.indexing import checked, positions, rows_of
from refrt.compiler.lowering.products import multiply, swap_last_axes
from refrt.compiler.lowering.table import FLOATS, Attributes, Site, lowers
from refrt.model import graphs
from refrt.values.dtypes import BOOL, FLOAT32

_HEADS_WITHIN_POSITIONS = (0, 3, 1, 2, 4)


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """[batch, heads, sequence, head size], from that or from [batch, sequence, heads * head size]."""
    if x.rank == 4:
        need(not heads or x.shape[1] == heads, "the number of heads differs from its attribute")
        return x
    heads = heads or 0
    need(x.rank == 3 and heads > 0 and x.shape[2] % heads == 0, "the heads do not fit")
    return x.reshape([*x.shape[:2], heads, x.shape[2] // heads]).transpose([0, 2, 1, 3])


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, length, size = x.shape
    return x.transpose([0, 2, 1, 3]).reshape([batch, length, heads * size])


def _before_merging(x: Tensor) -> Tensor | None:
    """The [batch, groups, heads of each, sequence, head size] that `x` is a reshape of, if any.

    Exporters repeat shared keys and values by Expand and such a Reshape, which would copy the whole cache.
    """
    if not isinstance(x, Moved) or (source := x.inputs[0]).rank != 5:
        return None
    batch, groups, each, *rest = source.shape
    merged = x.move(View(None, x.dtype, source.shape, dense_strides(source.shape)))
    fits = all(map(same, x.shape, (batch, groups * each, *rest)))
    return source if fits and merged is not None and merged.is_contiguous else None


class Scores:
    """The scaled products of queries and keys, which each method changes in turn.

    They are held as [batch, key heads, query heads of each, queries, keys], so that shared keys are only broadcast.
    Operands broadcast to the usual `shape`, which has all query heads on one axis. Only `softmax` may follow
    `keep_first` and `keep_window`, since `mix` relies on what they have masked.
    """

    def __init__(self, q: Tensor, k: Tensor, scale: float | None, site: Site) -> None:
        need(q.rank == k.rank == 4 and not q.is_empty and not k.is_empty, "the queries or keys do not fit")
        need(q.shape[0] == k.shape[0] and q.shape[1] % k.shape[1] == 0, "the queries and keys do not fit")
        self.shape, self._key_heads = (*q.shape[:3], k.shape[2]), k.shape[1]
        groups = (_before_merging(k) or k).shape[1] if q.shape[1] == k.shape[1] else k.shape[1]
        self._site = site
        self._groups = groups, q.shape[1] // groups
        factor = 1 / math.sqrt(pinned(q.shape[3])) if scale is None else scale
        keys = swap_last_axes(self._shared(k)).cast(FLOAT32)
        self._values = multiply(self._grouped(q.cast(FLOAT32)) * factor, keys, site)
        self._band: Band | None = None
        self._counts: Tensor | None = None

    def _grouped(self, x: Tensor) -> Tensor:
        return x.moved((x.shape[0], *self._groups, *x.shape[2:]), lambda view: view.split(1, *self._groups))

    def _shared(self, x: Tensor) -> Tensor:
        if x.shape[1] != self._groups[0]:
            repeated = _before_merging(x)
            return repeated if repeated and repeated.shape[1:3] == self._groups else self._grouped(x)
        return x.moved((*x.shape[:2], 1, *x.shape[2:]), lambda view: view.with_unit_axis(2))

    def _operand(self, x: Tensor) -> Tensor:
        return self._grouped(x.broadcast_to(self.shape))

    @property
    def tensor(self) -> Tensor:
        return self._values.reshape(self.shape)

    def cap(self, limit: float) -> None:
        self._values = (self._values / limit).apply("tanh") * limit

    def add(self, bias: Tensor) -> None:
        self._values = self._values + self._operand(bias).cast(FLOAT32)

    def keep(self, visible: Tensor) -> None:
        self._values = where(self._operand(visible), self._values, -math.inf)

    def keep_first(self, counts: Tensor) -> None:
        """Mask the keys from `counts`, [batch, 1, 1, 1], on. Their values are not read, so they may be NaN."""
        self.keep(positions(self.shape[3], 3, 4) < counts)
        self._counts = counts.reshape([*counts.shape, 1])

    def keep_window(self, first_query: Tensor, left: int, right: int) -> None:
        """Mask the keys more than `left` before or `right` after each query. A bound of -1 is none."""
        ahead = positions(self.shape[3], 3, 4) - positions(self.shape[2], 2, 4) - first_query
        bounds = [ahead > -left - 1] * (left >= 0) + [ahead.apply("less_equal", right, dtype=BOOL)] * (right >= 0)
        if bounds:
            self.keep(bounds[0] if len(bounds) == 1 else bounds[0].apply("and", bounds[1]))
            self._band = Band(first_query.reshape([*first_query.shape, 1]), left, right)

    def softmax(self, sinks: Tensor | None = None) -> None:
        """A row of nothing but -inf gives zeros. Each head's sink takes its share, and has no value to give for it."""
        peak = self._values.reduce("peak", [4])
        sink = sinks and sinks.cast(FLOAT32).reshape([*self._groups, 1, 1])
        peak = peak if sink is None else peak.apply("max", sink)
        peak = where(peak.equals(-math.inf), 0, peak)
        e = (self._values - peak).apply("exp")
        total = e.reduce("sum", [4])
        total = total if sink is None else total + (sink - peak).apply("exp")
        self._values = e * (1 / where(total.equals(0), 1, total))

    def mix(self, v: Tensor) -> Tensor:
        """[batch, heads, queries, head size], laid out so that merging the heads moves nothing."""
        need(v.shape[:3] == (self.shape[0], self._key_heads, self.shape[3]), "the values do not fit the keys")
        values = self._shared(v).cast(FLOAT32)
        if self._counts is not None:
            values = Truncated(values, positions(self.shape[3], 3, 5), self._counts)
        mixed = self._site.backend.expand(ValueProduct(self._values, values, _HEADS_WITHIN_POSITIONS, self._band))
        return mixed.reshape([*self.shape[:3], v.shape[3]])


def appended(past: Tensor | None, new: Tensor) -> Tensor:
    """A cache with new positions at its end. In a caller's buffer that holds `past`, only these are written."""
    if past is None:
        return new
    need(past.rank == 4 and past.dtype == new.dtype, "the past does not fit")
    return concatenate([past, new], 2)


def _with_mask(scores: Scores, mask: Tensor, may_be_short: bool) -> None:
    mask = mask if mask.dtype == BOOL else mask.cast(FLOAT32)
    if may_be_short and mask.rank and mask.shape[-1] < scores.shape[3] and mask.shape[-1] != 1:
        mask = pad_axis(mask, -1, 0, scores.shape[3] - mask.shape[-1], 0 if mask.dtype == BOOL else -math.inf)
    (scores.keep if mask.dtype == BOOL else scores.add)(mask)


def _other_precision(node: ir.Node, attributes: Attributes) -> str | None:
    plain = attributes["softmax_precision"] in (None, 1) and graphs.dtype_of(node.inputs[2]) in FLOATS
    return None if plain else "it does not compute in float32"


@lowers("Attention", widen=False, declines=_other_precision)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    key_counts: Tensor | None = None,
    *,
    is_causal: int,
    kv_num_heads: int | None,
    q_num_heads: int | None,
    qk_matmul_output_mode: int,
    scale: float | None,
    softcap: float,
    softmax_precision: int | None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    site: Site,
) -> tuple[Tensor, ...]:
    need(q.rank == k.rank == v.rank and (past_key is None) == (past_value is None), "the inputs do not fit")
    need(qk_matmul_output_mode in range(4) and min(left_window_size, right_window_size) >= -1, "an attribute is wrong")
    k, v = split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    need(k.shape[:3] == v.shape[:3], "the values do not fit the keys")
    keys, values = appended(past_key, k), appended(past_value, v)
    scores = Scores(split_heads(q, q_num_heads), keys, scale, site)
    batch, _, length, total = scores.shape
    first_query = scalar_of(total - k.shape[2])
    stages = [scores.tensor]
    if softcap:
        scores.cap(softcap)
    stages.append(scores.tensor)
    if mask is not None:
        _with_mask(scores, mask, may_be_short=site.version >= 24)
    if key_counts is not None:
        need(past_key is None and key_counts.shape == (batch,), "nonpad_kv_seqlen does not fit")
        counts = checked(key_counts, 0, total).reshape([batch, 1, 1, 1])
        scores.keep_first(counts)
        first_query = counts - scalar_of(length)
    scores.keep_window(first_query, left_window_size, 0 if is_causal else right_window_size)
    stages.append(scores.tensor)
    scores.softmax()
    y = scores.mix(values)
    return merge_heads(y) if q.rank == 3 else y, keys, values, [*stages, scores.tensor][qk_matmul_output_mode]


def rotate(heads: Tensor, cos: Tensor, sin: Tensor, ids: Tensor | None, width: Dim, interleaved: int) -> Tensor:
    """Turn the pairs in the first `width` elements of each head.

    `ids`, [batch, sequence], picks rows of `cos` and `sin`. Without it, they have those two axes themselves.
    """
    batch, _, length, size = heads.shape
    need(0 < width <= size and width % 2 == 0, "it must rotate an even part of each head")
    need(cos.shape == sin.shape and cos.rank == (3 if ids is None else 2), "the caches do not fit")
    rows, half = (cos if ids is None else ids).shape, width // 2
    need(cos.shape[-1] == half and (ids is None or ids.rank == 2), "the caches do not fit")
    need(rows[1] == length and rows[0] in (batch, 1), "the positions do not fit")
    pair_axis, angle_axis = (4, 3) if interleaved else (3, 4)
    split = (half, 2) if interleaved else (2, half)
    shape: Shape = (*heads.shape[:3], *split)
    pairs = heads.slice(3, 0, width).moved(shape, lambda view: view.split(3, *split))

    def spread(table: Tensor) -> Tensor:
        if ids is None:
            return table.reshape([rows[0], 1, length, *((half, 1) if interleaved else (1, half))]).broadcast_to(shape)
        return rows_of(table, ids.reshape([rows[0], 1, length, 1, 1]), shape, angle_axis)

    signs = Constant.of(np.array([-1, 1], np.float32).reshape(2, *[1] * (4 - pair_axis)))
    own, other, cosines, sines = (
        tensor.cast(FLOAT32) for tensor in (pairs, pairs.slice(pair_axis, 1, 2, -1), spread(cos), spread(sin))
    )
    turned = (own * cosines + other * sines * signs).cast(heads.dtype).reshape([*heads.shape[:3], width])
    return turned if width == size else concatenate([turned, heads.slice(3, width, size - width)], 3)


def over_heads(x: Tensor, heads: int | None, function: Callable[[Tensor], Tensor]) -> Tensor:
    return merge_heads(function(split_heads(x, heads))) if x.rank == 3 else function(split_heads(x, None))


@lowers("RotaryEmbedding", widen=False)
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    ids: Tensor | None = None,
    *,
    interleaved: int,
    num_heads: int | None,
    rotary_embedding_dim: int,
) -> Tensor:
    return over_heads(x, num_heads, lambda h: rotate(h, cos, sin, ids, rotary_embedding_dim or h.shape[3], interleaved))
