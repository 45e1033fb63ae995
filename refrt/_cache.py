"""A bounded least-recently-used cache that counts what it does."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from refrt import _forks
from refrt.errors import InvalidInputError

_K = TypeVar("_K", bound=Hashable)
_V = TypeVar("_V")


@dataclass(frozen=True)
class CacheStats:
    """A cache's present size and its lifetime counters."""

    entries: int = 0
    hits: int = 0
    misses: int = 0
    evictions: int = 0

    def __add__(self, other: "CacheStats") -> "CacheStats":
        return CacheStats(
            self.entries + other.entries,
            self.hits + other.hits,
            self.misses + other.misses,
            self.evictions + other.evictions,
        )


class LruCache(Generic[_K, _V]):
    """Safe across threads. Values are built outside the lock, so two threads may both build a missing one."""

    def __init__(self, capacity: int) -> None:
        if not isinstance(capacity, int) or capacity < 1:
            raise InvalidInputError(f"a cache needs room for at least one entry, but its capacity is {capacity!r}.")
        self.capacity = capacity
        self._items: OrderedDict[_K, _V] = OrderedDict()
        self._lock = _forks.lock()
        self._hits = self._misses = self._evictions = 0

    def get(self, key: _K) -> _V | None:
        """The value under `key`, or None. The call counts as a hit or a miss."""
        with self._lock:
            value = self._items.get(key)
            if value is None:
                self._misses += 1
            else:
                self._hits += 1
                self._items.move_to_end(key)
            return value

    def put(self, key: _K, value: _V) -> _V:
        """Store `value` unless another thread came first, and return the one that is kept."""
        with self._lock:
            value = self._items.setdefault(key, value)
            while len(self._items) > self.capacity:
                self._items.popitem(last=False)
                self._evictions += 1
            return value

    def get_or_build(self, key: _K, build: Callable[[], _V]) -> _V:
        """The value under `key`. On a miss, `build` makes it and it is stored."""
        value = self.get(key)
        return self.put(key, build()) if value is None else value

    def values(self) -> list[_V]:
        """The values, from the least to the most recently used."""
        with self._lock:
            return list(self._items.values())

    def clear(self) -> int:
        """Drop every entry, keep the counters, and return how many entries there were."""
        with self._lock:
            count = len(self._items)
            self._items.clear()
            return count

    @property
    def stats(self) -> CacheStats:
        """The number of entries, and the hits, misses and evictions so far."""
        with self._lock:
            return CacheStats(len(self._items), self._hits, self._misses, self._evictions)
