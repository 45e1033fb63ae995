"""A plugin as a backend, under refrt and under the real onnxruntime."""

import subprocess
import sys

import onnx
import pytest

from refrt.errors import InvalidInputError
from refrt_conformance.backends.plugin_names import split_options, with_options
from tests.capi.plugins import model_of
from tests.cli.calling import call

HOSTS = ["plugin", "onnxruntime-plugin"]


@pytest.fixture(autouse=True)
def real_host():
    pytest.importorskip("onnxruntime")


def test_options_travel_in_the_name_and_come_back_whole():
    options = {"config": '{"a": "b&c=d?+ %2B"}', "path": "/a b/é#1", "empty": "", "refrt.streams": "2"}
    ours, theirs, other = with_options(["plugin:a?b/c.so#1", "onnxruntime-plugin:a.so", "refrt"], options)
    assert split_options(ours) == ("plugin:a?b/c.so#1", options)
    assert split_options(theirs)[1].keys() == options.keys() - {"refrt.streams"}
    assert other == "refrt"


@pytest.mark.parametrize(("name", "key"), [("refrt", "fuse"), ("onnxruntime-plugin:a.so", "refrt.streams")])
def test_an_option_that_no_backend_takes_is_refused(name, key):
    with pytest.raises(InvalidInputError, match=key):
        with_options([name], {key: "1"})


def statuses(*arguments):
    report = call("conformance", "-j", "1", "-k", "test_add_bcast", "-k", "test_abs", *arguments, "--json", "-").report
    return {case["name"]: result["result"] for case in report["cases"] for result in case["results"].values()}


@pytest.mark.parametrize("host", HOSTS)
def test_only_what_the_plugin_ran_passes_and_options_reach_it(library, host):
    assert statuses("-b", f"{host}:{library}") == {"test_abs": "declined", "test_add_bcast": "pass"}
    assert statuses("-b", f"{host}:{library}", "--option", "fuse=no")["test_add_bcast"] == "error"


def test_diff_finds_a_fault_under_both_hosts_and_each_script_shows_it(builder, tmp_path):
    broken = builder.build("sub_swapped", "device.c", "a - b", "b - a")
    onnx.save(model_of("t = Abs(x) y = Sub(t, w)"), tmp_path / "m.onnx")
    sides = "-b", f"plugin:{broken}", "--against", f"onnxruntime-plugin:{broken}"
    assert call("diff", tmp_path / "m.onnx", *sides, "--option", "fuse=0", "--repro", tmp_path / "r").status == 1
    for script in tmp_path / "r" / "repro.py", tmp_path / "r" / "other" / "repro.py":
        assert "'fuse': '0'" in script.read_text()
        ended = subprocess.run([sys.executable, script], capture_output=True, text=True)
        assert (ended.returncode, "Traceback" in ended.stderr) == (1, False), ended.stderr
