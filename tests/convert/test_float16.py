"""Conversion to float16, on models that each hold one trap."""

import numpy as np
import onnx
import pytest

from refrt.errors import UnsupportedError
from refrt_conformance.convert.conversion import convert, nodes_to_keep
from tests.convert.models import (
    LOWEST,
    NORM,
    VARIANCE,
    converted,
    error,
    kept,
    layers,
    model,
    normal,
    normalized,
    run,
    weight,
)

X = {"x": normal(8, 16)}


def test_a_harmless_model_is_narrow_throughout():
    result, written = converted(layers(), {"h0": normal(8, 16)})
    assert (result.kept, result.narrow_share, result.trials) == ([], 1, 1)
    assert {tensor.data_type for tensor in written.graph.initializer} == {onnx.TensorProto.FLOAT16}
    assert [node.op_type for node in written.graph.node].count("Cast") == 2
    assert {"p0", "h1", "p3"} <= {node.output[0] for node in written.graph.node}


def test_a_norm_that_overflows_is_kept_with_no_cast_within():
    result, written = converted(normalized(400), X)
    assert ({"square", "mean", "padded", "root"} <= kept(result, "range"), result.narrow_share) == (True, 1)
    assert not {"square", "mean", "padded"} & {node.input[0] for node in written.graph.node if node.op_type == "Cast"}


def test_values_near_the_limit_leave_room_for_other_data():
    original = normalized(50)
    _, written = converted(original, X)
    assert error(original, written, {"x": X["x"] * 1.9}) < 0.01


def test_cancellation_keeps_just_the_nodes_that_cause_it():
    body = f"x = MatMul(given, w)  {VARIANCE}  root = Sqrt(variance)  scaled = Mul(x, root)  y = MatMul(scaled, w)"
    original = model(body, "(float[N, 16] given) => (float[N, 16] y)", w=weight(1), shift=50.0)
    result, _ = converted(original, {"given": normal(8, 16)})
    assert {"square", "power", "mean", "offset", "variance"} <= kept(result, "error")
    assert (kept(result) & {"root", "scaled"}, result.narrow_share) == (set(), 1)


def test_a_sensitive_product_is_found_among_many():
    """Its weights are too small for float16, and the next node makes up for that."""
    original = layers(12)
    original.graph.initializer[7].CopyFrom(onnx.numpy_helper.from_array(weight(8) * np.float32(1e-7), "w7"))
    original.graph.initializer[8].CopyFrom(onnx.numpy_helper.from_array(weight(9) * np.float32(1e4), "w8"))
    result, _ = converted(original, {"h0": normal(8, 16) * 30})
    assert "p7" in kept(result)
    assert kept(result) <= {"p7", "h8", "p8"}


def test_weights_beyond_the_range_stay_wide():
    body = "a = MatMul(x, large)  b = Mul(a, small)  y = MatMul(b, w)"
    result, _ = converted(model(body, large=weight(1) * np.float32(1e7), small=1e-7, w=weight(2)), X)
    assert (kept(result), result.narrow_share) == ({"a", "b"}, 0.5)


@pytest.mark.parametrize(
    "masking",
    [
        "off = Sub(one, mask)  bias = Mul(off, lowest)  masked = Add(scores, bias)",
        "on = Greater(mask, half)  masked = Where(on, scores, lowest)",
    ],
)
def test_a_mask_that_the_data_never_uses_still_works(masking):
    body = f"scores = MatMul(x, w)  {masking}  weights = Softmax(masked)  y = MatMul(weights, w)"
    signature = "(float[N, 16] x, float[N, 16] mask) => (float[N, 16] y)"
    original = model(body, signature, w=weight(1), one=1.0, half=0.5, lowest=LOWEST)
    result, written = converted(original, X | {"mask": np.ones((8, 16), np.float32)})
    assert error(original, written, X | {"mask": np.tril(np.ones((8, 16), np.float32), -1)}) < 0.01
    assert result.narrow_share == 1


def test_an_epsilon_still_protects_a_row_of_zeros():
    original = model(f"h = MatMul(x, w)  {NORM}  y = MatMul(normed, w)", w=weight(1), two=2.0, epsilon=1e-20)
    result, written = converted(original, X)
    assert kept(result, "epsilon") == {"padded", "root", "normed"}
    assert not run(written, {"x": np.zeros((1, 16), np.float32)})[0].any()


