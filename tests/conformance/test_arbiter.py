import numpy as np
import pytest

import refrt
from refrt_conformance import folders
from refrt_conformance.arbiter.literal import LiteralRun
from refrt_conformance.arbiter.open_questions import Openness
from refrt_conformance.arbiter.program import Program
from refrt_conformance.arbiter.trial import Arbiter, Observation, Trial
from refrt_conformance.case import EXACT
from refrt_conformance.comparison import mismatch
from refrt_conformance.results import Status
from tests.conformance.fakes import REPORTED
from tests.support import node_model, parse_model

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((2, 64, 64), np.float32)


def fault(arbiter, *outputs):
    return arbiter.fault(Observation(Status.PASS, outputs=[outputs]))


def of_node(*arguments, **attributes):
    model, feeds = node_model(*arguments, **attributes)
    return Arbiter(Trial(model, [feeds]))


def test_its_literal_run_is_the_sessions():
    for case in folders.load(REPORTED).cases:
        content = case.load()
        feeds = content.data_sets[0].feeds
        session = refrt.load(content.path, providers=["reference"], optimization="none")
        (run,) = Arbiter(Trial(content.path, [feeds])).runs
        assert mismatch(run.outputs, list(session.run(feeds).values()), EXACT) is None, case.name


def test_another_order_of_sums_is_rounding_and_one_wrong_element_is_not():
    arbiter = of_node("MatMul", [X, W])
    y = np.cumsum(X[:, ::-1, None] * W[::-1], axis=1)[:, -1]
    assert fault(arbiter, y) is None
    y[3, 5] += 0.005
    assert "1 of 4,096 elements are wrong; at [3, 5]" in fault(arbiter, y).detail


def test_a_product_in_half_precision_is_a_fault_only_of_a_float32_model():
    half = [x.astype(np.float16) for x in (X, W)]
    assert fault(of_node("MatMul", [X, W]), np.matmul(*half).astype(np.float32)).kind == "wrong values"
    assert fault(of_node("MatMul", half), np.nextafter(np.matmul(*half), np.float16(np.inf))) is None


def test_cancellation_widens_only_the_elements_that_suffer_it():
    model = parse_model("g (float[8] x, float[8] big) => (float[8] y) { s = Add(x, big) y = Sub(s, big) }")
    x, big = X[0, :8], np.float32([1e6, 0, 0, 0, 0, 0, 0, 0])
    arbiter = Arbiter(Trial(model, [{"x": x, "big": big}]))
    assert fault(arbiter, x) is None
    assert fault(arbiter, x + np.float32([0, 0.01, 0, 0, 0, 0, 0, 0])) is not None


def test_a_threshold_may_flip_only_where_rounding_reaches_it():
    model = parse_model("g (float[2] x) => (bool[2] y) { t = Tanh(x) y = Greater(t, limit) }", limit=np.tanh(X[0, 0]))
    arbiter = Arbiter(Trial(model, [{"x": np.float32([X[0, 0], X[0, 0] + 0.01])}]))
    assert fault(arbiter, np.array([True, True])) is None
    assert fault(arbiter, np.array([False, True])) is None
    assert fault(arbiter, np.array([False, False])) is not None


def test_integers_are_exact_and_moves_allow_nothing():
    big = np.array([2**60, 1])
    assert fault(of_node("Add", [big, big]), big * 2 + 1).kind == "wrong values"
    assert fault(of_node("Transpose", [X]), X.T * np.float32(1.00001)).kind == "wrong values"
    assert fault(of_node("Transpose", [X]), X.T[None]).kind == "wrong type or shape"


def test_a_nan_from_nowhere_is_a_fault_and_an_overflow_is_not():
    x = np.float32([1, 100])
    assert fault(of_node("Exp", [x]), np.float32([np.e, np.inf])) is None
    assert fault(of_node("Exp", [x]), np.float32([np.nan, np.inf])) is not None
    assert fault(of_node("Softmax", [x]), np.float32([0, np.nan])) is not None


def test_sizes_that_are_computed_in_floats_stay_as_written():
    model = parse_model(
        """g (float[n] x) => (float[m] y) {
            n = Shape(x) f = Cast<to=1>(n) scaled = Mul(f, share) count = Cast<to=7>(scaled) y = Slice(x, zero, count)
        }""",
        share=np.float32(0.7),
        zero=[0],
    )
    arbiter = Arbiter(Trial(model, [{"x": X[0, :10]}]))
    assert fault(arbiter, X[0, :7]) is None
    assert fault(arbiter, X[0, :6]).kind == "wrong type or shape"


