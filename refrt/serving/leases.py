"""The base of caches whose values are slow to build and must be released, but never while somebody uses them."""

import asyncio
import contextlib
import functools
import threading
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Generic, TypeVar, cast

from refrt import _forks
from refrt.errors import ProviderError
from refrt.serving.closing import Closing, Pending, promise
from refrt.serving.slots import require_count

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")

DEFAULT_ENTRIES = 32
DEFAULT_BYTES = 64 << 20
_INTERRUPTED = "the compile that this run waited for was interrupted."


@dataclass(frozen=True)
class CacheMetrics:
    """The state of a cache. Its hits, misses, compilations and evictions count over its whole life."""

    hits: int
    misses: int
    compilations: int
    """Fewer than the misses when several of those wait for one compile. Failed ones count."""
    evictions: int
    entries: int
    resident_bytes: int
    entry_capacity: int
    byte_capacity: int


@dataclass(eq=False)
class _Entry(Generic[_V]):
    size: int = 0
    holders: int = 0
    """Its borrowers, its build while that lasts, and the cache while it is stored."""
    value: _V | None = None
    built: "Future[_V]" = field(default_factory=promise)
    """For those who missed, and wait for the build."""


class LeaseCache(Closing, Generic[_K, _V]):
    """Least recently used goes first. A value is built once however many ask for it at a time."""

    def __init__(self, max_entries: int, max_bytes: int, release: "Callable[[_V], Future[None]]") -> None:
        """`release` must not wait. It gives a future that is done when the value is gone."""
        self._max_entries = require_count("max_entries", max_entries)
        self._max_bytes = require_count("max_bytes", max_bytes, least=0)
        self._release = release
        self._stored: OrderedDict[_K, _Entry[_V]] = OrderedDict()
        self._building: dict[_K, _Entry[_V]] = {}
        self._counts: Counter[str] = Counter()
        self._bytes = 0
        self._unreleased = Pending("cache")
        self._lock = _forks.Exclusive()  # Its tables change together.
        _forks.renewed(self)

    def _after_fork(self) -> None:
        """The borrowers and builds of the parent are gone. Stored values get new entries, which none of them holds."""
        self._building.clear()
        for key, inherited in list(self._stored.items()):
            self._stored[key] = _Entry(inherited.size, holders=1, value=inherited.value)
        self._unreleased.restart(self._stored.values())

    @contextlib.contextmanager
    def _lease(self, key: _K, build: Callable[[], tuple[_V, int]]) -> Iterator[tuple[_V, bool]]:
        """Borrow the value for `key`, and learn whether it was a hit. `build` gives a value and its size."""
        entry, hit, first = self._borrow(key)
        try:
            if first:
                self._build(key, entry, build)
            yield cast(_V, entry.value) if hit else entry.built.result(), hit
        finally:
            self._give_back([entry])

    @contextlib.asynccontextmanager
    async def _lease_async(self, key: _K, build: Callable[[], tuple[_V, int]]) -> AsyncIterator[tuple[_V, bool]]:
        """A build outlives a caller who is cancelled, since others may be waiting for it."""
        entry, hit, first = self._borrow(key)
        try:
            if first:
                threading.Thread(target=self._build, args=(key, entry, build), name="refrt-compile").start()
            yield cast(_V, entry.value) if hit else await asyncio.wrap_future(entry.built), hit
        finally:
            self._give_back([entry])

    def _borrow(self, key: _K) -> tuple[_Entry[_V], bool, bool]:
        """The entry, whether it is stored, and whether this caller must build it."""
        with self._lock:
            self._unreleased.require_open()
            hit = key in self._stored
            first = not hit and key not in self._building
            self._counts["hits" if hit else "misses"] += 1
            if hit:
                self._stored.move_to_end(key)
            elif first:
                self._counts["compilations"] += 1
                self._building[key] = _Entry(holders=1)
                self._unreleased.begin(self._building[key])
            entry = self._stored[key] if hit else self._building[key]
            entry.holders += 1
            return entry, hit, first

    def _build(self, key: _K, entry: _Entry[_V], build: Callable[[], tuple[_V, int]]) -> None:
        try:
            value, entry.size = build()
        except BaseException as error:
            with self._lock:
                self._end_build(key, entry)
            self._unreleased.end(entry)
            interrupted = not isinstance(error, Exception)  # That is meant for this thread, not for those that wait.
            entry.built.set_exception(ProviderError(_INTERRUPTED) if interrupted else error)
            self._give_back([entry])
            if interrupted:
                raise
            return
        evicted = []
        with self._lock:
            if self._end_build(key, entry) and entry.size <= self._max_bytes:
                evicted = self._store(key, entry)
            entry.value = value
            entry.built.set_result(value)
        self._give_back([*evicted, entry])

    def _end_build(self, key: _K, entry: _Entry[_V]) -> bool:
        """Say whether the value is still wanted: `clear` disowns those in flight."""
        wanted = self._building.get(key) is entry
        if wanted:
            del self._building[key]
        return wanted

    def _store(self, key: _K, entry: _Entry[_V]) -> list[_Entry[_V]]:
        entry.holders += 1
        self._stored[key] = entry
        self._bytes += entry.size
        evicted = []
        while len(self._stored) > self._max_entries or self._bytes > self._max_bytes:
            evicted.append(self._stored.popitem(last=False)[1])
            self._bytes -= evicted[-1].size
        self._counts["evictions"] += len(evicted)
        return evicted

    def _give_back(self, entries: list[_Entry[_V]]) -> None:
        with self._lock:
            for entry in entries:
                entry.holders -= 1
            unused = [entry for entry in entries if not entry.holders]
        for entry in unused:
            if entry.value is None:  # Its error's traceback leads back to the entry, and holds the model.
                entry.built = promise()
            else:
                self._release(entry.value).add_done_callback(functools.partial(self._released, entry))

    def _released(self, entry: _Entry[_V], _: object) -> None:
        self._unreleased.end(entry)

    def clear(self) -> int:
        """Remove every entry and return their number. Compiles in flight are not stored, and the counters stay."""
        with self._lock:
            removed = list(self._stored.values())
            self._stored.clear()
            self._building.clear()
            self._bytes = 0
        self._give_back(removed)
        return len(removed)

    async def clear_async(self) -> int:
        """`clear`, for asyncio."""
        return await asyncio.to_thread(self.clear)

    def _shut(self) -> "Future[None]":
        with self._lock:
            drained = self._unreleased.shut()
        self.clear()
        return drained

    def keys(self) -> tuple[_K, ...]:
        """What is stored, the next to be evicted first."""
        with self._lock:
            return tuple(self._stored)

    def metrics(self) -> CacheMetrics:
        """The cache's counters, and how full it is."""
        with self._lock:
            return CacheMetrics(
                hits=self._counts["hits"],
                misses=self._counts["misses"],
                compilations=self._counts["compilations"],
                evictions=self._counts["evictions"],
                entries=len(self._stored),
                resident_bytes=self._bytes,
                entry_capacity=self._max_entries,
                byte_capacity=self._max_bytes,
            )
