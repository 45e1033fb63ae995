"""Activations, composed of the elementwise operations that kernels know."""

import math

from refrt.compiler.ir.tensors import Like, Tensor, need, where
from refrt.compiler.lowering.table import NUMBERS, lowers


@lowers("Relu", since=6, types=NUMBERS)
def relu(x: Tensor) -> Tensor:
    return x.apply("at_least", 0)


@lowers("LeakyRelu", since=6)
def leaky_relu(x: Tensor, *, alpha: Like) -> Tensor:
    return where(x < 0, x * alpha, x)


@lowers("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return leaky_relu(x, alpha=slope.broadcast_to(x.shape))


@lowers("Elu", since=6)
def elu(x: Tensor, *, alpha: float) -> Tensor:
    return where(x < 0, alpha * x.apply("expm1"), x)


@lowers("Selu", since=6)
def selu(x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return gamma * elu(x, alpha=alpha)


@lowers("HardSigmoid", since=6)
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return (alpha * x + beta).clamp(0, 1)


@lowers("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * ((x + 3).clamp(0, 6) / 6)


@lowers("Swish")
def swish(x: Tensor, *, alpha: float) -> Tensor:
    return x * (x if alpha == 1 else alpha * x).apply("sigmoid")


@lowers("Softplus")
def softplus(x: Tensor) -> Tensor:
    return relu(x) + (-abs(x)).apply("exp").apply("log1p")


@lowers("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (abs(x) + 1)


@lowers("Mish")
def mish(x: Tensor) -> Tensor:
    return x * softplus(x).apply("tanh")


@lowers("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    need(approximate in ("none", "tanh"), "the approximation is unknown")
    if approximate == "tanh":
        return x * (math.sqrt(8 / math.pi) * x * (0.044715 * x * x + 1)).apply("sigmoid")
    return x * x.apply("normal_cdf")


@lowers("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float) -> Tensor:
    return where(x > alpha, x, 0)


@lowers("Celu")
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return x.apply("at_least", 0) + (alpha * (x / alpha).apply("expm1")).apply("at_most", 0)


@lowers("Shrink")
def shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0))


@lowers("SwiGLU")
def swiglu(gate: Tensor, value: Tensor, *, alpha: float) -> Tensor:
    need(gate.shape == value.shape, "the shapes differ")
    return swish(gate, alpha=alpha) * value


@lowers("GeGLU")
def geglu(gate: Tensor, value: Tensor, *, approximate: str) -> Tensor:
    need(gate.shape == value.shape, "the shapes differ")
    return gelu(gate, approximate=approximate) * value
