"""Recipes for sliding windows: convolutions, pools and resizing, with all of their attributes."""

import math
from typing import Any

from refrt.values import dtypes
from refrt_conformance.fuzz.builder import Builder
from refrt_conformance.fuzz.elementwise import either_order, epilogue
from refrt_conformance.fuzz.products import dequantized_weights, fake_quantized
from refrt_conformance.fuzz.rows import batch_norm
from refrt_conformance.fuzz.terms import FuzzTerm, is_fixed, require

_CHANNELS = (1, 2, 3, 3, 4, 6, 8, 12, 16, 16, 17, 24, 32, 33, 48, 64, 72, 128)


def _image(b: Builder) -> FuzzTerm:
    def fits(x: FuzzTerm) -> bool:
        return x.is_float and 3 <= x.rank <= 5 and is_fixed(x.shape[1]) and min(map(min, x.shape[1:])) > 0

    if b.chance(0.75) and (found := b.existing(fits)):
        return found
    rank = b.choice([1, 2, 2, 2, 2, 2, 3])
    longest = (70, 30, 8)[rank - 1]
    # A varying size differs in each data set; a fixed one is the first of them.
    sizes = [tuple(b.between(1, longest) for _ in range(b.sets)) for _ in range(rank)]
    batch = tuple(b.choice([1, 1, 1, 2, 3]) for _ in range(b.sets))
    shape = [size if b.chance(0.6) else size[0] for size in (batch, *sizes)]
    return b.input([shape[0], b.choice(_CHANNELS), *shape[1:]])


