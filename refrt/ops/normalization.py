"""Normalization by the statistics of a batch, a layer, a group of channels or a neighbourhood.

Statistics are taken in float64: the rounding error of a float32 mean would pass for the spread of a constant row.
"""

import math

import numpy as np

from refrt.errors import InvalidModelError
from refrt.ops.cast import at_precision
from refrt.ops.checks import float_type, normalize_axes, normalize_axis, one_of, require, require_positive
from refrt.ops.operands import per_channel, require_broadcast, require_rank, require_shape
from refrt.ops.registry import op
from refrt.ops.sums import mean_over, norm_over
from refrt.ops.windows import Ints
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace

_LARGEST_ROOT = 1e150
"""float64 holds the square of this, and no epsilon counts beside it."""
_LRN_SCALE = 2.0**600


def root_mean_square(x: Array, axes: Ints, epsilon: float = 0) -> Array:
    """`sqrt(mean(x * x) + epsilon)` in float64, with the axes kept."""
    return _with_epsilon(norm_over(x, axes, divisor=math.prod(x.shape[axis] for axis in axes)), epsilon)


def _with_epsilon(root: Array, epsilon: float) -> Array:
    xp = namespace(root)
    return xp.where(root > _LARGEST_ROOT, root, xp.sqrt(root * root + epsilon)) if epsilon else root


def _centered(x: Array, axes: Ints) -> tuple[Array, Array]:
    """A new array of the deviations from the mean, and the mean, both in float64."""
    mean = mean_over(x, axes)
    deviations = x - mean
    if x.dtype == dtypes.FLOAT64:  # No wider type holds this mean, so its rounding error is taken away in turn.
        xp, error = namespace(x), mean_over(deviations, axes)
        deviations -= error
        mean = xp.where(xp.isfinite(error), mean + error, mean)
    return deviations, mean


def _standardize(x: Array, axes: Ints, epsilon: float, stash_type: int = 1) -> tuple[Array, Array, Array]:
    """A new array of `x` at mean 0 and variance 1 over `axes`, the mean, and the inverse standard deviation."""
    stash = float_type("stash_type", stash_type)
    x = at_precision(x, stash)
    y, mean = _centered(x, axes)
    spread = root_mean_square(y, axes, epsilon)
    y /= spread
    return at_precision(y.astype(x.dtype, copy=False), stash), mean, 1 / spread


def _axes_from(axis: int, x: Array) -> Ints:
    return tuple(range(normalize_axis(axis, x.ndim), x.ndim))


@op("LayerNormalization")
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    double: bool = False,
) -> tuple[Array, Array, Array]:
    require_broadcast("Scale", scale, x.shape)
    require_broadcast("B", bias, x.shape)
    y, mean, inverse_deviation = _standardize(x, _axes_from(axis, x), epsilon, stash_type)
    y *= scale
    if bias is not None:
        y += bias
    stash = dtypes.FLOAT64 if double else dtypes.from_code(stash_type)
    return y, mean.astype(stash, copy=False), inverse_deviation.astype(stash, copy=False)


