import json

import numpy as np
import onnx
import pytest

from refrt._feeds import read_value, write_value
from refrt._samples import digits
from refrt_conformance.arbiter.program import Program
from tests.cli.calling import call
from tests.support import node_model, parse_model, run_onnxruntime

HOSTILE = "[bold red]\x1b[2J\x9b0m:smile:[/]"


def test_the_default_model_reads_digits():
    result = call("run", "--json", "-")
    assert result.status == 0
    assert result.report["accuracy"] == np.mean(result.report["predictions"] == digits.held_out()["labels"]) >= 0.95
    assert [check["passed"] for check in result.report["checks"]] == [True]
    assert "accuracy" in result.err


def test_a_narrow_terminal_gets_fewer_digits(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    (readings,) = [line for line in call("run").out.splitlines() if "%)" in line]
    assert readings.count("%") == 4


def test_given_inputs_give_onnxruntimes_outputs():
    pixels = digits.held_out()["pixels"][:3]
    np.save("x.npy", pixels)
    report = call("run", digits.MODEL, "-i", "x.npy", "--save", "y.npz", "--json", "-").report
    (expected,) = run_onnxruntime(digits.MODEL, {"pixels": pixels})
    np.testing.assert_allclose(np.load("y.npz")["probabilities"], expected, rtol=1e-4)
    assert report["inputs"] == [{"name": "pixels", "type": "float32[3, 1, 8, 8]", "generated": False}]
    assert report["outputs"][0]["max"] == pytest.approx(expected.max())


@pytest.mark.parametrize("size", [["--dim", "batch=5"], ["--shape", "pixels=5x1x8x8"]])
def test_an_inner_value_for_a_chosen_size(size):
    assert call("run", digits.MODEL, *size, "-o", "pool1", "--save", "y.npy", "-p", "reference").status == 0
    assert np.load("y.npy").shape == (5, 16, 4, 4)


def test_saved_data_sets_pass_the_check_until_one_is_changed():
    for seed in (0, 1):
        assert call("run", digits.MODEL, "--seed", seed, "--save", f"case/test_data_set_{seed}").status == 0
    assert call("run", digits.MODEL, "--check", "case").status == 0
    write_value("case/test_data_set_1/output_0.pb", read_value("case/test_data_set_1/output_0.pb") * np.float32(1.01))
    result = call("run", digits.MODEL, "--check", "case", "--json", "-")
    assert (result.status, [check["passed"] for check in result.report["checks"]]) == (1, [True, False])
    assert call("run", digits.MODEL, "--check", "case", "--rtol", "0.02").status == 0


def test_a_check_builds_one_float64_program_for_all_data_sets(monkeypatch):
    built, build = [], Program.__init__
    monkeypatch.setattr(Program, "__init__", lambda *arguments: built.append(build(*arguments)))
    for seed in (0, 1):
        call("run", digits.MODEL, "--seed", seed, "--save", folder := f"case/test_data_set_{seed}")
        write_value(f"{folder}/output_0.pb", np.nextafter(read_value(f"{folder}/output_0.pb"), np.float32(0)))
    assert (call("run", digits.MODEL, "--check", "case").status, len(built)) == (0, 1)


def test_profile_and_trace(tmp_path):
    report = call("run", digits.MODEL, "-p", "reference", "--profile", "--trace", "t.json", "--json", "-").report
    assert {"conv1", "logits"} <= {node["node"] for node in report["profile"]["nodes"]}
    assert "conv1" in {event["name"] for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]}


