"""Moving data between an image and the patches under its sliding windows. Spatial axes come last."""

import itertools
import math
from collections.abc import Iterator
from types import EllipsisType

from refrt import limits
from refrt.ops.operands import blank
from refrt.ops.sums import accumulator
from refrt.ops.windows import Ints, Windows, counts_of, sizes_of
from refrt.values.arrays import Array, namespace

_Index = tuple[EllipsisType | slice | int, ...]


def padded(x: Array, windows: Windows, fill: float = 0) -> Array:
    """`x`, grown with `fill` so that every tap lies within it."""
    shape = x.shape[: -len(windows)] + _padded_sizes(windows)
    if shape == x.shape:
        return x
    limits.check_tensor_size(shape, x.itemsize)
    grown: Array = namespace(x).full(shape, fill, x.dtype)
    grown[_interior(windows)] = x
    return grown


def taps(windows: Windows) -> Iterator[tuple[Ints, _Index]]:
    """Each place in the kernel, in row-major order, with what it reads of the padded image."""
    for place in itertools.product(*(range(window.kernel) for window in windows)):
        yield place, (..., *(window.tap(j) for window, j in zip(windows, place, strict=True)))


def unfold(x: Array, windows: Windows, fill: float = 0) -> Array:
    """The patches of `x` as an overlapping view of shape [..., *kernel, *counts]."""
    x, rank = padded(x, windows, fill), len(windows)
    steps = list(zip(windows, x.strides[-rank:], strict=True))
    shape = (*x.shape[:-rank], *(window.kernel for window in windows), *counts_of(windows))
    # A step that is never taken is set to 0, as it may be too large for a stride.
    within = [window.dilation * step * (window.kernel > 1) for window, step in steps]
    between = [window.stride * step * (window.count > 1) for window, step in steps]
    return namespace(x).lib.stride_tricks.as_strided(x, shape, (*x.strides[:-rank], *within, *between))


def fold(patches: Array, windows: Windows) -> Array:
    """The adjoint of `unfold`: each patch is added into the image where its window lies."""
    canvas = blank_canvas(patches, patches.shape[: -2 * len(windows)], windows)
    whole = (slice(None),) * len(windows)
    for place, where in taps(windows) if patches.size else ():
        source: _Index = (..., *place, *whole)
        canvas[where] += patches[source]
    return cropped(canvas, windows)


def blank_canvas(like: Array, leading: Ints, windows: Windows) -> Array:
    """A padded image of zeros (or of empty strings) to add patches into. Where many overlap, its type is wider."""
    shape = leading + _padded_sizes(windows)
    dtype = accumulator(like.dtype, math.prod(min(window.kernel, window.count) for window in windows))
    limits.check_tensor_size(shape, dtype.itemsize)
    return namespace(like).full(shape, blank(dtype), dtype)


def cropped(canvas: Array, windows: Windows) -> Array:
    """A padded image without its pads."""
    return canvas if canvas.shape[-len(windows) :] == sizes_of(windows) else canvas[_interior(windows)].copy()


def _padded_sizes(windows: Windows) -> Ints:
    return tuple(max(window.begin + window.size, window.reach) for window in windows)


def _interior(windows: Windows) -> _Index:
    return (..., *(slice(window.begin, window.begin + window.size) for window in windows))
