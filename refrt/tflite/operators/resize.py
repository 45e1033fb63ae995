"""Bilinear and nearest-neighbour resizing of images."""

import numpy as np

from refrt.tflite.call import TfliteCall
from refrt.tflite.graph import Term
from refrt.tflite.operand import Operand, channels_first, expect, laid_out
from refrt.tflite.operators.registry import lowers
from refrt.tflite.quantized import round_away, shift_down


def _target(x: Operand, size: Operand) -> list[Term]:
    sizes = size.term.entries()
    expect(x.rank == 4 and len(sizes) == 2, "it needs an image of rank 4, a height and a width.")
    expect(all(n.integer() is None or (n.integer() or 0) > 0 for n in sizes), "its height and width must be positive.")
    return sizes


def _resized(x: Operand, sizes: list[Term], **attributes: str) -> Operand:
    layout = channels_first(4)
    image = x.arranged(layout)
    full = [image.size(0), image.size(1), *sizes]
    y = image.op("Resize", None, None, image.graph.vector(*full), **attributes)
    return laid_out(y.refined(tuple(size.integer() for size in full)), layout)


@lowers("RESIZE_BILINEAR")
def resize_bilinear(call: TfliteCall, x: Operand, size: Operand) -> Operand:
    options, sizes = call.options, _target(x, size)
    expect(not (options.align_corners and options.half_pixel_centers), "it aligns both corners and centres.")
    if [n.integer() or -1 for n in sizes] == list(x.shape[1:3]):
        return x
    if x.dtype in (np.int8, np.int16):
        return _bilinear_in_ten_bits(call, x, sizes)
    mode = "align_corners" if options.align_corners else "half_pixel" if options.half_pixel_centers else "asymmetric"
    y = _resized(x.holding(x.stored.cast(np.float32)), sizes, mode="linear", coordinate_transformation_mode=mode)
    return y.holding((y.stored + 0.5 if x.dtype.kind == "u" else y.stored).cast(x.dtype))


def _bilinear_in_ten_bits(call: TfliteCall, x: Operand, sizes: list[Term]) -> Operand:
    """For signed integers TFLite steps through the image in 1/1024 of a pixel, and its positions drift accordingly."""
    y = x.stored.cast(np.int32 if x.dtype == np.int8 else np.int64)
    for axis, count in zip((x.axis(1), x.axis(2)), sizes, strict=True):
        length = y.size(axis)
        inset = (count > 1).cast(np.int64) if call.options.align_corners else 0
        step = ((length - inset) * 1024 + (count - inset) / 2) / (count - inset)
        position = call.graph.arange(count) * step
        position = (position + step / 2 - 512).op("Max", 0) if call.options.half_pixel_centers else position
        near, far = (y.op("Gather", (position / 1024 + i).op("Min", length - 1), axis=axis) for i in (0, 1))
        weight = (position % 1024).cast(y.dtype).unsqueeze(*range(1, 4 - axis))
        y = near * 1024 + (far - near) * weight
    return x.holding(shift_down(y, 20).cast(x.dtype))


@lowers("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest_neighbor(call: TfliteCall, x: Operand, size: Operand) -> Operand:
    options, sizes = call.options, _target(x, size)
    factors = [(n.integer() or 0) / (length or -1) for n, length in zip(sizes, x.shape[1:3], strict=True)]
    if not options.align_corners and x.dtype in (np.float32, np.int8, np.uint8) and set(factors) <= {1, 2, 4, 8, 16}:
        return _resized(x, sizes, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    # Elsewhere the pixel that is chosen at a border hangs on float32 rounding, so the same steps are taken here.
    y = x.stored
    for axis, count in zip((x.axis(1), x.axis(2)), sizes, strict=True):
        length = y.size(axis)
        inset = (count > 1).cast(np.int64) if options.align_corners else 0
        step = (length - inset).cast(np.float32) / (count - inset).cast(np.float32)
        position = (call.graph.arange(count).cast(np.float32) + 0.5 * options.half_pixel_centers) * step
        index = (round_away(position) if options.align_corners else position).cast(np.int64)
        y = y.op("Gather", index.op("Min", length - 1), axis=axis)
    return x.holding(y)
