import contextlib
import os
import subprocess
import sys

import numpy as np

from tests.conformance import fakes
from tests.support import ROOT

MOODY = fakes.named(fakes.Moody)
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_ADDOPTS": ""}
SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

socketserver.execmodel = get_execmodel("thread")
socketserver.debug = 0
listener = socketserver.bind_and_listen(("127.0.0.1", 0), socketserver.execmodel)
print(listener.getsockname()[1], flush=True)
socketserver.startserver(listener)
"""
KNOWN = f"""version = 1
["{MOODY}"]
corpus = 5
known = [{{result = "wrong", reason = "It keeps the sign.", cases = ["abs", "cos"]}}]
"""


def run_pytest(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-p", "no:hypothesispytest", *arguments]
    return subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)


@contextlib.contextmanager
def remote_worker(folder):
    with subprocess.Popen(
        [sys.executable, "-c", SERVER], cwd=folder, env=ENVIRONMENT, stdout=subprocess.PIPE
    ) as server:
        try:
            yield f"--tx=socket=127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def test_cases_spread_over_remote_workers(tmp_path):
    fakes.write_unary_cases(tmp_path / "cases", Sin=np.sin, Cos=np.cos, Tan=np.tan, Abs=abs, Neg=np.negative)
    (tmp_path / "known.toml").write_text(KNOWN)
    (tmp_path / "test_other.py").write_text("def test_that_was_not_asked_for(): assert False")
    options = [f"--refrt-cases={tmp_path}/cases", f"--refrt-backend={MOODY}", f"--refrt-expect={tmp_path}/known.toml"]
    with remote_worker(tmp_path) as one, remote_worker(tmp_path) as other:
        result = run_pytest(tmp_path, "--dist=load", one, other, "-v", "-rx", *options)
    assert "1 failed, 3 passed, 1 xfailed" in result.stdout, result.stdout + result.stderr
    assert "[gw0] [" in result.stdout
    assert "[gw1] [" in result.stdout
    assert "crash: killed by signal 9" in result.stdout
    assert "It keeps the sign." in result.stdout
    assert f"conformance::cos[{MOODY}]" in result.stdout.partition("new passes")[2]


def test_a_strict_run_fails_on_a_new_pass(tmp_path):
    fakes.write_unary_cases(tmp_path / "cases", Abs=abs, Cos=np.cos)
    (tmp_path / "known.toml").write_text(KNOWN.replace("corpus = 5", "corpus = 2"))
    options = ["--refrt-cases=cases", f"--refrt-backend={MOODY}", "--refrt-expect=known.toml", "--refrt-strict"]
    assert "1 failed, 1 xfailed" in run_pytest(tmp_path, *options).stdout


def test_without_its_options_the_plugin_adds_nothing_and_imports_nothing(tmp_path):
    check = "assert 'refrt_conformance.pytest_plugin' in sys.modules and not {'refrt', 'numpy'} & set(sys.modules)"
    (tmp_path / "test_light.py").write_text(f"import sys\ndef test_light(): {check}")
    assert " 1 passed in " in run_pytest(tmp_path).stdout
