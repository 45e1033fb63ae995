"""Layer normalization, with the residual or the embeddings that come before it."""

from refrt.compiler.ir.tensors import Number, Tensor, need, required
from refrt.compiler.lowering.contrib.common import biased, lowers_contrib, vector
from refrt.compiler.lowering.indexing import positions, rows_of
from refrt.compiler.lowering.normalization import standardize, statistics
from refrt.compiler.lowering.table import FLOATS
from refrt.values.dtypes import FLOAT32, INT32, INT64


def _skip_norm(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor | None, bias: Tensor | None, epsilon: float, centre: bool
) -> tuple[Tensor, ...]:
    """The result, the mean, the inverse deviation and the sum. Those that nothing reads are not computed."""
    need(skip.dtype == x.dtype, "the types differ")
    total, last = biased(x + skip.broadcast_to(x.shape), bias), x.rank - 1
    y = biased(standardize(total, last, epsilon, centre=centre) * vector(gamma, x), beta)
    middle, inverse_deviation = statistics(total, last, epsilon, centre=centre)
    return y, middle or Number(0, FLOAT32).broadcast_to(inverse_deviation.shape), inverse_deviation, total


@lowers_contrib("SkipLayerNormalization")
def skip_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, beta: Tensor | None = None, bias: Tensor | None = None, *, epsilon: float
) -> tuple[Tensor, ...]:
    return _skip_norm(x, skip, gamma, beta, bias, epsilon, centre=True)


@lowers_contrib("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(
    x: Tensor, skip: Tensor, gamma: Tensor, bias: Tensor | None = None, *, epsilon: float
) -> tuple[Tensor, ...]:
    return _skip_norm(x, skip, gamma, None, bias, epsilon, centre=False)


@lowers_contrib("EmbedLayerNormalization", types={INT32, INT64}, widen=False)
def embed_layer_normalization(
    ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    places: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor | None = None,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float,
    mask_index_type: int,
) -> tuple[Tensor, ...]:
    need(ids.rank == 2 and gamma.rank == 1 and mask_index_type in (0, 1), "the inputs do not fit")
    need(all(x is None or x.shape == ids.shape for x in (segment_ids, mask)), "the inputs differ in shape")

    def embedded(table: Tensor, rows: Tensor) -> Tensor:
        need(table.dtype in FLOATS and table.shape[1:] == gamma.shape, "a table does not fit")
        return rows_of(table, rows.reshape([*rows.shape, 1]), (*ids.shape, *gamma.shape), 2).cast(FLOAT32)

    total = embedded(words, ids) + embedded(places, position_ids or positions(ids.shape[1], 0, 1))
    total = total if segment_ids is None else total + embedded(required(segments, "segment_embedding"), segment_ids)
    counts = Number(0, INT32).broadcast_to(ids.shape[:1])
    if mask is not None:
        counts = mask.equals(1).cast(INT32).reduce("sum", [1]).reshape(ids.shape[:1])
    return biased(standardize(total, 2, epsilon) * vector(gamma, total), beta), counts, total
