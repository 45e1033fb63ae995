"""Fused products with quantized weights, against onnxruntime's results for their parts."""

import numpy as np
import pytest

from tests.ops.contrib.peer import both, floats, levels, ours
from tests.ops.tensors import assert_close
from tests.support import run_op


def layer(width, depth=32, bits=4):
    return (
        levels(np.uint8, width, -(-depth // 16), 2 * bits),
        floats(width, -(-depth // 16)) / 2 ** (bits + 1),
        floats(width),
    )


def product(x, b, scales, bias=None):
    sizes = {"K": x.shape[-1], "N": len(b), "bits": b.shape[2] // 2, "block_size": 16}
    return both("MatMulNBits", x, b, scales, None, None, bias, **sizes)[1][0]


@pytest.mark.parametrize("before", ["nothing", "norm", "skip"])
def test_the_first_half_of_a_feed_forward_layer(before):
    a, gate, up = floats(2, 3, 32), layer(5), layer(5)
    skip, scale = floats(2, 3, 32) if before == "skip" else None, None if before == "nothing" else floats(32)
    y, total = ours(
        "MatMulNBitsMlp", a, skip, scale, *gate, *up, outputs=2, K=32, N=5, block_size=16, activation="silu"
    )
    assert_close(total, a if skip is None else a + skip)
    x = total if scale is None else run_op("RMSNormalization", total, scale)
    assert_close(y, run_op("Swish", product(x, *gate)) * product(x, *up), 1e-4)


def test_queries_keys_and_values():
    (a, skip), scale, layers = floats(2, 1, 3, 32), floats(32), (layer(6), layer(2), layer(2))
    options = {"K": 32, "Nq": 6, "Nkv": 2, "block_size": 16, "epsilon": 0.5}
    *projections, total = ours("MatMulNBitsQkv", a, skip, scale, *sum(layers, ()), outputs=4, **options)
    assert_close(total, a + skip)
    for y, parameters in zip(projections, layers, strict=True):
        assert_close(y, product(run_op("RMSNormalization", total, scale, epsilon=0.5), *parameters), 1e-4)


def test_an_adapter_and_an_empty_one():
    x, base, down, up = floats(3, 32), layer(5)[:2], layer(3, bits=8)[:2], layer(5, 3, 8)[:2]
    options = {"K": 32, "N": 5, "block_size": 16, "lora_block_size": 16}
    y = ours("MatMulNBitsQLoRA", x, *base, *down, *up, **options)
    assert_close(y, product(x, *base) + product(product(x, *down), *up), 1e-4)
    y = ours("MatMulNBitsQLoRA", x, *base, down[0][:0], down[1], up[0][:, :0], up[1], **options)
    assert_close(y, product(x, *base), 1e-4)
