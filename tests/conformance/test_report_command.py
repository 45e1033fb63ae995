"""`refrt report`, and the gate on whole and on sharded runs, with each fault planted that it must not let through."""

import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from refrt_conformance import folders
from refrt_conformance.case import Content, DataSet
from tests.cli.calling import call
from tests.conformance import fakes
from tests.conformance.browser import open_page
from tests.support import ROOT, node_model

OLD = ROOT / "tests" / "data" / "release-0.1.0"
MOODY = fakes.named(fakes.Moody)


def run(name, *words, backend=MOODY, cases="cases"):
    return call("conformance", "--cases", cases, "-b", backend, "-j", 1, "--json", f"{name}.json", *words)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Of the five cases, abs is wrong, ceil unsupported and floor an error."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := tmp_path_factory.mktemp("runs"))
        shutil.copytree(OLD / "cases", "cases")
        run("one", "--shard", "1/2")
        run("two", "--shard", "2/2")
        run("filtered", "--shard", "2/2", "-k", "s")
        run("sound", backend="refrt:reference")
        call("report", "one.json", "two.json", "--json", "whole.json")
    return root


@pytest.fixture(autouse=True)
def in_a_copy(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(runs, tmp_path / "work"))


def edited(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path("edited.json").write_text(text.replace(old, new))
    return "edited.json"


def outcomes(report):
    return {(c["name"], b): (r["result"], r["detail"]) for c in report["cases"] for b, r in c["results"].items()}


def test_shards_and_backends_merge_into_every_format():
    formats = ["--junit", "r.xml", "--markdown", "r.md", "--html", "r.html", "--json", "-"]
    result = call("report", "two.json", "sound.json", "one.json", *formats)
    parts = [outcomes(json.loads(Path(f"{name}.json").read_text())) for name in ("one", "two", "sound")]
    assert (result.status, outcomes(result.report)) == (1, parts[0] | parts[1] | parts[2])
    assert [suite.get("tests") for suite in ElementTree.parse("r.xml").getroot()] == ["5", "5"]
    assert all("5 cases of cases: 3 failures." in Path(name).read_text() for name in ("r.md", "r.html"))
    Path("both.json").write_text(result.out, encoding="utf-16")
    assert call("report", "both.json", "--json", "-").report == result.report
    assert call("report", "sound.json").status == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("one.json", "shard 2/2 of"),
        ("two.json sound.json", "shard 1/2 of"),
        ("two.json sound.json --partial", "shard 1/2 of"),
        ("one.json two.json one.json", "doubled"),
        ("whole.json two.json", "doubled"),
        ("one.json filtered.json", "-k s"),
        ("one.json three.json", "No such file"),
        ("whole.json --since one.json", "shard 2/2 of"),
        ("one.json --expect new.toml --update", "shard 2/2 of"),
        ("whole.json --strict", "needs a file"),
        ("one.json two.json --json two.json", "would replace"),
    ],
)
def test_a_run_that_is_not_whole_is_exit_2(words, message):
    result = call("report", *words.split())
    assert (result.status, message in result.err, Path("new.toml").exists()) == (2, True, False), result.err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"suite": "cases"', '"suite": "others"', "different suites"),
        ('"sin"', '"tan"', "different suites"),
        ('"version": ""', '"version": "2.0"', "different versions of"),
        ('"onnx": "', '"onnx": "0', "made with different versions"),
        ('"version": 1', '"version": 9', "reads version 1"),
        ("refrt-conformance", "refrt-export", "not the report"),
        ("}\n}\n", "", "cut short"),
        ('"corpus": 5', '"corpus": 6', "add up"),
        ('"error": 1', '"error": 0', "add up"),
        ('"verdict": "regression"', '"verdict": "fine"', "verdict"),
        ('"gated": false', '"gated": "no"', "no bool"),
        ('"results"', '"lost"', 'lacks "results"'),
    ],
)
def test_a_shard_that_is_damaged_or_of_another_run_is_exit_2(old, new, message):
    result = call("report", "one.json", edited("two.json", old, new))
    assert (result.status, message in result.err) == (2, True), result.err


def test_a_partial_merge_says_so_and_stays_partial():
    result = call("report", "one.json", "--partial", "--json", "part.json")
    assert "2 cases of missing shards did not run" in result.out
    assert call("report", "part.json").status == 2


def test_the_merged_run_is_recorded_as_a_whole_one_would_be():
    assert call("report", "one.json", "two.json", "--expect", "merged.toml", "--update").status == 0
    assert run("again", "--expect", "direct.toml", "--update").status == 0
    assert Path("merged.toml").read_text() == Path("direct.toml").read_text()
    assert call("report", "whole.json", "--expect", "merged.toml", "--strict").status == 0
    assert call("report", "again.json").status == 0
    assert call("report", "sound.json", "--expect", "merged.toml").status == 2
    assert "but no report" in call("report", "sound.json", "--expect", "merged.toml", "--update").out
    lost = call("report", "whole.json", "--expect", "merged.toml")
    assert (lost.status, '"refrt:reference", but no report' in lost.err) == (2, True)
    assert call("report", "whole.json", "--expect", "merged.toml", "--partial").status == 0
    assert call("report", "whole.json", "sound.json", "--expect", "merged.toml").status == 0


