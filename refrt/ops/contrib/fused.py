"""Activations and products, with a bias, an activation or a transposition folded in."""

import math
from collections.abc import Callable, Sequence

from refrt.errors import InvalidModelError
from refrt.ops import activations
from refrt.ops.checks import normalize_axis, require
from refrt.ops.contrib.common import contrib_op, like_first_input, require_floats, supported
from refrt.ops.convolution import conv
from refrt.ops.linalg import gemm, matmul
from refrt.ops.operands import require_broadcast, require_shape
from refrt.ops.random import dropout
from refrt.ops.windows import Ints
from refrt.values import dtypes
from refrt.values.arrays import Array, namespace

_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Celu": (activations.celu, ("alpha",)),
    "Clip": (lambda x, low, high: x.clip(low, high), ("low", "high")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (activations.parametric_softplus, ("alpha", "beta")),
    "Relu": (activations.relu, ()),
    "ScaledTanh": (activations.scaled_tanh, ("alpha", "beta")),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "Sigmoid": (activations.sigmoid, ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "Tanh": (lambda x: namespace(x).tanh(x), ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}


@contrib_op("Gelu", types=["x"], shapes=like_first_input)
def gelu(x: Array) -> Array:
    require_floats(X=x)
    return activations.gelu(x)


@contrib_op("BiasGelu", types=["x"], shapes=like_first_input)
def bias_gelu(x: Array, bias: Array) -> Array:
    return activations.gelu(_biased(x, bias))


@contrib_op("FastGelu", types=["x"], shapes=like_first_input)
def fast_gelu(x: Array, bias: Array | None = None) -> Array:
    return activations.gelu(_biased(x, bias), approximate="tanh")


@contrib_op("QuickGelu", types=["x"], shapes=like_first_input)
def quick_gelu(x: Array, *, alpha: float = 1.702) -> Array:
    require_floats(X=x)
    return activations.swish(x, alpha=alpha)


@contrib_op("BiasSplitGelu", types=["x"])
def bias_split_gelu(x: Array, bias: Array) -> Array:
    """The first half of the last axis, gated by the second."""
    biased = _biased(x, bias)
    require(x.ndim and x.shape[-1] % 2 == 0, "the last axis must have an even size.")
    value, gate = namespace(x).split(biased, 2, axis=-1)
    return value * activations.gelu(gate)


@contrib_op("SwiGLU", types=["gate"], widen=False)
def swiglu(
    gate: Array,
    up: Array | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    limit: float = 0.0,
    round_activation: int = 0,
) -> Array:
    """Without `up`, the last axis of `gate` holds both halves."""
    require_floats(gate=gate, up=up)
    if up is None:
        require(gate.ndim and gate.shape[-1] % 2 == 0, "the last axis must have an even size.")
        gate, up = namespace(gate).split(gate, 2, axis=-1)
    require_shape("up", up, *gate.shape)
    wide, bound = dtypes.FLOAT32 if gate.dtype in dtypes.NARROW_FLOATS else gate.dtype, limit if limit > 0 else math.inf
    opened = activations.swish(gate.astype(wide).clip(None, bound), alpha=activation_alpha)
    if round_activation:
        opened = opened.astype(gate.dtype).astype(wide)
    value = up.astype(wide).clip(-bound, bound)
    return opened * (value + activation_beta if activation_beta else value)


@contrib_op("BiasSoftmax", types=["x"], shapes=like_first_input)
def bias_softmax(x: Array, bias: Array, *, is_inner_broadcast: int, axis: int = 1) -> Array:
    """All axes from `axis` on count as one row. Each row of the bias serves adjacent rows, or they take turns."""
    require_floats(data=x, bias=bias)
    width = math.prod(x.shape[normalize_axis(axis, x.ndim) :])
    if not x.size:
        return x
    require(bias.size and bias.size % width == 0 and x.size % bias.size == 0, "the bias must repeat over whole rows.")
    rows = bias.reshape(-1, 1, width) if is_inner_broadcast else bias.reshape(1, -1, width)
    grouped = x.reshape(len(rows), -1, width) if is_inner_broadcast else x.reshape(-1, *rows.shape[1:])
    return activations.softmax(grouped + rows, axis=2).reshape(x.shape)


@contrib_op("BiasDropout", types=["x", bool], pure=False, device=False)
def bias_dropout(
    x: Array,
    bias: Array,
    residual: Array | None = None,
    ratio: Array | None = None,
    training_mode: Array | None = None,
    *,
    seed: int | None = None,
) -> tuple[Array, Array]:
    require_floats(data=x, bias=bias, residual=residual)
    require_broadcast("bias", bias, x.shape)
    require_shape("residual", residual, *x.shape)
    y, mask = dropout(x + bias, ratio, training_mode, seed=seed)
    return y if residual is None else y + residual, mask


@contrib_op("BiasAdd", types=["x"], shapes=like_first_input)
def bias_add(x: Array, bias: Array, skip: Array) -> Array:
    require_floats(skip=skip)
    require_shape("skip", skip, *x.shape)
    return _biased(x, bias) + skip


@contrib_op("GemmFastGelu", types=["x"])
def gemm_fast_gelu(x: Array, w: Array, bias: Array | None = None) -> Array:
    require_floats(X=x, W=w)
    return fast_gelu(matmul(x, w), bias)


def _biased(x: Array, bias: Array | None) -> Array:
    require_floats(X=x, bias=bias)
    require_shape("bias", bias, *x.shape[-1:])
    return x if bias is None else x + bias


@contrib_op("FusedConv", types=["x"])
def fused_conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    z: Array | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    """activation(Conv(x, w, b) + z)"""
    require_floats(X=x, W=w, B=b, Z=z)
    y = conv(
        x,
        w,
        b,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    require_shape("Z", z, *y.shape)
    function, names = _ACTIVATIONS[supported("activation", activation, _ACTIVATIONS)]
    if len(activation_params) < len(names):
        raise InvalidModelError(f"{activation} needs {len(names)} activation_params.")
    return function(y if z is None else y + z, **dict(zip(names, activation_params, strict=False)))


@contrib_op("FusedGemm", types=["a"])
def fused_gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    require_floats(A=a, B=b, C=c)
    require_shape("A", a, "M", "K")
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


def _activated(y: Array, activation: str, **parameters: float | None) -> Array:
    function, names = _ACTIVATIONS[supported("activation", activation, sorted(_ACTIVATIONS.keys() - {"Clip"}))]
    for name in names:
        if parameters[name] is None:
            raise InvalidModelError(f'{activation} needs the attribute "activation_{name}".')
    return function(y, **{name: parameters[name] for name in names})


@contrib_op("FusedMatMul", types=["a"])
@contrib_op("TransposeMatMul", types=["a"])
def fused_matmul(
    a: Array,
    b: Array,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    require_floats(A=a, B=b)
    y = matmul(_oriented(a, transBatchA, transA), _oriented(b, transBatchB, transB))
    return y if alpha == 1 else y * alpha


@contrib_op("FusedMatMulActivation", types=["a"], device=False)
def fused_matmul_activation(
    a: Array,
    b: Array,
    *,
    activation: str,
    activation_alpha: float | None = None,
    activation_axis: int = -1,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Array:
    y = fused_matmul(a, b, alpha=alpha, transA=transA, transB=transB, transBatchA=transBatchA, transBatchB=transBatchB)
    if activation == "Softmax":
        return activations.softmax(y, axis=activation_axis)
    return _activated(y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


def _oriented(x: Array, rows_first: int, transposed: int) -> Array:
    if rows_first:
        require(x.ndim > 2, "transBatchA and transBatchB need an operand of rank 3 or more.")
        x = namespace(x).moveaxis(x, 0, -2)
    return x.swapaxes(-1, -2) if transposed and x.ndim > 1 else x
