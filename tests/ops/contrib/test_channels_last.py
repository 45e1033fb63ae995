"""Images whose channels come last."""

import numpy as np
import pytest

from tests.ops.contrib.peer import agree, floats, levels, ours
from tests.ops.tensors import assert_close, f32, i32
from tests.support import run_op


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
