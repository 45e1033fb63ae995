"""Linear quantization, with a scale and a zero point for each block of any shape."""

import numpy as np
import onnx_ir as ir

from refrt.webnn.call import BuilderCall, Operators
from refrt.webnn.recording import MLOperand


def _check_blocks(call: BuilderCall, input: MLOperand, scale: MLOperand) -> None:
    call.require_shape("zero_point", scale.shape)
    same_rank = len(scale.shape) == len(input.shape)
    call.require(
        same_rank and all(size % count == 0 for size, count in zip(input.shape, scale.shape, strict=True)),
        f"scale is {scale.descriptor}, but input is {input.descriptor}.\n"
        "Give scale the same rank, and sizes that divide the input's.",
    )


def _as_one_node(
    call: BuilderCall, op_type: str, input: MLOperand, scale: MLOperand, zero_point: MLOperand
) -> ir.Value | None:
    """ONNX's own operator, which serves 8-bit types by tensor, along one axis, or in blocks along one axis."""
    if zero_point.data_type not in ("int8", "uint8"):
        return None
    varying = [axis for axis, count in enumerate(scale.shape) if count > 1]
    blocked = [axis for axis, count in enumerate(scale.shape) if count < input.shape[axis]]
    if not varying or (len(varying) == 1 and varying[0] not in blocked):
        flat = [call.node("Reshape", each, [scale.shape[axis] for axis in varying]) for each in (scale, zero_point)]
        return call.node(op_type, input, *flat, **({"axis": varying[0]} if varying else {}))
    if len(blocked) == 1:
        (axis,) = blocked
        return call.node(
            op_type, input, scale, zero_point, axis=axis, block_size=input.shape[axis] // scale.shape[axis]
        )
    return None


def _in_blocks(call: BuilderCall, input: MLOperand, scale: MLOperand, zero_point: MLOperand) -> list[ir.Value]:
    """The three with each axis cut in two, the blocks and the places within one, so that they broadcast."""
    cut = [part for size, count in zip(input.shape, scale.shape, strict=True) for part in (count, size // count)]
    spaced = [part for count in scale.shape for part in (count, 1)]
    return [
        call.node("Reshape", input, cut),
        call.node("Reshape", scale, spaced),
        call.node("Reshape", zero_point, spaced),
    ]


class Quantization(Operators):
    def quantize_linear(
        self, input: MLOperand, scale: MLOperand, zero_point: MLOperand, *, label: str = ""
    ) -> MLOperand:
        """round_even(input / scale) + zero_point, clamped to the type of zero_point."""
        call = self._begin("quantize_linear", label, input, scale, zero_point)
        _check_blocks(call, input, scale)
        data_type = zero_point.data_type
        value = _as_one_node(call, "QuantizeLinear", input, scale, zero_point)
        if value is None:
            x, step, zero = _in_blocks(call, input, scale, zero_point)
            exact = "float32" if np.dtype(data_type).itemsize == 1 else "float64"
            steps = call.cast(call.node("Round", call.node("Div", x, step)), exact)
            bounds = (np.array(bound, exact) for bound in (np.iinfo(data_type).min, np.iinfo(data_type).max))
            levels = call.node("Clip", call.node("Add", steps, call.cast(zero, exact)), *bounds)
            value = call.node("Reshape", call.cast(levels, data_type), input.shape)
        return call.result(value, data_type=data_type)

    def dequantize_linear(
        self, input: MLOperand, scale: MLOperand, zero_point: MLOperand, *, label: str = ""
    ) -> MLOperand:
        """(input - zero_point) * scale."""
        call = self._begin("dequantize_linear", label, input, scale, zero_point)
        _check_blocks(call, input, scale)
        value = _as_one_node(call, "DequantizeLinear", input, scale, zero_point)
        if value is None:
            x, step, zero = _in_blocks(call, input, scale, zero_point)
            steps = call.node("Sub", call.cast(x, "int64"), call.cast(zero, "int64"))
            real = call.node("Mul", call.cast(steps, "float32"), call.cast(step, "float32"))
            value = call.node("Reshape", call.cast(real, scale.data_type), input.shape)
        return call.result(value, data_type=scale.data_type)
