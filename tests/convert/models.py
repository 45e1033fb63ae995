"""Small models in ONNX's text form, and a verdict on a conversion that owes nothing to the search."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import refrt
from refrt.model.write import to_proto
from refrt_conformance.convert.conversion import convert
from refrt_conformance.distance import relative_error

LOWEST = np.finfo(np.float32).min
NORM = """square = Pow(h, two)  mean = ReduceMean<axes = [-1]>(square)  padded = Add(mean, epsilon)
          root = Sqrt(padded)  normed = Div(h, root)"""
VARIANCE = """h = Add(x, shift)  square = Mul(h, h)  power = ReduceMean<axes = [1]>(square)
              mean = ReduceMean<axes = [1]>(h)  offset = Mul(mean, mean)  variance = Sub(power, offset)"""


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def weight(seed, size=16):
    return normal(size, size, seed=seed) / np.float32(np.sqrt(size))


def model(body, signature="(float[N, 16] x) => (float[N, 16] y)", opset=17, ir=9, named=True, functions="", **weights):
    """Each node of the main graph is named after its result."""
    imports = f'"" : {opset}' + ', "local" : 1' * bool(functions)
    made = onnx.parser.parse_model(
        f"<ir_version: {ir}, opset_import: [{imports}]> g {signature} {{ {body} }} {functions}"
    )
    arrays = {name: np.float32(x) if isinstance(x, float) else np.asarray(x) for name, x in weights.items()}
    made.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items())
    for node in made.graph.node if named else ():
        node.name = node.output[0]
    return made


def normalized(gain):
    body = f"a = MatMul(x, w)  h = Mul(a, gain)  {NORM}  y = MatMul(normed, v)"
    return model(body, w=weight(1), v=weight(2), gain=float(gain), two=2.0, epsilon=1e-6)


def layers(count=4, size=16):
    body = " ".join(f"p{n} = MatMul(h{n}, w{n})  h{n + 1} = Relu(p{n})" for n in range(count))
    weights = {f"w{n}": weight(n + 1, size) for n in range(count)}
    return model(body, f"(float[N, {size}] h0) => (float[N, {size}] h{count})", **weights)


def run(made, feeds, **options):
    return list(refrt.load(made, providers=["reference"], optimization="none", **options).run(feeds).values())


def run_in_onnxruntime(made, feeds):
    onnxruntime = pytest.importorskip("onnxruntime")
    return onnxruntime.InferenceSession(made.SerializeToString()).run(None, feeds)


def error(original, converted, feeds, runner=run):
    pairs = [
        (np.float64(a), np.float64(b))
        for a, b in zip(runner(converted, feeds), run(original, feeds, precision="float64"), strict=True)
    ]
    return max(relative_error(a, b) for a, b in pairs)


def converted(original, *data_sets, to="float16", tolerance=0.01, in_onnxruntime=True):
    """The result and its model, which is valid, has the same interface, and is within the tolerance."""
    result = convert(original, data_sets, to, tolerance)
    assert result.is_met
    written = to_proto(result.model)
    onnx.checker.check_model(written, full_check=True)
    assert list(written.graph.output) == list(original.graph.output)
    assert list(written.graph.input) == list(original.graph.input) or original.ir_version < 4
    assert max(error(original, written, feeds) for feeds in data_sets) == pytest.approx(result.error, abs=1e-5)
    assert result.error <= tolerance
    if in_onnxruntime:
        assert max(error(original, written, feeds, run_in_onnxruntime) for feeds in data_sets) <= tolerance
    return result, written


def kept(result, reason=None):
    return {node.name for node in result.kept if reason in (None, node.reason)}
