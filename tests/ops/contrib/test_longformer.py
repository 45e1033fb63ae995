"""LongformerAttention, against onnxruntime's Attention with the masks that it stands for."""

import numpy as np
import pytest

from tests.ops.contrib.peer import both, floats, ours
from tests.ops.tensors import assert_close, i32


@pytest.mark.parametrize("merged", [False, True])
def test_local_and_global_attention(merged):
    x, weights, biases, places = floats(2, 8, 4), floats(2, 4, 12), floats(2, 12), np.arange(8)
    shown, chosen = places < [[8], [6]], np.isin(places, [0, 5]) & [[True], [False]]
    local = ((abs(places[:, None] - places) <= 2) | chosen[:, None]) & shown[:, None]
    near, far = (
        both("Attention", x, w, b, i32(mask), num_heads=2)[1][0]
        for w, b, mask in zip(weights, biases, (local, shown), strict=True)
    )
    if not merged:
        weights = weights.reshape(2, 4, 3, 4).swapaxes(1, 2)
        biases = np.concatenate([biases[0], biases[1, 4:]]), biases[1, :4]
    mask = np.where(shown, 0, -1e4).astype(np.float32)
    y = ours(
        "LongformerAttention", x, weights[0], biases[0], mask, weights[1], biases[1], i32(chosen), num_heads=2, window=2
    )
    assert_close(y, np.where(chosen[..., None], far, near) * shown[..., None], 1e-4)
