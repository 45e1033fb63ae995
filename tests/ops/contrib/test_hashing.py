"""Hashes of values and of n-grams."""

import numpy as np
import pytest

import refrt
from tests.ops.contrib.peer import DOMAIN, agree, floats, levels, ours, rng
from tests.ops.tensors import assert_exact, i32, refused, strings
from tests.support import node_model


@pytest.mark.parametrize("attributes", [{}, {"seed": 42, "positive": 0}, {"seed": -1}])
def test_murmur_hash(attributes):
    numbers = [levels(dtype, 2, 3).T for dtype in (np.int32, np.uint32, np.int64, np.uint64)]
    texts = strings([["", "a", "ab", "abc"], ["abcd", "b", "größer", "a sentence of some length"]])
    for x in (*numbers, floats(4), floats(4).astype(np.float64), texts):
        agree("MurmurHash3", x, **attributes)


def test_a_float_has_the_same_hash_in_double_precision():
    x = floats(4)
    model, feeds = node_model("MurmurHash3", [x], domain=DOMAIN, opset=1)
    assert_exact(refrt.load(model, precision="float64").run(feeds)["y0"], ours("MurmurHash3", x))


def tables(dtype):
    return levels(dtype, 4), np.array([7, 11, 13, 17, 19, 23], dtype)


OPTIONS = {"max_ngram_size": 4, "n_head_per_ngram": 2, "pad_id": 9}


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("reset", [0, 1])
@pytest.mark.parametrize("has", ["", "past", "eos", "segments", "past offsets eos segments"])
def test_ngram_hashes(dtype, reset, has):
    optional = {
        "past": rng.integers(0, 5, (2, 3), dtype),
        "offsets": np.arange(6, dtype=dtype) * 30,
        "eos": np.array(2, dtype),
        "segments": i32(rng.random((2, 9)).cumsum(1) / 2),
    }
    inputs = rng.integers(0, 5, (2, 9), dtype), *tables(dtype), *(x if k in has else None for k, x in optional.items())
    agree("NGramHashMapping", *inputs, reset_on_eos=reset, outputs=2, **OPTIONS)


@pytest.mark.parametrize("has", ["", "past eos", "segments", "past offsets eos segments earlier counts"])
def test_packed_ngram_hashes(has):
    optional = {
        "past": rng.integers(0, 5, (3, 3)),
        "offsets": np.arange(6) * 30,
        "eos": np.array(2),
        "segments": i32([1, 1, 1, 2, 2, 2, 3, 4, 4, 5]),
        "earlier": i32([[0, 1, 1], [2, 2, 2], [3, 4, 4]]),
        "counts": i32([1, 5, 2]),
    }
    inputs = rng.integers(0, 5, 10), *tables(np.int64), i32([0, 6, 7, 10])
    inputs += tuple(x if name in has else None for name, x in optional.items())
    capacity = 2 * ("counts" in has)
    outputs = 4 if capacity else 2 + ("segments" in has)
    agree("VarlenNGramHashMapping", *inputs, reset_on_eos=1, state_update_capacity=capacity, outputs=outputs, **OPTIONS)


def test_a_vocabulary_cannot_be_empty():
    with refused("vocab_sizes must be positive"):
        ours("NGramHashMapping", i32([[1]]), i32([1, 3, 5, 7]), i32([0] * 6), **OPTIONS)
