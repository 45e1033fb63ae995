"""What the programs of one session share: the CPU and its threads, weights, arenas and counters."""

import weakref
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

from refrt import _forks, limits
from refrt._cache import LruCache
from refrt.errors import LimitError
from refrt.providers.context import MemoryBudget
from refrt.providers.jit.codegen import compiler
from refrt.providers.jit.codegen.target import Target
from refrt.providers.jit.commands import aligned_empty
from refrt.providers.jit.packed import PackedWeights
from refrt.providers.jit.runner import default_threads, runner_for
from refrt.providers.protocol import ProviderSettings
from refrt.values.arrays import Array
from refrt.values.dtypes import UINT8


class Arenas:
    """Working memory: one block for each run in flight, kept for later runs."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._idle: list[Array] = []
        self.give_back = self._idle.append
        self._lock = _forks.Exclusive()
        self._reserved = 0
        self._pinned: dict[int, int] = {}
        self.growths = 0
        _forks.renewed(self)

    def _after_fork(self) -> None:
        """The arenas of the runs that were in flight never come back."""
        self._release(self._reserved - sum(arena.size for arena in self._idle) - sum(self._pinned.values()))

    def take_for(self, owner: object, size: int) -> Array:
        """An arena that is the owner's for as long as it lives."""
        arena = self.take(size)
        self._pinned[id(arena)] = arena.size
        weakref.finalize(owner, self._unpin, arena)
        return arena

    def _unpin(self, arena: Array) -> None:
        del self._pinned[id(arena)]
        self.give_back(arena)

    def take(self, size: int) -> Array:
        try:
            arena = self._idle.pop()
        except IndexError:
            return self._allocate(size)
        if arena.size >= size:
            return arena
        # Sizes that creep up, as a cache's do, must not allocate each time.
        roomy = max(size, arena.size * 3 // 2) if self._budget.limit is None else size
        self._release(arena.size)
        del arena
        return self._allocate(roomy)

    def _allocate(self, size: int) -> Array:
        limits.check_tensor_size([size], 1)
        with self._lock:
            self._budget.reserve(size)
            self._reserved += size
        try:
            arena = aligned_empty([size], UINT8)
        except MemoryError as error:
            self._release(size)
            raise LimitError(f"the run needs {size:,} bytes, which the system refuses.\nUse smaller inputs.") from error
        self.growths += 1
        return arena

    def _release(self, size: int) -> None:
        with self._lock:
            self._budget.release(size)
            self._reserved -= size

    def release(self) -> None:
        while self._idle:
            self._release(self._idle.pop().size)


class Machine:
    def __init__(self, target: Target, settings: ProviderSettings) -> None:
        self.target, self.fusions = target, settings.fusions
        self.runner = runner_for(target, settings.threads or default_threads())
        self.weights = PackedWeights()
        self.arenas = Arenas(settings.budget)
        self.launches: LruCache[Hashable, Any] = LruCache(settings.kernel_cache_size)
        self._linked: dict[compiler.Routine, tuple[str, int]] = {}
        self.fallbacks = 0
        self.fallback_reasons: deque[str] = deque(maxlen=8)

    @property
    def routines(self) -> int:
        """How many different routines its programs have needed."""
        return len(self._linked)

    def link(self, routines: Sequence[compiler.Routine]) -> dict[compiler.Routine, tuple[str, int]]:
        new = [routine for routine in routines if routine not in self._linked]
        self._linked |= compiler.link_all(new, self.target, self.runner.threads)
        return {routine: self._linked[routine] for routine in routines}

    def close(self) -> None:
        self.launches.clear()
        self.weights = PackedWeights()
        self.arenas.release()

    def note_fallback(self, reason: str) -> None:
        self.fallbacks += 1
        self.fallback_reasons.append(reason)
