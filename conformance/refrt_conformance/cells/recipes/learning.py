"""The domains ai.onnx.ml and ai.onnx.preview.training."""

import math
from typing import Any

import numpy as np

from refrt.values import dtypes
from refrt_conformance.cells.sources import (
    FLOATS,
    INTEGERS,
    NUMBERS,
    among,
    anything,
    given,
    mapping,
    positive,
    small,
    some,
)
from refrt_conformance.cells.variants import Given, computes, excuse, moves

_STRING, _INT64, _FLOAT32 = [dtypes.STRING], [dtypes.INT64], [dtypes.FLOAT32]
_SAMPLES = some(6, 3)
_NAMES, _WORDS, _CODES = ["cat", "dog", "ünï"], among(["cat", "dog", "ünï", "other"], 2, 5), among([0, 2, 7, 9], 2, 5)

moves("ArrayFeatureExtractor", plain=Given(anything(2, 5), [4, 0, 0]), deep=Given(anything(2, 3, 4), [2]))
moves("Binarizer", plain=Given(among([-2, 0, 1, 3], 3, 5)), threshold=Given(among([-2, 1, 2], 9), threshold=1))
computes(
    "Scaler", plain=Given(_SAMPLES, offset=small(3), scale=some(3)), shared=Given(_SAMPLES, offset=[0.5], scale=[-2])
)
computes(
    "Normalizer",
    plain=Given(positive(4, 3)),
    sum=Given(positive(4, 3), norm="L1"),
    euclidean=Given(positive(5), norm="L2"),
    zeros=Given([[0, 0], [1, 3]], norm="L1"),
)
moves(
    "Imputer",
    plain=Given(among([0, 1, 2], 4, 3), imputed_value_floats=[7, 8, 9], replaced_value_float=1).only(FLOATS),
    missing=Given(among([1, math.nan], 4, 3), imputed_value_floats=[0.5], replaced_value_float=math.nan).only(FLOATS),
    integers=Given(among([0, 1, 2], 4, 3), imputed_value_int64s=[7, 8, 9], replaced_value_int64=2).only(INTEGERS),
)
computes("FeatureVectorizer", plain=Given(some(2, 3), some(2, 1), inputdimensions=[3, 1]))
moves(
    "CategoryMapper",
    plain=Given(_WORDS, cats_strings=_NAMES, cats_int64s=[7, 0, 2], default_int64=-5).only(_STRING),
    to_names=Given(_CODES, cats_strings=_NAMES, cats_int64s=[7, 0, 2], default_string="none").only(_INT64),
)
moves(
    "LabelEncoder",
    classes=Given(_WORDS, classes_strings=_NAMES, default_int64=-5).only(_STRING),
    positions=Given(_CODES, classes_strings=_NAMES, default_string="none").only(_INT64),
    strings=Given(_WORDS, keys_strings=_NAMES, values_int64s=[7, 0, 2**55 + 1], default_int64=-5).only(_STRING),
    integers=Given(_CODES, keys_int64s=[7, 0, 2], values_floats=[0.5, 1, -2], default_float=9).only(_INT64),
    floats=Given(_CODES, keys_floats=[7, 0, 2], values_strings=_NAMES, default_string="none").only(_FLOAT32),
    tensors=Given(
        _CODES,
        keys_tensor=given([7, 0, 2]),
        values_tensor=given([1, 2, 3]).of(np.int64),
        default_tensor=given([-1]).of(np.int64),
    ).only(NUMBERS),
)
moves(
    "OneHotEncoder",
    plain=Given(_CODES, cats_int64s=[7, 0, 2]).only(NUMBERS),
    words=Given(_WORDS, cats_strings=_NAMES).only(_STRING),
    all_known=Given([2, 0], cats_int64s=[0, 2], zeros=0).only(NUMBERS),
)
moves(
    "ZipMap", plain=Given(_SAMPLES, classlabels_strings=_NAMES), numbered=Given(_SAMPLES, classlabels_int64s=[7, 0, 2])
)
moves(
    "DictVectorizer",
    plain=Given(mapping(["dog", "cat"], some(2)), string_vocabulary=_NAMES),
    numbered=Given(mapping([2, 7], some(2)), int64_vocabulary=[7, 0, 2]),
)
_NUMERALS = among(["1", "20", "-3"], 3)
moves(
    "CastMap",
    plain=Given(mapping([4, 0, 2], some(3))).only(_FLOAT32),
    sparse=Given(mapping([4, 0, 2], among([1, -3], 3)), cast_to="TO_INT64", map_form="SPARSE", max_map=6).only(
        _FLOAT32
    ),
    parsed=Given(mapping([4, 0, 2], _NUMERALS)).only(_STRING),
    kept=Given(mapping([4, 0, 2], _NUMERALS), cast_to="TO_STRING").only(_STRING),
)

