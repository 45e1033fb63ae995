"""onnxruntime's fused activations and products. They are taken apart, and fuse again as others do."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from refrt.compiler.ir.tensors import Constant, Tensor, need
from refrt.compiler.lowering import activations
from refrt.compiler.lowering.contrib.common import biased, lowers_contrib
from refrt.compiler.lowering.convolution import conv
from refrt.compiler.lowering.products import gemm, multiply, swap_last_axes
from refrt.compiler.lowering.table import FLOATS, Attributes, Site
from refrt.model import graphs
from refrt.ops.windows import Ints

_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "": (lambda x: x, ()),
    "Clip": (lambda x, low, high: x.apply("max", low).apply("min", high), ("low", "high")),
    "Elu": (activations.elu, ("alpha",)),
    "HardSigmoid": (activations.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (activations.hard_swish, ()),
    "LeakyRelu": (activations.leaky_relu, ("alpha",)),
    "Relu": (activations.relu, ()),
    "Selu": (activations.selu, ("alpha", "gamma")),
    "Sigmoid": (lambda x: x.apply("sigmoid"), ()),
    "Softplus": (activations.softplus, ()),
    "Softsign": (activations.softsign, ()),
    "Tanh": (lambda x: x.apply("tanh"), ()),
    "ThresholdedRelu": (activations.thresholded_relu, ("alpha",)),
}


lowers_contrib("Gelu")(lambda x: activations.gelu(x))
lowers_contrib("BiasGelu")(lambda x, bias: activations.gelu(biased(x, bias)))
lowers_contrib("FastGelu")(lambda x, bias=None: activations.gelu(biased(x, bias), approximate="tanh"))
lowers_contrib("QuickGelu")(activations.swish)


def _odd_product(node: ir.Node, attributes: Attributes) -> str | None:
    if any(value is not None and graphs.dtype_of(value) not in FLOATS for value in node.inputs):
        return "an input is no float of 16 or 32 bits"
    return None if attributes.get("activation", "") in _ACTIVATIONS else "it has no kernel for this activation"


@lowers_contrib("FusedConv", constants=["w"], declines=_odd_product)
def fused_conv(
    x: Tensor,
    w: Constant,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str,
    activation_params: Sequence[float],
    auto_pad: str,
    dilations: Ints | None,
    group: int,
    kernel_shape: Ints | None,
    pads: Ints | None,
    strides: Ints | None,
    site: Site,
) -> Tensor:
    geometry = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    y = conv(x, w, bias, auto_pad=auto_pad, group=group, site=site, **geometry)
    function, names = _ACTIVATIONS[activation]
    need(len(activation_params) >= len(names), "the activation lacks a parameter")
    need(residual is None or residual.shape == y.shape, "Z does not fit")
    return function(y if residual is None else y + residual, **dict(zip(names, activation_params, strict=False)))


@lowers_contrib("FusedGemm", declines=_odd_product)
def fused_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    activation: str,
    activation_alpha: float | None,
    activation_beta: float | None,
    activation_gamma: float | None,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    site: Site,
) -> Tensor:
    function, names = _ACTIVATIONS[activation]
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    need(all(given.get(name) is not None for name in names), "the activation lacks a parameter")
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB, site=site)
    return function(y, **{name: given[name] for name in names})


@lowers_contrib("FusedMatMul", "TransposeMatMul", declines=_odd_product)
def fused_matmul(
    a: Tensor, b: Tensor, *, alpha: float, transA: int, transB: int, transBatchA: int, transBatchB: int, site: Site
) -> Tensor:
    def oriented(x: Tensor, rows_first: int, transposed: int) -> Tensor:
        need(not rows_first or x.rank > 2, "there is no batch to transpose")
        x = x.transpose([*range(1, x.rank - 1), 0, x.rank - 1]) if rows_first else x
        return swap_last_axes(x) if transposed else x

    y = multiply(oriented(a, transBatchA, transA), oriented(b, transBatchB, transB), site)
    return y if alpha == 1 else y * alpha
