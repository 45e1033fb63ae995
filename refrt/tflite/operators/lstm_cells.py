"""One step of TFLite's LSTM, in floats and in integers, with its variants.

The variants: an input gate coupled to the forget gate, peepholes, layer normalization, clipping and a projection.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from refrt.errors import InvalidModelError, UnsupportedError
from refrt.tflite import lookup_tables, quantized
from refrt.tflite.call import TfliteCall, activate
from refrt.tflite.graph import Term
from refrt.tflite.lookup_tables import look_up
from refrt.tflite.operand import Operand, expect
from refrt.tflite.operators.products import float_product, integer_product
from refrt.tflite.quantized import real, rescale


@dataclass(frozen=True)
class _Gate:
    position: int
    weights: Operand
    recurrent: Operand
    peephole: Operand | None
    bias: Operand
    norm: Operand | None


class _Cell:
    """Built from an LSTM's 17 weights and 4 normalization weights, in the order of its inputs."""

    def __init__(self, call: TfliteCall, weights: Sequence[Operand | None], norms: Sequence[Operand | None]) -> None:
        self.call, self.options = call, call.options
        weights = [None if w is None or 0 in w.shape else w for w in weights]  # Early files give absent ones no size.
        peepholes = [weights[8], weights[9], None, weights[10]]
        self.gates: dict[str, _Gate] = {}
        for i, name in enumerate(("input", "forget", "cell", "output")):
            w, recurrent, bias = weights[i], weights[4 + i], weights[11 + i]
            if w is not None and recurrent is not None and bias is not None:
                expect(w.rank == 2, f"the weights of its {name} gate must be a matrix.")
                self.gates[name] = _Gate(i, w.permuted((1, 0)), recurrent, peepholes[i], bias, norms[i])
            elif name != "input":
                raise InvalidModelError(f"its {name} gate lacks weights.")
        self.projection, self.projection_bias = weights[15] and weights[15].permuted((1, 0)), weights[16]


class FloatCell(_Cell):
    def inflows(self, x: Operand) -> list[Term]:
        """What the input adds to each gate, for all steps at once."""
        sums = [(gate, self._product(x.term, gate.weights)) for gate in self.gates.values()]
        return [y + gate.bias.term if gate.norm is None else y for gate, y in sums]

    def step(self, state: Sequence[Term], inflows: Sequence[Term]) -> list[Term]:
        (hidden, cell), sums = state, dict(zip(self.gates, inflows, strict=True))

        def gate(name: str, peeped: Term) -> Term:
            return self._gate(self.gates[name], sums[name], hidden, peeped)

        forget = gate("forget", cell).op("Sigmoid")
        admit = gate("input", cell).op("Sigmoid") if "input" in self.gates else 1 - forget
        cell = forget * cell + admit * activate(gate("cell", cell), self.options.activation)
        cell = _limited(cell, self.options.cell_clip)
        y = gate("output", cell).op("Sigmoid") * activate(cell, self.options.activation)
        if self.projection is not None:
            y = self._product(y, self.projection)
            y = y if self.projection_bias is None else y + self.projection_bias.term
            y = _limited(y, self.options.projection_clip)
        return [y, cell]

    def _gate(self, gate: _Gate, y: Term, hidden: Term, cell: Term) -> Term:
        if getattr(self.options, "diagonal_recurrence", False):
            y += hidden * real(gate.recurrent).term
        else:
            y += self._product(hidden, gate.recurrent.permuted((1, 0)))
        if gate.peephole is not None:
            y += cell * real(gate.peephole).term
        return y if gate.norm is None else y.op("LayerNormalization", gate.norm.term, gate.bias.term, epsilon=1e-8)

    def _product(self, x: Term, w: Operand) -> Term:
        return float_product(x, w, asymmetric=self.options.asymmetric)


def _limited(x: Term, bound: float) -> Term:
    return x.clip(-bound, bound) if bound > 0 else x


def _whole_steps(bound: float, scale: float, most: int) -> int:
    return int(min(float(np.float32(bound) / np.float32(scale)), most))


def _int16(x: Term) -> Term:
    """Saturated to that type's range."""
    return x.clip(-32768, 32767)


