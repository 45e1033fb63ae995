"""Activations far from zero, and the meanings that they had in old opsets."""

import math

import numpy as np
import pytest

from tests.ops.tensors import assert_exact, f32, i64, refused
from tests.support import run_op


@pytest.mark.parametrize(
    ("name", "attributes", "x", "expected"),
    [
        ("Sigmoid", {}, -95, math.exp(-95)),
        ("Sigmoid", {}, 200, 1),
        ("Softplus", {}, 200, 200),
        ("Softplus", {}, -50, math.exp(-50)),
        ("Elu", {}, -1e-10, -1e-10),
        ("Celu", {"alpha": 2.0}, -1e-10, -1e-10),
        ("Mish", {}, -50, -50 * math.exp(-50)),
        ("Gelu", {}, -8, -4 * math.erfc(8 / math.sqrt(2))),
        ("Gelu", {"approximate": "tanh"}, 1e20, 1e20),
        ("LeakyRelu", {"alpha": 2.0}, -3, -6),
        ("LeakyRelu", {"alpha": 0.0}, math.inf, math.inf),
    ],
)
def test_tails_keep_their_relative_accuracy(name, attributes, x, expected):
    assert run_op(name, f32(x), **attributes).item() == pytest.approx(expected, rel=1e-5, abs=2e-45)


def test_softmax_flattens_before_opset_13():
    x = np.zeros((2, 2, 2), np.float32)
    assert_exact(run_op("Softmax", x, opset=11), x + 0.25)
    assert_exact(run_op("Softmax", x, opset=13, axis=1), x + 0.5)
    assert_exact(run_op("LogSoftmax", x, opset=1), x - np.float32(math.log(4)))
    assert_exact(run_op("Hardmax", x, opset=11), f32([[[1, 0], [0, 0]]] * 2))


@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_family_at_the_edges(name, opset):
    assert_exact(run_op(name, f32([[]]), opset=opset), f32([[]]))
    with refused("axis 2 is out of range"):
        run_op(name, f32([[1]]), opset=opset, axis=2)


def test_prelu_slopes_follow_channels_before_opset_7():
    x, slope = -np.ones((1, 2, 2), np.float32), f32([1, 2])
    assert_exact(run_op("PRelu", x, slope, opset=6), f32([[[-1, -1], [-2, -2]]]))
    assert_exact(run_op("PRelu", x, slope, opset=7), f32([[[-1, -2], [-1, -2]]]))
    with refused("slope has shape"):
        run_op("PRelu", f32([1]), slope)


def test_shrink_keeps_integers_exact():
    y = run_op("Shrink", i64([2**60 + 1, -(2**60) - 1, 3, -3, 2, -2]), bias=1.5, lambd=2.5)
    assert_exact(y, i64([2**60 - 1, 1 - 2**60, 1, -1, 0, 0]))


@pytest.mark.parametrize("name", ["GeGLU", "SwiGLU"])
def test_gates_do_not_broadcast(name):
    with refused("must be equal"):
        run_op(name, f32([1, 2]), f32([1]))


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_in_float16_rounds_once(opset):
    x = np.random.default_rng(0).uniform(0, 1, (50, 7)).astype(np.float16)
    e = np.exp(x.astype(np.float64))
    assert_exact(run_op("Softmax", x, opset=opset), (e / e.sum(1, keepdims=True)).astype(np.float16))


def test_softmax_in_float16_survives_a_sum_that_float16_cannot_hold():
    assert_exact(run_op("Softmax", np.zeros(2**17, np.float16))[:1], np.float16([2.0**-17]))
