"""The rewrite to channels last keeps what a graph computes. Here NumPy's kernels stand in for a plugin's."""

import re

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import refrt
from refrt.model import write
from refrt.model.source import open_model
from refrt.passes import pipeline
from refrt.passes.inference import infer_shapes
from refrt.passes.nodes import Semantics
from refrt_capi.api.schemas import NHWC_DOMAIN
from refrt_capi.host.rewrites import layout
from refrt_capi.host.rewrites.editor import GraphEditor
from refrt_capi.host.rewrites.quantized import separate_dequantizers
from tests.support import parse_model

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.standard_normal((2, 3, 4, 5)).astype(np.float32)
CONSTANTS = {
    "k": RANDOM.standard_normal((3, 3, 1, 1)).astype(np.float32),
    "by_channel": np.float32([1, -2, 3]).reshape(3, 1, 1),
    "by_column": np.float32([1, 2, 3, 4, 5]),
    "codes": np.uint8([100, 130, 160]).reshape(3, 1, 1),
    "step": np.float32(0.125),
    "zero": np.uint8(128),
    "shift": np.int64([0, 1, 0, -1, 0, -1, 0, 1]),
    "twice": np.float32([1, 1, 2, 1]),
}
# Each keeps the shape. A and B are earlier values, Y is the result and T a value between.
STEPS = (
    "Y = Conv(A, k)",
    "Y = MaxPool<kernel_shape = [1, 3], pads = [0, 1, 0, 1]>(A)",
    "T = GlobalAveragePool(A) Y = Mul(B, T)",
    "T = Resize(A, , twice) Y = AveragePool<kernel_shape = [2, 1], strides = [2, 1]>(T)",
    "Y = Relu(A)",
    "Y = Identity(A)",
    "Y = Softmax<axis = 1>(A)",
    "Y = Sub(A, B)",
    "Y = Add(by_channel, A)",
    "Y = Mul(A, by_column)",
    "Y = Mul(A, step)",
    "Y = Pad(A, shift)",
    "T = Concat<axis = -3>(A, B) Tb, Y = Split<axis = 1, num_outputs = 2>(T)",
    "T = Transpose<perm = [0, 2, 3, 1]>(A) Tb = Neg(T) Y = Transpose<perm = [0, 3, 1, 2]>(Tb)",
    "T = Transpose<perm = [3, 1, 0, 2]>(A) Y = Transpose<perm = [2, 1, 3, 0]>(T)",
    "T = QuantizeLinear(A, step, zero) Y = DequantizeLinear(T, step, zero)",
    "T = DequantizeLinear(codes, step, zero) Y = Add(A, T)",
)


def model_of(body, outputs="y"):
    return parse_model(f"g (float[2, 3, 4, 5] x) => ({outputs}) {{ {body} }}", **CONSTANTS)


def rewritten(proto, is_claimed=lambda node: True):
    model = open_model(proto).build()
    pipeline.normalize(model, Semantics())
    infer_shapes(model)
    editor = GraphEditor(model, model.graph)
    separate_dequantizers(editor, list(model.graph))
    claimed = set(filter(is_claimed, model.graph))
    return model, layout.ChannelsLast(editor, claimed, {node for node in claimed if node.op_type in layout.SENSITIVE})


def as_a_plugin_reads_it(model):
    """Each NHWC node as the standard one between Transposes. Resize is the same in any layout."""
    for node in [node for node in model.graph if node.domain == NHWC_DOMAIN]:
        node.domain = ""
        if node.op_type != "Resize":
            before = ir.node("Transpose", node.inputs[:1], {"perm": [0, 3, 1, 2]})
            inner = ir.node(node.op_type, [before.outputs[0], *node.inputs[1:]], dict(node.attributes))
            model.graph.insert_before(node, [before, inner])
            node.op_type = "Transpose"
            node.attributes.clear()
            node.attributes["perm"] = ir.AttrInt64s("perm", [0, 2, 3, 1])
            node.resize_inputs(1)
            node.replace_input_with(0, inner.outputs[0])
    return model


@st.composite
def models(draw):
    names, lines = ["x"], []
    for number in range(draw(st.integers(2, 8))):
        step, first, second = draw(st.sampled_from(STEPS)), *(draw(st.sampled_from(names[-2:])) for _ in range(2))
        names.append(f"v{number}")
        own = {"A": first, "B": second, "Y": names[-1], "T": f"t{number}", "Tb": f"u{number}"}
        lines.append(re.sub(r"\b(A|B|Y|Tb?)\b", lambda found, own=own: own[found[0]], step))
    return model_of(" ".join(lines), ", ".join(dict.fromkeys([names[-1], draw(st.sampled_from(names[1:]))])))


@settings(max_examples=120)
@given(models(), st.randoms(use_true_random=False))
def test_any_graph_computes_the_same(proto, random):
    model, rewrite = rewritten(proto, lambda node: random.random() < 0.85)
    for node in list(rewrite.converted):
        if random.random() < 0.2:
            rewrite.restore(node)
    known = {*model.graph.inputs, *model.graph.initializers.values(), None}
    for node in model.graph:
        assert known.issuperset(node.inputs)
        known.update(node.outputs)
    declared = {value.name: value.shape for node in model.graph for value in node.outputs}
    changed = refrt.load(write.to_proto(as_a_plugin_reads_it(model)), providers=["reference"], optimization="none")
    results = changed.run({"x": IMAGE}, list(declared))
    assert {name: y.shape for name, y in results.items()} == {name: tuple(shape) for name, shape in declared.items()}
    for name, expected in refrt.load(proto, providers=["reference"], optimization="none").run({"x": IMAGE}).items():
        assert_allclose(results[name], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "operators"),
    [
        (
            "a = Conv(x, k) r = Relu(a) b = Conv(r, k) s = Add(b, a) m = Mul(s, by_channel) y = GlobalMaxPool(m)",
            "Transpose Conv Relu Conv Add Mul GlobalMaxPool Transpose",
        ),
        (
            """t = Transpose<perm = [0, 3, 1, 2]>(x) p = GlobalMaxPool(t) u = Transpose<perm = [0, 2, 3, 1]>(p)
            y = Softmax(u)""",
            "GlobalMaxPool Softmax",
        ),
        (
            """q = QuantizeLinear(x, step, zero) d = DequantizeLinear(q, step, zero) c = Conv(d, k)
            y = QuantizeLinear(c, step, zero)""",
            "Q D Transpose Q D Conv Q D Transpose Q",
        ),
    ],
)
def test_transposes_stay_at_the_borders(body, operators):
    short = {"QuantizeLinear": "Q", "DequantizeLinear": "D"}
    assert " ".join(short.get(node.op_type, node.op_type) for node in rewritten(model_of(body))[0].graph) == operators
