"""Measures short scripts from outside: the time from start to exit, and the memory. It needs Linux."""

import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from workloads import Workload

from refrt_conformance.bench import Engine

SCRIPT = Path(__file__).with_name("short_script.py")


class Cost(NamedTuple):
    seconds: float
    memory: int
    """In bytes: the peak or, for a script that forks, what its worker does not share."""


class Scripts:
    """They have a disk cache of their own in `scratch`. Bytecode is kept there too, as an installed package has it."""

    def __init__(self, scratch: Path) -> None:
        self._job, self._cache = scratch / "job.pickle", scratch / "cache"
        folders = {"REFRT_CACHE_DIR": str(self._cache), "PYTHONPYCACHEPREFIX": str(scratch / "bytecode")}
        self._environment = os.environ | folders | {"PYTHONDONTWRITEBYTECODE": "", "ORT_DISABLE_TELEMETRY": "1"}

    def empty_cache(self) -> None:
        shutil.rmtree(self._cache, ignore_errors=True)

    def run(self, engine: Engine, workload: Workload, threads: int, runs: int = 1, forks: bool = False) -> Cost:
        job = {"engine": engine.kind, "model": str(workload.path), "feeds": workload.feeds, "options": engine.options}
        self._job.write_bytes(pickle.dumps(job | {"threads": threads, "runs": runs, "forks": forks}))
        seconds, printed = self.python(SCRIPT, self._job)
        return Cost(seconds, int(printed) << 10)

    def python(self, *arguments: object) -> tuple[float, bytes]:
        """The time of a Python process, and what it printed."""
        started = time.perf_counter()
        printed = subprocess.check_output([sys.executable, *map(str, arguments)], env=self._environment)
        return time.perf_counter() - started, printed
