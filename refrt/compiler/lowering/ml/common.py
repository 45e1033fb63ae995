"""What the models share: their features, linear scores, labels and transforms."""

import functools
import math

import numpy as np
import onnx_ir as ir

from refrt.compiler.ir.tensors import Constant, Tensor, need, where
from refrt.compiler.lowering.indexing import take
from refrt.compiler.lowering.products import multiply
from refrt.compiler.lowering.reductions import position_of
from refrt.compiler.lowering.table import Attributes, Site, lowers
from refrt.model import graphs
from refrt.ops.ml.common import TRANSFORMS, Transform
from refrt.ops.ml.linear import Affine
from refrt.values.arrays import Array
from refrt.values.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32, INT64

FEATURES = frozenset({FLOAT16, FLOAT32, FLOAT64, INT32, INT64})
_FEW_SCORES = 8
_EXACT_INTEGERS = 2**53

lowers_ml = functools.partial(lowers, domain="ai.onnx.ml", types=FEATURES)


def _odd_transform(node: ir.Node, attributes: Attributes) -> str | None:
    given = attributes["post_transform"]
    name = given if isinstance(given, str) else list(TRANSFORMS)[given]
    in_double = graphs.dtype_of(node.outputs[-1]) == FLOAT64
    return "it has no kernel for this post_transform" if name == "PROBIT" or (in_double and name != "NONE") else None


lowers_model = functools.partial(lowers_ml, declines=_odd_transform)


def as_floats(x: Tensor) -> Tensor:
    """Integers become float64. One that this would round is left to the reference kernels."""
    if x.dtype == INT64:
        x = x.apply("unless", (x > _EXACT_INTEGERS).apply("or", x < -_EXACT_INTEGERS))
    return x if x.dtype.kind == "f" else x.cast(FLOAT64)


def samples(x: Tensor) -> Tensor:
    """Floats, [rows, features]. A vector is one row."""
    need(x.rank in (1, 2), "the input is no matrix")
    return as_floats(x if x.rank == 2 else x.reshape([1, *x.shape]))


def weighed(x: Tensor, weights: Array, site: Site) -> Tensor:
    """Rows times a matrix, as float64. Many columns of float32 take the quick product, whose sums are float32."""
    rows, inner = x.shape
    need(inner == len(weights), "the model takes another number of features")
    if x.dtype == FLOAT32 and weights.shape[1] > _FEW_SCORES:
        return multiply(x, Constant.of(weights.astype(np.float32)), site).cast(FLOAT64)
    terms = x.reshape([rows, 1, inner]).broadcast_to((rows, weights.shape[1], inner)).cast(FLOAT64)
    return (terms * Constant.of(weights.T)).reduce("sum", [2]).reshape([rows, weights.shape[1]])


def affine(x: Tensor, model: Affine, site: Site) -> Tensor:
    return weighed(x, model.weights, site) + Constant.of(model.intercepts)


def both_classes(margin: Tensor) -> Tensor:
    return margin * Constant.of(np.array([-1, 1], margin.dtype))


def best_label(scores: Tensor, labels: Array) -> Tensor:
    """The first of equal scores wins."""
    best = position_of("largest", scores, 1).reshape(scores.shape[:1])
    if np.array_equal(labels, np.arange(len(labels))):
        return best
    return take(Constant.of(labels), {0: best}, [None], best.shape)


def transformed(scores: Tensor, transform: Transform) -> Tensor:
    """Only the exponential is taken in float32."""
    if transform.name == "NONE":
        return scores
    if transform.name == "LOGISTIC":
        return scores.cast(FLOAT32).apply("sigmoid")
    counted = where(scores.equals(0), -math.inf, scores) if transform.name == "SOFTMAX_ZERO" else scores
    e = (counted - counted.reduce("peak", [1])).cast(FLOAT32).apply("exp")
    shares = e / e.reduce("sum", [1])
    return shares if counted is scores else where(scores.equals(0), 0, shares)
