"""Attention, QAttention and MultiHeadAttention."""

import numpy as np
import pytest

from tests.ops.contrib.peer import agree, agree_in_place, floats, levels, ours, rng
from tests.ops.tensors import assert_close, f32, i32

MASKS = {
    "none": None,
    "lengths": i32([5, 3]),
    "ends and starts": i32([5, 4, 0, 1]),
    "keys": i32([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0]]),
    "pairs": i32(np.arange(30).reshape(2, 3, 5) % 4 != 1),
}


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", MASKS)
def test_attention_with_a_past(mask, unidirectional):
    inputs = floats(2, 3, 6), floats(6, 24) / 2, floats(24), MASKS[mask], floats(2, 2, 2, 2, 4)
    agree("Attention", *inputs, num_heads=2, unidirectional=unidirectional, outputs=2)


def test_attention_options():
    x = floats(2, 3, 6)
    agree("Attention", x, floats(6, 20), floats(20), num_heads=2, qkv_hidden_sizes=[8, 8, 4], scale=0.1)
    agree(
        "Attention",
        x,
        floats(6, 24),
        floats(24),
        i32([3, 1]),
        None,
        floats(1, 2, 3, 3),
        num_heads=2,
        mask_filter_value=-1.0,
    )


def test_attention_rotates_by_position():
    x, weights = floats(1, 3, 6), floats(6, 24)
    q, k, v = np.split(x @ weights, 3, axis=2)
    angles = f32(np.arange(3)[:, None] * [1, 0.01])
    q, k = (ours("RotaryEmbedding", heads, np.array([0]), np.cos(angles), np.sin(angles)) for heads in (q, k))
    expected = ours("MultiHeadAttention", q, k, v, num_heads=2)
    np.testing.assert_allclose(ours("Attention", x, weights, num_heads=2, do_rotary=1), expected, atol=1e-5)


def test_attention_in_a_shared_buffer_and_with_a_square_mask():
    x, weights, past = floats(2, 3, 6), floats(6, 24), floats(2, 2, 2, 7, 4)
    expected, present = ours(
        "Attention", x, weights, None, None, past[:, :, :, :2], num_heads=2, unidirectional=1, outputs=2
    )
    mask = i32(np.broadcast_to(np.tri(7), (2, 1, 7, 7)))
    y, buffer = ours(
        "Attention", x, weights, None, mask, past, None, i32([2]), num_heads=2, past_present_share_buffer=1, outputs=2
    )
    np.testing.assert_allclose(y, expected, atol=1e-6)
    np.testing.assert_array_equal(buffer, np.concatenate([present, past[:, :, :, 5:]], axis=3))


@pytest.mark.parametrize("unidirectional", [0, 1])
@pytest.mark.parametrize("mask", ["none", "lengths", "keys", "pairs"])
def test_multi_head_attention_with_a_past(mask, unidirectional):
    q, k, v = floats(3, 2, 3, 8)
    inputs = q, k, v, floats(24), MASKS[mask], floats(2, 1, 3, 5), *floats(2, 2, 2, 2, 4)
    agree("MultiHeadAttention", *inputs, num_heads=2, unidirectional=unidirectional, outputs=3)


def test_cross_attention():
    q = floats(2, 3, 8)
    agree("MultiHeadAttention", q, floats(2, 5, 8), floats(2, 5, 6), floats(22), num_heads=2, scale=0.7)
    agree("MultiHeadAttention", q, *floats(2, 2, 2, 5, 4), floats(24), num_heads=2)
    agree("MultiHeadAttention", q, *floats(2, 2, 3, 8), None, None, floats(1, 2, 3, 3), num_heads=2, outputs=4)


def test_packed_multi_head_attention():
    packed, bias = floats(2, 3, 2, 3, 4), floats(24)
    q, k, v = (packed[:, :, :, i].reshape(2, 3, 8) for i in range(3))
    expected = ours("MultiHeadAttention", q, k, v, bias, num_heads=2)
    for inputs in [(packed, None), (q, packed[:, :, :, 1:])]:
        np.testing.assert_allclose(ours("MultiHeadAttention", *inputs, None, bias, num_heads=2), expected, atol=1e-6)


def test_multi_head_attention_follows_beams():
    q, k, v = floats(3, 2, 1, 8)
    past = floats(2, 2, 2, 5, 4)
    beams = i32([[[1, 0, 0, 0, 0], [1, 1, 0, 0, 0]]])
    y = ours("MultiHeadAttention", q, k, v, None, None, None, *past, i32([2]), beams, num_heads=2)
    followed = past[:, :, :, :2].copy()
    followed[:, 0, :, 0] = past[:, 1, :, 0]
    np.testing.assert_allclose(
        y, ours("MultiHeadAttention", q, k, v, None, None, None, *followed, num_heads=2), atol=1e-6
    )


@pytest.mark.parametrize("columns", [(), (24,)])
def test_quantized_attention(columns):
    x, weights, scale = levels(np.uint8, 2, 3, 6), levels(np.uint8, 6, 24), np.asarray(np.abs(floats(*columns)) / 200)
    inputs = x, weights, floats(24), f32(0.01), scale, MASKS["keys"], levels(np.uint8), levels(np.uint8, *columns)
    agree("QAttention", *inputs, floats(2, 2, 2, 2, 4), num_heads=2, unidirectional=1, outputs=2)


def test_a_causal_query_sees_no_later_key_even_when_the_earlier_ones_are_masked():
    q, k, v = floats(3, 1, 3, 8)
    options = {"num_heads": 2, "unidirectional": 1, "mask_filter_value": float(np.finfo(np.float32).min)}
    assert_close(ours("MultiHeadAttention", q, k, v, None, i32([[0, 1, 1]]), **options)[:, 0], v[:, 0])


@pytest.mark.parametrize("beams", [1, 2])
def test_one_step_of_a_search(beams):
    mask, indirection = np.int32(rng.random((4, 6)) < 0.7), np.int32(rng.integers(0, beams, (4 // beams, beams, 6)))
    mask[:, 3] = 1
    inputs = (
        *floats(3, 4, 1, 8),
        mask[:, :4],
        floats(1, 2, 1, 4),
        *floats(2, 4, 2, 6, 4),
        np.int32([3]),
        np.int32([beams]),
    )
    options = {"num_heads": 2, "past_present_share_buffer": 1, "scale": 0.4}
    agree_in_place("DecoderMaskedMultiHeadAttention", *inputs, indirection, floats(24), caches=(5, 6), **options)


def test_one_step_across():
    agree("DecoderMaskedMultiHeadAttention", floats(2, 1, 8), *floats(2, 2, 2, 5, 4), num_heads=2)
