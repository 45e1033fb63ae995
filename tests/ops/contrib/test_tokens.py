"""Operators on sequences of tokens."""

import numpy as np
import pytest

from tests.ops.contrib.peer import agree, floats, ours, rng
from tests.ops.tensors import f32, i32, i64, refused


@pytest.mark.parametrize("size", [1, 2, 3, 12, 13, 20])
def test_repeated_ngrams(size):
    agree("NGramRepeatBlock", rng.integers(0, 3, (6, 12)), floats(6, 5), ngram_size=size)


def test_a_blocked_token_must_have_a_score():
    with refused("the token 7 is out of range"):
        ours("NGramRepeatBlock", i64([[7]]), floats(1, 5), ngram_size=1)


@pytest.mark.parametrize(("least", "most"), [(1, 3), (2, 2), (1, 9)])
def test_bifurcation(least, most):
    for _ in range(25):
        source, current, start = rng.integers(0, 3, 8), rng.integers(0, 3, rng.integers(1, 4)), rng.integers(0, 9)
        predicted = np.append(source[start:], 1) ^ (rng.random(9 - start) < 0.2)
        inputs = source, current, i64([start]), predicted if rng.random() < 0.7 else None
        agree("BifurcationDetector", *inputs, min_ngram_size=least, max_ngram_size=most, outputs=2)


@pytest.mark.parametrize("shape", [(7, 11), (1, 9, 4), (1, 5), (5, 1)])
def test_time_warping(shape):
    for costs in floats(*shape), abs(floats(*shape)), np.zeros(shape, np.float32):
        agree("DynamicTimeWarping", costs)


def test_a_tie_does_not_lead_onto_a_dearer_path():
    assert ours("DynamicTimeWarping", f32([[0, 0], [5, 0]])).tolist() == [[0, 1], [0, 1]]


@pytest.mark.parametrize("attributes", [{}, {"char_embedding_size": 4, "conv_window_size": 3, "embedding_size": 5}])
def test_word_embedding(attributes):
    words = i32(rng.integers(1, 9, (5, 6)) * (np.arange(6) < [[6], [4], [3], [1], [0]]))
    weights = floats(5, 1, 3, 4) / 3, floats(5), floats(9, 4)
    agree("WordConvEmbedding", words[:-1], *weights, **attributes)
    # onnxruntime leaves the row of an empty word as it found it in memory.
    assert ours("WordConvEmbedding", words, *weights, **attributes)[-1].tolist() == [0] * 5
