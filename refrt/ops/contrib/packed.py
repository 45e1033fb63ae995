"""Layers with a state, over requests of different lengths whose tokens are packed along one axis."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from refrt import limits
from refrt.errors import UnsupportedError
from refrt.ops.activations import sigmoid, softplus
from refrt.ops.checks import ints, one_of, require, require_positive
from refrt.ops.contrib.common import contrib_op, given, require_floats, require_integers
from refrt.ops.convolution import causal_conv_with_state
from refrt.ops.linear_attention import linear_attention
from refrt.ops.operands import require_shape
from refrt.values.arrays import Array

_MOST_CAPTURED = 8


def requests(cumulative_lengths: Array, tokens: int) -> list[slice]:
    """The tokens of each request."""
    require_integers(cumulative_sequence_length=cumulative_lengths)
    bounds = ints(cumulative_lengths)
    spans = [slice(*pair) for pair in itertools.pairwise(bounds)]
    fits = spans and (bounds[0], bounds[-1]) == (0, tokens) and all(span.start < span.stop for span in spans)
    require(fits, f"the cumulative sequence lengths must rise from 0 to the number of tokens, which is {tokens}.")
    return spans


def captured(rows: Sequence[Array], counts: Array | None, capacity: int, blank: int = 0) -> Array:
    """The first `counts` rows of each request, from which a caller can replay the part of a draft that it accepts."""
    one_of("state_update_capacity", capacity, range(_MOST_CAPTURED + 1))
    require((counts is not None) == (capacity > 0), "capture_count and state_update_capacity go together.")
    require_shape("capture_count", counts, len(rows))
    updates = np.full((len(rows), capacity, *rows[0].shape[1:]), blank, rows[0].dtype)
    for update, own, count in zip(updates, rows, () if counts is None else ints(counts), strict=False):
        kept = max(min(count, capacity, len(own)), 0)
        update[:kept] = own[:kept]
    return updates


@contrib_op("VarlenCausalConvWithState", types=["x"] * 3, device=False)
def packed_causal_conv(
    x: Array,
    weight: Array,
    cumulative_sequence_length: Array,
    bias: Array | None = None,
    initial_state: Array | None = None,
    capture_count: Array | None = None,
    kernel_delta: Array | None = None,
    previous_mask: Array | None = None,
    *,
    activation: str = "none",
    delta_offset: int = 0,
    dilation: int = 1,
    group_size: int = 1,
    state_update_capacity: int = 0,
) -> tuple[Array, Array, Array]:
    if kernel_delta is not None or previous_mask is not None or delta_offset or group_size != 1:
        raise UnsupportedError("refrt has no filters that change with each token.\nExport the model with fixed ones.")
    states = given("initial_state", initial_state)
    require_floats(input=x, weight=weight, bias=bias, initial_state=states)
    require_shape("input", x, "tokens", "channels")
    rows = [x[span] for span in requests(cumulative_sequence_length, len(x))]
    require_shape("initial_state", states, len(rows), x.shape[1], "positions")
    results = [
        causal_conv_with_state(own.T[None], weight, bias, state[None], activation=activation, dilation=dilation)
        for own, state in zip(rows, states, strict=True)
    ]
    return (
        np.concatenate([y[0].T for y, _ in results]),
        np.concatenate([state for _, state in results]),
        captured(rows, capture_count, state_update_capacity),
    )


@contrib_op("GatedDeltaNet", types=["query", np.float32, np.float32], device=False)
@dataclass(kw_only=True)
class GatedDeltaNet:
    """LinearAttention with the activations of its gates built in, and with each state transposed."""

    beta_activation: str = "none"
    chunk_size: int = 64
    gate_activation: str = "none"
    gate_lower_bound: float = -5.0
    qk_l2_norm: int = 0
    scale: float = 0.0
    state_update_capacity: int = 0
    update_rule: str = "gated_delta"

    def __post_init__(self) -> None:
        require_positive("chunk_size", self.chunk_size)
        one_of("beta_activation", self.beta_activation, ("none", "sigmoid"))
        one_of("gate_activation", self.gate_activation, ("none", "softplus", "qwen", "sigmoid", "kda"))
        one_of("state_update_capacity", self.state_update_capacity, range(_MOST_CAPTURED + 1))

    def __call__(
        self,
        query: Array,
        key: Array | None = None,
        value: Array | None = None,
        cu_seqlens: Array | None = None,
        decay: Array | None = None,
        beta: Array | None = None,
        initial_state: Array | None = None,
        a_log: Array | None = None,
        dt_bias: Array | None = None,
        capture_count: Array | None = None,
        state_update_active: Array | None = None,
    ) -> tuple[Array, Array, Array]:
        require_floats(query=query, key=key, value=value, decay=decay, beta=beta, initial_state=initial_state)
        require_shape("state_update_active", state_update_active, 1)
        q, k, v = _heads(query, key, value, initial_state)
        leading, heads, size = v.shape[:-2], v.shape[-2], k.shape[-1]
        tokens = math.prod(leading)
        if cu_seqlens is None:
            batch = leading[0] if len(leading) == 2 else len(given("initial_state", initial_state))
            require(batch and tokens % batch == 0, f"the {tokens} tokens do not divide into {batch} requests.")
            cu_seqlens = np.arange(batch + 1) * (tokens // batch)
        spans = requests(cu_seqlens, tokens)
        shape = (len(spans), heads, v.shape[-1], size)
        require_shape("initial_state", initial_state, *shape)
        limits.check_tensor_size(shape, q.itemsize)
        states = (np.zeros(shape, q.dtype) if initial_state is None else initial_state).swapaxes(2, 3)
        if self.qk_l2_norm:
            epsilon = 1e-6 if self.gate_activation in ("sigmoid", "kda") else 1e-12
            q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + epsilon) for x in (q, k))
        if decay is not None:
            require(decay.shape[: v.ndim - 1] == v.shape[:-1], "decay needs an entry for each token and value head.")
            decay = self._log_decay(decay.reshape(tokens, heads, -1), a_log, dt_bias)
        require_shape("beta", beta, *v.shape[:-1])
        if beta is not None and self.beta_activation == "sigmoid":
            beta = sigmoid(beta)

        def run(span: slice, state: Array) -> tuple[Array, ...]:
            def own(x: Array) -> Array:
                return x.reshape(1, tokens, -1)[:, span]

            return linear_attention(
                *(own(q), own(k), own(v), state[None]),
                *(None if gate is None else own(gate) for gate in (decay, beta)),
                kv_num_heads=k.shape[-2],
                q_num_heads=k.shape[-2],
                scale=self.scale,
                update_rule=self.update_rule,
                v_num_heads=heads,
            )

        ys, finals, _ = zip(*map(run, spans, states), strict=True)
        y = np.concatenate(ys, axis=1).reshape(v.shape)
        keys, values = k.reshape(tokens, -1, size), v.reshape(tokens, heads, -1)
        operands = keys, values, decay, None if beta is None else beta.reshape(tokens, heads, 1)
        drafts = [slice(span.start, min(span.start + self.state_update_capacity, span.stop)) for span in spans]
        if state_update_active is not None and capture_count is not None and not state_update_active[0]:
            capture_count = np.zeros_like(capture_count)
        kinds = zip(*map(functools.partial(_transitions, *operands), drafts, states), strict=True)
        updates = [captured(rows, capture_count, self.state_update_capacity).reshape(len(spans), -1) for rows in kinds]
        return y, np.concatenate(finals).swapaxes(2, 3), np.concatenate(updates, axis=1)

    def _log_decay(self, decay: Array, a_log: Array | None, dt_bias: Array | None) -> Array:
        """`decay` is [tokens, heads, 1 or the size of a key]."""
        if self.gate_activation == "none":
            return decay
        a_log, dt_bias, heads = given("a_log", a_log), given("dt_bias", dt_bias), decay.shape[1]
        require_shape("a_log", a_log, heads)
        require(dt_bias.size in (heads, decay[0].size), "dt_bias needs an entry for each head, or for each decay.")
        rate, shifted = np.exp(a_log)[:, None], decay + dt_bias.reshape(heads, -1)
        if self.gate_activation in ("softplus", "qwen"):
            return -rate * softplus(shifted)
        return self.gate_lower_bound * sigmoid(rate * shifted)


def _transitions(
    keys: Array, values: Array, log_decay: Array | None, beta: Array | None, span: slice, state: Array
) -> tuple[Array, Array, Array]:
    """For each token of `span`, the terms of its step: state = decay * state + outer(key, delta)."""
    keys, deltas, heads = keys[span], values[span].copy(), values.shape[1]
    decay = np.ones((len(keys), heads, 1), keys.dtype) if log_decay is None else np.exp(log_decay[span])
    if beta is not None:
        for t, key in enumerate(keys.repeat(heads // keys.shape[1], axis=1)):
            state = decay[t, :, :, None] * state
            deltas[t] = beta[span][t] * (deltas[t] - (key[:, None] @ state)[:, 0])
            state += key[:, :, None] * deltas[t, :, None]
    return decay, keys, deltas


def _heads(query: Array, key: Array | None, value: Array | None, state: Array | None) -> tuple[Array, Array, Array]:
    """Q, K and V as [..., heads, head size]. Where `query` packs all three, the state tells their sizes."""
    if key is None and value is None:
        state = given("initial_state", state)
        require_shape("initial_state", state, "batch", "heads", "value size", "key size")
        require(query.ndim in (2, 3) and state.size, "packed QKV must have rank 2 or 3, and a state that is not empty.")
        _, heads, value_size, key_size = state.shape
        width, rest = divmod(query.shape[-1] - heads * value_size, 2)
        require(width > 0 and not rest and width % key_size == 0, "packed QKV does not fit the state.")
        parts = zip(np.split(query, [width, 2 * width], axis=-1), (key_size, key_size, value_size), strict=True)
        query, key, value = (x.reshape(*x.shape[:-1], x.shape[-1] // size, size) for x, size in parts)
    key, value = given("key", key), given("value", value)
    require(query.ndim in (3, 4), f"query must have rank 3 or 4, but has shape {list(query.shape)}.")
    require_shape("key", key, *query.shape)
    require_shape("value", value, *query.shape[:-2], "heads", "head size")
    require(query.size and value.size, "the queries and the values must not be empty.")
    return query, key, value
