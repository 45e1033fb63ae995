"""Recurrent layers: LSTM, RNN and SVDF. Their state lies in variable tensors, which outlive the call."""

from collections.abc import Sequence

import numpy as np

from refrt.errors import UnsupportedError
from refrt.tflite import quantized
from refrt.tflite.call import TfliteCall, activate
from refrt.tflite.graph import Term
from refrt.tflite.operand import Operand, expect
from refrt.tflite.operators.lstm_cells import FloatCell, IntegerCell
from refrt.tflite.operators.products import float_product, integer_product
from refrt.tflite.operators.registry import Result, lowers, present

_Inputs = Sequence[Operand | None]


def _time_axis(call: TfliteCall, x: Operand) -> int:
    expect(x.rank == 3, f"its input has rank {x.rank}, not 3.")
    return 0 if getattr(call.options, "time_major", True) else 1


def _sequence(x: Operand) -> Operand:
    """A single step as a sequence, with time first."""
    return Operand(x.term.unsqueeze(0), None, x.quantization)


def _run_lstm(
    call: TfliteCall, inputs: _Inputs, x: Operand, weights: int, state: int, norms: _Inputs, *, reverse: bool = False
) -> Term:
    """`weights` and `state` are the positions among `inputs` at which those begin."""
    held, parameters = present(inputs[state : state + 2]), inputs[weights : weights + 17]
    cell = IntegerCell(call, parameters, norms, held) if x.is_quantized else FloatCell(call, parameters, norms)
    axis = _time_axis(call, x)
    first = [value.term.reshape(x.size(1 - axis), -1) if value.rank != 2 else value.term for value in held]
    last, y = call.graph.scan(cell.step, first, cell.inflows(x), axis=axis, reverse=reverse)
    for position, (value, following) in enumerate(zip(held, last, strict=True), start=state):
        call.update(position, following.reshape(*value.sizes()))
    return y


@lowers("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(call: TfliteCall, x: Operand, *others: Operand | None) -> Term:
    if getattr(call.options, "kernel_type", 0):
        raise UnsupportedError("its BASIC kernel is not implemented.")
    inputs = [x, *others]
    expect(len(inputs) in (20, 24), f"it has {len(inputs)} inputs, not 20 or 24.")
    norms = inputs[20:] or [None] * 4
    if x.rank == 2:
        return _run_lstm(call, inputs, _sequence(x), 1, 18, norms).squeeze(0)
    return _run_lstm(call, inputs, x, 1, 18, norms)


def _both_ways(call: TfliteCall, forward: Term, backward: Term) -> list[Term]:
    return [call.graph.concat([forward, backward], -1)] if call.options.merge_outputs else [forward, backward]


def _backward_input(x: Operand, auxiliary: _Inputs) -> Operand:
    """An auxiliary input without weights is the backward output of the layer below."""
    if any(weights is not None and 0 not in weights.shape for weights in auxiliary[1:]):
        raise UnsupportedError("weights for an auxiliary input are not implemented.")
    return x if auxiliary[0] is None or 0 in auxiliary[0].shape else auxiliary[0]


@lowers("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(call: TfliteCall, x: Operand, *others: Operand | None) -> list[Term]:
    inputs, norms = [x, *others], [None] * 4
    expect(len(inputs) == 48, f"it has {len(inputs)} inputs, not 48.")
    backward = _run_lstm(call, inputs, _backward_input(x, inputs[39:]), 18, 37, norms, reverse=True)
    return _both_ways(call, _run_lstm(call, inputs, x, 1, 35, norms), backward)


def _run_rnn(call: TfliteCall, x: Operand, parameters: _Inputs, state: int, *, reverse: bool = False) -> Term:
    weights, recurrent, bias, hidden = present(parameters)

    def product(rows: Term, w: Operand) -> Term:
        return float_product(rows, w.permuted((1, 0)), asymmetric=call.options.asymmetric)

    def step(held: Sequence[Term], inflows: Sequence[Term]) -> list[Term]:
        return [activate(inflows[0] + product(held[0], recurrent), call.activation)]

    inflow = product(x.term, weights) + bias.term
    last, y = call.graph.scan(step, [hidden.term], [inflow], axis=_time_axis(call, x), reverse=reverse)
    call.update(state, last[0])
    return y


@lowers("RNN")
def rnn(call: TfliteCall, x: Operand, *parameters: Operand | None) -> Term:
    return _run_rnn(call, _sequence(x), parameters, 4).squeeze(0)


@lowers("UNIDIRECTIONAL_SEQUENCE_RNN")
def sequence_rnn(call: TfliteCall, x: Operand, *parameters: Operand | None) -> Term:
    return _run_rnn(call, x, parameters, 4)


@lowers("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(call: TfliteCall, x: Operand, *others: Operand | None) -> list[Term]:
    expect(len(others) == 11, f"it has {len(others) + 1} inputs, not 12.")
    backward = _run_rnn(call, _backward_input(x, others[8:]), others[4:8], 8, reverse=True)
    return _both_ways(call, _run_rnn(call, x, others[:4], 4), backward)


@lowers("SVDF")
def svdf(call: TfliteCall, x: Operand, features: Operand, times: Operand, *others: Operand | None) -> Result:
    """Each filter remembers its last few responses and weighs them by age. `rank` filters add up to one unit."""
    expect(len(others) == 2 and call.options.rank >= 1, "it needs five inputs and a positive rank.")
    bias, (state,) = others[0], present(others[1:])
    batch, (filters, memory) = x.size(0), times.sizes()
    if x.is_quantized:
        factor = np.float32(x.scale) * np.float32(features.scale) / np.float32(state.scale)
        response = quantized.rescale(integer_product(x, features.permuted((1, 0))), factor)
        response, weights = quantized.saturate(response, state.dtype), times.term.cast(np.int32)
    else:
        response = float_product(x.term, features.permuted((1, 0)), asymmetric=call.options.asymmetric)
        weights = quantized.real(times).term
    history = call.graph.concat([state.term.reshape(batch, filters, memory).narrow(2, 1), response.unsqueeze(2)], 2)
    call.update(4, history.reshape(*state.sizes()))
    weighed = (history.cast(weights.dtype) * weights).reshape(batch, -1, memory * call.options.rank)
    y = weighed.op("ReduceSum", [2], keepdims=0)
    y = y if bias is None else y + bias.term
    if not x.is_quantized:
        return activate(y, call.activation)
    factor = np.float32(state.scale) * np.float32(times.scale) / np.float32(call.quantization.scale.item())
    return call.finish_steps(Operand(quantized.rescale(y, factor)))
