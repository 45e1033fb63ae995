"""Convolutions, as matrix products over patches."""

import math

from refrt import limits
from refrt.errors import InvalidInputError
from refrt.ops import patches
from refrt.ops.activations import swish
from refrt.ops.checks import one_of, per_axis, require, require_positive
from refrt.ops.operands import per_channel, require_rank, require_shape
from refrt.ops.registry import op
from refrt.ops.sums import product
from refrt.ops.windows import Ints, Windows, counts_of, sliding_windows, transposed_windows
from refrt.values.arrays import Array, namespace

_PATCH_ELEMENTS = 1 << 22
"""How many elements of patches are laid out at a time."""


@op("Conv")
def conv(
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
    check_filters(x, w, b, group, kernel_shape)
    windows = sliding_windows(
        x.shape[2:], w.shape[2:], auto_pad=auto_pad, pads=pads, strides=strides, dilations=dilations
    )
    if not all(window.count or not window.size for window in windows):
        raise InvalidInputError(f"the kernel {list(w.shape[2:])}, once dilated, is larger than the padded input.")
    shape = (len(x), len(w), *counts_of(windows))
    limits.check_tensor_size(shape, x.itemsize)
    y = _correlate(x, grouped_filters(w, group), windows).reshape(shape)
    if b is not None:
        y += per_channel(b, y.ndim)
    return y


def check_filters(x: Array, w: Array, b: Array | None, group: int, kernel_shape: Ints | None) -> None:
    """Check the operands of a forward convolution against one another."""
    _check_kernel(x, w, group, kernel_shape)
    if x.shape[1] != w.shape[1] * group:
        raise InvalidInputError(f"X has {x.shape[1]} channels, but W takes {w.shape[1]} in each of {group} groups.")
    if len(w) % group:
        raise InvalidInputError(f"the {len(w)} filters of W do not divide into {group} groups.")
    require_shape("B", b, len(w))


def _check_kernel(x: Array, w: Array, group: int, kernel_shape: Ints | None) -> None:
    require_rank("X", x, 3)
    require_positive("group", group)
    require(w.ndim == x.ndim, "X and W must have the same rank.")
    if kernel_shape and tuple(kernel_shape) != w.shape[2:]:
        raise InvalidInputError(f"kernel_shape is {list(kernel_shape)}, but W has a kernel of {list(w.shape[2:])}.")


def grouped_filters(w: Array, group: int) -> Array:
    """One matrix for each group, with a row for each of its entries in `w`."""
    return w.reshape(group, len(w) // group, math.prod(w.shape[1:]))


def _correlate(x: Array, filters: Array, windows: Windows) -> Array:
    """[N, group, filters in a group, positions]. Blocks of images, or of rows of one image, bound the patches' size."""
    xp = namespace(x)
    group, maps, depth = filters.shape
    rows, *others = counts_of(windows)
    row = math.prod(others)
    y: Array = xp.empty((len(x), group, maps, rows * row), x.dtype)
    if not y.size:
        return y
    if all(window.kernel == window.stride == 1 and window.count == window.size for window in windows):
        product(filters, x.reshape(len(x), group, depth, rows * row), out=y)
        return y
    view = patches.unfold(x, windows)
    kernel = (slice(None),) * len(windows)
    block_rows = max(_PATCH_ELEMENTS // max(group * depth * row, 1), 1)
    block_images = max(block_rows // rows, 1)
    for image in range(0, len(x), block_images):
        images = slice(image, image + block_images)
        for top in range(0, rows, block_rows):
            target = y[images, :, :, top * row : (top + block_rows) * row]
            block = xp.ascontiguousarray(view[images, :, *kernel, top : top + block_rows])
            product(filters, block.reshape(len(block), group, depth, target.shape[-1]), out=target)
    return y


@op("ConvTranspose")
def conv_transpose(
    x: Array,
    w: Array,
    b: Array | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    version: int = 22,
) -> Array:
    _check_kernel(x, w, group, kernel_shape)
    require(x.shape[1] == len(w), f"X has {x.shape[1]} channels, but W takes {len(w)}.")
    require(len(w) % group == 0, f"the {len(w)} channels of X do not divide into {group} groups.")
    require_shape("B", b, w.shape[1] * group)
    if output_shape and len(output_shape) == x.ndim:  # Opset 1 allows the batch and channel sizes in front.
        output_shape = output_shape[2:]
    windows = transposed_windows(
        x.shape[2:],
        w.shape[2:],
        auto_pad=auto_pad,
        pads=pads,
        strides=strides,
        dilations=dilations,
        output_padding=output_padding,
        output_shape=output_shape,
        version=version,
    )
    y = _spread(x, w, group, windows)
    if b is not None:
        y += per_channel(b, y.ndim)
    return y


def _spread(x: Array, w: Array, group: int, windows: Windows) -> Array:
    """One product for each tap, so that no temporary is larger than the output."""
    xp = namespace(x)
    channels, maps = len(w) // group, w.shape[1]
    canvas = patches.blank_canvas(x, (len(x), group * maps), windows)
    if not (x.size and w.size):  # Empty operands may have any number of taps and images.
        return patches.cropped(canvas, windows)
    columns = x.reshape(len(x), group, channels, math.prod(x.shape[2:]))
    by_tap = w.reshape(group, channels, maps, math.prod(w.shape[2:])).transpose(3, 0, 1, 2)
    multiply = xp.multiply if channels == 1 else product  # An outer product is quicker without BLAS.
    for filters, (_, where) in zip(xp.ascontiguousarray(by_tap), patches.taps(windows), strict=True):
        canvas[where] += multiply(filters.swapaxes(1, 2), columns).reshape(*canvas.shape[:2], *x.shape[2:])
    return patches.cropped(canvas, windows)


@op("Col2Im", host=("image_shape", "block_shape"))
def col2im(
    x: Array, image_shape: Array, block_shape: Array, *, dilations: Ints | None, pads: Ints | None, strides: Ints | None
) -> Array:
    image, block = per_axis(image_shape, "image_shape"), per_axis(block_shape, "block_shape")
    require(min(image, default=0) >= 0, f"image_shape {list(image)} has a negative size.")
    windows = sliding_windows(image, block, pads=pads, strides=strides, dilations=dilations)
    require_shape("input", x, "N", "C * block size", math.prod(counts_of(windows)))
    channels, rest = divmod(x.shape[1], math.prod(block))
    require(rest == 0, f"axis 1 of the input has size {x.shape[1]}, which is no multiple of the block {list(block)}.")
    return patches.fold(x.reshape(len(x), channels, *block, *counts_of(windows)), windows)


@op("CausalConvWithState")
def causal_conv_with_state(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    past_state: Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Array, Array]:
    xp = namespace(x)
    one_of("activation", activation, ("none", "silu", "swish"))
    require_positive("dilation", dilation)
    require_shape("input", x, "B", "C", "L")
    batch, channels, length = x.shape
    require_shape("weight", weight, channels, 1, "K")
    require_shape("bias", bias, channels)
    require(weight.shape[2], "the kernel is empty.")
    state_shape = (batch, channels, (weight.shape[2] - 1) * dilation)
    require_shape("past_state", past_state, *state_shape)
    limits.check_tensor_size(state_shape, x.itemsize)
    samples = xp.concatenate([xp.zeros(state_shape, x.dtype) if past_state is None else past_state, x], axis=2)
    y = conv(samples, weight, bias, dilations=(dilation,), group=channels) if x.size else x
    if activation != "none":
        y = swish(y)
    return y, samples[:, :, length:].copy()
