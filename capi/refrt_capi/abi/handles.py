"""The objects that native code knows by opaque pointers, and the account of which ones it owns.

A handle is a number that is never used again, so a stale or foreign one is recognised instead of followed.
"""

import itertools
import struct
import sys
import weakref
from collections import deque
from collections.abc import Iterable
from typing import ClassVar, Self, TypeVar

from refrt_capi.abi import c, table, trace

_RETIRED_STATUSES = 256
FIRST_NUMBER = 1 << 50
"""Beyond every address, since some handles are addresses."""
_numbers = itertools.count(FIRST_NUMBER, 16)
_live: weakref.WeakValueDictionary[int, "Handle"] = weakref.WeakValueDictionary()

owned: dict[int, "Handle"] = {}
"""What native code has been given and has yet to release."""

H = TypeVar("H", bound="Handle")


class SlotError(Exception):
    """Ends a slot with a status of the given code."""

    def __init__(self, message: str, code: str | int = "ORT_INVALID_ARGUMENT") -> None:
        super().__init__(message)
        self.code = table.CONSTANTS[code] if isinstance(code, str) else code


class Handle:
    """Native code may borrow it for as long as Python holds it, or own it after `give`.

    A subclass has the name of its C type, without the prefix. "Any" marks the base of several kinds of one type.
    """

    _number = 0
    may_be_released = False
    """Whether native code may still release it, though it need not."""

    @property
    def handle(self) -> int:
        return self._number or self._register(next(_numbers))

    def _register(self, number: int) -> int:
        _live[number] = self
        return int(self.__dict__.setdefault("_number", number))  # Two threads must agree.

    def give(self) -> Self:
        owned[self.handle] = self
        return self

    def on_release(self) -> None:
        """Called when native code releases it."""

    def text(self, text: str) -> int:
        """The address of a C string that lives as long as this object."""
        return self._keep(text, "char[]", c.encode(text))

    def path_text(self, path: str) -> int:
        """`text` for an `ORTCHAR_T*`, which is wide on Windows."""
        return self._keep(("wide", path), "wchar_t[]", path) if sys.platform == "win32" else self.text(path)

    def array(self, c_type: str, items: Iterable[int]) -> int:
        """The address of a C array that lives as long as this object."""
        content = tuple(items)
        return self._keep((c_type, content), f"{c_type}[]", content)

    def _keep(self, key: object, c_type: str, content: object) -> int:
        kept = self.__dict__.setdefault("_borrowed", {})
        if key not in kept:
            kept.setdefault(key, c.ffi.new(c_type, content))
        return c.address_of(kept[key])


def resolve(number: int, kind: type[H], place: str) -> H:
    found = _live.get(number)
    if isinstance(found, kind):
        return found
    if not number:
        raise SlotError(f"got NULL for an {_c_name(kind)}")
    what = "one that is released or was never made" if found is None else f"an {_c_name(type(found))}"
    trace.violation(f"{place} wants an {_c_name(kind)}, but got {what}")
    raise SlotError(f"wants an {_c_name(kind)}, but got {what}")


def _c_name(kind: type[Handle]) -> str:
    return f"Ort{kind.__name__.removeprefix('Any')}"


def peek(number: int) -> Handle | None:
    return _live.get(number)


def take(number: int, kind: type[H], place: str) -> H:
    """Take over an object that native code has made for the host."""
    found = resolve(number, kind, place)
    owned.pop(number, None)
    return found


def release(number: int, kind: type[Handle], place: str) -> None:
    if not number:
        return
    found = _live.get(number)
    if found is None:
        trace.violation(f"{place} got an {_c_name(kind)} that was released before, or was never made")
    elif not isinstance(found, kind):
        trace.violation(f"{place} got an {_c_name(type(found))}")
    elif owned.pop(number, None) is None and not found.may_be_released:
        trace.violation(f"{place} got an {_c_name(kind)} that its caller does not own")
    else:
        del _live[number]
        found.on_release()


class Status(Handle):
    """A block from `malloc`, like onnxruntime's: the code, and then the message.

    Plugins that are built from onnxruntime's sources read through the pointer, and even free it themselves.
    """

    _retired: ClassVar[deque[int]] = deque()
    """An address is not used again at once, so that a second release is reported."""

    def __init__(self, code: int, message: str, cause: BaseException | None = None) -> None:
        self.code, self.message, self.cause = code, message, cause
        head = struct.pack("i", code)
        self.message_address = self._register(c.malloc(head + c.encode(message) + b"\0")) + len(head)

    def on_release(self) -> None:
        self._retired.append(self.handle)
        if len(self._retired) > _RETIRED_STATUSES:
            c.free(self._retired.popleft())

    @classmethod
    def free_retired(cls) -> None:
        while cls._retired:
            c.free(cls._retired.popleft())
