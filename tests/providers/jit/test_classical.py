import numpy as np
import pytest
from onnx import numpy_helper

import refrt
from refrt.errors import InvalidInputError
from refrt.ops.ml.forest import MODES
from refrt.providers.jit.kernels.trees import Sweep, Walk
from tests.providers.jit.twins import TARGETS, check, load, machine_of, random, traces_of
from tests.support import node_model

EDGES = [-np.inf, -3e38, -1, -1e-45, -0.0, 0.0, 1e-45, 0.1, 1, 1 + 2**-23, 2, 16777217, 3e38, np.inf, np.nan]
ROWS = (1, 7, 9, 70, 203)


def ml(name, *inputs, opset=3, **attributes):
    model, feeds = node_model(name, inputs, domain="ai.onnx.ml", opset=opset, **attributes)
    for value in model.graph.input:
        if dims := value.type.tensor_type.shape.dim:
            dims[0].dim_param = "N"
    return model, feeds


def check_ml(name, x, **attributes):
    """Holds the node against its twin for several numbers of rows."""
    model, feeds = ml(name, x, **attributes)
    return check(model, *(dict.fromkeys(feeds, x[:rows]) for rows in (len(x), 1)), targets=TARGETS[:1])


def features(rows, dtype=np.float32, columns=4):
    values = np.random.default_rng(rows).choice([*EDGES, np.float32(0.1)], (rows, columns))
    return (values if np.dtype(dtype).kind == "f" else np.nan_to_num(values).clip(-(2**24), 2**24 + 1)).astype(dtype)


def ensemble(seed, dtype, trees=11, branches=9, shares=0.0, **attributes):
    """A TreeEnsemble of every mode. `shares` is how often a link goes to any later branch, even another tree's."""
    rng, count = np.random.default_rng(seed), trees * branches
    links = np.stack([rng.integers(0, 20, (2, count)), np.ones((2, count), int)])
    for node in range(count):
        for side in range(2):
            child = node + node % branches + 1 + side
            if rng.random() < shares and node + 1 < count:
                links[:, side, node] = rng.integers(node + 1, count), 0
            elif child // branches == node // branches:
                links[:, side, node] = child, 0
    modes = rng.integers(0, MODES.index("LEAF"), count)
    sets = [[*rng.choice(EDGES[:-1], rng.integers(0, 6)), np.nan] for _ in range((modes == 6).sum())]
    return {
        "opset": 5,
        "n_targets": 3,
        "tree_roots": list(range(0, count, branches)),
        "nodes_modes": numpy_helper.from_array(modes.astype(np.uint8)),
        "nodes_featureids": rng.integers(0, 4, count).tolist(),
        "nodes_splits": numpy_helper.from_array(rng.choice(EDGES, count).astype(dtype)),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, count).tolist(),
        "nodes_truenodeids": links[0, 0].tolist(),
        "nodes_trueleafs": links[1, 0].tolist(),
        "nodes_falsenodeids": links[0, 1].tolist(),
        "nodes_falseleafs": links[1, 1].tolist(),
        "membership_values": numpy_helper.from_array(np.concatenate(sets).astype(dtype)),
        "leaf_targetids": rng.integers(0, 3, 20).tolist(),
        "leaf_weights": numpy_helper.from_array(np.append(rng.standard_normal(19), 0).astype(dtype)),
        **attributes,
    }


def listed_trees(prefix, targets, seed=0, weights=None):
    """Full trees of seven nodes in the encoding before opset 5, with thresholds that float32 does not hold."""
    rng, trees = np.random.default_rng(seed), 12
    ids, leaves = np.tile(np.arange(7), trees), np.tile(np.repeat(np.arange(3, 7), len(targets)), trees)
    return {
        "nodes_treeids": np.repeat(np.arange(trees), 7).tolist(),
        "nodes_nodeids": ids.tolist(),
        "nodes_modes": [MODES[rng.integers(6)] if node < 3 else "LEAF" for node in ids],
        "nodes_featureids": rng.integers(0, 4, len(ids)).tolist(),
        "nodes_values_as_tensor": numpy_helper.from_array(rng.choice([*EDGES, 1e300, -1e300, 1e-300], len(ids))),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, len(ids)).tolist(),
        "nodes_truenodeids": (2 * ids + 1).tolist(),
        "nodes_falsenodeids": (2 * ids + 2).tolist(),
        f"{prefix}_treeids": np.repeat(np.arange(trees), 4 * len(targets)).tolist(),
        f"{prefix}_nodeids": leaves.tolist(),
        f"{prefix}_ids": list(targets) * 4 * trees,
        f"{prefix}_weights": (weights or rng.standard_normal)(len(leaves)).tolist(),
    }


