"""Lets engines take turns on one model, round after round. Each round has new processes."""

import contextlib
import itertools
import os
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from refrt.errors import InvalidInputError
from refrt_conformance.bench.engines import Engine
from refrt_conformance.bench.processes import EngineProcess
from refrt_conformance.bench.timing import Outputs, Timing
from refrt_conformance.environment import available_cores

_TURNS = 20
"""An engine's share of a round is cut into this many, so that a change of the machine's speed reaches all alike."""


@dataclass(frozen=True)
class Schedule:
    threads: int
    rounds: int = 5
    seconds: float = 0.5
    """How long each engine runs in a round."""
    passes: int | None = None
    """Or how many passes it makes."""
    warmup: int = 3
    timeout: float = 600.0
    """For a load, a warm-up or a turn."""


class Match:
    """Raises a ProviderError if an engine fails."""

    def __init__(
        self, model: Path, workload: Sequence[Mapping[str, Any]], engines: Sequence[Engine], schedule: Schedule
    ) -> None:
        if not workload or schedule.rounds < 1 or (schedule.passes is not None and schedule.passes < 1):
            raise InvalidInputError("there is nothing to time.\nGive at least one feed, one round and one pass.")
        for engine in engines:
            engine.check_format(model)
        self._model, self._workload, self._engines, self._schedule = model, workload, engines, schedule
        self.timings: list[Timing] = []

    @property
    def rounds(self) -> int:
        return len(self.timings[0].rounds) if self.timings else 0

    def rehearse(self) -> None:
        """Start each engine once, so that no round pays for filling a cache on disk."""
        with self._started():
            pass

    def play_round(self) -> list[list[Outputs]]:
        """Gives each engine's outputs from before and after its timed runs."""
        with self._started() as processes:
            times: list[list[float]] = [[] for _ in processes]
            for number, passes in self._turns():
                times[number] += processes[number].take_turn(self._schedule.seconds / _TURNS, passes)
            endings = [process.finish() for process in processes]
        self.timings = self.timings or [timing for timing, _ in endings]
        for total, own_times, (timing, _) in zip(self.timings, times, endings, strict=True):
            total.rounds.append(own_times)
            if total is not timing:
                total.peaks += timing.peaks
        return [[timing.outputs, last] for timing, last in endings]

    @contextlib.contextmanager
    def _started(self) -> Iterator[list[EngineProcess]]:
        schedule = self._schedule
        with contextlib.ExitStack() as stack:
            processes = [
                stack.enter_context(contextlib.closing(EngineProcess(engine, schedule.threads, schedule.timeout)))
                for engine in self._engines
            ]
            first = self.rounds % len(processes)  # Nobody always has the first pick of memory.
            for process in processes[first:] + processes[:first]:
                process.prepare(self._model, self._workload, schedule.warmup)
            yield processes

    def _turns(self) -> Iterator[tuple[int, int | None]]:
        """Whose turn it is, and its number of passes.

        An order is followed by its reverse, which cancels a steady drift. It is random, so that it cannot fall into
        step with a disturbance.
        """
        count, passes = len(self._engines), self._schedule.passes
        deadline = perf_counter() + self._schedule.seconds * count
        order: list[int] = []
        for sweep in itertools.count():
            order = order[::-1] if sweep % 2 else random.SystemRandom().sample(range(count), count)
            share = None if passes is None else len(range(sweep, passes, _TURNS))
            yield from ((number, share) for number in order)
            if passes is not None and sweep + 1 == min(passes, _TURNS):
                return
            if passes is None and (sweep % 2 or count == 1) and perf_counter() >= deadline:
                return


def measure(
    model: str | os.PathLike[str],
    workload: Sequence[Mapping[str, Any]],
    engines: Sequence[Engine],
    *,
    threads: int | None = None,
    rounds: int = Schedule.rounds,
    seconds: float = Schedule.seconds,
    passes: int | None = None,
    warmup: int = Schedule.warmup,
) -> list[Timing]:
    """Time each engine on passes over `workload`, a list of feeds.

    In each round every engine makes `passes` passes, or else runs for about `seconds`.
    """
    schedule = Schedule(threads or available_cores(), rounds, seconds, passes, warmup)
    match = Match(Path(model), workload, engines, schedule)
    for _ in range(rounds):
        match.play_round()
    return match.timings
