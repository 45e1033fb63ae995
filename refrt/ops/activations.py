"""Activation functions, and the softmax family. Each is arranged so that it neither overflows nor cancels."""

import math
from collections.abc import Callable

from refrt.errors import InvalidModelError
from refrt.ops.broadcasting import require_same_shape
from refrt.ops.checks import normalize_axis, one_of
from refrt.ops.operands import require_broadcast
from refrt.ops.registry import op
from refrt.ops.shape import along, flatten
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace, special


@op("Relu")
def relu(x: Array) -> Array:
    return namespace(x).maximum(x, 0)


@op("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float) -> Array:
    xp = namespace(x)
    if 0 < alpha <= 1:  # The same values without a branch, which is several times faster.
        return xp.maximum(x, alpha * x)
    return xp.where(x < 0, alpha * x, x)


@op("PRelu", since=7)
def prelu(x: Array, slope: Array) -> Array:
    require_broadcast("slope", slope, x.shape)
    return namespace(x).where(x < 0, slope * x, x)


@op("PRelu", until=6)
def prelu_by_channel(x: Array, slope: Array) -> Array:
    """Before opset 7, a list of slopes has one for each channel."""
    if slope.size == 1:
        return prelu(x, slope.reshape(()))
    return prelu(x, along(slope, 1, x.ndim) if slope.shape == x.shape[1:2] else slope)


@op("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float) -> Array:
    return namespace(x).where(x > alpha, x, 0)


@op("Elu")
def elu(x: Array, *, alpha: float) -> Array:
    xp = namespace(x)
    return xp.where(x < 0, alpha * xp.expm1(x), x)


@op("Selu")
def selu(x: Array, *, alpha: float, gamma: float) -> Array:
    return gamma * elu(x, alpha=alpha)


@op("Celu")
def celu(x: Array, *, alpha: float) -> Array:
    xp = namespace(x)
    return xp.maximum(x, 0) + xp.minimum(alpha * xp.expm1(x / alpha), 0)


@op("Shrink")
def shrink(x: Array, *, bias: float, lambd: float) -> Array:
    xp = namespace(x)
    if x.dtype.kind == "f":
        return xp.where(x < -lambd, x + bias, xp.where(x > lambd, x - bias, 0))
    if not math.isfinite(bias):
        raise InvalidModelError(f"its bias is {bias}, which no integer can be shifted by.")
    threshold = math.floor(lambd) if math.isfinite(lambd) else lambd
    return xp.where(x < -threshold, _add_truncated(x, bias), xp.where(x > threshold, _add_truncated(x, -bias), 0))


def _add_truncated(x: Array, amount: float) -> Array:
    """The exact sum of integers and a float, rounded toward zero."""
    whole = math.floor(amount)
    floored = (x.astype("uint64") + whole % 2**64).astype(x.dtype)
    return floored if whole == amount else floored + (x < -whole)


@op("Sigmoid")
def sigmoid(x: Array) -> Array:
    xp = namespace(x)
    small = xp.exp(-xp.abs(x))
    return xp.maximum(small, x > 0) / (1 + small)  # The numerator is 1 for positive x, else exp(x).


@op("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float, beta: float) -> Array:
    return namespace(x).clip(alpha * x + beta, 0, 1)


@op("HardSwish")
def hard_swish(x: Array) -> Array:
    return x * (namespace(x).clip(x + 3, 0, 6) / 6)


@op("Swish")
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * sigmoid(x if alpha == 1 else alpha * x)


@op("Softplus")
def softplus(x: Array) -> Array:
    xp = namespace(x)
    return xp.maximum(x, 0) + xp.log1p(xp.exp(-xp.abs(x)))


def parametric_softplus(x: Array, *, alpha: float, beta: float) -> Array:
    return alpha * softplus(beta * x)


def scaled_tanh(x: Array, *, alpha: float = 1.0, beta: float = 1.0) -> Array:
    return alpha * namespace(x).tanh(beta * x)


@op("Softsign")
def softsign(x: Array) -> Array:
    return x / (1 + abs(x))


@op("Mish")
def mish(x: Array) -> Array:
    return x * namespace(x).tanh(softplus(x))


@op("Gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    """1 + erf and 1 + tanh cancel for negative x; erfc and the sigmoid are the same functions, and do not."""
    if one_of("approximate", approximate, ("none", "tanh")) == "tanh":
        return x * sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    return 0.5 * x * special(x).erfc(x * -math.sqrt(0.5))


@op("GeGLU")
def geglu(gate: Array, value: Array, *, approximate: str) -> Array:
    require_same_shape(gate, value)
    return gelu(gate, approximate=approximate) * value


@op("SwiGLU")
def swiglu(gate: Array, value: Array, *, alpha: float) -> Array:
    require_same_shape(gate, value)
    return swish(gate, alpha=alpha) * value


@op("Softmax", since=13)
def softmax(x: Array, *, axis: int) -> Array:
    axis = normalize_axis(axis, x.ndim)
    if x.size == 0:
        return x
    e = x - x.max(axis, keepdims=True)
    namespace(x).exp(e, out=e)
    e /= e.sum(axis, dtype=dtypes.FLOAT64, keepdims=True).astype(e.dtype)
    return e


@op("LogSoftmax", since=13)
def log_softmax(x: Array, *, axis: int) -> Array:
    axis = normalize_axis(axis, x.ndim)
    if x.size == 0:
        return x
    shifted = x - x.max(axis, keepdims=True)
    return shifted - log_sum_exp_of_shifted(shifted, (axis,)).astype(x.dtype)


def log_sum_exp_of_shifted(shifted: Array, axes: tuple[int, ...]) -> Array:
    """log(sum(exp(shifted))) in float64, with the axes kept, for values whose maximum is 0.

    The maximum's own term, 1, goes to log1p, so that terms too small to change 1 still count.
    """
    xp = namespace(shifted)
    is_peak = shifted == 0
    others = (xp.exp(shifted) - is_peak).sum(axes, dtype=dtypes.FLOAT64, keepdims=True)
    return xp.log1p(others + (is_peak.sum(axes, keepdims=True) - 1))


@op("Hardmax", since=13)
def hardmax(x: Array, *, axis: int) -> Array:
    axis = normalize_axis(axis, x.ndim)
    if x.size == 0:
        return x
    positions = along(namespace(x).arange(x.shape[axis]), axis, x.ndim)
    return (positions == x.argmax(axis, keepdims=True)).astype(x.dtype)


def _flattened(function: Callable[..., Array]) -> Callable[..., Array]:
    """Before opset 13, all axes from `axis` on count as one."""

    def apply(x: Array, *, axis: int, version: int) -> Array:
        if version >= 11:
            normalize_axis(axis, x.ndim)
        return function(flatten(x, axis=axis), axis=1).reshape(x.shape)

    return apply


op("Softmax", until=12)(_flattened(softmax))
op("LogSoftmax", until=12)(_flattened(log_softmax))
op("Hardmax", until=12)(_flattened(hardmax))
