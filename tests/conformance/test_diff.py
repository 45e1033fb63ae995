import csv
import itertools

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from refrt._files import write_atomically
from refrt_conformance import folders
from refrt_conformance.arbiter.trial import Arbiter, Observation, Trial
from refrt_conformance.diff.findings import Evidence
from refrt_conformance.diff.narrow import narrow
from refrt_conformance.diff.repro import write_repro
from refrt_conformance.diff.search import minimize, shortest_prefix
from refrt_conformance.diff.sizes import smaller_trials
from refrt_conformance.diff.witness import Witness
from refrt_conformance.results import Status
from refrt_conformance.runner import judge_case
from refrt_conformance.workers import Worker
from tests.cli.calling import call
from tests.conformance import fakes
from tests.conformance.fakes import REPORTED, named, run_script
from tests.support import parse_model

RANDOM = np.random.default_rng(0)
GUILTY = {
    "double_qdq_keeps_coarse_step": "DoubleQDQPairsRemover",
    "integer_reciprocal_then_mul": "DivMulFusion",
    "layernorm_lookalike_power4": "LayerNormFusion",
    "layernorm_pattern_rank1": "LayerNormFusion",
}


def diff(tmp_path, model, *arguments, **feeds):
    onnx.save(model, tmp_path / "given.onnx")
    if feeds:
        np.savez(tmp_path / "feeds.npz", **feeds)
        arguments += ("--input", tmp_path / "feeds.npz")
    return call("diff", tmp_path / "given.onnx", "--backend", "refrt:reference", "--json", "-", *arguments)


@pytest.mark.parametrize(("name", "form"), [("m.onnxtxt", "onnxtxt"), ("m.onnx", "json"), ("m.json", "protobuf")])
def test_no_backend_is_blamed_for_the_format_of_a_file(tmp_path, name, form):
    onnx.save(parse_model("g (float[3] x) => (float[3] y) { y = Tanh(x) }"), tmp_path / name, form)
    result = call("diff", tmp_path / name, "--backend", "onnx.reference")
    assert (result.status, result.out.splitlines()[-1]) == (0, "Verdict: rounding")


def buried(model):
    """The model between 60 nodes that cancel out and 80 that work on its result, beside 60 that do neither."""
    graph, count = model.graph, itertools.count()
    before, after = [], []

    def add(nodes, operator, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [f"filler{next(count)}"], **attributes))
        return nodes[-1].output[0]

    x = graph.input[0].name
    for _ in range(30):
        x = add(before, "Neg", add(before, "Neg", x))
    for node in graph.node:
        node.input[:] = [x if name == graph.input[0].name else name for name in node.input]
    y, side = (add(after, "Cast", value.name, to=1) for value in (graph.output[0], graph.input[0]))
    graph.initializer.append(numpy_helper.from_array(np.float32(0.01), "small"))
    for _ in range(26):
        y = add(after, "Add", y, add(after, "Mul", add(after, "Sin", y), "small"))
    for _ in range(30):
        side = add(after, "Cos", add(after, "Tanh", side))
    nodes = [*before, *graph.node, *after]
    outputs = [helper.make_tensor_value_info(name, 1, None) for name in (side, y)]
    model.graph.CopyFrom(helper.make_graph(nodes, "buried", graph.input, outputs, graph.initializer))
    return model


