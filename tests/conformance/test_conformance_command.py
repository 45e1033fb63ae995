import json
import shutil

import numpy as np
import pytest

from tests.cli.calling import call
from tests.conformance import fakes

MOODY = fakes.named(fakes.Moody)


@pytest.fixture
def cases(tmp_path):
    return fakes.write_unary_cases(tmp_path / "cases", Sin=np.sin, Abs=abs, Floor=np.floor)


def conformance(cases, *arguments):
    return call("conformance", "--cases", cases, "-j", 1, *arguments)


def test_backends_stand_side_by_side(cases):
    result = conformance(cases, "-b", "refrt:reference", "-b", MOODY, "--json", "-")
    assert result.status == 1
    assert (result.report["format"], result.report["corpus"]) == ("refrt-conformance", 3)
    assert [backend["counts"]["pass"] for backend in result.report["backends"]] == [3, 1]
    assert result.report["cases"][0]["results"][MOODY]["result"] == "wrong"
    assert "100.0%" in result.err
    assert "no floor today" in result.err
    assert conformance(cases, "-b", MOODY, "-k", "sin").status == 0


def test_the_gate_from_its_first_run_to_a_shrunken_corpus(cases, tmp_path):
    gate = ["-b", MOODY, "--expect", tmp_path / "known.toml"]
    assert conformance(cases, *gate).status == 2
    assert conformance(cases, *gate, "--update").status == 0
    assert "0 regressions, 0 new passes, 2 known" in conformance(cases, *gate).out

    fakes.folders.write_case(fakes.unary_content("Cos", np.cos), cases / "abs")
    mended = conformance(cases, *gate)
    assert (mended.status, "pass (was wrong)  abs" in mended.out) == (0, True)

    fakes.folders.write_case(fakes.unary_content("Abs", abs), cases / "sin")
    assert conformance(cases, *gate).status == 1
    assert conformance(cases, *gate, "--shard", "1/3").status == 0

    shutil.rmtree(cases / "sin")
    shrunken = conformance(cases, *gate)
    assert (shrunken.status, "shrunk from 3 cases to 2" in shrunken.err) == (2, True)


def test_an_export_can_be_run(cases, tmp_path):
    assert conformance(cases, "--export", tmp_path / "out", "-k", "sin", "-k", "abs").status == 0
    report = tmp_path / "report.json"
    assert conformance(tmp_path / "out", "-b", "refrt:reference", "--json", report).status == 0
    assert [case["name"] for case in json.loads(report.read_text())["cases"]] == ["abs", "sin"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["-k", "nothing"], "no case"),
        (["--shard", "4/4"], "is empty"),
        (["--update"], "needs a file"),
        (["--suite", "cell"], 'Did you mean "cells"'),
        (["--cases", "no/such/folder"], "not a folder"),
        (["--timeout", "0"], "positive"),
        (["--json", "-", "--junit", "-"], "only one report"),
        (["--export", "out", "-b", "refrt"], "runs nothing"),
        (["--expect", "known.toml", "--update", "--json", "known.toml"], "two results"),
    ],
)
def test_what_cannot_be_done_is_exit_2(cases, arguments, words):
    result = conformance(cases, *arguments)
    assert (result.status, words in result.err) == (2, True), result.err


def test_an_empty_corpus_is_exit_2(tmp_path):
    result = conformance(tmp_path)
    assert (result.status, "has no cases" in result.err) == (2, True)
