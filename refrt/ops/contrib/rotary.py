"""onnxruntime's rotary position embeddings. The standard operator orders its inputs otherwise."""

from collections.abc import Sequence

import numpy as np

from refrt.errors import InvalidModelError
from refrt.ops import attention as standard
from refrt.ops.checks import one_of, require
from refrt.ops.contrib.common import contrib_op, like_first_input, require_floats, supported
from refrt.ops.data_checks import require_below
from refrt.ops.operands import require_rank, require_shape
from refrt.values.arrays import Array, namespace

_STREAMS = 3
"""A token of a multimodal model has a position in time, in height and in width."""


@contrib_op("RotaryEmbedding", types=["x"], shapes=like_first_input)
def rotary_embedding(
    x: Array,
    position_ids: Array,
    cos_cache: Array,
    sin_cache: Array,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    """A `position_ids` of one element gives the first position. Packed batches need nothing more than their ids."""
    _check_options(is_packed_batching, scale)
    cos, sin = _caches(x, cos_cache, sin_cache, rotary_embedding_dim)
    if position_ids.ndim < 2:
        require(position_ids.size == 1, "position_ids must have shape [1] or [batch, sequence].")
        position_ids = position_ids.reshape(1, 1) + namespace(x).arange(x.shape[-2])
    return _rotated(x, cos, sin, position_ids, interleaved, num_heads, rotary_embedding_dim)


@contrib_op("MRotaryEmbedding", types=["x"], shapes=like_first_input)
def multimodal_rotary_embedding(
    x: Array,
    position_ids: Array,
    cos_cache: Array,
    sin_cache: Array,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Array:
    """Each frequency turns by one of a token's three positions."""
    _check_options(is_packed_batching, scale)
    xp, (cos, sin) = namespace(x), _caches(x, cos_cache, sin_cache, rotary_embedding_dim)
    require_shape("position_ids", position_ids, _STREAMS, "batch", "sequence")
    require_below("position_ids", position_ids, len(cos))
    streams = _streams(mrope_section, one_of("mrope_layout", mrope_layout, (0, 1)), cos.shape[1])
    rows, columns = xp.moveaxis(position_ids, 0, -1)[..., xp.asarray(streams)], xp.arange(len(streams))
    return _rotated(x, cos[rows, columns], sin[rows, columns], None, interleaved, num_heads, rotary_embedding_dim)


def _streams(sections: Sequence[int], take_turns: int, frequencies: int) -> Array:
    """The position that each frequency follows. Where they take turns, time gets the turns that others leave."""
    if len(sections) != _STREAMS or min(sections) < 0 or sum(sections) != frequencies:
        raise InvalidModelError(f"mrope_section must share {frequencies} frequencies among {_STREAMS} positions.")
    if not take_turns:
        return np.repeat(np.arange(_STREAMS), sections)
    rounds, streams = np.divmod(np.arange(frequencies), _STREAMS)
    return np.where(rounds < np.take(sections, streams), streams, 0)


def _check_options(is_packed_batching: int, scale: float) -> None:
    one_of("is_packed_batching", is_packed_batching, (0, 1))
    supported("scale", scale, (0.0, 1.0))


def _caches(x: Array, cos: Array, sin: Array, width: int) -> tuple[Array, Array]:
    """The columns of the caches that rotate `width` elements, or all for a width of 0."""
    require_floats(input=x, cos_cache=cos, sin_cache=sin)
    require_rank("input", x, 3)
    require_shape("cos_cache", cos, "positions", "half the rotated size")
    require_shape("sin_cache", sin, *cos.shape)
    return (cos[:, : width // 2], sin[:, : width // 2]) if width else (cos, sin)


def _rotated(x: Array, cos: Array, sin: Array, ids: Array | None, interleaved: int, heads: int, width: int) -> Array:
    if x.ndim == 3 and not heads and width:
        raise InvalidModelError("with rotary_embedding_dim, num_heads must be set too.")
    width = width or 2 * cos.shape[-1]
    heads = heads or x.shape[2] // max(width, 1)
    return standard.rotary_embedding(
        x, cos, sin, ids, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=width
    )
