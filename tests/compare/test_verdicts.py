"""What counts as agreement between two forms of a model, and who is blamed."""

import numpy as np
import onnx
import pytest

from refrt.model.write import to_proto
from refrt_conformance.convert.conversion import convert
from tests.convert.models import NORM, VARIANCE, model, normal, weight

ATTENTION = """scores = MatMul(x, w)  causal = Add(scores, future)  masking = Add(causal, padding)
               weights = Softmax(masking)  attended = MatMul(weights, x)"""
MASKS = {
    "w": normal(64, 8, seed=1) / 8,
    "future": np.triu(np.full((8, 8), -1e9, np.float32), 1),
    "padding": np.float32([0] * 6 + [-1e9] * 2),
}


def halved(original, keep=()):
    """By onnxruntime's converter."""
    half = pytest.importorskip("onnxruntime.transformers.onnx_model").OnnxModel(
        onnx.load_from_string(original.SerializeToString())
    )
    half.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True, node_block_list=list(keep))
    half.topological_sort()
    return half.model


def dense(scale=1.0, extra="", **weights):
    body = f"h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, v) {extra}"
    return model(body, w=weight(1) * np.float32(scale), v=weight(2), **weights)


def test_a_rewrite_that_keeps_the_types_is_held_to_rounding(compare):
    assert compare(dense(), dense(1 + 2**-23)).status == 0
    result = compare(dense(), dense(1.005))
    assert (result.status, result.report["culprit"], result.report["keep_float32"]) == (1, "h", [])
    assert compare(dense(), dense(1.005), "--tolerance", "0.01").status == 0
    assert compare(dense(), dense(1.0005), "--precision", "float16").status == 0


@pytest.mark.parametrize(
    "body",
    ["y = MatMul(r, v)  unused = Cast<to=10>(y)", "m = Cast<to=1>(mask)  k = Mul(r, m)  y = MatMul(k, v)"],
    ids=["dead float16", "mask of bytes"],
)
def test_a_short_type_that_holds_no_result_buys_no_tolerance(compare, body):
    weights = {"w": weight(1) * np.float32(1.005), "v": weight(2), "mask": np.ones(16, np.uint8)}
    assert compare(dense(), model(f"h = MatMul(x, w)  r = Relu(h) {body}", **weights)).status == 1


def test_a_float16_model_that_stays_one_is_held_to_its_rounding(compare):
    result = compare(
        halved(dense()),
        halved(model("h = MatMul(x, w) a = Abs(h) s = Add(a, h) y = MatMul(s, v)", w=weight(1), v=weight(2) / 2)),
    )
    assert (result.status, result.report["is_held_to_rounding"]) == (0, True), result.err


def test_narrow_weights_alone_get_the_tolerance(compare):
    stored = model(
        "w = Cast<to=1>(half)  h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, v)",
        half=weight(1).astype(np.float16),
        v=weight(2),
    )
    result = compare(dense(), stored)
    assert (result.status, result.report["is_held_to_rounding"]) == (0, False)


@pytest.mark.parametrize(
    ("body", "guilty", "weights"),
    [
        (f"h = Mul(attended, gain) {NORM} y = Tanh(normed)", {"square"}, {"gain": 400.0, "two": 2.0, "epsilon": 1e-6}),
        (
            f"{VARIANCE.replace('(x,', '(attended,')} y = Mul(variance, x)",
            {"variance", "square", "power", "offset", "mean"},
            {"shift": 20.0},
        ),
    ],
    ids=["overflow", "cancellation"],
)
def test_the_harmful_node_comes_before_the_mask_and_the_advice_mends(compare, body, guilty, weights):
    original = model(f"{ATTENTION} {body}", "(float[8, 64] x) => (float[8, 64] y)", **MASKS, **weights)
    result = compare(original, halved(original))
    assert (result.status, result.report["culprit"] in guilty) == (1, True), result.err
    lines = result.err.splitlines()
    first_row = lines[1 + next(n for n, line in enumerate(lines) if line.split()[:2] == ["node", "operator"])]
    assert f'"{result.report["culprit"]}"' in lines[0]
    assert first_row.split()[0] == result.report["culprit"]
    assert compare(original, halved(original, result.report["keep_float32"])).status == 0