def kernels_of(session):
    return {type(routine) for routine in machine_of(session)._linked} & {Walk, Sweep}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("target", TARGETS)
def test_forests_of_every_mode_give_the_very_bits_of_their_twin(dtype, target):
    used = set()
    for seed in range(12):
        attributes = ensemble(
            seed, dtype, shares=0.3 * (seed % 3 == 2), aggregate_function=(1, 1, 1, 0, 2, 3)[seed % 6]
        )
        model, feeds = ml("TreeEnsemble", features(1, dtype), **attributes)
        session, twin = load(model, target), refrt.load(model, providers=["reference"])
        for rows in ROWS:
            feeds = dict.fromkeys(feeds, features(rows, dtype))
            np.testing.assert_array_equal(*(next(iter(each.run(feeds).values())) for each in (session, twin)))
        assert session.counters.reference_fallbacks == 0
        assert traces_of(session) == 1
        used |= kernels_of(session)
    assert used == {Walk, Sweep}


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
def test_a_regressor_compares_features_with_wider_thresholds_exactly(dtype):
    for seed in range(3):
        trees = listed_trees("target", [0, 1], seed)
        check_ml("TreeEnsembleRegressor", features(203, dtype), n_targets=2, base_values=[1.0, -2.0], **trees)


def test_features_may_lie_by_column_or_be_one_row():
    model, feeds = ml("TreeEnsembleRegressor", features(70), n_targets=1, **listed_trees("target", [0]))
    check(model, dict.fromkeys(feeds, np.asfortranarray(features(70))), targets=TARGETS[:1])
    check(*ml("TreeEnsembleRegressor", features(1)[0], n_targets=1, **listed_trees("target", [0])), targets=TARGETS[:1])


def test_an_integer_that_float64_would_round_goes_to_the_reference_kernels():
    trees = listed_trees("target", [0]) | {"nodes_values_as_tensor": numpy_helper.from_array(np.full(84, 2.0**60))}
    model, feeds = ml("TreeEnsembleRegressor", np.full((3, 4), 2**60) + np.arange(-1, 2)[:, None], n_targets=1, **trees)
    (ours,), (twin,) = (refrt.load(model, providers=[name]).run(feeds).values() for name in ("jit", "reference"))
    np.testing.assert_array_equal(ours, twin)
    assert len(set(ours.flat)) == 3


def test_too_few_features_are_an_error():
    model, feeds = ml("TreeEnsembleRegressor", features(2, columns=3), n_targets=1, **listed_trees("target", [0]))
    with pytest.raises(InvalidInputError, match="read 4 features"):
        load(model).run(feeds)


