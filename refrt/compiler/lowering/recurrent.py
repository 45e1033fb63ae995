"""RNN, GRU and LSTM: one product projects the inputs of all steps, and one kernel then runs the steps."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir

from refrt.compiler.ir.anchors import GATES, History
from refrt.compiler.ir.sizes import pinned
from refrt.compiler.ir.tensors import Constant, Number, Tensor, need, scalar_of
from refrt.compiler.lowering.products import multiply
from refrt.compiler.lowering.table import Attributes, Site, lowers
from refrt.values.dtypes import FLOAT32

_ACTIVATIONS = {"RNN": ["tanh"], "GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}
_DIRECTIONS = {"forward": (1, 1), "reverse": (1, 0), "bidirectional": (2, 1)}
"""How many there are, and the first that runs backwards."""


def odd_cell(node: ir.Node, attributes: Attributes) -> str | None:
    if attributes["direction"] not in _DIRECTIONS:
        return "its direction is unknown"
    usual, count = _ACTIVATIONS[node.op_type.removeprefix("DynamicQuantize")], _DIRECTIONS[attributes["direction"]][0]
    if [name.lower() for name in attributes["activations"] or ()] not in ([], usual * count, usual * 2):
        return "it has other activations than the default ones"
    if attributes["clip"] is not None or attributes.get("input_forget") or any(node.inputs[7:8]):
        return "it clips, couples its gates or has peepholes"
    return None


def _biases(b: Constant | None, cell: str, directions: int, hidden: int) -> tuple[Tensor, Tensor]:
    """What is added to the projections, and the part of a GRU's recurrent bias that its reset gate scales."""
    width = GATES[cell] * hidden
    need(b is None or b.shape == (directions, 2 * width), "B does not fit")
    both = np.zeros((directions, 2, width), np.float32) if b is None else b.load().reshape(directions, 2, width).copy()
    late = both[:, 1, -hidden:].copy()
    if cell.startswith("gru"):
        both[:, 1, -hidden:] = 0
    return Constant.of(both.sum(1).reshape(-1)), Constant.of(late.reshape(directions, 1, 1, hidden))


def recurrent(name: str) -> Callable[..., tuple[Tensor, ...]]:
    def lower(
        x: Tensor,
        w: Constant,
        r: Constant,
        b: Constant | None = None,
        lengths: Tensor | None = None,
        first_h: Tensor | None = None,
        first_c: Tensor | None = None,
        peepholes: None = None,
        *,
        activations: Sequence[str] | None,
        clip: None,
        direction: str,
        hidden_size: int | None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
        site: Site,
    ) -> tuple[Tensor, ...]:
        cell = "gru_linear_before_reset" if linear_before_reset else name
        need(x.rank == r.rank == 3 and layout in (0, 1) and not x.is_empty and not r.is_empty, "the inputs do not fit")
        (directions, first_backward), hidden = _DIRECTIONS[direction], r.sizes[2]
        width = GATES[cell] * hidden
        need(r.shape == (directions, width, hidden) and hidden_size in (None, hidden), "R does not fit")
        need(w.shape == (directions, width, x.shape[2]), "W does not fit")
        early_bias, late_bias = _biases(b, cell, directions, hidden)
        projected = (
            multiply(x, w.reshape([directions * width, pinned(x.shape[2])]).transpose([1, 0]), site) + early_bias
        )
        projected = projected.reshape([*x.shape[:2], directions, width]).transpose([2, layout, 1 - layout, 3])
        _, steps, batch, _ = projected.shape
        swap = [layout, 1 - layout, 2]

        def first(state: Tensor | None) -> Tensor:
            if state is None:
                return Number(0, FLOAT32)
            need(state.rank == 3 and state.transpose(swap).shape == (directions, batch, hidden), "a state does not fit")
            return state.transpose(swap).reshape([directions, 1, batch, hidden])

        need(lengths is None or lengths.shape == (batch,), "sequence_lens does not fit")
        ends = scalar_of(steps) if lengths is None else lengths.reshape([batch, 1])
        history = History(cell, [projected, first(first_h), first(first_c), late_bias, ends], r, first_backward)
        lasts = [history.slice(1, steps + slot, 1).reshape([directions, batch, hidden]) for slot in range(2)]
        y = history.slice(1, 0, steps).transpose([2, 1, 0, 3] if layout else [1, 0, 2, 3])
        return y, *(last.transpose(swap) for last in lasts)

    return lower


for _name in _ACTIVATIONS:
    lowers(_name, since=7, constants=["w", "r", "b"], declines=odd_cell)(recurrent(_name.lower()))
