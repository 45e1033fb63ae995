"""The JIT takes the odd inputs that the reference kernels take, and refuses those that they refuse."""

import numpy as np
import pytest

import refrt
from tests.providers.jit.twins import TARGETS, assert_same, check, load, random
from tests.support import node_model, parse_model

X, NO_FLOAT, NO_INTEGER = random(4, 6), np.zeros(0, np.float32), np.zeros(0, np.int64)
BYTES = random(1, 2, 3, dtype=np.uint8)


@pytest.mark.parametrize(
    ("name", "inputs", "options"),
    [
        ("Clip", [X, NO_FLOAT, np.float32([[0.5]])], {}),
        ("Pad", [X, np.int64([[1, 0, 0, 2]]), NO_FLOAT], {}),
        ("Trilu", [X, NO_INTEGER], {}),
        ("Trilu", [X, np.int64([[1]])], {}),
        ("Split", [X], {"outputs": 2}),
        ("Split", [X, NO_INTEGER], {"outputs": 3, "num_outputs": 3, "axis": 1}),
        ("Concat", [np.zeros((1, 0), np.float32), X, X], {"axis": 1}),
        ("Reshape", [X, np.int64([[3], [8]])], {}),
        ("Resize", [X, None, np.float32([[1, 2]])], {"constant": [2]}),
        ("ReduceSum", [X, np.int64([1, -1])], {}),
        ("ReduceLogSumExp", [np.array(3, np.float32), np.int64([-1])], {}),
    ],
)
def test_forms_that_exporters_write_run_as_native_code(name, inputs, options):
    check(*node_model(name, inputs, **options), targets=TARGETS[:1], optimization="none")


@pytest.mark.parametrize(("picked", "axes"), [([0, 1], [0, -1]), (1, [0]), ([1, 0], [[0]])])
def test_a_product_of_sizes_takes_odd_axes(picked, axes):
    graph = "g (float[a, b] x) => (y) { s = Shape(x)  some = Gather(s, picked)  y = ReduceProd(some, axes) }"
    model = parse_model(graph, picked=np.int64(picked), axes=np.int64(axes))
    check(model, {"x": X}, {"x": random(3, 5)}, targets=TARGETS[:1], optimization="none")


def test_a_huge_step_is_no_failure():
    graph = "g (float[n] x) => (y) { y = Slice(x, zero, most, zero, most) }"
    model = parse_model(graph, zero=np.int64([0]), most=np.int64([2**63 - 1]))
    assert_same(load(model).run({"x": X[0]})["y"], X[0, :1], 0)


@pytest.mark.parametrize(
    ("name", "inputs", "options", "complaint"),
    [
        ("Dropout", [X, np.float32([0.5, 0.5])], {}, "ratio"),
        ("QuantizeLinear", [X, np.float32(1), np.uint8(0)], {"output_dtype": 3}, "output_dtype"),
        ("ConvInteger", [BYTES, BYTES.repeat(2, 0), None, np.uint8([[1, 2]])], {"constant": [1, 3]}, "w_zero_point"),
        ("GlobalMaxPool", [np.zeros((0, 4, 0), np.float32)], {}, "no maximum"),
        ("Split", [X, np.int64([2, 2])], {"outputs": 2, "num_outputs": 2}, "not both"),
        ("Concat", [NO_FLOAT, X], {"axis": 0}, "may differ"),
    ],
)
def test_what_the_reference_refuses_gets_no_answer(name, inputs, options, complaint):
    model, feeds = node_model(name, inputs, **options)
    with pytest.raises(refrt.RefrtError, match=complaint):
        load(model, optimization="none").run(feeds)
