"""Mixtures of experts."""

import numpy as np
import pytest

import refrt
from refrt.errors import InvalidModelError
from tests.ops.contrib.peer import DOMAIN, agree, floats, levels, ours
from tests.ops.tensors import assert_close, refused
from tests.support import node_model, run_onnxruntime

EXPERTS, WIDTH, INNER = 4, 32, 64
SWIGLU = {"activation_type": "swiglu", "swiglu_limit": 1.0, "activation_alpha": 1.7, "activation_beta": 1.0, "k": 2}


def routed():
    return floats(1, 5, WIDTH), floats(5, EXPERTS)


def layer(outputs, inputs):
    return floats(EXPERTS, outputs, inputs) / 5, floats(EXPERTS, outputs)


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity"])
@pytest.mark.parametrize("normalize", [0, 1])
def test_routing_and_activations(activation, normalize):
    inputs = *routed(), *layer(INNER, WIDTH), *layer(WIDTH, INNER)
    agree("MoE", *inputs, k=2, activation_type=activation, normalize_routing_weights=normalize)


def test_the_layouts_of_swiglu_agree():
    x, (w, b), down = routed(), layer(2 * INNER, WIDTH), layer(WIDTH, INNER)
    agree("MoE", *x, w, b, *down, swiglu_fusion=1, **SWIGLU)
    expected = ours("MoE", *x, w, b, *down, swiglu_fusion=1, **SWIGLU)
    gates, values = (w[:, ::2], b[:, ::2]), (w[:, 1::2], b[:, 1::2])
    halves = (np.concatenate(pair, axis=1) for pair in zip(gates, values, strict=True))
    assert_close(ours("MoE", *x, *halves, *down, swiglu_fusion=2, **SWIGLU), expected)
    assert_close(ours("MoE", *x, *gates, *down, *values, **SWIGLU), expected)
    with refused("either from fc3", InvalidModelError):
        ours("MoE", *x, w, b, *down, **SWIGLU)


def test_a_third_layer_is_gated_by_any_activation():
    x, gate, value, down = floats(1, 2), floats(1, 3, 2), floats(1, 3, 2), floats(1, 2, 3)
    y = ours("MoE", x, floats(1, 1), gate, None, down, None, value, activation_type="relu2")
    assert_close(y, (np.maximum(x @ gate[0].T, 0) ** 2 * (x @ value[0].T)) @ down[0].T)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("block_size", [None, 16])
@pytest.mark.parametrize("extras", [False, True])
def test_quantized_experts(bits, block_size, extras):
    def quantized(outputs, inputs):
        scales = (EXPERTS, outputs, inputs // block_size) if block_size else (EXPERTS, outputs)
        weights = levels(np.uint8, EXPERTS, outputs, inputs * bits // 8)
        zeros = levels(np.uint8, *scales[:-1], -(-scales[-1] * bits // 8))
        return (weights, floats(*scales) / 2 ** (bits + 1), floats(EXPERTS, outputs)), zeros

    (up, up_zeros), (down, down_zeros) = quantized(2 * INNER, WIDTH), quantized(WIDTH, INNER)
    rest = [None, None, None, up_zeros, down_zeros, None, np.abs(floats(5, EXPERTS))] if extras else []
    options = {"expert_weight_bits": bits, "block_size": block_size, "swiglu_fusion": 1, **SWIGLU}
    agree("QMoE", *routed(), *up, *down, *rest, **options)


def test_experts_that_do_not_fit_are_named():
    with refused("fc2_experts_weights must have shape"):
        ours("MoE", *routed(), *layer(INNER, WIDTH), floats(EXPERTS - 1, WIDTH, INNER))
    with refused("k is 5"):
        ours("MoE", *routed(), *layer(INNER, WIDTH), *layer(WIDTH, INNER), k=5)


@pytest.mark.parametrize(
    "attributes",
    [{}, {"n_group": 4, "topk_group": 2}, {"n_group": 3, "group_topk": 9, "router_sentinel": -7.0}],
)
def test_routing_within_groups(attributes):
    for logits in floats(2, 5, 12) * 3, np.zeros((1, 12), np.float32):
        agree("MoEGroupRouter", logits, floats(12).round() / 4, top_k=3, **attributes)


@pytest.mark.parametrize("projected", [False, True])
def test_all_scores_of_a_router(projected):
    pytest.importorskip("onnxruntime")
    inputs = [floats(3, 256) / 16, floats(8), floats(8, 256)] if projected else [floats(3, 8), floats(8)]
    model, feeds = node_model("MoEGroupRouter", inputs, domain=DOMAIN, opset=1, outputs=3, top_k=2)
    model.graph.node[0].output[0] = ""
    del model.graph.output[0]
    np.testing.assert_allclose(list(refrt.load(model).run(feeds).values()), run_onnxruntime(model, feeds), atol=1e-5)
