"""cffi, and raw memory. Every pointer that Python need not follow is a plain integer here."""

import contextlib
import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import cffi

from refrt_capi.abi import table

ffi: Any = cffi.FFI()

Pointer: TypeAlias = Any
"""A cffi pointer or array, which can be indexed."""

_libc = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)
# A lookup by name passes over glibc's checking allocator, which plugins are then linked to. Python's raw allocator is
# the process's own malloc, unless it is being debugged.
_is_debugged = sys.flags.dev_mode or "debug" in os.environ.get("PYTHONMALLOC", "")
_malloc = _libc["malloc"] if _is_debugged else ctypes.pythonapi["PyMem_RawMalloc"]
_free = _libc["free"] if _is_debugged else ctypes.pythonapi["PyMem_RawFree"]
_malloc.restype, _malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
_free.restype, _free.argtypes = None, [ctypes.c_void_p]

_NUMBER = re.compile(r"bool|float|int|size_t|u?int\d+_t")


def erased(c_type: str) -> str:
    """The type that cffi uses in place of `c_type`. Both are passed alike, and there are few such types to parse."""
    base, depth = re.sub(r"const|\*", "", c_type).strip(), c_type.count("*")
    base = "int" if base in table.ENUMS else base
    if "(" in c_type or base in table.CALLBACKS:
        return "uintptr_t"
    if depth == 0 or (depth == 1 and _NUMBER.fullmatch(base)):
        return base + "*" * depth
    return "uintptr_t" if depth == 1 else "uintptr_t*"


@functools.cache
def function_type(field: table.Field) -> Any:
    return ffi.typeof(f"{erased(field.result)}(*)({', '.join(map(erased, field.parameters or ())) or 'void'})")


@functools.cache
def struct_type(name: str) -> Any:
    """A pointer to the struct, whose functions are addresses."""
    fields = table.STRUCTS[name].values()
    members = "".join(f"{erased(f.result) if f.parameters is None else 'uintptr_t'} {f.name};" for f in fields)
    ffi.cdef(f"struct {name} {{{members}}};", override=True)
    return ffi.typeof(f"struct {name}*")


def address_of(pointer: Pointer) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def addresses(items: Iterable[int] | int) -> Pointer:
    """A C array of these addresses, or of this many null pointers."""
    return ffi.new("uintptr_t[]", items if isinstance(items, int) else list(items))


def address_bytes(items: Iterable[int]) -> bytes:
    """The content of a C array of these addresses or sizes."""
    return bytes(ffi.buffer(addresses(items)))


def malloc(content: bytes) -> int:
    """A copy on the C library's heap, which native code can free."""
    if not (address := _malloc(len(content))):
        raise MemoryError
    write_bytes(address, content)
    return int(address)


def free(address: int) -> None:
    _free(address)


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@contextlib.contextmanager
def strings(*texts: str) -> Iterator[list[int]]:
    """The addresses of C strings that last as long as the block."""
    kept = [ffi.new("char[]", encode(text)) for text in texts]
    yield list(map(address_of, kept))


def read_text(address: int) -> str:
    return str(ffi.string(ffi.cast("char*", address)).decode(errors="surrogateescape")) if address else ""


def read_bytes(address: int, size: int) -> bytes:
    return bytes(ffi.buffer(ffi.cast("char*", address), size)) if size else b""


def write_bytes(address: int, content: bytes) -> None:
    if content:
        ffi.memmove(ffi.cast("char*", address), content, len(content))
