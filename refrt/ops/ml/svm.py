"""Support vector machines, in the layout of libsvm, which the operators were made to carry."""

import itertools

import numpy as np

from refrt.errors import InvalidModelError
from refrt.ops.activations import sigmoid
from refrt.ops.checks import one_of
from refrt.ops.ml.common import (
    OptionalFloats,
    OptionalInts,
    OptionalStrings,
    both_classes,
    check_length,
    doubles,
    exactly_one,
    matrix,
    ml_op,
    samples,
    transform,
)
from refrt.ops.ml.linear import Affine
from refrt.values.arrays import Array

_LEAST_PROBABILITY = 1e-7
_COUPLING_TOLERANCE = 0.005
_COUPLING_ROUNDS = 100


class _Similarity:
    """The kernel function between each sample and each support vector."""

    def __init__(
        self, kernel_type: str, kernel_params: OptionalFloats, support_vectors: OptionalFloats, count: int
    ) -> None:
        self._type = one_of("kernel_type", kernel_type, ("LINEAR", "POLY", "RBF", "SIGMOID"))
        check_length("kernel_params", kernel_params or (), 0, 3)
        self._gamma, self._offset, self._degree = kernel_params or (0.0, 0.0, 0.0)
        vectors = matrix("support_vectors", support_vectors, count)
        # Distances come from dot products, which cancel less near the origin.
        self._origin = vectors.mean(0) if kernel_type == "RBF" else 0.0
        self._vectors = (vectors - self._origin).T
        self._squares = np.square(self._vectors).sum(0)

    def __call__(self, x: Array) -> Array:
        x = samples(x, len(self._vectors)) - self._origin
        result: Array = x @ self._vectors
        if self._type == "POLY":
            result = (self._gamma * result + self._offset) ** self._degree
        elif self._type == "SIGMOID":
            result = np.tanh(self._gamma * result + self._offset)
        elif self._type == "RBF":
            distances = np.square(x).sum(1, keepdims=True) - 2 * result + self._squares
            result = np.exp(-self._gamma * np.maximum(distances, 0))
        return result


@ml_op("SVMRegressor")
class SVMRegressor:
    """Without support vectors, the coefficients weigh the features themselves."""

    def __init__(
        self,
        *,
        coefficients: OptionalFloats,
        kernel_params: OptionalFloats,
        kernel_type: str,
        n_supports: int,
        one_class: int,
        post_transform: str,
        rho: OptionalFloats,
        support_vectors: OptionalFloats,
    ) -> None:
        self._similarity = None
        if n_supports:
            check_length("coefficients", coefficients or (), n_supports)
            self._similarity = _Similarity(kernel_type, kernel_params, support_vectors, n_supports)
        self._scores = Affine(coefficients, rho, 1)
        self._one_class, self._transform = one_class, transform(post_transform)

    def __call__(self, x: Array) -> Array:
        scores = self._scores(x if self._similarity is None else self._similarity(x))
        return self._transform(np.where(scores > 0, 1.0, -1.0) if self._one_class else scores)


@ml_op("SVMClassifier")
class SVMClassifier:
    """One contest for each pair of classes; the class with the most wins is the label.

    Without support vectors, it is a linear model with a row of coefficients for each class.
    """

    def __init__(
        self,
        *,
        classlabels_ints: OptionalInts,
        classlabels_strings: OptionalStrings,
        coefficients: OptionalFloats,
        kernel_params: OptionalFloats,
        kernel_type: str,
        post_transform: str,
        prob_a: OptionalFloats,
        prob_b: OptionalFloats,
        rho: OptionalFloats,
        support_vectors: OptionalFloats,
        vectors_per_class: OptionalInts,
    ) -> None:
        self._labels = exactly_one(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
        self._transform = transform(post_transform)
        classes = len(self._labels)
        self._linear = None
        if not vectors_per_class or not any(vectors_per_class):
            self._linear = Affine(coefficients, [*rho] * classes if rho and len(rho) == 1 else rho, classes)
            return
        if len(vectors_per_class) != classes or classes < 2 or min(vectors_per_class) < 0:
            raise InvalidModelError("vectors_per_class must hold a count for each of two or more classes.")
        count = sum(vectors_per_class)
        self._similarity = _Similarity(kernel_type, kernel_params, support_vectors, count)
        check_length("coefficients", coefficients or (), (classes - 1) * count)
        self._coefficients = matrix("coefficients", coefficients, classes - 1)
        bounds = itertools.pairwise(itertools.accumulate(vectors_per_class, initial=0))
        self._spans = [slice(start, stop) for start, stop in bounds]
        self._rho, self._prob_a, self._prob_b = doubles(rho), doubles(prob_a), doubles(prob_b)
        check_length("rho", self._rho, classes * (classes - 1) // 2)
        check_length("prob_a", self._prob_a, 0, len(self._rho))
        check_length("prob_b", self._prob_b, len(self._prob_a))
        self._first, self._second = np.triu_indices(classes, 1)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        if self._linear is not None:
            scores = self._linear(x)
            return self._labels[scores.argmax(1)], self._transform(scores)
        scores = self._margins(x)
        winners = np.where(scores > 0, self._first, self._second)
        wins = np.zeros((len(scores), len(self._labels)), np.int64)
        np.add.at(wins, (np.arange(len(scores))[:, None], winners), 1)
        if len(self._prob_a):
            scores = self._probabilities(scores)
        elif len(self._labels) == 2:
            scores = both_classes(scores)
        return self._labels[wins.argmax(1)], self._transform(scores)

    def _margins(self, x: Array) -> Array:
        similarity = self._similarity(x)
        # shares[n, i, k] is what class i's vectors add to its contest with the k-th of the other classes.
        shares = np.stack([similarity[:, span] @ self._coefficients[:, span].T for span in self._spans], axis=1)
        return shares[:, self._first, self._second - 1] + shares[:, self._second, self._first] + self._rho

    def _probabilities(self, margins: Array) -> Array:
        first_wins = sigmoid(-(margins * self._prob_a + self._prob_b)).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
        beats = np.zeros((len(margins), len(self._labels), len(self._labels)))
        beats[:, self._first, self._second] = first_wins
        beats[:, self._second, self._first] = 1 - first_wins
        return _coupled(beats)


def _coupled(beats: Array) -> Array:
    """Class probabilities from pairwise ones, by the second method of Wu, Lin and Weng (2004).

    It minimizes p'Qp on the simplex one coordinate at a time. Trained models' outputs depend on libsvm's early stop,
    so each sample stops by the same rule.
    """
    count, classes, _ = beats.shape
    q = -beats * beats.swapaxes(1, 2)
    q[:, np.arange(classes), np.arange(classes)] = np.square(beats).sum(1)
    p = np.full((count, classes), 1 / classes)
    for _ in range(_COUPLING_ROUNDS):
        qp = np.einsum("nij,nj->ni", q, p)
        unsettled = np.abs(qp - (p * qp).sum(1, keepdims=True)).max(1) >= _COUPLING_TOLERANCE / classes
        if not unsettled.any():
            break
        for k in range(classes):
            qp = np.einsum("nij,nj->ni", q, p)
            p[:, k] += unsettled * ((p * qp).sum(1) - qp[:, k]) / q[:, k, k]
            p /= p.sum(1, keepdims=True)
    return p
