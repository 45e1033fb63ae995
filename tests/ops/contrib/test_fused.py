"""Fused activations and products."""

import numpy as np
import pytest

from refrt.errors import InvalidModelError, UnsupportedError
from tests.ops.contrib.peer import agree, floats, ours
from tests.ops.tensors import assert_close, i32, refused
from tests.support import run_op


def test_activations():
    x, bias = floats(2, 3, 8), floats(8)
    agree("Gelu", x)
    agree("BiasGelu", x, bias)
    agree("FastGelu", x)
    agree("FastGelu", x, bias)
    agree("QuickGelu", x)
    agree("QuickGelu", x, alpha=1.0)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("LeakyRelu", [0.2]),
        ("Clip", [-1.0, 2.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_conv(activation, parameters):
    inputs = floats(2, 4, 6, 6), floats(6, 2, 3, 3), floats(6), floats(2, 6, 3, 3)
    options = {
        "activation": activation,
        "activation_params": parameters,
        "group": 2,
        "pads": (1,) * 4,
        "strides": (2, 2),
    }
    agree("FusedConv", *inputs[:3], **options)
    agree("FusedConv", *inputs, **options)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *[(name, ()) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")],
        *[(name, ("alpha",)) for name in ("Celu", "Elu", "LeakyRelu", "ThresholdedRelu")],
        ("HardSigmoid", ("alpha", "beta")),
        ("Selu", ("alpha", "gamma")),
    ],
)
def test_fused_gemm(activation, parameters):
    options = {f"activation_{name}": 0.3 + i for i, name in enumerate(parameters)}
    agree(
        "FusedGemm",
        floats(4, 3),
        floats(5, 4),
        floats(5),
        transA=1,
        transB=1,
        alpha=0.5,
        beta=2.0,
        activation=activation,
        **options,
    )


def test_fused_matmul():
    agree("FusedMatMul", floats(2, 4, 3), floats(5, 4), transA=1, transB=1, alpha=0.25)
    agree("FusedMatMul", floats(4), floats(2, 4, 3), transA=1)
    agree("FusedMatMul", floats(3, 2, 6, 4), floats(5, 2, 6, 4), transBatchA=1, transBatchB=1, transB=1)


def test_the_older_name_of_fused_matmul():
    agree("TransposeMatMul", floats(4, 3), floats(4, 2), transA=1, alpha=2.0)


def test_the_fusions_that_onnxruntime_runs_only_on_a_gpu():
    x, bias, skip, w = floats(2, 3, 8), floats(8), floats(2, 3, 8), floats(8, 8)
    assert_close(ours("BiasAdd", x, bias, skip), x + bias + skip)
    assert_close(ours("BiasSplitGelu", x, bias), (x + bias)[..., :4] * run_op("Gelu", (x + bias)[..., 4:]))
    assert_close(ours("GemmFastGelu", x, w, bias), run_op("Gelu", x @ w + bias, approximate="tanh"))


def test_wrong_types_and_options_are_named():
    with refused("X must hold floats, but is int32"):
        ours("Gelu", i32([1]))
    with refused('"activation" is "Cube"', UnsupportedError):
        ours("FusedGemm", floats(2, 2), floats(2, 2), activation="Cube")
    with refused('"pads" must be of type ints', InvalidModelError):
        ours("FusedConv", floats(1, 1, 3), floats(1, 1, 1), pads=[0.5, 0.5])


def test_the_fusions_for_a_gpu_equal_their_parts():
    x, bias, w = floats(2, 3, 4), floats(4), floats(4, 4)
    for mask, inner in (floats(2, 1, 4), 1), (floats(3, 4), 0):
        assert_close(ours("BiasSoftmax", x, mask, axis=2, is_inner_broadcast=inner), run_op("Softmax", x + mask))
    y = ours("FusedMatMulActivation", x, w, transB=1, alpha=0.5, activation="Softmax", activation_axis=1)
    assert_close(y, run_op("Softmax", x @ w.T / 2, axis=1))
    y = ours("FusedMatMulActivation", x, w, activation="LeakyRelu", activation_alpha=0.25)
    assert_close(y, np.maximum(x @ w, x @ w / 4))
    assert_close(ours("BiasDropout", x, bias, x), x + bias + x)
    y, kept = ours("BiasDropout", x, bias, x, np.array(0.5, np.float32), np.array(True), seed=1, outputs=2)
    assert_close(y, (x + bias) * kept * 2 + x)
    assert 0 < kept.mean() < 1


def test_a_clamped_swiglu():
    gate, up = floats(2, 3, 40)
    y = ours("SwiGLU", np.hstack([gate, up]), limit=0.5, activation_alpha=2.0, activation_beta=1.0)
    assert_close(y, ours("QuickGelu", np.minimum(gate, 0.5), alpha=2.0) * (up.clip(-0.5, 0.5) + 1))
    gate, up = gate.astype(np.float16), up.astype(np.float16)
    in_steps = ours("QuickGelu", gate, alpha=1.0) * up
    np.testing.assert_array_equal(ours("SwiGLU", gate, up, round_activation=1), in_steps, strict=True)
    assert (ours("SwiGLU", gate, up) != in_steps).any()
