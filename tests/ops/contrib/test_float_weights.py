"""Products with weights of float4 and float8, against their schemas' formulas."""

import numpy as np
import pytest

from refrt.ops.contrib.caches import FLOAT8
from tests.ops.contrib.peer import FLOAT4_VALUES, floats, levels, ours
from tests.ops.tensors import assert_close, f32, refused


def test_float4_weights():
    a, b, scales, bias = floats(2, 3, 40), levels(np.uint8, 5, 20), floats(5, 3).astype(FLOAT8), floats(5)
    codes = np.stack([b % 16, b // 16], axis=2).reshape(5, 40)
    weights = FLOAT4_VALUES[codes] * scales.astype(np.float32).repeat(16, 1)[:, :40] / 4
    y = ours("MatMulBlockQuantizedFp4Weight", a, b, scales.view(np.uint8), f32(0.25), f32(9), bias)
    assert_close(y, a @ weights.T + bias)
    with refused("the scales must have shape"):
        ours("MatMulBlockQuantizedFp4Weight", a, b, scales.view(np.uint8), f32(1), block_size=8)


@pytest.mark.parametrize("a_scale", [None, f32(1 / 256)])
def test_float8_weights(a_scale):
    a, b, scales = floats(3, 10).astype(np.float16), floats(5, 10).astype(FLOAT8), floats(5, 3)
    seen = a.astype(np.float32)
    if a_scale is not None:
        seen = (seen / a_scale).clip(-448, 448).astype(FLOAT8).astype(np.float32) * a_scale
    y = ours("MatMulBlockQuantizedFp8Weight", a, b, scales, a_scale, block_size=4)
    assert y.dtype == np.float16
    assert_close(y, seen @ (b.astype(np.float32) * scales.repeat(4, 1)[:, :10]).T, 1e-3)
