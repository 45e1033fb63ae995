"""A seeded part of tools/plant_faults.py, on small models."""

import importlib

import numpy as np
import onnx
import pytest

from refrt._samples import digits
from refrt_conformance.arbiter.trial import Trial
from tests.conformance.test_diff import quantized_network
from tests.support import ROOT, parse_model

RANDOM = np.random.default_rng(0)


def transformer(dtype):
    def layer(i):
        return f"""
            q{i} = MatMul(x{i}, w) t{i} = Transpose(x{i}) s{i} = MatMul(q{i}, t{i}) p{i} = Softmax(s{i})
            a{i} = MatMul(p{i}, x{i}) e{i} = Erf(a{i}) r{i} = Add(x{i}, e{i}) m{i} = ReduceMean<axes=[-1]>(r{i})
            d{i} = Sub(r{i}, m{i}) v{i} = Mul(d{i}, d{i}) u{i} = ReduceMean<axes=[-1]>(v{i}) o{i} = Sqrt(u{i})
            x{i + 1} = Div(d{i}, o{i})"""

    kind = {np.float32: "float", np.float16: "float16"}[dtype]
    graph = f"g ({kind}[12, 32] x0) => ({kind}[12, 32] x4) {{ {' '.join(map(layer, range(4)))} }}"
    model = parse_model(graph, opset=17, w=(RANDOM.standard_normal((32, 32)) / 32).astype(dtype))
    return Trial(model, [{"x0": RANDOM.standard_normal((12, 32)).astype(dtype)}])


TRIALS = {
    "convolutional": lambda: Trial(onnx.load(digits.MODEL), [{"pixels": digits.held_out()["pixels"][:4]}]),
    "transformer": lambda: transformer(np.float32),
    "float16": lambda: transformer(np.float16),
    "int8": lambda: Trial(quantized_network(), [{"x0": RANDOM.standard_normal((32, 64), np.float32)}]),
}


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module("plant_faults")


@pytest.mark.parametrize("name", TRIALS)
def test_each_large_fault_is_found_and_placed_and_no_alarm_is_false(tool, name):
    outcomes, alarms = tool.try_model(TRIALS[name](), 24, 0, 0, ["onnxruntime", "refrt"])
    large = [outcome for outcome in outcomes if outcome.units > tool.MUST_FIND]
    assert len(large) >= 5
    assert ([outcome for outcome in large if not outcome.placed], alarms) == ([], [])


def test_a_fault_of_a_fusion_is_found_and_placed(tool):
    outcomes, _ = tool.try_model(TRIALS["transformer"](), 0, 6, 0, [])
    large = [outcome.placed for outcome in outcomes if outcome.units > 5 * tool.MUST_FIND]
    assert len(large) >= 3
    assert all(large)
