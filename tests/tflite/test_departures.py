"""Quantized operators that LiteRT's kernels get wrong, against the real numbers that their tensors stand for."""

import numpy as np
import pytest

from tests.tflite.building import Operator, Subgraph, Tensor, build, constant, options, result
from tests.tflite.cases import Cases, assert_close, quantized, run

cases = Cases()
DIVIDENDS = Tensor(np.arange(256, dtype=np.uint8)[:, None], scale=0.03, zero_point=121)
DIVISORS = Tensor(np.delete(np.arange(256, dtype=np.uint8), 100), scale=0.02, zero_point=100)
WIDE, NARROW = cases.levels(np.int16, 50, 12, reach=3), cases.levels(np.int16, 50, 12, reach=1)


def real(x):
    return (x.value.astype(float) - x.zero_point) * np.float32(x.scale)


def compute(name, inputs, output, settings=None):
    subgraph = Subgraph([Operator(name, inputs, [output], settings)])
    return run(build(subgraph), [[x.value for x in subgraph.inputs]])[0][0]


@pytest.mark.parametrize(
    ("name", "inputs", "settings", "exact"),
    [
        ("DIV", [DIVIDENDS, DIVISORS], options("Div"), real(DIVIDENDS) / real(DIVISORS)),
        ("REDUCE_PROD", [WIDE, constant([1])], options("Reducer"), real(WIDE).prod(1)),
        ("PRELU", [WIDE, NARROW], None, real(WIDE) * np.where(WIDE.value < 0, real(NARROW), 1)),
    ],
)
def test_the_result_is_the_nearest_level(name, inputs, settings, exact):
    dtype = inputs[0].value.dtype
    output, extent = quantized(dtype, 6), np.iinfo(dtype)
    levels = np.clip(np.rint(exact / output.scale) + output.zero_point, extent.min, extent.max)
    assert_close(compute(name, inputs, output, settings), levels.astype(dtype), steps=1)


def test_int16_is_compared_by_its_real_numbers():
    assert_close(compute("LESS", [WIDE, NARROW], result(bool)), real(WIDE) < real(NARROW))


def test_one_scale_serves_every_channel_of_a_hybrid_depthwise_filter():
    x, w, bias = cases.floats(1, 5, 5, 4), cases.filters(1, 3, 3, 4), cases.weights(4)
    by_channel = constant(w.value, scale=w.scale.repeat(4), axis=3)
    settings = options("DepthwiseConv2D", depthMultiplier=1, strideW=1, strideH=1)
    once, repeated = (compute("DEPTHWISE_CONV_2D", [x, each, bias], result(), settings) for each in (w, by_channel))
    assert_close(once, repeated)
