"""The tree ensembles of every version."""

import numpy as np

from refrt.compiler.ir.anchors import Trees
from refrt.compiler.ir.formula import identity_of
from refrt.compiler.ir.tensors import Constant, Tensor, need, where
from refrt.compiler.lowering.ml.common import best_label, both_classes, lowers_model, samples, transformed
from refrt.ops.ml.forest import Forest
from refrt.ops.ml.trees import TreeEnsemble, TreeEnsembleClassifier, TreeEnsembleRegressor


def _scores(x: Tensor, forest: Forest, aggregate: str) -> Tensor:
    if aggregate in ("SUM", "AVERAGE"):
        sums = Trees(samples(x), forest, "sum")
        return sums if aggregate == "SUM" else sums / len(forest.roots)
    need(np.isfinite(forest.vote_weights).all(), "an infinite vote would count as none")
    reduction = "smallest" if aggregate == "MIN" else "largest"
    extremes = Trees(samples(x), forest, reduction)
    return where(extremes.equals(identity_of(reduction, "float64")), 0, extremes)


@lowers_model("TreeEnsemble")
def tree_ensemble(x: Tensor, *, prepared: TreeEnsemble) -> Tensor:
    return transformed(_scores(x, prepared.forest, prepared.aggregate), prepared.transform)


@lowers_model("TreeEnsembleRegressor")
def regressor(x: Tensor, *, prepared: TreeEnsembleRegressor) -> Tensor:
    scores = _scores(x, prepared.forest, prepared.aggregate)
    return transformed(scores + Constant.of(prepared.base) if len(prepared.base) else scores, prepared.transform)


@lowers_model("TreeEnsembleClassifier")
def classifier(x: Tensor, *, prepared: TreeEnsembleClassifier) -> tuple[Tensor, Tensor]:
    def all_classes(scores: Tensor) -> Tensor:
        if not prepared.one_column:
            return scores
        margins = both_classes(scores)
        return margins + Constant.of(np.array([1, 0], scores.dtype)) if prepared.votes_are_probabilities else margins

    votes, base = _scores(x, prepared.forest, "SUM"), prepared.base
    if prepared.one_column:
        votes, base = votes.slice(1, 0, 1) + votes.slice(1, 1, 1), base[-1:]
    scores = votes + Constant.of(base)
    labels = best_label(all_classes(scores.cast(np.dtype(prepared.weight_type))), prepared.labels)
    return labels, transformed(all_classes(scores), prepared.transform)
