"""Recurrent layers and attention."""

from typing import Any

import numpy as np
import onnx
from onnx import parser

from refrt.values import dtypes
from refrt_conformance.cells.grid import Cell
from refrt_conformance.cells.sources import given, small, some
from refrt_conformance.cells.variants import Given, computes

_STEPS, _BATCH, _INPUT, _HIDDEN = 4, 2, 3, 5
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_ACTIVATIONS = {"RNN": ["LeakyRelu"], "GRU": ["HardSigmoid", "Softsign"], "LSTM": ["HardSigmoid", "Softsign", "Relu"]}


def _recurrent(operator: str, *, full: bool = False, steps: int = _STEPS, **keywords: Any) -> Given:
    """With `full`, it has a bias and initial states."""
    ways, width = 2 if keywords.get("direction") == "bidirectional" else 1, _GATES[operator] * _HIDDEN
    batch_first = keywords.get("layout", 0)
    x = small(*((_BATCH, steps) if batch_first else (steps, _BATCH)), _INPUT)
    if full:
        state = small(*((_BATCH, ways) if batch_first else (ways, _BATCH)), _HIDDEN)
        keywords |= {"B": small(ways, 2 * width), "initial_h": state} | (
            {"initial_c": state} if operator == "LSTM" else {}
        )
    weights = small(ways, width, _INPUT), some(ways, width, _HIDDEN, low=-0.5, high=0.5)
    return Given(x, *weights, hidden_size=_HIDDEN, **keywords).outputs(2 + (operator == "LSTM"))


for _operator, _functions in _ACTIVATIONS.items():
    _parameters: dict[str, Any] = {"activation_alpha": [0.25]} | (
        {} if _operator == "RNN" else {"activation_beta": [0.375]}
    )
    computes(
        _operator,
        plain=_recurrent(_operator, full=True).since(7),
        output_sequence=_recurrent(_operator, full=True, output_sequence=1),
        bare=_recurrent(_operator),
        reverse=_recurrent(_operator, full=True, direction="reverse"),
        bidirectional=_recurrent(_operator, full=True, direction="bidirectional"),
        lengths=_recurrent(_operator, full=True, direction="bidirectional", sequence_lens=[_STEPS, 2]),
        activations=_recurrent(_operator, activations=_functions, **_parameters),
        batch_first=_recurrent(_operator, full=True, direction="bidirectional", layout=1),
    )
computes("RNN", clip=_recurrent("RNN", full=True, clip=0.5))
computes("RNN", affine=_recurrent("RNN", activations=["Affine"], activation_alpha=[0.5], activation_beta=[0.25]))
computes("GRU", clip=_recurrent("GRU", full=True, clip=0.5), linear=_recurrent("GRU", full=True, linear_before_reset=1))
computes(
    "LSTM",
    peepholes=_recurrent("LSTM", full=True, P=small(1, 3 * _HIDDEN)),
    input_forget=_recurrent("LSTM", full=True, input_forget=1),
    # The cell state grows by at most 1 in a step, so in two it does not matter whether `clip` applies to it.
    clip=_recurrent("LSTM", steps=2, B=some(1, 8 * _HIDDEN, low=-2, high=2), clip=2.5),
)

_Q, _K, _V = small(2, 4, 3, 8), small(2, 4, 5, 8), small(2, 4, 5, 6)
_SHARED = small(2, 2, 5, 8), small(2, 2, 5, 6)
_PAST = {"past_key": small(2, 4, 2, 8), "past_value": small(2, 4, 2, 6)}
_ALLOWED = given(np.arange(15).reshape(3, 5) % 4 != 1).of(bool)
computes(
    "Attention",
    plain=Given(_Q, _K, _V),
    grouped=Given(_Q, *_SHARED, scale=0.75),
    packed=Given(small(2, 3, 32), small(2, 5, 16), small(2, 5, 12), q_num_heads=4, kv_num_heads=2),
    causal=Given(small(2, 4, 5, 8), _K, _V, is_causal=1),
    bool_mask=Given(_Q, _K, _V, _ALLOWED),
    added_mask=Given(_Q, _K, _V, some(2, 1, 3, 5)),
    past=Given(_Q, _K, _V, some(3, 7), **_PAST).outputs(3),
    causal_past=Given(_Q, small(2, 4, 3, 8), small(2, 4, 3, 6), is_causal=1, **_PAST).outputs(3),
    softcap=Given(_Q, _K, _V, some(3, 5), softcap=0.5, scale=2),
    softmax_precision=Given(_Q, _K, _V, softmax_precision=dtypes.to_code(dtypes.FLOAT64)),
    scores=Given(_Q, _K, _V, **_PAST).outputs(4).static(),
    probabilities=Given(_Q, _K, _V, some(3, 7), qk_matmul_output_mode=3, **_PAST).outputs(4).static(),
    valid_keys=Given(_Q, _K, _V, nonpad_kv_seqlen=[5, 3]),
    window=Given(small(2, 4, 5, 8), _K, _V, left_window_size=1, right_window_size=2),
)


def _modifier(operation: str) -> Any:
    def graph(cell: Cell) -> onnx.GraphProto:
        kind = "double" if cell.dtype == dtypes.FLOAT64 else "float"
        return parser.parse_graph(f"modify ({kind}[b,h,q,k] s) => ({kind}[b,h,q,k] t) {{ t = {operation} }}")

    return graph


computes(
    "FlexAttention",
    plain=Given(_Q, _K, _V),
    grouped=Given(_Q, *_SHARED, scale=0.75),
    modified=Given(
        _Q,
        _K,
        _V,
        score_mod=_modifier("Tanh(s)"),
        prob_mod=_modifier("Mul(s, s)"),
        softmax_precision=lambda cell: dtypes.to_code(
            dtypes.FLOAT64 if cell.dtype == dtypes.FLOAT64 else dtypes.FLOAT32
        ),
    ),
)
computes(
    "RotaryEmbedding",
    plain=Given(small(2, 2, 3, 8), small(6, 4), small(6, 4), some(2, 3, low=0, high=5)),
    interleaved=Given(small(2, 2, 3, 8), small(2, 3, 4), small(2, 3, 4), interleaved=1),
    partial=Given(small(2, 3, 16), small(6, 2), small(6, 2), some(2, 3, low=0), num_heads=2, rotary_embedding_dim=4),
)


def _linear_attention(rule: str, q_heads: int = 2, v_heads: int = 2, **keywords: Any) -> Given:
    operands = small(2, 3, 4 * q_heads), some(2, 3, 8, low=-0.5, high=0.5), small(2, 3, 3 * v_heads)
    if "gated" in rule:
        keywords.setdefault("decay", some(2, 3, v_heads, low=-1, high=0))
    if "delta" in rule:
        keywords["beta"] = some(2, 3, v_heads, low=0, high=1)
    return Given(*operands, update_rule=rule, q_num_heads=q_heads, kv_num_heads=2, **keywords).outputs(2)


computes(
    "LinearAttention",
    plain=_linear_attention("gated_delta", past_state=small(2, 2, 4, 3)),
    linear=_linear_attention("linear", scale=0.75, chunk_size=2),
    gated=_linear_attention("gated", decay=some(2, 3, 8, low=-1, high=0)),
    delta=_linear_attention("delta", q_heads=4),
    value_heads=_linear_attention("gated_delta", v_heads=4, v_num_heads=4),
    states=_linear_attention("gated_delta").outputs(3),
)
