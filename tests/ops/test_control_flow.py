"""If, Loop, Scan and SequenceMap, where the backend suite does not reach."""

import numpy as np
import pytest

import refrt
from tests.support import parse_model


def run(graph, opset=21, **feeds):
    session = refrt.load(parse_model(graph, opset=opset), providers=["reference"], optimization="none")
    return list(session.run({name: x if isinstance(x, list) else np.asarray(x) for name, x in feeds.items()}).values())


def counting_loop(arguments):
    """The body asks to stop after its third run."""
    return f"""g (int64 trips, bool go, double[2] start) => (last, all) {{
        last, all = Loop({arguments}, start) <body = b (int64 i, bool c, double[2] x) => (more, y, double[2] step) {{
            two = Constant<value_int=2>()
            more = Less(i, two)
            y = Add(x, x)
            step = Identity(y)
        }}>
    }}"""


@pytest.mark.parametrize(
    ("arguments", "trips", "go", "iterations"),
    [
        ("trips, go", 5, True, 3),
        ("trips, go", 2, True, 2),
        ("trips, go", 5, False, 0),
        ("trips, go", -1, True, 0),
        ('trips, ""', 5, False, 5),
        ('"", go', 0, True, 3),
        ('"", ""', 0, False, 3),
    ],
)
def test_loop_modes(arguments, trips, go, iterations):
    last, steps = run(counting_loop(arguments), trips=trips, go=go, start=np.array([1.0, 3]))
    np.testing.assert_array_equal(last, np.array([1.0, 3]) * 2**iterations)
    np.testing.assert_array_equal(steps, np.outer(2.0 ** np.arange(1, iterations + 1), [1, 3]), strict=True)


def test_a_scan_output_must_keep_its_shape():
    graph = """g (int64 trips, double[N] start) => (last, all) {
        last, all = Loop(trips, "", start) <body = b (i, c, x) => (more, y, step) {
            more = Identity(c)
            y = Concat<axis=0>(x, x)
            step = Identity(y)
        }>
    }"""
    with pytest.raises(refrt.InvalidInputError, match=r"float64\[2\] at first and float64\[4\] in iteration 1"):
        run(graph, trips=2, start=np.ones(1))


SUMS = "body = b (double[2] s, double[2] x) => (double[2] t, double[2] y) { t = Add(s, x) y = Identity(t) }"


def test_scan_axes_and_directions():
    graph = f"""g (double[2] s, double[2, N] xs) => (last, all) {{
        last, all = Scan(s, xs) <num_scan_inputs=1, scan_input_axes=[-1], scan_input_directions=[1],
            scan_output_axes=[1], scan_output_directions=[1], {SUMS}>
    }}"""
    xs = np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(run(graph, s=np.zeros(2), xs=xs)[1], xs[:, ::-1].cumsum(1)[:, ::-1])
    last, steps = run(graph, s=np.ones(2), xs=xs[:, :0])
    assert (last.tolist(), steps.shape) == ([1, 1], (2, 0))


def test_scan_8_reverses_each_entry_within_its_length():
    graph = f"""g (int64[3] lengths, double[3, 2] s, double[3, 3, 2] xs) => (last, all) {{
        last, all = Scan(lengths, s, xs) <num_scan_inputs=1, directions=[1], {SUMS}>
    }}"""
    xs = np.arange(18.0).reshape(3, 3, 2)
    last, steps = run(graph, 8, lengths=np.array([0, 2, 3]), s=np.zeros((3, 2)), xs=xs)
    assert last.tolist() == [[0, 0], [14, 16], [42, 45]]
    assert steps[..., 0].tolist() == [[0, 0, 0], [8, 14, 0], [16, 30, 42]]
    with pytest.raises(refrt.InvalidInputError, match="3 lengths from 0 to 3"):
        run(graph, 8, lengths=np.array([0, 2, 4]), s=np.zeros((3, 2)), xs=xs)


def test_scan_inputs_must_have_one_length():
    graph = """g (double[N] a, double[M] b) => (all) {
        all = Scan(a, b) <num_scan_inputs=2, body = b (x, y) => (z) { z = Add(x, y) }>
    }"""
    assert run(graph, a=np.ones(2), b=np.ones(2))[0].tolist() == [2, 2]
    with pytest.raises(refrt.InvalidInputError, match=r"but have \[2, 3\]"):
        run(graph, a=np.ones(2), b=np.ones(3))


def test_if_takes_a_condition_of_one_element():
    graph = """g (bool[N] c, double x) => (y) {
        y = If(c) <then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (b) { b = Identity(x) }>
    }"""
    assert run(graph, c=np.array([True]), x=2.0)[0] == -2
    with pytest.raises(refrt.InvalidInputError, match="must hold one element"):
        run(graph, c=np.array([True, False]), x=2.0)


def test_sequence_map_pairs_sequences_and_repeats_tensors():
    graph = """g (seq(double[N]) a, seq(double[N]) b, double k) => (ys) {
        ys = SequenceMap(a, b, k) <body = f (double[N] x, double[N] y, double c) => (double[N] z) { z = Sum(x, y, c) }>
    }"""
    items = [np.ones(1), np.ones(2)]
    assert [y.tolist() for y in run(graph, a=items, b=items, k=5.0)[0]] == [[7], [7, 7]]
    assert run(graph, a=[], b=[], k=5.0) == [[]]
    with pytest.raises(refrt.InvalidInputError, match="same length"):
        run(graph, a=items, b=items[:1], k=5.0)


@pytest.mark.parametrize(("declared", "shape"), [("[1]", (2, 1)), ("", (2,))])
@pytest.mark.parametrize("go", [True, [True]])
def test_the_iteration_number_and_the_condition_have_the_rank_that_the_body_declares(declared, shape, go):
    graph = f"""g (int64 trips, bool{"[1]" * isinstance(go, list)} go) => (numbers, flags) {{
        numbers, flags = Loop(trips, go) <body = b (int64{declared} i, bool{declared} c) => (more, number, flag) {{
            more = Identity(c)
            number = Identity(i)
            flag = Identity(c)
        }}>
    }}"""
    assert [y.shape for y in run(graph, trips=2, go=go)] == [shape, shape]
