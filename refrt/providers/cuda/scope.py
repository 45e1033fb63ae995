"""How a step sends host values along and launches a region: at once, or into a recording of its whole partition."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from refrt.compiler.traces import Launch
from refrt.providers.context import RunContext
from refrt.providers.cuda import device
from refrt.providers.cuda.gpu import Ready
from refrt.providers.cuda.machine import Arena, Machine
from refrt.providers.cuda.schedule import Frame
from refrt.providers.protocol import NotCapturableError
from refrt.values.arrays import Array


class Scope:
    """That of one ordinary run."""

    def __init__(self, machine: Machine, context: RunContext) -> None:
        self.machine, self.context = machine, context

    def upload(self, array: Array) -> Any:
        return device.upload(array)

    def launch(self, launch: Launch, addresses: Sequence[int]) -> bool:
        """False if a kernel has met what it does not handle."""
        return self.machine.run(launch, addresses, self.context)

    def falling_back(self, reason: str) -> None:
        self.machine.fallbacks += 1
        self.machine.fallback_reasons.append(reason)


@dataclass
class _RecordedRegion:
    arena: Arena
    frame: Frame
    launches: Sequence[Ready]


class RecordingScope(Scope):
    """That of one recording. A capture may neither upload nor compile, so it repeats what a rehearsal has prepared."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine, RunContext())
        self._uploads: list[Any] = []
        self._regions: list[_RecordedRegion] = []
        self._is_rehearsal = True
        self.statuses: list[Any] = []
        """The words that the host must read after a replay."""

    def end_rehearsal(self) -> None:
        self._is_rehearsal = False
        self._next_upload, self._next_region = iter(self._uploads).__next__, iter(self._regions).__next__

    def upload(self, array: Array) -> Any:
        if not self._is_rehearsal:
            return self._next_upload()
        self._uploads.append(device.upload(array))
        return self._uploads[-1]

    def launch(self, launch: Launch, addresses: Sequence[int]) -> bool:
        """Each region gets an arena of its own, where its table stays from replay to replay."""
        if self._is_rehearsal:
            arena = Arena(launch.arena_size, self.machine.budget)
            frame = self.machine.frame(launch, addresses, arena)
            region = _RecordedRegion(arena, frame, self.machine.resolved(frame, arena))
            self._regions.append(region)
            self.statuses += [arena.status] * frame.schedule.checks
        else:
            region = self._next_region()
            region.frame = self.machine.frame(launch, addresses, region.arena)
        self.machine.gpu.issue(region.launches, region.frame)
        return True

    def falling_back(self, reason: str) -> None:
        raise NotCapturableError(f"these inputs run on the CPU's reference kernels: {reason}")

    def send_tables(self) -> None:
        for region in self._regions:
            region.arena.send(region.frame)
