"""Resize and Upsample."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError, LimitError
from refrt.ops.resize import TRANSFORMATIONS
from tests.ops.tensors import assert_close, f32
from tests.support import run_op


def scaled(x, scale, **attributes):
    return run_op("Resize", x, f32([]), f32([scale]), **attributes)


def test_opset_10_has_no_half_pixel_shift():
    assert_close(run_op("Resize", f32([0, 4]), f32([2]), mode="linear", opset=10), [0, 2, 4, 4])
    assert_close(scaled(f32([0, 4]), 2, mode="linear", opset=11), [0, 1, 3, 4])


def test_opset_10_rounds_up_when_it_shrinks():
    assert_close(run_op("Resize", f32([1, 2, 3, 4]), f32([0.6]), opset=10), [1, 3])


def test_every_upsample():
    x, expected = f32([[[[0, 4]]]]), [[[[0, 2, 4, 4]]]]
    assert_close(run_op("Upsample", x, height_scale=1.0, width_scale=2.0, mode="bilinear", opset=1), expected)
    assert_close(run_op("Upsample", x, scales=[1.0, 1.0, 1.0, 2.0], mode="linear", opset=7), expected)
    assert_close(run_op("Upsample", x, f32([1, 1, 1, 2]), mode="linear", opset=9), expected)


def test_tf_half_pixel_for_nn():
    attributes = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    assert_close(scaled(f32([0, 1, 2, 3]), 0.5, opset=11, **attributes), [1, 3])


def test_scales_mean_their_decimal_value():
    x = np.arange(10)
    assert len(scaled(x, 0.7)) == 7
    assert scaled(x, 1.2, coordinate_transformation_mode="asymmetric", nearest_mode="floor")[6] == 5


def test_integers_round_and_saturate():
    assert scaled(np.uint8([0, 3]), 2, mode="linear").tolist() == [0, 1, 2, 3]
    assert scaled(np.uint8([0, 0, 255, 255]), 2, mode="cubic").tolist() == [0, 0, 0, 58, 197, 255, 255, 255]


@pytest.mark.parametrize("x", [np.array(["a", "b"], object), np.array([2**62 + 1, 3]), np.array([1j, 2])])
def test_nearest_only_moves_data(x):
    np.testing.assert_array_equal(scaled(x, 2), x.repeat(2), strict=True)


def test_crop_by_scales_sizes_the_output_from_the_region():
    attributes = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    y = run_op("Resize", f32([0, 1, 2, 3]), f32([1, 1.5]), f32([1]), **attributes)
    assert_close(y, [3, 9])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([], "either scales or sizes"),
        ([None, f32([2]), np.array([4])], "not both"),
        ([None, f32([2, 2])], r"scales must have shape \[1\]"),
        ([None, f32([np.nan])], "positive and finite"),
        ([None, None, np.array([-1])], "at least 0"),
    ],
)
def test_bad_inputs(inputs, message):
    with pytest.raises(InvalidInputError, match=message):
        run_op("Resize", f32([1, 2]), *inputs)


def test_huge_output_is_refused():
    with pytest.raises(LimitError):
        scaled(f32([1, 2]), 1e30)


@pytest.mark.parametrize(("dtype", "base"), [(np.int64, 2**62), (np.int64, -(2**62)), (np.uint64, 2**64 - 1000)])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_large_integers_keep_their_last_digits(dtype, base, mode, transformation):
    x = np.array([[301, 110, 523], [217, 419, 137]], dtype)
    options = {"mode": mode, "coordinate_transformation_mode": transformation, "antialias": 1, "exclude_outside": 1}
    rest = f32([0, 0.25, 1, 1]), None, np.array([5, 2])
    y = run_op("Resize", x + dtype(base), *rest, **options)
    assert y.dtype == dtype
    assert abs((y - dtype(base)) - run_op("Resize", x.astype(np.float64), *rest, **options)).max() <= 0.5 + 1e-9


def test_thirds_of_large_integers_are_exact():
    third, options = 2**61 + 1, {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    y = run_op("Resize", np.array([0, 3 * third]), None, None, np.array([4]), **options)
    assert y.tolist() == [0, third, 2 * third, 3 * third]
    peak = run_op("Resize", np.array([0, 2**63 - 1, 2**63 - 1, 0]), None, None, np.array([8]), mode="cubic")
    assert peak.max() == 2**63 - 1
