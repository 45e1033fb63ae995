"""Layer normalization with the residual sum or the embedding look-up before it folded in."""

from typing import Any

import numpy as np

from refrt.ops.checks import normalize_axis, one_of
from refrt.ops.contrib.common import contrib_op, given, require_floats
from refrt.ops.data_checks import require_below
from refrt.ops.normalization import layer_normalization, rms_normalization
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
    return y, 1 / namespace(x).sqrt((x * x).mean(axes, keepdims=True) + epsilon)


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
    xp, gamma = namespace(input_ids), given("gamma", gamma)
    require_shape("input_ids", input_ids, "batch", "sequence")
    batch, length = input_ids.shape
    require_shape("gamma", gamma, "hidden size")
    require_shape("beta", beta, len(gamma))
    require_shape("segment_ids", segment_ids, batch, length)
    require_shape("mask", mask, batch, length)
    require_broadcast("position_ids", position_ids, (batch, length))

    def embedded(kind: str, table: Array | None, ids: Array) -> Array:
        table = given(f"{kind}_embedding", table)
        require_shape(f"{kind}_embedding", table, "rows", len(gamma))
        require_below(f"the {kind} id", ids, len(table))
        return table.take(ids, axis=0)

    total = embedded("word", word_embedding, input_ids)
    total += embedded("position", position_embedding, xp.arange(length) if position_ids is None else position_ids)
    if segment_ids is not None:
        total += embedded("segment", segment_embedding, segment_ids)
    words = xp.zeros(batch, np.int32) if mask is None else (mask == 1).sum(1)
    return layer_normalization(total, gamma, beta, epsilon=epsilon)[0], words, total
