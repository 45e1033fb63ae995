import numpy as np
import pytest

import refrt
from tests.providers.jit.twins import TARGETS, check, check_node, kernels_run, load, machine_of, random
from tests.support import node_model, parse_model

X = random(3, 5, 19)


def ints(*values):
    return np.array(values)


CASES = [
    ("Transpose", [X], {"perm": [2, 0, 1]}),
    ("Slice", [X, ints(-1, 1), ints(-100, 2**63 - 1), ints(2, 1), ints(-3, 2)], {}),
    ("Slice", [X, ints(4), ints(2), ints(1)], {}),
    ("Split", [X], {"axis": 2, "num_outputs": 3, "outputs": 3}),
    ("Split", [X, ints(1, 0, 4)], {"axis": 1, "outputs": 3}),
    ("Concat", [X, random(3, 0, 19), random(3, 2, 19)], {"axis": -2}),
    ("Expand", [random(5, 1), ints(2, 1, 19)], {}),
    ("Tile", [X, ints(2, 1, 3)], {}),
    ("Reshape", [X, ints(0, -1)], {}),
    ("Gather", [X, np.array([[4, -5], [0, 2]], np.int32)], {"axis": 1}),
    ("Gather", [X, random(23, dtype=np.int64) % 38 - 19], {"axis": 2}),
    ("Gather", [random(7, 3, dtype=bool), np.array(-2)], {}),
    ("GatherElements", [X, random(2, 4, 19, dtype=np.int64) % 5], {"axis": 1}),
    ("GatherND", [X, random(3, 4, 1, dtype=np.int64) % 5], {"batch_dims": 1}),
    ("GatherND", [X, random(17, 3, dtype=np.int64) % 3], {}),
    ("Pad", [X, ints(1, 0, -2, 0, 2, 3), np.float32(7)], {}),
    ("Pad", [X, ints(0, 4, 2, 1, 0, 18)], {"mode": "reflect"}),
    ("Pad", [X, ints(9, 1), None, ints(1)], {"mode": "edge"}),
    ("Trilu", [X, np.array(-1)], {"upper": 0}),
    ("Range", [np.array(10), np.array(-30), np.array(-3)], {}),
    ("ConstantOfShape", [ints(3, 19)], {}),
    ("DepthToSpace", [random(1, 8, 3, 5)], {"blocksize": 2, "mode": "CRD"}),
    ("DepthToSpace", [random(1, 8, 3, 5)], {"blocksize": 2}),
]


@pytest.mark.parametrize(("name", "inputs", "attributes"), CASES, ids=[case[0] for case in CASES])
def test_with_operands_fed_and_constant(name, inputs, attributes):
    check_node(name, *inputs, **attributes)
    check_node(name, *inputs, constant=range(1, len(inputs)), targets=TARGETS[:1], **attributes)


def test_transposing_copies_of_sizes_that_fill_no_square():
    model = parse_model("g (float[n, c, l] x) => (y) { y = Transpose<perm=[0, 2, 1]>(x) }")
    check(model, *({"x": random(*shape)} for shape in [(1, 1, 1), (2, 17, 15), (1, 64, 129), (3, 65, 8)]), tolerance=0)


@pytest.mark.parametrize("index", [19, -20, 2**62])
@pytest.mark.parametrize("axis", [0, 1])
def test_an_index_out_of_range_is_never_followed(index, axis):
    indices = np.arange(19)
    model, feeds = node_model("Gather", [random(19, 19), indices], axis=axis)
    session = load(model)
    session.run(feeds)
    indices[17] = index
    with pytest.raises(refrt.InvalidInputError, match=rf"(?s)Gather.*{index}"):
        session.run(feeds)


def test_shape_arithmetic_leaves_no_kernel_and_follows_new_sizes():
    graph = """g (float[b, s, 12] x) => (y) {
        shape = Shape(x)  b = Gather(shape, zero)  s = Gather(shape, one)  rows = Mul(b, s)  third = Div(twelve, three)
        r = Unsqueeze(rows, first)  t = Unsqueeze(third, first)  new = Concat<axis=0>(r, rest, t)
        z = Reshape(x, new)  y = Neg(z) }"""
    model = parse_model(graph, zero=0, one=1, three=3, twelve=12, first=[0], rest=[-1])
    feeds = [{"x": random(b, s, 12)} for b, s in [(1, 1), (2, 7), (5, 0), (3, 1)]]
    assert kernels_run(check(model, *feeds[:2], feeds[3]), feeds[1]) == ["Neg"]


