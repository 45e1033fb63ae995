"""Random operands for the contrib operators, and comparison with onnxruntime, which defines them."""

import numpy as np
import pytest
from onnx import helper

from tests.support import node_model, run_onnxruntime, run_op

DOMAIN = "com.microsoft"
FLOAT4_VALUES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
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
    results = run_op(name, *inputs, **node)
    for output, result in zip(model.graph.output, results, strict=True):  # onnxruntime cannot infer every type.
        output.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(result.dtype)
    return results, run_onnxruntime(model, feeds)


def agree(name, *inputs, tolerance=2e-5, **options):
    for actual, expected in zip(*both(name, *inputs, **options), strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if actual.dtype == object:
            assert actual.tolist() == expected.tolist()
        elif actual.dtype.itemsize == 1:  # A value near a tie may round either way.
            differences = np.abs(actual.astype(int) - expected)
            assert differences.max() <= 1 and differences.mean() < 0.05
        elif actual.dtype.kind in "iu":
            np.testing.assert_array_equal(actual, expected)
        else:
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def agree_in_place(name, *inputs, caches, **attributes):
    """For kernels that insist on writing their second and third outputs into the inputs at `caches`."""
    onnxruntime = pytest.importorskip("onnxruntime")
    model, feeds = node_model(name, inputs, opset=1, domain=DOMAIN, outputs=3, **attributes)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    binding, values = (
        session.io_binding(),
        {n: onnxruntime.OrtValue.ortvalue_from_numpy(x.copy()) for n, x in feeds.items()},
    )
    for input_name, value in values.items():
        binding.bind_ortvalue_input(input_name, value)
    binding.bind_output("y0")
    for output, position in enumerate(caches, 1):
        binding.bind_ortvalue_output(f"y{output}", values[f"x{position}"])
    session.run_with_iobinding(binding)
    for actual, expected in zip(
        ours(name, *inputs, outputs=3, **attributes), binding.copy_outputs_to_cpu(), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5, strict=True)
