"""The kinds of heavy work, as plain data. A back end decides how each is computed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refrt.compiler.ir.sizes import Dim, matches, pinned, shapes_match
from refrt.compiler.ir.tensors import Anchor, Apply, Constant, Order, Tensor, broadcast_shapes, extent, need
from refrt.ops.ml.forest import Forest
from refrt.ops.windows import Window, counts_of
from refrt.values.arrays import Array
from refrt.values.dtypes import FLOAT32, FLOAT64, INT32, INT64, DType

_LARGEST_STEP = 1 << 20


def _sums_of(x: Tensor) -> DType:
    return FLOAT32 if x.is_float else INT32


class WeightProduct(Anchor):
    """[..., rows, inner] times constant matrices, [..., inner, columns].

    Integers are multiplied exactly, after `zero_point` is taken off the left side.
    """

    def __init__(self, left: Tensor, right: Constant, zero_point: Tensor | None = None) -> None:
        need(left.shape[-1] == right.shape[-2], "the inner sizes differ")
        shape = (*broadcast_shapes(left.shape[:-2], right.shape[:-2]), *left.shape[-2:-1], right.shape[-1])
        super().__init__(shape, _sums_of(left), [left, zero_point] if zero_point else [left])
        need(not right.is_empty or self.is_empty, "the inner size is 0")
        self.left, self.right, self.zero_point = left, right, zero_point
        self.regroups = right.rank == 2 and zero_point is None

    def reshape(self, shape: Sequence[Dim]) -> Tensor:
        """Regrouping the rows before the product lets what follows the reshape be its epilogue."""
        if self.is_shared or not self.regroups or not shape or not matches(shape[-1], self.shape[-1]):
            return super().reshape(shape)
        regrouped = WeightProduct(self.left.reshape([*shape[:-1], self.left.shape[-1]]), self.right)
        regrouped.label = self.label
        return regrouped


class Band(NamedTuple):
    """Row i of a matrix is zero, but for `before` columns before column `first + i` and `after` columns after it.

    A bound of -1 is none. `first` is int64, and broadcasts over the batch axes and two of size 1.
    """

    first: Tensor
    before: int
    after: int


class Truncated(Apply):
    """Matrices that are zero from row `counts` on, whatever `whole` holds there. A product may stop at that row."""

    def __init__(self, whole: Tensor, rows: Tensor, counts: Tensor) -> None:
        super().__init__("where", [rows < counts, whole, whole.lift(0)], whole.dtype)
        self.whole, self.counts = whole, counts


class ValueProduct(Anchor):
    """A product of two computed float tensors, each of at least two axes.

    `band` is a fact about the left one, which a back end may use to skip work.
    """

    can_score = True

    def __init__(self, left: Tensor, right: Tensor, order: Order | None, band: Band | None = None) -> None:
        need(left.shape[-1] == right.shape[-2], "the inner sizes differ")
        shape = (*broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
        super().__init__(shape, left.dtype, [left, right], order if order and len(order) == len(shape) else None)
        self.left, self.right, self.band = left, right, band

    def attends_to(self, weights: Tensor) -> bool:
        return weights is self.left and shapes_match(weights.shape[:-1], self.shape[:-1])


class BlockProduct(Anchor):
    """A product with weights of a few bits, each block of which has a scale and a zero point.

    `codes` is [columns, blocks, bytes], and `left` has a whole number of blocks. With `may_round_left`, a back end may
    round each block of `left` to 8 bits.
    """

    def __init__(
        self, left: Tensor, codes: Constant, scales: Constant, zeros: Constant | None, bits: int, may_round_left: bool
    ) -> None:
        super().__init__((*left.shape[:-1], codes.shape[0]), FLOAT32, [left])
        self.left, self.codes, self.scales, self.zeros, self.bits = left, codes, scales, zeros, bits
        self.block_size, self.may_round_left = codes.sizes[2] * 8 // bits, may_round_left

    def zero_points(self) -> Array:
        """A byte for each, as [columns, blocks]."""
        columns, blocks, _ = self.codes.sizes
        if self.zeros is None:
            return np.broadcast_to(np.uint8(1 << self.bits - 1), (columns, blocks))
        shifted = self.zeros.load().reshape(columns, -1, 1) >> np.arange(0, 8, self.bits, dtype=np.uint8)
        return (shifted & (1 << self.bits) - 1).reshape(columns, -1)[:, :blocks]


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def single_taps(size: Dim) -> Window:
    """The window that leaves an axis as it is."""
    return Window(size, 1, 1, 1, 0, 0, size)  # type: ignore[arg-type]


class OverImage(Anchor):
    """Work on the windows of an image, which is the first input. The result lies channels-last."""

    def __init__(self, inputs: Sequence[Tensor], channels: int, windows: Sequence[Window], dtype: DType) -> None:
        shape = (inputs[0].shape[0], channels, *map(extent, counts_of(windows)))
        super().__init__(shape, dtype, inputs, channels_last(len(shape)))
        self.image, self.windows = inputs[0], windows


class Convolution(OverImage):
    """`weights` is [filters, channels of a group, kernel...], and the padding counts as zero.

    Integers are multiplied exactly, after `zero_point` is taken off the image.
    """

    def __init__(
        self, x: Tensor, weights: Constant, groups: int, windows: Sequence[Window], zero_point: Tensor | None = None
    ) -> None:
        super().__init__([x, zero_point] if zero_point else [x], weights.sizes[0], windows, _sums_of(x))
        self.weights, self.groups, self.zero_point = weights, groups, zero_point


class PerChannel(OverImage):
    """Pooling or a depthwise convolution, over one or two spatial axes. `weights` is [channels, 1, kernel...].

    It computes in the type of the weights. Without any, it sums in float64, where no sum of a mean overflows.
    """

    def __init__(
        self, x: Tensor, windows: Sequence[Window], fill: Tensor, reduction: str, weights: Constant | None = None
    ) -> None:
        need(all(window.stride * window.dilation < _LARGEST_STEP for window in windows), "a step is huge")
        channels = pinned(x.shape[1])
        self.padding = (
            Constant.of(np.full(channels, fill.load()))
            if isinstance(fill, Constant)
            else fill.broadcast_to((channels,))
        )
        """The pixel that a tap outside the image reads."""
        dtype = weights.dtype if weights else FLOAT64 if reduction == "sum" else x.dtype
        super().__init__([x, self.padding], channels, windows, dtype)
        self.reduction, self.weights = reduction, weights


class Running(Anchor):
    """Running sums or products along an axis, in 64 bits, as the reference kernels keep them."""

    def __init__(self, op: str, x: Tensor, axis: int, exclusive: int = 0, reverse: int = 0) -> None:
        super().__init__(x.shape, FLOAT64 if x.is_float else np.dtype(f"{x.dtype.kind}8"), [x], x.order)
        self.op, self.axis, self.exclusive, self.reverse = op, axis, bool(exclusive), bool(reverse)


class Scattered(Anchor):
    """The inverse of `Take`: `indices` and `kept` say, in the same way, where in `x` each update goes.

    The inputs are `x`, the updates and the indices. `op` combines an update with the present value. Without one, the
    last of equal indices wins. The scheduler may give it the very buffer of `x`, and then nothing is to be copied.
    """

    may_overwrite = False
    """Whether it may be written over an input of the run. The operator must be one that updates a cache."""

    def __init__(
        self, x: Tensor, updates: Tensor, indices: dict[int, Tensor], kept: Sequence[int | None], op: str | None
    ) -> None:
        need(not x.is_empty, "the data is empty")
        super().__init__(x.shape, x.dtype, [x, updates, *(index.cast(INT64) for index in indices.values())], x.order)
        self.axes, self.kept, self.op = list(indices), kept, op


GATES = {"rnn": 1, "gru": 3, "gru_linear_before_reset": 3, "lstm": 4, "lstm_in_bytes": 4}
"""How many each kind of recurrent cell has. "lstm_in_bytes" quantizes the batch's state for each product."""