def test_outputs_of_every_kind_are_summarised():
    graph = """g (float[3] x, string[2] s, complex64[1] c)
        => (float[3] file, seq(float[3]) q, string[2] t, complex64[1] d, bfloat16[3] h, int64[0] e) {
        file = Div(zeros, zeros)
        q = SequenceConstruct(x)
        t = Identity(s)
        d = Identity(c)
        h = Cast<to=16>(x)
        e = Shape<start=1>(x)
    }"""
    onnx.save(parse_model(graph, zeros=np.zeros(3, np.float32)), "m.onnx")
    outputs = {item["name"]: item for item in call("run", "m.onnx", "--json", "-").report["outputs"]}
    assert (outputs["file"]["not_finite"], outputs["file"]["first_values"]) == (3, ["nan"] * 3)
    assert outputs["h"]["min"] <= outputs["h"]["mean"] <= outputs["h"]["max"]
    assert "cannot hold" in call("run", "m.onnx", "--save", "y.npz").err
    assert call("run", "m.onnx", "-o", "file", "-o", "t", "--save", "y.npz").status == 0
    assert np.load("y.npz")["t"].tolist() == outputs["t"]["first_values"]


@pytest.mark.parametrize("command", [["run", "--profile"], ["inspect", "--nodes"]], ids=" ".join)
def test_names_stay_text(command):
    model, _ = node_model("Neg", [np.zeros(2, np.float32)])
    model.graph.output[0].name = model.graph.node[0].output[0] = model.doc_string = HOSTILE
    onnx.save(model, "\x1b[1m.onnx")
    result = call(*command, "\x1b[1m.onnx")
    assert r"[bold red]\x1b[2J\x9b0m:smile:[/]" in result.out
    assert all(c.isprintable() or c == "\n" for c in result.out)


def test_a_timeout_ends_an_endless_loop():
    graph = """g () => (float y) { y = Loop("", yes, zero)
        <body = b (int64 i, bool c, float v) => (bool c2, float w) { c2 = Identity(c) w = Neg(v) }> }"""
    onnx.save(parse_model(graph, yes=True, zero=np.float32(0)), "m.onnx")
    assert call("run", "m.onnx", "--timeout", "0.05").status == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "InvalidModelError: there is no file"),
        (["doubles.npy"], "a NumPy array"),
        (["m.onnx", "-i", "doubles.npy"], "astype(np.float32)"),
        (["m.onnx", "-i", "pixel=doubles.npy"], 'Did you mean "pixels"'),
        (["m.onnx", "--dim", "batch"], "NAME=SIZE"),
        (["m.onnx", "--dim", "batch=two"], "whole number"),
        (["m.onnx", "--dim", "batch=1", "--dim", "batch=2"], "two values"),
        (["m.onnx", "--shape", "pixels=1,1,9,8"], "the size 8"),
        (["m.onnx", "-o", "logit"], 'Did you mean "logits"'),
        (["m.onnx", "-p", "jet"], 'Did you mean "jit"'),
        (["m.onnx", "--option", "a=b"], "--provider"),
        (["m.onnx", "--optimization", "most"], "cannot be 'most'"),
        (["m.onnx", "--optimization", ""], "cannot be ''"),
        (["m.onnx", "--disable-pass", "fold"], '"fold"'),
        (["m.onnx", "--check", "."], "no expected outputs"),
        (["m.onnx", "--check", ".", "--dim", "batch=1"], "Leave out"),
        (["m.onnx", "--rtol", "0.1"], "Add --check"),
        (["m.onnx", "--save", "y.csv"], "cannot be saved as"),
        (["m.onnx", "--memory-limit", "1", "--dim", "batch=2000"], "LimitError"),
        (["m.onnx", "-i", "pixels=doubles.npy", "--save", "doubles.npy"], "would replace"),
        (["m.onnx", "--trace", "t.json", "--json", "./t.json"], "two results"),
        (["m.onnx", "--save", "m.onnx/y.npz"], "cannot write"),
    ],
)
def test_bad_input_exits_2_with_the_cause(tmp_path, arguments, message):
    (tmp_path / "m.onnx").write_bytes(digits.MODEL.read_bytes())
    np.save("doubles.npy", np.zeros((1, 1, 8, 8)))
    result = call("run", *arguments)
    assert result.status == 2
    assert message in result.err
