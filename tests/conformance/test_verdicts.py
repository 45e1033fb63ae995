"""The verdicts of `refrt diff` beyond rounding and a plain fault."""

import numpy as np
import onnx
import pytest

from refrt_conformance.arbiter.overflow import find_overflow
from refrt_conformance.arbiter.precision import STRICT, Precision, Standard
from refrt_conformance.arbiter.trial import Arbiter, Trial
from tests.conformance import fakes
from tests.conformance.fakes import named
from tests.conformance.test_diff import diff, network
from tests.support import parse_model

X = np.random.default_rng(0).standard_normal((8, 16))
MASKED = "a = Add(x, mask) masking = Add(a, mask) p = Softmax(masking)"
NORM = "square = Mul(h, h) mean = ReduceMean<axes=[-1]>(square) root = Sqrt(mean) y = Div(h, root)"


def model_of(body, dtype=np.float16, **weights):
    kind = {np.float16: "float16", np.float32: "float"}[dtype]
    weights = {name: np.asarray(value, dtype) for name, value in weights.items()}
    return parse_model(f"g ({kind}[8, 16] x) => ({kind}[8, 16] y) {{ {body} }}", opset=17, **weights)


def culprit(body, x=X, dtype=np.float16, standard=STRICT, **weights):
    arbiter = Arbiter(Trial(model_of(body, dtype, **weights), [{"x": x.astype(dtype)}]))
    found = find_overflow(arbiter.runs[0], standard)
    return found and (found.node.outputs[0].name, found.kind)


def test_an_overflow_that_ends_as_zeros_is_named_past_a_harmless_one():
    body, mask = f"{MASKED} h = Mul(p, gain) {NORM}", [0] * 12 + [-60000] * 4
    assert culprit(body, mask=mask, gain=1) is None
    assert culprit(body, mask=mask, gain=4000) == ("square", "overflow")


def test_a_mask_that_hides_a_whole_row_does_harm():
    assert culprit(f"{MASKED} y = Identity(p)", mask=[-60000] * 16) == ("masking", "overflow")


def test_nan_from_an_underflow_or_from_the_domain_is_named():
    assert culprit("s = Mul(x, x) y = Div(s, s)", x=X * 1e-5) == ("y", "NaN")
    assert culprit("root = Sqrt(x) y = Relu(root)", dtype=np.float32) == ("root", "NaN")
    assert culprit("e = Exp(x) y = Neg(e)", x=X * 1000, dtype=np.float32) == ("e", "overflow")


def test_what_was_fed_or_is_meant_or_is_dropped_is_no_overflow():
    assert culprit("y = Sqrt(x)", x=np.full_like(X, np.nan)) is None
    assert culprit("r = Relu(x) y = Log(r)") is None
    assert culprit("root = Sqrt(x) fits = Greater(x, zero) y = Where(fits, root, x)", zero=0) is None
    assert culprit("n = Neg(x) e = Exp(n) s = Add(e, one) y = Reciprocal(s)", x=X * 8, one=1) is None


def test_a_named_precision_has_its_own_range():
    arguments = f"h = Mul(x, gain) {NORM}", X, np.float32
    assert culprit(*arguments, gain=400) is None
    assert culprit(*arguments, Standard(Precision.FLOAT16), gain=400) == ("square", "overflow")


def test_an_overflow_is_exit_1_and_blames_no_backend(tmp_path):
    result = diff(tmp_path, model_of(f"h = Mul(x, gain) {NORM}", gain=400), x=np.float16(X))
    assert (result.status, result.report["verdict"], result.report["guilty"]) == (1, "overflow", [])
    assert result.report["overflow"]["name"] == "square"
    assert "within rounding" not in result.err


@pytest.mark.parametrize("declared", ["int64[4]", "float[5]", "float[4, 1]"])
def test_an_output_that_contradicts_its_declaration_makes_the_model_invalid(tmp_path, declared):
    result = diff(tmp_path, parse_model(f"g (float[4] x) => ({declared} mistyped) {{ mistyped = Relu(x) }}"))
    assert (result.status, result.report["verdict"], result.report["guilty"]) == (2, "invalid", [])
    assert '"mistyped"' in result.report["flaws"][0]