_LINEAR = {"coefficients": small(9), "intercepts": small(3)}
computes(
    "LinearRegressor",
    plain=Given(_SAMPLES, targets=3, **_LINEAR),
    single=Given(_SAMPLES, coefficients=small(3)),
    softmax=Given(_SAMPLES, targets=3, post_transform="SOFTMAX", **_LINEAR),
)
computes(
    "LinearClassifier",
    plain=Given(_SAMPLES, classlabels_ints=[7, 0, 2], **_LINEAR).outputs(2),
    softmax=Given(_SAMPLES, classlabels_strings=_NAMES, multi_class=1, post_transform="SOFTMAX", **_LINEAR).outputs(2),
    logistic=Given(_SAMPLES, classlabels_ints=[7, 0, 2], post_transform="LOGISTIC", **_LINEAR).outputs(2),
)

_SUPPORT = {"support_vectors": small(12), "kernel_params": [0.25, 0.5, 2]}
_CONTESTS = {"coefficients": small(8), "rho": small(3), "vectors_per_class": [1, 2, 1], **_SUPPORT}
for _kernel in "RBF", "LINEAR", "POLY", "SIGMOID":
    _call = Given(_SAMPLES, kernel_type=_kernel, n_supports=4, coefficients=small(4), rho=small(1), **_SUPPORT)
    computes("SVMRegressor", **{_kernel.lower(): _call})
    _call = Given(_SAMPLES, kernel_type=_kernel, classlabels_ints=[7, 0, 2], **_CONTESTS)
    computes("SVMClassifier", **{_kernel.lower(): _call.outputs(2)})
computes(
    "SVMRegressor",
    one_class=Given(_SAMPLES, coefficients=small(3), rho=small(1), one_class=1),
    logistic=Given(_SAMPLES, coefficients=small(3), rho=small(1), kernel_params=[0, 0, 0], post_transform="LOGISTIC"),
)
computes(
    "SVMClassifier",
    probabilities=Given(
        _SAMPLES,
        kernel_type="RBF",
        classlabels_strings=_NAMES,
        prob_a=[-1, -2, -1.5],
        prob_b=small(3),
        post_transform="NONE",
        **_CONTESTS,
    ).outputs(2),
)

# Two trees: the first has the branches 0 and 2, the second the branch 0. Features often equal a threshold.
_FEATURES = among([-1, 0, 1, 2], 12, 3)
_WITH_MISSING = among([-1, 1, 2, math.nan], 12, 3)
_THRESHOLDS = [0, 0, 1, 0, 0, 1, 0, 0]


