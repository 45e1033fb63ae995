"""One compiled model behind a pool of execution slots."""

import asyncio
import functools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeAlias

from refrt.errors import InvalidInputError, listed
from refrt.model.source import ModelLike
from refrt.serving.artifact import Bytes, ModelArtifact, as_artifact
from refrt.serving.closing import Closing
from refrt.serving.slots import Slots, require_count
from refrt.serving.state import ModelState, StateValues, advance, checked_state
from refrt.session.builder import load
from refrt.session.cancellation import CancellationToken, make_check
from refrt.session.meta import IoMeta
from refrt.session.session import InferenceSession, runner_of

Feeds: TypeAlias = Mapping[str, Any] | None
Names: TypeAlias = Sequence[str] | None
Results: TypeAlias = dict[str, Any]


class Runner(Closing):
    """Runs at most `pool_size` calls at a time, on one copy of the weights. Further calls wait in order of arrival."""

    def __init__(self, model: ModelArtifact | ModelLike | InferenceSession, pool_size: int = 1, **options: Any) -> None:
        """`options` are those of `refrt.load`. A session that is passed as the model closes with the runner."""
        require_count("pool_size", pool_size)
        self._identity: object = object()
        """What a `ModelState` knows its model by: the digest, where there is one."""
        if isinstance(model, ModelArtifact | Bytes):
            artifact = as_artifact(model)
            self._identity, model = artifact.digest, artifact.data
        if isinstance(model, InferenceSession) and options:
            raise InvalidInputError(
                f"a session is already compiled, so {listed(options)} cannot apply.\nPass the model."
            )
        self._session = model if isinstance(model, InferenceSession) else load(model, **options)
        self._slots = Slots(pool_size, self._session.close)

    @classmethod
    async def create_async(
        cls, model: ModelArtifact | ModelLike | InferenceSession, pool_size: int = 1, **options: Any
    ) -> "Runner":
        """Make a runner on another thread, so that loading does not block the event loop."""
        return await asyncio.to_thread(cls, model, pool_size, **options)

    @property
    def inputs(self) -> tuple[IoMeta, ...]:
        """The inputs that must be fed, in graph order."""
        return self._session.inputs

    @property
    def outputs(self) -> tuple[IoMeta, ...]:
        """The outputs, in graph order."""
        return self._session.outputs

    @property
    def stateful(self) -> bool:
        """Whether the model carries state from run to run, which a `ModelState` then holds."""
        return bool(runner_of(self._session).carried)

    @property
    def pool_size(self) -> int:
        """The number of slots: how many runs may compute at a time."""
        return self._slots.size

    @property
    def active(self) -> int:
        """The runs that hold a slot."""
        return len(self._slots.holding)

    @property
    def queued(self) -> int:
        """The runs that wait for a slot."""
        return len(self._slots.waiting)

    @property
    def peak_concurrency(self) -> int:
        """The most runs that ever held a slot at once."""
        return self._slots.peak

    @property
    def closed(self) -> bool:
        """Whether it has stopped taking runs."""
        return self._slots.closed

    def run(
        self,
        feeds: Feeds = None,
        outputs: Names = None,
        *,
        state: ModelState | None = None,
        cancel: CancellationToken | None = None,
    ) -> Results:
        """As a session's `run`. Without `state`, a stateful model starts from its first state on every call."""
        state = self._carried(state)
        work = functools.partial(self._execute, feeds, outputs, state, cancel)
        return self._slots.run(work, state, make_check(None, cancel))

    async def run_async(
        self, feeds: Feeds = None, outputs: Names = None, *, state: ModelState | None = None
    ) -> Results:
        """Cancelling the task takes the run out of the queue, or stops it before its next kernel."""
        state, cancel = self._carried(state), CancellationToken()
        work = functools.partial(self._execute, feeds, outputs, state, cancel)
        return await self._slots.run_async(work, cancel.cancel, state)

    def _carried(self, state: ModelState | None) -> ModelState | None:
        return state if checked_state(state) and self.stateful else None

    def _execute(
        self, feeds: Feeds, outputs: Names, state: ModelState | None, cancel: CancellationToken | None
    ) -> Results:
        if not self.stateful:
            return self._session.run(feeds, outputs, cancel=cancel)
        runner = runner_of(self._session)
        request = runner.request(feeds, outputs, check=make_check(None, cancel))
        if state is None:
            return runner.advance(request, {})[0]

        def step(values: StateValues) -> tuple[Results, StateValues]:
            results, following = runner.advance(request, values)
            if request.check:  # A caller who gave up during the last kernel gets no result.
                request.check()
            return results, following

        return advance(state, self._identity, step)

    def close(self) -> None:
        """Refuse new runs, wait for the accepted ones, and release the model. It may be called again."""
        self._shut().result()  # Even within an event loop, which no slot waits for.

    def _shut(self) -> "Future[None]":
        return self._slots.shut()


def runner_for(artifact: ModelArtifact, session: InferenceSession, pool_size: int) -> Runner:
    """A runner that states know by the artifact's digest, so that they outlive an eviction and move between devices."""
    runner = Runner(session, pool_size)
    runner._identity = artifact.digest
    return runner
