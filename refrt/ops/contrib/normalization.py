"""Normalization with a neighbour folded in: a residual sum, an embedding look-up or an activation."""

import functools
from typing import Any

import numpy as np

from refrt.ops import activations
from refrt.ops.checks import normalize_axis, one_of, require
from refrt.ops.contrib.common import channels_first, contrib_op, given, like_first_input, require_floats, supported
from refrt.ops.contrib.qlinear import dequantized
from refrt.ops.data_checks import require_below
from refrt.ops.normalization import group_normalization, layer_normalization, rms_normalization, root_mean_square
from refrt.ops.operands import require_broadcast, require_rank, require_shape
from refrt.ops.registry import op
from refrt.values.arrays import Array, namespace

_EPSILON = 1e-12
_SKIP_TYPES = ("x", np.float32, np.float32, "x")


def _skip_shapes(shape: Any, *others: Any, **attributes: Any) -> list[Any]:
    statistics = None if shape is None else (*shape[:-1], 1)
    return [shape, statistics, statistics, shape]


def _simplified_shapes(shape: Any, *others: Any, axis: int = -1, **attributes: Any) -> list[Any]:
    return [shape, None if shape is None else (*shape[:axis], *[1] * len(shape[axis:]))]


@op("SimplifiedLayerNormalization", types=["scale", np.float32], shapes=_simplified_shapes)
def simplified_layer_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, output_count: int = 1
) -> tuple[Array, ...]:
    """RMSNormalization as onnxruntime had it, in the default domain, before ONNX did."""
    require_floats(X=x, scale=scale)
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    if output_count == 1:
        return (y,)
    axes = tuple(range(normalize_axis(axis, x.ndim), x.ndim))
    return y, 1 / root_mean_square(x, axes, epsilon)


@contrib_op("SkipLayerNormalization", types=_SKIP_TYPES, shapes=_skip_shapes)
def skip_layer_normalization(
    x: Array,
    skip: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = _EPSILON,
) -> tuple[Array, ...]:
    total = _residual_sum(x, skip, gamma, bias)
    require_shape("beta", beta, len(gamma))
    return *layer_normalization(total, gamma, beta, epsilon=epsilon), total


@contrib_op("SkipSimplifiedLayerNormalization", types=_SKIP_TYPES, shapes=_skip_shapes)
def skip_simplified_layer_normalization(
    x: Array, skip: Array, gamma: Array, bias: Array | None = None, *, epsilon: float = _EPSILON, output_count: int = 1
) -> tuple[Array, ...]:
    total = _residual_sum(x, skip, gamma, bias)
    if output_count == 1:
        return simplified_layer_normalization(total, gamma, epsilon=epsilon)
    y, inverse_root = simplified_layer_normalization(total, gamma, epsilon=epsilon, output_count=2)
    return y, namespace(x).zeros_like(inverse_root), inverse_root, total


def _residual_sum(x: Array, skip: Array, gamma: Array, bias: Array | None) -> Array:
    require_floats(input=x, skip=skip, gamma=gamma, bias=bias)
    require_rank("input", x, 1)
    require_broadcast("skip", skip, x.shape)
    require_shape("gamma", gamma, x.shape[-1])
    require_shape("bias", bias, x.shape[-1])
    total: Array = x + skip
    if bias is not None:
        total += bias
    return total


@contrib_op("EmbedLayerNormalization", types=["word_embedding", np.int32, "word_embedding"])
def embed_layer_normalization(
    input_ids: Array,
    segment_ids: Array | None = None,
    word_embedding: Array | None = None,
    position_embedding: Array | None = None,
    segment_embedding: Array | None = None,
    gamma: Array | None = None,
    beta: Array | None = None,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,
) -> tuple[Array, Array, Array]:
    """The normalized sum of the embeddings, each row's number of words under `mask`, and the plain sum.

    `mask_index_type` only tells onnxruntime's shape inference whether the second output is in use.
    """
    one_of("mask_index_type", mask_index_type, (0, 1))
    ids = {"word": input_ids, "position": position_ids, "segment": segment_ids}
    tables = {"word": word_embedding, "position": position_embedding, "segment": segment_embedding}
    require_floats(**tables, gamma=gamma, beta=beta)
    rows = _embeddings(ids, tables)
    return _normalized_sum(list(rows.values()), given("gamma", gamma), beta, mask, epsilon)


