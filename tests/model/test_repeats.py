"""Definitions that a file lists more than once."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import refrt
from refrt import InvalidModelError
from tests.ops.tensors import assert_exact, f32, i64, strings
from tests.support import parse_model

W = f32([np.nan, 2])
BRANCH = "b () => (r) { r = Identity(w) }"


def dense(graph, w):
    graph.initializer.append(numpy_helper.from_array(w, "w"))


def typed(graph, w):
    graph.initializer.append(helper.make_tensor("w", helper.np_dtype_to_tensor_dtype(w.dtype), w.shape, w.ravel()))


def sparse(graph, w):
    parts = numpy_helper.from_array(w.ravel(), "w"), numpy_helper.from_array(np.arange(w.size))
    graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, w.shape))


def constant(graph, w):
    graph.node.append(helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(w)))


def model_with(*copies, nested=False):
    body = f"y = If <then_branch = {BRANCH}, else_branch = {BRANCH}> (c)" if nested else "y = Identity(w)"
    model = parse_model(f"g () => (y) {{ {body} }}", c=True)
    for graph in [attribute.g for attribute in model.graph.node[0].attribute] or [model.graph]:
        for define, w in copies:
            define(graph, w)
    return model


PAIRS = [(dense, dense), (dense, typed), (dense, sparse), (sparse, sparse), (dense, constant), (constant, constant)]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_equal_weights_count_once(first, second, nested):
    assert_exact(refrt.load(model_with((first, W), (second, W), nested=nested)).run({})["y"], W)


@pytest.mark.parametrize("w", [strings(["a", "b"]), f32(3), f32([]), np.arange(50_000)])
def test_weights_of_any_kind_may_repeat(w, tmp_path):
    onnx.save(model_with((dense, w), (dense, w)), tmp_path / "m.onnx")
    assert_exact(refrt.load(tmp_path / "m.onnx").run({})["y"], w)


@pytest.mark.parametrize("other", [f32([np.nan, 3]), W[None], W.view(np.int32)])
@pytest.mark.parametrize(("first", "second"), PAIRS)
def test_weights_that_differ_are_refused(first, second, other):
    with pytest.raises(InvalidModelError, match='"w" is defined twice, with different contents'):
        refrt.load(model_with((first, W), (second, other)))


def test_a_constant_node_may_be_the_default_of_an_input():
    model = parse_model("g (int64[1] w) => (y) { w = Constant <value = int64[1] {4}> () y = Neg(w) }")
    session = refrt.load(model)
    assert [session.run(feeds)["y"].tolist() for feeds in ({}, {"w": i64([1])})] == [[-4], [-1]]


def test_other_repeats_that_mean_one_thing():
    model = parse_model("""g (float[1] x, float[1] x) => (y) {
        [same] a = LeakyRelu <alpha = 0.5, alpha = 0.5> (x)
        [same] y = Neg <__note = 1> (a) }""")
    model.opset_import.append(helper.make_opsetid("ai.onnx", 21))
    model.graph.initializer.append(numpy_helper.from_array(W))
    session = refrt.load(model)
    assert [meta.name for meta in session.inputs] == ["x"]
    assert session.run({"x": f32([-4])})["y"].tolist() == [2]


def test_an_input_cannot_have_two_types():
    with pytest.raises(InvalidModelError, match="listed twice, with different types"):
        refrt.load(parse_model("g (float[1] x, double[1] x) => (y) { y = Neg(x) }"))


def test_the_inputs_of_a_subgraph_go_by_position():
    body = "b (float[1] s, float[1] s) => (t) { t = Neg(s) }"
    with pytest.raises(InvalidModelError, match="defined twice"):
        refrt.load(parse_model(f"g (float[1] x) => (y) {{ y = Scan <num_scan_inputs = 1, body = {body}> (x, x) }}"))