def test_sizes_as_data():
    graph = """g (float[n, m] x) => (shape, y, ramp) {
        shape = Shape(x)  m = Gather(shape, one)  f = Cast<to=1>(m)  root = Sqrt(f)  y = Div(x, root)
        ramp = Range(one, m, one) }"""
    check(parse_model(graph, one=1), *({"x": random(2, m)} for m in (9, 1, 40)))


def test_a_product_of_sizes_and_a_float_range_over_it_stay_symbolic():
    graph = """g (float[n, m] x) => (y) {
        shape = Shape(x)  count = ReduceProd(shape)  flat = Reshape(x, count)  size = Squeeze(count)
        end = Cast<to=1>(size)  grid = Range(zero, end, one)  y = Add(flat, grid) }"""
    model = parse_model(graph, zero=np.float32(0), one=np.float32(1))
    check(model, {"x": random(2, 9)}, {"x": random(5, 1)})


def test_a_slice_bound_that_stops_clamping_is_traced_again():
    model = parse_model("g (float[n] x) => (y) { s = Slice(x, start, end)  y = Neg(s) }", start=[3], end=[8])
    check(model, *({"x": random(n)} for n in (5, 20, 2, 8, 3, 0, 6)))


def test_a_size_that_happened_to_be_one_or_equal_is_not_assumed_to_stay_so():
    model = parse_model("g (float[a, b] x, float[c, d] z) => (y) { y = Add(x, z) }")
    shapes = [((1, 1), (1, 1)), ((3, 1), (1, 20)), ((3, 20), (3, 20)), ((1, 20), (3, 1)), ((0, 4), (1, 4))]
    session = check(model, *({"x": random(*a), "z": random(*b, seed=1)} for a, b in shapes))
    with pytest.raises(refrt.InvalidInputError, match="Add"):
        session.run({"x": random(3, 20), "z": random(2, 20)})


def test_declared_inner_shapes_are_not_trusted():
    model = parse_model("g (float[n] x) => (float[2] y) <float[2] h> { h = Det(m)  y = Add(x, h) }", m=random(3, 3))
    assert load(model).run({"x": random(40)})["y"].shape == (40,)


def test_a_shape_that_depends_on_data_is_left_to_the_next_provider():
    graph = "g (int64[n] x) => (y) { most = ReduceMax<keepdims=0>(x)  r = Range(zero, most, one)  y = Neg(r) }"
    session = load(parse_model(graph, zero=0, one=1))
    assert [p.provider for p in session.placements] == ["jit", "reference", "jit"]
    assert "depends on data" in session.placements[1].declines[0].reason
    for most in (3, 5):
        assert session.run({"x": np.array([1, most])})["y"].tolist() == [-i for i in range(most)]
    assert machine_of(session).fallbacks == 0


def test_outputs_that_are_inputs_constants_or_each_other_get_memory_of_their_own():
    graph = "g (float[n] x) => (a, b, c) { a = Neg(x)  b = Reshape(a, column)  c = Identity(x) }"
    feeds = {"x": random(5)}
    results = check(parse_model(graph, column=[-1, 1]), feeds).run(feeds)
    assert not np.shares_memory(results["a"], results["b"])
    assert not np.shares_memory(results["c"], feeds["x"])


def test_a_trace_does_not_carry_a_huge_broadcast_past_the_size_limit():
    session = load(parse_model("g (float[1] x, int64[1] n) => (y) { e = Expand(x, n)  y = ReduceSum(e) }"))
    session.run({"x": random(1), "n": ints(4)})
    with pytest.raises(refrt.LimitError):
        session.run({"x": random(1), "n": ints(2**50)})


def test_updates_whose_indices_are_broadcast_all_reach_their_one_place():
    graph = """g (float[3] x, float[n] updates) => (y) {
        shape = Shape(updates)  indices = Expand(one, shape)
        y = ScatterElements<reduction="add">(x, indices, updates) }"""
    check(parse_model(graph, one=[1]), {"x": random(3), "updates": random(21)})


def test_lengths_in_a_batch_are_data_and_not_a_shape():
    graph = "g (float[n] x, int64[b] lengths) => (y) { end = Gather(lengths, zero)  y = Slice(x, zero, end) }"
    session = load(parse_model(graph, zero=[0]))
    assert len(session.run({"x": random(9), "lengths": np.full(100, 4)})["y"]) == 4
    assert machine_of(session).fallbacks == 0


def test_space_to_depth():
    check_node("SpaceToDepth", random(2, 3, 6, 9), blocksize=3, targets=TARGETS[:1])


def test_a_tensor_beyond_the_limit_is_reported_with_its_node():
    model, feeds = node_model("Expand", [random(1), np.array([2**30, 2**30])])
    with pytest.raises(refrt.LimitError, match=r"^node .*Expand.*a tensor of shape"):
        load(model).run(feeds)
