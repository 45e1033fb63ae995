"""Turns Python functions into the slots that native code calls. No exception leaves one, or reads as success.

A function has the name of its slot and takes the slot's first parameters. By their annotations, these arrive as
objects (a `Handle` class, with `| None` where NULL is allowed), as `str`, or as they are. What it returns fills the
parameters that it leaves out, or else is the slot's result.
"""

import functools
import inspect
import threading
import typing
from collections import deque
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, ClassVar, TypeVar

from refrt.errors import LimitError, ProviderError
from refrt_capi.abi import c, handles, table, trace
from refrt_capi.abi.handles import Handle, SlotError, Status
from refrt_capi.abi.host_api import HostApi

F = TypeVar("F", bound=Callable[..., Any])
_Reader = Callable[[Any], Any]
_Definition = tuple[Callable[..., Any], list[_Reader | None]]
Definitions = dict[str, _Definition]
"""Slots by name. Those that only applications get are kept apart from those that plugins get too."""

_FAIL = table.CONSTANTS["ORT_FAIL"]
_TEXTS = c.ffi.typeof("char**")
_LAST_RESORT = Status(_FAIL, "the host failed while it reported a failure")

_definitions: Definitions = {}
_callbacks: dict[str, Any] = {}


class _Pending(threading.local):
    error: BaseException | None = None
    """A failure that the plugin could not be told of, or must not swallow. The call into it raises this."""


pending = _Pending()


def slot(function: F, name: str | None = None, into: Definitions = _definitions) -> F:
    name = _qualified(name or function.__name__)
    hints = typing.get_type_hints(function)
    into[name] = function, [_reader(hints[key], name) for key in inspect.signature(function).parameters]
    return function


def slot_of(struct: str) -> Callable[[F], F]:
    """For a slot of a struct other than the function tables."""
    return lambda function: slot(function, f"{struct}.{function.__name__}")


def getters(kind: type[Handle], **attributes: str) -> None:
    """Slots that give an attribute of their one argument."""
    for name, attribute in attributes.items():
        place = _qualified(name)
        _definitions[place] = attrgetter(attribute), [_reader(kind, place)]


def lists(kind: type[Handle], prefix: str, **attributes: str) -> None:
    """Pairs of slots, `<prefix>_GetNum<Name>` and `<prefix>_Get<Name>`, that count and copy a list of objects."""
    for name, attribute in attributes.items():
        _list_slots(kind, _qualified(f"{prefix}_GetNum{name}"), _qualified(f"{prefix}_Get{name}"), attribute)


def _list_slots(kind: type[Handle], counter: str, copier: str, attribute: str) -> None:
    def copy(owner: Handle, target: c.Pointer, room: int) -> None:
        fill(target, room, [item.handle if item else 0 for item in getattr(owner, attribute)])

    _definitions[counter] = lambda owner: len(getattr(owner, attribute)), [_reader(kind, counter)]
    _definitions[copier] = copy, [_reader(kind, copier), None, None]


def releases(*kinds: type[Handle], into: Definitions = _definitions) -> None:
    """The `Release<Kind>` slots."""
    for kind in kinds:
        place = _qualified(f"Release{kind.__name__.removeprefix('Any')}")
        into[place] = functools.partial(handles.release, kind=kind, place=place), [None]


def checker(kind: type[Handle], name: str, into: Definitions) -> None:
    """A slot without outputs that does no more than check its first argument."""
    place = _qualified(name)
    others = len(table.STRUCTS["OrtApi"][name].parameters or ()) - 1
    into[place] = lambda *arguments: None, [_reader(kind, place), *[None] * others]


def read_addresses(array: c.Pointer, count: int) -> list[int]:
    if count and not array:
        raise SlotError(f"got NULL for an array of {count}")
    return c.ffi.unpack(array, count) if count else []


