"""Biases for relative positions, against the formulas of the models that have them."""

import numpy as np
import pytest

from tests.ops.contrib.peer import floats, ours
from tests.ops.tensors import assert_close, i32, i64


@pytest.mark.parametrize(
    ("bidirectional", "firsts"),
    [
        (1, [*range(9), 12, 16, 23, 32, 46, 64, 91]),
        (0, [*range(17), 19, 21, 24, 27, 31, 35, 40, 46, 52, 59, 67, 77, 87, 99, 113]),
    ],
)
def test_the_buckets_of_t5(bidirectional, firsts):
    """`firsts` holds the least distance of each bucket."""
    table = np.arange(64, dtype=np.float32).reshape(32, 2)
    y = ours("RelativePositionBias", table, i64(200), i64(200), max_distance=128, is_bidirectional=bidirectional)
    buckets = np.searchsorted(firsts, np.arange(200), side="right") - 1
    assert y.shape == (1, 2, 200, 200)
    assert_close(y[0, :, :, 0], [buckets, buckets + 32])
    assert_close(y[0, 0, 0, 1:], (buckets[1:] + 16) * bidirectional)


def test_a_gated_bias():
    query, rest = floats(2, 3, 8), (floats(8), floats(1, 2, 3, 3), floats(4, 6), floats(6), floats(1, 2, 1, 1))
    shift, positions, weight, bias, eco = rest
    sums = ((query + shift).reshape(2, 3, 2, 4).swapaxes(1, 2) @ weight + bias).reshape(2, 2, 3, 2, 3).sum(-1)
    gates = 1 / (1 + np.exp(-sums))
    expected = (gates[..., :1] * (gates[..., 1:] * eco - 1) + 2) * positions
    assert_close(ours("GatedRelativePositionBias", query, *rest, num_heads=2), expected)
    tokens, offsets = ours("RemovePadding", query, i32([2, 3]), outputs=2)
    assert_close(ours("GatedRelativePositionBias", tokens, *rest, offsets, num_heads=2)[:, :, :2], expected[:, :, :2])
