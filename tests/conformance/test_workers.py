"""Workers that are new interpreters, of an environment with neither refrt nor NumPy."""

import importlib
import os
import subprocess
import time
import venv
from pathlib import Path

import pytest

from refrt.errors import InvalidInputError, RefrtError
from refrt_conformance.worker_loop import scratch_folder
from refrt_conformance.workers import Crashed, TimedOut, Worker
from tests.cli.calling import eventually, state_of


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare environment")
    venv.create(folder, symlinks=True)
    return str(folder / "bin" / "python")


def test_only_this_package_is_lent_to_another_environment(python):
    with Worker(60, threads=3, python=python) as worker:
        assert worker.call(os.getenv, "OMP_NUM_THREADS") == "3"
        assert worker.call(os.getpid) == worker.pid
        assert Path(worker.call(scratch_folder)).is_dir()
        with pytest.raises(RefrtError, match="No module named 'refrt'"):
            worker.call(importlib.import_module, "refrt")


def test_a_crash_and_a_hang_leave_nothing_behind(python):
    with Worker(60, python=python) as worker:
        folder = worker.call(scratch_folder)
        with pytest.raises(Crashed, match="signal 6"):
            worker.call_once(os.abort)
        assert (worker.second_tries, os.path.exists(folder)) == (0, False)
        child = worker.call(subprocess.getoutput, "sleep 100 >/dev/null 2>&1 & echo $!")
        worker.timeout = 0.1
        with pytest.raises(TimedOut):
            worker.call(time.sleep, 100)
        assert not state_of(child)


@pytest.mark.skipif(not os.path.exists("/proc"), reason="processes are watched through /proc")
def test_a_suspended_worker_goes_on_at_its_next_call_and_can_be_closed(python):
    with Worker(60, python=python) as worker:
        pid = worker.call(os.getpid)
        for _ in range(2):
            assert worker.call(os.getpid) == pid
            worker.suspend()
            assert eventually(lambda: state_of(pid) == "T")
    assert not state_of(pid)


def test_an_interpreter_that_does_not_start(tmp_path):
    with pytest.raises(InvalidInputError, match="cannot start"), Worker(60, python=str(tmp_path / "no")) as worker:
        worker.call(os.getpid)
    with pytest.raises(Crashed, match="status 1"), Worker(60, python="false") as worker:
        worker.call(os.getpid)
