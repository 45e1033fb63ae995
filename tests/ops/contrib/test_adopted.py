"""The contrib operators that have standard twins."""

import numpy as np
import pytest

from refrt.errors import UnsupportedError
from tests.ops.contrib.peer import agree, both, floats, levels, ours
from tests.ops.tensors import f32, i32, i64, refused


@pytest.mark.parametrize("dtype", [np.int8, np.uint16])
def test_quantization(dtype):
    scale, zeros = f32([0.5, 0.25, 2]), levels(dtype, 3) // 2
    agree("QuantizeLinear", floats(2, 3), f32(0.01))
    agree("QuantizeLinear", floats(2, 3), scale, zeros)
    agree("DequantizeLinear", levels(dtype, 3, 2), scale, zeros, axis=0)


def test_what_pytorch_exported_before_the_standard_had_it():
    agree("Trilu", floats(3, 4), i64(1), upper=0)
    agree("GridSample", floats(1, 2, 3, 3), floats(1, 2, 2, 2), mode="bicubic", padding_mode="reflection")


def test_causal_convolution():
    inputs = floats(2, 3, 5), floats(3, 1, 3), floats(3), floats(2, 3, 4)
    agree("CausalConvWithState", *inputs, dilation=2, activation="silu", outputs=2)
    agree(
        "CausalConvWithState", floats(2, 5, 3, 2), floats(6, 1, 3), None, floats(2, 2, 3, 2), channels_last=1, outputs=2
    )
    with refused("ndim", UnsupportedError):
        ours("CausalConvWithState", *inputs, ndim=2)


@pytest.mark.parametrize(("queries", "keys", "values"), [(2, 2, 2), (4, 2, 2), (2, 2, 4), (1, 2, 4)])
def test_linear_attention_shares_heads(queries, keys, values):
    q, k, v = floats(2, 3, 4 * queries), floats(2, 3, 4 * keys) / 2, floats(2, 3, 5 * values)
    state, (decay, beta) = floats(2, values, 4, 5), np.abs(floats(2, 2, 3, values))
    agree("LinearAttention", q, k, v, state, -decay, beta, q_num_heads=queries, kv_num_heads=values, outputs=2)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_pad(mode):
    agree("Pad", floats(3, 4), i64([[1, 2, 0, -1]]), f32([7]), mode=mode)


@pytest.mark.parametrize("dtype", [np.int16, np.int64, np.float32])
def test_range(dtype):
    agree("Range", np.array(2, dtype), np.array([6], dtype))
    agree("Range", *np.array([[9], [1], [-3]], dtype))


def test_picking_and_shaping():
    agree("GatherND", floats(2, 3, 4), i32([[[1, 2]], [[0, -1]]]))
    agree("Unique", f32([2, 1, 1, 3, 4, 3]), outputs=3)
    for axis in 0, 2, -1, -3:
        agree("ExpandDims", floats(2, 3), i32(axis))
    for attributes in {"size": 2}, {"size": 3, "dim": 1, "step": 2}, {"size": 2, "dim": -3, "step": 5}:
        agree("UnfoldTensor", floats(2, 7, 4), **attributes)


def test_copies():
    agree("SampleOp", floats(3))
    agree("MemcpyFromHost", floats(3), domain="")
    agree("MemcpyToHost", i64([1, 2]), domain="")


@pytest.mark.parametrize("window", [1, 2, 5])
@pytest.mark.parametrize("layer", ["convolution", "channels last", "attention"])
def test_a_window_holds_the_states_of_the_last_tokens(window, layer):
    """onnxruntime has no window on the CPU, but gives each state for the tokens up to it."""
    x, w = floats(2, 3, 3), floats(3, 1, 3)
    name, state, operands, options = {
        "convolution": ("CausalConvWithState", (2, 3, 2), lambda n: (x[:, :, :n], w, None), {}),
        "channels last": ("CausalConvWithState", (2, 2, 3), lambda n: (x[:, :n], w, None), {"channels_last": 1}),
        "attention": (
            *("LinearAttention", (2, 1, 3, 3), lambda n: (x[:, :n],) * 3),
            {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear"},
        ),
    }[layer]
    past = floats(window, *state)
    y, states = ours(name, *operands(3), past, outputs=2, state_window=window, **options)
    prefixes = [both(name, *operands(n), past[-1], outputs=2, **options)[1] for n in (1, 2, 3)]
    expected = [np.zeros(state)] * 2 + [final for _, final in prefixes]
    np.testing.assert_allclose(y, prefixes[-1][0], atol=1e-5)
    np.testing.assert_allclose(states, expected[-window:], atol=1e-5)
