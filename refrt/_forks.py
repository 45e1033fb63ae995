"""Keeps refrt usable in a forked child, wherever the parent's other threads were at that moment.

Those threads do not exist in the child, so nothing there may wait for them:

- A `lock` that one of them held is free in the child.
- An object that keeps account of their work asks to be `renewed`.
- What cannot be mended afterwards, such as an import or a call into LLVM or BLAS, is done `without_forks`.

Work that each child would repeat, in memory of its own, is done once for all if its owner asks to be `readied`.
"""

import concurrent.futures.thread  # noqa: F401 (its hooks, and logging's, must take their locks after our wait)
import contextlib
import functools
import gc
import importlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Protocol, TypeVar

_T_co = TypeVar("_T_co", covariant=True)

_POLL_SECONDS = 0.001
_PATIENCE_SECONDS = 5


class Renewable(Protocol):
    def _after_fork(self) -> None:
        """Forget the work of the parent's other threads."""


class Readiable(Protocol):
    def _before_fork(self) -> None:
        """Make what the children can share."""


_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_renewables: weakref.WeakValueDictionary[int, Renewable] = weakref.WeakValueDictionary()
_unready: weakref.WeakValueDictionary[int, Readiable] = weakref.WeakValueDictionary()
_busy: list[int] = []  # A thread's id for each block that it is in. Appending and removing are atomic.
_forking: list[int] = []


def lock() -> threading.RLock:
    """A reentrant lock. What it guards must be usable, or be `renewed`, if its holder vanishes at any line."""
    made = threading.RLock()
    _locks.add(made)
    return made


def renewed(owner: Renewable) -> None:
    """Have `owner._after_fork()` called in each child."""
    _renewables[id(owner)] = owner


def readied(owner: Readiable) -> None:
    """Have `owner._before_fork()` called once, before the next fork."""
    _unready[id(owner)] = owner


class _WithoutForks:
    """A block whose end a fork waits for. Any number of threads may be in such blocks, and they may nest."""

    def __enter__(self) -> None:
        thread = threading.get_ident()
        _busy.append(thread)
        if _forking and thread not in _forking and _busy.count(thread) == 1:
            self._let_forks_pass(thread)

    def _let_forks_pass(self, thread: int) -> None:
        """But not for ever: the block that a fork waits for may itself wait for this thread, as in an import."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while _forking and time.monotonic() < deadline:
            _busy.remove(thread)
            time.sleep(_POLL_SECONDS)
            _busy.append(thread)

    def __exit__(self, *exception: object) -> None:
        _busy.remove(threading.get_ident())


without_forks = _WithoutForks()


class Exclusive:
    """A reentrant lock whose holder a fork waits for."""

    def __init__(self) -> None:
        self._lock = lock()

    def __enter__(self) -> None:
        without_forks.__enter__()
        try:
            self._lock.acquire()
        except BaseException:
            without_forks.__exit__()
            raise

    def __exit__(self, *exception: object) -> None:
        self._lock.release()
        without_forks.__exit__()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """A block that imports. A fork waits for it, since a child would wait for ever for a module that is half imported.

    The cycle collector waits too. Nearly all that an import makes is there to stay, and searching it again and again
    would take a quarter of the time.
    """
    with without_forks:
        collects, modules = gc.isenabled(), len(sys.modules)
        if collects:  # Otherwise the program, or another such block, has it in hand.
            gc.disable()
        try:
            yield
        finally:
            if collects:
                if len(sys.modules) > modules and not gc.get_freeze_count():  # What the program froze stays frozen.
                    gc.freeze()
                    gc.unfreeze()  # All objects are now in the oldest generation, which is seldom searched.
                gc.enable()


def imported(name: str) -> ModuleType:
    """A module that is imported on first use."""
    with without_forks if name in sys.modules else importing():
        return importlib.import_module(name)


class cached_property(functools.cached_property[_T_co]):
    """Before Python 3.12, the standard one computes under a lock that a child could inherit held."""

    def __init__(self, func: Callable[[Any], _T_co]) -> None:
        super().__init__(func)
        if sys.version_info < (3, 12):
            self.lock = lock()


def _make_ready() -> None:
    for reference in _unready.valuerefs():
        if (owner := reference()) is not None and _unready.pop(id(owner), None) is not None:
            owner._before_fork()


def _before() -> None:
    _forking.append(threading.get_ident())
    while not set(_busy) <= set(_forking):
        time.sleep(_POLL_SECONDS)


def _in_parent() -> None:
    _forking.remove(threading.get_ident())


def _in_child() -> None:
    _forking.clear()
    _busy[:] = [thread for thread in _busy if thread == threading.get_ident()]
    for inherited in list(_locks):
        if not inherited._is_owned():
            inherited._at_fork_reinit()
    for owner in list(_renewables.values()):
        owner._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_in_parent, after_in_child=_in_child)
    os.register_at_fork(before=_make_ready)  # The later hook runs first.
