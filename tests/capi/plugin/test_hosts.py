"""refrt's plugin in other hosts: a C program, a Python that ends with all still open, and refrt itself."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import refrt
from refrt.errors import ProviderError
from refrt_capi.abi import handles, table
from refrt_capi.abi.header import c_header
from refrt_capi.host import registry
from tests.support import ROOT, parse_model

MODEL = parse_model("g (float[3] x) => (float[3] y) { h = Mul(x, w)  y = Relu(h) }", w=np.float32([2, 2, 0.5]))
LEAVES_ALL_OPEN = """
import sys
import numpy as np
import onnxruntime as ort
from tests.capi.plugin import inside
from tests.providers.cuda.standin import package

stand_in = package.installed()
stand_in.__enter__()
ort.register_execution_provider_library("refrt", sys.argv[1])
sessions = [inside.session_of(sys.argv[2], name) for name in (inside.CPU, inside.GPU)]
sessions.append(sessions)
for session in sessions[:2]:
    print(session.run(None, {"x": np.float32([1, -2, 3])})[0].tolist())
"""


@pytest.fixture
def model(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_a_c_program_on_the_real_library(tmp_path, own_library, model):
    (tmp_path / "onnxruntime_c_api.h").write_text(c_header())
    real = tmp_path / "libonnxruntime.so.1"
    real.symlink_to(next(Path(ort.__file__).parent.glob("capi/libonnxruntime.so.*")))
    source = Path(__file__).with_name("client.c")
    subprocess.run(["cc", source, "-I.", real, f"-Wl,-rpath,{tmp_path}", "-pthread"], cwd=tmp_path, check=True)
    ended = subprocess.run([tmp_path / "a.out", own_library, model], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr, ended.stdout) == (0, "", "2 0 1.5\n" * 2)


def test_python_ends_cleanly_with_sessions_open(own_library, model):
    command = [sys.executable, "-c", LEAVES_ALL_OPEN, own_library, model]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr, ended.stdout) == (0, "", "[2.0, 0.0, 1.5]\n" * 2)


def test_refrt_hosts_it_and_gets_all_its_objects_back(own_library):
    registry.close_all()
    held = set(handles.owned)
    with refrt.load(MODEL, providers=[f"plugin:{own_library}"], strict=True) as session:
        assert session.run({"x": np.float32([1, -2, 3])})["y"].tolist() == [2, 0, 1.5]
    registry.close_all()
    assert set(handles.owned) == held


def test_an_old_host_is_told_what_it_lacks(own_library, monkeypatch):
    registry.close_all()
    monkeypatch.setattr(table, "NEWEST_API", 23)
    with pytest.raises(ProviderError, match="wants version 24"):
        refrt.load(MODEL, providers=[f"plugin:{own_library}"])


def test_ep_check_passes_it_on_cases_that_no_plugin_should_be_blamed_for(own_library, tmp_path):
    """A type that the C API lacks, a subnormal gate, indices that do not suit every size, and a faulty case of onnx."""
    cases = "QuantizeLinear_28_float32_to_float6_e2m3fn", "SwiGLU_28_float32_all_values", "ScatterND_29_float32_refusal"
    cases += ("test_logsoftmax_small_log_probability_float32_axis_0_expanded_ver18",)
    operators = "QuantizeLinear SwiGLU ScatterND ReduceMax Sub Exp ReduceSum Log".split()  # noqa: SIM905
    chosen = [*(f"--operator={name}" for name in operators), *(f"-k{case}" for case in cases)]
    command = [sys.executable, "-m", "refrt", "ep", "check", own_library, "--option=take_all=1", *chosen, "--json=-"]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert {case["name"] for case in json.loads(ended.stdout)["cases"]} >= set(cases)
