"""DynamicQuantizeLSTM: an LSTM whose operands are rounded to bytes, and then multiplied as floats."""

from collections.abc import Sequence

from refrt.compiler.ir.tensors import Constant, Tensor, need
from refrt.compiler.lowering.contrib.common import lowers_contrib
from refrt.compiler.lowering.levels import shifted
from refrt.compiler.lowering.quantization import dynamic_quantize_linear
from refrt.compiler.lowering.recurrent import odd_cell, recurrent
from refrt.compiler.lowering.table import EIGHT_BITS, Site
from refrt.ops.contrib.recurrent import gate_weights
from refrt.values.dtypes import FLOAT32

_lstm = recurrent("lstm_in_bytes")


def _floats(levels: Constant, scale: Constant | None, zero_point: Constant | None) -> Constant:
    need(levels.rank == 3 and levels.dtype in EIGHT_BITS and scale and zero_point, "the weights do not fit")
    assert scale is not None and zero_point is not None
    need(scale.dtype == FLOAT32 and zero_point.dtype == levels.dtype, "the types differ")
    need({scale.sizes, zero_point.sizes} <= {levels.sizes[:1], levels.sizes[::2]}, "a parameter does not fit")
    directions, inputs, width = levels.sizes
    return levels.derived(
        (directions, width, inputs),
        FLOAT32,
        lambda array: gate_weights("the weights", array, scale.load(), zero_point.load()),
        (scale.key, zero_point.key),
    )


@lowers_contrib(
    "DynamicQuantizeLSTM",
    types={FLOAT32},
    constants=["w", "r", "b", "w_scale", "w_zero", "r_scale", "r_zero"],
    widen=False,
    declines=odd_cell,
)
def dynamic_quantize_lstm(
    x: Tensor,
    w: Constant,
    r: Constant,
    b: Constant | None = None,
    lengths: Tensor | None = None,
    first_h: Tensor | None = None,
    first_c: Tensor | None = None,
    peepholes: None = None,
    w_scale: Constant | None = None,
    w_zero: Constant | None = None,
    r_scale: Constant | None = None,
    r_zero: Constant | None = None,
    *,
    activations: Sequence[str] | None,
    clip: None,
    direction: str,
    hidden_size: int | None,
    input_forget: int,
    site: Site,
) -> tuple[Tensor, ...]:
    need(all(t is None or t.dtype == FLOAT32 for t in (b, first_h, first_c)), "the types differ")
    need(lengths is None or lengths.dtype.kind == "i", "the lengths are no integers")
    levels, scale, zero_point = dynamic_quantize_linear(x)
    operands = shifted(levels, zero_point) * scale, _floats(w, w_scale, w_zero), _floats(r, r_scale, r_zero)
    attributes = {"activations": activations, "clip": clip, "direction": direction, "hidden_size": hidden_size}
    return _lstm(*operands, b, lengths, first_h, first_c, site=site, **attributes)
