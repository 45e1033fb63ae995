"""Layers that carry a state from one position to the next."""

from refrt.ops.activations import sigmoid, softplus
from refrt.ops.contrib.common import contrib_op, given, require_bytes, require_floats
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
        w, r = _gate_weights("W", w, w_scale, w_zero_point), _gate_weights("R", r, r_scale, r_zero_point)
        return super().__call__(_rounded_to_bytes(x), w, r, b, sequence_lens, initial_h, initial_c, p)

    def _fed_back(self, hidden: Array) -> Array:
        return _rounded_to_bytes(hidden)


def _rounded_to_bytes(x: Array) -> Array:
    return dequantize(*dynamic_quantize_linear(x))


def _gate_weights(name: str, levels: Array, scale: Array | None, zero_point: Array | None) -> Array:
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