def test_sizes_that_are_computed_in_floats_stay_exact():
    body = """h = MatMul(x, w)  sizes = Shape(h)  real = Cast<to = 1>(sizes)  scaled = Mul(real, factors)
              whole = Cast<to = 7>(scaled)  y = Reshape(h, whole)"""
    original = model(body, "(float[N, 16] x) => (float[M, 8] y)", w=weight(1), factors=np.float32([2, 0.5]))
    _, written = converted(original, X)
    assert error(original, written, {"x": normal(4099, 16)}) < 0.01


def test_an_index_that_float64_would_get_otherwise_is_the_originals():
    """10 * 0.7 is 7 in float32, but a little less if the float32 constant is multiplied in float64."""
    body = """real = Cast<to = 1>(at)  scaled = Mul(real, factor)  bucket = Cast<to = 7>(scaled)
              rows = Gather(w, bucket)  y = MatMul(rows, w)"""
    original = model(body, "(int64[N] at) => (float[N, 16] y)", w=weight(1), factor=0.7)
    result = convert(original, [{"at": np.arange(12)}], "float16", 0.01)
    assert (result.is_met, result.kept) == (True, [])


def test_inputs_that_must_be_float32_stay_so():
    body = 'h = Conv(x, w)  y = Resize<mode = "linear">(h, roi, scales)'
    weights = {"w": normal(2, 2, 3, 3), "roi": np.float32([]), "scales": np.float32([1, 1, 1.7, 1.7])}
    original = model(body, "(float[1, 2, 12, 12] x) => (float[1, 2, 17, 17] y)", **weights)
    assert converted(original, {"x": normal(1, 2, 12, 12)})[0].kept == []


def test_a_branch_that_no_data_set_takes_stays_wide():
    body = """y = If(flag)<then_branch = a () => (float[N, 16] first) { first = MatMul(x, w) },
                           else_branch = b () => (float[N, 16] second) { second = MatMul(x, w) }>"""
    original = model(body, "(float[N, 16] x, bool flag) => (float[N, 16] y)", w=weight(1))
    result, written = converted(original, X | {"flag": np.array(True)})
    assert (kept(result, "untested"), result.narrow_share) == ({"second"}, 1)
    assert error(original, written, {"x": X["x"] * 1e6, "flag": np.array(False)}) < 1e-6


def test_the_body_of_a_loop_is_searched():
    body = f"""y = Loop(count, "", x)<body = b (int64 i, bool go, float[N, 16] state) => (bool on, float[N, 16] normed)
               {{ on = Identity(go)  a = MatMul(state, w)  h = Mul(a, gain)  {NORM} }}>"""
    result, _ = converted(model(body, w=weight(1), count=np.int64(3), gain=400.0, two=2.0, epsilon=1e-6), X)
    assert ("square" in kept(result), result.narrow_share) == (True, 1)


def test_each_call_of_a_function_is_decided_alone():
    function = f"""<domain: "local", opset_import: ["" : 17]> Norm (h) => (normed)
                   {{ two = Constant<value_float = 2.0>()  epsilon = Constant<value_float = 0.001>()  {NORM} }}"""
    body = "a = local.Norm(x)  b = MatMul(a, w)  y = local.Norm(b)"
    result, _ = converted(model(body, functions=function, w=weight(1) * 400), X)
    assert kept(result)
    assert all(name.startswith("y") for name in kept(result))


@pytest.mark.parametrize("name", ["", "same"])
def test_nodes_need_no_names_of_their_own(name):
    original = normalized(400)
    for node in original.graph.node:
        node.name = name
    result, written = converted(original, X)
    assert (len(result.kept), result.narrow_share) == (len(converted(normalized(400), X)[0].kept), 1)
    assert len({node.name for node in written.graph.node}) == len(written.graph.node)


def test_labels_must_come_out_the_same():
    body = "h = MatMul(x, w)  scores = Add(h, shift)  y = ArgMax<axis = 1>(scores)"
    original = model(body, "(float[N, 16] x) => (int64[N, 1] y)", w=weight(1), shift=4000.0)
    result, _ = converted(original, X)
    assert (kept(result), result.error) == ({"scores"}, 0)


