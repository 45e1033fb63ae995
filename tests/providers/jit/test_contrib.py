import functools

import numpy as np
import pytest

import refrt
from tests.providers.jit.twins import TARGETS, check, check_node, random
from tests.support import node_model, parse_model

check_contrib = functools.partial(check_node, domain="com.microsoft", opset=1, targets=TARGETS[:1])


def scalar(value, dtype=np.float32):
    return np.array(value, dtype)


def test_activations():
    x = random(3, 19) * 3
    x[0, :2] = np.nan, np.inf
    check_contrib("Gelu", x)
    check_contrib("BiasGelu", x, random(19))
    check_contrib("FastGelu", x, random(19))
    check_contrib("QuickGelu", x, alpha=1.3)


def test_fused_products():
    inputs = random(1, 3, 5, 6), random(7, 3, 3, 3), random(7), random(1, 7, 3, 4)
    check_contrib("FusedConv", *inputs, constant=[1, 2], activation="Clip", activation_params=[-1.0, 2.0])
    options = {"activation": "LeakyRelu", "activation_alpha": 0.2, "transB": 1}
    check_contrib("FusedGemm", random(3, 5), random(7, 5), random(7), constant=[1], **options)
    check_contrib("FusedMatMul", random(5, 2, 3), random(2, 7, 5), alpha=0.5, transA=1, transB=1, transBatchA=1)
    check_contrib("TransposeMatMul", random(5, 3), random(5, 7), transA=1)


def test_trilu():
    check_contrib("Trilu", random(2, 4, 5), scalar(1, np.int64))


@pytest.mark.parametrize("outputs", [1, 4])
def test_skip_normalizations(outputs):
    x, skip, vectors = random(2, 3, 19), random(3, 19), [random(19, seed=seed) for seed in range(3)]
    check_contrib("SkipLayerNormalization", x, skip, *vectors, outputs=outputs)
    check_contrib("SkipSimplifiedLayerNormalization", x, skip, *vectors[:2], outputs=outputs)


def test_embeddings_refuse_negative_ids():
    ids, mask = np.array([[4, 0, 6], [1, 1, 2]], np.int32), np.array([[1, 1, 1], [1, 0, 0]], np.int32)
    inputs = ids, ids % 2, random(7, 19), random(5, 19), random(2, 19), random(19), random(19, seed=1), mask
    model, feeds = node_model("EmbedLayerNormalization", inputs, domain="com.microsoft", opset=1, outputs=2)
    session = check(model, feeds, targets=TARGETS[:1])
    with pytest.raises(refrt.InvalidInputError, match="word id"):
        session.run(feeds | {"x0": ids - 1})


def test_quantized_elementwise_operators():
    """The scales leave no exact ties, where the order of a pool's sum would decide the level."""
    x, y = random(2, 3, 4, 5, dtype=np.int8), random(5, dtype=np.int8)
    first, second, out = (
        (scalar(0.03), scalar(-3, np.int8)),
        (scalar(0.02), None),
        (scalar(0.011317), scalar(9, np.int8)),
    )
    check_contrib("QLinearAdd", x, *first, y, *second, *out)
    check_contrib("QLinearMul", x, *first, y, *second, out[0])
    check_contrib("QLinearSigmoid", x, *first, *out)
    check_contrib("QLinearLeakyRelu", x, *first, *out, alpha=0.3)
    check_contrib("QLinearConcat", *out, x, *first, x[:, :2], *out, axis=1)
    check_contrib("QLinearGlobalAveragePool", x, *first, *out, channels_last=1)
    check_contrib("QLinearAveragePool", x, *first, *out, kernel_shape=[2, 2], channels_last=1)


def test_quantization():
    scales, zeros = abs(random(3)) / 100, random(3, dtype=np.uint16)
    check_contrib("QuantizeLinear", random(2, 3, 5), scales, zeros)
    check_contrib("DequantizeLinear", random(2, 3, 5, dtype=np.uint16), scales, zeros)


@pytest.mark.parametrize("zero_point", [scalar(3, np.int8), scalar(200, np.uint8)])
def test_dequantized_weights_are_constants_whatever_the_type_of_their_zero_point(zero_point):
    graph = """g (uint8[1, 3, 5] levels) => (y) {
        x = com.microsoft.DequantizeLinear(levels, scale)
        w = com.microsoft.DequantizeLinear(w_levels, scale, zero)
        y = Conv(x, w)
    }"""
    weights = {"w_levels": random(4, 3, 2, dtype=np.int8) // 2, "scale": scalar(0.1), "zero": zero_point}
    model = parse_model(graph, imports='"com.microsoft": 1', **weights)
    check(model, {"levels": random(1, 3, 5, dtype=np.uint8)}, targets=TARGETS[:1])


@pytest.mark.parametrize("channels_last", [0, 1])
def test_quantized_convolution(channels_last):
    inputs = [random(2, 5, 6, 5, dtype=np.uint8), scalar(0.02), scalar(7, np.uint8), random(9, 5, 2, 3, dtype=np.int8)]
    inputs += [abs(random(9)) / 100, scalar(0, np.int8), scalar(0.11), scalar(90, np.uint8), random(9, dtype=np.int32)]
    check_contrib("QLinearConv", *inputs, constant=range(1, 9), channels_last=channels_last, pads=[1, 0, 1, 1])


def test_quantized_softmax():
    inputs = [random(2, 3, 5, dtype=np.uint8), scalar(0.03), None, scalar(1 / 256)]
    model, feeds = node_model("QLinearSoftmax", inputs, domain="com.microsoft", opset=1, axis=1)
    model.graph.node[0].attribute.add(name="opset", type="INT", i=12)
    check(model, feeds, targets=TARGETS[:1])


def test_quantized_products():
    a, b, zero = random(5, 21, dtype=np.uint8), random(21, 19, dtype=np.int8), scalar(7, np.uint8)
    scales, zeros = abs(random(19)) / 100, np.zeros(19, np.int8)
    check_contrib("DynamicQuantizeMatMul", random(2, 3, 21), b, scales, zeros, random(19), constant=[1, 2, 3, 4])
    check_contrib("MatMulIntegerToFloat", a, b, scalar(0.1), scales, zero, constant=[1])
    inputs = a, scalar(0.01), zero, b.T, scales, zeros, random(19, dtype=np.int32), scalar(0.1), zero
    check_contrib("QGemm", *inputs, constant=[3, 4, 5], transB=1, alpha=0.5)
