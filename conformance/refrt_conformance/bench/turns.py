"""Starts a process for each engine, and lets them take turns while the others are suspended."""

import contextlib
import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from refrt.errors import InvalidInputError, ProviderError, RefrtError, listed, quoted, suggestion
from refrt_conformance import keeper
from refrt_conformance.bench.engines import KINDS, PEERS, Engine
from refrt_conformance.bench.timing import Timing
from refrt_conformance.environment import available_cores, describe_ending


def measure(
    model: str | os.PathLike[str],
    workload: Sequence[Mapping[str, Any]],
    engines: Sequence[Engine],
    *,
    threads: int | None = None,
    rounds: int = 5,
    seconds: float = 0.5,
    passes: int | None = None,
    warmup: int = 3,
) -> list[Timing]:
    """Time each engine on passes over `workload`, a list of feeds.

    In each round every engine has one turn, of `passes` passes or else of about `seconds`.
    """
    if not workload or rounds < 1 or (passes is not None and passes < 1):
        raise InvalidInputError("there is nothing to time.\nGive at least one feed, one round and one pass.")
    for engine in engines:
        _check(engine, model)
    threads = threads or available_cores()
    with contextlib.ExitStack() as stack:
        players = []
        for engine in engines:
            process = stack.enter_context(contextlib.closing(EngineProcess(engine.name, threads)))
            players.append((process, process.call("prepare", engine, os.fspath(model), workload, threads, warmup)))
        for number in range(rounds):
            first = number % len(players)  # Nobody always follows the same engine.
            for process, timing in players[first:] + players[:first]:
                times, timing.peak_memory = process.call("take_turn", seconds, passes)
                timing.rounds.append(times)
    return [timing for _, timing in players]


def _check(engine: Engine, model: str | os.PathLike[str]) -> None:
    from refrt_conformance.backends.base import is_tflite  # Not at the top: the engines' processes import this module.

    kind = KINDS.get(engine.kind)
    if kind is None:
        raise InvalidInputError(
            f"there is no engine {quoted(engine.kind)}.{suggestion(engine.kind, KINDS)}\nThe peers are {listed(PEERS)}."
        )
    form = "TFLite" if is_tflite(Path(model)) else "ONNX"
    if form not in kind.formats:
        able = [name for name in PEERS if form in KINDS[name].formats]
        raise InvalidInputError(f"{engine.kind} does not run {form} models.\nCompare with one of {listed(able)}.")
    if importlib.util.find_spec(kind.module.partition(".")[0]) is None:
        raise ProviderError(f"{engine.kind} is not installed.\nRun `pip install {kind.package}`.")


class EngineProcess:
    """An engine's process. It is suspended between calls, since idle thread pools spin and would slow the others."""

    def __init__(self, name: str, threads: int) -> None:
        self._name = name
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  # It lives until `close`.
        self._connection, theirs = multiprocessing.Pipe()
        pools = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        with theirs:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", "-m", "refrt_conformance.bench.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                env=os.environ | pools | {"REFRT_EXEC": ""},  # Under `refrt exec`, the peer is still the real one.
                pass_fds=[theirs.fileno()],
            )
        self.pid: int | None = None
        """That of the engine, which is a child of the process that we start."""

    def call(self, method: str, *arguments: object) -> Any:
        try:
            self.pid = self.pid or self._connection.recv()
            self._signal("SIGCONT")
            self._connection.send((method, arguments))
            answer = self._connection.recv()
            self._signal("SIGSTOP")
        except (EOFError, OSError) as error:
            raise self._crash() from error
        if isinstance(answer, ProviderError):
            raise ProviderError(f"{self._name} failed: {answer}")
        if isinstance(answer, RefrtError):
            raise answer
        return answer

    def _signal(self, name: str) -> None:
        """To the engine's whole group. Where there is no job control, engines are not suspended."""
        if self.pid and keeper.CAN_KEEP and hasattr(signal, "SIGSTOP") and hasattr(signal, "SIGCONT"):
            os.kill(-self.pid, getattr(signal, name))

    def _crash(self) -> ProviderError:
        status = self._keeper.wait()
        self._log.seek(0)
        said = [f"Its last words: {quoted(line)}" for line in self._log.read().decode(errors="replace").splitlines()]
        problem = f"the process of {self._name} ended unexpectedly: {describe_ending(status)}."
        return ProviderError("\n".join([problem, *said[-1:]]))

    def close(self) -> None:
        self._keeper.terminate()
        self._keeper.communicate()
        self._connection.close()
        self._log.close()
