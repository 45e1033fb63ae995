"""Times an engine that is a program. A run is the whole life of one process, with its start and its files."""

import os
import shutil
import subprocess
import tempfile
from typing import Any

from refrt_conformance.environment import describe_ending
from refrt_conformance.stopwatch.runs import Stopwatch, own_peak

_LAST_BYTES = 400


class ProgramStopwatch(Stopwatch):
    """Feeds and outputs are folders, which the caller writes and reads."""

    def load(self, words: list[str], inputs: list[str], scratch: str) -> None:
        """`words` end with the model."""
        self._words, self.workload, self._scratch, self._peak = words, inputs, scratch, 0
        self.run = self._execute

    def _execute(self, inputs: str) -> str:
        outputs = os.path.join(self._scratch, "outputs")
        shutil.rmtree(outputs, ignore_errors=True)  # A run that writes nothing must not pass on an earlier one's files.
        os.mkdir(outputs)
        with tempfile.TemporaryFile() as log:
            process = subprocess.Popen([*self._words, inputs, outputs], stdout=log, stderr=log)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode:
                log.seek(max(log.seek(0, os.SEEK_END) - _LAST_BYTES, 0))
                words = log.read().decode(errors="replace").strip()
                raise ChildProcessError(describe_ending(process.returncode) + (f": {words}" if words else ""))
        self._peak = max(self._peak, usage.ru_maxrss << 10)
        return outputs

    def keep(self, outputs: str) -> str:
        os.rename(outputs, kept := tempfile.mkdtemp(dir=self._scratch))
        return kept

    def finish(self) -> tuple[int | None, Any, Any]:
        # A child's peak starts at its parent's, so one that is no higher says nothing of the program.
        floor = own_peak()
        peak = self._peak if floor is not None and self._peak > floor else None
        return peak, self.first_outputs, self.kept_pass()[0]
