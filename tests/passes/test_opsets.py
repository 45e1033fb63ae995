"""Domains that a model uses without importing them."""

import pytest
from onnx import helper

import refrt
from refrt import InvalidModelError, OperatorRegistry
from tests.ops.tensors import assert_close, f32
from tests.support import parse_model

X = f32([[-1, 2]])


def importing_only(domain, body):
    model = parse_model(f"g (float[1, 2] x) => (y) {{ {body} }}")
    model.opset_import[0].CopyFrom(helper.make_opsetid(domain, 21 if domain == "" else 1))
    return model


@pytest.mark.parametrize(
    ("imported", "body", "expected"),
    [
        ("", "y = ai.onnx.ml.Binarizer(x)", [[0, 1]]),
        ("", "y = ai.onnx.ml.LabelEncoder <keys_floats = [2.0], values_int64s = [7]> (x)", [[-1, 7]]),
        (
            "",
            'i = Cast <to = 7> (x) s = ai.onnx.ml.LabelEncoder <classes_strings = ["a", "b", "5"], '
            'default_string = "0"> (i) y = Cast <to = 1> (s)',
            [[0, 5]],
        ),
        ("", "y = com.microsoft.SampleOp(x)", X),
        ("ai.onnx.ml", "y = Relu(x)", [[0, 2]]),
        ("ai.onnx.ml", "y = Hardmax <axis = -1> (x)", [[0, 1]]),
        ("ai.onnx.ml", "a = Unsqueeze <axes = [0]> (x) y = Hardmax <axis = 0> (a)", [[[0, 1]]]),
        ("ai.onnx.ml", "k = Constant <value_ints = [1]> () y = ReduceMax(x, k)", [[2]]),
    ],
)
def test_the_nodes_tell_the_opset(imported, body, expected, tmp_path):
    saved = tmp_path / "saved.onnx"
    assert_close(refrt.load(importing_only(imported, body), optimized_model_path=saved).run({"x": X})["y"], expected)
    assert_close(refrt.load(saved).run({"x": X})["y"], expected)


def test_a_node_that_opsets_read_differently_is_refused():
    with pytest.raises(InvalidModelError, match=r'"Softmax" .* means something else before opset 13'):
        refrt.load(importing_only("ai.onnx.ml", "y = Softmax <axis = 0> (x)"))


def test_a_node_that_fits_no_opset_is_named():
    with pytest.raises(InvalidModelError, match='no attribute "slope"'):
        refrt.load(importing_only("ai.onnx.ml", "y = Relu <slope = 1.0> (x)"))


def test_an_operator_of_ones_own_needs_an_import_only_if_it_has_several_versions():
    model, operators = importing_only("", "y = acme.Twice(x)"), OperatorRegistry()
    operators.op("Twice", domain="acme", since=2, until=2)(lambda x: 2 * x)
    assert_close(refrt.load(model, operators=operators).run({"x": X})["y"], 2 * X)
    operators.op("Twice", domain="acme", since=3)(lambda x: x.repeat(2))
    with pytest.raises(InvalidModelError, match="has several versions"):
        refrt.load(model, operators=operators)
