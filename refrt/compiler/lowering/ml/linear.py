"""Linear models and support vector machines."""

import functools

import numpy as np

from refrt.compiler.ir.anchors import Coupled
from refrt.compiler.ir.tensors import Constant, Tensor, need, where
from refrt.compiler.lowering.indexing import take
from refrt.compiler.lowering.ml.common import (
    affine,
    best_label,
    both_classes,
    lowers_model,
    samples,
    transformed,
    weighed,
)
from refrt.compiler.lowering.table import Site
from refrt.ops.ml.linear import LinearClassifier, LinearRegressor
from refrt.ops.ml.svm import LEAST_PROBABILITY, Similarity, SVMClassifier, SVMRegressor
from refrt.values.dtypes import FLOAT32, FLOAT64, INT32

_MAX_DEGREE = 16
_MAX_CLASSES = 64  # Each support vector has a weight for every pair of them.


@lowers_model("LinearRegressor")
def linear_regressor(x: Tensor, *, prepared: LinearRegressor, site: Site) -> Tensor:
    return transformed(affine(samples(x), prepared.scores, site), prepared.transform)


@lowers_model("LinearClassifier")
def linear_classifier(x: Tensor, *, prepared: LinearClassifier, site: Site) -> tuple[Tensor, Tensor]:
    scores = affine(samples(x), prepared.scores, site)
    scores = both_classes(scores) if prepared.single_margin else scores
    return best_label(scores, prepared.labels), transformed(scores, prepared.transform)


def _similarities(x: Tensor, model: Similarity) -> Tensor:
    """[rows, support vectors]. Distances are sums of squared differences, so that nothing cancels."""
    (rows, features), count = x.shape, len(model.support_vectors)
    need(features == model.support_vectors.shape[1], "the model takes another number of features")
    spread = x.reshape([rows, features, 1]).broadcast_to((rows, features, count)).cast(FLOAT64)
    vectors = Constant.of(model.support_vectors.T.astype(np.float32)).broadcast_to(spread.shape).cast(FLOAT64)
    if model.type == "RBF":
        gaps = spread - vectors
        y = ((gaps * gaps).reduce("sum", [1]) * -model.gamma).cast(FLOAT32).apply("exp")
    else:
        y = (spread * vectors).reduce("sum", [1])
    if model.type == "SIGMOID":
        y = (y * model.gamma + model.offset).cast(FLOAT32).apply("tanh")
    elif model.type == "POLY":
        need(model.degree in range(1, _MAX_DEGREE + 1), "the degree is no small whole number")
        y = functools.reduce(Tensor.__mul__, [y * model.gamma + model.offset] * int(model.degree))
    return y.reshape([rows, count])


@lowers_model("SVMRegressor")
def svm_regressor(x: Tensor, *, prepared: SVMRegressor, site: Site) -> Tensor:
    x = samples(x)
    scores = affine(x if prepared.similarity is None else _similarities(x, prepared.similarity), prepared.scores, site)
    return transformed(where(scores > 0, scores.lift(1), -1) if prepared.one_class else scores, prepared.transform)


@lowers_model("SVMClassifier")
def svm_classifier(x: Tensor, *, prepared: SVMClassifier, site: Site) -> tuple[Tensor, Tensor]:
    x, classes = samples(x), len(prepared.labels)
    if prepared.linear is not None:
        scores = affine(x, prepared.linear, site)
        return best_label(scores, prepared.labels), transformed(scores, prepared.transform)
    need(classes <= _MAX_CLASSES, "it has too many classes")
    scores = weighed(_similarities(x, prepared.similarity), prepared.weights_by_contest(), site) + Constant.of(
        prepared.rho
    )
    # Each class against each other one. A contest's margin speaks for the class with the lower number.
    contests = np.zeros((classes, classes), np.int64)
    contests[prepared.first, prepared.second] = contests[prepared.second, prepared.first] = range(len(prepared.rho))
    is_first, is_same = (Constant.of(mask) for mask in (~np.tri(classes, dtype=bool), np.eye(classes, dtype=bool)))

    def by_pair(values: Tensor) -> Tensor:
        return take(values, {1: Constant.of(contests)}, [0, None, None], (x.shape[0], classes, classes))

    wins = where(is_same, 0, (by_pair(scores) > 0).equals(is_first).cast(INT32)).reduce("sum", [2])
    labels = best_label(wins.reshape([x.shape[0], classes]), prepared.labels)
    if len(prepared.prob_a):
        odds = -(by_pair(scores) * Constant.of(prepared.prob_a[contests]) + Constant.of(prepared.prob_b[contests]))
        beats = where(is_first, odds, -odds).cast(FLOAT32).apply("sigmoid").cast(FLOAT64)
        scores = Coupled(where(is_same, 0, beats.clamp(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)))
    elif classes == 2:
        scores = both_classes(scores)
    return labels, transformed(scores, prepared.transform)
