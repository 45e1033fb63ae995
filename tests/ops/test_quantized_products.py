"""Quantized matrix products and convolutions."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError
from refrt.values import dtypes
from tests.ops.tensors import f32
from tests.support import run_op


@pytest.mark.parametrize("depth", [258, 259, 40001])
def test_the_largest_sums_are_exact_and_wrap_at_32_bits(depth):
    a, expected = np.full((1, depth), 255, np.uint8), np.int64(depth * 255 * 255).astype(np.int32)
    assert run_op("MatMulInteger", a, a.T).item() == expected
    assert run_op("ConvInteger", a[None], a[None]).item() == expected


def test_zero_points_by_row_and_by_column():
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 3, 3)).astype(np.int8)
    rows, columns = np.int8([-128, 0, 127]), np.int8([5, -7, 100])
    expected = (a.astype(int) - rows[:, None]) @ (b.astype(int) - columns)
    np.testing.assert_array_equal(run_op("MatMulInteger", a, b, rows, columns), expected)


def test_pads_hold_the_zero_point():
    x, w = np.uint8([[[12]]]), np.uint8([[[3, 4]], [[3, 4]]])
    y = run_op("ConvInteger", x, w, np.array(10, np.uint8), np.uint8([0, 1]), pads=[1, 1])
    assert y.tolist() == [[[8, 6], [6, 4]]]


def test_requantization_rounds_to_even_before_the_zero_point_and_saturates():
    one, zero = f32(1), np.array(0, np.int8)
    a, b = np.int8([1]), np.int8([[1, 3, 5, 127]])
    y = run_op("QLinearMatMul", a, one, zero, b, f32([1, 1, 1, 9]), zero, f32(2), np.array(1, np.int8))
    np.testing.assert_array_equal(y, np.int8([1, 3, 3, 127]), strict=True)


def test_float8_saturates():
    float8 = dtypes.from_schema_name("float8e4m3fn")
    a, zero, one = np.array([[1.5], [448]], float8), np.zeros((), float8), f32(1)
    y = run_op("QLinearMatMul", a, one, zero, np.array([[2]], float8), one, zero, one, zero)
    assert (y.dtype, y.astype(float).tolist()) == (float8, [[3], [448]])


def test_zero_point_of_the_wrong_length():
    a = np.ones((2, 3), np.uint8)
    with pytest.raises(InvalidInputError, match="a_zero_point has shape"):
        run_op("MatMulInteger", a, a.T, a[0])
