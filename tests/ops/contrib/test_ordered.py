"""The QOrdered operators, against the quantized graphs that onnxruntime's optimizer fuses into them."""

import numpy as np

from refrt.errors import UnsupportedError
from tests.ops.contrib.peer import floats, levels, ours
from tests.ops.tensors import f32, i32, refused
from tests.support import run_op

STEP, OUT = f32(1 / 64), f32(1 / 32)


def quantized(x, scale):
    return run_op("QuantizeLinear", x.astype(np.float32), scale, np.zeros((), np.int8))


def by_columns(weights):
    return weights.T.reshape(weights.shape)


def assert_levels(actual, real):
    expected = quantized(real, OUT)
    assert actual.dtype == np.int8 and len(np.unique(actual)) > 10
    assert np.abs(actual.astype(int) - expected).max() <= 1 and (actual != expected).mean() < 0.05


def test_gelu_and_normalization():
    x, scale, bias = levels(np.int8, 2, 4, 8), floats(8), floats(8)
    assert_levels(ours("QOrderedGelu", x, STEP, OUT), run_op("Gelu", x * STEP))
    y = ours("QOrderedLayerNormalization", x, STEP, scale, bias, OUT, epsilon=0.1)
    assert_levels(y, run_op("LayerNormalization", x * STEP, scale, bias, epsilon=0.1))
    with refused("order_X", UnsupportedError):
        ours("QOrderedLayerNormalization", x, STEP, scale, bias, OUT, order_X=2)


def test_a_product_with_a_residual():
    a, b, c = levels(np.int8, 2, 4, 8), levels(np.int8, 8, 6), levels(np.int8, 2, 4, 6)
    scales, bias = floats(6) / 200, floats(6)
    y = ours("QOrderedMatMul", a, STEP, by_columns(b), scales, OUT, bias, c, STEP, order_A=1, order_B=0, order_Y=1)
    assert_levels(y, (a * STEP) @ (b * scales) + bias + c * STEP)


def test_attention():
    x, weights, biases = levels(np.int8, 2, 4, 8), levels(np.int8, 3, 8, 8), floats(3, 8)
    mask, small, coarse, share = i32([[1, 1, 1, 0], [1, 1, 1, 1]]), f32(1 / 256), f32(1 / 8), f32(1 / 127)
    q, k, v = (
        (quantized(x * STEP @ (w * small) + b, OUT) * OUT).reshape(2, 4, 2, 4).swapaxes(1, 2)
        for w, b in zip(weights, biases, strict=True)
    )
    scores = quantized(q @ k.swapaxes(2, 3), coarse) * coarse / 2 - f32(1e4) * f32(1 - mask)[:, None, None]
    expected = (quantized(run_op("Softmax", scores), share) * share @ v).swapaxes(1, 2).reshape(2, 4, 8)
    inputs = x, STEP, *[OUT] * 3, *map(by_columns, weights), *[small] * 3, *biases, coarse, share, OUT, mask
    assert_levels(
        ours("QOrderedAttention", *inputs, num_heads=2, order_input=1, order_weight=0, order_output=1), expected
    )