def read_texts(array: c.Pointer, count: int) -> list[str]:
    if not all(read_addresses(array, count)):
        raise SlotError("got NULL for a string")
    texts = map(c.ffi.string, c.ffi.unpack(c.ffi.cast(_TEXTS, array), count) if count else ())
    return [text.decode(errors="surrogateescape") for text in texts]


def fill(target: c.Pointer, room: int, items: Sequence[Any]) -> None:
    if room < len(items) or (items and not target):
        raise SlotError(f"needs room for {len(items)} items, but has it for {room if target else 0}")
    for index, item in enumerate(items):
        target[index] = item


def fill_bytes(target: int, room: int, content: bytes) -> None:
    if room < len(content) or (content and not target):
        raise SlotError(f"needs a buffer of {len(content)} bytes, but got {room if target else 0}")
    c.write_bytes(target, content)


def fill_text(target: int, size: c.Pointer, text: str) -> None:
    """Copy a string with its NUL. Its size is always reported, and NULL asks for nothing more."""
    content, room = c.encode(text) + b"\0", size[0]
    size[0] = len(content)
    if target:
        fill_bytes(target, room, content)


def _qualified(name: str) -> str:
    if "." in name:
        return name
    return next(f"{struct}.{name}" for struct, fields in table.FUNCTION_TABLES.items() if name in fields)


def _reader(annotation: Any, place: str) -> _Reader | None:
    kind, *optional = typing.get_args(annotation) or [annotation]
    if kind is str:
        return c.read_text
    if not (isinstance(kind, type) and issubclass(kind, Handle)):
        return None
    if optional:
        return lambda number: handles.resolve(number, kind, place) if number else None
    return lambda number: handles.resolve(number, kind, place)


def _lowered(value: Any, owner: Any) -> Any:
    if isinstance(value, Handle):
        return value.handle
    if isinstance(value, str):
        return owner.text(value)
    return 0 if value is None else value


def _callback(place: str, field: table.Field, definition: _Definition, is_strict: bool = False) -> Any:
    """A strict slot refuses NULL for a string or an output. Plugins pass it for those that they have no use for."""
    function, readers = definition
    count, outputs = len(readers), len(field.parameters or ()) - len(readers)
    nothing = None if field.result == "void" else 0
    texts = [position for position, read in enumerate(readers) if read is c.read_text]
    required = [*texts, *range(count, count + outputs)] if is_strict else []

    def enter(*raw: Any) -> Any:
        if trace.listeners:
            trace.emit(f"< {place}({', '.join(map(_shown, readers, raw))})")
        for position in required:
            if not raw[position]:
                raise SlotError(f"got NULL for its argument {position + 1}")
        arguments = [value if read is None else read(value) for read, value in zip(readers, raw, strict=False)]
        owner = arguments[0] if arguments else None
        try:
            result = function(*arguments)
        except BaseException as error:
            if isinstance(owner, Exported) and owner.host is not None and field.returns_status:
                return owner.host.status_of(error)
            raise
        if not outputs:
            return None if nothing is None else _lowered(result, owner)
        for target, value in zip(raw[count:], result if outputs > 1 else (result,), strict=True):
            if target:
                target[0] = _lowered(value, owner)
        return nothing

    def fail(kind: type, error: BaseException, traceback: object) -> int | None:
        return _report(place, field, error) or nothing

    fallback = {"error": _LAST_RESORT.handle} if field.returns_status else {}
    return c.ffi.callback(c.function_type(field), enter, onerror=fail, **fallback)


def _shown(reader: _Reader | None, raw: Any) -> str:
    if reader is c.read_text:
        return repr(c.read_text(raw)[:200])
    if not isinstance(raw, int):
        return "..." if raw else "NULL"
    return hex(raw) if raw > 0xFFFF else str(raw)


def _report(place: str, field: table.Field, error: BaseException) -> int:
    """The status for a slot's exception. Where a slot has none to return, the call into the plugin fails later."""
    message = _message(place, error)
    trace.emit(f"! {message}")
    if not isinstance(error, Exception):
        pending.error = error
    elif not field.returns_status:
        trace.log.warning("%s", message)
        pending.error = pending.error or ProviderError(message)
    return status_for(place, error).handle if field.returns_status else 0