def _trees(prefix: str, modes: str = "LEQ GT LT", *, tensors: bool = False, **more: Any) -> dict[str, Any]:
    first, second, third = (f"BRANCH_{mode}" for mode in modes.split())
    numbers = {"nodes_values": given(_THRESHOLDS), "nodes_hitrates": given([1] * 8), "base_values": small(3)}
    numbers[f"{prefix}_weights"] = some(10, low=0.1, high=2)
    return {
        "nodes_treeids": [0, 0, 0, 0, 0, 1, 1, 1],
        "nodes_nodeids": [0, 1, 2, 3, 4, 0, 1, 2],
        "nodes_modes": [first, "LEAF", second, "LEAF", "LEAF", third, "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 2, 0, 0, 1, 0, 0],
        "nodes_truenodeids": [1, 0, 3, 0, 0, 1, 0, 0],
        "nodes_falsenodeids": [2, 0, 4, 0, 0, 2, 0, 0],
        f"{prefix}_treeids": [0] * 6 + [1] * 4,
        f"{prefix}_nodeids": [1, 1, 3, 3, 4, 4, 1, 1, 2, 2],
        f"{prefix}_ids": [0, 1, 0, 2, 0, 1, 1, 2, 1, 2],
        **{name + "_as_tensor" * tensors: values for name, values in numbers.items()},
        **more,
    }


_TRACKS = {"nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 1, 0, 0]}
for _operator, _prefix, _outputs, _labels in (
    ("TreeEnsembleRegressor", "target", 1, {"n_targets": 3}),
    ("TreeEnsembleClassifier", "class", 2, {"classlabels_int64s": [7, 0, 2]}),
):
    computes(
        _operator,
        plain=Given(_FEATURES, **_trees(_prefix, **_labels)).outputs(_outputs),
        equality=Given(_FEATURES, **_trees(_prefix, "GTE EQ NEQ", **_labels)).outputs(_outputs),
        softmax=Given(_FEATURES, post_transform="SOFTMAX", **_trees(_prefix, **_labels)).outputs(_outputs),
        missing=Given(_WITH_MISSING, **_TRACKS, **_trees(_prefix, **_labels)).outputs(_outputs).only(FLOATS),
        tensors=Given(_FEATURES, **_trees(_prefix, tensors=True, **_labels)).outputs(_outputs).only(FLOATS),
    )
computes("TreeEnsembleClassifier", names=Given(_FEATURES, classlabels_strings=_NAMES, **_trees("class")).outputs(2))
for _function in "AVERAGE", "MIN", "MAX":
    _call = Given(_FEATURES, aggregate_function=_function, n_targets=3, **_trees("target"))
    computes("TreeEnsembleRegressor", **{_function.lower(): _call})


def _ensemble(x: Any, modes: list[int], **more: Any) -> Given:
    """The same two trees, with the branches and the leaves numbered apart."""
    return Given(
        x,
        n_targets=2,
        tree_roots=[0, 2],
        nodes_modes=given(modes).of(np.uint8),
        nodes_featureids=[0, 2, 1],
        nodes_splits=given([0, 1, 1]),
        nodes_truenodeids=[0, 1, 3],
        nodes_trueleafs=[1, 1, 1],
        nodes_falsenodeids=[1, 2, 4],
        nodes_falseleafs=[0, 1, 1],
        leaf_targetids=[0, 1, 0, 1, 0],
        leaf_weights=positive(5),
        **more,
    )


computes(
    "TreeEnsemble",
    plain=_ensemble(_FEATURES, [0, 3, 1], nodes_hitrates=given([1, 1, 1]).of(np.float32)),
    average=_ensemble(_FEATURES, [2, 4, 5], aggregate_function=0),
    softmax=_ensemble(_FEATURES, [0, 3, 1], post_transform=1),
    members=_ensemble(_FEATURES, [6, 0, 6], membership_values=given([-1, 2, math.nan, 1, math.nan])),
    missing=_ensemble(_WITH_MISSING, [0, 3, 1], nodes_missing_value_tracks_true=[1, 0, 1]),
)

_RATE = some(low=0.1, high=0.5)
_ONE = some(2, 3), some(2, 3), positive(2, 3)
_TWO = some(3), some(2), some(3), some(2), positive(3), positive(2)
computes(
    "Adagrad",
    plain=Given(_RATE, 0, *_ONE).outputs(2),
    decayed=Given(_RATE, 3, *_TWO, decay_factor=0.25, epsilon=0.125, norm_coefficient=0.5).outputs(4),
)
computes(
    "Adam",
    plain=Given(_RATE, 0, *_ONE, positive(2, 3)).outputs(3),
    corrected=Given(
        *(_RATE, 3, *_ONE, positive(2, 3)),
        alpha=0.75,
        beta=0.5,
        epsilon=0.125,
        norm_coefficient=0.5,
        norm_coefficient_post=0.25,
    ).outputs(3),
)
computes(
    "Momentum",
    plain=Given(_RATE, 0, *_ONE, alpha=0.75, beta=0.5, mode="standard", norm_coefficient=0.25).outputs(2),
    nesterov=Given(_RATE, 2, *_TWO, alpha=0.75, beta=0.5, mode="nesterov", norm_coefficient=0.25).outputs(4),
)
computes(
    "Gradient",
    plain=Given(some(2, 3), some(3), xs=["x0", "x1"], y="loss")
    .after("product = Mul(x0, x1)", "bounded = Tanh(product)", "loss = ReduceSum <keepdims = 0> (bounded)")
    .outputs(2)
    .only(FLOATS),
    held=Given(some(2, 3), some(2, 3), xs=["x0"], zs=["x1"], y="loss")
    .after("product = Mul(x0, x1)", "loss = ReduceMean <keepdims = 0> (product)")
    .only(FLOATS),
)
excuse("Gradient", "The first input is a variable to differentiate by, and only floats have a gradient.")