@pytest.mark.parametrize(
    ("classes", "voted", "transform", "weights"),
    [
        (2, [0], "LOGISTIC", None),
        (2, [1], "NONE", lambda count: np.arange(count) % 3 / 24),
        (3, [0, 1, 2], "SOFTMAX", None),
        (3, [0, 2], "SOFTMAX_ZERO", None),
        (20, range(20), "NONE", lambda count: np.arange(count) % 7 // 6 / 12),
    ],
)
def test_tree_classifiers(classes, voted, transform, weights):
    trees, labels = listed_trees("class", voted, weights=weights), list(range(5, 5 + classes))
    check_ml(
        "TreeEnsembleClassifier", features(70), outputs=2, classlabels_int64s=labels, post_transform=transform, **trees
    )


def test_a_classifier_with_text_for_labels_is_compiled_too():
    trees = listed_trees("class", [0, 1, 2])
    model, feeds = ml("TreeEnsembleClassifier", features(70), outputs=2, classlabels_strings=["a", "é", ""], **trees)
    session, twin = load(model), refrt.load(model, providers=["reference"], optimization="none")
    assert [p.operator for p in session.placements if p.provider != "jit"] == ["ai.onnx.ml::CategoryMapper"]
    assert (session.outputs[0].name, session.outputs[0].dtype) == (twin.outputs[0].name, np.dtype(object))
    np.testing.assert_equal(session.run(feeds), twin.run(feeds))


@pytest.mark.parametrize(("classes", "rows", "transform"), [(2, 1, "LOGISTIC"), (3, 3, "SOFTMAX"), (12, 12, "NONE")])
def test_linear_models(classes, rows, transform):
    model = {
        "coefficients": random(rows * 21).tolist(),
        "intercepts": random(rows).tolist(),
        "post_transform": transform,
    }
    check_ml("LinearClassifier", random(40, 21), outputs=2, classlabels_ints=list(range(classes))[::-1], **model)
    check_ml("LinearRegressor", random(40, 21, dtype=np.int32) // 500, targets=rows, **model)


def machine(kernel, count):
    return {"kernel_type": kernel, "kernel_params": [0.25, 0.5, 3.0], "support_vectors": random(count * 5).tolist()}


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_regressors(kernel):
    weights = {
        "n_supports": 19,
        "coefficients": random(19).tolist(),
        "rho": [0.5],
        "one_class": int(kernel == "LINEAR"),
    }
    check_ml("SVMRegressor", random(33, 5), **weights, **machine(kernel, 19))


def svm_classifier(counts, calibrated):
    classes, pairs = len(counts), len(counts) * (len(counts) - 1) // 2
    model = machine("RBF", sum(counts)) | {
        "vectors_per_class": counts,
        "coefficients": random((classes - 1) * sum(counts)).tolist(),
        "rho": (random(pairs) / 8).tolist(),
        "classlabels_ints": list(range(3, 3 + classes)),
    }
    model |= {"prob_a": random(pairs, seed=1).tolist(), "prob_b": random(pairs, seed=2).tolist()} if calibrated else {}
    return model


@pytest.mark.parametrize(
    ("counts", "calibrated"), [([4, 5], False), ([4, 5], True), ([3, 2, 4], False), ([3] * 5, True)]
)
def test_support_vector_classifiers(counts, calibrated):
    x = random(33, 5)
    x[5, 2] = np.nan
    check_ml("SVMClassifier", x, outputs=2, **svm_classifier(counts, calibrated))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_preparing_features(dtype):
    x, is_float = (random(37, 4) * 3).round().astype(dtype), dtype != np.int64
    check_ml("Scaler", x, offset=[1.5, 0, -2, 1e3], scale=[0.25])
    check_ml("Binarizer", x, threshold=1.0)
    for norm in ("MAX", "L1", "L2"):
        check_ml("Normalizer", x * (np.arange(37)[:, None] != 3), norm=norm)
    if is_float:
        check_ml("Imputer", features(37, dtype), imputed_value_floats=[1.0, 2, 3, 4], replaced_value_float=np.nan)
    else:
        check_ml("Imputer", x, imputed_value_int64s=[9], replaced_value_int64=0)
    check(*ml("FeatureVectorizer", x, x[:, :2], x, inputdimensions=[3, 5, 4]), targets=TARGETS[:1])


@pytest.mark.parametrize("indices", [[1, 2], [3, 0, 3], 2])
def test_extracting_features(indices):
    for constant in ([], [1]):
        check(*ml("ArrayFeatureExtractor", random(9, 4), np.array(indices), constant=constant), targets=TARGETS[:1])


@pytest.mark.parametrize("indices", [[-1], [3, 4]])
def test_an_index_outside_the_features_is_an_error(indices):
    model, feeds = ml("ArrayFeatureExtractor", random(9, 4), np.array(indices), constant=[1])
    with pytest.raises(InvalidInputError, match="index"):
        load(model).run(feeds)


@pytest.mark.parametrize("opset", [2, 4])
def test_label_encoders_find_the_keys_that_their_twin_finds(opset):
    keys = [2.0, -0.0, 0.1, 2.0, -np.inf, 1.0, *[np.nan] * (opset == 4)]
    check_ml("LabelEncoder", features(40), opset=opset, keys_floats=keys, values_int64s=list(range(len(keys))))
    many = np.random.default_rng(0).integers(-300, 300, 200).tolist()
    x = random(50, 3, dtype=np.int64) // 3
    check_ml("LabelEncoder", x, opset=opset, keys_int64s=many, values_floats=random(200).tolist(), default_float=7.0)


def test_one_hot_encoders():
    check_ml("OneHotEncoder", features(40), cats_int64s=[2, 0, -1, 2, 16777216])
    model, feeds = ml("OneHotEncoder", np.array([1, 5]), cats_int64s=[1, 2], zeros=0)
    with pytest.raises(InvalidInputError, match="unknown"):
        load(model).run(feeds)
