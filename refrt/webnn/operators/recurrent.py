"""GRU and LSTM, over a sequence or for one step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from refrt.webnn.call import BuilderCall, Operators
from refrt.webnn.descriptors import Shape
from refrt.webnn.recording import MLOperand, value_of

_DIRECTIONS = {"forward": "forward", "backward": "reverse", "both": "bidirectional"}
_ACTIVATIONS = {"relu": "Relu", "sigmoid": "Sigmoid", "tanh": "Tanh"}


@dataclass(frozen=True)
class _Kind:
    layouts: tuple[str, str]
    """The orders of the gates. The first is ONNX's."""
    activations: tuple[str, ...]


_GRU = _Kind(("zrn", "rzn"), ("sigmoid", "tanh"))
_LSTM = _Kind(("iofg", "ifgo"), ("sigmoid", "tanh", "tanh"))


class _Network:
    """The operands of one call, checked, and in ONNX's form: a cell is a sequence of one step in one direction."""

    def __init__(
        self,
        call: BuilderCall,
        kind: _Kind,
        input: MLOperand,
        hidden_size: int,
        layout: str,
        activations: Sequence[str] | None,
        steps: int = 1,
        direction: str = "forward",
    ) -> None:
        self.call, self.data_type = call, input.data_type
        self.hidden = call.integer("hidden_size", hidden_size, least=1)
        self.steps = call.integer("steps", steps, least=1)
        self.direction = call.choice("direction", direction, _DIRECTIONS)
        self.directions = 2 if direction == "both" else 1
        self.is_cell = len(input.shape) == 2
        self.lead: Shape = () if self.is_cell else (self.directions,)
        self.state_shape = (*self.lead, input.shape[-2], self.hidden)
        self.gates = [call.choice("layout", layout, kind.layouts).index(gate) for gate in kind.layouts[0]]
        names = kind.activations if activations is None else activations
        fits = isinstance(names, Sequence) and len(names) == len(kind.activations)
        call.require(fits, f"activations must be a list of {len(kind.activations)} names.")
        self.activations = [_ACTIVATIONS[call.choice("an activation", name, _ACTIVATIONS)] for name in names]
        call.require(self.is_cell or input.shape[0] == steps, f"steps is {steps}, but input is {input.descriptor}.")
        self.rows = (*self.lead, len(self.gates) * self.hidden)
        call.require_shape("weight", (*self.rows, input.shape[-1]))
        call.require_shape("recurrent_weight", (*self.rows, self.hidden))
        call.require_shape("peephole_weight", (*self.lead, 3 * self.hidden))
        for name in ("bias", "recurrent_bias"):
            call.require_shape(name, self.rows)
        for name in ("hidden_state", "cell_state", "initial_hidden_state", "initial_cell_state"):
            call.require_shape(name, self.state_shape)
        self.x = self.lifted(input)

    def lifted(self, operand: MLOperand) -> ir.Value:
        return self.call.node("Unsqueeze", operand, [0]) if self.is_cell else value_of(operand)

    def _zeros(self, shape: Shape) -> ir.Value:
        return value_of(np.zeros((1, *shape) if self.is_cell else shape, self.data_type))

    def state(self, operand: MLOperand | None) -> ir.Value:
        return self._zeros(self.state_shape) if operand is None else self.lifted(operand)

    def by_gate(self, operand: MLOperand | None) -> ir.Value:
        """A weight or a bias with its gates in ONNX's order."""
        if operand is None:
            return self._zeros(self.rows)
        if self.gates == sorted(self.gates):
            return self.lifted(operand)
        rows = np.add.outer(np.array(self.gates, np.int64) * self.hidden, np.arange(self.hidden)).ravel()
        return self.call.node("Gather", self.lifted(operand), rows, axis=1)

    def run(
        self, op_type: str, weights: Sequence[ir.Value], states: Sequence[ir.Value], **more: int
    ) -> Sequence[ir.Value]:
        """ONNX's outputs: the sequence, and the last states."""
        w, r, *biases = weights
        inputs = (self.x, w, r, self.call.node("Concat", *biases, axis=1), None, *states)
        return self.call.nodes(
            1 + len(states),
            op_type,
            *inputs,
            hidden_size=self.hidden,
            direction=_DIRECTIONS[self.direction],
            activations=self.activations * self.directions,
            **more,
        )

    def results(self, values: Sequence[ir.Value], with_sequence: bool = False) -> list[MLOperand]:
        sequence, *states = values
        if self.is_cell:
            states = [self.call.node("Squeeze", state, [0]) for state in states]
        operands = [self.call.result(state, self.state_shape) for state in states]
        return [*operands, self.call.result(sequence, (self.steps, *self.state_shape))] if with_sequence else operands


def _run_with_peepholes(
    net: _Network, weights: Sequence[ir.Value], states: Sequence[ir.Value], peepholes: ir.Value
) -> Sequence[ir.Value]:
    """Step by step, since WebNN's output gate peeps at the old cell state, where ONNX's LSTM peeps at the new one."""
    call, node = net.call, net.call.node
    gate, candidate, squash = net.activations
    ends = []
    for side in range(net.directions):
        w, r, bias, recurrent_bias, h, c, peep = (
            node("Gather", value, np.array(side, np.int64)) for value in (*weights, *states, peepholes)
        )
        projected = node("Add", node("MatMul", net.x, node("Transpose", w)), node("Add", bias, recurrent_bias))
        peeps = call.nodes(3, "Split", peep, num_outputs=3)
        history = {}
        for step in range(net.steps)[:: -1 if side or net.direction == "backward" else 1]:
            sums = node("Gemm", h, r, node("Gather", projected, np.array(step, np.int64)), transB=1)
            *gated, new = call.nodes(4, "Split", sums, axis=1, num_outputs=4)
            i, o, f = (node(gate, node("Add", s, node("Mul", p, c))) for s, p in zip(gated, peeps, strict=True))
            c = node("Add", node("Mul", f, c), node("Mul", i, node(candidate, new)))
            h = node("Mul", o, node(squash, c))
            history[step] = node("Unsqueeze", h, [0, 1])
        sequence = node("Concat", *(history[step] for step in range(net.steps)), axis=0)
        ends.append((sequence, node("Unsqueeze", h, [0]), node("Unsqueeze", c, [0])))
    return [node("Concat", *sides, axis=axis) for sides, axis in zip(zip(*ends, strict=True), (1, 0, 0), strict=True)]


