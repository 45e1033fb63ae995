"""The operators that ONNX dropped in opset 10."""

import numpy as np
import pytest

from tests.ops.contrib.peer import agree, floats
from tests.ops.tensors import assert_exact, f32, i32, i64, refused
from tests.support import run_op


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        *[(name, {"alpha": 2.0, "beta": 0.3}) for name in ("Affine", "ScaledTanh", "ParametricSoftplus")],
        ("ImageScaler", {"bias": [1.0, 2.0], "scale": 0.5}),
        ("Scale", {"scale": 0.3}),
        ("ThresholdedRelu", {"alpha": 0.3}),
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", {"across_channels": 1}),
        ("MeanVarianceNormalization", {"normalize_variance": 0}),
        ("Crop", {"border": [1, 2, 3, 1]}),
        ("Crop", {"border": [1, 2, 3, 1], "scale": [2, 4]}),
    ],
)
def test_images(name, attributes):
    agree(name, floats(3, 2, 5, 6), domain="", opset=8, **attributes)


def test_dynamic_slice():
    agree("DynamicSlice", floats(2, 5), i32([1]), i32([-1]), i32([1]), domain="", opset=9)


def test_a_crop_must_fit():
    with refused("does not fit the image"):
        run_op("Crop", floats(1, 1, 4, 4), border=[3, 0, 2, 0], opset=8)


def test_fills():
    """onnxruntime has no kernels for these."""
    assert_exact(run_op("ConstantFill", shape=[2], value=1.5, opset=8), f32([1.5, 1.5]))
    assert_exact(run_op("ConstantFill", i64([1, 2]), input_as_shape=1, dtype=7, value=3.0, opset=8), i64([[3, 3]]))
    assert_exact(run_op("ConstantFill", floats(2), extra_shape=[3], opset=8), np.zeros((2, 3), np.float32))
    assert_exact(run_op("GivenTensorFill", shape=[2, 1], values=[1.0, 2.0], opset=8), f32([[1], [2]]))
    with refused("do not fill"):
        run_op("GivenTensorFill", shape=[3], values=[1.0], opset=8)