class IntegerCell(_Cell):
    """int8 weights and activations, int16 gates and cell. Every rounding is TFLite's, since state amplifies them."""

    def __init__(
        self,
        call: TfliteCall,
        weights: Sequence[Operand | None],
        norms: Sequence[Operand | None],
        state: Sequence[Operand],
    ) -> None:
        super().__init__(call, weights, norms)
        self._hidden, cell = state
        self._intermediates = [call.tensors[index].quantization for index in call.operator.intermediates]
        if len(self._intermediates) != 5 or self._hidden.dtype != np.int8 or cell.dtype != np.int16:
            raise UnsupportedError("of the integer LSTMs, only the one with int8 activations and an int16 cell runs.")
        self._cell_scale, self._cell_bits = cell.scale, -round(math.log2(cell.scale))
        expect(9 <= self._cell_bits <= 15, f"its cell has the scale {cell.scale}, not one from 2**-15 to 2**-9.")

    def inflows(self, x: Operand) -> list[Term]:
        return [
            _int16(self._product(x, gate.weights, None if gate.norm else gate.bias, self._gate_scale(gate)))
            for gate in self.gates.values()
        ]

    def step(self, state: Sequence[Term], inflows: Sequence[Term]) -> list[Term]:
        hidden, cell = self._hidden.holding(state[0]), state[1].cast(np.int64)
        sums = dict(zip(self.gates, inflows, strict=True))

        def gate(name: str, peeped: Term) -> Term:
            table = lookup_tables.cell_tanh(3) if name == "cell" else lookup_tables.cell_sigmoid()
            return look_up(table, self._gate(self.gates[name], sums[name], hidden, peeped)).cast(np.int64)

        forget = gate("forget", cell)
        admit = gate("input", cell) if "input" in self.gates else 32767 - forget
        admitted = quantized.shift_down(admit * gate("cell", cell), 30 - self._cell_bits)
        cell = _int16(quantized.shift_down(forget * cell, 15) + admitted)
        cell = _limited(cell, _whole_steps(self.options.cell_clip, self._cell_scale, 32767))
        squashed = look_up(lookup_tables.cell_tanh(15 - self._cell_bits), cell).cast(np.int64)
        return [self._output(gate("output", cell) * squashed), cell.cast(np.int16)]

    def _gate(self, gate: _Gate, y: Term, hidden: Operand, cell: Term) -> Term:
        scale = self._gate_scale(gate)
        y = _int16(y + self._product(hidden, gate.recurrent.permuted((1, 0)), None, scale))
        if gate.peephole is not None:
            factor = np.float32(2.0**-self._cell_bits * gate.peephole.scale / scale)
            y = _int16(y + rescale(cell * gate.peephole.term.cast(np.int64), factor))
        return y if gate.norm is None else _int16(_normalized(y, gate.norm, gate.bias))

    def _output(self, product: Term) -> Term:
        if (inner := self._intermediates[4]) is None or inner.axis is not None:
            raise InvalidModelError("its last intermediate tensor has no scale.")
        if self.projection is not None:  # Here TFLite subtracts the zero point, which moves where values saturate.
            inner = dataclasses.replace(inner, zero_point=np.minimum(-inner.zero_point, 127))
        steps = rescale(product, np.float32(2.0**-30 / float(inner.scale)))
        y = quantized.saturate(steps + int(inner.zero_point), np.int8)
        if self.projection is None:
            return y
        steps = self._product(Operand(y, None, inner), self.projection, self.projection_bias, self._hidden.scale)
        y = quantized.saturate(steps + self._hidden.zero_point, np.int8)
        return _limited(y, _whole_steps(self.options.projection_clip, self._hidden.scale, 127))

    def _gate_scale(self, gate: _Gate) -> float:
        found = self._intermediates[gate.position]
        return float(found.scale.flat[0]) if gate.norm is not None and found is not None else 2.0**-12

    def _product(self, x: Operand, w: Operand, bias: Operand | None, scale: float) -> Term:
        sums = integer_product(x, w)
        factor = np.float32(w.scale) * np.float32(x.scale) / np.float32(scale)
        return rescale(sums if bias is None else sums + bias.term, factor)


def _normalized(x: Term, weights: Operand, bias: Operand) -> Term:
    """Layer normalization with 10 fractional bits. Only the division by the deviation goes through floats."""
    count = x.size(-1)
    mean = x.op("ReduceSum", [-1]) * 1024 / count
    variance = ((x * x).op("ReduceSum", [-1]) * ((1 << 20) / count) - mean * mean) / (1 << 20)
    variance = (variance < 1).where(max(1, int(10000 * weights.scale)), variance)
    unit = quantized.round_away((x * 1024 - mean).cast(np.float64) / variance.cast(np.float64).op("Sqrt"))
    y = unit.cast(np.int64) * weights.term.cast(np.int64) + bias.term.cast(np.int64)
    return rescale(quantized.shift_down(y, 10), weights.scale * 4096)