def test_a_mask_that_reaches_infinity_is_harmless(compare):
    original = model(f"{ATTENTION} y = Tanh(attended)", "(float[8, 64] x) => (float[8, 64] y)", **MASKS)
    assert compare(original, halved(original)).status == 0


def test_a_weight_that_has_overflowed_is_blamed_on_its_reader(compare):
    body, signature = "big = Mul(x, k)  d = Sub(big, big)  y = Add(d, x)", "(T[4] x) => (T[4] y)"
    original = model(body, signature.replace("T", "float"), k=1e5)
    result = compare(original, model(body, signature.replace("T", "float16"), k=np.float16(np.inf)))
    assert result.report["first_non_finite"] == {"name": "big", "operator": "Mul", "kind": "overflow"}


def test_what_convert_writes_passes(compare):
    original = model(f"{VARIANCE} y = Sqrt(variance)", "(float[N, 64] x) => (float[N, 1] y)", shift=20.0)
    feeds = [{"x": normal(8, 64)}]
    result = compare(original, to_proto(convert(original, feeds, "float16", 0.01).model), feeds=feeds)
    assert result.status == 0, result.err


def boxes_and_scores():
    x = np.concatenate([300 + 50 * normal(4, 500), np.full((4, 500), 0.001, np.float32)])
    x[5, 17] = 0.9
    return x


def spot_on_a_plain():
    x = np.full((400, 400), 0.3, np.float32)
    x[7, 7] = 0.9
    return x


@pytest.mark.parametrize("x", [boxes_and_scores(), spot_on_a_plain()], ids=["beside boxes", "on a plain"])
def test_a_lost_spot_fails_by_default_and_is_said_under_a_tolerance(compare, x):
    signature = f"(float{list(x.shape)} x) => (float{list(x.shape)} y)"
    whole, holed = (model("y = Mul(x, k)", signature, k=k) for k in (np.ones_like(x), np.float32(x != np.float32(0.9))))
    assert "are wrong" not in compare(whole, halved(whole), feeds=[{"x": x}]).err
    result = compare(whole, halved(holed), feeds=[{"x": x}])
    assert (result.status, result.report["outputs"]["y"] < 0.01, "1 of " in result.err) == (1, True, True)
    result = compare(whole, halved(holed), "--tolerance", "0.01", feeds=[{"x": x}])
    assert (result.status, "1 of " in result.report["notes"][0]) == (0, True)


@pytest.mark.parametrize(("lead", "status"), [(1e-5, 0), (0.5, 1)], ids=["at a tie", "clear"])
def test_a_flipped_label_is_said_and_fails_unless_it_was_a_tie(compare, lead, status):
    x, bias = np.zeros((2, 1000), np.float32), np.zeros(1000, np.float32)
    x[:, 998], x[:, 999], bias[998] = 1, 1 + lead, 2 * lead
    body, signature = "s = Add(x, bias) y = ArgMax<axis=1>(s)", "(float[2, 1000] x) => (int64[2, 1] y)"
    result = compare(model(body, signature, bias=0 * bias), halved(model(body, signature, bias=bias)), feeds=[{"x": x}])
    assert (result.status, "it is 998, expected 999" in result.err) == (status, True), result.err


def test_scores_whose_winner_changes_are_said(compare):
    original = model("y = Relu(x)", "(float[1, 3] x) => (float[1, 3] y)")
    result = compare(original, halved(original), feeds=[{"x": np.float32([[1, 1.0001, 0]])}])
    assert (result.status, "another element is the largest" in result.report["notes"][0]) == (0, True)


def test_outputs_that_are_nan_throughout_show_nothing(compare):
    roots = [model(f"y = {operator}(x)", "(float[2] x) => (float[2] y)") for operator in ("Sqrt", "Log")]
    result = compare(*roots, feeds=[{"x": np.float32([-1, -2])}])
    assert (result.status, "nothing can be compared" in result.err) == (2, True)
