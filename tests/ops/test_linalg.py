"""Matrix products and determinants."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError, InvalidModelError
from tests.ops.tensors import assert_close, f32, noise
from tests.support import run_op


@pytest.mark.parametrize(
    ("a", "b"), [((3,), (3,)), ((2, 4, 3), (3,)), ((3,), (2, 3, 5)), ((2, 1, 4, 3), (5, 3, 2)), ((2, 4, 0), (0, 3))]
)
def test_matmul_shapes(a, b):
    assert_close(run_op("MatMul", noise(*a), noise(*b)), noise(*a) @ noise(*b))


@pytest.mark.parametrize(("dtype", "largest"), [("int32", 100), ("int32", 2**20), ("int64", 2**27), ("uint64", 2**62)])
def test_integer_matmul_is_exact_and_wraps(dtype, largest):
    a, b = np.random.default_rng(0).integers(largest // 2, largest, (2, 64, 64)).astype(dtype)
    np.testing.assert_array_equal(run_op("MatMul", a, b), a @ b, strict=True)


def test_integer_gemm_is_exact_under_whole_factors():
    a, one = np.array([[2**60 + 1]]), np.array([[1]])
    assert run_op("Gemm", a, one, one, alpha=-3.0, beta=2.0).item() == -3 * (2**60 + 1) + 2


def test_gemm_ignores_c_at_beta_zero():
    assert run_op("Gemm", f32([[2]]), f32([[3]]), f32([np.nan]), beta=0.0).item() == 6


def test_old_gemm_broadcasts_only_on_request():
    a, b, c = noise(2, 3), noise(3, 4), noise(4)
    assert_close(run_op("Gemm", a, b, c, opset=6, broadcast=1), a @ b + c)
    with pytest.raises(InvalidInputError, match="without broadcast=1"):
        run_op("Gemm", a, b, c, opset=6)


def test_einsum_sums_an_ellipsis_that_the_output_lacks():
    assert_close(run_op("Einsum", noise(2, 3, 4), equation="...i -> i"), noise(2, 3, 4).sum((0, 1)))


def test_integer_einsum_is_exact():
    a = np.full((70, 70), 2**27 + 1)
    assert (run_op("Einsum", a, a, equation="ij,jk") == 70 * (2**27 + 1) ** 2).all()


def test_det_does_not_overflow_on_the_way():
    assert_close(run_op("Det", np.diag(f32([1e30, 1e30, 1e-30, 1e-30]))), 1.0)


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("MatMul", [noise(2, 3), noise(4, 2)], {}, "3 columns, but the second has 4 rows"),
        ("MatMul", [noise(2, 1, 1), noise(3, 1, 1)], {}, "do not broadcast"),
        ("Gemm", [noise(1, 3), noise(3, 2), noise(4, 2)], {}, "C has shape"),
        ("Gemm", [noise(2, 1, 3), noise(3, 2)], {"opset": 13}, "A must have shape"),
        ("GroupedMatMul", [noise(1, 2), noise(2, 2, 2), np.array([[-1]])], {}, "group_indices -1 is out of range"),
        ("Einsum", [noise(2), noise(3)], {"equation": "i,i"}, "has sizes 2 and 3"),
        ("Einsum", [noise(2)], {"equation": "ij"}, "does not fit rank 1"),
        ("Det", [noise(2, 3)], {}, "must be square"),
    ],
)
def test_bad_inputs(name, inputs, attributes, message):
    with pytest.raises(InvalidInputError, match=message):
        run_op(name, *inputs, **attributes)


@pytest.mark.parametrize("equation", ["i->j", "i->ii", "i,i", "1", "i->i->i"])
def test_bad_equations(equation):
    with pytest.raises(InvalidModelError):
        run_op("Einsum", noise(2), equation=equation)