def test_a_known_wrong_case_that_gets_much_worse_fails_each_gate():
    folders.write_case(fakes.unary_content("Abs", lambda x: x * np.float32(1.01)), Path("cases/abs"))
    assert run("before", "--expect", "known.toml", "--update").status == 0
    folders.write_case(fakes.unary_content("Abs", lambda x: x * np.float32(2)), Path("cases/abs"))
    result = run("after", "--expect", "known.toml")
    assert (result.status, "more wrong  abs" in result.out) == (1, True), result.out
    for words in [], ["--expect", "known.toml"], ["--since", "before.json"]:
        assert call("report", "after.json", *words).status == 1
    assert "1 better" in call("report", "before.json", "--since", "after.json").out


def test_a_strict_gate_fails_on_a_new_pass_until_it_is_recorded():
    call("report", "whole.json", "--expect", "known.toml", "--update")
    gate = ["--name", MOODY, "--expect", "known.toml"]
    assert run("strict", *gate, "--strict", "--junit", "r.xml", backend="refrt:reference").status == 1
    assert len(ElementTree.parse("r.xml").findall(".//failure")) == 3
    assert call("report", "strict.json").status == 1
    assert call("report", "strict.json", "--expect", "known.toml").status == 0
    assert call("report", "strict.json", "--expect", "known.toml", "--strict", "--update").status == 0


def test_since_fails_only_for_what_got_worse():
    assert call("report", "whole.json", "--since", "one.json", "--since", "two.json").status == 0
    assert call("report", "sound.json", "--since", "whole.json").status == 0
    result = call("report", "whole.json", "--since", "sound.json", "--json", "-")
    changed = [(change["trend"], change["case"], change["after"]) for change in result.report["changes"]]
    assert changed == [("worse", "abs", "wrong"), ("worse", "ceil", "unsupported"), ("worse", "floor", "error")]
    assert (result.status, "pass -> error  floor" in result.err) == (1, True)


def test_since_misses_no_case_or_backend_that_is_gone(tmp_path):
    renamed = edited("sound.json", '"sin"', '"<b>tan"')
    formats = ["--junit", "r.xml", "--markdown", "r.md", "--html", "r.html", "--json", "r.json"]
    result = call("report", renamed, "--since", "sound.json", *formats)
    assert (result.status, "0 worse, 1 gone, 0 better, 1 added" in result.out) == (1, True)
    assert [case.get("name") for case in ElementTree.parse("r.xml").findall(".//testcase[failure]")] == ["sin"]
    assert "| ` sin ` | gone |" in Path("r.md").read_text()
    assert call("report", "r.json").status == 1
    assert call("report", "sound.json", "--since", "sound.json", "--since", "whole.json").status == 1
    with open_page(Path("r.html").absolute(), tmp_path / "profile") as page:
        assert "absent → pass <b>tan" in page("document.getElementById('changes').textContent")


def test_since_refuses_a_run_with_nothing_in_common():
    call("report", "whole.json", "sound.json", "--json", "both.json")
    result = call("report", edited("sound.json", "refrt:reference", "other"), "--since", "both.json")
    assert (result.status, "no result to compare" in result.err) == (2, True)


def test_a_backend_that_runs_nothing_does_not_look_fine():
    refusing = "command:sh -c 'exit 3'"
    assert run("none", backend=refusing).status == 1
    assert call("report", "none.json", "--since", "whole.json").status == 1
    assert "No case passes" in call("report", "none.json", "--expect", "known.toml", "--update").out
    recorded = call("report", "none.json", "--expect", "known.toml")
    assert (recorded.status, "the gate protects nothing" in recorded.err) == (2, True)
    assert call("report", "none.json", "--expect", "known.toml", "--strict").status == 0


def test_a_run_in_which_every_case_is_declined_is_exit_2():
    model, _ = node_model("Relu", [np.float32([1])], constant=[0])
    folders.write_case(Content(model, [DataSet({}, [np.float32([1])])]), Path("folded"))
    for result in run("none", backend="refrt:jit", cases="folded"), call("report", "none.json"):
        assert (result.status, "nothing was tested" in result.err) == (2, True)


def test_reports_of_the_first_release_open_whole():
    whole = json.loads((OLD / "whole.json").read_text())
    again = call("report", OLD / "whole.json", "--json", "-")
    assert (again.status, [key for key in whole if again.report[key] != whole[key]]) == (0, ["cases"])
    for old, new in zip(whole["cases"], again.report["cases"], strict=True):
        assert old["results"][MOODY].items() <= new["results"][MOODY].items()
    merged = call("report", OLD / "shard1.json", OLD / "shard2.json", "--json", "-")
    assert (merged.status, outcomes(merged.report)) == (0, outcomes(whole))
    assert call("report", OLD / "shard1.json").status == 2
    assert "4 of 5 cases" in call("report", OLD / "filtered.json").out
    assert call("report", "whole.json", "--since", OLD / "whole.json").status == 0
    assert call("report", OLD / "whole.json", "--since", "sound.json").status == 1


def test_expectations_of_the_first_release_gate_and_gain_their_measures():
    shutil.copy(OLD / "known.toml", "known.toml")
    result = call("report", "whole.json", "--expect", "known.toml")
    assert (result.status, "does not measure 1 known wrong result" in result.out) == (0, True)
    assert "does not measure" not in call("report", "whole.json", "--expect", "known.toml", "--update").out
    old, new = (set(path.read_text().splitlines()) for path in (OLD / "known.toml", Path("known.toml")))
    assert old - new == {"version = 1"}
