"""Runs the commands of the GitHub Action and the GitLab snippet, as those would be run."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import ROOT

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
GITHUB, GITLAB = (yaml.safe_load((ROOT / "conformance/ci" / name).read_text()) for name in ("github.yml", "gitlab.yml"))
HOSTILE = """-a $(touch owned) `touch owned`;'"*"""
# A runtime that knows the answers, since they lie beside the model.
SOUND = 'cp "$(dirname "$1")"/test_data_set_0/output_0.pb "$3"'
BROKEN = f'case "$1" in */sin/*) cp "$2/input_0.pb" "$3/output_0.pb";; *) {SOUND};; esac'


@pytest.fixture(autouse=True)
def in_a_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")


def bash(script, **variables):
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
    done = subprocess.run(
        command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert not Path("owned").exists()
    return done.returncode, done.stdout


def program(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"#!/bin/sh\n{text}\n")
    Path(path).chmod(0o755)


def recorded_project():
    shutil.copytree(ROOT / "tests/data/release-0.1.0/cases", HOSTILE)
    program("build/run-model", SOUND)
    Path(f"{HOSTILE}.toml").write_text("version = 2\n[ours]\ncorpus = 5\n")


def action_step(name, given):
    assert given.keys() <= ACTION["inputs"].keys()
    inputs = {key: given.get(key, spec.get("default", "")) for key, spec in ACTION["inputs"].items()}
    (step,) = (step for step in ACTION["runs"]["steps"] if step["name"] == name)
    variables = {key: inputs[re.fullmatch(r"\$\{\{ inputs\.(\S+) }}", value)[1]] for key, value in step["env"].items()}
    return bash(step["run"], **variables, GITHUB_STEP_SUMMARY="summary.md", GITHUB_ACTION_PATH="the action")


def github_job(job, **replaced):
    (given,) = (step["with"] for step in GITHUB["jobs"][job]["steps"] if step["uses"] == "OWNER/refrt@COMMIT")
    return action_step("Gate", given | {"expect": f"{HOSTILE}.toml"} | replaced)


def test_the_action_uses_each_input_and_pastes_none_into_a_script():
    steps = ACTION["runs"]["steps"]
    assert not any("${{" in step["run"] for step in steps)
    used = {value for step in steps for key, value in step["env"].items() if f"${key}" in step["run"]}
    assert used == {f"${{{{ inputs.{name} }}}}" for name in ACTION["inputs"]}


def test_both_recipes_install_refrt_with_the_onnx_that_it_is_tested_with():
    (onnx,) = re.findall(r"(?m)^onnx==\S+", (ROOT / "constraints.txt").read_text())
    program("bin/python", 'printf "%s\\n" "$@"')
    pip = ["-m", "pip", "install", "--quiet"]
    assert action_step("Install refrt", {"python": "bin/python"})[1].splitlines() == [*pip, "the action", onnx]
    _, words = bash("PATH=bin\n" + "\n".join(GITLAB[".refrt"]["before_script"]), REFRT_REPOSITORY=HOSTILE)
    assert words.splitlines() == [*pip, f"refrt @ git+{HOSTILE}", onnx]


def test_the_github_workflow_catches_a_regression_and_a_shard_that_died():
    def shard(number, **others):
        return github_job("shard", shard=f"{number}/2", cases=f"{HOSTILE}\r\n", output=f"shards/{number}", **others)[0]

    recorded_project()
    assert github_job("gate")[0] == 2
    assert [shard(1), shard(2), github_job("gate")[0]] == [0, 0, 0]
    program("build/run-model", BROKEN)
    assert [shard(1), github_job("gate", strict="true")[0]] == [1, 1]
    assert "| ` ours ` | ` sin ` | wrong |" in Path("summary.md").read_text()
    assert shard(1, backend=f"command:{shlex.quote(HOSTILE)}") == 2
    status, said = github_job("gate")
    assert (status, "shard 1/2" in said, Path("refrt-report/report.xml").exists()) == (2, True, False)


@pytest.mark.parametrize("given", [{}, {"backend": "refrt", "strict": "yes"}, {"backend": "refrt", "since": "a.json"}])
def test_the_action_refuses_inputs_that_it_could_not_honour(given):
    assert action_step("Gate", given)[0] == 2


def test_the_gitlab_jobs_catch_a_regression_and_a_missing_shard():
    def job(name, more="", **others):
        variables = GITLAB[".refrt"]["variables"] | {"REFRT_EXPECT": f"{HOSTILE}.toml", "CASES": HOSTILE} | others
        return bash("\n".join(GITLAB[name]["script"]).strip() + more, **variables)[0]

    def shard(number):
        total = str(GITLAB["conformance-shard"]["parallel"])
        return job("conformance-shard", ' --cases="$CASES"', CI_NODE_INDEX=str(number), CI_NODE_TOTAL=total)

    recorded_project()
    program("build/run-model", BROKEN)
    assert [shard(2), job("conformance"), shard(1), job("conformance")] == [0, 2, 1, 1]
    artifacts = GITLAB["conformance"]["artifacts"]
    assert all(Path(name).exists() for name in (*artifacts["paths"], artifacts["reports"]["junit"]))
