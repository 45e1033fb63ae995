"""What exporters write and onnxruntime runs, although the spec is stricter. Each means what its strict form means."""

import numpy as np
import pytest

import refrt
from tests.ops.tensors import assert_exact, f32, i64, noise, refused
from tests.support import node_model, run_op

X, SIGNAL, BOXES, SCORES = noise(2, 3), noise(2, 9), noise(1, 4, 4), noise(1, 1, 4)


@pytest.mark.parametrize(
    ("name", "lenient", "strict", "attributes"),
    [
        ("STFT", [SIGNAL, i64(2), noise(4)], [SIGNAL[..., None], i64(2), noise(4)], {}),
        ("Pad", [X, i64([[0, 1, 1, 0]])], [X, i64([0, 1, 1, 0])], {}),
        ("Expand", [X, i64([[2], [1], [1]])], [X, i64([2, 1, 1])], {}),
        ("Resize", [X, None, f32([[1, 2]])], [X, None, f32([1, 2])], {}),
        ("Compress", [X, np.array([[False], [True]])], [X, np.array([False, True])], {"axis": 0}),
        ("Clip", [X, f32([]), f32([0])], [X, None, f32(0)], {}),
        ("NonMaxSuppression", [BOXES, SCORES, i64(3), f32([]), f32([])], [BOXES, SCORES, i64(3)], {}),
        ("Dropout", [X, f32([]), np.zeros(0, bool)], [X], {}),
        ("ReduceSum", [f32(2), i64([-1])], [f32(2)], {}),
        ("Concat", [noise(1, 0), X], [X], {"axis": 1}),
        ("Split", [X], [X, i64([1, 1])], {"outputs": 2}),
    ],
)
@pytest.mark.parametrize("providers", [["reference"], None])
@pytest.mark.parametrize("first_constant", [1, 9], ids=["constants", "feeds"])
def test_a_lenient_node_means_its_strict_form(name, lenient, strict, attributes, providers, first_constant):
    def results(inputs):
        model, feeds = node_model(name, inputs, constant=range(first_constant, len(inputs)), **attributes)
        return refrt.load(model, providers=providers).run(feeds).values()

    for actual, expected in zip(results(lenient), results(strict), strict=True):
        assert_exact(actual, expected)


def test_an_empty_split_is_none():
    assert [part.shape for part in run_op("SplitToSequence", X, i64([]), keepdims=0)] == [(3,), (3,)]


def test_what_could_mean_two_things_is_refused():
    with refused("must have rank 1"):
        run_op("Pad", X, i64([[0, 1], [1, 0]]))
    with refused("may differ on axis 1 only"):
        run_op("Concat", noise(0, 5), X, axis=1)
