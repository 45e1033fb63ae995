"""Pooling."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError, InvalidModelError
from tests.ops.tensors import assert_close, noise, signal
from tests.support import run_op


@pytest.mark.parametrize("kernel", [1, 3, 40])
def test_short_and_long_kernels(kernel):
    x = noise(2, 2, 50, 4)
    windows = np.lib.stride_tricks.sliding_window_view(x, (kernel, 2), (2, 3))[:, :, ::3]
    attributes = {"kernel_shape": [kernel, 2], "strides": [3, 1]}
    assert_close(run_op("MaxPool", x, **attributes), windows.max((4, 5)))
    assert_close(run_op("AveragePool", x, **attributes), windows.mean((4, 5)))
    assert_close(run_op("LpPool", x, p=3, **attributes), (abs(windows) ** 3).sum((4, 5)) ** (1 / 3))


@pytest.mark.parametrize("x", [signal(-np.inf, -np.inf), np.full((1, 1, 2), -128, np.int8)])
def test_a_pad_never_wins(x):
    y, indices = run_op("MaxPool", x, kernel_shape=[2], pads=[1, 1], outputs=2)
    assert (y == x.min()).all()
    assert indices.tolist() == [[[0, 0, 1]]]


def test_nan_is_the_maximum():
    y, indices = run_op("MaxPool", signal(1, np.nan, 3, 2), kernel_shape=[2], outputs=2)
    assert_close(y, signal(np.nan, np.nan, 3))
    assert indices.tolist() == [[[1, 1, 2]]]


def test_unpool_inverts_pool_across_channels_at_odd_sizes():
    x, attributes = abs(noise(2, 3, 5, 5)), {"kernel_shape": [2, 2], "strides": [2, 2]}
    y, indices = run_op("MaxPool", x, outputs=2, **attributes)
    restored = run_op("MaxUnpool", y, indices, np.array(x.shape), **attributes)
    assert np.count_nonzero(restored) == y.size
    assert_close(restored[restored > 0], x[restored > 0])


def test_overhang_never_counts():
    x, attributes = signal(1, 2, 3, 4, 5, 6), {"kernel_shape": [3], "strides": [2], "ceil_mode": 1}
    assert_close(run_op("AveragePool", x, count_include_pad=1, pads=[1, 1], **attributes), signal(1, 3, 5, 3))
    assert_close(run_op("AveragePool", x, count_include_pad=1, dilations=[2], **attributes), signal(3, 4))
    assert_close(run_op("AveragePool", x, dilations=[2], **attributes), signal(3, 4))


def test_lp_pool_takes_a_fractional_p_in_opset_1():
    assert_close(run_op("LpPool", signal(4, -9), kernel_shape=[2], p=0.5, opset=1), signal(25))
    assert_close(run_op("GlobalLpPool", signal(4, -9), p=0.5, opset=1), signal(25))


def test_lp_pool_does_not_overflow_on_the_way():
    assert_close(run_op("GlobalLpPool", signal(3e30, 4e30)), signal(5e30))


def test_bad_inputs():
    with pytest.raises(InvalidInputError, match="index 4 is out of range"):
        run_op("MaxUnpool", signal(1, 2), np.array([[[0, 4]]]), kernel_shape=[2], strides=[2])
    with pytest.raises(InvalidInputError, match="does not fit an input with 1 spatial axes"):
        run_op("MaxPool", signal(1, 2), kernel_shape=[1, 1])
    with pytest.raises(InvalidModelError, match="kernel_shape"):
        run_op("LpPool", signal(1, 2), opset=1)


def test_the_global_average_of_a_transposed_image_does_not_drift():
    x = np.full((1, 512, 512, 2), 0.1, np.float32).transpose(0, 3, 1, 2)
    assert (run_op("GlobalAveragePool", x) == np.float32(0.1)).all()