class History(Anchor):
    """The steps of a recurrent cell, as [direction, steps + 2, batch, hidden].

    It holds each step's output, then the last hidden state and the last cell. The inputs are the projections, the first
    hidden state and cell, the candidate's recurrent bias and the lengths. It is only ever sliced, so its sink has no
    formula.
    """

    def __init__(self, cell: str, inputs: Sequence[Tensor], weights: Constant, first_backward: int) -> None:
        directions, steps, batch, _ = inputs[0].shape
        super().__init__((directions, steps + 2, batch, weights.sizes[2]), FLOAT32, inputs)
        self.cell, self.weights, self.first_backward = cell, weights, first_backward


class Trees(Anchor):
    """The votes of a forest for each row of float32 or float64 features, as float64[rows, targets].

    `reduction` joins a target's votes. Without any, it has the reduction's identity.
    """

    def __init__(self, features: Tensor, forest: Forest, reduction: str) -> None:
        need(features.shape[1] >= forest.feature_count, "the trees read more features")
        super().__init__((features.shape[0], forest.targets), FLOAT64, [features], order=[1, 0])
        self.features, self.forest, self.reduction = features, forest, reduction


class Coupled(Anchor):
    """Class probabilities from pairwise ones, by libsvm's iteration, in float64.

    `beats` is [rows, classes, classes]: how likely one class is to win against another, and 0 against itself.
    """

    def __init__(self, beats: Tensor) -> None:
        super().__init__(beats.shape[:2], FLOAT64, [beats])


class Ranking(Anchor):
    """The positions along the last axis of the `count` largest or smallest elements, from the most extreme on.

    NaN ranks above every number, and the first of equal elements comes first.
    """

    def __init__(self, x: Tensor, count: Dim, largest: bool) -> None:
        super().__init__((*x.shape[:-1], count), INT64, [x])
        self.largest = largest
