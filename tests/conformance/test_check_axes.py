"""`refrt check` on dynamic axes, and the probe behind it."""

import numpy as np
import pytest

from refrt._feeds import write_data_set
from refrt_conformance import axes
from refrt_conformance.arbiter.program import Program
from tests.conformance.checking import assert_error, assert_sound, check, found
from tests.support import parse_model

f32, i64 = np.float32, np.int64
W = np.ones((8, 4), f32)
DENSE = "g (float[N, 2, 4] x) => (float[N, 4] y) { [flat] f = Reshape(x, sizes)  [dense] y = MatMul(f, w) }"


def test_a_free_batch(tmp_path):
    assert_sound(result := check(tmp_path, parse_model(DENSE, sizes=i64([-1, 8]), w=W)))
    assert result.report["axes"] == [{"axis": 'axis 0 ("N") of input "x"', "works": [1, 2, 3], "fails": []}]


@pytest.mark.parametrize("sizes", [[1, 8], [1, -1], [5, 8], [2, -1]])
def test_a_baked_batch(tmp_path, sizes):
    result = check(tmp_path, parse_model(DENSE, sizes=i64(sizes), w=W))
    assert_error(result, "axis", "flat", f"works only at size {sizes[0]},", '"x"')


def test_a_baked_batch_on_given_inputs_of_another_size(tmp_path):
    result = check(tmp_path, parse_model(DENSE, sizes=i64([1, 8]), w=W), x=np.ones((3, 2, 4), f32))
    assert (result.status, found(result)) == (1, [("run", "flat"), ("axis", "flat")])


def test_two_sizes_baked_into_one_node(tmp_path):
    graph = "g (float[batch, length, 6] x) => (float[?, ?, 2, 3] y) { [heads] y = Reshape(x, sizes) }"
    result = check(tmp_path, parse_model(graph, sizes=i64([2, 7, 2, 3])))
    assert found(result) == [("axis", "heads")] * 2


SILENT = {
    "Reshape": ("[culprit] h = Reshape(x, row)", "N, ?"),
    "Slice": ("[culprit] h = Slice(x, zero, one)", "N, 4"),
    "Gather": ("[culprit] h = Gather(x, zero)", "N, 4"),
}


@pytest.mark.parametrize(("node", "declared"), SILENT.values(), ids=SILENT)
def test_a_baked_size_that_runs(tmp_path, node, declared):
    graph = f"g (float[N, 4] x) => (float[{declared}] y) {{ {node}  y = Relu(h) }}"
    constants = {"row": i64([1, -1]), "zero": i64([0]), "one": i64([1])}
    assert_error(check(tmp_path, parse_model(graph, **constants)), "axis", "culprit", "only at size 1", '"N" is 2')
    assert_sound(check(tmp_path, parse_model(graph.replace(f"[{declared}] y", "[1, ?] y"), **constants)))


def test_a_baked_size_in_an_output_whose_axes_have_other_names(tmp_path):
    graph = "g (float[N, 4] x) => (float[rows, columns] y) { [flat] h = Reshape(x, sizes)  y = Relu(h) }"
    assert found(check(tmp_path, parse_model(graph, sizes=i64([1, -1]))), "warning") == [("axis", "flat")]
    assert_sound(check(tmp_path, parse_model(graph, sizes=i64([-1, 4]))))


def test_a_size_of_one_broadcasts_and_proves_nothing(tmp_path):
    graph = "g (float[length] x) => (float[?] y) { [place] y = Add(x, table) }"
    result = check(tmp_path, parse_model(graph, table=np.ones(6, f32)), x=np.ones(6, f32))
    assert_error(result, "axis", "place")


@pytest.mark.parametrize("names", [("N", "T", "N", "T"), ("a", "b", "c", "d"), ("?", "?", "?", "?")])
@pytest.mark.parametrize("sizes", [[0, -1, 1], [-1, 16, 1]])
def test_axes_that_move_together(tmp_path, names, sizes):
    graph = """g (float[{}, {}] x, float[{}, {}] mask) => (float[?, ?, 1] y) {{
        masked = Mul(x, mask)
        [last] r = Reshape(masked, sizes)
        u = Unsqueeze(masked, two)
        y = Concat<axis = 0>(r, u)
    }}"""
    result = check(tmp_path, parse_model(graph.format(*names), sizes=i64(sizes), two=i64([2])))
    if 16 in sizes:
        assert (result.status, [kind for kind, _ in found(result)]) == (1, ["axis"])
    else:
        assert (result.status, result.report["findings"]) == (0, [])


@pytest.mark.parametrize("total", ['"past + new"', "total", "?"])
@pytest.mark.parametrize("past", [0, 4])
def test_a_mask_over_past_and_new_tokens(tmp_path, total, past):
    graph = f"""g (float[B, new] x, float[B, past] cache, float[B, {total}] mask) => (float[B, {total}] y) {{
        all = Concat<axis = 1>(cache, x)
        y = Concat<axis = 0>(all, mask)
    }}""".replace("=> (float[B,", "=> (float[?,")
    feeds = {"x": np.ones((1, 3), f32), "cache": np.ones((1, past), f32), "mask": np.ones((1, past + 3), f32)}
    result = check(tmp_path, parse_model(graph), **feeds)
    assert (result.status, result.report["findings"]) == (0, [])


