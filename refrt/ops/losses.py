"""Classification losses."""

import numpy as np

from refrt.ops.activations import log_softmax
from refrt.ops.checks import one_of
from refrt.ops.data_checks import require_below
from refrt.ops.operands import require_rank, require_shape
from refrt.ops.registry import op
from refrt.values.arrays import Array, namespace


@op("NegativeLogLikelihoodLoss")
def negative_log_likelihood_loss(
    log_probabilities: Array, target: Array, weight: Array | None = None, *, ignore_index: int | None, reduction: str
) -> Array:
    xp = namespace(log_probabilities)
    one_of("reduction", reduction, ("none", "sum", "mean"))
    require_rank("the input", log_probabilities, 2)
    batch, classes, *others = log_probabilities.shape
    require_shape("the target", target, batch, *others)
    require_shape("the weight", weight, classes)
    counted = xp.ones(target.shape, bool) if ignore_index is None else target.astype(np.int64) != ignore_index
    labels = xp.where(counted, target, 0)
    require_below("the target", labels, classes)
    weights = counted if weight is None else xp.where(counted, weight[labels], 0)
    picked = xp.take_along_axis(log_probabilities, labels[:, None], axis=1)[:, 0]
    losses: Array = xp.where(counted, -picked * weights, 0)
    if reduction == "none":
        return losses
    total: Array = losses.sum(dtype=np.float64)
    return total if reduction == "sum" else total / weights.sum(dtype=np.float64)


@op("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy_loss(
    scores: Array, labels: Array, weights: Array | None = None, *, ignore_index: int | None, reduction: str
) -> tuple[Array, Array]:
    require_rank("scores", scores, 2)
    log_probabilities = log_softmax(scores, axis=1)
    loss = negative_log_likelihood_loss(
        log_probabilities, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss, log_probabilities