def test_every_optimizer_fault_of_the_reported_cases_is_tried():
    with (REPORTED / "index.tsv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter="\t"))
    assert {row[0] for row in rows if "passes with optimization off" in row[4]} == set(GUILTY)


@pytest.mark.parametrize("name", GUILTY)
def test_a_buried_optimizer_fault_is_named_and_shrunk(tmp_path, name):
    (case,) = folders.load(REPORTED / name).cases
    if judge_case("onnxruntime", case)[0] == Status.PASS:
        pytest.skip("this onnxruntime no longer has the fault")
    content, repro = case.load(), tmp_path / "repro"
    model = buried(content.model)
    assert len(model.graph.node) > 200
    result = diff(tmp_path, model, "--repro", repro, **content.data_sets[0].feeds)
    assert (result.status, result.report["guilty"]) == (1, ["onnxruntime"])
    theirs = result.report["backends"][1]
    assert theirs["optimizers"]
    assert all(GUILTY[name] in optimizer for optimizer in theirs["optimizers"])
    assert len(theirs["nodes"]) == len(onnx.load(repro / "model.onnx").graph.node) <= 12
    onnx.checker.check_model(repro / "model.onnx", full_check=True)
    (shrunk,) = folders.load(repro).cases
    assert judge_case("refrt:reference", shrunk)[0] == Status.PASS
    assert judge_case("onnxruntime", shrunk)[0] != Status.PASS
    script = run_script(repro, "refrt", "refrt_conformance")
    assert script.returncode == 1, script.stderr
    assert ": passes" in script.stdout
    assert "onnxruntime: FAILS" in script.stdout


def network():
    return parse_model(
        """g (float[batch, 16] x) => (float[batch, 16] y) {
            a = Gemm(x, w) b = Relu(a) c = Sqrt(b) d = Tanh(c) e = Gemm(d, w) f = Tanh(e) y = Softmax(f)
        }""",
        w=RANDOM.standard_normal((16, 16), np.float32) / 4,
    )


def test_rounding_is_exit_0_and_writes_no_repro(tmp_path):
    result = diff(tmp_path, network(), "--dim", "batch=5", "--repro", tmp_path / "repro")
    assert (result.status, result.report["verdict"]) == (0, "rounding")
    (output,) = result.report["outputs"]
    assert 0 < output["errors"]["onnxruntime"] < output["allowed"] < 1e-3
    assert not (tmp_path / "repro").exists()


@pytest.mark.parametrize(
    ("backend", "fault", "node"),
    [
        (fakes.WrongTanh, "wrong values", "d"),
        (fakes.SlightlyOff, "wrong values", "a"),
        (fakes.CrashesOnSqrt, "crash", "c"),
    ],
)
def test_the_first_guilty_node_is_found(tmp_path, backend, fault, node):
    result = diff(tmp_path, network(), "--against", named(backend))
    theirs = result.report["backends"][1]
    assert (result.status, theirs["fault"], [n["name"] for n in theirs["nodes"]]) == (1, fault, [node])
    assert theirs["optimizers"] is None


def test_names_stay_text_in_the_script_and_the_report(tmp_path):
    model, name = network(), '"""\n$prepare\'; raise SystemExit(9) # \x1b[2J'
    model.graph.node[3].output[0] = model.graph.node[4].input[0] = name
    result = diff(tmp_path, model, "--against", named(fakes.WrongTanh), "--repro", tmp_path / "repro")
    assert "\x1b" not in result.err
    script = run_script(tmp_path / "repro")
    assert (script.returncode, "Mismatched elements" in script.stdout) == (1, True), script.stderr


def test_a_repro_replaces_no_model_of_the_users(tmp_path):
    fakes.write_unary_cases(tmp_path, Abs=abs)
    result = diff(tmp_path, network(), "--repro", tmp_path / "abs")
    assert (result.status, "already holds a model" in result.err) == (2, True)


@pytest.mark.parametrize("file", ["repro.py", "data.json", "other/model.onnx"])
def test_a_repro_replaces_no_other_file_of_the_users(tmp_path, file):
    write_atomically(tmp_path / "mine" / file, "mine")
    result = diff(tmp_path, network(), "--repro", tmp_path / "mine")
    assert (result.status, "already holds" in result.err) == (2, True)


def test_tensors_shrink_as_far_as_the_fault_allows(tmp_path):
    model = parse_model("g (float[6, 30, 64] x) => (float[6, 30, 64] y) { y = Relu(x) }")
    for _ in range(2):  # A reproduction replaces an earlier one.
        result = diff(tmp_path, model, "--against", named(fakes.WrongPastTheFirstVector), "--repro", tmp_path / "repro")
        assert (result.status, result.report["backends"][1]["shrunk"]) == (1, True)
    (data_set,) = folders.read_case(tmp_path / "repro").data_sets
    assert data_set.feeds["x"].shape == (1, 1, 16)


def test_weights_groups_and_spelled_out_shapes_follow_a_size():
    model = parse_model(
        "g (float[1, 8, 3] x) => (float[a, b] y) { c = Conv<group=8>(x, w) y = Reshape(c, shape) }",
        w=np.ones((8, 1, 3), np.float32),
        shape=[8, 1],
    )
    first = next(smaller_trials(Trial(model, [{"x": np.ones((1, 8, 3), np.float32)}])))
    assert Arbiter(first).runs[0].outputs[0].tolist() == [[3]] * 4


def test_a_fault_that_was_not_shrunk_does_not_blame_every_node(tmp_path):
    result = diff(tmp_path, network(), "--against", named(fakes.WrongWhenFused), "--shrink-time", 0)
    assert (result.status, result.report["backends"][1]["shrunk"]) == (1, False)
    assert "It lies among these 7 nodes" in result.err


def test_a_hang_is_not_waited_for_again_and_its_script_ends(tmp_path):
    content = fakes.unary_content("Exp", np.exp)
    arbiter, hang = Arbiter(Trial(content.model, [content.data_sets[0].feeds])), Observation(Status.TIMEOUT)
    with Worker(120) as worker:
        finding, _ = narrow(Witness(worker, named(fakes.Moody)), Evidence(arbiter, hang, arbiter.fault(hang)), 60)
    assert not finding.is_shrunk
    write_repro(tmp_path, named(fakes.Moody), finding, timeout=5)  # Long enough for the imports to be over.
    script = run_script(tmp_path)
    assert (script.returncode, "Timeout" in script.stderr) == (1, True)


def test_a_backend_may_return_tensors_of_its_own(tmp_path):
    assert diff(tmp_path, network(), "--against", named(fakes.OwnTensors)).status == 0


def test_what_the_spec_leaves_open_is_no_fault(tmp_path):
    model = parse_model("g (float[2] a, float[2] b) => (float[2] y) { y = Max(a, b) }")
    result = diff(tmp_path, model, "--against", named(fakes.NanBlind), a=np.float32([np.nan, 1]), b=np.float32([2, 0]))
    assert (result.status, result.report["verdict"]) == (0, "open")
    assert result.report["backends"][1]["open"][0]["operator"] == "Max"


@pytest.mark.parametrize(
    ("backend", "guilty"),
    [("onnxruntime", []), (named(fakes.WrongTanh), ["Tanh"]), (named(fakes.Biased), ["RandomNormalLike"])],
)
def test_a_random_model_raises_no_false_alarm_and_hides_no_fault(tmp_path, backend, guilty):
    model = parse_model(
        "g (float[32] x) => (float[32] y) { noise = RandomNormalLike<scale=1.0>(x) s = Add(x, noise) y = Tanh(s) }"
    )
    result = diff(tmp_path, model, "--against", backend)
    assert result.status == bool(guilty)
    assert [node["operator"] for node in result.report["backends"][1].get("nodes", ())] == guilty


def quantized_network():
    layers = (
        f"""q{i}, s{i}, z{i} = DynamicQuantizeLinear(x{i}) [product{i}] p{i} = MatMulInteger(q{i}, w, z{i})
        f{i} = Cast<to=1>(p{i}) m{i} = Mul(s{i}, scale) r{i} = Mul(f{i}, m{i}) x{i + 1} = Sin(r{i})"""
        for i in range(12)
    )
    return parse_model(
        f"g (float[32, 64] x0) => (float[32, 64] x12) {{ {' '.join(layers)} }}",
        w=np.random.default_rng(1).integers(-60, 60, (64, 64), np.int8),
        scale=np.float32(0.02),
    )


def test_a_quantized_model_raises_no_false_alarm_and_hides_no_fault(tmp_path):
    sound = diff(tmp_path, quantized_network())
    assert (sound.status, sound.report["verdict"]) == (0, "rounding")
    assert sound.report["outputs"][0]["allowed"] > 1, "the model must amplify rounding until anything would do"
    faulty = diff(tmp_path, quantized_network(), "--against", named(fakes.ForgetsZeroPoint))
    assert faulty.report["backends"][1]["nodes"] == [{"name": "product5", "operator": "MatMulInteger"}]


def test_a_chaotic_model_raises_no_false_alarm_and_hides_no_fault(tmp_path):
    steps = " ".join(f"m{i} = Mul(x{i}, gain) x{i + 1} = Sin(m{i})" for i in range(12))
    model = parse_model(f"g (float[64] x) => (float[64] x12) {{ [first] x0 = Tanh(x) {steps} }}", gain=np.float32(99))
    sound = diff(tmp_path, model)
    assert (sound.status, sound.report["verdict"]) == (0, "rounding")
    assert sound.report["outputs"][0]["allowed"] > 1
    faulty = diff(tmp_path, model, "--against", named(fakes.WrongTanh))
    assert faulty.report["backends"][1]["nodes"] == [{"name": "first", "operator": "Tanh"}]


def test_an_output_that_rounding_can_make_nan_is_allowed_any_error():
    graph = "g (float[2] x) => (float[2] y) { s = Add(x, big) d = Sub(s, big) y = Div(d, d) }"
    arbiter = Arbiter(Trial(parse_model(graph, big=np.float32(1e9)), [{"x": np.float32([1, 1e6])}]))
    assert arbiter.envelopes()[0].spreads() == [np.inf]


def test_a_backend_that_refuses_the_model_is_exit_2(tmp_path):
    model = parse_model("g (float[2] x) => (float[2] y) { y = Ceil(x) }")
    result = diff(tmp_path, model, "--against", named(fakes.Moody))
    assert (result.status, "does not run this model" in result.err) == (2, True)


def test_searches():
    def holds(items):
        return {3, 57, 58} <= set(items)

    assert shortest_prefix(range(200), holds) == list(range(59))
    assert minimize(range(200), holds) == [3, 57, 58]
