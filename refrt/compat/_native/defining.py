"""Defines the slots that only applications get, and turns refrt's errors into onnxruntime's codes."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from refrt.compat._errors import status_of
from refrt.errors import RefrtError
from refrt_capi.abi import c, slots
from refrt_capi.abi.handles import Handle, SlotError

_F = TypeVar("_F", bound=Callable[..., Any])

DEFINITIONS: slots.Definitions = {}


def slot(function: _F, name: str | None = None) -> _F:
    @functools.wraps(function)
    def translating(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except RefrtError as error:
            raise slot_error(error) from error

    slots.slot(translating, name, into=DEFINITIONS)
    return function


def slot_error(error: RefrtError) -> SlotError:
    code, message = status_of(error)
    return SlotError(message, code)


def releases(*kinds: type[Handle]) -> None:
    slots.releases(*kinds, into=DEFINITIONS)


def without_effect(kind: type[Handle], *names: str) -> None:
    """Slots that tune machinery which refrt does not have. They check their first argument, and change no result."""
    for name in names:
        slots.checker(kind, name, into=DEFINITIONS)


def read_pairs(keys: c.Pointer, values: c.Pointer, count: int) -> dict[str, str]:
    return dict(zip(slots.read_texts(keys, count), slots.read_texts(values, count), strict=True))
