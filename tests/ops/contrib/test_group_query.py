"""GroupQueryAttention."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError, InvalidModelError
from refrt.ops.contrib.caches import FLOAT8
from tests.ops.contrib.peer import agree, agree_in_place, both, floats, levels, ours, rng
from tests.ops.tensors import i32
from tests.support import run_op

HEADS = {"num_heads": 4, "kv_num_heads": 2}


def group_query_inputs(length, past, ends, total=None):
    batch = len(ends)
    caches = floats(2, batch, 2, past, 16)
    return [floats(batch, length, 64), *floats(2, batch, length, 32), *caches, i32(ends) - 1, i32(total or max(ends))]


STEPS = {
    "prompt": (4, 0, [4, 4]),
    "token": (1, 5, [6, 6]),
    "ragged": (1, 5, [6, 3]),
    "chunk": (3, 4, [7]),
    "buffer": (1, 9, [6, 4]),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"local_window_size": 2},
        {"softcap": 1.5, "scale": 0.4},
        {"smooth_softmax": 1},
        {"causal": 0},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1},
    ],
    ids=str,
)
def test_group_query_attention(step, options):
    rotary = floats(2, 12, 8) if "do_rotary" in options else ()
    agree("GroupQueryAttention", *group_query_inputs(*STEPS[step]), *rotary, outputs=3, **HEADS, **options)


@pytest.mark.parametrize("step", ["prompt", "token", "chunk"])
def test_group_query_attention_with_positions_bias_and_sink(step):
    length, _, ends = STEPS[step]
    q, k, v, *rest = group_query_inputs(*STEPS[step])
    extras = *floats(2, 12, 8), rng.integers(0, 8, (len(ends), length)), floats(1, 4, length, max(ends)), floats(4)
    packed = np.concatenate([q, k, v], axis=2)
    agree("GroupQueryAttention", packed, None, None, *rest, *extras, outputs=4, do_rotary=1, qk_output=2, **HEADS)


def test_group_query_attention_gives_its_scores():
    agree("GroupQueryAttention", *group_query_inputs(*STEPS["token"]), outputs=4, qk_output=1, softcap=2.0, **HEADS)
    agree("GroupQueryAttention", *group_query_inputs(*STEPS["chunk"]), outputs=4, qk_output=1, **HEADS)


@pytest.mark.parametrize(("past", "ends", "valid"), [(0, [4, 2], None), (9, [7, 5], [4, 2])])
def test_group_query_attention_with_padding(past, ends, valid):
    counts = [*[None] * 9, i32(valid)] if valid else []
    inputs = group_query_inputs(4, past, ends)
    (y, keys, _), (expected, expected_keys, _) = both("GroupQueryAttention", *inputs, *counts, outputs=3, **HEADS)
    for b, (count, end) in enumerate(zip(valid or ends, ends, strict=True)):
        np.testing.assert_allclose(y[b, :count], expected[b, :count], atol=1e-5)
        np.testing.assert_array_equal(keys[b, :, :end], expected_keys[b, :, :end])


@pytest.mark.parametrize(("length", "end", "resident"), [(1, 4, 4), (1, 6, 3), (1, 8, 5), (4, 10, 4), (7, 7, 4)])
def test_group_query_attention_in_a_sliding_cache(length, end, resident):
    options = {"sliding_window_cache": 1, "local_window_size": 3, **HEADS}
    actual, expected = both("GroupQueryAttention", *group_query_inputs(length, 5, [end]), outputs=3, **options)
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-5)
    np.testing.assert_array_equal(actual[1][:, :, :resident], expected[1][:, :, :resident])


def test_group_query_attention_normalizes_heads():
    q, k, *rest = group_query_inputs(*STEPS["chunk"])
    weights = floats(2, 16)
    normal = [
        run_op("RMSNormalization", x.reshape(1, 3, -1, 16), w, epsilon=1e-6).reshape(x.shape)
        for x, w in zip((q, k), weights, strict=True)
    ]
    y = ours("GroupQueryAttention", q, k, *rest, *[None] * 7, *weights, **HEADS)
    np.testing.assert_allclose(y, ours("GroupQueryAttention", *normal, *rest, **HEADS), atol=1e-5)


def test_group_query_attention_refuses():
    with pytest.raises(InvalidInputError, match="counts 5 past positions, but the cache has 2"):
        ours("GroupQueryAttention", *group_query_inputs(1, 2, [6]), **HEADS)
    with pytest.raises(InvalidModelError, match='"k_scale" is missing'):
        ours("GroupQueryAttention", *group_query_inputs(1, 2, [3]), k_quant_type="PER_TENSOR", **HEADS)
    with pytest.raises(InvalidModelError, match='"seqlens_k" is missing'):
        ours("GroupQueryAttention", *group_query_inputs(1, 2, [3])[:5], None, i32(3), **HEADS)


@pytest.mark.parametrize(("length", "totals"), [(40, [40, 40]), (1, [37, 37])])
@pytest.mark.parametrize("rotary", [0, 1])
def test_sparse_attention(length, totals, rotary):
    layouts = np.int32([[0, 1, 3, 5], [0, 1, 2, 4]]), np.int32([[0, 0, 1, 1, 2], [0, 1, 0, 2, -1]])
    caches = floats(2, 2, 2, 48, 16) * (np.arange(48) < np.subtract(totals, length)[:, None])[:, None, :, None]
    inputs = (
        floats(2, length, 64),
        *floats(2, 2, length, 32),
        *caches,
        *layouts,
        np.int32([max(totals)]),
        np.int32(totals),
    )
    options = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 16, "do_rotary": rotary}
    agree_in_place("SparseAttention", *inputs, *floats(2 * rotary, 48, 8), caches=(3, 4), **options)


def test_sparse_attention_of_entries_with_different_lengths():
    """onnxruntime is right only where they are equal, so each is held to what it gives alone."""
    layout, totals = (np.int32([[0, 1, 3, 5]]), np.int32([[0, 0, 1, 1, 2]])), np.int32([37, 20])
    inputs = *floats(3, 2, 1, 8), *floats(2, 2, 1, 48, 8)

    def run(rows):
        lengths = totals[rows].max(keepdims=True), totals[rows]
        options = {"num_heads": 1, "kv_num_heads": 1, "sparse_block_size": 16}
        return ours("SparseAttention", *(x[rows] for x in inputs), *layout, *lengths, **options)

    np.testing.assert_allclose(run([0, 1]), np.concatenate([run([0]), run([1])]), atol=1e-6)


def quantized_step(step, bits, per_channel):
    inputs = group_query_inputs(*STEPS[step])
    inputs[3:5] = levels(np.int8 if bits == 8 else np.uint8, 2, *inputs[3].shape[:3], 2 * bits)
    scales = (0.5 + np.abs(floats(2, *((1, 2, 1, 16) if per_channel else (1,))))) / 2 ** (bits - 2)
    kind = "PER_CHANNEL" if per_channel else "PER_TENSOR"
    return [*inputs, *[None] * 5, *scales], {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": bits}


@pytest.mark.parametrize("step", ["prompt", "token", "chunk"])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("options", [{}, {"local_window_size": 2, "softcap": 1.5, "do_rotary": 1}], ids=str)
def test_a_quantized_cache(step, bits, per_channel, options):
    inputs, quantization = quantized_step(step, bits, per_channel)
    if options:
        inputs[7:9] = floats(2, 12, 8)
    (y, *caches), expected = both("GroupQueryAttention", *inputs, outputs=3, **HEADS, **quantization, **options)
    np.testing.assert_allclose(y, expected[0], atol=2e-5, rtol=2e-5, strict=True)
    np.testing.assert_array_equal(caches, expected[1:], strict=True)


def test_a_float8_cache_holds_what_it_is_given_and_saturates():
    inputs, quantization = quantized_step("token", 8, False)
    inputs[3:5], inputs[12:14] = floats(2, 2, 2, 5, 16).astype(FLOAT8), np.full((2, 1), 1 / 256, np.float32)
    y, *caches = ours("GroupQueryAttention", *inputs, outputs=3, **HEADS, **quantization)
    new = [(x * 256).clip(-448, 448).astype(FLOAT8) for x in inputs[1:3]]
    assert [cache[:, :, -1].tobytes() for cache in caches] == [x.tobytes() for x in new]
    real = [x.astype(np.float32) / 256 for x in (*new, *inputs[3:5])]
    np.testing.assert_allclose(y, ours("GroupQueryAttention", inputs[0], *real, *inputs[5:7], **HEADS), atol=1e-6)


def test_a_cache_must_fit_its_quantization():
    inputs, quantization = quantized_step("token", 8, False)
    with pytest.raises(InvalidInputError, match="levels of 8 bits"):
        ours("GroupQueryAttention", *inputs, **HEADS, **quantization | {"kv_cache_bit_width": 4})
    with pytest.raises(InvalidInputError, match="must hold floats"):
        ours("GroupQueryAttention", *inputs[:7], **HEADS)
    with pytest.raises(InvalidInputError, match="k_scale must hold 32 scales"):
        ours("GroupQueryAttention", *inputs, **HEADS, **quantization | {"k_quant_type": "PER_CHANNEL"})
