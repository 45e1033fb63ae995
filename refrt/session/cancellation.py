"""Ends a run early, on request or when its time is up."""

import ctypes
import math
import time
from collections.abc import Callable

import numpy as np

from refrt.errors import InvalidInputError, LimitError, quoted
from refrt.providers.context import FlagCheck

Check = Callable[[], None]
"""Raises once the run must end."""

_NUMBERS = (float, int, np.floating, np.integer)


class RunCancelledError(LimitError):
    """A run was cancelled, or ran out of time. The session stays usable."""


class CancellationToken:
    """Cancels, from any thread, every run that it is passed to. Those stop before their next kernel."""

    def __init__(self) -> None:
        self._flag = ctypes.c_int64()

    @property
    def cancelled(self) -> bool:
        """Whether `cancel` has been called since the last `reset`."""
        return bool(self._flag.value)

    @cancelled.setter
    def cancelled(self, cancelled: bool) -> None:
        self._flag.value = bool(cancelled)

    def cancel(self) -> None:
        """End the runs that have this token, and those that get it later, with `RunCancelledError`."""
        self.cancelled = True

    def reset(self) -> None:
        """Let the token serve further runs."""
        self.cancelled = False


def make_check(timeout: float | None, token: CancellationToken | None) -> Check | None:
    """A check whose time starts now, if there is anything to check."""
    if not (token is None or isinstance(token, CancellationToken)):
        raise InvalidInputError(f"cancel takes a refrt.CancellationToken, not a {type(token).__name__}.")
    if timeout is not None and (isinstance(timeout, bool) or not isinstance(timeout, _NUMBERS) or not timeout > 0):
        raise InvalidInputError(f"timeout is a number of seconds above 0, or None, not {quoted(timeout)}.")
    if timeout is None and token is None:
        return None
    seconds = math.inf if timeout is None else float(timeout)
    deadline = time.monotonic() + seconds

    def check() -> None:
        if token is not None and token.cancelled:
            raise RunCancelledError("the run was cancelled.\nReset the token, or use a new one, to run again.")
        if time.monotonic() > deadline:
            raise RunCancelledError(
                f"the run took longer than its timeout of {seconds:g} s.\nRaise it, or look for a Loop that never ends."
            )

    return FlagCheck(ctypes.addressof(token._flag), check) if token is not None and timeout is None else check
