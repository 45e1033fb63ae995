"""No command loses a file: not one that it reads, not a log, and not an earlier save."""

import json
import os
import resource
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import refrt
from refrt._samples import digits
from refrt.model import write
from refrt.model.source import open_model
from tests.cli.calling import REFRT, call, contents
from tests.conformance import fakes
from tests.support import parse_model

BRANCHING = """g (float[2] x, bool c) => (float[2] y) { y = If(c) <
    then_branch = t () => (float[2] a) { a = Add(x, w) }, else_branch = e () => (float[2] b) { b = Neg(x) }> }"""
DATA = "cases/abs/test_data_set_0"
RUN = ["run", digits.MODEL, "-p", "reference"]


@pytest.fixture
def project():
    """m.onnx keeps the weights of a subgraph in w.bin, to which there are two more names."""
    model = parse_model(BRANCHING)
    model.graph.node[0].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(np.float32([1, 2]), "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    os.link("w.bin", "hard")
    os.symlink("w.bin", "soft")
    fakes.write_unary_cases(Path("cases"), Abs=abs)
    Path("vectors").mkdir()
    for name in ("lib.so", "mine.py", "vectors/abs.json", "settings"):
        Path(name).write_text("mine")
    context = 'g (float x) => (float y) { y = com.microsoft.EPContext<embed_mode=0, ep_cache_context="settings">(x) }'
    onnx.save(parse_model(context, imports='"com.microsoft": 1'), "ctx.onnx")


@pytest.mark.parametrize(
    "line",
    [
        *(f"{command} m.onnx --json w.bin" for command in ("run", "inspect", "bench", "diff", "compile")),
        "compare cases/abs/model.onnx m.onnx --json w.bin",
        "run m.onnx --trace hard",
        "run m.onnx --json cases/../soft",
        "compile m.onnx -o w.bin",
        "inspect ctx.onnx --json settings",
        "run m.onnx -p plugin:lib.so#0 --json lib.so",
        "run m.onnx -p plugin:lib.so --option file=settings --json settings",
        f"run cases/abs/model.onnx --check cases/abs --save {DATA}",
        f"run cases/abs/model.onnx --check cases/abs --save {DATA}/output_0.pb",
        f"run cases/abs/model.onnx -i {DATA}/input_0.pb --save {DATA}",
        f"bench cases/abs/model.onnx -i cases/abs --json {DATA}/input_0.pb",
        f"conformance --cases cases --junit {DATA}/output_0.pb",
        "conformance --cases cases --html cases/abs/data.json",
        "conformance --cases cases --export cases",
        "conformance --webnn vectors --json vectors/abs.json",
        "conformance -b mine:Backend --markdown mine.py",
        "fuzz --against plugin:lib.so --json lib.so",
        "ep check lib.so --cases cases --json cases/abs/model.onnx",
        "exec --json w.bin -- true m.onnx",
        "exec --record cases --json cases/abs/model.onnx -- true",
    ],
)
def test_what_is_read_is_never_written(project, line):
    before, result = contents(), call(*line.split())
    assert (result.status, "would replace a file that is read" in result.err) == (2, True), result.err
    assert contents() == before


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run m.onnx --save new --json new/output_0.pb", "two results"),
        ("run m.onnx --save new --trace new", "two results"),
        ("run m.onnx --trace /dev/stdout --json -", "two results"),
        ("diff m.onnx --repro new --json new/data.json", "two results"),
        ("fuzz --out new --json new", "two results"),
        ("conformance --cases cases --export new --json new/abs/data.json", "two results"),
        ("compile m.onnx --no-embed --json m_ctx_refrt_jit_0.bin", "two results"),
        ("compile m.onnx -o new.ort", "only as binary ONNX"),
        ("compile m.onnx -o new.tflite", "only as binary ONNX"),
        ("run m.onnx --save new.h5", "cannot be saved as"),
        ("run m.onnx --save /dev/stdout", "cannot be saved as"),
        ("run m.onnx --save cases/abs", "would be read in place of"),
        ("run m.onnx --save new --json cases", "Is a directory"),
        ("conformance --cases cases --expect /dev/stderr --update", "cannot be updated"),
    ],
)
def test_what_cannot_be_written_is_refused_before_the_work(project, line, message):
    before, result = contents(), call(*line.split())
    assert (result.status, message in result.err, result.out) == (2, True, ""), result.err
    assert contents() == before


