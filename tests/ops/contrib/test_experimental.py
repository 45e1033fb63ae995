"""The operators that ONNX dropped in opset 10."""

import pytest

from tests.ops.contrib.peer import agree, floats
from tests.ops.tensors import i32, refused
from tests.support import run_op


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        *[(name, {"alpha": 2.0, "beta": 0.3}) for name in ("Affine", "ScaledTanh", "ParametricSoftplus")],
        ("ImageScaler", {"bias": [1.0, 2.0], "scale": 0.5}),
        ("Crop", {"border": [1, 2, 3, 1]}),
        ("Crop", {"border": [1, 2, 3, 1], "scale": [2, 4]}),
    ],
)
def test_images(name, attributes):
    agree(name, floats(1, 2, 5, 6), domain="", opset=8, **attributes)


def test_dynamic_slice():
    agree("DynamicSlice", floats(2, 5), i32([1]), i32([-1]), i32([1]), domain="", opset=9)


def test_a_crop_must_fit():
    with refused("does not fit the image"):
        run_op("Crop", floats(1, 1, 4, 4), border=[3, 0, 2, 0], opset=8)
