"""What convolutions and pools share: layouts, and a window that slides along an axis."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from refrt.webnn.call import BuilderCall
from refrt.webnn.descriptors import Shape
from refrt.webnn.recording import MLOperand

Ints = Sequence[int] | None
_IMAGE_LAYOUTS = ("nchw", "nhwc")


@dataclass(frozen=True)
class Layout:
    """The way from an operand's order of axes to ONNX's, and back."""

    call: BuilderCall
    order: Shape

    @staticmethod
    def of(call: BuilderCall, name: str, given: str, options: Sequence[str] = _IMAGE_LAYOUTS) -> "Layout":
        """The first of `options` is ONNX's."""
        return Layout(call, tuple(map(call.choice(name, given, options).index, options[0])))

    def shape(self, operand: MLOperand) -> Shape:
        return tuple(operand.shape[axis] for axis in self.order)

    def enter(self, operand: MLOperand) -> ir.Value:
        return self.call.transpose(operand, self.order)

    def leave(self, value: ir.Value, shape: Sequence[int]) -> MLOperand:
        """The result of the call, from its value and shape in ONNX's order."""
        own = [shape[self.order.index(axis)] for axis in range(len(shape))]
        return self.call.result(self.call.transpose_back(value, self.order), own)


@dataclass(frozen=True)
class Window:
    size: int
    """That of the input's axis."""
    kernel: int
    stride: int
    dilation: int
    begin: int
    end: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def count(self, ceil: bool = False) -> int:
        room = self.begin + self.size + self.end - self.span
        return 1 + (-(-room // self.stride) if ceil else room // self.stride)


def windows_of(
    call: BuilderCall, sizes: Shape, kernel: Shape, padding: Ints, strides: Ints, dilations: Ints
) -> list[Window]:
    pads = call.integers("padding", padding, 4, default=(0, 0, 0, 0))
    steps = call.integers("strides", strides, 2, least=1, default=(1, 1))
    gaps = call.integers("dilations", dilations, 2, least=1, default=(1, 1))
    return [Window(*axis) for axis in zip(sizes, kernel, steps, gaps, pads[::2], pads[1::2], strict=True)]


def counts_of(call: BuilderCall, windows: Sequence[Window], ceil: bool = False) -> Shape:
    counts = tuple(window.count(ceil) for window in windows)
    spans, padded = [w.span for w in windows], [w.begin + w.size + w.end for w in windows]
    call.require(min(counts) > 0, f"the window spans {spans}, but the padded image is only {padded}.")
    return counts


def attributes_of(windows: Sequence[Window]) -> dict[str, list[int]]:
    return {
        "kernel_shape": [window.kernel for window in windows],
        "strides": [window.stride for window in windows],
        "dilations": [window.dilation for window in windows],
        "pads": [window.begin for window in windows] + [window.end for window in windows],
    }
