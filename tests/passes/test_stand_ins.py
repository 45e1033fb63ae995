"""The shapes that are inferred through onnxruntime's operators are those that their kernels give."""

import numpy as np
import pytest

import refrt
from refrt.model import graphs
from refrt.model.source import open_model
from refrt.passes.inference import infer_shapes
from tests.support import parse_model

X = np.ones((2, 3, 16), np.float32)
CONSTANTS = {
    "v": np.ones(16, np.float32),
    "m": np.ones((16, 5), np.float32),
    "k": np.ones((4, 3, 3), np.float32),
    "packed": np.ones((5, 1, 8), np.uint8),
    "scales": np.ones(5, np.float32),
    "step": np.float32(1),
    "zero": np.int8(0),
}
BODIES = (
    "a = com.microsoft.QuickGelu(x)",
    "a = SimplifiedLayerNormalization(x, v)",
    "n, , , a = com.microsoft.SkipLayerNormalization(x, x, v)",
    "a = com.microsoft.FusedMatMul<alpha = 2.0>(x, m)",
    'a = com.microsoft.FusedConv<activation = "Relu", strides = [2], auto_pad = "SAME_UPPER">(x, k)',
    "a = com.microsoft.MatMulNBits<K = 16, N = 5, bits = 4, block_size = 16>(x, packed, scales)",
    "q = com.microsoft.QuantizeLinear(x, step, zero) a = com.microsoft.DequantizeLinear(q, step, zero)",
)


def inferred(body, opset=21):
    proto = parse_model(
        f"g (float[2, 3, 16] x) => (y) {{ {body} }}", opset=opset, imports='"com.microsoft": 1', **CONSTANTS
    )
    model = open_model(proto).build()
    infer_shapes(model)
    return proto, {value.name: value for node in model.graph for value in node.outputs if value.name}


@pytest.mark.parametrize("body", BODIES)
def test_shapes_and_types_are_the_kernels(body):
    proto, values = inferred(f"{body} y = Neg(a)")
    for name, result in refrt.load(proto, providers=["reference"]).run({"x": X}, list(values)).items():
        assert (tuple(values[name].shape), graphs.dtype_of(values[name])) == (result.shape, result.dtype)


def test_a_computed_shape_is_followed_at_opset_13():
    assert inferred("s = Shape(x) r = Reshape(x, s) y = Neg(r)", 13)[1]["r"].shape == X.shape


def test_a_malformed_node_loses_only_its_own_shape():
    values = inferred('a = com.microsoft.MatMulNBits<K = "many">(x, packed, scales) y = Neg(x)')[1]
    assert (values["a"].shape, values["y"].shape) == (None, X.shape)
