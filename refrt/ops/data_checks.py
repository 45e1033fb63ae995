"""Checks on the values inside a tensor. On a device they are the only places where a kernel waits for its data."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from refrt.errors import InvalidInputError
from refrt.values.arrays import Array, namespace


class DataCheck(NamedTuple):
    value: Array
    """One integer or truth value, which may still have to be computed on a device."""
    judge: Callable[[int], None]
    """Raises if that value shows the inputs to be invalid."""


_postponed: contextvars.ContextVar[list[DataCheck] | None] = contextvars.ContextVar("postponed", default=None)


@contextlib.contextmanager
def postponed() -> Iterator[list[DataCheck]]:
    """Collect the checks of device tensors, for the caller to judge later: a recording has no values yet.

    The kernels go on with invalid inputs meanwhile. CuPy wraps indices around, so that harms no memory.
    """
    checks: list[DataCheck] = []
    token = _postponed.set(checks)
    try:
        yield checks
    finally:
        _postponed.reset(token)


def _check(value: Any, judge: Callable[[int], None]) -> None:
    if namespace(value) is np or (checks := _postponed.get()) is None:
        judge(value.item())
    else:
        checks.append(DataCheck(value, judge))


def require_all(condition: Array, message: str) -> None:
    def judge(holds: int) -> None:
        if not holds:
            raise InvalidInputError(message)

    _check(condition.all(), judge)


def require_within(x: Array, least: int, most: int, name: str, context: str = "") -> None:
    """Refuse an integer tensor with a value outside `least` to `most`, both included."""

    def judge(value: int) -> None:
        if not least <= value <= most:
            raise InvalidInputError(f"{name} {value} is out of range{context}: it must lie in [{least}, {most}].")

    if x.size:
        for value in (x,) if x.size == 1 else (x.min(), x.max()):
            _check(value, judge)


def require_below(name: str, x: Array, end: int) -> None:
    """Check lengths, and indices that may not count from the end."""
    require_within(x, 0, end - 1, name)


def check_indices(indices: Array, size: int, axis: int) -> None:
    """Check indices that may count from the end."""
    require_within(indices, -size, size - 1, "index", f" for axis {axis} of size {size}")
