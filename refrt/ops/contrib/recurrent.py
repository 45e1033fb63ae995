"""Layers that carry a state from one position to the next."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from refrt.ops.activations import sigmoid, softplus
from refrt.ops.attention import masked_softmax
from refrt.ops.contrib.common import contrib_op, given, require_bytes, require_floats
from refrt.ops.data_checks import require_within
from refrt.ops.linalg import matmul
from refrt.ops.operands import require_broadcast, require_shape
from refrt.ops.quantization import dequantize, dynamic_quantize_linear
from refrt.ops.recurrent import LSTM
from refrt.values.arrays import Array


@contrib_op("DynamicQuantizeLSTM", types=["x"] * 3, host=["sequence_lens"])
class DynamicQuantizeLSTM(LSTM):
    """An LSTM with 8-bit weights, whose products round the input and each hidden state to 8 bits too."""

    def __call__(
        self,
        x: Array,
        w: Array,
        r: Array,
        b: Array | None = None,
        sequence_lens: Array | None = None,
        initial_h: Array | None = None,
        initial_c: Array | None = None,
        p: Array | None = None,
        w_scale: Array | None = None,
        w_zero_point: Array | None = None,
        r_scale: Array | None = None,
        r_zero_point: Array | None = None,
    ) -> tuple[Array, ...]:
        require_floats(X=x, B=b, initial_h=initial_h, initial_c=initial_c, P=p)
        w, r = gate_weights("W", w, w_scale, w_zero_point), gate_weights("R", r, r_scale, r_zero_point)
        return super().__call__(_rounded_to_bytes(x), w, r, b, sequence_lens, initial_h, initial_c, p)

    def _fed_back(self, hidden: Array) -> Array:
        return _rounded_to_bytes(hidden)


@contrib_op("AttnLSTM", types=["x"] * 3, device=False)
class AttentionLSTM(LSTM):
    """An LSTM whose input is joined by what its last hidden state drew from a memory, by Bahdanau's attention."""

    _attended: Iterator[Callable[[Array], Array]]
    """For each direction, what a hidden state adds to the next step's gates."""

    def __call__(
        self,
        x: Array,
        w: Array,
        r: Array,
        b: Array | None = None,
        sequence_lens: Array | None = None,
        initial_h: Array | None = None,
        initial_c: Array | None = None,
        p: Array | None = None,
        qw: Array | None = None,
        mw: Array | None = None,
        v: Array | None = None,
        m: Array | None = None,
        memory_seq_lens: Array | None = None,
        aw: Array | None = None,
    ) -> tuple[Array, ...]:
        qw, mw, v, m = given("QW", qw), given("MW", mw), given("V", v), given("M", m)
        require_floats(X=x, W=w, R=r, B=b, QW=qw, MW=mw, V=v, M=m, AW=aw)
        require_shape("X", x, "sequence", "batch", "input")
        require_shape("R", r, "directions", "4 * hidden", "hidden")
        require_shape("M", m, x.shape[1], "steps", "depth")
        require_shape("V", v, len(r), "size")
        require_shape("QW", qw, len(r), r.shape[2], v.shape[1])
        require_shape("MW", mw, len(r), m.shape[2], v.shape[1])
        require_shape("AW", aw, len(r), r.shape[2] + m.shape[2], "width")
        require_shape("W", w, *r.shape[:2], x.shape[2] + (m if aw is None else aw).shape[2])
        lengths = np.full(len(m), m.shape[1]) if memory_seq_lens is None else memory_seq_lens
        require_shape("memory_seq_lens", lengths, len(m))
        require_within(lengths, 1, m.shape[1], "the length of a memory")
        filled, keys = np.arange(m.shape[1]) < lengths[:, None], matmul(m, mw[:, None])

        def attended(d: int, hidden: Array) -> Array:
            scores = np.tanh(keys[d] + (hidden @ qw[d])[:, None]) @ v[d]
            context = (masked_softmax(np.where(filled, scores, -np.inf))[:, None] @ m)[:, 0]
            attention = context if aw is None else np.concatenate([hidden, context], axis=1) @ aw[d]
            return matmul(attention, w[d, :, x.shape[2] :].T)

        call = copy.copy(self)  # One kernel serves many threads.
        call._attended = (functools.partial(attended, d) for d in range(len(r)))
        initial = {"initial_h": initial_h, "initial_c": initial_c, "has begun": None}
        return call.run_steps(x, w[:, :, : x.shape[2]], r, b, sequence_lens, initial, p)[:3]

    def _cell(self, direction: Any) -> Callable[[Array, tuple[Array, ...]], tuple[Array, ...]]:
        """A third state tells whether a sequence has begun: its first step attends to nothing."""
        step, attended = super()._cell(direction), next(self._attended)

        def attending(x: Array, states: tuple[Array, ...]) -> tuple[Array, ...]:
            hidden, cell, has_begun = states
            return *step(x + has_begun[:, :1] * attended(hidden), (hidden, cell)), np.ones_like(has_begun)

        return attending


def _rounded_to_bytes(x: Array) -> Array:
    return dequantize(*dynamic_quantize_linear(x))


def gate_weights(name: str, levels: Array, scale: Array | None, zero_point: Array | None) -> Array:
    """Float weights in LSTM's layout, from transposed levels with parameters for each direction or each gate."""
    require_bytes(name, levels, zero_point)
    require_shape(name, levels, "directions", "input", "4 * hidden")

    def by_gate(label: str, parameter: Array | None) -> Array:
        parameter = given(label, parameter)
        parameter = parameter[:, None] if parameter.ndim == 1 else parameter
        require_broadcast(label, parameter, (len(levels), levels.shape[2]))
        return parameter[..., None]

    return dequantize(levels.swapaxes(1, 2), by_gate(f"{name}_scale", scale), by_gate(f"{name}_zero_point", zero_point))


@contrib_op("LinearAttentionGate", types=["a", "a"])
def linear_attention_gate(
    a: Array, dt_bias: Array, decay_scale: Array, b: Array | None = None, *, output_count: int = 1
) -> tuple[Array, ...]:
    """The `decay` and the `beta` of LinearAttention, from their projections."""
    require_floats(a=a, dt_bias=dt_bias, decay_scale=decay_scale, b=b)
    require_shape("dt_bias", dt_bias, *a.shape[-1:])
    require_shape("decay_scale", decay_scale, *a.shape[-1:])
    require_shape("b", b, *a.shape)
    decay = decay_scale * softplus(a + dt_bias)
    return (decay,) if output_count == 1 else (decay, sigmoid(given("b", b)))
