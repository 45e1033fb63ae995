import json
import sys

import numpy as np
import onnx
import pytest

from refrt._feeds import read_value
from refrt._samples import digits
from refrt.compat import InferenceSession
from refrt.compat._exec import journal
from tests.cli.calling import call
from tests.support import parse_model

PROGRAM = """
import importlib.util, subprocess, sys
assert "refrt" not in sys.modules and sys.customized

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.transformers.io_binding_helper import TypeHelper
from onnxruntime.quantization import quantize_dynamic

import refrt.compat
assert onnxruntime.InferenceSession is refrt.compat.InferenceSession
assert onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument is InvalidArgument
assert importlib.util.find_spec("onnxruntime").origin == onnxruntime.__file__
try:
    sys.exit(onnxruntime.SparseTensor)
except AttributeError as error:
    assert "refrt exec" in str(error)

feeds = {"pixels": np.ones((2, 1, 8, 8), np.float32)}
ours = onnxruntime.InferenceSession(sys.argv[1]).run(None, feeds)
real = refrt.compat.real_onnxruntime()
assert "refrt" not in real.get_build_info() and sys.modules["onnxruntime"] is onnxruntime
np.testing.assert_allclose(ours, real.InferenceSession(sys.argv[1]).run(None, feeds), rtol=1e-4)

child = "import onnxruntime; assert 'refrt' in onnxruntime.get_build_info()"
subprocess.run([sys.executable, "-c", child], check=True)
sys.exit(7)
"""


@pytest.fixture
def recording(tmp_path, monkeypatch):
    """Compat sessions of this process record, as they do under `refrt exec --record cases --record-limit 3`."""
    settings = {"record": str(tmp_path / "cases"), "record_limit": 3, "journal": str(tmp_path / "journal")}
    (tmp_path / "journal").touch()
    monkeypatch.setattr(journal, "settings", lambda: settings)
    return tmp_path / "cases"


def test_a_program_and_its_children_get_refrt(tmp_path, monkeypatch):
    (tmp_path / "app.py").write_text(PROGRAM)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    result = call("exec", "--record", "cases", "--json", "r.json", "--", sys.executable, "-m", "app", digits.MODEL)
    report, (case,) = json.loads((tmp_path / "r.json").read_text()), (tmp_path / "cases").iterdir()
    assert (result.status, report["processes"], report["sessions"]) == (7, 2, [str(digits.MODEL)])
    assert (report["recorded"], report["bypassed"]) == ({str(case): 1}, [])
    assert (case / "model.onnx").read_bytes() == digits.MODEL.read_bytes()
    assert call("run", case / "model.onnx", "--check", case).status == 0


@pytest.mark.skipif(sys.platform != "linux", reason="processes are watched through /proc")
@pytest.mark.parametrize("start", ["{} -I", "PYTHONPATH=elsewhere {}"])
def test_a_child_that_gets_the_real_onnxruntime_is_reported(tmp_path, start):
    (tmp_path / "child.py").write_text("import onnxruntime, time; time.sleep(0.5)")
    script = f"{sys.executable} -I -c pass; {start.format(sys.executable)} child.py; true"
    result = call("exec", "--json", "-", "--", "sh", "-c", script)
    assert [command[-1] for command in result.report["bypassed"]] == ["child.py"]
    assert "loaded the real onnxruntime" in result.err


def test_a_script_is_served_and_a_signal_is_passed_on(tmp_path):
    script = tmp_path / "tool"
    script.write_text(
        f"#!{sys.executable}\nimport os, sys\nassert sys.meta_path[0].refrt_exec\nos.kill(os.getpid(), 15)"
    )
    script.chmod(0o755)
    result = call("exec", script, "--its-own-flag")
    assert result.status == 128 + 15
    assert "refrt ran nothing" in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "./absent"], "cannot start"),
        (["--", sys.executable, "-uI", "app.py"], "option -I"),
        (["--", sys.executable, "-W", "error", "-S", "app.py"], "option -S"),
        (["--", "./isolated"], "option -E"),
        (["--record-limit", 3, "--", sys.executable], "Add --record"),
        (["--json", "isolated", "--", "sh", "isolated"], "would replace"),
        (["--record", "isolated/cases", "--", sys.executable], "cannot record"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, arguments, message):
    (tmp_path / "isolated").write_text("#!/usr/bin/env -S python3 -E\n")
    (tmp_path / "isolated").chmod(0o755)
    result = call("exec", *arguments)
    assert result.status == 2
    assert message in result.err


def test_options_after_the_script_are_the_scripts():
    assert call("exec", "--", sys.executable, "-c", "import sys; sys.exit(len(sys.argv))", "-I").status == 2
    assert call("exec", "--", sys.executable, "-c", "pass", "-I").status == 0


def test_cases_are_whole_and_shared_between_sessions(recording):
    graph = "g (float[2] x) => (float[2] y, float[2] z) { y = Add(x, w) z = Neg(x) }"
    onnx.save(parse_model(graph, w=np.float32([1, 2])), "my model.onnx", save_as_external_data=True, size_threshold=0)
    sessions = [InferenceSession("my model.onnx") for _ in range(2)]
    for number in range(6):
        assert sessions[number % 2].run(["z"], {"x": [number, 0]})[0].tolist() == [-number, 0]
    (case,) = recording.iterdir()
    assert case.name.startswith("my_model-")
    assert sorted(path.name for path in case.iterdir()) == ["model.onnx", *(f"test_data_set_{n}" for n in range(3))]
    assert read_value(case / "test_data_set_2" / "output_0.pb").tolist() == [3, 2]
    assert call("run", case / "model.onnx", "--check", case).status == 0


def test_a_failure_to_record_spares_the_program(recording):
    recording.write_text("a file in the way")
    assert InferenceSession(digits.MODEL).run(None, {"pixels": digits.held_out()["pixels"]})[0].shape == (100, 10)
    assert '"event": "failure"' in recording.with_name("journal").read_text()
