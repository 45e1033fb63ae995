"""The process that holds one engine. It does what comes over its connection, and ends when that closes."""

import contextlib
import gc
import os
import re
import sys
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter
from typing import Any

from refrt.errors import ProviderError, RefrtError
from refrt_conformance import keeper
from refrt_conformance.bench.engines import KINDS, Engine
from refrt_conformance.bench.timing import Timing

_MAX_PASSES = 20_000


class _Bench:
    def prepare(
        self, engine: Engine, model: str, workload: Sequence[Mapping[str, Any]], threads: int, warmup: int
    ) -> Timing:
        """Load, warm up on the first feeds, and make one pass whose outputs are kept."""
        kind = KINDS[engine.kind]
        version = kind.start()
        started = perf_counter()
        self._run, self._workload = kind.load(model, threads, **engine.options), workload
        loaded = perf_counter()
        self._run(workload[0])
        first_run = perf_counter() - loaded
        for _ in range(warmup):
            self._run(workload[0])
        begun = perf_counter()
        outputs = [self._run(feeds) for feeds in workload]
        first_pass = perf_counter() - begun
        gc.collect()
        gc.freeze()  # What loading left behind is not the runs' to collect.
        return Timing(engine.name, version, loaded - started, first_run, first_pass, outputs)

    def take_turn(self, seconds: float, passes: int | None) -> tuple[list[float], int | None]:
        """The times of `passes` passes, or of as many as fit in `seconds`, and the peak of memory so far."""
        run, workload = self._run, self._workload
        run(workload[0])  # The other engines have had the processor's caches.
        times: list[float] = []
        deadline = perf_counter() + seconds
        for _ in range(passes or _MAX_PASSES):
            started = perf_counter()
            for feeds in workload:
                run(feeds)
            ended = perf_counter()
            times.append(ended - started)
            if passes is None and ended >= deadline:
                break
        return times, _peak_memory()


def _peak_memory() -> int | None:
    """`getrusage` would not do: its peak survives `exec`, so it includes the parent's."""
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) << 10
    return None


def _serve(connection: Connection) -> None:
    bench = _Bench()
    with contextlib.suppress(EOFError, ConnectionError):
        connection.send(os.getpid())
        while True:
            method, arguments = connection.recv()
            try:
                answer = getattr(bench, method)(*arguments)
            except RefrtError as error:
                answer = error
            except Exception as error:  # Each peer has kinds of its own, which the parent must not import.
                answer = ProviderError(f"{type(error).__name__}: {' '.join(str(error).split())[:400]}")
            connection.send(answer)


if __name__ == "__main__":
    keeper.go_on_under_a_keeper(lambda: os.read(0, 1))  # Nothing comes but the end.
    _serve(Connection(int(sys.argv[1])))