def _run_lstm(
    net: _Network, weights: Sequence[MLOperand | None], states: Sequence[MLOperand | None], peepholes: MLOperand | None
) -> Sequence[ir.Value]:
    arguments = list(map(net.by_gate, weights)), list(map(net.state, states))
    if peepholes is None:
        return net.run("LSTM", *arguments)
    return _run_with_peepholes(net, *arguments, net.lifted(peepholes))


def _run_gru(
    net: _Network, weights: Sequence[MLOperand | None], state: MLOperand | None, reset_after: bool
) -> Sequence[ir.Value]:
    return net.run(
        "GRU", list(map(net.by_gate, weights)), [net.state(state)], linear_before_reset=int(bool(reset_after))
    )


class Recurrent(Operators):
    def gru(
        self,
        input: MLOperand,
        weight: MLOperand,
        recurrent_weight: MLOperand,
        steps: int,
        hidden_size: int,
        *,
        bias: MLOperand | None = None,
        recurrent_bias: MLOperand | None = None,
        initial_hidden_state: MLOperand | None = None,
        reset_after: bool = True,
        return_sequence: bool = False,
        direction: str = "forward",
        layout: str = "zrn",
        activations: Sequence[str] | None = None,
        label: str = "",
    ) -> list[MLOperand]:
        """The last hidden state and, with `return_sequence`, those of all steps."""
        biases = {"bias": bias, "recurrent_bias": recurrent_bias}
        call = self._begin(
            "gru", label, input, weight, recurrent_weight, **biases, initial_hidden_state=initial_hidden_state
        )
        net = _Network(call, _GRU, input, hidden_size, layout, activations, steps, direction)
        weights = (weight, recurrent_weight, bias, recurrent_bias)
        return net.results(_run_gru(net, weights, initial_hidden_state, reset_after), return_sequence)

    def gru_cell(
        self,
        input: MLOperand,
        weight: MLOperand,
        recurrent_weight: MLOperand,
        hidden_state: MLOperand,
        hidden_size: int,
        *,
        bias: MLOperand | None = None,
        recurrent_bias: MLOperand | None = None,
        reset_after: bool = True,
        layout: str = "zrn",
        activations: Sequence[str] | None = None,
        label: str = "",
    ) -> MLOperand:
        """The next hidden state, after one step of a GRU."""
        biases = {"bias": bias, "recurrent_bias": recurrent_bias}
        call = self._begin("gru_cell", label, input, weight, recurrent_weight, hidden_state, **biases)
        net = _Network(call, _GRU, input, hidden_size, layout, activations)
        return net.results(_run_gru(net, (weight, recurrent_weight, *biases.values()), hidden_state, reset_after))[0]

    def lstm(
        self,
        input: MLOperand,
        weight: MLOperand,
        recurrent_weight: MLOperand,
        steps: int,
        hidden_size: int,
        *,
        bias: MLOperand | None = None,
        recurrent_bias: MLOperand | None = None,
        peephole_weight: MLOperand | None = None,
        initial_hidden_state: MLOperand | None = None,
        initial_cell_state: MLOperand | None = None,
        return_sequence: bool = False,
        direction: str = "forward",
        layout: str = "iofg",
        activations: Sequence[str] | None = None,
        label: str = "",
    ) -> list[MLOperand]:
        """The last hidden and cell states and, with `return_sequence`, the hidden states of all steps."""
        states = {"initial_hidden_state": initial_hidden_state, "initial_cell_state": initial_cell_state}
        optional = {"bias": bias, "recurrent_bias": recurrent_bias, "peephole_weight": peephole_weight}
        call = self._begin("lstm", label, input, weight, recurrent_weight, **optional, **states)
        net = _Network(call, _LSTM, input, hidden_size, layout, activations, steps, direction)
        weights = (weight, recurrent_weight, bias, recurrent_bias)
        return net.results(_run_lstm(net, weights, list(states.values()), peephole_weight), return_sequence)

    def lstm_cell(
        self,
        input: MLOperand,
        weight: MLOperand,
        recurrent_weight: MLOperand,
        hidden_state: MLOperand,
        cell_state: MLOperand,
        hidden_size: int,
        *,
        bias: MLOperand | None = None,
        recurrent_bias: MLOperand | None = None,
        peephole_weight: MLOperand | None = None,
        layout: str = "iofg",
        activations: Sequence[str] | None = None,
        label: str = "",
    ) -> list[MLOperand]:
        """The next hidden and cell states."""
        optional = {"bias": bias, "recurrent_bias": recurrent_bias, "peephole_weight": peephole_weight}
        call = self._begin("lstm_cell", label, input, weight, recurrent_weight, hidden_state, cell_state, **optional)
        net = _Network(call, _LSTM, input, hidden_size, layout, activations)
        weights = (weight, recurrent_weight, bias, recurrent_bias)
        return net.results(_run_lstm(net, weights, (hidden_state, cell_state), peephole_weight))
