"""DynamicQuantizeLSTM, and the gates of linear attention."""

import numpy as np
import pytest

from tests.ops.contrib.peer import agree, floats, levels


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("shape", [(2,), (2, 16)])
def test_quantized_lstm(dtype, shape):
    weights = levels(dtype, 2, 6, 16) // 2, levels(dtype, 2, 4, 16) // 2  # Halved, no processor's sums saturate.
    parameters = np.abs(floats(*shape)) / 100, np.full(shape, 64 if dtype == np.uint8 else 0, dtype)
    inputs = floats(3, 2, 6), *weights, floats(2, 32), None, *floats(2, 2, 2, 4), floats(2, 12), *parameters * 2
    agree("DynamicQuantizeLSTM", *inputs, direction="bidirectional", hidden_size=4, outputs=3)


def test_linear_attention_gate():
    agree("LinearAttentionGate", floats(2, 3, 4), *floats(2, 4))
    agree("LinearAttentionGate", floats(2, 3, 4), *floats(2, 4), floats(2, 3, 4), outputs=2)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("width", [None, 6])
def test_an_lstm_that_attends(direction, width):
    d = 1 + (direction == "bidirectional")
    layer = (
        floats(d, 12, 2 + (width or 4)),
        floats(d, 12, 3),
        floats(d, 24),
        np.int32([5, 5]),
        *floats(2, d, 2, 3),
        floats(d, 9),
    )
    attention = (
        floats(d, 3, 7),
        floats(d, 4, 7),
        floats(d, 7),
        floats(2, 3, 4),
        np.int32([3, 2]),
        width and floats(d, 7, width),
    )
    agree("AttnLSTM", floats(5, 2, 2), *layer, *attention, direction=direction, hidden_size=3, outputs=3)