def test_an_overflow_in_one_element_of_many_is_not_averaged_away():
    """Rounding makes one divisor 0. The output only saturates there, so its error stays small."""
    x = np.full((400, 16), 2, np.float32)
    x[0, 0] = 1
    body = """near = Add(x, little)  gap = Sub(near, one)  ratio = Div(gap, gap)  bad = IsNaN(ratio)
              h = Where(bad, half, ratio)  y = MatMul(h, w)"""
    result, _ = converted(model(body, little=3e-4, one=1.0, half=0.5, w=weight(1)), {"x": x})
    assert kept(result) == {"near", "gap"}


@pytest.mark.parametrize("opset", [5, 7, 26])
def test_any_opset_and_weights_that_old_files_list_as_inputs(opset):
    signature = "(float[N, 16] x, float[16, 16] w) => (float[N, 16] y)"
    original = model("h = MatMul(x, w)  y = Tanh(h)", signature, opset=opset, ir=3, w=weight(1))
    _, written = converted(original, X, in_onnxruntime=opset == 7)
    assert [tensor.data_type for tensor in written.graph.initializer] == [onnx.TensorProto.FLOAT16]


def test_a_default_can_still_be_replaced():
    signature = "(float[N, 16] x, float[16, 16] w, float unread) => (float[N, 16] y)"
    original = model("y = MatMul(x, w)", signature, w=weight(1), unread=1.0)
    result, written = converted(original, X)
    assert error(original, written, X | {"w": weight(2)}) < 0.01
    assert result.defaults == ["w"]


def test_the_last_quarter_of_the_data_sets_is_held_out():
    result, _ = converted(normalized(400), *({"x": normal(8, 16, seed=seed)} for seed in range(8)))
    assert (result.held_out, result.joined, result.held_out_error) == ([6, 7], [], max(result.errors[6:]))


def test_each_data_set_adds_the_nodes_that_it_needs():
    body = """a = Add(x, shift)  b = Sub(a, shift)  c = Add(z, shift)  d = Sub(c, shift)
              h = Add(b, d)  y = MatMul(h, w)"""
    original = model(body, "(float[N, 16] x, float[N, 16] z) => (float[N, 16] y)", shift=1000.0, w=weight(1))
    some, none = X["x"], np.zeros_like(X["x"])
    result, _ = converted(original, {"x": some, "z": none}, {"x": none, "z": some}, {"x": some, "z": some})
    assert (kept(result), result.held_out) == (set("abcd"), [2])


def test_a_held_out_data_set_that_fails_joins_the_search():
    result, _ = converted(normalized(1), X, {"x": X["x"] * 400})
    assert (result.held_out, result.joined, "square" in kept(result)) == ([], [1], True)


@pytest.mark.parametrize("tolerance", [0, 1e-6])
def test_a_model_without_any_float16_is_no_success(tolerance):
    result = convert(layers(), [{"h0": normal(8, 16)}], "float16", tolerance)
    assert (result.is_met, 1e-6 < result.error < 1e-3, len(result.kept) < result.candidates) == (False, True, True)


def test_a_model_without_float32_is_refused():
    original = model("y = Add(x, x)", "(int64[2] x) => (int64[2] y)")
    with pytest.raises(UnsupportedError, match="no node of the model can be changed"):
        convert(original, [{"x": np.arange(2)}], "float16", 0.01)


ADVISED = {
    "variance": model(f"{VARIANCE}  y = Sqrt(variance)", "(float[N, 16] x) => (float[N, 1] y)", shift=20.0),
    "norm": normalized(400),
    "constant node": model(
        "large = Constant<value = float {1e6}>()  h = Mul(x, large)  a = Mul(h, small)  y = MatMul(a, w)",
        small=1e-6,
        w=weight(1),
    ),
    "shared constant": model(
        "h = Mul(x, large)  a = Mul(h, small)  b = MatMul(a, w)  y = Add(b, small)", large=3e8, small=3e-9, w=weight(1)
    ),
}


@pytest.mark.parametrize("original", ADVISED.values(), ids=ADVISED)
def test_the_advice_mends_what_onnxruntime_converts(original):
    def by_onnxruntime(blocked):
        half = pytest.importorskip("onnxruntime.transformers.onnx_model").OnnxModel(original.__deepcopy__())
        half.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True, node_block_list=blocked)
        half.topological_sort()
        return half.model

    advice = nodes_to_keep(original, [X], "float16", 0.01)
    assert max(advice.error, error(original, by_onnxruntime(advice.nodes), X)) <= 0.01
    assert error(original, by_onnxruntime([]), X) > 0.01
