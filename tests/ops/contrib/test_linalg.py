"""Inverses and distances."""

import numpy as np
import pytest
from onnx import TensorProto, helper

import refrt
from tests.ops.contrib.peer import DOMAIN, agree, floats, levels, ours
from tests.ops.tensors import assert_close, refused
from tests.support import node_model


def test_inverse():
    agree("Inverse", floats(2, 3, 3) + 3 * np.eye(3, dtype=np.float32))
    with refused("singular"):
        ours("Inverse", np.ones((2, 2), np.float32))


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(metric):
    agree("CDist", floats(3, 4), floats(2, 4), metric=metric)


@pytest.mark.parametrize(("left", "right"), [((3, 40), (40, 5)), ((2, 1, 3, 4), (3, 4, 2))])
def test_products_of_int16_wrap_at_32_bits(left, right):
    agree("MatMulInteger16", levels(np.int16, *left), levels(np.int16, *right))


@pytest.mark.parametrize("attributes", [{}, {"transA": 1, "alpha": 0.5}, {"transB": 1}])
def test_a_sparse_product(attributes):
    onnxruntime = pytest.importorskip("onnxruntime")
    a, b = np.triu(floats(3, 3)), floats(3, 3)
    model, _ = node_model("SparseToDenseMatMul", [a, b], domain=DOMAIN, opset=1, **attributes)
    model.graph.input[0].CopyFrom(helper.make_sparse_tensor_value_info("x0", TensorProto.FLOAT, a.shape))
    values, places = a[a != 0], np.argwhere(a).copy()
    sparse = onnxruntime.SparseTensor.sparse_coo_from_numpy(
        a.shape, values, places, onnxruntime.OrtDevice.make("cpu", 0)
    )
    feeds = {
        "x0": onnxruntime.OrtValue.ort_value_from_sparse_tensor(sparse),
        "x1": onnxruntime.OrtValue.ortvalue_from_numpy(b),
    }
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run_with_ort_values(None, feeds)
    assert_close(refrt.load(model).run({"x0": a, "x1": b})["y0"], expected.numpy())
