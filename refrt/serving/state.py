"""One caller's state of a stateful model, and the order of the runs on it."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future
from typing import TypeAlias, TypeVar

from refrt import _forks
from refrt.errors import InvalidInputError
from refrt.serving.closing import promise
from refrt.values.arrays import Value

_T = TypeVar("_T")
StateValues: TypeAlias = Mapping[str, Value]


class ModelState:
    """One caller's memory of a stateful model. Pass it to each of that caller's runs; they then happen in order."""

    def __init__(self) -> None:
        self._advancing = _forks.lock()
        self._turns: deque[Future[None]] = deque()
        """One for each task that has begun a run. The first is running, and the others wait for their future."""
        self._turns_lock = _forks.lock()
        self.reset()
        _forks.renewed(self)

    def _after_fork(self) -> None:
        self._turns = deque()

    def reset(self) -> None:
        """Start again from the model's first state. A run in progress leaves no trace."""
        self._current: tuple[object, StateValues] = (None, {})
        """The model that it belongs to, once it has run, and the values."""


def advance(state: ModelState, model: object, step: Callable[[StateValues], tuple[_T, StateValues]]) -> _T:
    """Take one `step` from the state's values to the next ones, which are kept only if it succeeds."""
    with state._advancing:  # A runner's queue orders its own calls; this is for a state that two runners share.
        owner, values = before = state._current
        if owner not in (None, model):
            raise InvalidInputError("the state belongs to another model.\nUse one state a model, or reset it.")
        result, following = step(values)
        if state._current is before:
            state._current = (model, following)
    return result


def checked_state(state: ModelState | None) -> ModelState | None:
    if not isinstance(state, ModelState | None):
        raise InvalidInputError(f"state is a refrt.serving.ModelState, not {type(state).__name__}.")
    return state


@contextlib.asynccontextmanager
async def in_turn(state: ModelState | None) -> AsyncIterator[None]:
    """Keeps tasks on one state in the order of their start, which hashing, compiling and retrying would upset."""
    if (state := checked_state(state)) is None:
        yield
        return
    own: Future[None] = promise()
    with state._turns_lock:
        turns = state._turns
        waits = bool(turns)
        turns.append(own)
    try:
        if waits:
            await asyncio.wrap_future(own)
        yield
    finally:
        with state._turns_lock:
            was_first = turns[0] is own
            turns.remove(own)
            if was_first and turns:
                turns[0].set_result(None)
