import numpy as np
import pytest

from refrt.providers.jit.codegen.target import host_targets
from tests.providers.jit.twins import TARGETS, check, check_node, load, random
from tests.support import node_model, parse_model


@pytest.mark.parametrize("axes", [[-1], [0], [1], [0, 2], [0, 1, 2]])
@pytest.mark.parametrize("name", ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"])
def test_reductions_along_any_axes(name, axes):
    check_node(name, random(3, 35, 19), np.array(axes), constant=[1], keepdims=len(axes) % 2)


@pytest.mark.parametrize("name", ["ReduceSum", "ReduceMin", "ReduceMax"])
def test_integer_reductions_are_exact(name):
    check_node(name, random(5, 37, dtype=np.int64) + 2**55, np.array([1]), constant=[1])


@pytest.mark.parametrize("name", ["ReduceMin", "ReduceMax", "Softmax", "LogSoftmax"])
@pytest.mark.parametrize("axis", [0, 1])
def test_nan_and_infinity_reach_only_their_own_rows(name, axis):
    x = random(21, 37)
    x[0, 36], x[3, 1], x[5, 2], x[7] = np.nan, np.inf, -np.inf, -np.inf
    if name.startswith("Reduce"):
        check_node(name, x, np.array([axis]), constant=[1])
    else:
        check_node(name, x, axis=axis)


@pytest.mark.parametrize("target", host_targets())
def test_a_long_sum_stays_accurate(target):
    x = np.full((1, 4_000_001), 0.1, np.float32)
    model, feeds = node_model("ReduceSum", [x])
    assert load(model, target).run(feeds)["y0"].item() == pytest.approx(x.sum(dtype=float), rel=2e-5)


def test_a_mean_that_is_spread_over_its_row_again():
    graph = "g (float[n, 19] x) => (y) { m = ReduceMean<axes=[1]>(x)  s = Shape(x)  y = Expand(m, s) }"
    check(parse_model(graph, opset=13), {"x": random(3, 19)})


def test_products():
    check_node("ReduceProd", random(3, 5, 7), np.array([0, 2]), keepdims=0, targets=TARGETS[:1])
    check_node("ReduceProd", random(9, dtype=np.int32), targets=TARGETS[:1])
    graph = "g (float[a, b] x) => (y) { shape = Shape(x)  y = ReduceProd(shape) }"
    check(parse_model(graph), {"x": random(3, 5)}, {"x": random(2, 7)}, targets=TARGETS[:1])


@pytest.mark.parametrize(("name", "axis", "last"), [("ArgMax", 1, 0), ("ArgMin", 0, 1)])
def test_positions_of_extremes_with_ties_and_nan(name, axis, last):
    x = random(21, 37).round()
    x[2, [5, 30]], x[7, 5], x[9] = np.nan, np.nan, -np.inf
    check_node(name, x, axis=axis, select_last_index=last, keepdims=last, targets=TARGETS[:1])
    check_node(name, random(5, 19, dtype=np.uint8), axis=axis, targets=TARGETS[:1])


def test_norms_and_log_sum_exp_at_the_extremes():
    x = random(6, 19)
    x[0], x[1], x[2, 3], x[3, 3], x[4] = 0, 1e30, np.nan, np.inf, -np.inf
    check_node("LpNormalization", x, axis=1, p=2)
    check_node("LpNormalization", x, axis=1, p=1)
    check_node("ReduceLogSumExp", np.delete(x, 1, 0), np.array([1]))
