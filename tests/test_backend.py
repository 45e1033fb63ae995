import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import refrt
from refrt import backend
from tests.support import parse_model

A, B = np.float32([[1, 2], [3, 4]]), np.float32([10, 20])
MODEL = parse_model("g (float[2, 2] a, float[2] b) => (float[2, 2] sum, float[2, 2] y) { sum = Add(a, b) y = Neg(a) }")


@pytest.mark.parametrize("inputs", [[A, B], (A, numpy_helper.from_array(B)), {"b": B, "a": A}])
def test_inputs_by_position_or_name_and_outputs_by_both(inputs):
    outputs = backend.prepare(MODEL).run(inputs)
    assert isinstance(outputs, tuple)
    np.testing.assert_array_equal(outputs["sum"], A + B)
    np.testing.assert_array_equal(outputs[1], -A)


def test_it_is_an_onnx_backend_that_takes_the_options_of_load():
    assert issubclass(backend.Backend, onnx.backend.base.Backend)
    prepared = backend.Backend.prepare(MODEL, "CPU", providers=["reference"], rtol=1e-3)
    assert prepared.session.providers == ("reference",)
    assert backend.run_model(MODEL, [A, B], precision="float64")[0].dtype == np.float64


def test_an_initializer_among_the_inputs_is_not_fed():
    model = parse_model("g (float[2] b, float[2, 2] a) => (float[2, 2] y) { y = Add(a, b) }", b=B)
    np.testing.assert_array_equal(backend.run_model(model, A)[0], A + B)


def test_a_wrong_number_of_inputs_is_explained():
    with pytest.raises(refrt.InvalidInputError, match='2 are needed: "a", "b"'):
        backend.run_model(MODEL, [A])


def test_devices_and_compatibility():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("TPU")
    assert not backend.supports_device("CUDA:4096")
    with pytest.raises(refrt.UnsupportedError, match="no device"):
        backend.prepare(MODEL, "TPU")
    assert backend.is_compatible(MODEL)
    assert not backend.is_compatible(parse_model("g (float[2] x) => (y) { y = mine.Op(x) }", imports='"mine": 1'))


def test_the_cpu_means_the_cpu(monkeypatch):
    monkeypatch.setattr("refrt.session.devices._probe", lambda index: pytest.fail("it looked for a GPU"))
    assert backend.prepare(MODEL, "CPU").session.providers == ("jit", "reference")


def test_an_output_that_is_listed_twice_keeps_both_positions():
    model = parse_model("g (float[2] x) => (float[2] y, float[2] y, float[2] z) { y = Relu(x) z = Neg(x) }")
    assert [y.tolist() for y in backend.run_model(model, [B])] == [[10, 20], [10, 20], [-10, -20]]


RELU = helper.make_node("Relu", ["x"], ["y"])


@pytest.mark.parametrize(
    "call",
    [
        lambda: backend.prepare(MODEL, 5),
        lambda: backend.run_node("Relu", [A]),
        lambda: backend.run_node(RELU, [[[1.0], [1.0, 2.0]]]),
        lambda: backend.run_node(RELU, [A], opset_version="13"),
    ],
)
def test_bad_arguments_are_refused(call):
    with pytest.raises(refrt.RefrtError):
        call()


def test_run_node_follows_the_opset():
    node, x = helper.make_node("Softmax", ["x"], ["y"], axis=0), np.zeros((2, 2), np.float32)
    assert backend.run_node(node, [x])[0][0, 0] == 0.5
    assert backend.run_node(node, [x], opset_version=11)[0][0, 0] == 0.25


@pytest.mark.parametrize("inputs", [[A, np.float32(2)], [A, None, np.float32(2)]])
def test_run_node_with_an_omitted_input(inputs):
    (y,) = backend.run_node(helper.make_node("Clip", ["x", "", "high"], ["y"]), inputs)
    np.testing.assert_array_equal(y, np.minimum(A, 2))


def test_run_node_with_other_kinds_of_value():
    assert backend.run_node(helper.make_node("SequenceLength", ["s"], ["n"]), [[A, A, A]])["n"] == 3
    assert not backend.run_node(helper.make_node("OptionalHasElement", ["o"], ["has"]), [None])[0]
    (joined,) = backend.run_node(helper.make_node("StringConcat", ["s", "s"], ["y"]), [np.array(["ab"])] * 2)
    assert joined.tolist() == ["abab"]
    node = helper.make_node("DictVectorizer", ["m"], ["y"], domain="ai.onnx.ml", string_vocabulary=["a", "b"])
    assert backend.run_node(node, [{"b": 2.0}])[0].tolist() == [[0, 2]]
