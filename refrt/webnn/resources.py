"""The life of contexts, graphs, tensors and programs: each can be closed, and closes what depends on it."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import ClassVar, Self

from refrt import _forks
from refrt.errors import InvalidInputError


class Resource:
    _kind: ClassVar[str]

    def __init__(self, owner: "Resource | None" = None) -> None:
        self._owner = owner
        self._closed = False
        self._dependents: weakref.WeakSet[Resource] = weakref.WeakSet()
        self._lock = _forks.lock()
        if owner is not None:
            with while_open(owner):
                owner._dependents.add(self)

    def _require_open(self) -> None:
        if self._owner is not None:
            self._owner._require_open()
        if self._closed:
            raise InvalidInputError(f"the {self._kind} is closed.\nMake a new one.")

    def _release(self) -> None:
        """Give up what this holds. It may be called again."""

    def close(self) -> None:
        """Release it, and all that was made from it. Any later use is an error, but closing again is not."""
        with self._lock:
            self._closed = True
            dependents = list(self._dependents)
        for dependent in dependents:
            dependent.close()
        self._release()

    def destroy(self) -> None:
        """The spec's name for `close`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def require_open(resource: Resource) -> None:
    resource._require_open()


@contextlib.contextmanager
def while_open(resource: Resource) -> Iterator[None]:
    """Within the block, no other thread can close it."""
    with resource._lock:
        resource._require_open()
        yield
