"""Products with weights that are quantized in blocks."""

import numpy as np
import pytest

from refrt.errors import UnsupportedError
from refrt.ops.contrib import blockwise
from tests.ops.contrib.peer import agree, floats, levels, ours, rng
from tests.ops.tensors import assert_close, i32


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", ["default", "packed"])
@pytest.mark.parametrize("depth", [64, 40])
def test_matmul_nbits(bits, zeros, depth):
    blocks = -(-depth // 16)
    zero_points = levels(np.uint8, 5, -(-blocks * bits // 8)) if zeros == "packed" else None
    inputs = floats(2, 3, depth), levels(np.uint8, 5, blocks, 2 * bits), floats(5, blocks) / 2**bits, zero_points
    agree("MatMulNBits", *inputs, None, floats(5), K=depth, N=5, bits=bits, block_size=16, constant=(1, 2, 3))


def test_matmul_nbits_in_older_forms():
    a, b, scales, sizes = floats(3, 48), levels(np.uint8, 5, 3, 8), floats(15) / 8, {"K": 48, "N": 5, "block_size": 16}
    agree("MatMulNBits", a, b, scales, floats(15) + 8, **sizes)
    agree("MatMulNBits", a, b, scales, levels(np.uint8, 10), **sizes)
    agree("MatMulNBits", a, b, scales, None, i32(rng.integers(0, 3, 48)), **sizes)
    assert not ours("MatMulNBits", a, b[:0], scales[:0], **sizes).any()
    with pytest.raises(UnsupportedError, match="weight_prepacked"):
        ours("MatMulNBits", a, b, scales, weight_prepacked=1, **sizes)


def test_matmul_nbits_in_several_panels():
    inputs = floats(2, 1024), levels(np.uint8, 600, 8, 64), floats(600, 8) / 100
    agree("MatMulNBits", *inputs, K=1024, N=600, block_size=128)


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize("panel", [1, 1 << 19])
def test_bnb4_blocks_and_bytes_run_across_rows(quant_type, panel, monkeypatch):
    monkeypatch.setattr(blockwise, "_PANEL", panel)
    inputs = np.eye(33, dtype=np.float32), levels(np.uint8, 83), floats(11)
    agree("MatMulBnb4", *inputs, K=33, N=5, block_size=16, quant_type=quant_type, tolerance=2e-7)


def test_bnb4_without_its_transposition():
    weights, sizes = (levels(np.uint8, 40), floats(5)), {"K": 16, "N": 5, "block_size": 16, "quant_type": 1}
    matrix = ours("MatMulBnb4", np.eye(16, dtype=np.float32), *weights, **sizes)
    assert_close(ours("MatMulBnb4", np.eye(5, dtype=np.float32), *weights, transB=0, **sizes), matrix.T)


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize("depth", [64, 40])
def test_blocks_that_hold_their_own_scales(kind, depth):
    parts = floats(10, 1).view(np.uint8), levels(np.uint8, 10, kind) % 16, levels(np.uint8, 10, 16)
    inputs = floats(2, 3, depth), np.concatenate(parts, axis=1).ravel(), np.array([depth, 5])
    try:
        agree("MatMulFpQ4", *inputs, blk_quant_type=kind, tolerance=1e-4)
    except Exception as error:
        if "not yet supported on this hardware" not in str(error):
            raise
        pytest.skip("onnxruntime's kernel needs AVX-512")