@op("RMSNormalization")
def rms_normalization(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    require_broadcast("scale", scale, x.shape)
    stash = float_type("stash_type", stash_type)
    x = at_precision(x, stash)
    y = x / root_mean_square(x, _axes_from(axis, x), epsilon)
    return at_precision(y.astype(x.dtype, copy=False), stash) * scale


@op("InstanceNormalization")
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    require_rank("input", x, 2)
    return group_normalization(x, scale, bias, epsilon=epsilon, num_groups=max(x.shape[1], 1))


@op("GroupNormalization", since=21)
def group_normalization(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    groups = _grouped(x, num_groups)
    require_shape("scale", scale, x.shape[1])
    require_shape("the bias", bias, x.shape[1])
    y = _standardize(groups, (2,), epsilon, stash_type)[0].reshape(x.shape)
    y *= per_channel(scale, x.ndim)
    y += per_channel(bias, x.ndim)
    return y


@op("GroupNormalization", since=18, until=20)
def group_normalization_per_group(x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float) -> Array:
    """Before opset 21, the scale and the bias have one value for each group, not for each channel."""
    return instance_normalization(_grouped(x, num_groups), scale, bias, epsilon=epsilon).reshape(x.shape)


def _grouped(x: Array, groups: int) -> Array:
    require_rank("X", x, 2)
    require_positive("num_groups", groups)
    require(x.shape[1] % groups == 0, f"the {x.shape[1]} channels do not divide into {groups} groups.")
    return x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)


@op("BatchNormalization", since=14)
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    var: Array,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    output_count: int = 1,
) -> tuple[Array, ...]:
    """Y and, in training, the running mean and variance and then the batch's own."""
    if output_count > 1 and not training_mode:
        raise InvalidModelError(f"it has {output_count} outputs, but gives only Y outside training mode.")
    require_rank("X", x, 1)
    data = x[:, None] if x.ndim == 1 else x
    for name, values in ("scale", scale), ("B", bias), ("the mean", mean), ("the variance", var):
        require_shape(name, values, data.shape[1])
    statistics: tuple[Array, ...] = ()
    if training_mode:
        axes = (0, *range(2, data.ndim))
        y, batch_mean = _centered(data, axes)
        deviation = root_mean_square(y, axes).ravel()
        batch = batch_mean.ravel(), deviation * deviation
        running = (old * momentum + new * (1 - momentum) for old, new in zip((mean, var), batch, strict=True))
        statistics, spread = (*running, *batch), _with_epsilon(deviation, epsilon)
    else:
        y = data - per_channel(mean, data.ndim)
        spread = namespace(x).sqrt(var.astype(np.result_type(y.dtype, var.dtype), copy=False) + epsilon)
    y *= per_channel(scale / spread, data.ndim)
    y += per_channel(bias, data.ndim)
    return y.reshape(x.shape), *statistics


@op("BatchNormalization", until=13)
def batch_normalization_by_outputs(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    var: Array,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    is_test: int = 0,
    output_count: int,
) -> tuple[Array, ...]:
    """Before opset 14, more outputs than Y ask for training. With spatial=0 each activation is a channel."""
    data, parameters = x, [scale, bias, mean, var]
    if not spatial and x.ndim > 2:
        data = x.reshape(len(x), math.prod(x.shape[1:]))
        # Opsets 1 and 6 describe parameters of shape [C] even here.
        repeats = math.prod(x.shape[2:])
        parameters = [p.repeat(repeats) if p.shape == x.shape[1:2] else p.ravel() for p in parameters]
    y, *statistics = batch_normalization(
        data,
        *parameters,
        epsilon=epsilon,
        momentum=momentum,
        training_mode=output_count > 1 and not is_test,
        output_count=output_count,
    )
    return y.reshape(x.shape), *(s if spatial else s.reshape(x.shape[1:]) for s in statistics)


@op("MeanVarianceNormalization")
def mean_variance_normalization(x: Array, *, axes: Ints, epsilon: float = 1e-9) -> Array:
    if axes == (0, 2, 3):  # The default, which is written for images, means all but the channels at a lower rank too.
        axes = tuple(axis for axis in axes if axis < x.ndim)
    axes = normalize_axes(axes or range(x.ndim), x.ndim)
    deviations, _ = _centered(x, axes)
    return deviations / (root_mean_square(deviations, axes) + epsilon)


@op("LpNormalization")
def lp_normalization(x: Array, *, axis: int, p: int) -> Array:
    norm = norm_over(x, (normalize_axis(axis, x.ndim),), one_of("p", p, (1, 2)))
    return x / namespace(x).where(norm == 0, 1, norm)


@op("LRN")
def local_response_normalization(x: Array, *, alpha: float, beta: float, bias: float, size: int) -> Array:
    require_rank("X", x, 2)
    require_positive("size", size)
    if not x.size:
        return x
    xp, sums = namespace(x), _sums_of_squares(x, size)
    y: Array = x / (bias + alpha / size * sums) ** beta
    if x.dtype != dtypes.FLOAT64 or not alpha:
        return y
    # Where float64 cannot hold the squares, those of smaller values stand in, and the bias does not count.
    roots = xp.sqrt(alpha / size * _sums_of_squares(x / _LRN_SCALE, size)) * _LRN_SCALE
    return xp.where(xp.isinf(sums), x / roots**beta / roots**beta, y)


def _sums_of_squares(x: Array, size: int) -> Array:
    """In float64, over the `size` channels around each."""
    squares: Array = namespace(x).square(x, dtype=np.float64)
    sums = squares.copy()
    for shift in range(1, min(size // 2 + 1, x.shape[1])):
        sums[:, :-shift] += squares[:, shift:]
        if shift <= (size - 1) // 2:
            sums[:, shift:] += squares[:, :-shift]
    return sums