def test_a_mask_that_is_declared_for_one_new_token(tmp_path):
    graph = """g (float[1, new] x, float[1, past] cache, float[1, "past + 1"] mask) => (float[2, "past + 1"] y) {
        all = Concat<axis = 1>(cache, x)
        y = Concat<axis = 0>(all, mask)
    }"""
    assert_sound(check(tmp_path, parse_model(graph), "--dim", "new=1"))


def test_an_axis_that_is_tied_to_a_sequence_is_left_open(tmp_path):
    graph = "g (seq(float[N]) s, float[N] x) => (float[N] y) { item = SequenceAt(s, zero)  y = Add(item, x) }"
    assert_sound(result := check(tmp_path, parse_model(graph, zero=i64(0)), "--dim", "N=6"))
    assert "sequences" in result.report["unchecked"][0]


def test_sizes_that_a_model_needs_by_design(tmp_path):
    graph = """g (float[1, 1, H, W] x) => (float[1, 1, H, W] y) {
        down = SpaceToDepth<blocksize = 32>(x)
        y = DepthToSpace<blocksize = 32>(down)
    }"""
    assert_sound(result := check(tmp_path, parse_model(graph)))
    assert [(axis["works"], axis["fails"]) for axis in result.report["axes"]] == [([224, 448], [112, 225])] * 2
    assert_sound(result := check(tmp_path, parse_model(graph.replace("H, W", "rows, 32")), "--dim", "rows=20"))
    assert "was checked with" in result.err


def test_a_longest_length(tmp_path):
    graph = "g (int64[1, T] positions) => (float[1, T] y) { y = Gather(table, positions) }"
    assert_sound(check(tmp_path, parse_model(graph, table=np.ones(16, f32)), positions=np.arange(16)[None]))


def test_a_stride_does_not_hide_a_baked_size(tmp_path):
    graph = """g (float[1, 1, H, 4] x) => (float[1, 4] y) {
        p = MaxPool<kernel_shape = [4, 4], strides = [4, 4]>(x)
        f = Flatten(p)
        [dense] y = MatMul(f, w)
    }"""
    assert_error(check(tmp_path, parse_model(graph, w=W)), "axis", "dense", "only at size 32 or 33,")


def test_an_input_that_states_a_size(tmp_path):
    graph = "g (float[T] x, int64[1] size) => (float[T] y) { y = Reshape(x, size) }"
    assert_sound(check(tmp_path, parse_model(graph), x=np.ones(6, f32), size=i64([6])))


def test_a_squeeze_that_takes_a_batch_of_one(tmp_path):
    graph = "g (float[N, 4, 1] x) => (float[N, 4] y) { [squeeze] y = Squeeze(x) }"
    assert found(check(tmp_path, parse_model(graph), "--dim", "N=2"), "warning") == [("axis", "squeeze")]


def test_every_data_set_runs(tmp_path):
    for number, batch in enumerate([1, 3]):
        write_data_set(tmp_path / f"case/test_data_set_{number}", "input", {"x": np.ones((batch, 2, 4), f32)})
    result = check(tmp_path, parse_model(DENSE, sizes=i64([1, 8]), w=W), "-i", tmp_path / "case")
    assert ("run", "flat") in found(result) and "in data set 1" in result.err


def test_sizes_that_a_data_set_shows_to_work(tmp_path):
    """No rule of thumb finds that "b" must be the square of "a"."""
    graph = """g (float[a, a] x, float[b] z) => (float[b] y) { f = Reshape(x, flat)  y = Add(f, z) }"""
    for number, size in enumerate([5, 10]):
        feeds = {"x": np.ones((size, size), f32), "z": np.ones(size * size, f32)}
        write_data_set(tmp_path / f"case/test_data_set_{number}", "input", feeds)
    result = check(tmp_path, parse_model(graph, flat=i64([-1])), "-i", tmp_path / "case")
    assert (result.status, [axis["works"][-2:] for axis in result.report["axes"]]) == (0, [[5, 10], [25, 100]])


def test_a_failure_that_generated_inputs_may_cause_is_not_blamed_on_the_model(tmp_path):
    graph = "g (float[4] x, int64[2] sizes) => (float[?, ?] y) { [fold] y = Reshape(x, sizes) }"
    result = check(tmp_path, parse_model(graph))
    assert (result.status, found(result)) == (2, []) and "fold" in result.report["unchecked"][0]
    fixed = parse_model(graph.replace(", int64[2] sizes", ""), sizes=i64([3, 2]))
    assert_error(check(tmp_path, fixed), "run", "fold")


def test_resized_feeds_are_like_the_given_ones_but_no_copies():
    graph = "g (float[N, T] x, int64[N, T] ids, int64[N, T] places, int64[N, T] mask) => (float[N, T] y) { y = Neg(x) }"
    feeds = {"x": f32([[0.5, 1, 2, 3, 4]]), "ids": i64([[7, 3, 9, 4, 5]]), "places": np.arange(5)[None]}
    feeds["mask"] = i64([[1, 1, 1, 1, 0]])
    probes = {
        (probe.axis.name, probe.size): probe.feeds for probe in axes.other_sizes(Program(parse_model(graph)), feeds)
    }
    taller, longer = probes["N", 2], probes["T", 10]
    assert [bool((x[0] == x[1]).all()) for x in taller.values()] == [False, False, True, True]
    assert longer["places"].tolist() == [list(range(10))] and set(longer["ids"].flat) == {3, 4, 5, 7, 9}
