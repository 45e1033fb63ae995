"""Small models of single operators, and the check that each must pass."""

import dataclasses

import numpy as np
import onnx
import pytest

import refrt
from refrt.model.write import to_proto
from refrt.tflite import lower
from tests.support import run_onnxruntime
from tests.tflite.building import Operator, Subgraph, Tensor, build, constant, options, result
from tests.tflite.litert import run_litert, run_session

NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)
SAME, VALID = range(2)


class Cases:
    """Collects a test module's cases. Its random numbers are its own, so that modules do not disturb one another."""

    def __init__(self):
        self.rng, self.all, self.operators = np.random.default_rng(0), [], set()

    def floats(self, *shape, low=-2.0, high=2.0, role="input"):
        return Tensor(self.rng.uniform(low, high, shape).astype(np.float32), role)

    def weights(self, *shape):
        return self.floats(*shape, low=-0.6, high=0.6, role="constant")

    def integers(self, *shape, low=-9, high=9, dtype=np.int32, **details):
        return Tensor(np.asarray(self.rng.integers(low, high + 1, shape), dtype), **details)

    def booleans(self, *shape):
        return self.integers(*shape, low=0, high=1, dtype=np.bool_)

    def levels(self, dtype, *shape, reach=4.0):
        """A quantized input that stands for numbers within about `reach` of 0."""
        extent = np.iinfo(dtype)
        return self.integers(*shape, low=extent.min, high=extent.max, dtype=dtype, **_parameters(dtype, reach))

    def filters(self, *shape, axis=None, dtype=np.int8):
        """Quantized weights, with a scale for each index along `axis`."""
        scale = self.rng.uniform(0.002, 0.005, 1 if axis is None else shape[axis])
        low, zero_point = (0, 120) if dtype == np.uint8 else (-127, 0)
        details = {"role": "constant", "scale": scale, "zero_point": zero_point, "axis": axis or 0}
        return self.integers(*shape, low=low, high=low + 254, dtype=dtype, **details)

    def bias(self, count, x, w, dtype=np.int32):
        scale = np.float32(x.scale) * np.float32(w.scale)
        reach = int(0.5 / scale.max())
        return self.integers(count, low=-reach, high=reach, dtype=dtype, role="constant", scale=scale)

    def add(self, name, inputs, outputs=None, settings=None, *, label="", intermediates=(), **checks):
        """`outputs` defaults to one tensor like the first input. Lists and numbers among `inputs` are constants."""
        inputs = [x if x is None or isinstance(x, Tensor) else constant(x) for x in inputs]
        outputs = like(inputs[0]) if outputs is None else outputs
        operator = Operator(name, inputs, outputs if isinstance(outputs, list) else [outputs], settings, intermediates)
        first = next((x for x in inputs if x is not None and x.role == "input"), inputs[0])
        self.operators.add(name)
        self.all.append(pytest.param(Case(operator, **checks), id=f"{name}-{first.value.dtype}-{label}".rstrip("-")))


def _parameters(dtype, reach):
    if dtype == np.int16:
        return {"scale": reach / 32767}
    return {"scale": reach / 127, "zero_point": 121 if dtype == np.uint8 else -5}


def like(x):
    return result(x.value.dtype, scale=x.scale, zero_point=x.zero_point)


def quantized(dtype, reach):
    return result(dtype, **_parameters(dtype, reach))


@dataclasses.dataclass
class Case:
    operator: Operator
    steps: int = 1
    """How far a quantized output may lie from LiteRT's. It must match exactly where this is 0."""
    exact_on_request: bool = False
    """Whether `reference_rounding` closes that gap."""
    vary: tuple | None = None
    """The axes of each input that may be declared dynamic. By default, all."""
    kernels: str = "reference"

    def check(self):
        subgraph = Subgraph([self.operator])
        data, first = build(subgraph), [x.value for x in subgraph.inputs]
        stateful = any(x is not None and x.role == "variable" for x in self.operator.inputs)
        calls = [first, [x[..., ::-1].copy() for x in first], first] if stateful else [first]
        expected = run_litert(data, calls, self.kernels)
        assert any(len(np.unique(y)) > 1 or y.size == 1 for y in expected[0]) or self.operator.name in _UNIFORM
        self._agree(run(data, calls), expected, self.steps)
        proto = to_proto(lower(data).model)
        onnx.checker.check_model(proto, full_check=True)
        converted = run_onnxruntime(proto, {port.name: x for port, x in zip(proto.graph.input, first, strict=False)})
        self._agree([converted[: len(expected[0])]], expected[:1], self.steps)
        if self.exact_on_request:
            self._agree(run(lower(data, reference_rounding=True), calls), expected, 0)
        for x in subgraph.inputs:
            x.dynamic = self.vary if self.vary is not None else tuple(range(x.value.ndim)) if not x.is_sizes else ()
        dynamic = build(subgraph)
        for x in subgraph.inputs:
            x.dynamic = ()
        self._agree(run(dynamic, calls), expected, self.steps)
        if first[0].ndim == 4 and first[0].dtype in (np.float32, np.int8):
            self._agree(run(build(after_convolution(self.operator)), calls), expected, self.steps)

    def _agree(self, actual, expected, steps):
        for ours, theirs in zip(actual, expected, strict=True):
            for tensor, y, wanted in zip(self.operator.outputs, ours, theirs, strict=True):
                assert_close(y, wanted, steps if tensor.scale is not None else 0)


_UNIFORM = ("FILL", "ZEROS_LIKE")


def sizes(values, dtype=np.int32):
    """Sizes, starts or the like that are fed at run time, in a list whose own length is fixed."""
    return Tensor(np.array(values, dtype), is_sizes=True)


def run(model, calls):
    return run_session(refrt.load(model, providers=["reference"]), calls)


def agree(data, calls):
    """With LiteRT, in refrt and, for the first call, in onnxruntime."""
    expected, proto = run_litert(data, calls), to_proto(lower(data).model)
    onnx.checker.check_model(proto, full_check=True)
    converted = run_onnxruntime(proto, {port.name: x for port, x in zip(proto.graph.input, calls[0], strict=False)})
    actual = [*run(data, calls), converted[: len(expected[0])]]
    for ours, theirs in zip(actual, [*expected, expected[0]], strict=True):
        for y, wanted in zip(ours, theirs, strict=True):
            assert_close(y, wanted)


def assert_close(actual, expected, steps=0):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
    else:
        np.testing.assert_allclose(actual.astype(np.int64), expected.astype(np.int64), rtol=0, atol=steps)


def after_convolution(operator):
    """The operator with its first image held channels first, as it is behind a convolution."""
    position, image = next((i, x) for i, x in enumerate(operator.inputs) if x is not None and x.role == "input")
    pooled = like(image)
    window = options("Pool2D", strideW=1, strideH=1, filterWidth=1, filterHeight=1)
    inputs = [pooled if i == position else x for i, x in enumerate(operator.inputs)]
    return Subgraph([Operator("MAX_POOL_2D", [image], [pooled], window), dataclasses.replace(operator, inputs=inputs)])
