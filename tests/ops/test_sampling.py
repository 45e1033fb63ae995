"""GridSample, AffineGrid and DeformConv."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError
from tests.ops.tensors import assert_close, f32, noise, signal
from tests.support import run_op


@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_the_identity_grid_gives_the_volume_back(mode, align_corners):
    x = noise(1, 2, 3, 4, 5)
    grid = run_op("AffineGrid", f32([np.eye(3, 4)]), np.array(x.shape), align_corners=align_corners)
    assert_close(run_op("GridSample", x, grid, mode=mode, align_corners=align_corners), x)


@pytest.mark.parametrize(("padding", "expected"), [("zeros", (0, 0, np.nan)), ("border", (1, 2, np.nan))])
def test_coordinates_that_are_not_finite(padding, expected):
    grid = f32([[[-np.inf], [1e30], [np.nan]]])
    assert_close(run_op("GridSample", signal(1, 2), grid, padding_mode=padding), signal(*expected))


def test_nearest_only_moves_data():
    grid = f32([[[1], [9]]])
    assert run_op("GridSample", np.array([[[2**62 + 1]]]), grid / 2, mode="nearest").tolist() == [[[2**62 + 1, 0]]]
    assert run_op("GridSample", np.array([[["a"]]], object), grid / 2, mode="nearest").tolist() == [[["a", ""]]]


@pytest.mark.parametrize("rank", [1, 3])
def test_deform_conv_without_offsets_is_conv(rank):
    x, w = noise(2, 4, *[5] * rank), noise(6, 2, *[2] * rank)
    attributes = {"group": 2, "strides": [2] * rank, "pads": [1, 0] * rank, "dilations": [2] * rank}
    expected = run_op("Conv", x, w, **attributes)
    offset = np.zeros((2, 4 * 2**rank * rank, *expected.shape[2:]), np.float32)
    assert_close(run_op("DeformConv", x, w, offset, offset_group=4, **attributes), expected)


def test_bad_inputs():
    with pytest.raises(InvalidInputError, match="grid must have shape"):
        run_op("GridSample", noise(2, 1, 3, 3), noise(1, 2, 2, 2))
    with pytest.raises(InvalidInputError, match="offset must have shape"):
        run_op("DeformConv", noise(1, 1, 3, 3), noise(1, 1, 2, 2), noise(1, 8, 1, 1))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("padding", ["border", "reflection"])
def test_large_integers_keep_their_last_digits(mode, padding):
    x, base = np.array([[[[301, 110, 523], [217, 419, 137]]]]), 2**62
    grid = np.random.default_rng(0).uniform(-1.5, 1.5, (1, 3, 4, 2)).astype(np.float32)
    y = run_op("GridSample", x + base, grid, mode=mode, padding_mode=padding)
    assert abs(y - base - run_op("GridSample", x * 1.0, grid, mode=mode, padding_mode=padding)).max() <= 0.5 + 1e-9


def test_large_integers_fade_to_zero_outside():
    grid = np.array([[[-1], [0], [5]]], np.float32)
    assert run_op("GridSample", np.array([[[2**62 + 2]]]), grid).tolist() == [[[2**61 + 1, 2**62 + 2, 0]]]