def test_a_broken_rule_excuses_a_failure_but_no_wrong_values(tmp_path):
    model = parse_model("g (float[4] x) => (float[4] y) { inner = Relu(x) y = Tanh(inner) }")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("inner", onnx.TensorProto.INT64, [4]))
    results = [diff(tmp_path, model, "--against", b) for b in ("onnxruntime", "refrt", named(fakes.WrongTanh))]
    assert [(r.status, r.report["verdict"]) for r in results] == [(2, "invalid"), (0, "rounding"), (1, "fault")]
    assert all(result.report["flaws"] for result in results)


def test_what_could_not_be_judged_is_no_agreement(tmp_path):
    result = diff(tmp_path, network(), "--against", named(fakes.WholeModelsOnly))
    assert (result.status, result.report["verdict"]) == (2, "incomplete")
    assert len(result.report["backends"][1]["unjudged"]) == 7


def test_a_backend_with_one_output_is_judged_node_by_node(tmp_path):
    result = diff(tmp_path, network(), "--against", named(fakes.OneOutputOnly), "--shrink-time", 0)
    assert [node["name"] for node in result.report["backends"][1]["nodes"]] == ["d"]


def test_the_report_names_the_precision_that_would_explain_the_errors(tmp_path):
    arguments = network(), "--against", named(fakes.InHalves), "--shrink-time", 0
    assert diff(tmp_path, *arguments).report["backends"][1]["explained_by"] == "tf32"
    assert diff(tmp_path, *arguments, "--precision", "float16").status == 0
    wrong = diff(tmp_path, network(), "--against", named(fakes.WrongTanh), "--precision", "float16")
    assert (wrong.status, wrong.report["backends"][1]["explained_by"]) == (1, None)


def test_the_report_says_how_sixteen_bit_sums_are_accumulated(tmp_path):
    model = parse_model("g (float16[8, 256] x) => (float16[8, 1] y) { y = ReduceSum<axes=[1]>(x) }", opset=11)
    result = diff(tmp_path, model, "--against", named(fakes.LoopsInSixteenBits))
    assert (result.status, [side["accumulates_in"] for side in result.report["backends"]]) == (0, [32, 16])


def test_a_quiet_fault_within_a_loop_is_placed(tmp_path):
    model = parse_model(
        """g (float[8, 16] x) => (float[8, 16] y) {
            y = Loop<body = b (int64 i, bool go, float[8, 16] h) => (bool on, float[8, 16] next) {
                on = Identity(go) inner = Gemm(h, w) next = Tanh(inner)
            }>(trips, yes, x)
        }""",
        w=np.float32(X.T @ X / 8),
        trips=5,
        yes=True,
    )
    assert diff(tmp_path, model).status == 0
    result = diff(tmp_path, model, "--against", named(fakes.QuietInBodies))
    assert [node["name"] for node in result.report["backends"][1]["nodes"]] == ["inner"]


def test_an_open_question_excuses_only_the_elements_that_it_concerns(tmp_path):
    arguments = (
        parse_model("g (float[3] x) => (int32[3] y) { y = Cast<to=6>(x) }"),
        "--against",
        named(fakes.CastsWildly),
    )
    assert diff(tmp_path, *arguments, x=np.float32([1.7, 2, 0])).report["verdict"] == "open"
    assert diff(tmp_path, *arguments, x=np.float32([1.7, 2, 5])).report["verdict"] == "fault"


def test_progress_is_shown(tmp_path):
    assert "Judging each node alone" in diff(tmp_path, network()).err


def test_a_nan_that_decides_a_label_and_a_power_beyond_the_range_are_named():
    labelled = "root = Sqrt(x) best = ArgMax<axis=1>(root) label = Cast<to=10>(best) y = Add(x, label)"
    guarded = "r = Sqrt(x) big = Greater(r, one) fits = Greater(x, one) both = And(big, fits) y = Cast<to=10>(both)"
    assert culprit(guarded, one=1) is None
    assert culprit(labelled) == ("root", "NaN")
    assert culprit("y = Pow(x, power)", x=abs(X) + 100, power=200) == ("y", "overflow")


def test_an_error_is_traced_to_the_wrong_value_that_causes_it(tmp_path):
    graph = "g (float[1] n, float[3] x) => (float[3] y) { up = Ceil(n) size = Cast<to=7>(up) y = Reshape(x, size) }"
    feeds = {"n": np.float32([2.5]), "x": np.ones(3, np.float32)}
    theirs = diff(tmp_path, parse_model(graph), "--against", named(fakes.CountsWrongly), **feeds).report["backends"][1]
    assert (theirs["fault"], theirs["nodes"]) == ("error", [{"name": "up", "operator": "Ceil"}])
