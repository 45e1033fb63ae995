"""The domain com.microsoft.nchwc, in which onnxruntime's optimizer leaves convolutions at its highest level.

A tensor there has the shape [N, C, H, W], but its elements lie as [N, C / block, H, W, block]. The block is as wide as
the processor's vectors, and no model records it. The user must therefore name it.
"""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from refrt import limits
from refrt.errors import UnsupportedError
from refrt.ops import pooling
from refrt.ops.checks import one_of, require
from refrt.ops.contrib.common import require_floats
from refrt.ops.contrib.fused import fused_conv
from refrt.ops.operands import require_rank, require_shape
from refrt.ops.registry import CHANNEL_BLOCKS_DOMAIN, op
from refrt.ops.resize import resize
from refrt.ops.windows import Ints
from refrt.values.arrays import Array

blocked_op = functools.partial(op, domain=CHANNEL_BLOCKS_DOMAIN, types=["x"], device=False)


def _block_size() -> int:
    """To assume this machine's, as onnxruntime does, would give wrong results for a model from another."""
    if limits.CHANNEL_BLOCK not in (8, 16):
        raise UnsupportedError(
            "onnxruntime saved this model at ORT_ENABLE_ALL, which lays channels out in blocks whose size it does not "
            "record.\nUse the original model, or set refrt.limits.CHANNEL_BLOCK to 16 if the machine that saved it has "
            "AVX-512 or is an Arm, and else to 8."
        )
    return limits.CHANNEL_BLOCK


def _blocks(channels: int) -> int:
    count, rest = divmod(channels, _block_size())
    require(
        not rest,
        f"{channels} channels do not fill blocks of {_block_size()}, so onnxruntime laid this model out for another "
        "processor.\nUse the original model, or save it at ORT_ENABLE_EXTENDED.",
    )
    return count


def _plain(x: Array) -> Array:
    require_floats(X=x)
    require_rank("X", x, 3)
    blocks = x.reshape(len(x), _blocks(x.shape[1]), *x.shape[2:], _block_size())
    return np.moveaxis(blocks, -1, 2).reshape(x.shape)


def _blocked(x: Array) -> Array:
    blocks = x.reshape(len(x), _blocks(x.shape[1]), _block_size(), *x.shape[2:])
    return np.moveaxis(blocks, 2, -1).reshape(x.shape)


@blocked_op("ReorderInput")
def reorder_input(x: Array, *, channels_last: int = 0) -> Array:
    """Channels of zeros fill the last block."""
    require_floats(X=x)
    require_rank("X", x, 3)
    x = np.moveaxis(x, -1, 1) if channels_last else x
    return _blocked(np.pad(x, [(0, 0), (0, -x.shape[1] % _block_size()), *[(0, 0)] * (x.ndim - 2)]))


@blocked_op("ReorderOutput")
def reorder_output(x: Array, *, channels: int = 0, channels_last: int = 0) -> Array:
    y = _plain(x)
    require(0 < channels <= y.shape[1], f"channels is {channels}, but must be from 1 to {y.shape[1]}.")
    return np.moveaxis(y[:, :channels], 1, -1) if channels_last else y[:, :channels]


@blocked_op("Conv")
def conv(
    x: Array,
    w: Array,
    b: Array | None = None,
    addend: Array | None = None,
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
    """An image with fewer channels than a block comes in the plain layout."""
    require_shape("X", x, "N", "C", "H", "W")
    require_shape("W", w, "M", "C / group", "kH", "kW")
    (count, depth, *kernel), block = w.shape, _block_size()
    inner = 1 if depth < block else block
    filters = w.reshape(_blocks(count), depth if inner == 1 else _blocks(depth), *kernel, inner, block)
    y = fused_conv(
        x if x.shape[1] < block else _plain(x),
        filters.transpose(0, 5, 1, 4, 2, 3).reshape(w.shape),
        b,
        None if addend is None else _plain(addend),
        activation=activation,
        activation_params=activation_params,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _blocked(y)


@blocked_op("Upsample")
def upsample(
    x: Array, *, scales: Ints, coordinate_transformation_mode: str = "asymmetric", mode: str = "nearest"
) -> Array:
    require(len(scales) == x.ndim and tuple(scales[:2]) == (1, 1), "scales must enlarge only the axes of the image.")
    y = resize(
        _plain(x),
        scales=np.array(scales, np.float32),
        coordinate_transformation_mode=coordinate_transformation_mode,
        mode=one_of("mode", mode, ("nearest", "linear")),
        nearest_mode="floor",
    )
    return _blocked(y)


def _on_blocks(pool: Callable[..., Array]) -> Callable[..., Array]:
    """A standard pooling, with its own attributes, on blocked images."""

    @functools.wraps(pool, assigned=("__name__", "__qualname__"))
    def apply(x: Array, **attributes: object) -> Array:
        return _blocked(pool(_plain(x), **attributes))

    return apply


blocked_op("AveragePool")(_on_blocks(pooling.average_pool))
blocked_op("MaxPool")(_on_blocks(pooling.max_pool))
blocked_op("GlobalAveragePool")(_on_blocks(pooling.global_average_pool))
blocked_op("GlobalMaxPool")(_on_blocks(pooling.global_max_pool))
