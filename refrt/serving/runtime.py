"""Runs any model's bytes on a preferred device, and optionally again on the CPU when that fails."""

import asyncio
import contextlib
import enum
import logging
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from refrt import _forks
from refrt.errors import InvalidInputError, InvalidModelError, listed, quoted
from refrt.serving.artifact import Bytes, ModelArtifact, as_artifact, as_artifact_async
from refrt.serving.cache import Compiler, RunnerCache, run_in_turn
from refrt.serving.closing import Closing, Pending, after, shut
from refrt.serving.leases import DEFAULT_BYTES, DEFAULT_ENTRIES, CacheMetrics
from refrt.serving.runner import Feeds, Names, Results
from refrt.serving.slots import require_count
from refrt.serving.state import ModelState, in_turn
from refrt.session.cancellation import CancellationToken, RunCancelledError
from refrt.session.devices import DevicePreference

_log = logging.getLogger("refrt.serving")
_DEVICE_OPTIONS = ("providers", "strict")
_NEVER_RETRIED = (InvalidInputError, InvalidModelError, RunCancelledError)


class Fallback(enum.StrEnum):
    """What a `Runtime` does when its preferred device fails."""

    DISABLED = "disabled"
    """The error reaches the caller."""
    CPU = "cpu"
    """The run is tried again on the CPU."""


@dataclass(frozen=True)
class RuntimeMetrics:
    """The state of a runtime's two caches: that of its preferred device, and that of the CPU."""

    cache: CacheMetrics
    cpu_cache: CacheMetrics
    cpu_fallbacks: int
    """Runs that were retried on the CPU, whatever came of that."""


class Runtime(Closing):
    """Runs any model on a preferred device, and can fall back to the CPU. It keeps a `RunnerCache` for each."""

    first_error: Exception | None = None
    """The failure of the preferred device that caused the first fallback."""
    last_error: Exception | None = None
    """The failure that caused the latest fallback."""

    def __init__(
        self,
        device: DevicePreference | str = "auto",
        pool_size: int = 1,
        *,
        fallback: Fallback | str = Fallback.DISABLED,
        max_entries: int = DEFAULT_ENTRIES,
        max_bytes: int = DEFAULT_BYTES,
        cpu_max_entries: int = DEFAULT_ENTRIES,
        cpu_max_bytes: int = DEFAULT_BYTES,
        compiler: Compiler | None = None,
        **options: Any,
    ) -> None:
        """`options` are those of `refrt.load`; the CPU's cache takes all but `providers` and `strict`.

        A `compiler` serves both caches, and finds the device in its key.
        """
        if fallback not in tuple(Fallback):
            raise InvalidInputError(f"fallback is {quoted(fallback)}, but must be one of {listed(Fallback)}.")
        self._device = DevicePreference.parse(device)
        self._pool_size = require_count("pool_size", pool_size)
        self._fallback = Fallback(fallback)
        portable = {name: value for name, value in options.items() if name not in _DEVICE_OPTIONS}
        self._cache = RunnerCache(max_entries, max_bytes, compiler=compiler, **options)
        self._cpu_cache = RunnerCache(cpu_max_entries, cpu_max_bytes, compiler=compiler, **portable)
        self._fallbacks = 0
        self._running = Pending("runtime")
        self._lock = _forks.lock()
        _forks.renewed(self)

    def _after_fork(self) -> None:
        self._running.restart(())

    @property
    def device(self) -> str:
        """The preferred device, such as "auto" or "gpu:0"."""
        return str(self._device)

    @property
    def pool_size(self) -> int:
        """How many runs of one model may compute at a time."""
        return self._pool_size

    @property
    def fallback(self) -> Fallback:
        """What happens when the preferred device fails."""
        return self._fallback

    def run(
        self,
        model: ModelArtifact | Bytes,
        feeds: Feeds = None,
        outputs: Names = None,
        *,
        state: ModelState | None = None,
        cancel: CancellationToken | None = None,
    ) -> Results:
        """Run a model on the preferred device or, if that fails and `fallback` allows it, on the CPU."""
        with self._accepted():
            arguments, size = (as_artifact(model), feeds, outputs), self._pool_size
            try:
                return self._cache.run(*arguments, device=self._device, pool_size=size, state=state, cancel=cancel)
            except Exception as error:
                if not self._retries(error):
                    raise
                with self._retrying(error):
                    return self._cpu_cache.run(*arguments, device="cpu", pool_size=size, state=state, cancel=cancel)

    async def run_async(
        self,
        model: ModelArtifact | Bytes,
        feeds: Feeds = None,
        outputs: Names = None,
        *,
        state: ModelState | None = None,
    ) -> Results:
        """`run`, for asyncio. Cancelling the task cancels the run."""
        with self._accepted():
            async with in_turn(state):
                arguments, size = (await as_artifact_async(model), feeds, outputs), self._pool_size
                try:
                    return await run_in_turn(self._cache, *arguments, self._device, size, state)
                except Exception as error:
                    if not self._retries(error):
                        raise
                    with self._retrying(error):
                        return await run_in_turn(self._cpu_cache, *arguments, "cpu", size, state)

    @contextlib.contextmanager
    def _accepted(self) -> Iterator[None]:
        """Keeps both caches open for a run, which may yet need the second."""
        self._running.begin(run := object())
        try:
            yield
        finally:
            self._running.end(run)

    def _retries(self, error: Exception) -> bool:
        """Whether the CPU may do better."""
        return self._fallback is Fallback.CPU and not isinstance(error, _NEVER_RETRIED)

    @contextlib.contextmanager
    def _retrying(self, error: Exception) -> Iterator[None]:
        """Keep `error` in sight, whatever comes of the retry."""
        with self._lock:
            self._fallbacks += 1
            self.first_error, self.last_error = self.first_error or error, error
        level = logging.WARNING if self.first_error is error else logging.DEBUG
        _log.log(level, "device %s failed, so the CPU takes the run: %s", self.device, error)
        _drop_tracebacks(error)
        try:
            yield
        except Exception as second:
            second.add_note(f"This was the retry on the CPU. Device {self.device} had failed first: {error}")
            raise

    def metrics(self) -> RuntimeMetrics:
        """The counters of both caches, and the number of fallbacks."""
        return RuntimeMetrics(self._cache.metrics(), self._cpu_cache.metrics(), self._fallbacks)

    def clear(self) -> int:
        """Clear both caches, and return how many runners they held."""
        return self._cache.clear() + self._cpu_cache.clear()

    async def clear_async(self) -> int:
        """`clear`, for asyncio."""
        return await asyncio.to_thread(self.clear)

    def _shut(self) -> "Future[None]":
        return after(self._running.shut(), lambda: after(shut(self._cache), lambda: shut(self._cpu_cache)))


def _drop_tracebacks(error: BaseException | None) -> None:
    """They become notes, since their frames would keep the model and the feeds for as long as the error is kept."""
    while error is not None and error.__traceback__ is not None:
        error.add_note("It was raised at:\n" + "".join(traceback.format_tb(error.__traceback__)).rstrip())
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
