"""Operators that change a tensor's element type or its quantization."""

import numpy as np

from refrt.tflite import quantized
from refrt.tflite.call import TfliteCall
from refrt.tflite.inference import MAX_LIST_LENGTH
from refrt.tflite.operand import Operand, expect
from refrt.tflite.operators.registry import lowers
from refrt.tflite.quantized import real, round_away


@lowers("CAST", takes_complex=True)
def cast(call: TfliteCall, x: Operand) -> Operand:
    if call.dtype.kind != "c":
        return x.holding(x.stored.cast(call.dtype))
    part = x.term.cast(np.finfo(call.dtype).dtype)
    imaginary = call.graph.full(part.op("Shape"), 0, part.dtype) if x.imaginary is None else x.imaginary
    return Operand(part, imaginary=imaginary.cast(part.dtype))


@lowers("DENSIFY")
def densify(call: TfliteCall, x: Operand) -> Operand:
    """Sparse constants are dense once they are read."""
    return x


@lowers("DEQUANTIZE")
def dequantize(call: TfliteCall, x: Operand) -> Operand:
    expect(x.is_quantized or x.dtype.kind not in "iu", "its input has no scale.")
    are_weights = x.stored.constant is not None and x.stored.constant.size > MAX_LIST_LENGTH
    if x.is_quantized and are_weights and call.dtype == np.float32 and not call.graph.folder.folds_weights:
        return Operand(quantized.real_weights(x), source=x)
    y = real(x)
    return y.holding(y.stored.cast(call.dtype))


@lowers("QUANTIZE")
def quantize(call: TfliteCall, x: Operand) -> Operand:
    """Ties are common here, as with pixels centred on 127.5, so they must round as in TFLite."""
    target = call.outputs[0].quantization if call.outputs else None
    if target is not None and target.axis is not None:
        return quantized.quantize(real(x), target, call.dtype)
    scale = float(call.quantization.scale)
    if x.dtype.kind == "f":
        steps = round_away(x.stored.cast(np.float32) / scale)
        return call.finish_steps(x.holding(steps if call.is_quantized else steps.cast(np.float64)))
    if x.scale == scale and x.is_quantized:
        return call.finish_steps(x.holding(quantized.centered(x, np.int32)))
    return call.finish_steps(x.holding(quantized.rescale(quantized.centered(x, np.int64), x.scale / scale)))


@lowers("FAKE_QUANT")
def fake_quant(call: TfliteCall, x: Operand) -> Operand:
    options = call.options
    expect(2 <= options.bits <= 16 and options.low < options.high, "its range or its number of bits is impossible.")
    steps = (1 << options.bits) - 1 - options.narrow_range
    scale = (np.float32(options.high) - np.float32(options.low)) / np.float32(steps)
    zero = np.clip(np.floor(np.float32(0.5) - np.float32(options.low) / scale), 0, steps)  # Zero must be a level.
    low, high = float(-zero * scale), float((steps - zero) * scale)
    return x.holding(round_away((x.stored.clip(low, high) - low) * float(1 / scale)) * float(scale) + low)
