"""Each folder that a command writes, given to each command that takes cases or their data."""

import contextlib
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from refrt._samples import digits
from tests.capi.plugins import Builder
from tests.cli.calling import call, contents
from tests.conformance import fakes
from tests.support import parse_model
from tests.tflite import building

WRONG_TANH = fakes.named(fakes.WrongTanh)
PROGRAM = "import numpy, onnxruntime; onnxruntime.InferenceSession('m.onnx').run(None, {'x': numpy.ones(3, 'f')})"
WRITERS = {
    "saved": (0, "run", "m.onnx", "--save"),
    "repro": (1, "diff", "m.onnx", "-b", "refrt:reference", "--against", WRONG_TANH, "--repro"),
    "fuzzed": (1, "fuzz", "-b", fakes.named(fakes.Hostile), "--graphs", 1, "--nodes", 1, "-j", 1, "--out"),
    "exported": (0, "conformance", "--cases", "saved", "-j", 1, "--export"),
    "recorded": (0, "exec", "--record"),
}


def write_model():
    graph = "g (float[3] x) => (float[3] y) { inner = Add(x, w)  y = Tanh(inner) }"
    onnx.save(parse_model(graph, w=np.float32([1, 2, 3])), "m.onnx")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder from each writer, with one case in it."""
    with contextlib.chdir(root := tmp_path_factory.mktemp("written")):
        write_model()
        for folder, (status, *words) in WRITERS.items():
            result = call(*words, folder, *(["--", sys.executable, "-c", PROGRAM] if words[0] == "exec" else []))
            assert result.status == status, result
    return root


def passing(folder):
    result = call("conformance", "--cases", folder, "-b", "refrt:reference", "-j", 1, "--json", "-")
    assert result.status == 0, result
    return result.report["backends"][0]["counts"]["pass"]


@pytest.mark.parametrize("folder", WRITERS)
def test_conformance_reads(root, folder):
    assert passing(root / folder) == 1


def test_an_export_and_the_check_of_a_plugin_read_them_all(root, tmp_path):
    assert call("conformance", "--cases", root, "-j", 1, "--export", "again").status == 0
    assert passing("again") == len(WRITERS)
    checked = call("ep", "check", Builder(tmp_path).build("sample"), "--cases", root, "--json", "-")
    assert (len(checked.report["cases"]), "cannot be read" in checked.out) == (len(WRITERS), False), checked


def test_bench_reads_them_all(root):
    result = call("bench", "--cases", root, "-p", "reference", "--rounds", 1, "--runs", 1)
    assert (result.status, [folder for folder in WRITERS if folder not in result.out]) == (0, []), result


@pytest.mark.parametrize("folder", WRITERS)
@pytest.mark.parametrize(
    "words",
    [
        "run MODEL --check CASE",
        "run MODEL -i CASE",
        "check MODEL -i CASE",
        "compare MODEL MODEL -i CASE",
        "diff MODEL -i CASE --against refrt:reference",
    ],
)
def test_commands_that_take_a_cases_data(root, folder, words):
    (model,) = (root / folder).rglob("model.onnx")
    result = call(*({"MODEL": model, "CASE": model.parent}.get(word, word) for word in words.split()))
    assert result.status == 0, result


def test_a_saved_run_of_inner_values_external_weights_or_tflite_is_a_case():
    write_model()
    onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    graph = building.Chain(x := building.variable([3]))
    Path("m.tflite").write_bytes(building.build(graph.giving(graph("ABS", x))))
    for number, words in enumerate([["m.onnx"], ["m.onnx", "-o", "inner", "-o", "y"], ["m.tflite"]]):
        assert call("run", *words, "--save", f"saved{number}").status == 0
    Path("weights").unlink()
    assert passing(".") == 3


def test_a_save_replaces_the_model_of_an_earlier_save_and_no_other():
    write_model()
    for model in ("m.onnx", digits.MODEL):
        assert call("run", model, "--save", "saved").status == 0
        assert contents("saved")["model.onnx"] == Path(model).read_bytes()
    Path("saved/model.onnx").write_bytes(b"edited")
    assert call("run", "m.onnx", "--save", "saved").status == 0
    assert contents("saved")["model.onnx"] == b"edited"


def test_a_run_in_double_keeps_no_model_that_would_fail_on_it():
    write_model()
    for precision in ("model", "float64"):
        assert call("run", "m.onnx", "--precision", precision, "--save", "saved").status == 0
    result = call("conformance", "--cases", "saved")
    assert (result.status, "but no model" in result.err) == (2, True)
