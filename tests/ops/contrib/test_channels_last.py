"""Images whose channels come last."""

import numpy as np
import pytest

import refrt
from tests.ops.contrib.peer import agree, both, floats, levels, ours
from tests.ops.tensors import assert_close, f32, i32
from tests.support import node_model, run_op


def test_nhwc_conv_takes_its_filters_channels_last_too():
    x, w, b, window = floats(2, 4, 5, 6), floats(6, 2, 3, 2), floats(6), {"group": 2, "pads": [1, 0, 1, 1]}
    y = ours("NhwcConv", x.transpose(0, 2, 3, 1), w.transpose(0, 2, 3, 1), b, **window)
    assert_close(y.transpose(0, 3, 1, 2), run_op("Conv", x, w, b, **window))


@pytest.mark.parametrize("channels_last", [0, 1])
def test_qlinear_conv(channels_last):
    x, w = (levels(np.uint8, 1, 4, 4, 4), f32(0.02), levels(np.uint8)), levels(np.uint8, 6, 2, 3, 2)
    rest = w, f32(0.01), np.array(128, np.uint8), f32(0.1), np.array(100, np.uint8), i32(range(6))
    agree("QLinearConv", *x, *rest, group=2, pads=[1, 0, 1, 1], channels_last=channels_last)


def test_max_pool():
    agree("NhwcMaxPool", levels(np.int8, 1, 5, 6, 3), kernel_shape=[2, 3], strides=[2, 2], ceil_mode=1)


def test_a_fused_convolution_keeps_the_standard_filters():
    x, w, b, z = floats(2, 3, 5, 5), floats(4, 3, 2, 2), floats(4), floats(2, 4, 2, 2)
    options = {"strides": [2, 2], "activation": "LeakyRelu", "activation_params": [0.25]}
    _, (expected,) = both("FusedConv", x, w, b, z, **options)
    y = ours("NhwcFusedConv", np.moveaxis(x, 1, -1), w, b, np.moveaxis(z, 1, -1), **options)
    np.testing.assert_allclose(np.moveaxis(y, -1, 1), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "opset", "shapes", "attributes"),
    [
        ("Conv", 11, [(6, 2, 2, 2), (6,)], {"group": 2}),
        ("ConvTranspose", 11, [(4, 3, 2, 2)], {"strides": [2, 1]}),
        ("MaxPool", 12, [], {"kernel_shape": [2, 3]}),
        ("AveragePool", 19, [], {"kernel_shape": [2, 2], "dilations": [2, 1]}),
        ("GlobalAveragePool", 1, [], {}),
        ("InstanceNormalization", 6, [(4,), (4,)], {}),
        ("DepthToSpace", 13, [], {"blocksize": 2, "mode": "CRD"}),
        ("GridSample", 16, [(2, 3, 3, 2)], {}),
    ],
)
def test_the_twins_of_standard_operators(name, opset, shapes, attributes):
    x, others = floats(2, 4, 5, 6), [floats(*shape) for shape in shapes]
    _, (expected,) = both(name, x, *others, domain="", **attributes)
    inputs = [np.moveaxis(x, 1, -1), *others]
    model, feeds = node_model(name, inputs, domain="com.ms.internal.nhwc", opset=opset, **attributes)
    np.testing.assert_allclose(np.moveaxis(refrt.load(model).run(feeds)["y0"], -1, 1), expected, atol=1e-5)
