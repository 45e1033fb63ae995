"""Convolutions and pooling of images whose channels come last, as onnxruntime's layout optimizers leave them."""

import functools

from refrt.ops.contrib.common import channels_first, contrib_op, require_bytes, require_floats
from refrt.ops.convolution import conv
from refrt.ops.operands import require_rank
from refrt.ops.pooling import max_pool
from refrt.ops.quantized_products import qlinear_conv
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
