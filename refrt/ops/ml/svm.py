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
    Transform,
    both_classes,
    check_length,
    doubles,
    exactly_one,
    matrix,
    ml_op,
    samples,
)
from refrt.ops.ml.linear import Affine
from refrt.values.arrays import Array

LEAST_PROBABILITY = 1e-7
COUPLING_TOLERANCE = 0.005
COUPLING_ROUNDS = 100


class Similarity:
    """The kernel function between each sample and each support vector."""

    def __init__(
        self, kernel_type: str, kernel_params: OptionalFloats, support_vectors: OptionalFloats, count: int
    ) -> None:
        self.type = one_of("kernel_type", kernel_type, ("LINEAR", "POLY", "RBF", "SIGMOID"))
        check_length("kernel_params", kernel_params or (), 0, 3)
        self.gamma, self.offset, self.degree = kernel_params or (0.0, 0.0, 0.0)
        self.support_vectors = vectors = matrix("support_vectors", support_vectors, count)
        # Distances come from dot products, which cancel less near the origin.
        self._origin = vectors.mean(0) if kernel_type == "RBF" else 0.0
        self._vectors = (vectors - self._origin).T
        self._squares = np.square(self._vectors).sum(0)

    def __call__(self, x: Array) -> Array:
        x = samples(x, len(self._vectors)) - self._origin
        result: Array = x @ self._vectors
        if self.type == "POLY":
            result = (self.gamma * result + self.offset) ** self.degree
        elif self.type == "SIGMOID":
            result = np.tanh(self.gamma * result + self.offset)
        elif self.type == "RBF":
            distances = np.square(x).sum(1, keepdims=True) - 2 * result + self._squares
            result = np.exp(-self.gamma * np.maximum(distances, 0))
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
        self.similarity = None
        if n_supports:
            check_length("coefficients", coefficients or (), n_supports)
            self.similarity = Similarity(kernel_type, kernel_params, support_vectors, n_supports)
        self.scores = Affine(coefficients, rho, 1)
        self.one_class, self.transform = one_class, Transform(post_transform)

    def __call__(self, x: Array) -> Array:
        scores = self.scores(x if self.similarity is None else self.similarity(x))
        return self.transform(np.where(scores > 0, 1.0, -1.0) if self.one_class else scores)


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
        self.labels = exactly_one(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
        self.transform = Transform(post_transform)
        classes = len(self.labels)
        self.linear = None
        if not vectors_per_class or not any(vectors_per_class):
            self.linear = Affine(coefficients, [*rho] * classes if rho and len(rho) == 1 else rho, classes)
            return
        if len(vectors_per_class) != classes or classes < 2 or min(vectors_per_class) < 0:
            raise InvalidModelError("vectors_per_class must hold a count for each of two or more classes.")
        count = sum(vectors_per_class)
        self.similarity = Similarity(kernel_type, kernel_params, support_vectors, count)
        check_length("coefficients", coefficients or (), (classes - 1) * count)
        self._coefficients = matrix("coefficients", coefficients, classes - 1)
        bounds = itertools.pairwise(itertools.accumulate(vectors_per_class, initial=0))
        self._spans = [slice(start, stop) for start, stop in bounds]
        self.rho, self.prob_a, self.prob_b = doubles(rho), doubles(prob_a), doubles(prob_b)
        check_length("rho", self.rho, classes * (classes - 1) // 2)
        check_length("prob_a", self.prob_a, 0, len(self.rho))
        check_length("prob_b", self.prob_b, len(self.prob_a))
        self.first, self.second = np.triu_indices(classes, 1)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        if self.linear is not None:
            scores = self.linear(x)
            return self.labels[scores.argmax(1)], self.transform(scores)
        scores = self._margins(x)
        winners = np.where(scores > 0, self.first, self.second)
        wins = np.zeros((len(scores), len(self.labels)), np.int64)
        np.add.at(wins, (np.arange(len(scores))[:, None], winners), 1)
        if len(self.prob_a):
            scores = self._probabilities(scores)
        elif len(self.labels) == 2:
            scores = both_classes(scores)
        return self.labels[wins.argmax(1)], self.transform(scores)

    def _margins(self, x: Array) -> Array:
        similarity = self.similarity(x)
        # shares[n, i, k] is what class i's vectors add to its contest with the k-th of the other classes.
        shares = np.stack([similarity[:, span] @ self._coefficients[:, span].T for span in self._spans], axis=1)
        return shares[:, self.first, self.second - 1] + shares[:, self.second, self.first] + self.rho

    def weights_by_contest(self) -> Array:
        """What each support vector adds to each margin, as [vectors, pairs of classes]."""
        weights = np.zeros((self._coefficients.shape[1], len(self.rho)))
        for contest, (first, second) in enumerate(zip(self.first, self.second, strict=True)):
            for own, other in ((first, second - 1), (second, first)):
                weights[self._spans[own], contest] = self._coefficients[other, self._spans[own]]
        return weights

    def _probabilities(self, margins: Array) -> Array:
        first_wins = sigmoid(-(margins * self.prob_a + self.prob_b)).clip(LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
        beats = np.zeros((len(margins), len(self.labels), len(self.labels)))
        beats[:, self.first, self.second] = first_wins
        beats[:, self.second, self.first] = 1 - first_wins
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
    for _ in range(COUPLING_ROUNDS):
        qp = np.einsum("nij,nj->ni", q, p)
        unsettled = np.abs(qp - (p * qp).sum(1, keepdims=True)).max(1) >= COUPLING_TOLERANCE / classes
        if not unsettled.any():
            break
        for k in range(classes):
            qp = np.einsum("nij,nj->ni", q, p)
            p[:, k] += unsettled * ((p * qp).sum(1) - qp[:, k]) / q[:, k, k]
            p /= p.sum(1, keepdims=True)
    return p
