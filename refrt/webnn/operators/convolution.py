"""Convolution and its transpose."""

from refrt.webnn.call import BuilderCall, Operators
from refrt.webnn.descriptors import Shape
from refrt.webnn.operators.windows import Ints, Layout, Window, attributes_of, counts_of, windows_of
from refrt.webnn.recording import MLOperand


def _transposed_sizes(
    call: BuilderCall, windows: list[Window], output_padding: Ints, output_sizes: Ints
) -> tuple[Shape, Shape]:
    """The output's sizes, and how far they exceed the least that this input can come from."""
    least = [(w.size - 1) * w.stride + w.span - w.begin - w.end for w in windows]
    strides = [window.stride for window in windows]
    extra = call.integers("output_padding", output_padding, 2, default=(0, 0))
    failure = f"output_padding is {list(extra)}, but must be below the strides, {strides}."
    if output_sizes is not None:
        sizes = call.integers("output_sizes", output_sizes, 2, least=1)
        extra = tuple(size - low for size, low in zip(sizes, least, strict=True))
        failure = f"output_sizes is {list(sizes)}, but must be {least}, or more by less than the strides, {strides}."
    call.require(all(0 <= more < stride for more, stride in zip(extra, strides, strict=True)), failure)
    return tuple(low + more for low, more in zip(least, extra, strict=True)), extra


class Convolution(Operators):
    """`padding` is [top, bottom, left, right]."""

    def conv2d(
        self,
        input: MLOperand,
        filter: MLOperand,
        *,
        padding: Ints = None,
        strides: Ints = None,
        dilations: Ints = None,
        groups: int = 1,
        input_layout: str = "nchw",
        filter_layout: str = "oihw",
        bias: MLOperand | None = None,
        label: str = "",
    ) -> MLOperand:
        """A convolution of a batch of images. `padding` is [top, bottom, left, right]."""
        call = self._begin("conv2d", label, input, filter, bias=bias)
        image = Layout.of(call, "input_layout", input_layout)
        weights = Layout.of(call, "filter_layout", filter_layout, ("oihw", "hwio", "ohwi", "ihwo"))
        x, w = image.shape(input), weights.shape(filter)
        groups = call.integer("groups", groups, least=1)
        call.require(
            x[1] == w[1] * groups,
            f"input has {x[1]} channels, but filter takes {w[1]} in each of {groups} groups.\n"
            "Check groups, input_layout and filter_layout.",
        )
        call.require(w[0] % groups == 0, f"filter makes {w[0]} channels, which do not form {groups} equal groups.")
        call.require_shape("bias", w[:1])
        windows = windows_of(call, x[2:], w[2:], padding, strides, dilations)
        value = call.node(
            "Conv", image.enter(input), weights.enter(filter), bias, group=groups, **attributes_of(windows)
        )
        return image.leave(value, (x[0], w[0], *counts_of(call, windows)))

    def conv_transpose2d(
        self,
        input: MLOperand,
        filter: MLOperand,
        *,
        padding: Ints = None,
        strides: Ints = None,
        dilations: Ints = None,
        output_padding: Ints = None,
        output_sizes: Ints = None,
        groups: int = 1,
        input_layout: str = "nchw",
        filter_layout: str = "iohw",
        bias: MLOperand | None = None,
        label: str = "",
    ) -> MLOperand:
        """`output_sizes` overrides `output_padding`."""
        call = self._begin("conv_transpose2d", label, input, filter, bias=bias)
        image = Layout.of(call, "input_layout", input_layout)
        weights = Layout.of(call, "filter_layout", filter_layout, ("iohw", "hwoi", "ohwi"))
        x, w = image.shape(input), weights.shape(filter)
        groups = call.integer("groups", groups, least=1)
        call.require(x[1] == w[0], f"input has {x[1]} channels, but filter takes {w[0]}.\nCheck both layouts.")
        call.require(x[1] % groups == 0, f"input has {x[1]} channels, which do not form {groups} equal groups.")
        call.require_shape("bias", [w[1] * groups])
        windows = windows_of(call, x[2:], w[2:], padding, strides, dilations)
        sizes, extra = _transposed_sizes(call, windows, output_padding, output_sizes)
        operands = (image.enter(input), weights.enter(filter), bias)
        value = call.node("ConvTranspose", *operands, group=groups, output_padding=extra, **attributes_of(windows))
        return image.leave(value, (x[0], w[1] * groups, *sizes))
