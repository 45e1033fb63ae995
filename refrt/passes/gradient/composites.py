"""Operators that are differentiated by writing them in primitive ones. Each function gives the node's outputs."""

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from refrt.errors import UnsupportedError
from refrt.passes.gradient.rules import Site
from refrt.passes.gradient.terms import GradientTerm


def _clamped(x: GradientTerm, low: GradientTerm | float | None, high: GradientTerm | float | None) -> Any:
    """At a bound, the gradient goes to `x`."""
    b = x.builder
    x = x if low is None else b.Where(b.Less(x, low), low, x)
    return x if high is None else b.Where(b.Greater(x, high), high, x)


def _gelu(s: Site) -> Any:
    x = s.x
    if s.attribute("approximate") == "tanh":
        return x * 0.5 * (s.b.Tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1.0)
    return x * 0.5 * (s.b.Erf(x * math.sqrt(0.5)) + 1.0)


def _gemm(s: Site) -> Any:
    left = s.b.Transpose(s.x) if s.attribute("transA") else s.x
    right = s.b.Transpose(s.input(1)) if s.attribute("transB") else s.input(1)
    product = (left @ right) * s.attribute("alpha")
    return product + s.input(2) * s.attribute("beta") if s.has(2) else product


def _mean_to(x: GradientTerm, shape: GradientTerm) -> GradientTerm:
    total = x.builder.sum_to(x, shape)
    return total / x.builder.like(x.size / total.size, x)


def _standardized(s: Site, shape: GradientTerm, *, centered: bool = True) -> GradientTerm:
    """The input over its deviation. `shape` is that of the statistics."""
    x = s.x - _mean_to(s.x, shape) if centered else s.x
    deviation: GradientTerm = s.b.Sqrt(_mean_to(x * x, shape) + s.attribute("epsilon"))
    return x / deviation


def _leading(s: Site, axis: int) -> GradientTerm:
    """The input's shape with ones from `axis` on."""
    return s.b.join(s.x.shape[:axis], s.b.ones(s.x.shape[axis:].shape))


def _per_channel(s: Site, position: int) -> GradientTerm:
    return s.input(position).reshape(s.b.join([-1], s.b.ones(s.x.rank - 2)))


def _layer_normalization(s: Site) -> GradientTerm:
    centered = s.node.op_type == "LayerNormalization"
    y = _standardized(s, _leading(s, s.attribute("axis")), centered=centered) * s.input(1)
    return y + s.input(2) if s.has(2) else y


def _batch_normalization(s: Site) -> GradientTerm:
    scale = _per_channel(s, 1)
    if s.attribute("training_mode") or len(s.node.outputs) > 1:
        standard = _standardized(s, scale.shape)
    else:
        standard = (s.x - _per_channel(s, 3)) / s.b.Sqrt(_per_channel(s, 4) + s.attribute("epsilon"))
    return standard * scale + _per_channel(s, 2)


def _average_pool(s: Site) -> Any:
    if s.attribute("ceil_mode"):
        raise UnsupportedError("it has no derivative here with ceil_mode.")
    b, kernel = s.b, list(s.attribute("kernel_shape"))
    geometry = {name: s.attribute(name) for name in ("auto_pad", "dilations", "kernel_shape", "pads", "strides")}
    ones = b.Expand(b.like(1.0, s.x), [1, 1, *kernel])
    planes = s.x.reshape(b.join([-1, 1], s.x.shape[2:]))
    sums = b.Conv(planes, ones, **geometry)
    include_pad = s.attribute("count_include_pad")
    counts = float(math.prod(kernel)) if include_pad else b.Conv(b.filled(1.0, planes), ones, **geometry)
    return (sums / counts).reshape(b.join(s.x.shape[:2], sums.shape[2:]))


def _negative_log_likelihood(s: Site, log_probabilities: GradientTerm) -> Any:
    b, labels = s.b, s.b.Cast(s.input(1), to=ir.DataType.INT64)
    ignore_index = s.attribute("ignore_index")
    ignored = b.Less(labels, labels) if ignore_index is None else b.Equal(labels, ignore_index)
    labels = b.Where(ignored, 0, labels)
    picked = b.GatherElements(log_probabilities, b.with_axes("Unsqueeze", labels, [1]), axis=1).reshape(labels.shape)
    weights = b.Where(ignored, 0.0, b.Gather(s.input(2), labels) if s.has(2) else b.like(1.0, picked))
    losses = -b.Where(ignored, 0.0, picked) * weights
    if s.attribute("reduction") == "none":
        return losses
    total = b.ReduceSum(losses, keepdims=0)
    return total / b.ReduceSum(weights, keepdims=0) if s.attribute("reduction") == "mean" else total


def _softmax_cross_entropy(s: Site) -> Any:
    # By hand, because LogSoftmax before opset 13 cannot work along one inner axis.
    axes: dict[str, Any] = {"axes": [1]} if s.b.opset < 18 else {}
    log_probabilities = s.x - s.b.ReduceLogSumExp(s.x, *([] if axes else [[1]]), **axes)
    return _negative_log_likelihood(s, log_probabilities), log_probabilities


COMPOSITES: dict[str, Callable[[Site], Any]] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_normalization,
    "Celu": lambda s: s.b.Elu(s.x / s.attribute("alpha")) * s.attribute("alpha"),
    "Clip": lambda s: _clamped(s.x, *[*s.inputs, None, None][1:3]),
    "Gelu": _gelu,
    "Gemm": _gemm,
    "HardSigmoid": lambda s: _clamped(s.x * s.attribute("alpha") + s.attribute("beta"), 0.0, 1.0),
    "HardSwish": lambda s: s.x * _clamped(s.x / 6.0 + 0.5, 0.0, 1.0),
    "InstanceNormalization": lambda s: _standardized(s, _leading(s, 2)) * _per_channel(s, 1) + _per_channel(s, 2),
    "LayerNormalization": _layer_normalization,
    "Mean": lambda s: s.b.Sum(*s.inputs) / float(len(s.inputs)),
    "Mish": lambda s: s.x * s.b.Tanh(s.b.Softplus(s.x)),
    "NegativeLogLikelihoodLoss": lambda s: _negative_log_likelihood(s, s.x),
    "PRelu": lambda s: s.b.Where(s.b.Greater(s.x, 0.0), s.x, s.x * s.input(1)),
    "RMSNormalization": _layer_normalization,
    "Selu": lambda s: s.b.Elu(s.x, alpha=s.attribute("alpha")) * s.attribute("gamma"),
    "SoftmaxCrossEntropyLoss": _softmax_cross_entropy,
    "Softsign": lambda s: s.x / (s.b.Abs(s.x) + 1.0),
    "Swish": lambda s: s.x * s.b.Sigmoid(s.x * s.attribute("alpha")),
}
