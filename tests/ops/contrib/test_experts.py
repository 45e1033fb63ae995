"""Mixtures of experts."""

import numpy as np
import pytest

import refrt
from refrt.errors import InvalidModelError
from refrt.ops.contrib.caches import FLOAT8
from refrt.values import dtypes
from tests.ops.contrib.peer import DOMAIN, FLOAT4_VALUES, agree, floats, levels, ours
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


def float4_layer(outputs, inputs, quant_type, by_rows=False):
    """The weights, their scales and the global ones; then the floats that they stand for."""
    block, scale_type = {"fp4": (32, dtypes.from_schema_name("float8e8m0")), "nvfp4": (16, FLOAT8)}[quant_type]
    codes, whole = levels(np.uint8, EXPERTS, outputs, inputs) % 16, np.abs(floats(EXPERTS)) / 20
    scales = (0.5 + np.abs(floats(EXPERTS, outputs, inputs // block))).astype(scale_type)
    laid = codes if by_rows else codes.swapaxes(1, 2)
    packed = (laid[..., ::2] | laid[..., 1::2] << 4).reshape(EXPERTS, inputs, outputs // 2)
    return (
        packed,
        scales,
        whole,
        FLOAT4_VALUES[codes] * scales.astype(np.float32).repeat(block, 2) * whole[:, None, None],
    )


@pytest.mark.parametrize(("quant_type", "prepacked"), [("fp4", -1), ("nvfp4", -1), ("nvfp4", 1)])
def test_float4_experts(quant_type, prepacked):
    """onnxruntime runs only integer experts on the CPU."""
    x, bias = routed(), floats(EXPERTS, 2 * INNER)
    up, down = (float4_layer(*sizes, quant_type, prepacked == 1) for sizes in ((2 * INNER, WIDTH), (WIDTH, INNER)))
    inputs = *x, *up[:2], bias, *down[:2], *[None] * 8, up[2], down[2]
    options = {"swiglu_fusion": 1, "normalize_routing_weights": 1, **SWIGLU}
    y = ours("QMoE", *inputs, quant_type=quant_type, weights_prepacked=prepacked, **options)
    assert_close(y, ours("MoE", *x, up[3], bias, down[3], **options))


@pytest.mark.parametrize("block_size", [None, 24])
def test_float8_experts(block_size):
    x, weights = routed(), [floats(EXPERTS, *sizes).astype(FLOAT8) for sizes in ((INNER, WIDTH), (WIDTH, INNER))]
    if block_size:
        scales, whole = [floats(EXPERTS, 3, 2) / 5, floats(EXPERTS, 2, 3) / 5], ()
        factors = [
            s.repeat(24, 1).repeat(24, 2)[:, : w.shape[1], : w.shape[2]] for s, w in zip(scales, weights, strict=True)
        ]
    else:
        scales, whole = [None, None], floats(2, EXPERTS) / 5
        factors = whole[..., None, None]
    inputs = *x, weights[0], scales[0], None, weights[1], scales[1], *[None] * 8, *whole
    up, down = (w.astype(np.float32) * factor for w, factor in zip(weights, factors, strict=True))
    y = ours("QMoE", *inputs, quant_type="fp8", block_size=block_size, k=2)
    assert_close(y, ours("MoE", *x, up, None, down, k=2, normalize_routing_weights=1))


def test_the_sparse_mixer_shares_only_among_near_ties():
    """Each expert multiplies by its own power of ten. onnxruntime's CPU kernel ignores the attribute."""
    logits = np.array([[5, 1, 3, 0], [5, 5, 1, 0], [9, 4, 4, 0]], np.float32)
    ones, tens = np.ones((4, 1, 1), np.float32), np.array([1, 10, 100, 1000], np.float32).reshape(4, 1, 1)
    y = ours("MoE", ones[:3, 0], logits, ones, None, tens, k=2, use_sparse_mixer=1, normalize_routing_weights=1)
    assert_close(y, [[1 + 100], [0.5 + 10], [1 + 5]])


def test_the_gates_that_only_a_gpu_has_in_onnxruntime():
    x, one = np.array([[3, 0.5]], np.float32), np.ones((1, 1), np.float32)
    inputs = x, one, np.eye(2, dtype=np.float32)[None], None, np.ones((1, 2, 1), np.float32)
    y = ours("MoE", *inputs, activation_type="geglu", swiglu_fusion=2, swiglu_limit=0.1)
    assert_close(y[:, :1], ours("FastGelu", 3 * one) / 2)
    y = ours(
        "MoE", *inputs, activation_type="swiglu", swiglu_fusion=1, swiglu_limit=2.0, swiglu_limit_after_activation=1
    )
    assert_close(y, [[1, 1]])
