"""Convolutions and pooling of images whose channels come last, as onnxruntime's layout optimizers leave them."""

import functools
from typing import Any

from refrt.ops.contrib.common import channels_first, contrib_op, require_bytes, require_floats
from refrt.ops.contrib.fused import fused_conv
from refrt.ops.convolution import conv
from refrt.ops.kernel import Kernel
from refrt.ops.operands import require_rank
from refrt.ops.pooling import max_pool
from refrt.ops.quantized_products import qlinear_conv
from refrt.ops.registry import CHANNELS_LAST_DOMAIN, op
from refrt.ops.windows import Ints
from refrt.values.arrays import Array, namespace


@contrib_op("NhwcConv", types=["x"])
def nhwc_conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    """The filters have their channels last too. The schema says otherwise, but the tool that writes it does so."""
    require_floats(X=x, W=w, B=b)
    require_rank("W", w, 3)
    convolve = functools.partial(
        conv, auto_pad=auto_pad, dilations=dilations, group=group, kernel_shape=kernel_shape, pads=pads, strides=strides
    )
    return channels_first(lambda images: convolve(images, namespace(w).moveaxis(w, -1, 1), b))(x)


@contrib_op("NhwcFusedConv", types=["x"], device=False)
@functools.wraps(fused_conv, assigned=())
def nhwc_fused_conv(x: Array, w: Array, b: Array | None = None, z: Array | None = None, **attributes: Any) -> Array:
    """It has FusedConv's attributes. Unlike NhwcConv's, its filters keep the standard layout."""
    addend = None
    if z is not None:
        require_rank("Z", z, 3)
        addend = namespace(z).moveaxis(z, -1, 1)
    return channels_first(lambda images: fused_conv(images, w, b, addend, **attributes))(x)


@contrib_op("QLinearConv", types=["y_zero_point"])
def qlinear_conv_in_any_layout(
    x: Array,
    x_scale: Array,
    x_zero_point: Array,
    w: Array,
    w_scale: Array,
    w_zero_point: Array,
    y_scale: Array,
    y_zero_point: Array,
    bias: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    channels_last: int = 0,
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    require_bytes("x", x, x_zero_point)
    require_bytes("w", w, w_zero_point)

    def convolve(images: Array) -> Array:
        return qlinear_conv(
            *(images, x_scale, x_zero_point, w, w_scale, w_zero_point, y_scale, y_zero_point, bias),
            auto_pad=auto_pad,
            dilations=dilations,
            group=group,
            kernel_shape=kernel_shape,
            pads=pads,
            strides=strides,
        )

    return channels_first(convolve, channels_last)(x)


@contrib_op("NhwcMaxPool", types=["x"])
def nhwc_max_pool(
    x: Array,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    pool = functools.partial(
        max_pool,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    return channels_first(pool)(x)


def _register_standard(name: str) -> None:
    """A standard operator whose first input and whose output have their channels last."""

    @op(name, domain=CHANNELS_LAST_DOMAIN, widen=False, device=False)
    class ChannelsLast:
        def __init__(self, *, version: int, double: bool, **attributes: Any) -> None:
            self._kernel = Kernel("", name, version, attributes, double=double)

        def __call__(self, x: Array, *others: Array | None) -> Array:
            return channels_first(lambda images: self._kernel(images, *others)[0])(x)


for _name in (
    *("AveragePool", "BatchNormalization", "Conv", "ConvTranspose", "DepthToSpace", "GlobalAveragePool"),
    *("GlobalLpPool", "GlobalMaxPool", "GridSample", "InstanceNormalization", "LRN", "LpPool", "MaxPool"),
    *("QLinearConv", "SpaceToDepth"),
):
    _register_standard(_name)
