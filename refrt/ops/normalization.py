"""Normalization by the statistics of a batch, a layer, a group of channels or a neighbourhood."""

import math

import numpy as np

from refrt.errors import InvalidModelError
from refrt.ops.cast import at_precision
from refrt.ops.checks import float_type, normalize_axes, normalize_axis, one_of, require, require_positive
from refrt.ops.operands import per_channel, require_broadcast, require_rank, require_shape
from refrt.ops.registry import op
from refrt.ops.windows import Ints
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace


def mean_over(x: Array, axes: Ints) -> Array:
    """NumPy sums pairwise only along memory, so any other sum gets a wide accumulator."""
    pairwise = x.flags.c_contiguous and axes == tuple(range(x.ndim - len(axes), x.ndim))
    total = x.sum(axes, None if pairwise else np.float64, keepdims=True)
    return (total / math.prod(x.shape[axis] for axis in axes)).astype(x.dtype, copy=False)


def _moments(x: Array, axes: Ints) -> tuple[Array, Array, Array]:
    """A new array of the deviations from the mean, the mean, and the population variance."""
    mean = mean_over(x, axes)
    deviations = x - mean
    return deviations, mean, mean_over(deviations * deviations, axes)


def _standardize(x: Array, axes: Ints, epsilon: float, stash_type: int = 1) -> tuple[Array, Array, Array]:
    """A new array of `x` at mean 0 and variance 1 over `axes`, the mean, and the inverse standard deviation."""
    stash = float_type("stash_type", stash_type)
    y, mean, variance = _moments(at_precision(x, stash), axes)
    inverse_deviation = 1 / namespace(x).sqrt(variance + epsilon)
    y *= inverse_deviation
    return at_precision(y, stash), mean, inverse_deviation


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
    root_mean_square = namespace(x).sqrt(mean_over(x * x, _axes_from(axis, x)) + epsilon)
    return at_precision(x / root_mean_square, stash) * scale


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
        y, batch_mean, batch_var = _moments(data, (0, *range(2, data.ndim)))
        batch = batch_mean.ravel(), batch_var.ravel()
        running = (old * momentum + new * (1 - momentum) for old, new in zip((mean, var), batch, strict=True))
        statistics, var = (*running, *batch), batch[1]
    else:
        y = data - per_channel(mean, data.ndim)
    wide = np.result_type(y.dtype, var.dtype)
    y *= per_channel(scale / namespace(x).sqrt(var.astype(wide, copy=False) + epsilon), data.ndim)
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
    deviations, _, variance = _moments(x, normalize_axes(axes or range(x.ndim), x.ndim))
    return deviations / (namespace(x).sqrt(variance) + epsilon)


@op("LpNormalization")
def lp_normalization(x: Array, *, axis: int, p: int) -> Array:
    """The norm is taken in float64, where the square of no float32 overflows or vanishes."""
    xp = namespace(x)
    powers = abs(x).astype(np.float64, copy=False) ** one_of("p", p, (1, 2))
    norm = powers.sum(normalize_axis(axis, x.ndim), keepdims=True) ** (1 / p)
    return x / xp.where(norm == 0, 1, norm)


@op("LRN")
def local_response_normalization(x: Array, *, alpha: float, beta: float, bias: float, size: int) -> Array:
    require_rank("X", x, 2)
    require_positive("size", size)
    if not x.size:
        return x
    squares = x * x
    sums = squares.copy()
    for shift in range(1, min(size // 2 + 1, x.shape[1])):
        sums[:, :-shift] += squares[:, shift:]
        if shift <= (size - 1) // 2:
            sums[:, shift:] += squares[:, :-shift]
    return x / (bias + alpha / size * sums) ** beta
