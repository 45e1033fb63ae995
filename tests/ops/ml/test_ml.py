"""The ai.onnx.ml operators: against onnxruntime where the spec leaves the layout open, and by value elsewhere."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError, InvalidModelError
from tests.support import node_model, run_onnxruntime, run_op

DOMAIN = "ai.onnx.ml"
X = np.random.default_rng(0).normal(size=(40, 3)).round(1).astype(np.float32)


def ml(name, *inputs, **options):
    return run_op(name, *inputs, domain=DOMAIN, **options)


def agree(name, *inputs, outputs=1, **attributes):
    pytest.importorskip("onnxruntime")
    expected = run_onnxruntime(*node_model(name, inputs, domain=DOMAIN, opset=3, outputs=outputs, **attributes))
    for actual, wanted in zip(ml(name, *inputs, opset=3, outputs=outputs, **attributes), expected, strict=True):
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-5, strict=True)
        else:
            np.testing.assert_array_equal(actual, wanted, strict=True)


def numbers(count, seed=1):
    return np.random.default_rng(seed).normal(size=count).astype(np.float32).tolist()


def test_feature_preparation():
    agree("Scaler", X, offset=numbers(3), scale=numbers(3, 2))
    agree("Scaler", X.astype(np.int64), offset=[0.5], scale=[2.0])
    agree("Binarizer", X, threshold=0.1)
    agree("Imputer", np.where(X > 1, np.nan, X), imputed_value_floats=numbers(3), replaced_value_float=np.nan)
    agree("Imputer", X.astype(np.int64), imputed_value_int64s=[7], replaced_value_int64=-1)
    agree("ArrayFeatureExtractor", X, np.array([[2], [0]]))
    agree("ArrayFeatureExtractor", X[0], np.array([2, 0]))
    agree("FeatureVectorizer", X, X, inputdimensions=[2, 4])
    agree("OneHotEncoder", X, cats_int64s=[1, -1, 0])
    for norm in ("MAX", "L1", "L2"):
        agree("Normalizer", np.concatenate([X, 0 * X]), norm=norm)


def test_large_integers_stay_exact():
    x = np.array([2**60, 2**60 + 1])
    assert ml("Binarizer", x, threshold=2.0**60).tolist() == [0, 1]
    assert ml("LabelEncoder", x, keys_int64s=[2**60 + 1], values_int64s=[2**62 + 1]).tolist() == [-1, 2**62 + 1]


def test_categories_map_both_ways():
    names = np.array(["b", "z"], object)
    assert ml("LabelEncoder", names, opset=1, classes_strings=["a", "b"]).tolist() == [1, -1]
    assert ml("LabelEncoder", np.array([1, -1]), opset=1, classes_strings=["a", "b"]).tolist() == ["b", "_Unused"]
    assert ml("CategoryMapper", names, cats_strings=["b"], cats_int64s=[9], default_int64=4).tolist() == [9, 4]
    assert ml("CategoryMapper", np.array(9), cats_strings=["b"], cats_int64s=[9]).item() == "b"


@pytest.mark.parametrize(("opset", "expected"), [(2, [1, -1, 3, -1]), (4, [1, 1, 3, 3])])
def test_label_encoder_compares_bits_before_opset_4(opset, expected):
    x = np.array([np.nan, -np.nan, 0.0, -0.0], np.float32)
    y = ml("LabelEncoder", x, opset=opset, keys_floats=[np.nan, 0.0, 0.0], values_int64s=[1, 2, 3])
    assert y.tolist() == expected


def test_maps():
    assert list(ml("ZipMap", np.array([[1, 2]], np.float32), classlabels_strings=["a", "b"])) == [{"a": 1, "b": 2}]
    vector = ml("DictVectorizer", {"c": np.float64(8), "new": np.float64(1)}, string_vocabulary=["a", "c"])
    np.testing.assert_array_equal(vector, [[0.0, 8.0]], strict=True)
    assert ml("CastMap", {3: 1.5, 1: -2.5}, cast_to="TO_INT64").tolist() == [[-2, 1]]
    assert ml("CastMap", {2: "1.5"}, map_form="SPARSE", max_map=4).tolist() == [[0, 0, 1.5, 0]]


@pytest.mark.parametrize("post_transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"])
def test_linear_models(post_transform):
    model = {"coefficients": [0.0] * 3 + numbers(6), "intercepts": [0.0, 0.5, -0.5], "post_transform": post_transform}
    agree("LinearRegressor", X, targets=3, **model)
    agree("LinearClassifier", X, classlabels_strings=["a", "b", "c"], outputs=2, **model)


def test_one_margin_stands_for_two_classes():
    model = {"coefficients": [1.0], "intercepts": [0.0], "classlabels_ints": [5, 7], "post_transform": "LOGISTIC"}
    labels, scores = ml("LinearClassifier", np.log([[3.0], [1.0]]), outputs=2, **model)
    assert (labels.tolist(), scores.tolist()) == ([7, 5], [[0.25, 0.75], [0.5, 0.5]])


def test_probit():
    y = ml("LinearRegressor", np.array([[0.5], [0.975]]), coefficients=[1.0], post_transform="PROBIT")
    np.testing.assert_allclose(y, [[0], [1.959964]], rtol=1e-6)


@pytest.mark.parametrize("kernel_type", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("counts", [[4, 2], [1, 2, 2, 1]])
def test_support_vector_machines(kernel_type, counts):
    kernel = {"kernel_type": kernel_type, "kernel_params": [0.4, 0.2, 3.0], "support_vectors": numbers(18)}
    for one_class in (0, 1):
        agree("SVMRegressor", X, n_supports=6, coefficients=numbers(6, 2), rho=[0.1], one_class=one_class, **kernel)
    classes, pairs = len(counts), len(counts) * (len(counts) - 1) // 2
    model = {"vectors_per_class": counts, "classlabels_ints": list(range(3, 3 + classes)), "rho": numbers(pairs, 3)}
    model |= {"coefficients": numbers(6 * (classes - 1), 4), "outputs": 2, **kernel}
    agree("SVMClassifier", X, **model)
    agree("SVMClassifier", X, prob_a=numbers(pairs, 5), prob_b=numbers(pairs, 6), **model)


def test_support_vector_machines_without_vectors():
    linear = {"rho": [0.3], "kernel_params": [0.0] * 3}
    agree("SVMRegressor", X, coefficients=numbers(3), **linear)
    agree("SVMClassifier", X, coefficients=numbers(9), classlabels_ints=[4, 5, 6], outputs=2, **linear)


def forest(prefix, targets, trees=5, weights=None):
    """Full trees of depth 3 with every kind of test, and one vote at each leaf."""
    rng, ids = np.random.default_rng(2), np.tile(np.arange(15), trees)
    leaf = ids >= 7
    modes = rng.choice(["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"], len(ids))
    columns = {
        "nodes_treeids": np.repeat(np.arange(trees), 15),
        "nodes_nodeids": ids,
        "nodes_modes": np.where(leaf, "LEAF", modes),
        "nodes_featureids": rng.integers(0, 3, len(ids)),
        "nodes_values": rng.choice(X.ravel(), len(ids)),
        "nodes_truenodeids": np.where(leaf, 0, 2 * ids + 1),
        "nodes_falsenodeids": np.where(leaf, 0, 2 * ids + 2),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, len(ids)) | (modes == "BRANCH_NEQ"),
        f"{prefix}_treeids": np.repeat(np.arange(trees), 8),
        f"{prefix}_nodeids": ids[leaf],
        f"{prefix}_ids": rng.integers(0, targets, 8 * trees),
        f"{prefix}_weights": np.float32(numbers(8 * trees) if weights is None else np.resize(weights, 8 * trees)),
    }
    return {name: column.tolist() for name, column in columns.items()}


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_tree_regressor(aggregate):
    model = {"n_targets": 3, "aggregate_function": aggregate, **forest("target", 3)}
    agree("TreeEnsembleRegressor", np.where(X > 1, np.nan, X), **model)
    # onnxruntime leaves the base value out where no leaf votes for a target, and the spec does not.
    based = ml("TreeEnsembleRegressor", X, base_values=numbers(3), **model)
    np.testing.assert_allclose(based, ml("TreeEnsembleRegressor", X, **model) + numbers(3), atol=1e-6)


def test_many_rows_give_what_few_give():
    model = forest("target", 1, trees=50)
    many = ml("TreeEnsembleRegressor", np.tile(X, (40, 1)), **model)
    np.testing.assert_array_equal(many, np.tile(ml("TreeEnsembleRegressor", X, **model), (40, 1)))


def test_tree_classifier():
    three = {"classlabels_strings": ["a", "b", "c"], "base_values": numbers(3), "post_transform": "SOFTMAX"}
    agree("TreeEnsembleClassifier", X, outputs=2, **three, **forest("class", 3))
    two = {"classlabels_int64s": [3, 8], "outputs": 2}
    agree("TreeEnsembleClassifier", X, base_values=[0.3], post_transform="LOGISTIC", **two, **forest("class", 1))
    agree("TreeEnsembleClassifier", X, **two, **forest("class", 1, weights=[0, 0.2, 0.13]))


def test_rounded_weights_do_not_break_a_tie():
    model = forest("class", 1, trees=15, weights=[1 / 30])
    assert ml("TreeEnsembleClassifier", X[0], classlabels_int64s=[3, 8], outputs=2, **model)[0].tolist() == [3]


STUMP = {
    "nodes_treeids": [0, 0, 0],
    "nodes_nodeids": [5, 9, 2],
    "nodes_modes": ["LEAF", "BRANCH_NEQ", "LEAF"],
    "nodes_featureids": [0, 1, 0],
    "nodes_truenodeids": [0, 5, 0],
    "nodes_falsenodeids": [0, 2, 0],
    "nodes_values_as_tensor": np.array([0, 0.1, 0]),
    "target_treeids": [0, 0],
    "target_nodeids": [5, 2],
    "target_ids": [0, 0],
    "target_weights": [1.0, 2.0],
}


def test_a_tree_in_any_order_with_double_thresholds_and_a_missing_value():
    x = np.array([[0, 0.1], [0, np.float32(0.1)], [0, np.nan]])
    assert ml("TreeEnsembleRegressor", x, **STUMP).tolist() == [[2], [1], [2]]
    with pytest.raises(InvalidInputError, match="the trees read 2 features"):
        ml("TreeEnsembleRegressor", x[:, :1], **STUMP)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes_truenodeids": [0, 9, 0]}, "form a cycle"),
        ({"nodes_truenodeids": [0, 7, 0]}, "child does not exist"),
        ({"nodes_featureids": [0, -1, 0]}, "must not be negative"),
        ({"nodes_featureids": [0]}, "nodes_featureids has 1 entries, but needs 3"),
        ({"target_ids": [0, 1], "n_targets": 1}, "outside the 1 that the model has"),
        ({"target_nodeids": [5, 3]}, "names a node that does not exist"),
    ],
)
def test_damaged_trees_are_refused(change, message):
    with pytest.raises(InvalidModelError, match=message):
        ml("TreeEnsembleRegressor", X, **STUMP | change)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("Scaler", [X[:, :1]], {"offset": [1.0, 2.0]}, "offset has 2 entries"),
        ("ArrayFeatureExtractor", [X, np.array([-1])], {}, "index -1 is out of range"),
        ("OneHotEncoder", [np.array([4])], {"cats_int64s": [1], "zeros": 0}, 'category "4" is unknown'),
        ("LabelEncoder", [X], {"keys_int64s": [1], "values_int64s": [1]}, "must be int64"),
        ("LinearRegressor", [X], {"coefficients": [1.0]}, "takes 1 features"),
        ("CastMap", [{-1: 1.0}], {"map_form": "SPARSE"}, "each key must be from 0"),
    ],
)
def test_inputs_that_do_not_fit(name, inputs, attributes, message):
    with pytest.raises(InvalidInputError, match=message):
        ml(name, *inputs, **attributes)
