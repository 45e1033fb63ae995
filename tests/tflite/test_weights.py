"""Weights that a file stores narrower than float32 stay so in the lowered model."""

import numpy as np
import pytest

from refrt.model.write import to_proto
from refrt.tflite import lower
from tests.tflite.building import Chain, build, constant, options
from tests.tflite.cases import Cases, agree

cases = Cases()
STRIDES = {"strideW": 1, "strideH": 1}
IMAGE, ROWS = cases.floats(1, 3, 3, 32), cases.integers(2, 3, low=0, high=299)
# The input, the weights' shape and their axis of output channels, and the operator that reads both.
READERS = {
    "dense": (
        cases.floats(2, 32),
        (300, 32),
        0,
        lambda main, x, w: main("FULLY_CONNECTED", x, w, np.zeros(300), settings=options("FullyConnected")),
    ),
    "convolution": (
        IMAGE,
        (40, 3, 3, 32),
        0,
        lambda main, x, w: main("CONV_2D", x, w, np.zeros(40), settings=options("Conv2D", **STRIDES)),
    ),
    "depthwise": (
        IMAGE,
        (1, 17, 17, 32),
        3,
        lambda main, x, w: main(
            "DEPTHWISE_CONV_2D", x, w, np.zeros(32), settings=options("DepthwiseConv2D", depthMultiplier=1, **STRIDES)
        ),
    ),
    "transposed": (
        IMAGE,
        (40, 3, 3, 32),
        0,
        lambda main, x, w: main("TRANSPOSE_CONV", [1, 3, 3, 40], w, x, settings=options("TransposeConv", **STRIDES)),
    ),
    "rows": (ROWS, (300, 32), 0, lambda main, x, w: main("GATHER", w, x, settings=options("Gather"))),
    "rows, scaled by column": (ROWS, (300, 32), 1, lambda main, x, w: main("GATHER", w, x, settings=options("Gather"))),
    "elementwise": (cases.floats(32), (300, 32), 0, lambda main, x, w: main("ADD", x, w)),
}
STORAGES = {
    "int8": lambda shape, axis: cases.filters(*shape, axis=axis),
    "uint8": lambda shape, axis: cases.filters(*shape, dtype=np.uint8),
    "float16": lambda shape, axis: constant(cases.weights(*shape).value, np.float16),
}


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("reader", READERS)
def test_dequantized_weights_keep_their_size(reader, storage):
    x, shape, axis, read = READERS[reader]
    main, stored = Chain(x), STORAGES[storage](shape, axis)
    data = build(main.giving(read(main, x, main("DEQUANTIZE", stored, shape=shape))))
    agree(data, [[x.value]])
    graph = to_proto(lower(data).model).graph
    assert graph.ByteSize() < 1.5 * stored.value.nbytes
    # Providers pack a weight only if it reaches its reader straight from the DequantizeLinear.
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    assert not any(node.op_type == "Transpose" and node.input[0] in dequantized for node in graph.node)
