"""Batches without padding. onnxruntime has no CPU kernels for these, but runs each entry alone."""

import numpy as np
import pytest

from tests.ops.contrib.peer import both, floats, ours
from tests.ops.tensors import assert_close, i32, refused

COUNTS = i32([1, 2, 4])


def test_padding_is_removed_and_restored():
    x = floats(3, 4, 2)
    tokens, offsets, bounds, longest = ours("RemovePadding", x, COUNTS, outputs=4)
    assert offsets.reshape(-1).tolist() == [0, 4, 5, 8, 9, 10, 11, 1, 2, 3, 6, 7]  # The schema's example.
    assert (bounds.tolist(), longest.tolist()) == ([0, 1, 3, 7], [4])
    assert_close(ours("RestorePadding", tokens, offsets), x * (np.arange(4) < COUNTS[:, None])[..., None])
    with refused("sequence_token_count"):
        ours("RemovePadding", x, COUNTS + 1)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("form", ["projecting", "separate", "packed"])
def test_each_entry_attends_as_if_alone(form, biased):
    x, offsets, bounds = ours("RemovePadding", floats(3, 4, 8), COUNTS, outputs=3)
    weights, bias, extra = floats(8, 24), floats(24), floats(3, 2, 4, 4) if biased else None
    name, inputs = {
        "projecting": ("PackedAttention", (x, weights)),
        "separate": ("PackedMultiHeadAttention", np.hsplit(x @ weights, 3)),
        "packed": ("PackedMultiHeadAttention", ((x @ weights).reshape(7, 3, 2, 4).swapaxes(1, 2), None, None)),
    }[form]
    y = ours(name, *inputs, bias, offsets, bounds, extra, num_heads=2, scale=0.3)
    for b, count in enumerate(COUNTS):
        span, own = slice(*bounds[b : b + 2]), extra[b : b + 1, :, :count, :count] if biased else None
        _, (expected,) = both("Attention", x[None, span], weights, bias, None, None, own, num_heads=2, scale=0.3)
        assert_close(y[span], expected[0], 1e-4)