def _message(place: str, error: BaseException) -> str:
    return f"{place}: {error if isinstance(error, SlotError) else f'{type(error).__name__}: {error}'}"


def status_for(place: str, error: BaseException) -> Status:
    """A status that native code is to own."""
    cause = error if isinstance(error, LimitError) else None
    return Status(error.code if isinstance(error, SlotError) else _FAIL, _message(place, error), cause).give()


def _stub(place: str, returns_status: bool) -> Any:
    def enter() -> int:
        trace.emit(f"< {place}, which is not implemented")
        trace.missing_slots[place] += 1
        code = table.CONSTANTS["ORT_NOT_IMPLEMENTED"]
        return Status(code, f"refrt does not implement {place}").give().handle if returns_status else 0

    # The caller clears the arguments away, so one signature serves all.
    return c.ffi.callback("uintptr_t(*)(void)", enter, error=_LAST_RESORT.handle if returns_status else 0)


def _address(struct: str, field: table.Field) -> int:
    place = f"{struct}.{field.name}"
    if place not in _callbacks:
        made = (
            _callback(place, field, _definitions[place])
            if place in _definitions
            else _stub(place, field.returns_status)
        )
        _callbacks.setdefault(place, made)
    return c.address_of(_callbacks[place])


def callback(name: str) -> int:
    """The address of the function that is defined with `slot_of("callback")` for this type of callback."""
    return _address("callback", table.CALLBACKS[name])


def missing(struct: str) -> list[str]:
    """The slots of one of the host's tables that only answer that they are not implemented."""
    return [name for name in table.STRUCTS[struct] if f"{struct}.{name}" not in _definitions]


def function_table(struct: str) -> int:
    """The address of one of the host's tables."""
    if struct not in _callbacks:
        fields = table.FUNCTION_TABLES[struct].values()
        _callbacks.setdefault(struct, c.addresses(_address(struct, field) for field in fields))
    return c.address_of(_callbacks[struct])


def application_slots(own: Definitions) -> list[int]:
    """The addresses in the `OrtApi` of applications, which has their own slots beside the plugins', all strict."""
    definitions, addresses = _definitions | own, []
    for field in table.FUNCTION_TABLES["OrtApi"].values():
        if (place := f"OrtApi.{field.name}") in definitions:
            made = _callbacks.setdefault(f"strict {place}", _callback(place, field, definitions[place], is_strict=True))
            addresses.append(c.address_of(made))
        else:
            addresses.append(_address("OrtApi", field))
    return addresses


def absent_table(struct: str) -> int:
    """The address of a table none of whose slots is implemented."""
    if struct not in _callbacks:
        refusal = _callbacks.setdefault(f"{struct}.*", _stub(struct, returns_status=True))
        _callbacks.setdefault(struct, c.addresses([c.address_of(refusal)] * table.SPARE_SLOTS))
    return c.address_of(_callbacks[struct])


class Exported(Handle):
    """An object that native code sees as a struct of slots. Its handle is that struct's address."""

    struct: ClassVar[str]
    _retired: ClassVar[deque[c.Pointer]] = deque(maxlen=256)
    """Released structs stay readable for a while, so that a second release is reported instead of crashing."""

    def __init__(self, host: HostApi | None = None) -> None:
        """A `host` that has loaded refrt as a plugin makes the statuses, since it is the one to release them."""
        self.host = host
        self.pointer: c.Pointer = c.ffi.new(c.struct_type(self.struct))
        version, *functions = table.STRUCTS[self.struct].values()
        setattr(self.pointer, version.name, table.API_VERSION)
        for field in functions:
            if f"{self.struct}.{field.name}" in _definitions:
                setattr(self.pointer, field.name, _address(self.struct, field))
        self._register(c.address_of(self.pointer))

    def on_release(self) -> None:
        if self.host is None:
            self._retired.append(self.pointer)
