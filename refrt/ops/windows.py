"""The geometry of sliding windows, in plain integers: from ONNX's attributes to output sizes and pads."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from refrt.errors import InvalidInputError, InvalidModelError
from refrt.ops.checks import one_of
from refrt.ops.shape import ceil_div

Ints = tuple[int, ...]

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Window:
    """A window that slides along one axis of `size` elements and stops at `count` positions.

    At position `i`, tap `j` reads element `i * stride + j * dilation - begin`. With `ceil_mode` the last
    position may reach past the `end` pad. Only a transposed convolution has negative pads.
    """

    size: int
    kernel: int
    stride: int
    dilation: int
    begin: int
    end: int
    count: int

    @property
    def reach(self) -> int:
        """How many elements of the padded axis lie between the first tap and the last, both included."""
        return (self.count - 1) * self.stride + _span(self.kernel, self.dilation) if self.count else 0

    def tap(self, j: int) -> slice:
        """What tap `j` reads of the padded axis, over all positions."""
        start = j * self.dilation
        return slice(start, start + self.count * self.stride, self.stride)


Windows = tuple[Window, ...]


@functools.lru_cache(maxsize=1024)
def sliding_windows(
    sizes: Ints,
    kernel_shape: Ints,
    *,
    auto_pad: str = "NOTSET",
    pads: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    ceil_mode: int = 0,
) -> Windows:
    """The windows of a convolution or a pooling over spatial axes of the given `sizes`."""
    auto_pad = one_of("auto_pad", auto_pad or "NOTSET", _AUTO_PADS)
    windows = []
    for size, kernel, stride, dilation, begin, end in _axes(sizes, kernel_shape, strides, dilations, pads):
        span = _span(kernel, dilation)
        if auto_pad.startswith("SAME"):
            count = ceil_div(size, stride)
            begin, end = _split(max((count - 1) * stride + span - size, 0), auto_pad)
        elif auto_pad == "VALID":  # Its two formulas, with and without ceil_mode, are equal.
            count, begin, end = (size - span) // stride + 1, 0, 0
        elif ceil_mode:  # No window starts in the end pad.
            count = min(ceil_div(begin + size + end - span, stride) + 1, ceil_div(begin + size, stride))
        else:
            count = (begin + size + end - span) // stride + 1
        if count < 0:
            raise InvalidInputError(f"the kernel spans {span} elements, but the padded axis has {begin + size + end}.")
        windows.append(Window(size, kernel, stride, dilation, begin, end, count))
    if auto_pad != "NOTSET" and pads and any(pads) and pads != pads_of(windows):
        raise InvalidModelError(f"its pads {list(pads)} contradict auto_pad {auto_pad}. Give only one of the two.")
    return tuple(windows)


@functools.lru_cache(maxsize=1024)
def transposed_windows(
    counts: Ints,
    kernel_shape: Ints,
    *,
    auto_pad: str = "NOTSET",
    pads: Ints | None = None,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    version: int = 22,
) -> Windows:
    """The windows of a transposed convolution: its input has `count` elements on an axis, and its output `size`."""
    auto_pad = one_of("auto_pad", auto_pad or "NOTSET", _AUTO_PADS)
    if version < 11 and output_shape and auto_pad == "NOTSET":  # Opset 1 takes the odd element from the end.
        auto_pad = "SAME_UPPER"
    extras = _checked_list("output_padding", output_padding, len(counts), least=0)
    wanted = _checked_list("output_shape", output_shape, len(counts), least=0)
    windows = []
    for axis, (count, kernel, stride, dilation, begin, end) in enumerate(
        _axes(counts, kernel_shape, strides, dilations, pads)
    ):
        full = (count - 1) * stride + _span(kernel, dilation) + extras[axis]
        if output_shape or auto_pad.startswith("SAME"):
            total = full - (wanted[axis] if output_shape else count * stride)
            begin, end = _split(total, auto_pad) if total >= 0 else (0, total)
        elif auto_pad == "VALID":
            begin = end = 0
        if full < begin + end:
            raise InvalidInputError(f"the pads remove {begin + end} elements from an output axis of {full}.")
        windows.append(Window(full - begin - end, kernel, stride, dilation, begin, end, count))
    return tuple(windows)


def counts_of(windows: Sequence[Window]) -> Ints:
    return tuple(window.count for window in windows)


def sizes_of(windows: Sequence[Window]) -> Ints:
    return tuple(window.size for window in windows)


def pads_of(windows: Sequence[Window]) -> Ints:
    """In ONNX's order: all begins, then all ends."""
    return (*(window.begin for window in windows), *(window.end for window in windows))


def _axes(sizes: Ints, kernel: Ints, strides: Ints | None, dilations: Ints | None, pads: Ints | None) -> list[Ints]:
    """Size, kernel, stride, dilation, begin pad and end pad of each axis."""
    rank = len(sizes)
    if not rank or len(kernel) != rank:
        raise InvalidInputError(f"the kernel {list(kernel)} does not fit an input with {rank} spatial axes.")
    pads = _checked_list("pads", pads, 2 * rank, least=0)
    columns = (
        sizes,
        _checked_list("kernel_shape", kernel, rank, least=1),
        _checked_list("strides", strides, rank, least=1),
        _checked_list("dilations", dilations, rank, least=1),
        pads[:rank],
        pads[rank:],
    )
    return list(zip(*columns, strict=True))


def _checked_list(name: str, values: Ints | None, length: int, *, least: int) -> Ints:
    """An attribute's checked values. Each of these attributes defaults to its least value."""
    if not values:
        return (least,) * length
    if len(values) != length or min(values) < least:
        raise InvalidModelError(f"its {name} must be {length} integers of at least {least}, not {list(values[:16])}.")
    return values


def _split(total: int, auto_pad: str) -> tuple[int, int]:
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


def _span(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1
