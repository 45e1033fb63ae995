"""Signals reach whom they are meant for, and no process outlives the command that started it."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from refrt._samples import digits
from tests.cli.calling import REFRT, call, eventually, state_of
from tests.conformance import fakes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="processes are watched through /proc")

# It names each signal that it gets, and ends with the status 7 on SIGTERM.
LISTENER = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
print(os.getpid(), flush=True)
while (number := signal.sigwait(signal.valid_signals())) != signal.SIGTERM:
    print(int(number), flush=True)
raise SystemExit(7)
"""
# It starts a child, and a daemon that is no longer its descendant.
BACKEND = """
import os, subprocess
from pathlib import Path

def prepare(model, device):
    child = subprocess.Popen(["sleep", "100"])
    daemon = subprocess.check_output("sleep 100 >/dev/null & echo $!", shell=True, start_new_session=True, text=True)
    Path("draft").write_text(f"{{os.getpid()}} {{child.pid}} {{daemon}}")
    os.rename("draft", "pids")
    {}
"""
HANG = "sum(range(10**15))  # It holds the GIL."
CONFORMANCE = ["conformance", "-b", "mine:", "--cases", "cases", "-j", "1"]


@contextlib.contextmanager
def launched(*arguments):
    with subprocess.Popen([*REFRT, *arguments], stdout=subprocess.PIPE, process_group=0) as process:
        try:
            yield process
        finally:
            process.kill()


def test_exec_passes_each_signal_on_once():
    with launched("exec", "--", sys.executable, "-c", LISTENER) as process:
        process.stdout.readline()
        for name in ("INT", "HUP", "QUIT", "USR1", "USR2", "ALRM", "PIPE", "WINCH", "ABRT", "RTMIN"):
            number = getattr(signal, f"SIG{name}")
            for send in (os.kill, os.killpg):  # A terminal sends to the group.
                send(process.pid, number)
                assert int(process.stdout.readline()) == number
                os.kill(process.pid, signal.SIGRTMAX)  # A repetition would come before this one.
                assert int(process.stdout.readline()) == signal.SIGRTMAX
        process.terminate()
        assert (process.wait(), process.stdout.read()) == (7, b"")


def test_exec_stops_with_its_program_and_leaves_no_orphan_when_killed():
    with launched("exec", "--", "sh", "-c", "echo $$; exec sleep 100") as process:
        program = int(process.stdout.readline())
        process.send_signal(signal.SIGTSTP)
        assert eventually(lambda: state_of(program) == state_of(process.pid) == "T")
        process.send_signal(signal.SIGCONT)
        assert eventually(lambda: "T" not in (state_of(program), state_of(process.pid)))
    assert eventually(lambda: not state_of(program))


def test_a_signal_that_nohup_ignores_stays_ignored():
    done = subprocess.run(["nohup", *REFRT, "exec", "--", "sh", "-c", "kill -HUP $$; exit 7"], capture_output=True)
    assert done.returncode == 7


def test_exec_removes_the_drafts_of_a_killed_recording():
    program = f"""
import os, onnxruntime
os.rename = lambda *paths: os.kill(os.getpid(), 9)
onnxruntime.InferenceSession({str(digits.MODEL)!r})"""
    assert call("exec", "--record", "cases", "--", sys.executable, "-c", program).status == 128 + 9
    assert os.listdir("cases") == []


@pytest.mark.parametrize("has_metadata", [True, False])
def test_exec_says_which_package_is_too_old(has_metadata):
    Path("old/numpy").mkdir(parents=True)
    Path("old/numpy/__init__.py").write_text('__version__ = "1.21.6"')
    if has_metadata:
        Path("old/numpy-1.21.6.dist-info").mkdir()
        Path("old/numpy-1.21.6.dist-info/METADATA").write_text("Name: numpy\nVersion: 1.21.6\n")
    result = call("exec", "--", sys.executable, "-c", "import sys; sys.path.insert(0, 'old'); import onnxruntime")
    assert (result.status, "numpy 1.21.6 is too old, since refrt needs 2." in result.err) == (1, True), result.err


def survivors():
    return [pid for pid in Path("pids").read_text().split() if state_of(pid)]


def write_backend(ending):
    fakes.write_unary_cases(Path("cases"), Abs=abs)
    Path("mine.py").write_text(BACKEND.format(ending))


@pytest.mark.parametrize(("ending", "result"), [(HANG, "timeout"), ("os.abort()", "crash"), ("1 / 0", "error")])
def test_what_a_backend_started_ends_with_it(ending, result):
    write_backend(ending)
    done = call(*CONFORMANCE, "--timeout", 2 if result == "timeout" else 100, "--junit", "-")
    assert (done.status, result in done.out, survivors()) == (1, True, [])


def test_what_a_backend_started_ends_with_a_killed_command():
    write_backend(HANG)
    with launched(*CONFORMANCE) as process:
        assert eventually(Path("pids").exists)
        os.killpg(process.pid, signal.SIGKILL)
    assert eventually(lambda: not survivors())


def test_commands_work_without_the_calls_that_only_posix_has():
    fakes.write_unary_cases(Path("cases"), Abs=abs)
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("""
import os, signal, subprocess, sys
for name in "fork register_at_fork killpg setsid setpgid getpgid getpgrp tcgetpgrp sched_getaffinity O_TMPFILE".split():
    delattr(os, name)
for name in "SIGHUP SIGQUIT SIGUSR1 SIGUSR2 SIGSTOP SIGCONT SIGTSTP SIGCHLD SIGALRM pthread_sigmask".split():
    delattr(signal, name)
sys.modules["fcntl"] = sys.modules["resource"] = None
""")
    for line in (
        "conformance -b refrt:reference --cases cases -j 1 --expect known.toml --update",
        "bench cases/abs/model.onnx -p reference --rounds 1 --runs 1",
        "exec -- true",
    ):
        done = subprocess.run([*REFRT, *line.split()], env=os.environ | {"PYTHONPATH": "site"}, capture_output=True)
        assert done.returncode == 0, done.stderr
