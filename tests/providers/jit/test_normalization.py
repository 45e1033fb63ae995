import numpy as np
import pytest

from tests.providers.jit.twins import TARGETS, check, check_node, kernels_run, random
from tests.support import parse_model


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_softmax_before_and_after_opset_13(dtype):
    for opset in (11, 13):
        check_node("Softmax", random(2, 5, 7, dtype=dtype), axis=1, opset=opset)


@pytest.mark.parametrize("length", [1, 15, 16, 17, 385, 2049])
def test_layer_normalization(length):
    check_node("LayerNormalization", random(3, length) + 4, random(length), random(length, seed=1), tolerance=1e-5)


def test_other_normalizations():
    x, scale, bias = random(2, 6, 5, 7), random(6), random(6, seed=1)
    check_node("InstanceNormalization", x, scale, bias)
    check_node("GroupNormalization", x, scale, bias, num_groups=3)
    check_node("BatchNormalization", x, scale, bias, random(6, seed=2), abs(scale) + 1, constant=[1, 2, 3, 4])
    check_node("RMSNormalization", x, random(5, 7), axis=2, opset=23)
    check_node("GlobalAveragePool", x)
    check_node("GlobalMaxPool", x)


@pytest.mark.parametrize("power", [2, 4])
def test_a_spelled_out_layer_norm_and_its_look_alike_are_one_kernel_each(power):
    graph = """g (float[b, s, 37] x, float[b, s, 37] skip) => (y) {
        h = Add(x, skip)  mean = ReduceMean<axes=[-1]>(h)  d = Sub(h, mean)  p = Pow(d, power)
        variance = ReduceMean<axes=[-1]>(p)  v = Add(variance, epsilon)  root = Sqrt(v)  n = Div(d, root)
        y = Mul(n, scale) }"""
    model = parse_model(graph, opset=13, power=np.float32(power), epsilon=np.float32(1e-5), scale=random(37))
    feeds = {"x": random(2, 3, 37), "skip": random(2, 3, 37, seed=1)}
    assert len(kernels_run(check(model, feeds), feeds)) == 1
    assert len(kernels_run(check(model, feeds, disabled_passes=["fuse_rows"]), feeds)) > 3


@pytest.mark.parametrize(("size", "beta"), [(5, 0.75), (4, 0.6)])
def test_local_response_normalization(size, beta):
    check_node("LRN", random(2, 7, 3, 5) * 9, size=size, beta=beta, alpha=0.01, targets=TARGETS[:1])
