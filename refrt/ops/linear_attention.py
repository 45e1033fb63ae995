"""Linear attention: a recurrence over one matrix of state for each head."""

import math

from refrt import limits
from refrt.errors import InvalidModelError
from refrt.ops.attention import merge_heads, split_heads
from refrt.ops.checks import one_of, require, require_positive
from refrt.ops.operands import require_shape
from refrt.ops.registry import op
from refrt.ops.sums import accumulator
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace


@op("LinearAttention", widen=False)
def linear_attention(
    query: Array,
    key: Array,
    value: Array,
    past_state: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    *,
    chunk_size: int = 64,
    kv_num_heads: int,
    q_num_heads: int,
    scale: float = 0.0,
    update_rule: str = "gated_delta",
    v_num_heads: int = 0,
    output_count: int = 2,
) -> tuple[Array, ...]:
    """Tokens are taken one by one: by the spec, `chunk_size` is a hint that changes no result."""
    xp = namespace(query)
    require_positive("chunk_size", chunk_size)
    _check_rule(update_rule, decay, beta)
    heads = _state_heads(q_num_heads, kv_num_heads, v_num_heads)
    require_shape("query", query, "B", "T", "H_q * d_k")
    terms = max(query.shape[1], query.shape[2] // q_num_heads)
    wide = dtypes.FLOAT64 if query.dtype == dtypes.FLOAT64 else accumulator(dtypes.FLOAT32, terms)
    q = split_heads("query", query.astype(wide, copy=False), q_num_heads)
    batch, _, length, key_size = q.shape
    require_shape("key", key, batch, length, kv_num_heads * key_size)
    require_shape("value", value, batch, length, "H_v * d_v")
    v = split_heads("value", value.astype(wide, copy=False), heads)
    require(key_size and v.shape[3], "the heads of the keys and of the values must not be empty.")
    k = split_heads("key", key.astype(wide, copy=False), kv_num_heads).repeat(heads // kv_num_heads, axis=1)

    state_shape = (batch, heads, key_size, v.shape[3])
    require_shape("past_state", past_state, *state_shape)
    limits.check_tensor_size((max(length, 1) if output_count > 2 else 1, *state_shape), wide.itemsize)
    state = xp.zeros(state_shape, wide) if past_state is None else past_state.astype(wide)
    state_type = (query if past_state is None else past_state).dtype
    states = xp.empty((batch, length if output_count > 2 else 0, *state_shape[1:]), state_type)
    if decay is not None:
        decay = xp.exp(_per_head("decay", decay, batch, length, heads, heads * key_size).astype(wide))
    if beta is not None:
        beta = _per_head("beta", beta, batch, length, 1, heads).astype(wide)

    # The queries that read one state head form the rows of one matrix.
    q = q.repeat(heads // kv_num_heads, axis=1).reshape(batch, heads, q_num_heads // kv_num_heads, length, key_size)
    y = xp.empty((*q.shape[:4], v.shape[3]), wide)
    for t in range(length if batch else 0):
        key_row, update = k[:, :, t, None], v[:, :, t, None]
        if decay is not None:
            state *= decay[:, t].reshape(batch, heads, decay.shape[2] // heads, 1)
        if beta is not None:
            update = beta[:, t, :, None, None] * (update - key_row @ state)
        state += key_row.swapaxes(2, 3) * update
        y[:, :, :, t] = q[:, :, :, t] @ state
        if output_count > 2:
            states[:, t] = state.astype(state_type)
    y *= scale or 1 / math.sqrt(key_size)
    return merge_heads(y.reshape(batch, heads * q.shape[2], length, v.shape[3])), state.astype(state_type), states


def _check_rule(rule: str, decay: Array | None, beta: Array | None) -> None:
    one_of("update_rule", rule, ("linear", "gated", "delta", "gated_delta"))
    for name, given, needed in (
        ("decay", decay is not None, "gated" in rule),
        ("beta", beta is not None, "delta" in rule),
    ):
        if given != needed:
            raise InvalidModelError(f'the update_rule "{rule}" {"needs" if needed else "does not take"} {name}.')


def _state_heads(q_heads: int, kv_heads: int, v_heads: int) -> int:
    require_positive("q_num_heads", q_heads)
    require_positive("kv_num_heads", kv_heads)
    if q_heads % kv_heads:
        raise InvalidModelError(f"its q_num_heads {q_heads} is no multiple of its kv_num_heads {kv_heads}.")
    if v_heads and (v_heads < 0 or v_heads % kv_heads or q_heads != kv_heads):
        raise InvalidModelError(
            "v_num_heads must be a positive multiple of kv_num_heads, which q_num_heads must equal."
        )
    return v_heads or kv_heads


def _per_head(name: str, x: Array, batch: int, length: int, *widths: int) -> Array:
    require_shape(name, x, batch, length, "width")
    require(x.shape[2] in widths, f"{name} must have a width of {widths[0]} or {widths[1]}, but has {x.shape[2]}.")
    return x
