"""Linear classifiers and regressors."""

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
from refrt.values.arrays import Array


class Affine:
    """`rows` linear functions of the features."""

    def __init__(self, coefficients: OptionalFloats, intercepts: OptionalFloats, rows: int) -> None:
        self._weights = matrix("coefficients", coefficients, rows).T
        self._intercepts = doubles(intercepts or [0] * rows)
        check_length("the list of intercepts", self._intercepts, rows)

    def __call__(self, x: Array) -> Array:
        return samples(x, len(self._weights)) @ self._weights + self._intercepts


@ml_op("LinearRegressor")
class LinearRegressor:
    def __init__(
        self, *, coefficients: OptionalFloats, intercepts: OptionalFloats, post_transform: str, targets: int
    ) -> None:
        self._scores = Affine(coefficients, intercepts, targets)
        self._transform = transform(post_transform)

    def __call__(self, x: Array) -> Array:
        return self._transform(self._scores(x))


@ml_op("LinearClassifier")
class LinearClassifier:
    """`multi_class` tells how the model was trained. Either way the best score wins, and `post_transform` scales it."""

    def __init__(
        self,
        *,
        classlabels_ints: OptionalInts,
        classlabels_strings: OptionalStrings,
        coefficients: OptionalFloats,
        intercepts: OptionalFloats,
        multi_class: int,
        post_transform: str,
    ) -> None:
        one_of("multi_class", multi_class, (0, 1))
        self._labels = exactly_one(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
        classes = len(self._labels)
        self._single_margin = classes == 2 and len(intercepts or ()) == 1
        self._scores = Affine(coefficients, intercepts, 1 if self._single_margin else classes)
        self._transform = transform(post_transform)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        scores = both_classes(self._scores(x)) if self._single_margin else self._scores(x)
        return self._labels[scores.argmax(1)], self._transform(scores)
