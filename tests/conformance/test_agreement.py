"""The judge behind `run --check`, `bench` and the cases of `ep check`."""

import functools
import json

import numpy as np
import onnx
import pytest

from refrt_conformance import folders
from refrt_conformance.arbiter.agreement import agreement, by_the_judge
from refrt_conformance.arbiter.precision import STRICT
from refrt_conformance.arbiter.trial import Trial
from refrt_conformance.case import Content, DataSet
from refrt_conformance.runner import judge_case
from tests.cli.calling import call
from tests.conformance import fakes
from tests.conformance.test_diff import quantized_network
from tests.support import parse_model, run_onnxruntime

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((64, 768), np.float32), RANDOM.standard_normal((768, 64), np.float32) / 28
LAYER = parse_model("g (float[64, 768] x) => (float[64, 64] y) { y = Gemm(x, w) }", w=W)
EXACT = np.float32(np.float64(X) @ W)


def case(folder, expected, model=LAYER, feeds=None):
    """A folder that states no tolerance."""
    folders.write_case(Content(model, [DataSet(feeds or {"x": X}, [expected])]), folder)
    (folder / "data.json").unlink()
    return folder


def check(folder, *arguments):
    return call("run", folder / "model.onnx", "--check", folder, *arguments)


def test_a_correct_export_passes_and_a_slightly_wrong_one_does_not(tmp_path):
    assert check(case(tmp_path / "right", EXACT)).status == 0
    wrong = check(case(tmp_path / "wrong", EXACT * np.float32(1.0005)))
    assert (wrong.status, "the stored value is off" in wrong.out) == (1, True)


def test_a_tolerance_that_is_given_wins(tmp_path):
    folder = case(tmp_path / "case", EXACT * np.float32(1.0005))
    assert check(folder, "--atol", 1e-5).status == 0
    (folder / "data.json").write_text(json.dumps({"rtol": 1e-3, "atol": 1e-5}))
    assert (check(folder).status, check(folder, "--rtol", 1e-5).status) == (0, 1)


def test_outputs_from_a_coarser_device_pass_once_it_is_named(tmp_path):
    folder = case(tmp_path / "case", np.float32(np.float16(X)) @ np.float32(np.float16(W)))
    plain = check(folder)
    assert (plain.status, "tf32 would explain" in plain.out) == (1, True)
    assert check(folder, "--check-precision", "tf32").status == 0


def test_outputs_that_rounding_decides_are_not_called_matching(tmp_path):
    steps = " ".join(f"m{i} = Mul(x{i}, gain) x{i + 1} = Sin(m{i})" for i in range(8))
    model = parse_model(f"g (float[768] x0) => (float[768] x8) {{ {steps} }}", gain=np.float32(99))
    result = check(case(tmp_path / "case", np.sin(X[1]), model, {"x0": X[0]}))
    assert (result.status, "Cannot be held against" in result.out) == (2, True)


def test_a_correct_quantized_model_passes_bench(tmp_path):
    onnx.save(quantized_network(), tmp_path / "m.onnx")
    result = call("bench", tmp_path / "m.onnx", "--against", "onnxruntime", "--runs", 1, "--rounds", 1, "--json", "-")
    assert (result.status, result.report["comparisons"][0]["agrees"]) == (0, True), result.err


@pytest.mark.parametrize(
    ("backend", "scale", "status"),
    [(fakes.Sound, 1, "pass"), (fakes.QuietInBodies, 1, "wrong"), (fakes.Sound, 1.01, "wrong")],
)
def test_a_case_without_a_tolerance_goes_to_the_judge(tmp_path, backend, scale, status):
    (y,) = run_onnxruntime(LAYER, {"x": X})
    (loaded,) = folders.load(case(tmp_path / "case", y * np.float32(scale))).cases
    assert judge_case(fakes.named(backend), loaded, functools.partial(by_the_judge, STRICT))[0] == status


def agreement_of(graph, x, first, second, **weights):
    return agreement(Trial(parse_model(graph, **weights), [{"x": x}]), {"y": first}, {"y": second})


def test_no_label_is_near_another():
    graph = "g (float[200, 10] x) => (int64[200] y) { t = Tanh(x) y = ArgMax<axis=1, keepdims=0>(t) }"
    x = RANDOM.standard_normal((200, 10), np.float32) / 8
    x[0, [0, 9]] = 1
    labels = x.argmax(1)
    found = [agreement_of(graph, x, labels, np.append(first, labels[1:])) for first in (9, 5)]
    assert [(each.problem is None, each.is_decided) for each in found] == [(True, True), (False, False)]
    assert agreement_of(graph, x, labels, np.append(labels[:-1], labels[-1] + 1)).guilty == 1


def test_a_random_node_blames_neither_side():
    graph = "g (float[768] x) => (float[768] y) { noise = RandomNormalLike(x) y = Add(x, noise) }"
    found = agreement_of(graph, X[0], X[1], X[2])
    assert (found.is_decided, found.guilty, "random" in found.problem) == (True, None, True)
