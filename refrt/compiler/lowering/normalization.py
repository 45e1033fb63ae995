"""Softmax and the normalizations. Each is arithmetic around reductions along a row, and so one kernel."""

import functools
from collections.abc import Callable

import onnx_ir as ir

from refrt.compiler.ir.assembly import pad_axis
from refrt.compiler.ir.sizes import product
from refrt.compiler.ir.tensors import Tensor, need, where
from refrt.compiler.lowering.reductions import log_sum_exp_of_gaps, mean, over_merged_axes, squares, total
from refrt.compiler.lowering.table import (
    FLOATS,
    Attributes,
    Site,
    axis_of,
    lowers,
    only_first_output,
)
from refrt.values.dtypes import FLOAT64

_LARGEST_BASE = 1e25  # Beyond it and its inverse, LRN's squares and powers may leave the range of float32.


def softmax(x: Tensor, axis: int) -> Tensor:
    e = (x - x.reduce("peak", [axis])).apply("exp")
    return e * (1 / e.reduce("sum", [axis]))


def log_softmax(x: Tensor, axis: int) -> Tensor:
    gaps = x - x.reduce("peak", [axis])
    return gaps - log_sum_exp_of_gaps(gaps, [axis])


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def lower(x: Tensor, *, axis: int, site: Site) -> Tensor:
        first = axis_of(axis, x.rank)
        if site.version >= 13:
            return function(x, first)
        return over_merged_axes(x, first, lambda rows: function(rows, first)).reshape(x.shape)

    return lower


lowers("Softmax")(_along_axis(softmax))
lowers("LogSoftmax")(_along_axis(log_softmax))


def _deviations(x: Tensor, middle: Tensor | None) -> Tensor:
    """In float64, which holds a large mean closely enough. Each pass computes them anew, rather than store them."""
    return x.cast(FLOAT64) if middle is None else x.cast(FLOAT64) - middle


def statistics(x: Tensor, axis: int, epsilon: float, *, centre: bool) -> tuple[Tensor | None, Tensor]:
    """The mean along an axis if `centre`, and the inverse of the standard deviation from it, or else from 0."""
    middle = mean(x, [axis]) if centre else None
    return middle, 1 / (mean(squares(_deviations(x, middle)), [axis]) + epsilon).apply("sqrt")


def standardize(x: Tensor, axis: int, epsilon: float, *, centre: bool = True) -> Tensor:
    """`x` at variance 1, and if `centre` at mean 0, over all axes from `axis` on."""

    def rows(x: Tensor) -> Tensor:
        middle, inverse_deviation = statistics(x, axis, epsilon, centre=centre)
        return (_deviations(x, middle) * inverse_deviation).cast(x.dtype)

    return over_merged_axes(x, axis, rows).reshape(x.shape)


def _plain_norm(node: ir.Node, attributes: Attributes) -> str | None:
    other_stash = "its stash_type is not float32" if attributes.get("stash_type", 1) != 1 else None
    return other_stash or only_first_output(node, attributes)


@lowers("LayerNormalization", declines=_plain_norm)
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: int = 1
) -> Tensor:
    y = standardize(x, axis_of(axis, x.rank), epsilon) * scale.broadcast_to(x.shape)
    return y if bias is None else y + bias.broadcast_to(x.shape)


@lowers("RMSNormalization", "SimplifiedLayerNormalization", declines=_plain_norm)
def rms_normalization(x: Tensor, scale: Tensor, *, axis: int, epsilon: float, stash_type: int = 1) -> Tensor:
    return standardize(x, axis_of(axis, x.rank), epsilon, centre=False) * scale.broadcast_to(x.shape)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    need(x.rank >= 2 and values.shape == x.shape[1:2], "it needs one value for each channel")
    return values.reshape([*values.shape, *[1] * (x.rank - 2)])


@lowers("InstanceNormalization", since=6)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return standardize(x, 2, epsilon) * per_channel(scale, x) + per_channel(bias, x)


@lowers("GroupNormalization", since=21, declines=_plain_norm)
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, stash_type: int
) -> Tensor:
    need(num_groups > 0 and x.shape[1] % num_groups == 0, "the channels do not divide into the groups")
    groups = x.reshape([x.shape[0], num_groups, product(x.shape[1:]) // num_groups])
    return standardize(groups, 2, epsilon).reshape(x.shape) * per_channel(scale, x) + per_channel(bias, x)


def _trains(node: ir.Node, attributes: Attributes) -> str | None:
    if attributes.get("training_mode") or attributes.get("spatial") == 0:
        return "it is in training mode, or not spatial"
    return only_first_output(node, attributes)


@lowers("BatchNormalization", since=7, declines=_trains)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
) -> Tensor:
    """`momentum` concerns only training."""
    need(scale.shape == variance.shape, "the parameters differ in shape")
    scale, bias, mean, variance = (tensor.cast(x.dtype) for tensor in (scale, bias, mean, variance))
    factor = scale / (variance + epsilon).apply("sqrt")
    return (x - per_channel(mean, x)) * per_channel(factor, x) + per_channel(bias, x)


@lowers("LpNormalization", types=FLOATS)
def lp_normalization(x: Tensor, *, axis: int, p: int) -> Tensor:
    need(p in (1, 2), "p is neither 1 nor 2")
    axes = [axis_of(axis, x.rank)]
    norm = total(abs(x), axes) if p == 1 else total(squares(x), axes).apply("sqrt")
    return x.cast(FLOAT64) * (1 / where(norm.equals(0), 1, norm))


def _too_wide(node: ir.Node, attributes: Attributes) -> str | None:
    return None if 0 < attributes["size"] <= 16 else "its size is not from 1 to 16"


@lowers("LRN", declines=_too_wide)
def local_response_normalization(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    need(x.rank >= 2, "it needs channels")
    padded = pad_axis(x * x, 1, (size - 1) // 2, size // 2, 0)
    sums = functools.reduce(Tensor.__add__, (padded.slice(1, start, x.shape[1]) for start in range(size)))
    base = alpha / size * sums + bias
    base = base.apply("unless", (sums > _LARGEST_BASE).apply("or", abs(base) < 1 / _LARGEST_BASE))
    if beta == 0.75 and min(alpha, bias) >= 0:  # Nearly every network has this one, and roots are far quicker.
        root = base.apply("sqrt")
        return x / (root * root.apply("sqrt"))
    return x / base.apply("pow", beta)