@contrib_op("QEmbedLayerNormalization", types=["word_scale", np.int32])
def quantized_embed_layer_normalization(
    input_ids: Array,
    segment_ids: Array | None = None,
    word_embedding: Array | None = None,
    position_embedding: Array | None = None,
    segment_embedding: Array | None = None,
    gamma: Array | None = None,
    beta: Array | None = None,
    mask: Array | None = None,
    word_scale: Array | None = None,
    position_scale: Array | None = None,
    segment_scale: Array | None = None,
    gamma_scale: Array | None = None,
    beta_scale: Array | None = None,
    word_zero_point: Array | None = None,
    position_zero_point: Array | None = None,
    segment_zero_point: Array | None = None,
    gamma_zero_point: Array | None = None,
    beta_zero_point: Array | None = None,
    *,
    epsilon: float = _EPSILON,
) -> tuple[Array, ...]:
    """Only the rows that are looked up are dequantized."""
    ids = {"word": input_ids, "position": None, "segment": segment_ids}
    tables = {"word": word_embedding, "position": position_embedding, "segment": segment_embedding}
    parameters = {
        "word": (word_scale, word_zero_point),
        "position": (position_scale, position_zero_point),
        "segment": (segment_scale, segment_zero_point),
    }
    rows = [dequantized(kind, levels, *parameters[kind]) for kind, levels in _embeddings(ids, tables).items()]
    gamma = dequantized("gamma", given("gamma", gamma), gamma_scale, gamma_zero_point)
    beta = dequantized("beta", given("beta", beta), beta_scale, beta_zero_point)
    return _normalized_sum(rows, gamma, beta, mask, epsilon)


def _embeddings(ids: dict[str, Array | None], tables: dict[str, Array | None]) -> dict[str, Array]:
    """For each kind of id that is in use, its rows as [batch, sequence, hidden size]. Positions count from 0."""
    words = given("input_ids", ids["word"])
    xp = namespace(words)
    require_shape("input_ids", words, "batch", "sequence")
    if ids["position"] is None:
        ids = ids | {"position": xp.arange(words.shape[1])}
    rows = {}
    for kind, chosen in ids.items():
        if chosen is not None:
            table = given(f"{kind}_embedding", tables[kind])
            require_shape(f"{kind}_embedding", table, "rows", "hidden size")
            require_broadcast(f"{kind}_ids", chosen, words.shape)
            require_below(f"the {kind} id", chosen, len(table))
            rows[kind] = table.take(xp.broadcast_to(chosen, words.shape), axis=0)
    return rows


def _normalized_sum(
    rows: list[Array], gamma: Array, beta: Array | None, mask: Array | None, epsilon: float
) -> tuple[Array, Array, Array]:
    batch, length, hidden = rows[0].shape
    require(all(part.shape[2] == hidden for part in rows), "the embeddings must have one hidden size.")
    require_shape("gamma", gamma, hidden)
    require_shape("beta", beta, hidden)
    require_shape("mask", mask, batch, length)
    total = sum(rows[1:], rows[0])
    words = namespace(total).zeros(batch, np.int32) if mask is None else (mask == 1).sum(1)
    return layer_normalization(total, gamma, beta, epsilon=epsilon)[0], words, total


@contrib_op("GatedRMSNorm", types=["x"], shapes=like_first_input)
def gated_rms_norm(x: Array, scale: Array, gate: Array, *, activation: str = "silu", epsilon: float = 1e-5) -> Array:
    """Each run of as many elements as `scale` has is normalized alone."""
    one_of("activation", activation, ("silu", "swish", "sigmoid"))
    require_floats(X=x, scale=scale, gate=gate)
    require_shape("scale", scale, "C")
    require_shape("gate", gate, *x.shape)
    require(x.ndim and scale.size and x.shape[-1] % scale.size == 0, "scale must divide the last axis of X.")
    y = rms_normalization(x.reshape(-1, scale.size), scale, epsilon=epsilon).reshape(x.shape)
    return y * (activations.sigmoid(gate) if activation == "sigmoid" else activations.swish(gate))


@contrib_op("GroupNorm", types=["x"], shapes=like_first_input)
def group_norm(
    x: Array, gamma: Array, beta: Array, *, activation: int, groups: int, channels_last: int = 1, epsilon: float = 1e-5
) -> Array:
    """An `activation` of 1 is SiLU."""
    require_floats(X=x, gamma=gamma, beta=beta)
    normalize = functools.partial(group_normalization, scale=gamma, bias=beta, num_groups=groups, epsilon=epsilon)
    y = channels_first(normalize, channels_last)(x)
    return activations.swish(y) if one_of("activation", activation, (0, 1)) else y


@contrib_op("SkipGroupNorm", types=["x", "x"])
def skip_group_norm(
    x: Array,
    gamma: Array,
    beta: Array,
    skip: Array,
    bias: Array | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Array, Array]:
    """GroupNorm of x + skip + bias, and that sum. A `skip` of shape [N, C] holds for a whole image."""
    supported("channels_last", channels_last, (1,))
    require_shape("X", x, "N", "H", "W", "C")
    skip = skip[:, None, None] if skip.ndim == 2 else skip
    total = _residual_sum(x, skip, gamma, bias)
    return group_norm(total, gamma, beta, activation=activation, groups=groups, epsilon=epsilon), total
