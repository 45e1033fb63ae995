"""Normalization with its neighbours folded in."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError
from tests.ops.contrib.peer import agree, floats, levels, ours
from tests.ops.tensors import assert_close, f32, i32
from tests.support import run_op


@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
def test_skip_normalization(skip):
    x, skip, gamma, beta, bias = floats(2, 3, 8), floats(*skip), floats(8), floats(8), floats(8)
    agree("SkipLayerNormalization", x, skip, gamma)
    agree("SkipLayerNormalization", x, skip, gamma, beta, bias, outputs=4, epsilon=0.1)
    agree("SkipSimplifiedLayerNormalization", x, skip, gamma)
    agree("SkipSimplifiedLayerNormalization", x, skip, gamma, bias, outputs=4, epsilon=0.1)


def test_simplified_layer_normalization():
    agree("SimplifiedLayerNormalization", floats(2, 3, 8), floats(8), domain="", outputs=2)
    agree("SimplifiedLayerNormalization", floats(2, 3, 8), floats(3, 8), domain="", axis=1, epsilon=0.5)


def test_half_precision_rounds_once():
    x, skip, gamma = (v.astype(np.float16) for v in (floats(2, 3, 8) * 300, floats(2, 3, 8), floats(8)))
    wide = ours("SkipSimplifiedLayerNormalization", *(v.astype(np.float32) for v in (x, skip, gamma)))
    narrow = ours("SkipSimplifiedLayerNormalization", x, skip, gamma)
    np.testing.assert_array_equal(narrow, wide.astype(np.float16), strict=True)


def test_embed_layer_normalization():
    ids, segments, mask = i32([[1, 5, 2], [0, 9, 3]]), i32([[0, 1, 1], [0, 0, 1]]), i32([[1, 1, 1], [1, 1, 0]])
    words, positions, gamma, beta = floats(10, 8), floats(6, 8), floats(8), floats(8)
    agree("EmbedLayerNormalization", ids, segments, words, positions, floats(2, 8), gamma, beta, mask, outputs=3)
    agree("EmbedLayerNormalization", ids, None, words, positions, None, gamma, beta, None, i32([[5, 0, 2]]), outputs=2)
    with pytest.raises(InvalidInputError, match=r"word id.* -1"):
        ours("EmbedLayerNormalization", ids - 1, None, words, positions, None, gamma, beta)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("segmented", [False, True])
def test_quantized_embeddings(dtype, segmented):
    tables = [levels(dtype, *shape) for shape in [(5, 8), (4, 8), (2, 8), (8,), (8,)]]
    scales, zeros = [f32(0.01 * n) for n in range(1, 6)], [levels(dtype) for _ in range(5)]
    segments = i32([[0, 1, 1]]) if segmented else None
    if not segmented:
        tables[2] = scales[2] = zeros[2] = None
    agree("QEmbedLayerNormalization", i32([[4, 2, 0]]), segments, *tables, i32([[1, 1, 0]]), *scales, *zeros, outputs=2)


@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_gated_rms_norm(activation):
    agree("GatedRMSNorm", floats(2, 3, 8), floats(4), floats(2, 3, 8), activation=activation)


def test_group_norm_is_the_standard_one_in_either_layout():
    x, gamma, beta = floats(2, 6, 3, 4), floats(6), floats(6)
    expected = run_op("GroupNormalization", x, gamma, beta, num_groups=2)
    assert_close(ours("GroupNorm", x, gamma, beta, groups=2, activation=0, channels_last=0), expected)
    y = ours("GroupNorm", x.transpose(0, 2, 3, 1), gamma, beta, groups=2, activation=1)
    assert_close(y.transpose(0, 3, 1, 2), run_op("Swish", expected))


@pytest.mark.parametrize("shape", [(2, 2, 6, 6), (2, 1, 1, 6), (2, 6)])
def test_skip_group_norm(shape):
    x, skip, (gamma, beta, bias) = floats(2, 2, 6, 6), floats(*shape), floats(3, 6)
    y, total = ours("SkipGroupNorm", x, gamma, beta, skip, bias, groups=3, activation=1, outputs=2)
    assert_close(total, x + skip.reshape(2, -1, 6 if skip.size > 12 else 1, 6) + bias)
    assert_close(y, ours("GroupNorm", total, gamma, beta, groups=3, activation=1))
