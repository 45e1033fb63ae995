"""A bounded cache of runners, keyed by a model's digest, its device and its pool size."""

import functools
import re
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias

from refrt.errors import InvalidInputError, quoted
from refrt.serving.artifact import Bytes, ModelArtifact, as_artifact, as_artifact_async
from refrt.serving.closing import shut
from refrt.serving.leases import DEFAULT_BYTES, DEFAULT_ENTRIES, LeaseCache
from refrt.serving.runner import Feeds, Names, Results, Runner, runner_for
from refrt.serving.slots import require_count
from refrt.serving.state import ModelState, in_turn
from refrt.session.builder import load
from refrt.session.cancellation import CancellationToken
from refrt.session.devices import DevicePreference
from refrt.session.options import Options
from refrt.session.session import InferenceSession


@dataclass(frozen=True, init=False)
class RunnerKey:
    """What identifies a runner in a cache. Equal keys have equal strings, and no others do."""

    digest: str
    device: str
    pool_size: int

    def __init__(self, digest: str, device: DevicePreference | str = "auto", pool_size: int = 1) -> None:
        if not isinstance(digest, str) or not re.fullmatch("[0-9a-f]{64}", digest):
            raise InvalidInputError(f"{quoted(digest)} is no SHA-256 digest.\nUse an artifact's `digest`.")
        object.__setattr__(self, "digest", digest)
        object.__setattr__(self, "device", str(DevicePreference.parse(device)))
        object.__setattr__(self, "pool_size", require_count("pool_size", pool_size))

    def __str__(self) -> str:
        return f"runner-v1;sha256={self.digest};device={self.device};pool={self.pool_size}"


Compiler: TypeAlias = Callable[[ModelArtifact, RunnerKey], InferenceSession]
"""Makes a new session for `key.device`. The cache closes it."""


class RunnerCache(LeaseCache[RunnerKey, Runner]):
    """Holds at most `max_entries` runners, whose models' files add up to at most `max_bytes`.

    A larger model is compiled for its run and then released. A runner that leaves the cache serves its runs to the end.
    """

    def __init__(
        self,
        max_entries: int = DEFAULT_ENTRIES,
        max_bytes: int = DEFAULT_BYTES,
        *,
        compiler: Compiler | None = None,
        **options: Any,
    ) -> None:
        """Models are compiled by `refrt.load` with `options`, or else by `compiler`."""
        if "device" in options:
            raise InvalidInputError("the device is part of each key.\nPass it to the cache's run().")
        if compiler is not None and options:
            raise InvalidInputError("a compiler chooses its own options.\nGive either a compiler or options.")
        Options.of(options)
        _check_compiler(compiler)
        self._compiler: Compiler = compiler or (lambda artifact, key: load(artifact.data, device=key.device, **options))
        super().__init__(max_entries, max_bytes, shut)

    def run(
        self,
        model: ModelArtifact | Bytes,
        feeds: Feeds = None,
        outputs: Names = None,
        *,
        device: DevicePreference | str = "auto",
        pool_size: int = 1,
        state: ModelState | None = None,
        compiler: Compiler | None = None,
        cancel: CancellationToken | None = None,
    ) -> Results:
        """Run a model, compiled first on a miss. Bytes are hashed on every call, and an artifact only once."""
        with self._lease(*self._request(as_artifact(model), device, pool_size, compiler)) as (runner, _):
            return runner.run(feeds, outputs, state=state, cancel=cancel)

    async def run_async(
        self,
        model: ModelArtifact | Bytes,
        feeds: Feeds = None,
        outputs: Names = None,
        *,
        device: DevicePreference | str = "auto",
        pool_size: int = 1,
        state: ModelState | None = None,
        compiler: Compiler | None = None,
    ) -> Results:
        """`run`, for asyncio. Cancelling the task cancels the run."""
        async with in_turn(state):
            artifact = await as_artifact_async(model)
            return await run_in_turn(self, artifact, feeds, outputs, device, pool_size, state, compiler)

    def _runner_async(self, *request: Any) -> AbstractAsyncContextManager[tuple[Runner, bool]]:
        return self._lease_async(*self._request(*request))

    def _request(
        self, artifact: ModelArtifact, device: DevicePreference | str, pool_size: int, compiler: Compiler | None
    ) -> tuple[RunnerKey, Callable[[], tuple[Runner, int]]]:
        _check_compiler(compiler)
        key = RunnerKey(artifact.digest, device, pool_size)
        return key, functools.partial(_compile, compiler or self._compiler, artifact, key)


async def run_in_turn(
    cache: RunnerCache,
    artifact: ModelArtifact,
    feeds: Feeds,
    outputs: Names,
    device: DevicePreference | str,
    pool_size: int,
    state: ModelState | None,
    compiler: Compiler | None = None,
) -> Results:
    """For a caller whose turn on `state` has come. A runtime keeps that turn through its retry."""
    async with cache._runner_async(artifact, device, pool_size, compiler) as (runner, _):
        return await runner.run_async(feeds, outputs, state=state)


def _check_compiler(compiler: object) -> None:
    if not (compiler is None or callable(compiler)):
        raise InvalidInputError(f"compiler is a function of an artifact and a key, not {type(compiler).__name__}.")


def _compile(compiler: Compiler, artifact: ModelArtifact, key: RunnerKey) -> tuple[Runner, int]:
    session = compiler(artifact, key)
    if not isinstance(session, InferenceSession):
        raise InvalidInputError(f"the compiler gave {type(session).__name__}.\nReturn a session from refrt.load.")
    return runner_for(artifact, session, key.pool_size), artifact.size
