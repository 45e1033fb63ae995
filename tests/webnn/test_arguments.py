"""Slips in a call's form, such as those of code that was ported from JavaScript."""

import numpy as np
import pytest

import refrt
from refrt import webnn
from refrt.webnn import layers
from refrt.webnn.signatures import SIGNATURES
from tests.webnn.calling import new_builder

ONES = np.ones(4)


def test_every_operator_refuses_an_unknown_option_and_missing_arguments():
    builder = new_builder()
    for name in SIGNATURES:
        with pytest.raises(refrt.InvalidInputError, match=f'{name}: there is no option "lable". Did you mean "label"'):
            getattr(builder, name)(lable="")
        with pytest.raises(refrt.InvalidInputError, match=f"{name}: missing"):
            getattr(builder, name)()


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda b, x: b.max_pool2d(x, windowDimensions=[2, 2]), 'Did you mean "window_dimensions"'),
        (lambda b, x: b.transpose(x, {"permutation": [1, 0]}), 'as keywords "permutation"'),
        (lambda b, x: b.triangular(x, upper="false"), "True or False"),
        (lambda b, x: b.input("y", {"shape": [1]}), "has the keys"),
        (lambda b, x: b.lower_tflite("model.tflite", [x]), "a dict by name"),
        (lambda b, x: webnn.ML().create_context(deviceType="cpu"), "write device_type"),
        (lambda b, x: webnn.ProgramKey.of(x), "MLGraph"),
        (lambda b, x: layers.linear(b, x, (np.eye(4), ONES)), "type Linear"),
        (lambda b, x: layers.linear(b.context, x, None), "type MLGraphBuilder"),
        (lambda b, x: layers.FeedForward(np.eye(4), np.eye(4)), "FeedForward: up is ndarray"),
        (lambda b, x: layers.bert_encoder_stack(b, x, [{}]), "type EncoderLayer"),
        (lambda b, x: layers.layer_norm(b, x, layers.LayerNorm(ONES, ONES, None)), "epsilon is NoneType"),
        (lambda b, x: layers.padding_mask(b, [[1], [1, 0]]), "cannot be read"),
    ],
)
def test_slips(slip, message):
    builder = new_builder()
    with pytest.raises(refrt.InvalidInputError, match=message):
        slip(builder, builder.input("x", [2, 4]))


@pytest.mark.parametrize("key", ["data_type", "dataType"])
def test_a_descriptor_may_be_a_dictionary(key):
    builder, descriptor = new_builder(), {key: "int32", "shape": [2]}
    graph = builder.build(builder.add(builder.input("x", descriptor), builder.constant(descriptor, [1, 2])))
    assert builder.context.compute(graph, np.int32([10, 20])).tolist() == [11, 22]
    assert builder.context.create_tensor(descriptor).descriptor == graph.outputs["output"]
    tensor = builder.context.create_tensor({**descriptor, "readable": True})
    assert (tensor.readable, tensor.writable) == (True, False)
