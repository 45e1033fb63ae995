"""`command:PROGRAM ARGS`, with shell scripts that keep or break each part of the contract."""

import os
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from refrt.errors import InvalidInputError
from refrt_conformance import folders
from refrt_conformance.backends import open_backend
from refrt_conformance.case import Case, Content, DataSet
from refrt_conformance.runner import judge_case, run_cases
from tests.cli.calling import call, state_of
from tests.conformance import fakes
from tests.support import parse_model

X = np.float32([1, 2])
ECHO = 'for file in "$2"/input_*; do cp "$file" "$3/output_${file##*_}"; done'


@pytest.fixture(autouse=True)
def in_a_folder_with_spaces(tmp_path, monkeypatch):
    (tmp_path / "a b").mkdir()
    monkeypatch.chdir(tmp_path / "a b")


def script(text, name="my runtime"):
    Path(name).write_text(f"#!/bin/sh\n{text}\n")
    Path(name).chmod(0o755)
    return f"command:{shlex.quote(os.path.abspath(name))}"


def identity(*values, kind="float[2]"):
    model = parse_model(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}")
    return Content(model, [DataSet({"x": value}, [value]) for value in values])


@pytest.mark.parametrize(
    ("text", "result", "words"),
    [
        (f'{ECHO}; echo log > "$3/log.txt"; echo noise >&2', "pass", ""),
        (f"sleep 2 & {ECHO}; cat", "pass", ""),
        ('echo no kernel for "$1" >&2; exit 3', "unsupported", "no kernel for MODEL"),
        (f"{ECHO}; seq 100000 >&2; printf '\\033[31mthe end\\377' >&2; exit 1", "error", "100000\nthe end"),
        ("echo said here; exit 2", "error", "status 2: said here"),
        (f"{ECHO}; kill -SEGV $$", "crash", "signal 11"),
        ("true", "error", 'did not write "output_0.pb"'),
        (f"[ -e once ] && exit; touch once; {ECHO}", "error", "did not write"),
        (f'{ECHO}; cp "$3/output_0.pb" "$3/output_1.pb"', "error", '"output_1.pb", for which'),
        ('touch "$3/output_0.pb"', "error", "does not hold tensor(float)"),
        ('head -c 12 "$2/input_0.pb" > "$3/output_0.pb"', "error", "does not hold"),
        ('mkdir "$3/output_0.pb"', "error", "does not hold"),
        ('cp -n "$2/input_0.pb" first; cp first "$3/output_0.pb"', "wrong", "data set 1"),
    ],
)
def test_what_a_program_does_becomes_a_result(text, result, words):
    status, detail, *_ = judge_case(script(text), Case.of("", identity(X, -X)))
    assert (status, words in detail, len(detail) < 1100) == (result, True, True), detail


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("string[2]", np.array(["ä\n", ""], object)),
        ("float[0]", X[:0]),
        ("seq(float[2])", [X, -X]),
        ("seq(float[2])", []),
        ("optional(float[2])", X),
        ("optional(seq(float[2]))", None),
    ],
)
def test_each_kind_of_value_travels_both_ways(kind, value):
    assert judge_case(script(ECHO), Case.of("", identity(value, kind=kind)))[0] == "pass"


def test_inputs_are_numbered_without_weights_and_with_omitted_optionals():
    model = parse_model(
        "g (float[2] w, optional(float[2]) o, float[2] x) => (float[2] y) <float[2] w = {0, 0}> { y = Add(x, w) }"
    )
    case = Case.of("", Content(model, [DataSet({"x": X}, [X])]))
    assert judge_case(script('cp "$2/input_1.pb" "$3/output_0.pb"'), case)[0] == "pass"


def test_external_data_lies_beside_the_model():
    content = identity(X)
    folders.write_case(content, Path("case"))
    content.model.graph.initializer.append(onnx.numpy_helper.from_array(X, "w"))
    onnx.save(content.model, "case/model.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    (case,) = folders.load(Path("case")).cases
    assert judge_case(script(f'test -s "$(dirname "$1")/weights" && {ECHO}'), case)[0] == "pass"


def test_arguments_reach_the_program_as_text():
    backend = script(f'printf "%s\\n" "$@" > seen; shift 4; {ECHO}') + " '$(touch owned) b' * ; $HOME"
    assert judge_case(backend, Case.of("", identity(X)))[0] == "pass"
    assert Path("seen").read_text().splitlines()[:4] == ["$(touch owned) b", "*", ";", "$HOME"]
    assert not Path("owned").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [(" ", "names no program"), ("'run", "closing quotation"), ("./my runtime", "spaces"), ("run", r"Write \./run")],
)
def test_a_program_that_cannot_be_run_is_refused_at_once(words, message):
    script("true", "run")
    with pytest.raises(InvalidInputError, match=message):
        open_backend(f"command:{words}")


@pytest.mark.skipif(sys.platform != "linux", reason="processes are watched through /proc")
def test_a_timeout_leaves_no_process_and_no_file():
    backend = script('trap "" TERM; setsid sleep 100 & echo $$ $! > pids; echo "$2" > inputs; sleep 100')
    (result,) = run_cases([backend], [Case.of("", identity(X))], jobs=1, timeout=3)
    assert result.status == "timeout"
    assert not any(map(state_of, Path("pids").read_text().split()))
    assert not Path(Path("inputs").read_text().strip()).exists()


def test_no_report_is_written_over_the_program():
    backend = script(ECHO)
    assert call("conformance", "-b", backend, "-k", "test_abs", "--json", "my runtime").status == 2
    assert ECHO in Path("my runtime").read_text()


def test_diff_blames_a_program_and_its_script_shows_the_fault_without_refrt():
    fakes.write_unary_cases(Path("cases"), Abs=abs)
    result = call("diff", "cases/abs/model.onnx", "-i", "cases/abs", "--against", script(ECHO), "--repro", "repro")
    assert result.status == 1, result.err
    shown = fakes.run_script(Path("repro").absolute(), "refrt")
    assert (shown.returncode, "Mismatched elements" in shown.stdout) == (1, True), shown
    script(f'cp {shlex.quote(os.path.abspath("repro/test_data_set_0/output_0.pb"))} "$3"')
    assert fakes.run_script(Path("repro").absolute(), "refrt").returncode == 0


def test_fuzz_finds_a_crashing_program_and_takes_no_refusal_for_agreement():
    fuzz = ["fuzz", "--graphs", 1, "--nodes", 2, "-j", 1, "--against", "refrt:reference", "-b"]
    assert call(*fuzz, script("exit 3")).status == 2
    found = call(*fuzz, script("kill -SEGV $$"))
    assert (found.status, "signal 11" in found.out) == (1, True), found
