"""Matrix products: in floats, in integers, and hybrid, where float inputs meet quantized weights."""

import dataclasses

import numpy as np

from refrt.errors import InvalidModelError, UnsupportedError
from refrt.tflite import quantized
from refrt.tflite.call import TfliteCall
from refrt.tflite.graph import Term
from refrt.tflite.operand import Operand, expect
from refrt.tflite.operators.registry import lowers
from refrt.tflite.quantized import real_weights
from refrt.tflite.reader import Quantization
from refrt.values.arrays import Array


def weight_parameters(w: Operand, axis: int) -> tuple[Array, Array]:
    """One scale or one for each output channel, which lie along `axis`, and the zero point that they share."""
    if (quantization := w.quantization) is None:
        raise InvalidModelError("its input is quantized, but its weights are not.")
    zero_points = np.unique(quantized.zero_points(quantization, w.dtype))
    if quantization.block or quantization.axis not in (None, axis % w.rank) or len(zero_points) != 1:
        raise UnsupportedError("its weights need one zero point, and one scale or one for each output channel.")
    return quantization.scale, zero_points.reshape(())


def hybrid_weights(w: Operand) -> Operand:
    """Early converters labelled the symmetric int8 weights of hybrid operators as uint8."""
    if w.dtype != np.uint8 or w.packed_bits or w.quantization is None or w.quantization.block:
        return w
    symmetric = dataclasses.replace(w.quantization, zero_point=np.zeros_like(w.quantization.zero_point))
    return Operand(w.stored.graph.constant(w.content("weights").view(np.int8)), None, symmetric)


def float_product(x: Term, w: Operand, *, asymmetric: bool) -> Term:
    """x @ w. If `w` is quantized, each row of `x` is quantized too, as it arrives."""
    if (quantization := w.quantization) is None:
        return x.op("MatMul", real_weights(w).cast(x.dtype))
    w = hybrid_weights(w)
    if quantization.block or w.dtype != np.int8 or quantization.axis not in (None, w.rank - 1):
        rows = quantized.coarsened(x, [-1], asymmetric=asymmetric or bool(quantization.block))
        return rows.op("MatMul", real_weights(w))
    levels, scale, zero_point = quantized.quantize_rows(x, [-1], asymmetric=asymmetric)
    sums = levels.cast(np.int8).op("MatMulInteger", w.term)
    if zero_point is not None:
        sums -= zero_point.cast(np.int32) * w.term.cast(np.int32).op("ReduceSum", [-2], keepdims=int(w.rank > 2))
    return sums.cast(np.float32) * (scale * quantization.scale)


def integer_product(x: Operand, w: Operand) -> Term:
    """The exact x @ w of two tensors less their zero points: int32 for 8-bit operands, and else int64."""
    w_zero_point = weight_parameters(w, -1)[1]
    if x.dtype.itemsize == w.dtype.itemsize == 1:
        return x.term.op("MatMulInteger", w.term, np.array(x.zero_point, x.dtype), w_zero_point)
    weights = w.term.cast(np.int64)
    rows = x.holding(quantized.centered(x, np.int64)).term
    return rows.op("MatMul", weights - int(w_zero_point) if w_zero_point else weights)


def sum_scale(x: Operand, w: Operand, axis: int) -> Array:
    """The scale of integer sums of products."""
    return np.asarray(x.scale * weight_parameters(w, axis)[0].astype(np.float64))


def finish_sums(call: TfliteCall, sums: Operand, scale: Array, bias: Operand | None) -> Operand:
    """The output for integer sums of a given scale, to which the bias has been added."""
    if sums.dtype == np.int32 and not call.program.reference_rounding:
        return call.finish(sums.holding(sums.stored.cast(np.float32) * np.asarray(scale, np.float32)))
    factor = np.asarray(scale / float(call.quantization.scale))
    if call.name == "FULLY_CONNECTED":  # Its reference kernel alone multiplies in double.
        steps = quantized.round_away(sums.stored.cast(np.float64) * factor)
    elif np.int32 in (sums.dtype, bias and bias.dtype):
        steps = quantized.rescale(sums.stored, factor)
    else:
        steps = quantized.rescale_wide(sums.stored, factor)
    return call.finish_steps(sums.holding(steps))


def _product(call: TfliteCall, x: Operand, w: Operand, bias: Operand | None) -> Operand:
    if not x.is_quantized:
        y = float_product(x.term, w, asymmetric=call.options.asymmetric)
        return call.finish(Operand(y if bias is None else y + bias.term.cast(y.dtype)))
    sums = integer_product(x, w)
    if bias is not None:
        sums += bias.term.cast(sums.dtype)
    if call.dtype == np.int32:
        return Operand(sums.cast(np.int32))
    return finish_sums(call, Operand(sums), sum_scale(x, w, -1), bias)


@lowers("FULLY_CONNECTED")
def fully_connected(call: TfliteCall, x: Operand, w: Operand, bias: Operand | None = None) -> Operand:
    if call.options.weights_format or len(call.options.quantization_spec):
        raise UnsupportedError("its weights are shuffled or packed for one processor.")
    expect(w.rank == 2, f"its weights have rank {w.rank}, not 2.")
    if bias is not None:
        bias = Operand(bias.term.reshape(w.size(0)))
    if not call.options.keep_dims and (x.rank != 2 or x.shape[1] != w.shape[1]):
        x = Operand(x.term.reshape(-1, w.size(1)), None, x.quantization)
    return _product(call, x, w.permuted((1, 0)), bias)


@lowers("BATCH_MATMUL")
def batch_matmul(call: TfliteCall, a: Operand, b: Operand) -> Operand:
    def matrices(x: Operand, adjoint: bool) -> Operand:
        expect(x.rank >= 2, "its operands must have at least two axes.")
        if x.dtype == np.int8 and x.quantization is None:
            x = dataclasses.replace(x, quantization=Quantization(np.ones((), np.float32), np.zeros((), np.int64)))
        return x.permuted((*range(x.rank - 2), x.rank - 1, x.rank - 2)) if adjoint else x

    return _product(call, matrices(a, call.options.adjoint_x), matrices(b, call.options.adjoint_y), None)
