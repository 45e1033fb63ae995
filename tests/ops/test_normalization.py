"""Normalization."""

import numpy as np
import pytest

from refrt.errors import InvalidInputError, InvalidModelError
from tests.ops.tensors import assert_close, f32, noise
from tests.support import run_op


def standardized(x, axes, epsilon=1e-5):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def neutral(*shape):
    """A scale, bias, mean and variance that change nothing."""
    return [np.full(shape, value, np.float32) for value in (1, 0, 0, 1)]


@pytest.mark.parametrize("opset", [6, 7, 9])
def test_old_batch_normalization_trains_when_it_has_five_outputs(opset):
    x = noise(4, 2, 3)
    assert_close(run_op("BatchNormalization", x, *neutral(2), epsilon=0.0, opset=opset), x)
    y, *statistics = run_op("BatchNormalization", x, *neutral(2), momentum=0.75, opset=opset, outputs=5)
    mean, var = x.mean((0, 2)), x.var((0, 2))
    assert_close(y, standardized(x, (0, 2)))
    assert_close(np.stack(statistics), [mean / 4, 0.75 + var / 4, mean, var])


def test_batch_normalization_per_activation():
    x = noise(4, 2, 3)
    y, *_, saved_var = run_op("BatchNormalization", x, *neutral(2, 3), spatial=0, opset=7, outputs=5)
    assert_close(y, standardized(x, 0))
    assert_close(saved_var, x.var(0))


def test_batch_normalization_of_a_vector():
    assert_close(run_op("BatchNormalization", f32([1, 3]), *f32([[2], [1], [1], [4]]), epsilon=0.0), [1, 3])


@pytest.mark.parametrize(("attributes", "outputs"), [({}, 3), ({"opset": 6, "is_test": 1}, 5)])
def test_statistics_need_training_mode(attributes, outputs):
    with pytest.raises(InvalidModelError, match="outside training mode"):
        run_op("BatchNormalization", noise(2, 2), *neutral(2), outputs=outputs, **attributes)


def test_group_normalization_scales_groups_before_opset_21():
    x, scale, bias = noise(2, 4, 3), f32([2, 3]), f32([0, 1])
    old = run_op("GroupNormalization", x, scale, bias, num_groups=2, opset=18)
    assert_close(old, run_op("GroupNormalization", x, scale.repeat(2), bias.repeat(2), num_groups=2))


def test_a_large_mean_does_not_swamp_the_variance():
    x = f32([[10000, 10001, 10002]])
    assert_close(run_op("LayerNormalization", x, f32([1])), standardized(x, 1))
    assert_close(run_op("MeanVarianceNormalization", x, axes=[1], opset=13), standardized(x, 1, 0))


def test_stash_type_never_narrows_float64():
    x, scale = noise(2, 8, dtype=np.float64), np.ones(8)
    y, mean, _ = run_op("LayerNormalization", x, scale, epsilon=0.0, outputs=3)
    assert_close(y, standardized(x, 1, 0), 1e-14)
    assert mean.dtype == np.float32
    assert_close(run_op("RMSNormalization", x, scale, epsilon=0.0), x / np.sqrt((x * x).mean(1))[:, None], 1e-14)


def test_stash_type_bfloat16_rounds_float32():
    y, mean, _ = run_op("LayerNormalization", noise(2, 8), f32([1]), stash_type=16, outputs=3)
    assert mean.dtype.name == "bfloat16"
    np.testing.assert_array_equal(y, y.astype(mean.dtype).astype(np.float32))


def test_lp_normalization_of_zero_tiny_and_huge_rows():
    x = f32([[0, 0], [3e-30, 4e-30], [3e30, -4e30]])
    assert_close(run_op("LpNormalization", x), [[0, 0], [0.6, 0.8], [0.6, -0.8]])


def test_even_lrn_window_leans_forward():
    assert_close(run_op("LRN", f32([[1, 2, 3]]), size=2, alpha=2.0, beta=1.0, bias=0.0), [[1 / 5, 2 / 13, 3 / 9]])


@pytest.mark.parametrize(
    ("name", "inputs", "attributes", "message"),
    [
        ("BatchNormalization", [noise(2, 3), *neutral(1)], {}, r"scale must have shape \[3\]"),
        ("LayerNormalization", [noise(1, 3), noise(2, 3)], {}, "does not broadcast"),
        ("LayerNormalization", [noise(1, 3), noise(3)], {"axis": 2}, "axis 2 is out of range"),
        ("GroupNormalization", [noise(1, 3, 2), noise(3), noise(3)], {"num_groups": 2}, "do not divide"),
    ],
)
def test_bad_inputs(name, inputs, attributes, message):
    with pytest.raises(InvalidInputError, match=message):
        run_op(name, *inputs, **attributes)