def test_a_model_on_standard_input_is_read_too():
    shutil.copy(digits.MODEL, "m.onnx")
    with open("m.onnx", "rb") as model:
        done = subprocess.run([*REFRT, "inspect", "-", "--json", "m.onnx"], stdin=model, capture_output=True)
    assert (done.returncode, Path("m.onnx").read_bytes()) == (2, digits.MODEL.read_bytes())


def test_a_report_may_lie_among_the_files_that_are_read(project):
    for _ in range(2):
        line = "run cases/abs/model.onnx -p reference --check cases/abs --json cases/abs/report.json"
        assert call(*line.split()).status == 0


def test_a_log_keeps_its_lines_and_gains_the_report_alone():
    Path("log").write_text("earlier\n")
    with open("log", "a") as log:
        subprocess.run([*REFRT, *RUN, "--json", "log"], stdout=log, stderr=subprocess.DEVNULL, check=True)
    first, _, rest = Path("log").read_text().partition("\n")
    assert (first, json.loads(rest)["format"]) == ("earlier", "refrt-run")


def test_a_save_leaves_nothing_of_an_earlier_one():
    onnx.save(parse_model("g (float x) => (float y, float z) { y = Neg(x) z = Abs(x) }"), "two.onnx")
    onnx.save(parse_model("g () => (float y) { y = Neg(w) }", w=np.float32(1)), "none.onnx")
    assert call("run", "two.onnx", "-p", "reference", "--save", "data").status == 0
    Path("data/notes").touch()
    assert call("run", "none.onnx", "-p", "reference", "--save", "data").status == 0
    assert sorted(contents("data")) == [".saved-model", "model.onnx", "notes", "output_0.pb"]


def test_an_export_is_written_whole_or_not_at_all():
    fakes.write_unary_cases(Path("cases"), Abs=abs, Neg=np.negative)
    assert call("conformance", "--cases", "cases", "--export", "out", "-j", 1).status == 0
    assert contents("out") == contents("cases")
    Path("cases/abs/data.json").write_text('{"rtol": 0.5}')
    Path("cases/neg/test_data_set_0/output_0.pb").unlink()
    before = contents()
    assert call("conformance", "--cases", "cases", "--export", "out", "-j", 1).status == 2
    assert contents() == before


def test_a_model_and_its_weights_are_replaced_together():
    def save(value, note):
        model = parse_model("g (float[64] x) => (float[64] y) { y = Add(x, w) }", w=np.full(64, value, np.float32))
        model.doc_string = note
        write.save_model(open_model(model).build(), "m.onnx", weights=write.WeightsFile("w.bin", 1))

    save(1, "")
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # There is room for the weights alone.
    try:
        with pytest.raises(refrt.InvalidInputError, match="too large"):
            save(2, "long" * 1000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == before


def test_the_optimized_model_replaces_neither_the_weights_nor_the_compiled_model(project):
    before = contents()
    with pytest.raises(refrt.InvalidInputError, match="would replace"):
        refrt.load("m.onnx", optimized_model_path="hard")
    with pytest.raises(refrt.InvalidInputError, match="two results"):
        refrt.load("m.onnx", optimized_model_path="m_ctx.onnx", ep_context=refrt.EpContextDumpConfig())
    assert contents() == before


def test_a_context_binary_does_not_replace_the_weights():
    shutil.copy(digits.MODEL, "m.onnx")
    config = refrt.EpContextDumpConfig(embed_mode=0)
    refrt.load("m.onnx", ep_context=config).close()
    (binary,) = Path().glob("*.bin")
    binary.unlink()
    onnx.save(onnx.load("m.onnx"), "m.onnx", save_as_external_data=True, location=binary.name)
    before = contents()
    with pytest.raises(refrt.InvalidInputError, match="would replace"):
        refrt.load("m.onnx", ep_context=config)
    assert contents() == before
