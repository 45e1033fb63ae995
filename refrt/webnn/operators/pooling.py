"""Pooling and resampling of images."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import TypedDict, Unpack

import numpy as np
import onnx_ir as ir

from refrt.webnn.call import BuilderCall, Operators
from refrt.webnn.descriptors import MAX_DIMENSION, Shape
from refrt.webnn.operators.windows import Ints, Layout, Window, attributes_of, counts_of, windows_of
from refrt.webnn.recording import MLOperand
from refrt.webnn.signatures import FLOATS


class _PoolOptions(TypedDict, total=False):
    window_dimensions: Ints
    padding: Ints
    strides: Ints
    dilations: Ints
    layout: str
    output_shape_rounding: str
    output_sizes: Ints
    label: str


def _output_sizes(call: BuilderCall, windows: list[Window], rounding: str, given: Ints) -> Shape:
    ceil = call.choice("output_shape_rounding", rounding, ("floor", "ceil")) == "ceil"
    if given is None:
        return counts_of(call, windows, ceil)
    sizes = call.integers("output_sizes", given, 2, least=1)
    down, up = ([window.count(upwards) for window in windows] for upwards in (False, True))
    call.require(list(sizes) in (down, up), f"output_sizes is {list(sizes)}, but the windows give {down} or {up}.")
    return sizes


def _trimmed(window: Window, count: int) -> tuple[Window, int, int]:
    """The window over just those of its `count` places that meet the input, and how many lie before and after them.

    ONNX's `ceil_mode` drops a last place that WebNN keeps, so the end is padded to fit instead.
    """
    first = min(max(0, (window.begin - window.span) // window.stride + 1), count)
    stop = min(count, -(-(window.begin + window.size) // window.stride))
    end = (stop - 1) * window.stride + window.span - window.begin - window.size
    return dataclasses.replace(window, begin=window.begin - first * window.stride, end=max(end, 0)), first, count - stop


def _pool(call: BuilderCall, op_type: str, x: ir.Value, windows: Sequence[Window], data_type: str) -> ir.Value:
    if any(window.begin < 0 for window in windows):
        x = call.node("Slice", x, [max(0, -w.begin) for w in windows], [w.size for w in windows], [2, 3])
        windows = [dataclasses.replace(w, size=w.size + min(0, w.begin), begin=max(0, w.begin)) for w in windows]
    if data_type not in (*FLOATS, "int8", "uint8"):
        return _wide_integer_max(call, x, windows, data_type)
    if op_type == "AveragePool" and all(w.kernel == w.size == w.begin + w.span + w.end == w.span for w in windows):
        return call.node("GlobalAveragePool", x)
    return call.node(op_type, x, **attributes_of(windows))


def _wide_integer_max(call: BuilderCall, x: ir.Value, windows: Sequence[Window], data_type: str) -> ir.Value:
    """ONNX's MaxPool takes no such type, so gather each axis's windows and reduce them."""
    lowest = np.array(np.iinfo(data_type).min, data_type)
    x = call.node("Pad", x, attributes_of(windows)["pads"], lowest, [2, 3])
    for axis, window in enumerate(windows, start=2):
        taps = np.add.outer(np.arange(window.count()) * window.stride, np.arange(window.kernel) * window.dilation)
        x = call.node("ReduceMax", call.node("Gather", x, taps.astype(np.int64), axis=axis), [axis + 1], keepdims=0)
    return x


def _scaled(call: BuilderCall, size: int, scale: float) -> int:
    factor = float(call.number("a scale", scale, "float32"))
    call.require(0 < factor < math.inf, f"a scale is {scale}, but must be positive and finite.")
    return min(math.floor(size * factor), MAX_DIMENSION + 1)


class Pooling(Operators):
    """`padding` is [top, bottom, left, right], and takes no part in a result. A window of nothing else gives 0."""

    def _pool2d(
        self,
        name: str,
        op_type: str,
        input: MLOperand,
        *,
        window_dimensions: Ints = None,
        padding: Ints = None,
        strides: Ints = None,
        dilations: Ints = None,
        layout: str = "nchw",
        output_shape_rounding: str = "floor",
        output_sizes: Ints = None,
        label: str = "",
    ) -> MLOperand:
        call = self._begin(name, label, input)
        image = Layout.of(call, "layout", layout)
        x = image.shape(input)
        kernel = call.integers("window_dimensions", window_dimensions, 2, least=1, default=x[2:])
        windows = windows_of(call, x[2:], kernel, padding, strides, dilations)
        sizes = _output_sizes(call, windows, output_shape_rounding, output_sizes)
        shape = (*x[:2], *sizes)
        inner, before, after = zip(*map(_trimmed, windows, sizes), strict=True)
        zero = np.zeros((), input.data_type)
        if any(low + high >= size for low, high, size in zip(before, after, sizes, strict=True)):
            nothing = call.node("Slice", image.enter(input), [0, 0], [0, 0], [2, 3])
            return image.leave(call.node("Pad", nothing, [0, 0, *sizes], zero, [2, 3]), shape)
        value = _pool(call, op_type, image.enter(input), inner, input.data_type)
        if any(before + after):
            value = call.node("Pad", value, before + after, zero, [2, 3])
        return image.leave(value, shape)

    def average_pool2d(self, input: MLOperand, **options: Unpack[_PoolOptions]) -> MLOperand:
        """The options are those of `max_pool2d`."""
        return self._pool2d("average_pool2d", "AveragePool", input, **options)

    def l2_pool2d(self, input: MLOperand, **options: Unpack[_PoolOptions]) -> MLOperand:
        """The options are those of `max_pool2d`."""
        return self._pool2d("l2_pool2d", "LpPool", input, **options)

    def max_pool2d(self, input: MLOperand, **options: Unpack[_PoolOptions]) -> MLOperand:
        """Takes `window_dimensions` (by default the whole image), `padding`, `strides`, `dilations`, `layout`,
        `output_shape_rounding` ("floor" or "ceil"), `output_sizes`, which overrides the rounding, and `label`."""
        return self._pool2d("max_pool2d", "MaxPool", input, **options)

    def resample2d(
        self,
        input: MLOperand,
        *,
        mode: str = "nearest-neighbor",
        scales: Sequence[float] | None = None,
        sizes: Ints = None,
        axes: Ints = None,
        label: str = "",
    ) -> MLOperand:
        """`sizes` overrides `scales`."""
        call = self._begin("resample2d", label, input)
        linear = call.choice("mode", mode, ("nearest-neighbor", "linear")) == "linear"
        chosen = call.axes("axes", call.integers("axes", axes, 2, default=(2, 3)), 4, ())
        factors = (1, 1) if scales is None else scales
        call.require(isinstance(factors, Sequence | np.ndarray) and len(factors) == 2, "scales must hold 2 numbers.")
        scaled = tuple(map(functools.partial(_scaled, call), (input.shape[axis] for axis in chosen), factors))
        wanted = dict(zip(chosen, call.integers("sizes", sizes, 2, least=1, default=scaled), strict=True))
        # Runtimes resize best along the last two axes, and some along no others.
        image = Layout(call, (*(axis for axis in range(4) if axis not in wanted), *sorted(wanted)))
        shape = [wanted.get(axis, input.shape[axis]) for axis in image.order]
        x, rounded = image.enter(input), linear and input.data_type not in FLOATS
        source = call.cast(x, "float32") if rounded else x
        value = call.node("Resize", source, None, None, shape, mode="linear" if linear else "nearest")
        return image.leave(call.cast(call.node("Round", value), input.data_type) if rounded else value, shape)
