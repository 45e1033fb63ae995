"""The domain ai.onnx.ml."""

import itertools
import math
import operator

import numpy as np

from tests.conformance.witnesses.derivations.arithmetic import softmax
from tests.conformance.witnesses.derivations.evaluator import LeftOpen, NotDerived, build, derives, each, typed

_TRANSFORMS = {"NONE": list, "SOFTMAX": softmax, "LOGISTIC": lambda row: [1 / (1 + math.exp(-v)) for v in row]}


def _scores(x, of_sample, post_transform):
    return np.array([_TRANSFORMS[post_transform](of_sample(list(sample))) for sample in x], object)


def _dot(a, b):
    return sum(p * q for p, q in zip(a, b, strict=True))


def _rows(flat, count):
    return np.array(flat, object).reshape(count, -1).tolist()


@derives("Scaler")
def scaler(x, *, offset, scale):
    return each(lambda v, less, times: (v - less) * times, x, np.array(offset, object), np.array(scale, object))


@derives("Normalizer")
def normalizer(x, *, norm):
    divisor = {"MAX": max, "L1": lambda row: sum(map(abs, row)), "L2": lambda row: math.sqrt(_dot(row, row))}[norm]
    return build(x.shape, lambda *index: x[index] / (divisor(x[index[:-1]]) or 1))


@derives("FeatureVectorizer")
def feature_vectorizer(*parts, inputdimensions):
    return np.array([[*itertools.chain(*rows)] for rows in zip(*parts, strict=True)], object)


@derives("DictVectorizer")
def dict_vectorizer(x, *, string_vocabulary=None, int64_vocabulary=None):
    dtype = np.asarray(next(iter(x.values()))).dtype
    if dtype.kind in "OU":
        raise LeftOpen("which string is zero")
    return np.array([x.get(key, 0) for key in string_vocabulary or int64_vocabulary], dtype)


@derives("CastMap")
def cast_map(x, **_):
    raise LeftOpen("the shape of CastMap's result")


def _linear(x, coefficients, intercepts, count, post_transform):
    planes = list(zip(_rows(coefficients, count), intercepts or [0] * count, strict=True))
    return _scores(x, lambda sample: [_dot(sample, weights) + bias for weights, bias in planes], post_transform)


@derives("LinearRegressor")
def linear_regressor(x, *, coefficients, targets, post_transform, intercepts=None):
    return _linear(x, coefficients, intercepts, targets, post_transform)


@derives("LinearClassifier")
def linear_classifier(x, *, coefficients, intercepts, multi_class, post_transform, **labels):
    (classes,) = labels.values()
    scores = _linear(x, coefficients, intercepts, len(classes), post_transform)
    best = build([len(x)], lambda n: classes[list(scores[n]).index(max(scores[n]))])
    return typed(best, np.dtype(np.int64 if "classlabels_ints" in labels else object)), scores


@derives("SVMRegressor")
def svm_regressor(x, *, coefficients, rho, kernel_type, n_supports, one_class, post_transform, **machine):
    """The spec only names libsvm's kernels. That rho is added, and the signs of one class, are as exporters have it."""
    gamma, coef0, degree = machine.get("kernel_params", (0, 0, 0))
    kernel = {
        "LINEAR": _dot,
        "POLY": lambda a, b: (gamma * _dot(a, b) + coef0) ** degree,
        "RBF": lambda a, b: math.exp(-gamma * math.dist(a, b) ** 2),
        "SIGMOID": lambda a, b: math.tanh(gamma * _dot(a, b) + coef0),
    }[kernel_type]
    vectors = _rows(machine["support_vectors"], n_supports) if n_supports else None

    def score(sample):
        total = rho[0] + _dot(coefficients, [kernel(sample, vector) for vector in vectors] if vectors else sample)
        return [(1 if total > 0 else -1) if one_class else total]

    return _scores(x, score, post_transform)


_BRANCHES = {
    "LEQ": operator.le,
    "LT": operator.lt,
    "GTE": operator.ge,
    "GT": operator.gt,
    "EQ": operator.eq,
    "NEQ": operator.ne,
}
_AGGREGATES = {"AVERAGE": None, "SUM": sum, "MIN": min, "MAX": max}


def _takes_true_branch(value, mode, threshold, node, trees):
    if value != value:
        return "nodes_missing_value_tracks_true" in trees and trees["nodes_missing_value_tracks_true"][node]
    return _BRANCHES[mode](value, threshold)


def _aggregated(votes, target, function, tree_count):
    weights = [weight for voted, weight in votes if voted == target]
    if function == "AVERAGE":  # The spec does not say over what. Exported forests divide by their trees.
        return sum(weights) / tree_count
    return _AGGREGATES[function](weights) if weights else 0


@derives("TreeEnsembleRegressor", until=3)
def tree_ensemble_regressor(x, *, n_targets, aggregate_function, post_transform, **given):
    trees = {name.removesuffix("_as_tensor"): np.asarray(values).tolist() for name, values in given.items()}
    nodes = {key: node for node, key in enumerate(zip(trees["nodes_treeids"], trees["nodes_nodeids"], strict=True))}
    leaves = list(zip(*(trees[f"target_{name}"] for name in ("treeids", "nodeids", "ids", "weights")), strict=True))
    ids = sorted(set(trees["nodes_treeids"]))

    def votes_of(tree, sample):
        node = nodes[tree, 0]
        while (mode := trees["nodes_modes"][node].removeprefix("BRANCH_")) != "LEAF":
            value = sample[trees["nodes_featureids"][node]]
            side = "true" if _takes_true_branch(value, mode, trees["nodes_values"][node], node, trees) else "false"
            node = nodes[tree, trees[f"nodes_{side}nodeids"][node]]
        return [leaf[2:] for leaf in leaves if nodes[leaf[:2]] == node]

    def score(sample):
        votes = [vote for tree in ids for vote in votes_of(tree, sample)]
        return [_aggregated(votes, t, aggregate_function, len(ids)) + trees["base_values"][t] for t in range(n_targets)]

    return _scores(x, score, post_transform)


@derives("TreeEnsemble")
def tree_ensemble(x, *, n_targets, aggregate_function, post_transform, **given):
    if "membership_values" in given:
        raise NotDerived("sets of members")
    trees = {name: np.asarray(values).tolist() for name, values in given.items()}

    def vote_of(node, sample):
        value, mode = sample[trees["nodes_featureids"][node]], list(_BRANCHES)[trees["nodes_modes"][node]]
        side = "true" if _takes_true_branch(value, mode, trees["nodes_splits"][node], node, trees) else "false"
        child = trees[f"nodes_{side}nodeids"][node]
        if trees[f"nodes_{side}leafs"][node]:
            return trees["leaf_targetids"][child], trees["leaf_weights"][child]
        return vote_of(child, sample)

    def score(sample):
        votes = [vote_of(root, sample) for root in trees["tree_roots"]]
        return [_aggregated(votes, t, list(_AGGREGATES)[aggregate_function], len(votes)) for t in range(n_targets)]

    return _scores(x, score, list(_TRANSFORMS)[post_transform])
