"""The operators on images that TensorFlow's converters write."""

import numpy as np
import pytest

from tests.ops.contrib.peer import agree, floats, ours, rng
from tests.ops.tensors import f32, i32, i64, refused


@pytest.mark.parametrize(
    "attributes", [{}, {"strides": [2, 3], "output_padding": [1, 0]}, {"group": 2, "dilations": [2, 1]}]
)
def test_transposed_convolution_with_pads_as_an_input(attributes):
    bias = floats(3 * attributes.get("group", 1))
    agree("ConvTransposeWithDynamicPads", floats(2, 4, 5, 4), floats(4, 3, 3, 3), i64([0, 1, 2, 1]), bias, **attributes)


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [[3, 4], [1, 5], [1, 1]])
def test_crop_and_resize(mode, size):
    boxes = f32([[0, 0, 1, 1], [1, 0.75, 0.25, 0], *rng.uniform(-0.2, 1.2, (6, 4))])
    images = i32(rng.integers(0, 2, 8))
    agree("CropAndResize", floats(2, 3, 6, 7), boxes, images, i32(size), mode=mode, extrapolation_value=9.0)


def test_a_crop_must_name_an_image():
    with refused("the batch index 1 is out of range"):
        ours("CropAndResize", floats(1, 1, 2, 2), f32([[0, 0, 1, 1]]), i32([1]), i32([2, 2]))


@pytest.mark.parametrize("attributes", [{}, {"strides": [2, 2], "pads": [1, 1, 0, 0]}, {"auto_pad": "SAME_UPPER"}])
def test_pooling_with_a_mask_over_padding(attributes):
    mask = i32(np.arange(6) < [[5], [4], [2], [0]])[None, None]
    agree("MaxpoolWithMask", floats(2, 3, 4, 6), mask, kernel_shape=[2, 3], **attributes)


def test_a_mask_hides_only_its_own_elements():
    y = ours("MaxpoolWithMask", f32([[[1, 9, 3]], [[4, 5, 9]]]), i32([[[1, 0, 1]], [[1, 1, 0]]]), kernel_shape=[3])
    assert y.ravel().tolist() == [3, 5]