def _window(b: Builder, x: FuzzTerm, kernel: list[int], dilated: bool = True) -> dict[str, Any]:
    """Strides, dilations and padding under which each window holds an element."""
    rank = x.rank - 2
    strides = None if b.chance(0.55) else [b.between(1, 3) for _ in kernel] if b.chance(0.5) else [2] * rank
    dilations = [b.between(1, 3) for _ in kernel] if dilated and b.chance(0.2) else None
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations or [1] * rank, strict=True)]
    require(not dilations or all(d <= min(size) for d, size in zip(dilations, x.shape[2:], strict=True)))
    if b.chance(0.15):
        return {"strides": strides, "dilations": dilations, "auto_pad": b.choice(["SAME_UPPER", "SAME_LOWER"])}
    pads = b.choice([[0] * 2 * rank, *[[k // 2 for k in kernel] * 2] * 2, [b.between(0, k - 1) for k in kernel * 2]])
    require(all(s <= min(x.shape[2 + i]) + pads[i] + pads[rank + i] for i, s in enumerate(spans)))
    valid = not any(pads) and b.chance(0.3)
    return {"strides": strides, "dilations": dilations, **({"auto_pad": "VALID"} if valid else {"pads": pads})}


def _kernel(b: Builder, x: FuzzTerm) -> list[int]:
    if b.chance(0.7):
        return [b.choice([1, 1, 2, 3, 3, 3, 3, 5, 7][: 9 if x.rank < 5 else 5])] * (x.rank - 2)
    return [b.between(1, 4) for _ in range(x.rank - 2)]


def _padded(b: Builder, x: FuzzTerm) -> FuzzTerm:
    """Optimizers fold such a node into the window that follows it."""
    begins, ends = ([0, 0, *(b.between(0, 2) for _ in range(x.rank - 2))] for _ in range(2))
    value = b.constant(b.choice([0, 1.5]), x.dtype) if b.chance(0.3) else None
    return b.node("Pad", x, b.constant(begins + ends), value, mode=b.choice([None, None, None, "edge"]))


def _grouping(b: Builder, channels: int) -> tuple[int, int]:
    """The number of groups, and the outputs of each."""
    groups = b.choice([1, 1, 1, channels, b.choice([n for n in range(1, channels + 1) if channels % n == 0])])
    if groups == 1:
        return groups, b.choice(_CHANNELS)
    return groups, b.choice([1, 1, 2]) if groups == channels else b.between(1, 9)


def convolution(b: Builder) -> FuzzTerm:
    x = _image(b)
    source = _padded(b, x) if b.chance(0.1) else x
    is_quantized = x.dtype == dtypes.FLOAT32 and b.chance(0.2)
    source = fake_quantized(b, source) if is_quantized else source
    channels, kernel = x.fixed(1), _kernel(b, x)
    groups, each = _grouping(b, channels)
    each = channels // groups if b.chance(0.25) else each  # So that a residual fits.
    shape = [groups * each, channels // groups, *kernel]
    if is_quantized and b.chance(0.8):
        weights = dequantized_weights(b, shape, 0)
    else:
        weights = b.weights(shape, x.dtype, scale=math.prod(shape[1:]) ** -0.5, fed=0.08)
    bias = b.weights(shape[:1], x.dtype, fed=0.08) if b.chance(0.7) else None
    window = _window(b, source, kernel)
    if window.get("pads") and b.chance(0.07):  # Unlike a pool, it may have windows of nothing but padding.
        window["pads"] = [pad + b.between(0, 3) for pad in window["pads"]]
    y = b.node("Conv", source, weights, bias, group=groups, kernel_shape=b.choice([None, kernel]), **window)
    y = batch_norm(b, y) if b.chance(0.25) else y
    if b.chance(0.2):
        per_channel = [groups * each, *[1] * len(kernel)]
        y = either_order(b, b.choice(["Add", "Mul"]), y, b.weights(per_channel, x.dtype, fed=0.05))
    return epilogue(b, either_order(b, "Add", y, x) if y.shape == x.shape and b.chance(0.6) else y)


def transposed_convolution(b: Builder) -> FuzzTerm:
    x = _image(b)
    channels, kernel = x.fixed(1), _kernel(b, x)
    groups, each = _grouping(b, channels)
    weights = b.weights([channels, each, *kernel], x.dtype, scale=channels**-0.5, fed=0.08)
    bias = b.weights([groups * each], x.dtype) if b.chance(0.6) else None
    window = _window(b, x, kernel)
    if window["strides"] and "pads" in window and b.chance(0.4):
        window["output_padding"] = [b.between(0, stride - 1) for stride in window["strides"]]
    y = b.node("ConvTranspose", x, weights, bias, group=groups, **window)
    require(min(map(min, y.shape[1:])) > 0)
    return epilogue(b, y)


def pool(b: Builder) -> FuzzTerm:
    x = _image(b)
    if b.chance(0.2):
        return b.node(b.choice(["GlobalAveragePool", "GlobalAveragePool", "GlobalMaxPool"]), x)
    x = _padded(b, x) if b.chance(0.15) else x
    operator, kernel = b.choice(["MaxPool", "MaxPool", "AveragePool", "AveragePool", "LpPool"]), _kernel(b, x)
    window = _window(b, x, kernel, dilated=operator == "MaxPool" or b.opset >= 19)
    if "pads" in window and b.chance(0.3):
        window["ceil_mode"] = 1
    if operator == "AveragePool":
        window["count_include_pad"] = b.choice([None, 1])
    outputs = 2 if operator == "MaxPool" and b.chance(0.07) else 1
    return b.nodes(operator, outputs, x, kernel_shape=kernel, **window)[0]


def resample(b: Builder) -> FuzzTerm:
    x = _image(b)
    if x.rank == 4 and b.chance(0.3):
        if b.chance(0.5):
            return b.node("SpaceToDepth", x, blocksize=2)
        return b.node("DepthToSpace", x, blocksize=2, mode=b.choice(["DCR", "CRD"]))
    factors = [1, 1, *(b.choice([2, 2, 2, 4, 1, 0.5]) for _ in range(x.rank - 2))]
    mode = b.choice(["nearest", "linear"])
    mappings = [None, "asymmetric", "pytorch_half_pixel", *["align_corners"] * (mode == "linear")]
    y = b.node(
        "Resize",
        x,
        b.constant([], dtypes.FLOAT32) if b.opset < 13 else None,
        b.constant(factors, dtypes.FLOAT32),
        mode=mode,
        coordinate_transformation_mode=b.choice(mappings),
        nearest_mode=b.choice([None, "floor", "ceil", "round_prefer_ceil"]) if mode == "nearest" else None,
    )
    require(min(map(min, y.shape[1:])) > 0)
    return y
