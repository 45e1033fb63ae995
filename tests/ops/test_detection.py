"""Region pooling and non-maximum suppression."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError
from tests.ops.tensors import f32, noise
from tests.support import run_op

RAMP = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)


def test_roi_align_shifts_by_half_a_pixel_from_opset_16():
    inputs = RAMP, f32([[1, 1, 2, 2]]), np.array([0])
    assert run_op("RoiAlign", *inputs, opset=10).item() == 7.5
    assert run_op("RoiAlign", *inputs, opset=16).item() == 5


def test_roi_align_of_no_regions_and_of_empty_ones():
    assert run_op("RoiAlign", RAMP, noise(0, 4), np.zeros(0, np.int64)).shape == (0, 1, 1, 1)
    assert run_op("RoiAlign", RAMP, f32([[2, 2, 2, 2]]), np.array([0])).item() == 0


def test_max_roi_pool_rounds_corners_and_zeroes_bins_outside():
    y = run_op("MaxRoiPool", RAMP, f32([[0, 5, 0, 12, 5]]), pooled_shape=[2, 2], spatial_scale=0.5)
    assert y.tolist() == [[[[7, 0], [15, 0]]]]


def kept_boxes(boxes, scores, *thresholds):
    inputs = f32([boxes]), f32([[scores]]), np.array(10), *map(f32, thresholds)
    return run_op("NonMaxSuppression", *inputs)[:, 2].tolist()


def test_a_score_at_the_threshold_stays():
    assert kept_boxes([[0, 0, 1, 1], [2, 2, 3, 3]], [0.5, 0.25], 0.5, 0.5) == [0]


def test_ties_go_to_the_first_box_and_empty_boxes_overlap_nothing():
    assert kept_boxes([[0, 0, 1, 1], [1, 1, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]], [1, 1, 1, 1]) == [0, 2, 3]


def test_bad_inputs():
    with pytest.raises(InvalidInputError, match="batch index -1 is out of range"):
        run_op("RoiAlign", RAMP, f32([[0, 0, 1, 1]]), np.array([-1]))
    with pytest.raises(InvalidInputError, match="must be finite"):
        run_op("MaxRoiPool", RAMP, f32([[0, 0, 0, np.inf, 1]]), pooled_shape=[1, 1])
    with pytest.raises(InvalidInputError, match="iou_threshold must lie in"):
        kept_boxes([[0, 0, 1, 1]], [1], 1.5)
