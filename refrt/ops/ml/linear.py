"""Linear classifiers and regressors."""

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
from refrt.values.arrays import Array


class Affine:
    """`rows` linear functions of the features."""

    def __init__(self, coefficients: OptionalFloats, intercepts: OptionalFloats, rows: int) -> None:
        self.weights = matrix("coefficients", coefficients, rows).T
        self.intercepts = doubles(intercepts or [0] * rows)
        check_length("the list of intercepts", self.intercepts, rows)

    def __call__(self, x: Array) -> Array:
        return samples(x, len(self.weights)) @ self.weights + self.intercepts


@ml_op("LinearRegressor")
class LinearRegressor:
    def __init__(
        self, *, coefficients: OptionalFloats, intercepts: OptionalFloats, post_transform: str, targets: int
    ) -> None:
        self.scores = Affine(coefficients, intercepts, targets)
        self.transform = Transform(post_transform)

    def __call__(self, x: Array) -> Array:
        return self.transform(self.scores(x))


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
        self.labels = exactly_one(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
        classes = len(self.labels)
        self.single_margin = classes == 2 and len(intercepts or ()) == 1
        self.scores = Affine(coefficients, intercepts, 1 if self.single_margin else classes)
        self.transform = Transform(post_transform)

    def __call__(self, x: Array) -> tuple[Array, Array]:
        scores = both_classes(self.scores(x)) if self.single_margin else self.scores(x)
        return self.labels[scores.argmax(1)], self.transform(scores)
