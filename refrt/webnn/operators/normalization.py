"""Batch, instance and layer normalization."""

from collections.abc import Sequence

import numpy as np

from refrt.webnn.call import BuilderCall, Operators
from refrt.webnn.descriptors import Shape
from refrt.webnn.operators.windows import Layout
from refrt.webnn.recording import MLOperand, Source


def _affine(
    call: BuilderCall, scale: MLOperand | None, bias: MLOperand | None, shape: Shape, data_type: str
) -> tuple[Source, Source]:
    """The scale and the bias, which ONNX wants even where they change nothing."""
    call.require_shape("scale", shape)
    call.require_shape("bias", shape)
    return scale or np.ones(shape, data_type), bias or np.zeros(shape, data_type)


class Normalization(Operators):
    def batch_normalization(
        self,
        input: MLOperand,
        mean: MLOperand,
        variance: MLOperand,
        *,
        scale: MLOperand | None = None,
        bias: MLOperand | None = None,
        axis: int = 1,
        epsilon: float = 1e-5,
        label: str = "",
    ) -> MLOperand:
        """(x - mean) / √(variance + epsilon) * scale + bias, with one of each for each index along `axis`."""
        call = self._begin("batch_normalization", label, input, mean, variance, scale=scale, bias=bias)
        rank = len(input.shape)
        axis = call.axis(axis, rank)
        channels = (input.shape[axis],)
        call.require_shape("mean", channels)
        call.require_shape("variance", channels)
        parameters = (*_affine(call, scale, bias, channels, input.data_type), mean, variance)
        epsilon = call.coefficient("epsilon", epsilon)
        if rank == 1:
            row = call.node("BatchNormalization", call.node("Unsqueeze", input, [0]), *parameters, epsilon=epsilon)
            return call.result(call.node("Squeeze", row, [0]))
        first, *others = (other for other in range(rank) if other != axis)
        layout = Layout(call, (first, axis, *others))
        value = call.node("BatchNormalization", layout.enter(input), *parameters, epsilon=epsilon)
        return layout.leave(value, layout.shape(input))

    def instance_normalization(
        self,
        input: MLOperand,
        *,
        scale: MLOperand | None = None,
        bias: MLOperand | None = None,
        epsilon: float = 1e-5,
        layout: str = "nchw",
        label: str = "",
    ) -> MLOperand:
        """Normalize each channel of each image by its own mean and variance, and then scale and shift it."""
        call = self._begin("instance_normalization", label, input, scale=scale, bias=bias)
        image = Layout.of(call, "layout", layout)
        shape = image.shape(input)
        affine = _affine(call, scale, bias, shape[1:2], input.data_type)
        epsilon = call.coefficient("epsilon", epsilon)
        return image.leave(call.node("InstanceNormalization", image.enter(input), *affine, epsilon=epsilon), shape)

    def layer_normalization(
        self,
        input: MLOperand,
        *,
        scale: MLOperand | None = None,
        bias: MLOperand | None = None,
        axes: Sequence[int] | None = None,
        epsilon: float = 1e-5,
        label: str = "",
    ) -> MLOperand:
        """Over all axes but the first, by default. `scale` and `bias` have the sizes of `axes`, in that order."""
        call = self._begin("layer_normalization", label, input, scale=scale, bias=bias)
        rank = len(input.shape)
        chosen = call.axes("axes", axes, rank, range(1, rank))
        affine = _affine(call, scale, bias, tuple(input.shape[axis] for axis in chosen), input.data_type)
        epsilon = call.coefficient("epsilon", epsilon)
        if not chosen:
            lifted = (call.node("Unsqueeze", source, [-1]) for source in (input, *affine))
            return call.result(call.node("Squeeze", call.node("LayerNormalization", *lifted, epsilon=epsilon), [-1]))
        layout = Layout(call, (*(axis for axis in range(rank) if axis not in chosen), *chosen))
        value = call.node("LayerNormalization", layout.enter(input), *affine, axis=-len(chosen), epsilon=epsilon)
        return layout.leave(value, layout.shape(input))
