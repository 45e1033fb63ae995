"""Products of 8-bit matrices."""

import numpy as np
import pytest

import refrt
from refrt import eager
from tests.ops.contrib.peer import DOMAIN, agree, floats, levels, rng
from tests.ops.tensors import f32, i32
from tests.support import node_model


@pytest.mark.parametrize("columns", [(), (5,)])
def test_quantized_products(columns):
    a, b, zero = levels(np.uint8, 2, 3, 8), levels(np.uint8, 8, 5), np.array(120, np.uint8)
    scale, b_zero, bias = np.asarray(np.abs(floats(*columns)) / 100), levels(np.uint8, *columns), floats(5)
    agree("DynamicQuantizeMatMul", floats(2, 3, 8), b, scale, b_zero, bias)
    agree("DynamicQuantizeMatMul", floats(3, 8), b.view(np.int8) // 2, scale)
    agree("MatMulIntegerToFloat", a, b, f32(0.02), scale, zero, b_zero, bias)
    gemm = a[0], f32(0.02), zero, b.T.copy(), scale, b_zero, i32(rng.integers(-999, 999, 5))
    agree("QGemm", *gemm, transB=1, alpha=0.5)
    agree("QGemm", *gemm, f32(0.11), zero, transB=1)


def test_a_vector_times_a_batch_of_matrices_with_their_own_scales():
    agree("DynamicQuantizeMatMul", floats(8), levels(np.uint8, 2, 8, 5), floats(2, 1, 5), levels(np.uint8, 2, 1, 5))


@pytest.mark.parametrize(("requantized", "dtype"), [(False, np.float32), (True, np.uint8)])
def test_the_type_of_qgemm_is_known_before_it_runs(requantized, dtype):
    operand = levels(np.uint8, 2, 2), f32(0.5), levels(np.uint8)
    inputs = [*operand, *operand, *([None, *operand[1:]] if requantized else [])]
    model, feeds = node_model("QGemm", inputs, opset=1, domain=DOMAIN)
    session = refrt.load(model, providers=["reference"])
    assert session.outputs[0].dtype == session.run(feeds)["y0"].dtype == dtype
    assert eager.infer("QGemm", inputs, domain=DOMAIN).dtype == dtype
