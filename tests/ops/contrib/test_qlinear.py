"""The QLinear operators."""

import numpy as np
import pytest
from onnx import helper

from refrt.ops.kernel import Kernel
from tests.ops.contrib.peer import DOMAIN, agree, floats, levels, ours
from tests.ops.tensors import f32, refused
from tests.support import node_model, run_onnxruntime


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_qlinear_operators(dtype):
    middle = np.array(np.iinfo(dtype).min + 120, dtype)
    x, other = (levels(dtype, 2, 3, 9, 8), f32(0.031), middle), (levels(dtype, 3, 1, 8), f32(0.017), middle + dtype(9))
    out = f32(0.043), np.array(middle - dtype(20))
    other = tuple(map(np.asarray, other))
    agree("QLinearAdd", *x, *other, *out)
    agree("QLinearAdd", *x, *other, out[0])
    agree("QLinearMul", *x, *other, *out)
    agree("QLinearWhere", floats(9, 1) > 0, *x, *other, *out)
    agree("QLinearSigmoid", *x, *out)
    agree("QLinearLeakyRelu", *x, *out, alpha=0.3)
    agree("QLinearConcat", *out, *x, x[0], *other[1:], axis=-2)
    probability = f32(1 / 256), np.array(np.iinfo(dtype).min, dtype)
    for opset in (11, 13):
        model, feeds = node_model("QLinearSoftmax", [*x, *probability], opset=1, domain=DOMAIN, axis=2)
        model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
        (y,) = Kernel(DOMAIN, "QLinearSoftmax", 1, {"opset": opset, "axis": 2})(*x, *probability)
        assert np.abs(y.astype(int) - run_onnxruntime(model, feeds)[0]).max() <= 1
    for last in (0, 1):
        agree("QLinearGlobalAveragePool", *x, *out, channels_last=last)
        window = {"kernel_shape": (3, 2), "strides": (2, 2), "pads": (1, 0, 1, 0), "count_include_pad": last}
        agree("QLinearAveragePool", *x, *out, channels_last=last, **window)


def test_operands_that_do_not_fit_are_named():
    with refused("X must be int8 or uint8"):
        ours("QLinearSigmoid", floats(2), f32(1), None, f32(1))
    with refused("do not broadcast"):
        ours("QLinearAdd", levels(np.uint8, 2), f32(1), None, levels(np.uint8, 3), f32(1), None, f32(1))
