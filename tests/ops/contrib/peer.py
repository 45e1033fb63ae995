"""Random operands for the contrib operators, and comparison with onnxruntime, which defines them."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.support import node_model, run_onnxruntime, run_op

DOMAIN = "com.microsoft"
rng = np.random.default_rng(0)


def floats(*shape):
    return rng.normal(size=shape).astype(np.float32)


def levels(dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def ours(name, *inputs, **options):
    return run_op(name, *inputs, domain=DOMAIN, **options)


def both(name, *inputs, outputs=1, domain=DOMAIN, opset=None, constant=(), **attributes):
    """refrt's outputs and onnxruntime's."""
    pytest.importorskip("onnxruntime")
    node = {"opset": opset or (1 if domain else 21), "domain": domain, "outputs": outputs, **attributes}
    model, feeds = node_model(name, inputs, constant=constant, **node)
    for output in model.graph.output[3:]:  # onnxruntime cannot infer the type of MultiHeadAttention's scores.
        output.type.tensor_type.elem_type = TensorProto.FLOAT
    return run_op(name, *inputs, **node), run_onnxruntime(model, feeds)


def agree(name, *inputs, tolerance=2e-5, **options):
    for actual, expected in zip(*both(name, *inputs, **options), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if actual.dtype == object:
            assert actual.tolist() == expected.tolist()
        elif actual.dtype.itemsize == 1:  # A value near a tie may round either way.
            differences = np.abs(actual.astype(int) - expected)
            assert differences.max() <= 1 and differences.mean() < 0.05
        else:
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