IMAGE = np.ones((1, 1, 5), np.float32)


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "openness"),
    [
        ("ArgMax", [np.float32([1, np.nan])], {}, Openness.UNORDERED),
        ("ArgMax", [np.float32([1, 2])], {}, None),
        ("Cast", [np.float32([300])], {"to": 3}, Openness.UNDEFINED),
        ("Cast", [np.float32([1.5])], {"to": 3}, Openness.CHOICE),
        ("Cast", [np.float32([127])], {"to": 3}, None),
        ("Clip", [np.float32([np.inf]), np.array(0, np.float32)], {}, Openness.CHOICE),
        ("Resize", [IMAGE, None, np.float32([1, 1, 0.5])], {}, Openness.CHOICE),
        ("Resize", [IMAGE, None, np.float32([1, 1, 2])], {}, None),
        (
            "MaxPool",
            [IMAGE],
            {"kernel_shape": [2], "strides": [2], "auto_pad": "VALID", "ceil_mode": 1},
            Openness.CHOICE,
        ),
        ("MaxPool", [IMAGE], {"kernel_shape": [2], "auto_pad": "VALID", "ceil_mode": 1}, None),
        ("MaxPool", [IMAGE], {"kernel_shape": [2], "ceil_mode": 1}, None),
        ("RandomUniformLike", [IMAGE], {}, Openness.RANDOM),
        ("Dropout", [IMAGE], {}, None),
    ],
)
def test_open_questions_depend_on_the_inputs(operator, inputs, attributes, openness):
    questions = of_node(operator, inputs, **attributes).questions
    assert [question.openness for question in questions.values()] == [openness] * bool(openness)


def chain_of_sines(gain):
    steps = " ".join(f"m{i} = Mul(x{i}, gain) x{i + 1} = Sin(m{i})" for i in range(8))
    model = parse_model(f"g (float[1000] x0) => (float[1000] x8) {{ {steps} }}", gain=np.float32(gain))
    return Arbiter(Trial(model, [{"x0": np.linspace(0.1, 1, 1000, dtype=np.float32)}]))


@pytest.mark.parametrize("gain", [1, 99])
def test_no_element_is_excused_for_being_rare(gain):
    arbiter = chain_of_sines(gain)
    result = arbiter.runs[0].outputs[0].copy()
    result[7] = 100
    assert "1 of 1,000 elements are wrong; at [7]" in fault(arbiter, result).detail


def test_a_chaotic_output_is_undecided_and_not_right():
    arbiter = chain_of_sines(99)
    shuffled = [RANDOM.permutation(arbiter.runs[0].outputs[0])]
    ruling = arbiter.rule(0, shuffled)
    assert (ruling.deviations, ruling.undecided, arbiter.doubtful(0, shuffled)) == ([], ["x8"], ["x8"])


def test_most_of_a_sparse_map_being_right_excuses_no_spot():
    model = parse_model("g (float[64, 64] x) => (float[64, 64] y) { a = Add(x, x) y = Sigmoid(a) }")
    x = X - 9
    x[30, 20:23] = 4
    arbiter = Arbiter(Trial(model, [{"x": x}]))
    (y,) = arbiter.runs[0].outputs
    assert "3 of 4,096" in fault(arbiter, np.where(y > 0.5, 0, y)).detail


def test_an_element_next_to_a_pole_is_undecided_and_its_neighbours_are_not():
    model = parse_model("g (float[1000] x) => (float[1000] y) { s = Sin(x)  y = Reciprocal(s) }")
    x = np.linspace(1, 2, 1000, dtype=np.float32)
    x[0] = np.pi
    arbiter = Arbiter(Trial(model, [{"x": x}]))
    at_the_pole, elsewhere = (np.where(np.arange(1000) == i, 1e20, arbiter.runs[0].outputs[0]) for i in (0, 500))
    assert (fault(arbiter, at_the_pole), arbiter.doubtful(0, [at_the_pole])) == (None, ["y"])
    assert fault(arbiter, elsewhere).kind == "wrong values"


def test_an_output_whose_shape_rounding_decides_must_keep_its_type():
    graph = "g (float[2] x) => (int64[1, n] y) { t = Tanh(x) b = Greater(t, limit) y = NonZero(b) }"
    arbiter = Arbiter(Trial(parse_model(graph, limit=np.tanh(X[0, 0])), [{"x": X[0, 0] + np.float32([0, 1])}]))
    assert fault(arbiter, np.array([[1]])) is None
    assert fault(arbiter, np.array([[0, 1]])) is None
    assert fault(arbiter, np.float32([[0, 1]])).kind == "wrong type or shape"


def test_an_index_made_from_integers_is_the_written_one_but_other_floats_stay_exact():
    model = parse_model("""g (int64[1] n) => (int64[1] index, float[1] y) <float one = {1}> {
        x = Cast <to = 1> (n)
        position = Add(x, one)
        index = Cast <to = 7> (position)
        y = Add(x, one)
    }""")
    index, y = LiteralRun(Program(model), {"n": np.int64([2**24])}).exact
    assert (index.item(), y.item()) == (2**24, 2**24 + 1)
